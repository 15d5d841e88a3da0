/*
 * status.c
 *	  What outbox senders tell sessions, through shared memory.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xlog.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "storage/shmem.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "compat.h"
#include "delivery/jobs.h"
#include "fdw/outbox.h"
#include "fdw/status.h"

/* Only destinations with pending writes have an entry.  Any beyond these show no status. */
#define MAX_BUSY_DESTINATIONS 1024

#define BACKLOG_COUNT_SHARE 10

typedef struct StatusKey
{
	int64 database;
	int64 destination;
} StatusKey;

typedef struct StatusEntry
{
	StatusKey key;
	pid_t sender;
	DestinationStatus status;
	int64 awaited_xid;
} StatusEntry;

/* Each backend has one. */
typedef struct Receipts
{
	int64 xid;
	int outstanding;
	Latch *latch;
} Receipts;

/* Both are guarded by the job table's lock. */
static HTAB *statuses;
static Receipts *receipts;

Size
status_shmem_size(void)
{
	return add_size(hash_estimate_size(MAX_BUSY_DESTINATIONS, sizeof(StatusEntry)),
					mul_size(MaxBackends, sizeof(Receipts)));
}

void
status_shmem_init(void)
{
	bool found;

	statuses =
		ShmemInitHash("gcsink destinations", MAX_BUSY_DESTINATIONS, MAX_BUSY_DESTINATIONS,
					  &(HASHCTL){.keysize = sizeof(StatusKey), .entrysize = sizeof(StatusEntry)},
					  HASH_ELEM | HASH_BLOBS | HASH_FIXED_SIZE);
	receipts = ShmemInitStruct("gcsink receipts", sizeof(Receipts) * MaxBackends, &found);
	if (!found)
		memset(receipts, 0, sizeof(Receipts) * MaxBackends);
}

void
status_inspect(const char *server, int64 destination, DestinationStatus *status)
{
	StatusKey key = {MyDatabaseId, destination};
	StatusEntry *entry;
	Job job;

	status->backlog_bytes = 0;
	status->trouble.since = 0;
	status->failed_wakeups = 0;
	if (job_table == NULL)
		return;
	LWLockAcquire(job_table->lock, LW_SHARED);
	entry = hash_search(statuses, &key, HASH_FIND, NULL);
	if (entry != NULL)
		*status = entry->status;
	LWLockRelease(job_table->lock);

	if (entry != NULL)
		trouble_screen(&status->trouble, status->role);
	if (status->trouble.since == 0 && job_inspect(JOB_OUTBOX, server, &job))
		status->trouble = job.trouble;
}

/* With no sender to keep count, a session does, but spends only a small share of its time on it. */
int64
status_backlog(const DestinationStatus *status, int64 destination)
{
	static int64 counted_destination;
	static int64 counted_bytes;
	static TimestampTz valid_until = 0;
	TimestampTz start;
	OutboxScan *scan;
	Chunk chunk;

	if (status->backlog_bytes > 0 || status->trouble.since == 0)
		return status->backlog_bytes;
	start = GetCurrentTimestamp();
	if (destination == counted_destination && start < valid_until)
		return counted_bytes;

	valid_until = counted_bytes = 0;
	counted_destination = destination;
	scan = outbox_scan_destination(destination, 0, 0, SnapshotSelf);
	while (outbox_next(scan, &chunk))
		counted_bytes += chunk.byte_count;
	outbox_end(scan);
	valid_until = start + (GetCurrentTimestamp() - start) * BACKLOG_COUNT_SHARE;
	return counted_bytes;
}

static void
withdraw_statuses(int code, Datum argument)
{
	HASH_SEQ_STATUS iterator;
	StatusEntry *entry;

	LWLockReleaseAll();
	LWLockAcquire(job_table->lock, LW_EXCLUSIVE);
	hash_seq_init(&iterator, statuses);
	while ((entry = hash_seq_search(&iterator)) != NULL)
	{
		if (entry->sender == MyProcPid)
			hash_search(statuses, &entry->key, HASH_REMOVE, NULL);
	}
	LWLockRelease(job_table->lock);
}

void
status_publish(int64 destination, const DestinationStatus *status)
{
	static bool withdraws_at_exit = false;
	StatusKey key = {MyDatabaseId, destination};
	bool busy = status->backlog_bytes > 0;
	StatusEntry *entry;
	bool found;

	if (!withdraws_at_exit)
		before_shmem_exit(withdraw_statuses, (Datum) 0);
	withdraws_at_exit = true;

	LWLockAcquire(job_table->lock, LW_EXCLUSIVE);
	entry = hash_search(statuses, &key, busy ? HASH_ENTER_NULL : HASH_REMOVE, &found);
	if (busy && entry != NULL)
	{
		if (!found)
			entry->awaited_xid = 0;
		entry->sender = MyProcPid;
		entry->status = *status;
	}
	LWLockRelease(job_table->lock);
}

/* Returns the earlier value, or -1 if the destination has no entry. */
static int64
exchange_awaited(int64 destination, int64 xid)
{
	StatusKey key = {MyDatabaseId, destination};
	StatusEntry *entry;
	int64 earlier = -1;

	LWLockAcquire(job_table->lock, LW_EXCLUSIVE);
	entry = hash_search(statuses, &key, HASH_FIND, NULL);
	if (entry != NULL)
	{
		earlier = entry->awaited_xid;
		entry->awaited_xid = xid;
	}
	LWLockRelease(job_table->lock);
	return earlier;
}

void
status_await(const char *server, int64 destination, int64 xid)
{
	if (job_table != NULL && !RecoveryInProgress() && exchange_awaited(destination, xid) == 0)
		job_wake(JOB_OUTBOX, MyDatabaseId, server);
}

int64
status_take_awaited(int64 destination)
{
	int64 xid = exchange_awaited(destination, 0);

	return Max(xid, 0);
}

void
status_expect_receipts(int64 xid, int count)
{
	LWLockAcquire(job_table->lock, LW_EXCLUSIVE);
	receipts[MyProcNumber] = (Receipts){xid, count, MyLatch};
	LWLockRelease(job_table->lock);
}

bool
status_has_all_receipts(void)
{
	bool has_all;

	LWLockAcquire(job_table->lock, LW_SHARED);
	has_all = receipts[MyProcNumber].outstanding == 0;
	LWLockRelease(job_table->lock);
	return has_all;
}

int
compare_xids(const void *a, const void *b)
{
	return (*(const int64 *) a > *(const int64 *) b) - (*(const int64 *) a < *(const int64 *) b);
}

void
status_send_receipts(int64 *xids, int count)
{
	List *latches = NIL;
	ListCell *cell;

	qsort(xids, count, sizeof(int64), compare_xids);
	LWLockAcquire(job_table->lock, LW_EXCLUSIVE);
	for (Receipts *session = receipts; session < receipts + MaxBackends; session++)
	{
		if (session->outstanding > 0 &&
			bsearch(&session->xid, xids, count, sizeof(int64), compare_xids) != NULL &&
			--session->outstanding == 0)
			latches = lappend(latches, session->latch);
	}
	LWLockRelease(job_table->lock);

	foreach (cell, latches)
		SetLatch(lfirst(cell));
	list_free(latches);
}

/* For the view gcsink.destinations. */
GCSINK_SQL_FUNCTION(gcsink_destination_status)
{
	DestinationStatus status;
	TupleDesc type;

	status_inspect(NameStr(*PG_GETARG_NAME(0)), PG_GETARG_INT64(1), &status);
	if (status.trouble.since == 0)
		PG_RETURN_NULL();
	get_call_result_type(fcinfo, NULL, &type);
	PG_RETURN_DATUM(HeapTupleGetDatum(heap_form_tuple(
		type,
		(Datum[]){CStringGetTextDatum(status.trouble.message),
				  BoolGetDatum(status.failed_wakeups != 0 && trouble_needs_help(&status.trouble))},
		(bool[]){false, false})));
}
