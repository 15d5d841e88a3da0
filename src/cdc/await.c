/*
 * await.c
 *	  Waiting until a subscription has delivered what has been committed.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"
#include "replication/message.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "cdc/await.h"
#include "cdc/subscription.h"
#include "delivery/catalog.h"
#include "delivery/jobs.h"

#define INSPECT_MS 200

/* The sender puts off work on a table that is locked, and begins no copy beside older writers. */
static bool
holds_up_work(const Subscription *subscription)
{
	return catalog_query(
			   "SELECT FROM pg_locks l"
			   "	JOIN gcsink.partition_progress p ON p.subscription = $1 AND p.partition = l.relation"
			   "	JOIN gcsink.subscribed_tables t ON t.subscription = $1 AND t.relation = p.relation,"
			   "	bool(p.needs_copy AND (t.waiting OR NOT t.is_append)) copying"
			   " WHERE l.pid = pg_backend_pid() AND p.published AND t.error IS NULL AND CASE l.mode"
			   "	WHEN 'AccessShareLock' THEN false WHEN 'RowShareLock' THEN false"
			   "	WHEN 'ShareLock' THEN false WHEN 'AccessExclusiveLock'"
			   "		THEN copying OR t.needs_check OR t.needs_sweep OR t.has_retries OR t.has_repairs"
			   "	ELSE copying AND coalesce(p.copy_filenode, 0) = 0 END",
			   PARAM_INT(subscription->id))
			   .count > 0;
}

/* Raises unless the subscription can get anywhere while we wait. */
static void
inspect_subscription(const char *name, const Job *job)
{
	Subscription *subscription = subscription_get(name);

	if (!subscription->enabled)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("gcsink subscription \"%s\" is paused", name),
				errhint("Run SELECT gcsink.resume_subscription(%s).", quote_literal_cstr(name)));
	if (subscription->slot_problem != NULL)
		subscription_report_lost(subscription, ERROR);
	if (job_is_suspended_by_me(JOB_SUBSCRIPTION, name) ||
		(job->stream.has_work && holds_up_work(subscription)) ||
		catalog_query("SELECT WHERE pg_backend_pid() ="
					  " ANY (pg_blocking_pids($1::integer) || pg_blocking_pids($2::integer))",
					  PARAM_INT(job->pid), PARAM_INT(job->stream.decoder_pid))
				.count > 0)
		ereport(ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
				errmsg("gcsink subscription \"%s\" is waiting for this transaction", name),
				errhint("Commit first."));
}

static void
check_stopped_tables(const char *name, Oid relation)
{
	Rows rows = catalog_query(
		"SELECT t.error_code, format('Table %s is stopped: %s', t.relation, t.error) AS message"
		" FROM gcsink.table_progress t JOIN gcsink.subscription_settings s ON s.id = t.subscription"
		" WHERE s.name = $1 AND $2 IN (0, t.relation) AND t.error IS NOT NULL LIMIT 1",
		param_name(name), PARAM_OID(relation));

	if (rows.count > 0)
	{
		int sqlstate = (int) rows_int(rows, 0, "error_code");

		poll_report_failure(name, sqlstate,
							trouble_shown_error(name, sqlstate, rows_text(rows, 0, "message")));
	}
}

bool
await_subscription(Wait *wait, const char *name)
{
	uint64 wakeups = 0;
	Job job = {0};

	wait->last_inspection = 0;
	do
	{
		const char *error = NULL;

		if (wakeups == 0 || !job_inspect(JOB_SUBSCRIPTION, name, &job))
		{
			inspect_subscription(name, &job);
			wakeups = job_wake(JOB_SUBSCRIPTION, MyDatabaseId, name);
			continue;
		}
		if (job.stream.checked_wakeups >= wakeups && !job.stream.has_work &&
			job.stream.delivered_lsn >= wait->position)
		{
			check_stopped_tables(name, wait->relation);
			return true;
		}
		if (poll_is_due(&wait->last_inspection, INSPECT_MS))
			inspect_subscription(name, &job);
		if (job.trouble.since != 0)
			error = trouble_shown_error(name, job.trouble.sqlstate, job.trouble.message);
		if (job_has_failed(&job, wakeups))
			poll_report_failure(name, job.trouble.sqlstate, error);
		poll_report_progress(
			wait, name, error,
			XLogRecPtrIsInvalid(job.stream.delivered_lsn) ? "it is starting"
			: job.stream.has_work
				? "tables are being copied"
				: psprintf("%lld bytes of WAL to go",
						   (long long) (wait->position - job.stream.delivered_lsn)));
		MemoryContextReset(CurrentMemoryContext);
	} while (poll_pause(wait));
	return false;
}

/* An asynchronous commit is visible before it can be decoded. */
XLogRecPtr
await_flush_commits(void)
{
	XLogRecPtr position = log_plain_message("gcsink");

	XLogFlush(position);
	return position;
}

void
await_table(const char *subscription, Oid relation)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink wait", ALLOCSET_SMALL_SIZES);
	MemoryContext previous = MemoryContextSwitchTo(context);
	Wait wait = {.relation = relation, .deadline = DT_NOEND, .last_report = GetCurrentTimestamp()};

	jobs_require_preload();
	PreventCommandDuringRecovery("waiting for a gcsink subscription");
	wait.position = await_flush_commits();
	await_subscription(&wait, subscription);
	MemoryContextSwitchTo(previous);
	MemoryContextDelete(context);
}
