"""The HTTP server: routes, Google's error bodies, and the control endpoint."""

import http.server
import json
import re
import socket
import traceback
import urllib.parse

from faults import Injected

from .errors import Refusal, invalid, not_found
from .rest_api import Request, RestApi
from .storage import Storage

PROJECT = "/bigquery/v2/projects/([^/]+)"
DATASET = f"{PROJECT}/datasets/([^/]+)"
TABLE = f"{DATASET}/tables/([^/]+)"
BUCKET = "/storage/v1/b/([^/]+)"
METHODS = {
    "datasets.insert": ("POST", f"{PROJECT}/datasets", RestApi.insert_dataset),
    "datasets.list": ("GET", f"{PROJECT}/datasets", RestApi.list_datasets),
    "datasets.get": ("GET", DATASET, RestApi.get_dataset),
    "datasets.delete": ("DELETE", DATASET, RestApi.delete_dataset),
    "tables.insert": ("POST", f"{DATASET}/tables", RestApi.insert_table),
    "tables.list": ("GET", f"{DATASET}/tables", RestApi.list_tables),
    "tables.get": ("GET", TABLE, RestApi.get_table),
    "tables.patch": ("PATCH", TABLE, RestApi.patch_table),
    "tables.delete": ("DELETE", TABLE, RestApi.delete_table),
    "tabledata.list": ("GET", f"{TABLE}/data", RestApi.list_rows),
    "jobs.insert": ("POST", f"{PROJECT}/jobs", RestApi.insert_job),
    "jobs.upload": ("POST", f"/upload{PROJECT}/jobs", RestApi.upload_job),
    "jobs.list": ("GET", f"{PROJECT}/jobs", RestApi.list_jobs),
    "jobs.get": ("GET", f"{PROJECT}/jobs/([^/]+)", RestApi.get_job),
    "jobs.cancel": ("POST", f"{PROJECT}/jobs/([^/]+)/cancel", RestApi.cancel_job),
    "jobs.query": ("POST", f"{PROJECT}/queries", RestApi.query),
    "jobs.getQueryResults": ("GET", f"{PROJECT}/queries/([^/]+)", RestApi.get_query_results),
    "buckets.insert": ("POST", "/storage/v1/b", Storage.insert_bucket),
    "buckets.get": ("GET", BUCKET, Storage.get_bucket),
    "buckets.delete": ("DELETE", BUCKET, Storage.delete_bucket),
    "objects.insert": ("POST", f"/upload{BUCKET}/o", Storage.insert_object),
    "objects.list": ("GET", f"{BUCKET}/o", Storage.list_objects),
    "objects.get": ("GET", f"{BUCKET}/o/([^/]+)", Storage.get_object),
    "objects.delete": ("DELETE", f"{BUCKET}/o/([^/]+)", Storage.delete_object),
}
MAX_REQUEST_BYTES = 10 * 2**20


def _error_body(refusal):
    error = {"code": refusal.http_status, "message": refusal.message, "status": refusal.code}
    if refusal.http_status == 403:
        error["status"] = "PERMISSION_DENIED"
    return {"error": {**error, "errors": [refusal.error_proto()]}}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_request(self, *arguments):
        """The journal records requests."""

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True

    def respond(self):
        try:
            reply = self._dispatch()
            self._send(204 if reply is None else 200, reply)
        except Refusal as refusal:
            self._refuse(refusal)
        except Injected as fault:
            self._show_fault(fault)
        except ConnectionError:
            raise
        except Exception as error:
            # Not a 5xx, which clients would retry instead of showing it.
            traceback.print_exc()
            self._refuse(invalid(f"The BigQuery double cannot handle this request: {error!r}"))

    do_GET = do_POST = do_PATCH = do_PUT = do_DELETE = respond

    def _dispatch(self):
        url = urllib.parse.urlsplit(self.path)
        options = dict(urllib.parse.parse_qsl(url.query))
        body = self._read_body()
        if url.path == "/ready":
            return {"ready": True}
        if url.path.startswith("/control/"):
            return self._control(url.path, options, body)
        for method, (verb, pattern, function) in METHODS.items():
            if verb == self.command and (match := re.fullmatch(pattern, url.path)):
                names = [urllib.parse.unquote(name) for name in match.groups()]
                target = urllib.parse.unquote(url.path).removeprefix("/bigquery/v2/")
                is_storage = "/storage/v1/" in pattern
                api = self.server.storage if is_storage else self.server.api
                project = api.project_of(names, options) if is_storage else names[0]
                call = self.server.faults.begin(project, method, target, self._client_is_there)
                shown = body.decode(errors="replace") if isinstance(body, bytes) else body
                call.details = {"options": options, "body": shown}
                return self._call(api, function, Request(call, options, body, self.headers), names)
        raise not_found(f"{self.command} {url.path}")

    def _call(self, api, function, request, names):
        def work():
            with self.server.api.catalog.lock:
                return function(api, request, *names)

        return self.server.faults.run(request.call, work)

    def _control(self, path, options, body):
        try:
            if (self.command, path) != ("POST", "/control/clock"):
                return self.server.faults.control(self.command, path, options, body)
            catalog = self.server.api.catalog
            catalog.clock_offsets[options["project"]] += body["seconds"]
            return {"now": catalog.now(options["project"])}
        except (KeyError, ValueError) as error:
            raise invalid(f"Bad control request: {error}") from None

    def _read_body(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.startswith("/upload/"):
            return data
        if len(data) > MAX_REQUEST_BYTES:
            raise invalid(f"Request payload size exceeds the limit: {MAX_REQUEST_BYTES} bytes.")
        content_type = self.headers.get_content_type()
        if data and content_type != "application/json" and not self.path.startswith("/control/"):
            raise invalid(f"Invalid payload of type {content_type}: expected application/json")
        try:
            return json.loads(data.decode() or "{}")
        except ValueError as error:
            raise invalid(f"Invalid JSON payload received. {error}") from None

    def _client_is_there(self):
        try:
            return self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) != b""
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def _show_fault(self, fault):
        if fault.kind in ("refuse", "throttle", "deny"):
            self._refuse(Refusal(fault.code, fault.message, fault.reason))
            return
        self.close_connection = True
        if fault.kind == "reset":
            self.wfile.write(b'HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\n{"kind": ')

    def _refuse(self, refusal):
        self._send(refusal.http_status, _error_body(refusal))

    def _send(self, status, reply):
        data = b"" if reply is None else json.dumps(reply, ensure_ascii=False).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json; charset=UTF-8")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


def serve(port, api, storage, faults):
    with Server(("127.0.0.1", port), Handler) as server:
        server.api = api
        server.storage = storage
        server.faults = faults
        server.serve_forever()
