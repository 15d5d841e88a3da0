/*
 * setup.c
 *	  BigQuery's share of gcsink.check_setup().
 */
#include "postgres.h"

#include "commands/defrem.h"

#include "google/bigquery/ping.pb-c.h"
#include "google/bigquery/read.pb-c.h"
#include "google/protobuf/empty.pb-c.h"
#include "sinks/bigquery/bigquery.h"
#include "sinks/setup.h"
#include "transport/rpc.h"

/* Of a table that does not exist, BigQuery may say either. */
static void
require_answer(const Status *status)
{
	if (status->code != STATUS_CODE_OK && status->code != STATUS_CODE_NOT_FOUND &&
		status->code != STATUS_CODE_PERMISSION_DENIED)
		status_raise(status, "reach BigQuery");
}

static void
ping_storage(const Destination *destination)
{
	const BigQuery *bigquery = destination->state;
	StorageType(GetWriteStreamRequest) request = STORAGE(GET_WRITE_STREAM_REQUEST__INIT);
	Status status;

	request.name = pstrdup(bigquery->default_stream);
	(void) rpc_call(&destination->endpoint, BQ_WRITE_METHOD("GetWriteStream"),
					bq_routing("name", request.name), &request.base,
					&google__protobuf__empty__descriptor, &status);
	require_answer(&status);
}

static List *
permission_names(const json_t *message)
{
	const json_t *permissions = json_object_get(message, "permissions");
	List *names = NIL;

	for (size_t i = 0; i < json_array_size(permissions); i++)
	{
		const char *name = json_string_value(json_array_get(permissions, i));

		if (name != NULL)
			names = lappend(names, makeString(pstrdup(name)));
	}
	return names;
}

/* BigQuery tells of rights on a table, but not on a dataset. */
static void
check_table_rights(const BigQuery *bigquery, const char *table_url, SetupReport *report)
{
	const json_t *asked = json_own(
		json_pack("{s[ssss]}", "permissions", "bigquery.tables.get", "bigquery.tables.getData",
				  "bigquery.tables.updateData", "bigquery.tables.update"));
	Status status;
	const json_t *reply = http_json(&bigquery->rest, "POST",
									psprintf("%s:testIamPermissions", table_url), asked, &status);

	if (reply == NULL)
		setup_report_failure(report, "rights", &status, NULL);
	else
		setup_report_rights(report, "rights", permission_names(asked), permission_names(reply),
							"Grant roles/bigquery.dataEditor on the dataset.");
}

/*
 * A session costs nothing until it is read.  The table may be missing, closed or a view, so only
 * the words of a refusal tell whether the right to sessions is at fault.
 */
static void
check_session_rights(const Destination *destination, char *table_path, SetupReport *report)
{
	StorageType(CreateReadSessionRequest) request = STORAGE(CREATE_READ_SESSION_REQUEST__INIT);
	StorageType(ReadSession) session = STORAGE(READ_SESSION__INIT);
	Status status;

	session.table = table_path;
	session.data_format = STORAGE(DATA_FORMAT__AVRO);
	request.parent = psprintf("projects/%s", destination->project_id);
	request.read_session = &session;
	request.max_stream_count = 1;
	if (rpc_call(&destination->endpoint, BQ_READ_METHOD("CreateReadSession"),
				 bq_routing("read_session.table", table_path), &request.base,
				 &google__protobuf__empty__descriptor, &status) != NULL)
		setup_report(report, "rights to read", true, "The account may open read sessions.", NULL);
	else if (status.code == STATUS_CODE_PERMISSION_DENIED &&
			 strstr(status.message, "readsessions") != NULL)
		setup_report_failure(report, "rights to read", &status,
							 "Grant roles/bigquery.readSessionUser on the project.");
}

static void
check_bucket_rights(const BigQuery *bigquery, const char *bucket, SetupReport *report)
{
	static char *const permissions[] = {"storage.buckets.get", "storage.objects.create",
										"storage.objects.get", "storage.objects.list",
										"storage.objects.delete"};
	const char *check = psprintf("bucket %s", bucket);
	const char *url = psprintf("/storage/v1/b/%s/iam/testPermissions", url_escape(bucket));
	const json_t *reply;
	List *needed = NIL;
	Status status;

	for (size_t i = 0; i < lengthof(permissions); i++)
	{
		url = psprintf("%s%cpermissions=%s", url, i == 0 ? '?' : '&', permissions[i]);
		needed = lappend(needed, makeString(permissions[i]));
	}
	reply = http_json(&bigquery->storage, "GET", url, NULL, &status);
	if (reply != NULL)
		setup_report_rights(
			report, check, needed, permission_names(reply),
			"Grant roles/storage.objectUser and roles/storage.legacyBucketReader on the bucket.");
	else if (status.code != STATUS_CODE_NOT_FOUND)
		setup_report_failure(report, check, &status, NULL);
	else
		setup_report(report, check, option_bool(report->options_in_use, "create_bucket", false),
					 "The bucket does not exist yet.",
					 "Create it, or set option \"create_bucket\" to 'true'.");
}

static void
check_job_rights(const Destination *destination, SetupReport *report)
{
	const BigQuery *bigquery = destination->state;
	const json_t *dry_run = json_own(
		json_pack("{ss sb sb}", "query", "SELECT 1", "useLegacySql", false, "dryRun", true));
	Status status;

	if (http_json(&bigquery->rest, "POST",
				  psprintf("%s/queries", bq_project_url(destination->project_id)), dry_run,
				  &status))
		setup_report(report, "rights to query", true, "The account may run jobs.", NULL);
	else
		setup_report_failure(report, "rights to query", &status,
							 "Grant roles/bigquery.jobUser on the project.");
}

void
bq_check_setup(Destination *destination, SetupReport *report)
{
	const BigQuery *bigquery = destination->state;
	const char *url = bq_tables_url(destination->project_id, bigquery->dataset);
	Status status;
	const json_t *list =
		http_json(&bigquery->rest, "GET", psprintf("%s?maxResults=1", url), NULL, &status);
	const json_t *first = json_array_get(json_object_get(list, "tables"), 0);
	const char *table = json_member_text(json_object_get(first, "tableReference"), "tableId");
	ListCell *cell;

	require_answer(&status);
	ping_storage(destination);
	setup_report(report, "reachability", true,
				 psprintf("%s and %s answer.", status.address, destination->endpoint.address),
				 NULL);

	/* With a location, the first write creates the dataset. */
	if (list == NULL && strcmp(bigquery->dataset, SETUP_PROBE_NAME) != 0 &&
		(status.code != STATUS_CODE_NOT_FOUND || bigquery->location == NULL))
		setup_report_failure(
			report, "dataset", &status,
			status.code == STATUS_CODE_NOT_FOUND
				? "Create the dataset, or set option \"location\" to have it created."
				: "Grant roles/bigquery.dataEditor on the dataset.");
	if (destination->endpoint.plaintext)
		return;
	if (table != NULL)
		check_table_rights(bigquery, psprintf("%s/%s", url, url_escape(table)), report);
	check_job_rights(destination, report);
	check_session_rights(destination,
						 bq_table_path(destination->project_id, bigquery->dataset,
									   table != NULL ? table : SETUP_PROBE_NAME),
						 report);
	foreach (cell, report->options_in_use)
	{
		if (strcmp(lfirst_node(DefElem, cell)->defname, "gcs_bucket") == 0)
			check_bucket_rights(bigquery, defGetString(lfirst(cell)), report);
	}
}
