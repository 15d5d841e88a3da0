/*
 * job.c
 *	  Starting a job, and running a query to its end.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/ipc.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

#include "sinks/bigquery/query.h"
#include "transport/backoff.h"

#define JOB_ATTEMPTS 3
#define JOB_ID_BYTES 16
#define FIRST_DELAY_MS 20
#define MAX_DELAY_MS 1000

/* Of a small query: how many rows a reply may hold, and how long BigQuery may hold it back. */
#define PAGE_ROWS 1000
#define MAX_WAIT_MS 10000

/* A table's resource does not show max_staleness, and a view may hide such a table. */
#define FRESH_PREFIX "SET @@max_staleness_override = INTERVAL 0 SECOND;\n"

#define SEARCH_LABEL "gcsink_query"

/* A job that may be running. */
typedef struct Attempt
{
	const QueryJob *query;
	MemoryContext context;
	const char *id; /* NULL until jobs.query has told it */
	const char *location;
	const char *label; /* by which it can be found meanwhile */
	Status *status;
} Attempt;

static Attempt *running = NULL;

/* Reasons for which a job fails, other than a fault in the query. */
static const struct
{
	const char *reason;
	StatusCode code;
} job_errors[] = {
	{"backendError", STATUS_CODE_UNAVAILABLE},
	{"jobBackendError", STATUS_CODE_UNAVAILABLE},
	{"internalError", STATUS_CODE_INTERNAL},
	{"jobInternalError", STATUS_CODE_INTERNAL},
	{"rateLimitExceeded", STATUS_CODE_RESOURCE_EXHAUSTED},
	{"jobRateLimitExceeded", STATUS_CODE_RESOURCE_EXHAUSTED},
	{"accessDenied", STATUS_CODE_PERMISSION_DENIED},
	{"notFound", STATUS_CODE_NOT_FOUND},
};

char *
bq_new_job_id(void)
{
	char random[JOB_ID_BYTES];
	char digits[2 * JOB_ID_BYTES + 1] = {0};

	if (!pg_strong_random(random, sizeof(random)))
		ereport(ERROR, errcode(ERRCODE_INTERNAL_ERROR), errmsg("could not generate a job id"));
	hex_encode(random, sizeof(random), digits);
	return psprintf("gcsink_%s", digits);
}

static gcsink_noreturn void
report_failure(const QueryJob *query, const Status *status)
{
	status_raise(status, "query BigQuery table \"%s\"", query->destination->address);
}

bool
bq_job_is_done(const json_t *job)
{
	const char *state = json_member_text(json_object_get(job, "status"), "state");

	return state != NULL && strcmp(state, "DONE") == 0;
}

static char *
job_url(const Destination *destination, const char *collection, const char *id, const char *action,
		const char *location)
{
	char *url = psprintf("%s/%s/%s%s", bq_project_url(destination->project_id), collection,
						 url_escape(id), action);

	return location != NULL ? psprintf("%s?location=%s", url, url_escape(location)) : url;
}

json_t *
bq_find_job(const Destination *destination, const char *id, const char *location)
{
	const BigQuery *bigquery = destination->state;
	Status status;
	json_t *job = http_json(&bigquery->rest, "GET", job_url(destination, "jobs", id, "", location),
							NULL, &status);

	if (job == NULL && status.code != STATUS_CODE_NOT_FOUND)
		status_raise(&status, "look up a job for BigQuery table \"%s\"", destination->address);
	return job;
}

json_t *
bq_job_resource(const Destination *destination, const char *id, const char *location,
				json_t *configuration)
{
	return json_own(json_pack("{s{ss ss ss*} sO}", "jobReference", "projectId",
							  destination->project_id, "jobId", id, "location", location,
							  "configuration", configuration));
}

/* The id makes the request safe to repeat. */
json_t *
bq_insert_job(const Destination *destination, const char *id, const char *location,
			  json_t *configuration, Status *status)
{
	const BigQuery *bigquery = destination->state;
	const char *project = destination->project_id;

	return http_json(&bigquery->rest, "POST", psprintf("%s/jobs", bq_project_url(project)),
					 bq_job_resource(destination, id, location, configuration), status);
}

/* Each reply repeats the parameters, so only the last one is kept. */
static json_t *
wait_for_job(const Destination *destination, const char *id, const char *location)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink job", ALLOCSET_SMALL_SIZES);

	for (int polls = 0;; polls++)
	{
		MemoryContext caller = MemoryContextSwitchTo(context);
		json_t *job = bq_find_job(destination, id, location);

		MemoryContextSwitchTo(caller);
		if (job == NULL)
			ereport(ERROR, errcode(ERRCODE_FDW_ERROR),
					errmsg("could not find BigQuery job \"%s\", which has been started", id),
					errhint("Set option \"location\" on server \"%s\" to that of the dataset.",
							destination->server_name));
		if (bq_job_is_done(job))
			return job;
		MemoryContextReset(context);
		backoff_sleep(backoff_delay_ms(polls / 2, FIRST_DELAY_MS, MAX_DELAY_MS));
	}
}

bool
bq_job_has_succeeded(const Destination *destination, const json_t *job, Status *status)
{
	const BigQuery *bigquery = destination->state;
	const json_t *error = json_object_get(json_object_get(job, "status"), "errorResult");
	const char *reason = json_member_text(error, "reason");
	const char *message = json_member_text(error, "message");

	if (error == NULL)
		return true;
	*status = (Status){.code = STATUS_CODE_INVALID_ARGUMENT,
					   .message = message ? remote_message(bytes_of_string(message), NIL) : "",
					   .address = bigquery->rest.address};
	for (size_t i = 0; reason != NULL && i < lengthof(job_errors); i++)
	{
		if (strcmp(reason, job_errors[i].reason) == 0)
			status->code = job_errors[i].code;
	}

	/* Only its text tells a conflict with other DML from a fault in the statement. */
	if (strstr(status->message, "Could not serialize access") != NULL)
		status->code = STATUS_CODE_ABORTED;
	return false;
}

static void
take_reference(Attempt *attempt, const json_t *job)
{
	const json_t *reference = json_object_get(job, "jobReference");

	if (json_member_text(reference, "jobId") != NULL)
		attempt->id = json_member_text(reference, "jobId");
	if (json_member_text(reference, "location") != NULL)
		attempt->location = json_member_text(reference, "location");
}

static bool
send_cancel(const Attempt *attempt)
{
	const Destination *destination = attempt->query->destination;
	const BigQuery *bigquery = destination->state;

	return attempt->id != NULL &&
		   http_json_in_passing(
			   &bigquery->rest, "POST",
			   job_url(destination, "jobs", attempt->id, "/cancel", attempt->location)) != NULL;
}

/* A repeated jobs.query can have started several. */
static void
cancel_by_label(Attempt *attempt)
{
	const Destination *destination = attempt->query->destination;
	const BigQuery *bigquery = destination->state;
	const json_t *jobs = json_object_get(
		http_json_in_passing(
			&bigquery->rest, "GET",
			psprintf("%s/jobs?projection=full&stateFilter=pending&stateFilter=running"
					 "&fields=jobs(jobReference,configuration/labels)",
					 bq_project_url(destination->project_id))),
		"jobs");

	for (size_t i = 0; i < json_array_size(jobs); i++)
	{
		const json_t *job = json_array_get(jobs, i);
		const char *label = json_member_text(
			json_object_get(json_object_get(job, "configuration"), "labels"), SEARCH_LABEL);

		take_reference(attempt, job);
		if (label != NULL && strcmp(label, attempt->label) == 0 && !send_cancel(attempt))
			break;
	}
}

/* Each request has a short timeout, so a second interrupt can wait, and leaves no job running. */
static void
cancel_attempt(Attempt *attempt)
{
	MemoryContext previous = MemoryContextSwitchTo(attempt->context);

	HOLD_INTERRUPTS();
	if (attempt->id != NULL)
		send_cancel(attempt);
	else
		cancel_by_label(attempt);
	RESUME_INTERRUPTS();
	MemoryContextSwitchTo(previous);
}

static void
cancel_at_exit(int code, Datum argument)
{
	if (running != NULL)
		cancel_attempt(running);
}

/* What jobs.insert and jobs.query have in common. */
static json_t *
query_settings(const QueryJob *query)
{
	const Destination *destination = query->destination;
	const BigQuery *bigquery = destination->state;
	json_t *parameters = json_array_size(query->parameters) > 0 ? query->parameters : NULL;
	json_t *dataset = bigquery->query != NULL && bigquery->dataset != NULL
						  ? json_pack("{ss ss}", "projectId", destination->project_id, "datasetId",
									  bigquery->dataset)
						  : NULL;

	return json_own(json_pack("{ss+ sb sb ss* sO* so*}", "query",
							  query->is_fresh ? FRESH_PREFIX : "", query->sql, "useLegacySql",
							  false, "useQueryCache", false, "parameterMode",
							  parameters != NULL ? "NAMED" : NULL, "queryParameters", parameters,
							  "defaultDataset", dataset));
}

/* This and run_for_rows() return NULL only if no job is running. */
static json_t *
run_job(Attempt *attempt)
{
	const Destination *destination = attempt->query->destination;
	json_t *configuration = json_own(json_pack("{sO}", "query", query_settings(attempt->query)));
	Status *status = attempt->status;
	json_t *job;

	attempt->id = attempt->label;
	job = bq_insert_job(destination, attempt->id, attempt->location, configuration, status);
	if (job == NULL && status->code == STATUS_CODE_INVALID_ARGUMENT)
		return NULL;
	if (job == NULL && status->code != STATUS_CODE_ALREADY_EXISTS)
		report_failure(attempt->query, status);
	take_reference(attempt, job);
	if (!bq_job_is_done(job))
		job = wait_for_job(destination, attempt->id, attempt->location);
	return bq_job_has_succeeded(destination, job, status) ? job : NULL;
}

static json_t *
run_for_rows(Attempt *attempt)
{
	const Destination *destination = attempt->query->destination;
	const BigQuery *bigquery = destination->state;
	int wait_ms = Min(MAX_WAIT_MS, bigquery->rest.timeout_ms / 2);
	json_t *request = query_settings(attempt->query);
	json_t *reply;

	bq_require(json_object_update(
		request,
		json_own(json_pack("{ss* s{ss} s{sb} si si}", "location", attempt->location, "labels",
						   SEARCH_LABEL, attempt->label, "formatOptions", "useInt64Timestamp", true,
						   "maxResults", PAGE_ROWS, "timeoutMs", wait_ms))));
	reply = http_json(&bigquery->rest, "POST",
					  psprintf("%s/queries", bq_project_url(destination->project_id)), request,
					  attempt->status);
	for (int polls = 0; reply != NULL && !json_is_true(json_object_get(reply, "jobComplete"));
		 polls++)
	{
		take_reference(attempt, reply);
		if (attempt->id == NULL)
			ereport(ERROR, errcode(ERRCODE_PROTOCOL_VIOLATION),
					errmsg("BigQuery did not say which job runs a query"));
		backoff_sleep(backoff_delay_ms(polls / 2, FIRST_DELAY_MS, MAX_DELAY_MS));
		reply = http_json(
			&bigquery->rest, "GET",
			psprintf("%s%cformatOptions.useInt64Timestamp=true&maxResults=%d&timeoutMs=%d",
					 job_url(destination, "queries", attempt->id, "", attempt->location),
					 attempt->location != NULL ? '&' : '?', PAGE_ROWS, wait_ms),
			NULL, attempt->status);
	}
	if (reply == NULL && status_is_transient(attempt->status))
		report_failure(attempt->query, attempt->status);
	return reply;
}

/* A job goes on, and is billed, whether or not anybody still waits for it. */
static json_t *
run_attempt(const QueryJob *query, json_t *(*run)(Attempt *attempt), Status *status)
{
	static bool cancels_at_exit = false;
	Attempt *attempt = palloc(sizeof(Attempt));
	Attempt *outer = running;
	json_t *job;

	*attempt =
		(Attempt){query, CurrentMemoryContext, NULL, query->location, bq_new_job_id(), status};

	/* PG_ENSURE_ERROR_CLEANUP would forbid transport_wait_hook to add a callback of its own. */
	if (!cancels_at_exit)
		before_shmem_exit(cancel_at_exit, (Datum) 0);
	cancels_at_exit = true;
	running = attempt;
	PG_TRY();
	{
		job = run(attempt);
	}
	PG_CATCH();
	{
		running = outer;
		cancel_attempt(attempt);
		PG_RE_THROW();
	}
	PG_END_TRY();
	running = outer;
	return job;
}

json_t *
bq_run_once(const QueryJob *query, Status *status)
{
	return run_attempt(query, run_job, status);
}

static bool
find_result(json_t *job, TableName *name)
{
	return json_unpack(job, "{s{s{s{ss ss ss}}}}", "configuration", "query", "destinationTable",
					   "projectId", &name->project, "datasetId", &name->dataset, "tableId",
					   &name->table) == 0;
}

/* A script runs its statements as jobs of their own, which are listed newest first. */
static json_t *
last_statement(const QueryJob *query, const json_t *script)
{
	const BigQuery *bigquery = query->destination->state;
	const char *id = json_member_text(json_object_get(script, "jobReference"), "jobId");
	Status status;
	json_t *list;

	if (id == NULL)
		return NULL;
	list = http_json(&bigquery->rest, "GET",
					 psprintf("%s/jobs?projection=full&parentJobId=%s",
							  bq_project_url(query->destination->project_id), url_escape(id)),
					 NULL, &status);
	if (list == NULL)
		report_failure(query, &status);
	return json_array_get(json_object_get(list, "jobs"), 0);
}

static bool
is_refusal(const Status *status)
{
	return status->code == STATUS_CODE_INVALID_ARGUMENT || status->code == STATUS_CODE_NOT_FOUND;
}

json_t *
bq_run_statement(const QueryJob *query)
{
	for (int attempt = 1;; attempt++)
	{
		bool is_for_rows = query->is_small && attempt == 1;
		Status status;
		json_t *job = run_attempt(query, is_for_rows ? run_for_rows : run_job, &status);

		if (job != NULL || (query->is_trial && is_refusal(&status)))
			return job;

		/* The status of jobs.query does not tell a passing fault in its job from a bad query. */
		if (is_for_rows && is_refusal(&status))
			continue;
		if (!status_is_transient(&status) || attempt == JOB_ATTEMPTS)
			report_failure(query, &status);
		backoff_sleep(backoff_delay_ms(attempt, FIRST_DELAY_MS * 5, MAX_DELAY_MS));
	}
}

TableName
bq_result_table(const QueryJob *query, json_t *job)
{
	TableName name;

	if (!find_result(job, &name) && !find_result(last_statement(query, job), &name))
		ereport(ERROR, errcode(ERRCODE_PROTOCOL_VIOLATION),
				errmsg("BigQuery did not say where the result of a query is"));
	return name;
}
