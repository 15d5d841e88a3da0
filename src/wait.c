/*
 * wait.c
 *	  gcsink.wait_for_delivery(), for subscriptions and servers alike.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "cdc/await.h"
#include "cdc/subscription.h"
#include "delivery/catalog.h"
#include "delivery/jobs.h"
#include "fdw/outbox.h"
#include "fdw/status.h"

/* The destination of one of the transaction's chunks, or 0 if all have been delivered. */
static int64
find_undelivered(const char *server, int64 xid)
{
	OutboxScan *scan = outbox_scan_server(server, BTEqualStrategyNumber, xid, SnapshotSelf);
	Chunk chunk = {0};

	outbox_next(scan, &chunk);
	outbox_end(scan);
	return chunk.destination;
}

static bool
wait_for_server(Wait *wait, const char *server, const int64 *xids, int count)
{
	uint64 wakeups = count > 0 ? job_wake(JOB_OUTBOX, MyDatabaseId, server) : 0;

	for (int i = 0; i < count;)
	{
		int64 destination = find_undelivered(server, xids[i]);
		DestinationStatus status;
		Job job;

		if (destination == 0)
		{
			i++;
			continue;
		}
		if (job_is_suspended_by_me(JOB_OUTBOX, server))
			ereport(ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
					errmsg("delivery for server \"%s\" is waiting for this transaction", server),
					errhint("Commit first."));
		if (job_inspect(JOB_OUTBOX, server, &job) && job_has_failed(&job, wakeups))
			poll_report_failure(server, job.trouble.sqlstate, job.trouble.message);
		status_await(server, destination, xids[i]);
		status_inspect(server, destination, &status);
		if (trouble_needs_help(&status.trouble) && status.failed_wakeups >= wakeups)
			poll_report_failure(server, status.trouble.sqlstate, status.trouble.message);
		poll_report_progress(wait, server,
							 status.trouble.since != 0 ? status.trouble.message : NULL,
							 psprintf("%d transactions to go", count - i));
		MemoryContextReset(CurrentMemoryContext);
		if (!poll_pause(wait))
			return false;
	}
	return true;
}

static void
warn_of_rejections(const char *name)
{
	Rows rows = catalog_query("SELECT count(*) FROM gcsink.rejections"
							  " WHERE $1 IS NULL OR source = $1",
							  param_name(name));
	int64 count = rows_int(rows, 0, "count");

	if (count > 0)
		ereport(WARNING,
				errmsg_plural("%lld row has been rejected", "%lld rows have been rejected", count,
							  (long long) count),
				errhint("See the view gcsink.rejected_rows."));
}

GCSINK_SQL_FUNCTION(gcsink_wait_for_delivery)
{
	char *name = PG_ARGISNULL(0) ? NULL : text_to_cstring(PG_GETARG_TEXT_PP(0));
	TimestampTz start = GetCurrentTimestamp();
	Wait wait = {.deadline = DT_NOEND, .last_report = start};
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink wait", ALLOCSET_SMALL_SIZES);
	MemoryContext previous;
	List *subscriptions;
	ListCell *cell;
	Rows servers;
	bool delivered = true;

	jobs_require_preload();
	PreventCommandDuringRecovery("gcsink.wait_for_delivery()");
	if (!PG_ARGISNULL(1))
		wait.deadline = DatumGetTimestampTz(DirectFunctionCall2(
			timestamptz_pl_interval, TimestampTzGetDatum(start), PG_GETARG_DATUM(1)));
	subscriptions = subscriptions_named(name);
	if (subscriptions != NIL)
		wait.position = await_flush_commits();

	/* A subscription's rejected appends are retried through its server's outbox. */
	servers = catalog_query(
		"SELECT server, array_agg(DISTINCT xid) AS xids FROM gcsink.outbox"
		" WHERE xid <> $2 AND ($1 IS NULL OR server = $1 OR (server, address) IN ("
		"	SELECT s.server, t.address FROM gcsink.subscription_settings s"
		"		JOIN gcsink.table_progress t ON t.subscription = s.id WHERE s.name = $1))"
		" GROUP BY server",
		param_name(name), PARAM_INT(U64FromFullTransactionId(GetTopFullTransactionIdIfAny())));

	for (int i = 0; i < servers.count && delivered; i++)
	{
		int count;
		int64 *xids = rows_int_array(servers, i, "xids", &count);
		char *server = rows_text(servers, i, "server");

		previous = MemoryContextSwitchTo(context);
		delivered = wait_for_server(&wait, server, xids, count);
		MemoryContextSwitchTo(previous);
	}
	previous = MemoryContextSwitchTo(context);
	foreach (cell, subscriptions)
		delivered = delivered && await_subscription(&wait, lfirst(cell));
	MemoryContextSwitchTo(previous);
	MemoryContextDelete(context);

	warn_of_rejections(name);
	PG_RETURN_BOOL(delivered);
}
