/*
 * scan.c
 *	  Reading a table, or the results of queries on it, through the Storage Read API.
 *
 * The few rows of a look-up come with its query's reply instead.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "change/wire.h"
#include "google/bigquery/read.pb-c.h"
#include "sinks/bigquery/avro.h"
#include "sinks/bigquery/query.h"
#include "transport/backoff.h"
#include "transport/rpc.h"

/* How often in a row a stream may break without giving a row. */
#define MAX_FAILURES 5
#define FIRST_DELAY_MS 50
#define MAX_DELAY_MS 5000

enum
{
	RESPONSE_AVRO_ROWS = 3,
	RESPONSE_ROW_COUNT = 6,
	AVRO_ROWS_BINARY_ROWS = 1
};

typedef StorageType(ReadSession) ReadSession;

typedef struct TableScan
{
	ScanPlan plan;
	bool has_begun;
	json_t *job; /* has finished, and its result is yet to be read */

	/* One result: either the rows that came with a query's reply, or a read session. */
	MemoryContext context;
	ResultPage *page;
	ReadSession *session;
	RowDecoder *decoder;
	size_t stream;
	int64 offset;
	RpcCall *call;
	int failures;
} TableScan;

static gcsink_noreturn void
report_failure(const TableScan *scan, const Status *status)
{
	status_raise(status, "read BigQuery table \"%s\"", scan->plan.destination->address);
}

static void
open_session(TableScan *scan, const char *path)
{
	const Destination *destination = scan->plan.destination;
	StorageType(CreateReadSessionRequest) request = STORAGE(CREATE_READ_SESSION_REQUEST__INIT);
	ReadSession session = STORAGE(READ_SESSION__INIT);
	StorageType(ReadSession__TableReadOptions) options =
		STORAGE(READ_SESSION__TABLE_READ_OPTIONS__INIT);
	StorageType(AvroSerializationOptions) avro = STORAGE(AVRO_SERIALIZATION_OPTIONS__INIT);
	Status status;
	ListCell *cell;

	avro.enable_display_name_attribute = true;
	options.output_format_serialization_options_case = STORAGE(
		READ_SESSION__TABLE_READ_OPTIONS__OUTPUT_FORMAT_SERIALIZATION_OPTIONS_AVRO_SERIALIZATION_OPTIONS);
	options.avro_serialization_options = &avro;
	options.selected_fields = palloc(sizeof(char *) * list_length(scan->plan.selected_fields));
	foreach (cell, scan->plan.selected_fields)
		options.selected_fields[options.n_selected_fields++] = lfirst(cell);
	if (scan->plan.restriction != NULL)
		options.row_restriction = (char *) scan->plan.restriction;
	session.table = (char *) path;
	session.data_format = STORAGE(DATA_FORMAT__AVRO);
	session.read_options = &options;
	request.parent = psprintf("projects/%s", destination->project_id);
	request.read_session = &session;
	request.max_stream_count = 1;

	scan->session = rpc_call(&destination->endpoint, BQ_READ_METHOD("CreateReadSession"),
							 bq_routing("read_session.table", path), &request.base,
							 storage_descriptor(read_session), &status);
	if (scan->session == NULL)
		report_failure(scan, &status);
	scan->stream = 0;
	scan->offset = 0;

	/* An empty table has no streams. */
	if (scan->session->n_streams == 0)
		return;
	if (scan->session->schema_case != STORAGE(READ_SESSION__SCHEMA_AVRO_SCHEMA))
		bq_avro_malformed();
	scan->decoder = bq_decoder_make(destination, scan->session->avro_schema->schema,
									scan->plan.names, scan->plan.is_own_table);
}

/* Runs the next query, if the scan takes any.  False if there is nothing more to read. */
static bool
begin_result(TableScan *scan)
{
	ScanPlan *plan = &scan->plan;

	if (scan->has_begun && plan->lookup == NULL)
		return false;
	scan->has_begun = true;
	scan->page = NULL;
	scan->session = NULL;
	scan->decoder = NULL;
	MemoryContextReset(scan->context);
	if (plan->lookup != NULL &&
		(plan->query.parameters = bq_lookup_take_keys(plan->lookup)) == NULL)
		return false;
	if (plan->query.sql != NULL)
		scan->job = bq_run_statement(&plan->query);
	return true;
}

static void
open_result(TableScan *scan)
{
	const ScanPlan *plan = &scan->plan;
	const BigQuery *bigquery = plan->destination->state;
	json_t *job = scan->job;

	scan->job = NULL;
	if (job == NULL)
		open_session(scan, bigquery->path);
	else if ((scan->page = bq_page_open(plan->destination, job, plan->names, plan->is_own_table)) ==
			 NULL)
	{
		TableName result = bq_result_table(&plan->query, job);

		open_session(scan, bq_table_path(result.project, result.dataset, result.table));
	}
}

/* Runs the plan's first query at once.  False if BigQuery refuses it. */
static bool
try_query(TableScan *scan)
{
	MemoryContext caller = MemoryContextSwitchTo(scan->context);

	scan->plan.query.is_trial = true;
	begin_result(scan);
	scan->plan.query.is_trial = false;
	MemoryContextSwitchTo(caller);
	return scan->job != NULL;
}

static void
adopt_plan(TableScan *scan, ScanPlan plan)
{
	*scan = (TableScan){plan, .context = scan->context};
}

/* Saves asking for the table's schema, since the query's reply shows whether it was as expected. */
static bool
try_look_up(TableScan *scan, const Destination *destination, const ScanSpec *spec)
{
	RemoteTable table = bq_expected_table(destination);
	Field result;

	adopt_plan(scan, bq_plan_scan(destination, &table, spec, false));
	for (int i = 0; i < destination->table->column_count; i++)
	{
		if (spec->wanted[i] && scan->plan.names[i] == NULL)
			return false;
	}

	/* No reply would show that a field has been widened for a key that is left out. */
	if (scan->plan.lookup == NULL || bq_lookup_key_count(scan->plan.lookup) < spec->key_count ||
		!try_query(scan))
		return false;
	result = bq_page_columns(scan->job);
	return bq_plan_fits(&scan->plan, spec, &result);
}

void *
bq_scan_begin(Destination *destination, const ScanSpec *spec)
{
	TableScan *scan = palloc0(sizeof(TableScan));

	scan->context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink read session", ALLOCSET_SMALL_SIZES);

	/* No reply shows the fields that a rewrite would clear. */
	if (spec->key_count > 0 && !spec->account_only && !spec->for_rewrite &&
		try_look_up(scan, destination, spec))
		bq_check_columns(&scan->plan, spec);
	else
	{
		RemoteTable table =
			spec->account_only ? bq_assumed_table(destination) : bq_find_table(destination);

		adopt_plan(scan, bq_plan_scan(destination, &table, spec, true));
		bq_check_columns(&scan->plan, spec);
		if (scan->plan.query.is_trial && !spec->account_only && !try_query(scan))
			adopt_plan(scan, bq_plan_scan(destination, &table, spec, false));
	}
	if (spec->account != NULL)
		*spec->account = scan->plan.account;
	return scan->plan.account.statement != NULL ? scan : NULL;
}

static void
start_call(TableScan *scan)
{
	StorageType(ReadRowsRequest) request = STORAGE(READ_ROWS_REQUEST__INIT);

	request.read_stream = scan->session->streams[scan->stream]->name;
	request.offset = scan->offset;
	scan->call = rpc_start(&scan->plan.destination->endpoint, BQ_READ_METHOD("ReadRows"),
						   bq_routing("read_stream", request.read_stream), 0);
	rpc_send(scan->call, rpc_pack(&request.base), true);
}

/* Moves on to the next stream, or makes ready to resume this one. */
static void
end_call(TableScan *scan)
{
	const Status *status = rpc_status(scan->call);
	long delay_ms = status->retry_delay_ms;

	if (status->code == STATUS_CODE_OK)
	{
		scan->stream++;
		scan->offset = 0;
		scan->failures = 0;
	}
	else if ((status_is_transient(status) || status->code == STATUS_CODE_UNAUTHENTICATED) &&
			 delay_ms <= MAX_DELAY_MS && scan->failures < MAX_FAILURES)
	{
		if (delay_ms == 0)
			delay_ms = backoff_delay_ms(scan->failures, FIRST_DELAY_MS, MAX_DELAY_MS);
		scan->failures++;
		backoff_sleep(delay_ms);
	}
	else
		report_failure(scan, status);
	rpc_close(scan->call);
	scan->call = NULL;
}

static void
read_response(TableScan *scan, Bytes message)
{
	Bytes rows = bytes_of_string("");
	int64 count = 0;
	WireField field;
	WireField inner;

	while (wire_read_field(&message, &field))
	{
		if (field.number == RESPONSE_ROW_COUNT)
			count = (int64) field.integer;
		while (field.number == RESPONSE_AVRO_ROWS && wire_read_field(&field.bytes, &inner))
		{
			if (inner.number == AVRO_ROWS_BINARY_ROWS)
				rows = inner.bytes;
		}
	}
	bq_decoder_feed(scan->decoder, rows, count);
}

/* Gives the decoder more rows, or opens a page.  False at the end of the scan. */
static bool
fetch(TableScan *scan)
{
	Bytes message;

	for (;;)
	{
		if (scan->session == NULL || scan->stream == scan->session->n_streams)
		{
			if (scan->job == NULL && !begin_result(scan))
				return false;
			open_result(scan);
			if (scan->page != NULL)
				return true;
		}
		else if (scan->call == NULL)
			start_call(scan);
		else if (rpc_next(scan->call, &message, scan->plan.destination->endpoint.timeout_ms))
			break;
		else
			end_call(scan);
	}
	read_response(scan, message);
	return true;
}

bool
bq_scan_next(void *state, Value *row)
{
	TableScan *scan = state;

	while (scan->page != NULL ? !bq_page_next(scan->page, row)
							  : scan->decoder == NULL || !bq_decoder_next(scan->decoder, row))
	{
		MemoryContext caller = MemoryContextSwitchTo(scan->context);
		bool more = fetch(scan);

		MemoryContextSwitchTo(caller);
		if (!more)
			return false;
	}
	scan->offset++;
	scan->failures = 0;
	return true;
}

static double
count_rows(const ScanPlan *plan)
{
	QueryJob query = plan->query;
	json_t *job;
	const char *count;

	query.sql = psprintf("SELECT COUNT(*) AS n FROM %s", bq_source(plan->destination));
	query.is_small = true;
	job = bq_run_statement(&query);
	if (json_unpack(job, "{s[{s[{ss}]}]}", "rows", "f", "v", &count) != 0)
		ereport(ERROR, errcode(ERRCODE_FDW_ERROR),
				errmsg("could not count the rows of BigQuery table \"%s\"",
					   plan->destination->address));
	return strtod(count, NULL);
}

double
bq_scan_estimate(void *state)
{
	const TableScan *scan = state;

	if (scan->plan.account.is_sampled)
		return scan->plan.row_count;
	return scan->plan.query.sql != NULL ? count_rows(&scan->plan)
										: (double) scan->session->estimated_row_count;
}
