"""TLS endpoints that demand a valid token and a routing header, and pass calls on to a service.

The services behind them check that the header fits the request. The front itself answers what they
lack: questions about rights, and about Bigtable's app profiles.
"""

import collections
import contextlib
import http.client
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import parse_qs, parse_qsl

import grpc
from google.cloud.bigtable_admin_v2.types import AppProfile, GetAppProfileRequest
from google.cloud.bigtable_v2.types import PingAndWarmRequest
from google.iam.v1 import iam_policy_pb2
from psycopg import sql

from harness.database import options_clause
from secured.issuer import Authority, HttpServer, Issuer

Call = collections.namedtuple("Call", "method account quota_project peer request")

BACKENDS = {
    "/google.bigtable.": "BIGTABLE_EMULATOR_HOST",
    "/google.datastore.": "DATASTORE_EMULATOR_HOST",
    "/google.cloud.bigquery.": "BIGQUERY_STORAGE_EMULATOR_HOST",
}
GRPC_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


class Front(grpc.GenericRpcHandler):
    def __init__(self):
        self.authority = Authority(Path(os.environ["SANDBOX_DIR"]))
        self.issuer = Issuer(self.authority)
        self.calls = []  # one for each admitted request; a stream may have many
        self.denied = set()  # IAM permissions, and methods, that no account has
        self.rest_override = None  # a reply to give in place of BigQuery's
        self.grpc_override = None  # the same for any gRPC call
        self.stalled = threading.Semaphore(0)  # counts the calls that stall_method has held
        self.stall_method = None
        self.channels = {
            prefix: grpc.insecure_channel(os.environ[variable], GRPC_OPTIONS)
            for prefix, variable in BACKENDS.items()
        }
        self.rest = HttpServer(self.answer_rest, self.authority)
        self.server = grpc.server(ThreadPoolExecutor(200), [self], options=GRPC_OPTIONS)
        tls = grpc.ssl_server_credentials([(self.authority.key, self.authority.certificate)])
        self.address = f"localhost:{self.server.add_secure_port('127.0.0.1:0', tls)}"
        self.server.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.stop(0)
        with self.rest, self.issuer.tls, self.issuer.plain:
            for channel in self.channels.values():
                channel.close()

    def server_options(self, service):
        """What replaces a service's emulator options. No endpoint is left at its default."""
        own = {
            "bigtable": {"admin_endpoint": self.address},
            "bigquery": dict.fromkeys(["rest_endpoint", "storage_endpoint"], self.rest.address)
            | {"emulator_url": None},
        }
        shared = {"endpoint": self.address, "ca_file": self.authority.ca_file}
        return shared | {"emulator_host": None} | own.get(service.name, {})

    def create_server(self, db, service, name="s", **options):
        return db.create_server(service, name, **(self.server_options(service) | options))

    def accounts(self, containing=b""):
        return {call.account for call in self.calls if containing in call.request}

    def service(self, details):
        def handle(requests, context):
            return self.answer_grpc(details.method, requests, context)

        return grpc.stream_stream_rpc_method_handler(handle)

    def answer_grpc(self, path, requests, context):
        headers, method = dict(context.invocation_metadata()), path.rpartition("/")[2]
        account, peer = self.issuer.holder(headers.get("authorization")), context.peer()
        if not account:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, f"Bad {headers.get('authorization')}")
        if "x-goog-request-params" not in headers:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "There is no routing header")
        if method in self.denied:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, f"Denied {headers['authorization']}")
        if method == "CreateReadSession" and "bigquery.readsessions.create" in self.denied:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "No 'bigquery.readsessions.create'")
        if method == self.stall_method:
            ended = threading.Event()
            if context.add_callback(ended.set):
                self.stalled.release()
                ended.wait()
            return

        def recorded():
            with contextlib.suppress(grpc.RpcError):
                for request in requests:
                    quota_project = headers.get("x-goog-user-project")
                    self.calls.append(Call(method, account, quota_project, peer, request))
                    yield request

        if self.grpc_override:
            next(recorded())
            yield self.grpc_override
            return
        if answer := getattr(self, f"answer_{method}", None):
            routed, reply = answer(next(recorded()))
            if routed not in parse_qsl(headers["x-goog-request-params"]):
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The routing header is wrong")
            yield reply
            return
        (channel,) = (c for prefix, c in self.channels.items() if path.startswith(prefix))
        passed = [(k, v) for k, v in headers.items() if k.startswith(("x-goog-req", "bigtable-"))]
        replies = channel.stream_stream(path)(recorded(), metadata=passed)
        context.add_callback(replies.cancel)
        try:
            yield from replies
        except grpc.RpcError as error:
            context.set_trailing_metadata(error.trailing_metadata() or ())
            context.abort(error.code(), error.details() or "")

    def held(self, permissions):
        return [permission for permission in permissions if permission not in self.denied]

    def answer_TestIamPermissions(self, data):
        request = iam_policy_pb2.TestIamPermissionsRequest.FromString(data)
        reply = iam_policy_pb2.TestIamPermissionsResponse(
            permissions=self.held(request.permissions)
        )
        return ("resource", request.resource), reply.SerializeToString()

    def answer_GetAppProfile(self, data):
        name = GetAppProfileRequest.deserialize(data).name
        policy = "multi_cluster_routing_use_any" if "multi" in name else "single_cluster_routing"
        return ("name", name), AppProfile.serialize(AppProfile({"name": name, policy: {}}))

    def answer_PingAndWarm(self, data):
        return ("name", PingAndWarmRequest.deserialize(data).name), b""

    def answer_rest(self, request):
        header = request.headers["Authorization"]
        if not (account := self.issuer.holder(header)):
            return 401, {"error": {"message": f"Bad {header}"}}
        quota_project = request.headers["X-Goog-User-Project"]
        whole = request.path.encode() + b" " + request.body
        self.calls.append(Call("REST", account, quota_project, request.client_address, whole))
        if self.rest_override:
            return self.rest_override
        if request.path.endswith(":testIamPermissions"):
            return 200, {"permissions": self.held(json.loads(request.body)["permissions"])}
        if request.path.endswith("/queries") and "bigquery.jobs.create" in self.denied:
            return 403, {"error": {"message": "No bigquery.jobs.create permission"}}
        if request.path.endswith("/queries") and json.loads(request.body).get("dryRun"):
            return 200, {"jobComplete": True}
        path, _, asked = request.path.partition("/iam/testPermissions?")
        host = os.environ["BIGQUERY_EMULATOR_HOST"].removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(host)) as backend:
            backend.request(request.command, path, request.body, dict(request.headers))
            reply = backend.getresponse()
            if asked and reply.status == 200:
                return 200, {"permissions": self.held(parse_qs(asked)["permissions"])}
            return reply.status, reply.read()


def create_mapping(db, key=None, role="CURRENT_USER", server="s", **options):
    """db may be a connection. key is the content of a credentials file, to give inline."""
    if key is not None:
        options["credentials_json"] = key if isinstance(key, str) else json.dumps(key)
    clause = options_clause(options) if options else sql.SQL("")
    db.execute(sql.SQL(f"CREATE USER MAPPING FOR {role} SERVER {server} {{}}").format(clause))
