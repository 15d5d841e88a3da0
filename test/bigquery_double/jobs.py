"""Query and load jobs. Each runs to its end when it is submitted."""

import copy
import re
import secrets

from . import rest_values, schema, storage
from .errors import Refusal, duplicate, invalid, invalid_query, not_found, unmodelled
from .sql import Context, Outcome

MAX_QUERY_CHARACTERS = 1024 * 1024
MAX_SOURCE_URIS = 10_000
REQUEST_ID_SECONDS = 15 * 60
MULTI_REGIONS = ("us", "eu")
# The only script that is modelled is this and one statement.
FRESH_SCRIPT = re.compile(r"\s*SET @@max_staleness_override = INTERVAL 0 SECOND;", re.IGNORECASE)


class Job:
    def __init__(self, project, job_id, location, query, created, kind):
        self.kind = kind
        self.project = project
        self.id = job_id
        self.location = location
        self.query = query
        self.created = created
        self.outcome = Outcome("SELECT")
        self.result_table = None
        self.error = None
        self.labels = {}
        self.seems_running = False

    def reference(self):
        return {"projectId": self.project, "jobId": self.id, "location": self.location}

    def affected_rows(self):
        count = self.outcome.affected_rows
        return {} if count is None else {"numDmlAffectedRows": str(count)}

    @property
    def is_script(self):
        return bool(FRESH_SCRIPT.match(self.query.get("query", "")))

    def last_statement(self):
        child = copy.copy(self)
        child.id = f"script_job_{self.id}_0"
        child.query = self.query | {"query": FRESH_SCRIPT.sub("", self.query["query"], 1)}
        return child

    def to_json(self, running):
        query = dict(self.query)
        statement_type = "SCRIPT" if self.is_script else self.outcome.statement_type
        if self.result_table and not self.is_script:
            query["destinationTable"] = self.result_table.reference()
        status = {"state": "RUNNING" if running else "DONE"}
        if self.error and not running:
            status |= {"errorResult": self.error.error_proto()}
            status |= {"errors": [self.error.error_proto()]}
        return {
            "kind": "bigquery#job",
            "id": f"{self.project}:{self.location}.{self.id}",
            "jobReference": self.reference(),
            "configuration": {
                "jobType": self.kind.upper(),
                self.kind: query,
                "labels": self.labels,
            },
            "status": status,
            "statistics": {
                "creationTime": str(int(self.created * 1000)),
                "query": {"statementType": statement_type, **self.affected_rows()},
            },
        }

    def results(self, running, options, int64_timestamps):
        reply = {"jobReference": self.reference(), "jobComplete": not running}
        if running:
            return reply
        if self.error:
            raise self.error
        if self.result_table:
            fields = self.outcome.fields
            reply["schema"] = schema.to_json(fields)
            reply |= rest_values.page(fields, self.outcome.rows, options, int64_timestamps)
        return reply | self.affected_rows()


class Jobs:
    """Callers hold the catalog's lock."""

    def __init__(self, catalog, sql, buckets, faults):
        self.buckets = buckets
        self.catalog = catalog
        self.sql = sql
        self.faults = faults
        self.jobs = {}
        self.by_request_id = {}

    def insert(self, call, body, data=None):
        reference = body.get("jobReference") or {}
        configuration = body.get("configuration") or {}
        kind = "load" if "load" in configuration else "query"
        if kind not in configuration:
            raise unmodelled("jobs other than queries and loads")
        if configuration.get("dryRun") or "destinationTable" in configuration.get("query", {}):
            raise unmodelled("dryRun or a chosen destinationTable")
        job_id, location = reference.get("jobId"), reference.get("location")
        job = self._run(call, job_id, location, configuration[kind], kind, data)
        return job.to_json(self._is_running(call, job))

    def query(self, call, body):
        request_id = body.get("requestId")
        if request_id and (len(request_id) > 36 or not request_id.isascii()):
            raise invalid("requestId must be at most 36 ASCII characters")
        if body.get("dryRun"):
            raise unmodelled("dryRun")
        job = self.by_request_id.get((call.project, request_id))
        if not job or self.catalog.now(call.project) - job.created > REQUEST_ID_SECONDS:
            job = self._run(call, None, body.get("location"), body)
            job.labels = body.get("labels", {})
            # Only statements that change something are protected from repeats.
            if request_id and not job.error and not job.result_table:
                self.by_request_id[call.project, request_id] = job
        int64_timestamps = (body.get("formatOptions") or {}).get("useInt64Timestamp")
        results = job.results(self._is_running(call, job), body, int64_timestamps)
        return {"kind": "bigquery#queryResponse", **results}

    def get(self, call, job_id, options):
        job = self._find(call, job_id, options)
        return job.to_json(self._is_running(call, job))

    def cancel(self, call, job_id, options):
        job = self._find(call, job_id, options)
        if job.seems_running:
            job.seems_running = False
            job.error = Refusal("CANCELLED", "Job execution was cancelled", "stopped")
        return {"kind": "bigquery#jobCancelResponse", "job": job.to_json(False)}

    def select(self, project, options):
        if options.get("projection") == "full" and options.get("stateFilter") == "running":
            jobs = reversed(self.jobs.values())
            return [
                job.to_json(True) for job in jobs if job.project == project and job.seems_running
            ]
        if "parentJobId" not in options or options.get("projection") != "full":
            raise unmodelled("listing jobs other than a script's or the running ones, in full")
        job = self.jobs.get((project, options["parentJobId"]))
        return [job.last_statement().to_json(False)] if job and job.is_script else []

    def get_query_results(self, call, job_id, options, int64_timestamps):
        job = self._find(call, job_id, options)
        results = job.results(self._is_running(call, job), options, int64_timestamps)
        return {"kind": "bigquery#getQueryResultsResponse", **results}

    def _is_running(self, call, job):
        is_stopped = job.error is not None and job.error.reason == "stopped"
        job.seems_running = not is_stopped and self.faults.fire(call, "delay_job") is not None
        return job.seems_running

    def _find(self, call, job_id, options):
        job = self.jobs.get((call.project, job_id))
        searched = [options["location"].lower()] if options.get("location") else MULTI_REGIONS
        if job is None or job.location.lower() not in searched:
            raise not_found(f"Job {call.project}:{job_id}")
        return job

    def _run(self, call, job_id, location, query, kind="query", data=None):
        job_id = job_id or f"job_{secrets.token_hex(12)}"
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,1024}", job_id):
            raise invalid(f'Invalid job ID "{job_id}".')
        if existing := self.jobs.get((call.project, job_id)):
            raise duplicate(f"Job {call.project}:{existing.location}.{job_id}")
        if kind == "query" and not query.get("query"):
            raise invalid("Required parameter is missing: query")
        job = Job(call.project, job_id, location, query, self.catalog.now(call.project), kind)
        context = Context(call.project, query.get("defaultDataset") or {}, location)
        try:
            job.outcome = self._execute(call, kind, query, context, data)
        except Refusal as refusal:
            job.error = refusal
        job.location = context.location or "US"
        if job.outcome.fields:
            job.result_table = self._store_result(job)
        self.jobs[call.project, job_id] = job
        return job

    def _execute(self, call, kind, query, context, data):
        if rule := self.faults.fire(call, "fail_job"):
            raise Refusal("INVALID_ARGUMENT", rule["message"], rule["reason"])
        if kind == "load":
            return self._load(query, context, data)
        if query.get("useLegacySql") is not False:
            raise invalid_query(
                "The BigQuery double does not model legacy SQL, which is the default: "
                "set useLegacySql to false"
            )
        if len(query["query"]) > MAX_QUERY_CHARACTERS:
            raise invalid("The query is too large. The maximum length is 1024.00K characters.")
        context.parameters = rest_values.parameters(query)
        script = FRESH_SCRIPT.match(query["query"])
        context.is_stale = bool(self.faults.fire(call, "stale_reads")) and not script
        return self.sql.execute(query["query"][script.end() if script else 0 :], context)

    def _load(self, load, context, upload):
        if (upload is None) != ("sourceUris" in load):
            raise invalid("A load job needs either source URIs or an upload")
        if len(load.get("sourceUris", [])) > MAX_SOURCE_URIS:
            raise invalid(f"Too many sources provided. Limit is {MAX_SOURCE_URIS}.")
        settings = [load.get(key) for key in ("sourceFormat", "writeDisposition", "schema")]
        if settings != ["NEWLINE_DELIMITED_JSON", "WRITE_APPEND", None]:
            raise unmodelled("loads other than appending JSON in the table's own schema")
        names = [load["destinationTable"][key] for key in ("projectId", "datasetId", "tableId")]
        table = self.catalog.table(*names)
        context.location = context.location or table.dataset.location
        if table.is_view or table.is_cdc or context.location != table.dataset.location:
            raise invalid(f"Cannot load into {table.id} from {context.location}")
        objects = [data for uri in load.get("sourceUris", []) for data in self.buckets.read(uri)]
        objects += [upload] if upload else []
        rows = [row for data in objects for row in storage.read_rows(table.fields, data)]
        table.append(table.fields, rows)
        return Outcome("LOAD")

    def _store_result(self, job):
        name = "_results_" + re.sub(r"[^a-z0-9]", "_", job.location.lower())
        dataset = self.catalog.projects[job.project].get(name) or self.catalog.create_dataset(
            job.project, name, {"location": job.location}
        )
        table = self.catalog.create_table(
            dataset, f"anon{secrets.token_hex(16)}", job.outcome.fields, {}, is_result=True
        )
        table.replace_rows(job.outcome.rows)
        return table
