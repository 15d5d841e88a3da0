/*
 * reader.c
 *	  Reading a foreign table as a local one would be read.
 *
 * A read first waits for the writes that were committed before it.  It then lays its own
 * transaction's writes over the remote rows.  Without such writes, remote rows stream through.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "lib/qunique.h"
#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "delivery/jobs.h"
#include "fdw/outbox.h"
#include "fdw/overlay.h"
#include "fdw/pending.h"
#include "fdw/reader.h"
#include "fdw/status.h"
#include "settings.h"

#define MAX_BARRIER_POLL_MS 20

typedef struct WantedKey
{
	uint64 hash;
	Bytes bytes;
	Value *row;
} WantedKey;

struct Reader
{
	MemoryContext context;
	const Target *target;
	WantedKey *keys; /* sorted; NULL if all rows are wanted */
	int key_count;
	bool only_keys;
	void *remote;
	bool remote_has_more;
	Overlay *overlay;
	StringInfoData key;
};

static bool
has_chunks(const Target *target, int64 xid)
{
	OutboxScan *scan = outbox_scan_destination(target->id, xid, 0, SnapshotSelf);
	Chunk chunk;
	bool found = outbox_next(scan, &chunk);

	outbox_end(scan);
	return found;
}

/* A standby cannot tell how delivery is going, only that it is taking long. */
static void
check_progress(const Target *target, TimestampTz start)
{
	DestinationStatus status = {.trouble.sqlstate = ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE};
	bool is_standby = RecoveryInProgress();

	if (gcsink_commit_timeout_ms == 0 ||
		!TimestampDifferenceExceeds(start, GetCurrentTimestamp(), gcsink_commit_timeout_ms))
		return;
	if (!is_standby)
		status_inspect(target->connection->server_name, target->id, &status);
	if (is_standby || status.trouble.since != 0)
		ereport(
			ERROR, errcode(status.trouble.sqlstate),
			errmsg(
				"could not read foreign table \"%s\", because earlier writes to it have not been delivered",
				target->table->name),
			is_standby ? errdetail("This standby has yet to hear that they were.")
					   : errdetail("Delivery is held up: %s", status.trouble.message),
			is_standby
				? errhint(
					  "See the view gcsink.destinations on the primary, and the lag of replication.")
				: 0);
}

/* Waits as long as delivery is getting somewhere. */
static void
await_transaction(const Target *target, int64 xid, TimestampTz start)
{
	for (int polls = 0; has_chunks(target, xid); polls++)
	{
		if (polls == 0 && !RecoveryInProgress())
		{
			jobs_require_preload();
			job_wake(JOB_OUTBOX, MyDatabaseId, target->connection->server_name);
		}
		status_await(target->connection->server_name, target->id, xid);
		check_progress(target, start);
		(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
						 Min(1 + polls / 4, MAX_BARRIER_POLL_MS),
						 WaitEventExtensionNew("GcsinkEarlierWrites"));
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
	}
}

/* SnapshotSelf shows all that is committed by now, and can be used in a parallel query too. */
void
await_committed_writes(const Target *target)
{
	int64 own = (int64) U64FromFullTransactionId(GetTopFullTransactionIdIfAny());
	TimestampTz start = GetCurrentTimestamp();
	OutboxScan *scan = outbox_scan_destination(target->id, 0, 0, SnapshotSelf);
	StringInfoData xids;
	int64 last = own;
	Chunk chunk;

	initStringInfo(&xids);
	while (outbox_next(scan, &chunk))
	{
		if (chunk.xid != last && chunk.xid != own)
			appendBinaryStringInfoNT(&xids, (char *) &chunk.xid, sizeof(int64));
		last = chunk.xid;
	}
	outbox_end(scan);

	for (int i = 0; i < xids.len / (int) sizeof(int64); i++)
		await_transaction(target, ((int64 *) xids.data)[i], start);
	pfree(xids.data);
}

static int
compare_keys(const void *a, const void *b)
{
	const WantedKey *one = a;
	const WantedKey *other = b;

	if (one->hash != other->hash)
		return one->hash < other->hash ? -1 : 1;
	return bytes_compare(one->bytes, other->bytes);
}

/* A key that the service cannot hold matches no row. */
static void
collect_keys(Reader *reader, List *rows)
{
	ListCell *cell;

	reader->keys = palloc(sizeof(WantedKey) * (list_length(rows) + 1));
	foreach (cell, rows)
	{
		Refusal refusal;
		Bytes key;

		if (!destination_encode_key(reader->target->destination, lfirst(cell), &reader->key,
									&refusal))
			continue;
		key = bytes_copy(bytes_of_buffer(&reader->key));
		reader->keys[reader->key_count++] =
			(WantedKey){target_key_hash(reader->target, key), key, lfirst(cell)};
	}
	qsort(reader->keys, reader->key_count, sizeof(WantedKey), compare_keys);
	reader->key_count =
		(int) qunique(reader->keys, reader->key_count, sizeof(WantedKey), compare_keys);
}

static bool
is_wanted(Bytes bytes, void *argument)
{
	const Reader *reader = argument;
	WantedKey key = {.bytes = bytes};

	if (reader->keys == NULL)
		return true;
	key.hash = target_key_hash(reader->target, bytes);
	return bsearch(&key, reader->keys, reader->key_count, sizeof(WantedKey), compare_keys) != NULL;
}

/* False if the sink declines. */
static bool
begin_remote(Reader *reader, const ScanSpec *asked)
{
	Destination *destination = reader->target->destination;
	const TableDesc *table = destination->table;
	ScanSpec *spec = memcpy(palloc(sizeof(ScanSpec)), asked, sizeof(ScanSpec));
	Value **keys = palloc(sizeof(Value *) * reader->key_count);
	bool *wanted = memcpy(palloc(sizeof(bool) * table->column_count), asked->wanted,
						  sizeof(bool) * table->column_count);

	for (int i = 0; i < reader->key_count; i++)
		keys[i] = reader->keys[i].row;
	for (int i = 0; target_has_key(reader->target) && i < table->key_count; i++)
		wanted[table->key[i]] = true;
	spec->wanted = wanted;
	spec->keys = keys;
	spec->key_count = reader->key_count;

	/* Own writes may hide any remote row, and a partial one may make it pass the conditions. */
	if (overlay_has_rows(reader->overlay))
	{
		spec->limit = 0;
		spec->needs_order = false;
	}
	if (overlay_has_partial_rows(reader->overlay))
		spec->conditions = NIL;
	reader->remote = destination->sink->scan_begin(destination, spec);
	reader->remote_has_more = reader->remote != NULL;
	return reader->remote_has_more;
}

static void
gather_writes(Reader *reader, const ReadSpec *spec)
{
	const Target *target = reader->target;
	uint64 *hashes = palloc(sizeof(uint64) * reader->key_count);

	for (int i = 0; i < reader->key_count; i++)
		hashes[i] = reader->keys[i].hash;
	if (spec->for_update && target_has_key(target))
		pending_lock(target, true, hashes, spec->by_key ? reader->key_count : -1);
	await_committed_writes(target);
	pending_visit(target, spec->before, hashes, reader->key_count, overlay_add_frame,
				  reader->overlay);
}

Reader *
reader_begin(const Target *target, const ReadSpec *spec)
{
	MemoryContext context;
	MemoryContext previous;
	Reader *reader;
	bool is_declined = false;

	if (spec->scan.summary != NULL && pending_has_writes(target))
		return NULL;
	context = AllocSetContextCreate(CurrentMemoryContext, "gcsink reader", ALLOCSET_DEFAULT_SIZES);
	previous = MemoryContextSwitchTo(context);
	reader = palloc0(sizeof(Reader));
	reader->context = context;
	reader->target = target;
	reader->only_keys = spec->only_keys;
	reader->overlay = overlay_create(target, is_wanted, reader);
	initStringInfo(&reader->key);
	if (spec->by_key)
		collect_keys(reader, spec->keys);

	if (!spec->by_key || reader->key_count > 0)
	{
		if (!spec->scan.account_only)
			gather_writes(reader, spec);
		if (!spec->only_own && !overlay_truncates(reader->overlay))
			is_declined = !begin_remote(reader, &spec->scan);
	}
	MemoryContextSwitchTo(previous);
	if (!is_declined)
		return reader;
	reader_end(reader);
	return NULL;
}

static bool
next_remote(Reader *reader, Value *row)
{
	Destination *destination = reader->target->destination;
	Refusal refusal;

	while (reader->remote_has_more && destination->sink->scan_next(reader->remote, row))
	{
		if (!reader->only_keys ||
			(destination_encode_key(destination, row, &reader->key, &refusal) &&
			 is_wanted(bytes_of_buffer(&reader->key), reader)))
			return true;
		CHECK_FOR_INTERRUPTS();
	}
	reader->remote_has_more = false;
	return false;
}

static void
lay_under(Reader *reader, Value *row)
{
	MemoryContext context =
		AllocSetContextCreate(reader->context, "gcsink remote row", ALLOCSET_DEFAULT_SIZES);
	MemoryContext previous = MemoryContextSwitchTo(context);

	while (next_remote(reader, row))
	{
		overlay_add_remote_row(reader->overlay, row);
		MemoryContextReset(context);
		CHECK_FOR_INTERRUPTS();
	}
	MemoryContextSwitchTo(previous);
	MemoryContextDelete(context);
}

bool
reader_next(Reader *reader, Value *row)
{
	/* Appended rows replace nothing, so they can simply follow. */
	if (reader->remote_has_more && overlay_has_rows(reader->overlay) &&
		target_has_key(reader->target))
		lay_under(reader, row);
	return next_remote(reader, row) || overlay_next(reader->overlay, row);
}

bool
reader_has_own_writes(const Reader *reader)
{
	return overlay_has_rows(reader->overlay) || overlay_truncates(reader->overlay);
}

double
reader_estimate(Reader *reader)
{
	return reader->target->destination->sink->scan_estimate(reader->remote);
}

void
reader_end(Reader *reader)
{
	overlay_end(reader->overlay);
	MemoryContextDelete(reader->context);
}
