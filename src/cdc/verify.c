/*
 * verify.c
 *	  gcsink.verify(): counting the rows that differ, and having the sender mend them.
 *
 * A repair names only keys.  The sender writes whatever the source has for them by then, in its
 * place in the stream, so a repair never undoes a newer change.
 */
#include "postgres.h"

#include "funcapi.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "cdc/await.h"
#include "cdc/checks.h"
#include "cdc/commands.h"
#include "cdc/compare.h"
#include "cdc/membership.h"
#include "change/text.h"
#include "delivery/catalog.h"
#include "delivery/commit.h"

#define SAMPLE_KEYS 5
#define REPAIR_ROWS 1000
#define REPAIR_BYTES (1024 * 1024)
#define MAX_ATTEMPTS 3

typedef struct VerifyRequest
{
	const Subscription *subscription;
	const Connection *connection;
	bool repair;
	bool remove_extra;
	bool has_repairs;
} VerifyRequest;

/* Of one table. */
typedef struct Findings
{
	VerifyRequest *request;
	const TableDesc *remote;
	int64 writer;
	bool mends[DIFFERENCE_KINDS];
	int64 source_rows; /* -1 if the table cannot be compared */
	int64 counts[DIFFERENCE_KINDS];
	int64 sample_counts[DIFFERENCE_KINDS];
	StringInfoData samples[DIFFERENCE_KINDS];
	StringInfoData repairs;
	int repair_count;
} Findings;

static void
save_repairs(Findings *findings)
{
	if (findings->repair_count == 0)
		return;
	catalog_query("INSERT INTO gcsink.repairs (writer, remove_extra, frame) VALUES ($1, $2, $3)",
				  PARAM_INT(findings->writer), PARAM_BOOL(findings->request->remove_extra),
				  param_bytes(bytes_of_buffer(&findings->repairs)));
	findings->request->has_repairs = true;
	findings->repair_count = 0;
}

static void
add_repair(Findings *findings, Difference difference, const Value *row)
{
	StringInfo frame = &findings->repairs;
	bool is_extra = difference == ROW_EXTRA;

	if (findings->repair_count++ == 0)
	{
		resetStringInfo(frame);
		frame_begin(frame);
		record_write_table(frame, InvalidOid, table_encode(findings->remote));
	}
	record_write_change(frame, is_extra ? OPERATION_DELETE : OPERATION_INSERT, InvalidOid,
						findings->remote->column_count, is_extra ? NULL : row,
						is_extra ? row : NULL);
	if (findings->repair_count == REPAIR_ROWS || frame->len >= REPAIR_BYTES)
		save_repairs(findings);
}

static void
add_sample(StringInfo samples, const TableDesc *table, const Value *row)
{
	Value *key = palloc(sizeof(Value) * table->column_count);

	for (int i = 0; i < table->column_count; i++)
	{
		key[i] = row[i];
		if (column_is_extra(&table->columns[i]) ||
			(table->key_count > 0 && !table_is_key_column(table, i)))
			key[i].form = VALUE_ABSENT;
	}
	if (samples->len > 0)
		appendStringInfoChar(samples, ',');
	row_append_json(samples, table->columns, table->column_count, key);
}

static void
note_difference(void *argument, Difference difference, Value *row)
{
	Findings *findings = argument;

	findings->counts[difference]++;
	if (row == NULL)
		return;
	if (findings->sample_counts[difference]++ < SAMPLE_KEYS)
		add_sample(&findings->samples[difference], findings->remote, row);
	if (findings->mends[difference])
		add_repair(findings, difference, row);
}

static bool
has_differences(const Findings *findings)
{
	return findings->counts[ROW_MISSING] + findings->counts[ROW_EXTRA] +
			   findings->counts[ROW_DIFFERENT] >
		   0;
}

/* No row if the table has left the subscription. */
static Rows
delivered_table(const Subscription *subscription, Oid relation)
{
	await_table(subscription->name, relation);
	return catalog_query("SELECT * FROM gcsink.subscribed_tables"
						 " WHERE subscription = $1 AND relation = $2 AND published",
						 PARAM_INT(subscription->id), PARAM_OID(relation));
}

static void
compare(VerifyRequest *request, Rows table, Findings *findings)
{
	TableSetup setup = membership_setup(request->subscription, request->connection->sink, table, 0);
	Shape *shape = shape_make(&setup, request->connection, setup.description);
	Destination *destination = destination_open(request->connection, shape->remote);
	bool mends = request->repair && destination->mode != WRITE_APPEND;
	bool owns_rows = !rows_bool(table, 0, "is_shared") && !rows_bool(table, 0, "keeps_rows");

	if (request->remove_extra)
		check_may_remove_extra(request->subscription, rows_oid(table, 0, "relation"));
	*findings = (Findings){
		.request = request,
		.remote = compared_layout(shape),
		.writer = rows_int(table, 0, "writer"),
		.mends = {mends, mends && (owns_rows || request->remove_extra), mends},
		.source_rows = -1,
	};
	for (int i = 0; i < DIFFERENCE_KINDS; i++)
		initStringInfo(&findings->samples[i]);
	initStringInfo(&findings->repairs);

	destination->must_exist = true;
	destination_prepare(destination);
	if (!shape->is_history || (shape->source->key_count > 0 && !rows_bool(table, 0, "is_shared")))
		findings->source_rows = compare_table(request->subscription, rows_oid(table, 0, "relation"),
											  shape, destination, note_difference, findings);
	if (findings->source_rows < 0)
		ereport(
			NOTICE, errmsg("skipping table \"%s\"", shape->source->name),
			errdetail(
				"Its history does not tell which rows remain: it has no key, is shared, or has a truncated partition."));
	save_repairs(findings);
	if (request->repair && !mends && has_differences(findings))
		ereport(WARNING, errmsg("cannot repair table \"%s\"", shape->source->name),
				errdetail("Rows are only appended to its destination."),
				errhint("Drop the destination, and call gcsink.resync() for the table."));
}

static void
add_result(ReturnSetInfo *result, Oid relation, const Findings *findings)
{
	bool skipped = findings->source_rows < 0;
	Datum values[] = {ObjectIdGetDatum(relation),
					  Int64GetDatum(findings->source_rows),
					  Int64GetDatum(findings->counts[ROW_MISSING]),
					  Int64GetDatum(findings->counts[ROW_EXTRA]),
					  Int64GetDatum(findings->counts[ROW_DIFFERENT]),
					  (Datum) 0};
	bool nulls[] = {false, skipped, skipped, skipped, skipped, !has_differences(findings)};

	if (has_differences(findings))
	{
		StringInfoData json;
		const char *const names[] = {"missing", "extra", "different"};

		initStringInfo(&json);
		for (int i = 0; i < DIFFERENCE_KINDS; i++)
		{
			if (findings->counts[i] > 0)
				appendStringInfo(&json, "%c\"%s\":[%.*s]", json.len == 0 ? '{' : ',', names[i],
								 findings->samples[i].len, findings->samples[i].data);
		}
		appendStringInfoChar(&json, '}');
		values[lengthof(values) - 1] =
			DirectFunctionCall1(jsonb_in, CStringGetDatum(utf8_to_server(bytes_of_buffer(&json))));
	}
	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
}

/*
 * False if the table was altered, rewritten or truncated meanwhile, so that what differs may be
 * only that.  The sender notes each of those with a new ready_lsn.
 */
static bool
try_table(VerifyRequest *request, Oid relation, ReturnSetInfo *result)
{
	Rows before = delivered_table(request->subscription, relation);
	Findings findings;
	Rows after;

	if (before.count == 0)
		return true;
	compare(request, before, &findings);
	after = delivered_table(request->subscription, relation);
	if (after.count == 0)
		return true;
	if (rows_int(after, 0, "ready_lsn") != rows_int(before, 0, "ready_lsn") &&
		(has_differences(&findings) || findings.source_rows == 0))
		return false;
	add_result(result, relation, &findings);
	return true;
}

static void
verify_table(VerifyRequest *request, Oid relation, ReturnSetInfo *result)
{
	for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++)
	{
		MemoryContext context =
			AllocSetContextCreate(CurrentMemoryContext, "gcsink verify", ALLOCSET_DEFAULT_SIZES);
		MemoryContext previous = MemoryContextSwitchTo(context);
		bool done = try_table(request, relation, result);

		MemoryContextSwitchTo(previous);
		MemoryContextDelete(context);
		if (done)
			return;
	}
	ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			errmsg("could not verify table \"%s\"", get_rel_name(relation)),
			errdetail("It was altered, rewritten or truncated during each of %d attempts.",
					  MAX_ATTEMPTS));
}

static bool
repairs_are_done(void *name)
{
	Job job;

	return !job_inspect(JOB_SUBSCRIPTION, name, &job) || job.finished ||
		   (job.stream.checked_wakeups > 0 && !job.stream.has_work);
}

static void
await_repairs(void *name)
{
	if (!commit_wait(repairs_are_done, name))
		ereport(WARNING,
				errmsg("gcsink subscription \"%s\" is still repairing rows", (char *) name),
				errhint("Call gcsink.wait_for_delivery() to wait for that."));
}

GCSINK_SQL_FUNCTION(gcsink_verify)
{
	Oid only = PG_ARGISNULL(1) ? InvalidOid : PG_GETARG_OID(1);
	const Subscription *subscription =
		subscription_require(name_argument(fcinfo, 0, "subscription name"));
	VerifyRequest request = {
		.subscription = subscription,
		.connection = subscription_connection(subscription),
		.repair = bool_argument(fcinfo, 2, "repair"),
		.remove_extra = bool_argument(fcinfo, 3, "remove_extra"),
	};
	Rows tables;

	if (request.remove_extra && !request.repair)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("remove_extra is of use only with repair"), errhint("Add repair => true."));
	if (request.repair)
		PreventCommandIfReadOnly("gcsink.verify() with repair");
	InitMaterializedSRF(fcinfo, 0);

	await_table(subscription->name, only);
	tables = catalog_query("SELECT relation::oid FROM gcsink.subscribed_tables"
						   " WHERE subscription = $1 AND published AND $2 IN (0, relation)"
						   " ORDER BY default_name",
						   PARAM_INT(subscription->id), PARAM_OID(only));
	if (OidIsValid(only) && tables.count == 0)
		subscription_report_stranger(subscription, only);
	for (int i = 0; i < tables.count; i++)
		verify_table(&request, rows_oid(tables, i, "relation"),
					 (ReturnSetInfo *) fcinfo->resultinfo);

	/* The next sender finds the repairs. */
	if (request.has_repairs)
	{
		subscription_outrank_others(subscription_suspend(subscription->name));
		commit_add_action(await_repairs,
						  MemoryContextStrdup(TopTransactionContext, subscription->name));
	}
	return (Datum) 0;
}
