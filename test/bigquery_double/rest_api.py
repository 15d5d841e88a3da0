"""The REST API's methods. Each takes the request, then the names in its path."""

import collections
import email
import json

from . import rest_values, schema
from .errors import Refusal, invalid, unmodelled

Request = collections.namedtuple("Request", "call options body headers")
DEFAULT_LIST_SIZE = 50


def _is_set(request, option):
    return request.options.get(option, "").lower() == "true"


def _int64_timestamps(request):
    return _is_set(request, "formatOptions.useInt64Timestamp")


def _listing(request, key, entries):
    start = rest_values.number(request.options, "pageToken", 0)
    end = start + (rest_values.number(request.options, "maxResults", 0) or DEFAULT_LIST_SIZE)
    reply = {key: entries[start:end]} if entries[start:end] else {}
    return reply | ({"nextPageToken": str(end)} if end < len(entries) else {})


def _referenced_name(request, reference_key, name_key, **in_path):
    reference = request.body.get(reference_key) or {}
    if not reference.get(name_key):
        raise invalid(f"Required parameter is missing: {reference_key}.{name_key}")
    for key, value in in_path.items():
        if reference.get(key, value) != value:
            raise invalid(f"{reference_key}.{key} does not match the URL")
    return reference[name_key]


class RestApi:
    """Callers hold the catalog's lock."""

    def __init__(self, catalog, sql, jobs):
        self.catalog = catalog
        self.sql = sql
        self.jobs = jobs

    def insert_dataset(self, request, project):
        name = _referenced_name(request, "datasetReference", "datasetId", projectId=project)
        return self.catalog.create_dataset(project, name, request.body).to_json()

    def get_dataset(self, request, project, dataset):
        return self.catalog.dataset(project, dataset).to_json()

    def list_datasets(self, request, project):
        entries = [
            dataset.to_json()
            for name, dataset in sorted(self.catalog.projects[project].items())
            if not name.startswith("_") or _is_set(request, "all")
        ]
        return {"kind": "bigquery#datasetList", **_listing(request, "datasets", entries)}

    def delete_dataset(self, request, project, dataset):
        self.catalog.delete_dataset(project, dataset, _is_set(request, "deleteContents"))

    def insert_table(self, request, project, dataset):
        name = _referenced_name(
            request, "tableReference", "tableId", projectId=project, datasetId=dataset
        )
        owner = self.catalog.dataset(project, dataset)
        fields = self._fields(request.body, project, ())
        return self.catalog.create_table(owner, name, fields, request.body).to_json()

    def _fields(self, resource, project, current):
        if view := resource.get("view"):
            if view.get("useLegacySql") is not False:
                raise unmodelled("legacy SQL, which is the default: set useLegacySql to false")
            return self.sql.view_fields(view.get("query", ""), project)
        if "schema" not in resource:
            return current
        fields = schema.from_json(resource["schema"])
        if current:
            schema.check_update(current, fields)
        for field in fields:
            if field.default is not None:
                self.sql.default_value(field)
        return fields

    def get_table(self, request, *names):
        resource = self.catalog.table(*names).to_json()
        if rule := self.jobs.faults.fire(request.call, "inflate_table"):
            resource |= {"numRows": str(rule["rows"]), "numBytes": str(rule["bytes"])}
        return resource

    def list_tables(self, request, project, dataset):
        tables = sorted(self.catalog.dataset(project, dataset).tables.items())
        listing = _listing(request, "tables", [table.summary() for _, table in tables])
        return {"kind": "bigquery#tableList", "totalItems": len(tables), **listing}

    def patch_table(self, request, *names):
        table = self.catalog.table(*names)
        if request.headers.get("If-Match", table.etag) != table.etag:
            raise Refusal("FAILED_PRECONDITION", "Precondition check failed.")
        if request.body.get("view") and not table.is_view:
            raise invalid(f"{table.id} is not a view")
        table.redefine(self._fields(request.body, names[0], table.fields), request.body)
        return table.to_json()

    def delete_table(self, request, *names):
        self.catalog.delete_table(self.catalog.table(*names))

    def list_rows(self, request, *names):
        table = self.catalog.table(*names)
        if table.is_view:
            raise invalid("Cannot list a table of type VIEW.")
        fields, rows = table.fields, table.snapshot()
        if selected := request.options.get("selectedFields"):
            fields = schema.select(fields, selected.split(","))
            if fields != table.fields:
                rows = list(map(schema.reshaper(table.fields, fields), rows))
        page = rest_values.page(fields, rows, request.options, _int64_timestamps(request))
        return {"kind": "bigquery#tableDataList", **page}

    def insert_job(self, request, project):
        return self.jobs.insert(request.call, request.body)

    def upload_job(self, request, project):
        if request.options.get("uploadType") != "multipart":
            raise unmodelled("job uploads other than uploadType=multipart")
        header = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n"
        message = email.message_from_bytes(header.encode() + request.body)
        parts = message.get_payload()
        if message.get_content_type() != "multipart/related" or message.defects or len(parts) != 2:
            raise invalid("A multipart upload has two parts: the job, then its data")
        job, data = (part.get_payload(decode=True) for part in parts)
        return self.jobs.insert(request.call, json.loads(job), data)

    def list_jobs(self, request, project):
        return _listing(request, "jobs", self.jobs.select(project, request.options))

    def get_job(self, request, project, job):
        return self.jobs.get(request.call, job, request.options)

    def cancel_job(self, request, project, job):
        return self.jobs.cancel(request.call, job, request.options)

    def query(self, request, project):
        return self.jobs.query(request.call, request.body)

    def get_query_results(self, request, project, job):
        int64_timestamps = _int64_timestamps(request)
        return self.jobs.get_query_results(request.call, job, request.options, int64_timestamps)
