/*
 * pending.c
 *	  The current transaction's writes to foreign tables, and its wait for their delivery.
 *
 * The rows are in the outbox.  Memory holds only the chunk that a statement is filling, and for
 * each other one a small filter that lets a look-up by key pass over it.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_foreign_server.h"
#include "catalog/pg_user_mapping.h"
#include "storage/lmgr.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "crash_point.h"
#include "delivery/commit.h"
#include "delivery/locks.h"
#include "fdw/outbox.h"
#include "fdw/pending.h"
#include "fdw/status.h"
#include "settings.h"

#define CHUNK_BYTES (1024 * 1024)
#define KEYS_PER_FILTER_WORD 4

/* The shared lock table is small. */
#define MAX_KEY_LOCKS 32

typedef struct OwnChunk
{
	int32 sequence;
	SubTransactionId subtransaction;
	CommandId command;
	ChunkWriter *writer; /* which holds it, until it is stored */
	int filter_words;	 /* 0 if it may touch any key */
	uint64 *filter;
} OwnChunk;

/* What the transaction has done to one destination. */
typedef struct OwnWrites
{
	int64 id;
	char *server;
	List *chunks;
	CommandId last_command;
	int key_locks;
} OwnWrites;

struct ChunkWriter
{
	const Target *target;
	OwnWrites *writes;
	CommandId command;
	MemoryContext scratch;
	OwnChunk *chunk; /* being filled, or NULL */
	StringInfoData frame;
	StringInfoData keys; /* of uint64 */
	int row_count;
};

/* In TopTransactionContext. */
static List *all_writes = NIL;
static int32 last_sequence = 0;

static OwnWrites *
find_writes(int64 id)
{
	ListCell *cell;

	foreach (cell, all_writes)
	{
		if (((OwnWrites *) lfirst(cell))->id == id)
			return lfirst(cell);
	}
	return NULL;
}

static OwnWrites *
enter_writes(const Target *target)
{
	OwnWrites *writes = find_writes(target->id);
	MemoryContext previous;

	if (writes != NULL)
		return writes;
	previous = MemoryContextSwitchTo(TopTransactionContext);
	writes = palloc0(sizeof(OwnWrites));
	writes->id = target->id;
	writes->server = pstrdup(target->connection->server_name);
	all_writes = lappend(all_writes, writes);
	MemoryContextSwitchTo(previous);
	return writes;
}

bool
pending_has_writes(const Target *target)
{
	OwnWrites *writes = find_writes(target->id);

	return writes != NULL && writes->chunks != NIL;
}

bool
pending_written_after(const Target *target, CommandId command)
{
	OwnWrites *writes = find_writes(target->id);

	return writes != NULL && writes->last_command > command;
}

uint64
pending_rejection_position(void)
{
	return (uint64) PG_INT64_MIN | (uint64) GetTopTransactionId() << 31 | ++last_sequence;
}

bool
pending_lock(const Target *target, bool exclusive, const uint64 *keys, int key_count)
{
	OwnWrites *writes = enter_writes(target);

	if (key_count < 0 || writes->key_locks + key_count > MAX_KEY_LOCKS)
	{
		lock_acquire(LOCK_SPACE_DESTINATION, target->id, exclusive ? ExclusiveLock : ShareLock);
		return true;
	}

	/* Of the intention locks, only that for updates conflicts with the ShareLock of a loader. */
	lock_acquire(LOCK_SPACE_DESTINATION, target->id, exclusive ? RowExclusiveLock : RowShareLock);
	for (int i = 0; i < key_count; i++)
		writes->key_locks +=
			lock_acquire(LOCK_SPACE_KEY, keys[i], exclusive ? ExclusiveLock : ShareLock);
	return false;
}

static void
check_backlog(const Target *target)
{
	DestinationStatus status;

	status_inspect(target->connection->server_name, target->id, &status);
	if (status_backlog(&status, target->id) >= gcsink_max_backlog_kb * INT64CONST(1024))
		ereport(
			ERROR, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
			errmsg("too many writes are waiting for %s table \"%s\"",
				   target->destination->sink->title, target->destination->address),
			status.trouble.since != 0 ? errdetail("Delivery is held up: %s", status.trouble.message)
									  : 0,
			errhint(
				"Wait for delivery to catch up, raise \"gcsink.max_backlog\", or call gcsink.discard_pending()."));
}

ChunkWriter *
chunk_writer_begin(const Target *target)
{
	ChunkWriter *writer = palloc0(sizeof(ChunkWriter));
	const Connection *current;

	jobs_require_preload();
	check_backlog(target);

	/* Whoever drops or renames these must wait, and then sees our chunks. */
	LockDatabaseObject(ForeignServerRelationId, target->connection->server_id, 0, AccessShareLock);
	if (OidIsValid(target->connection->mapping_id))
		LockDatabaseObject(UserMappingRelationId, target->connection->mapping_id, 0,
						   AccessShareLock);
	current = connection_lookup(target->connection->server_id, target->role);
	if (current->mapping_id != target->connection->mapping_id ||
		strcmp(current->server_name, target->connection->server_name) != 0)
		ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				errmsg("server \"%s\" was changed concurrently", target->connection->server_name));

	writer->target = target;
	writer->writes = enter_writes(target);
	writer->command = GetCurrentCommandId(true);
	writer->scratch =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink chunk", ALLOCSET_DEFAULT_SIZES);
	initStringInfo(&writer->frame);
	initStringInfo(&writer->keys);
	return writer;
}

static uint64
filter_bits(uint64 key)
{
	uint64 bits = 0;

	for (int shift = 40; shift < 64; shift += 6)
		bits |= UINT64CONST(1) << ((key >> shift) & 63);
	return bits;
}

static void
build_filter(OwnChunk *chunk, const StringInfoData *keys)
{
	int count = keys->len / (int) sizeof(uint64);

	chunk->filter_words = (count + KEYS_PER_FILTER_WORD - 1) / KEYS_PER_FILTER_WORD;
	chunk->filter =
		MemoryContextAllocZero(TopTransactionContext, sizeof(uint64) * chunk->filter_words);
	for (int i = 0; i < count; i++)
	{
		uint64 key = ((const uint64 *) keys->data)[i];

		chunk->filter[(uint32) key % chunk->filter_words] |= filter_bits(key);
	}
}

static bool
may_touch(const OwnChunk *chunk, uint64 key)
{
	if (chunk->writer != NULL)
		return memmem(chunk->writer->keys.data, chunk->writer->keys.len, &key, sizeof(key)) != NULL;
	return chunk->filter_words == 0 ||
		   (~chunk->filter[(uint32) key % chunk->filter_words] & filter_bits(key)) == 0;
}

void
chunk_writer_flush(ChunkWriter *writer)
{
	const Target *target = writer->target;
	MemoryContext previous;

	if (writer->chunk == NULL)
		return;
	previous = MemoryContextSwitchTo(writer->scratch);
	outbox_insert(&(Chunk){.destination = target->id,
						   .sequence = writer->chunk->sequence,
						   .server = target->connection->server_name,
						   .role = target->role,
						   .row_count = writer->row_count},
				  target->destination->address, bytes_of_buffer(&writer->frame));
	MemoryContextSwitchTo(previous);
	MemoryContextReset(writer->scratch);

	build_filter(writer->chunk, &writer->keys);
	writer->chunk->writer = NULL;
	writer->chunk = NULL;
}

void
chunk_writer_flush_key(ChunkWriter *writer, uint64 key)
{
	if (writer->chunk != NULL && may_touch(writer->chunk, key))
		chunk_writer_flush(writer);
}

static void
begin_chunk(ChunkWriter *writer)
{
	MemoryContext previous = MemoryContextSwitchTo(TopTransactionContext);
	OwnChunk *chunk = palloc(sizeof(OwnChunk));

	*chunk = (OwnChunk){
		.sequence = ++last_sequence,
		.subtransaction = GetCurrentSubTransactionId(),
		.command = writer->command,
		.writer = writer,
	};
	writer->writes->chunks = lappend(writer->writes->chunks, chunk);
	MemoryContextSwitchTo(previous);

	writer->writes->last_command = Max(writer->writes->last_command, writer->command);
	writer->chunk = chunk;
	writer->frame.len = writer->keys.len = writer->row_count = 0;
	frame_begin(&writer->frame);
	record_write_table(&writer->frame, writer->target->relation, writer->target->description);
}

void
chunk_writer_add(ChunkWriter *writer, Operation operation, const Value *new_row,
				 const Value *old_row, const uint64 *keys, int key_count)
{
	const Target *target = writer->target;

	/* A trigger or function has written since, and this change must come after that. */
	if (writer->chunk != NULL && writer->chunk != llast(writer->writes->chunks))
		chunk_writer_flush(writer);
	if (writer->chunk == NULL)
		begin_chunk(writer);

	record_write_change(&writer->frame, operation, target->relation, target->table->column_count,
						new_row, old_row);
	appendBinaryStringInfoNT(&writer->keys, (const char *) keys, key_count * (int) sizeof(uint64));
	writer->row_count++;
	if (writer->frame.len < CHUNK_BYTES)
		return;
	chunk_writer_flush(writer);

	/* The WAL writer can write that out while we fill the next. */
	XLogSetAsyncXactLSN(XactLastRecEnd);
}

static void
visit_stored(int64 destination, int32 sequence, void (*visit)(Bytes frame, void *argument),
			 void *argument)
{
	OutboxScan *scan = outbox_scan_destination(
		destination, (int64) U64FromFullTransactionId(GetTopFullTransactionId()), sequence,
		SnapshotSelf);
	Chunk chunk;

	if (!outbox_next(scan, &chunk) || chunk.sequence != sequence)
		elog(ERROR, "outbox chunk %d of this transaction is missing", sequence);
	visit(outbox_frame(scan), argument);
	outbox_end(scan);
}

void
pending_visit(const Target *target, CommandId before, const uint64 *keys, int key_count,
			  void (*visit)(Bytes frame, void *argument), void *argument)
{
	OwnWrites *writes = find_writes(target->id);
	MemoryContext context;
	MemoryContext previous;
	ListCell *cell;

	if (writes == NULL)
		return;
	context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink own writes", ALLOCSET_DEFAULT_SIZES);
	previous = MemoryContextSwitchTo(context);
	foreach (cell, writes->chunks)
	{
		OwnChunk *chunk = lfirst(cell);
		bool wanted = key_count == 0;

		for (int i = 0; i < key_count && !wanted; i++)
			wanted = may_touch(chunk, keys[i]);
		if (!wanted || chunk->command >= before)
			continue;
		CHECK_FOR_INTERRUPTS();
		if (chunk->writer != NULL)
			visit(bytes_of_buffer(&chunk->writer->frame), argument);
		else
			visit_stored(target->id, chunk->sequence, visit, argument);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(previous);
	MemoryContextDelete(context);
}

static void
wake_senders(List *written)
{
	ListCell *cell;

	foreach (cell, written)
		job_wake(JOB_OUTBOX, MyDatabaseId, ((OwnWrites *) lfirst(cell))->server);
}

/* A destination whose delivery has been failing for a while, or NULL. */
static OwnWrites *
find_failing(List *written, DestinationStatus *status)
{
	ListCell *cell;

	foreach (cell, written)
	{
		OwnWrites *writes = lfirst(cell);

		status_inspect(writes->server, writes->id, status);
		if (trouble_persists(&status->trouble))
			return writes;
	}
	return NULL;
}

static bool
is_delivered(void *argument)
{
	return status_has_all_receipts();
}

static void
await_delivery(void *argument)
{
	List *written = argument;
	DestinationStatus status;

	CRASH_POINT("after_commit");
	wake_senders(written);
	if (!gcsink_synchronous_commit)
		return;
	if (find_failing(written, &status) != NULL || !commit_wait(is_delivered, NULL))
		ereport(
			WARNING, errcode(ERRCODE_WARNING),
			errmsg(
				"the transaction is committed, but its writes to foreign tables have not been delivered yet"),
			find_failing(written, &status) != NULL
				? errdetail("Delivery is held up: %s", status.trouble.message)
				: 0,
			errhint(
				"They will be delivered, so do not repeat them. See the view gcsink.destinations."));
	status_expect_receipts(0, 0);
}

/* Leaves only the destinations that really have chunks. */
static void
drop_unwritten(void)
{
	ListCell *cell;

	foreach (cell, all_writes)
	{
		if (((OwnWrites *) lfirst(cell))->chunks == NIL)
			all_writes = foreach_delete_current(all_writes, cell);
	}
}

static void
on_transaction_event(XactEvent event, void *argument)
{
	if (all_writes == NIL)
		return;
	switch (event)
	{
		case XACT_EVENT_PRE_COMMIT:
			drop_unwritten();
			if (all_writes == NIL)
			{
				last_sequence = 0;
				break;
			}

			/* Before the commit, since the sender may be done before we run again. */
			if (gcsink_synchronous_commit)
				status_expect_receipts((int64) U64FromFullTransactionId(GetTopFullTransactionId()),
									   list_length(all_writes));
			commit_add_action(await_delivery, all_writes);
			CRASH_POINT("before_commit");
			break;
		case XACT_EVENT_PREPARE:
			/* COMMIT PREPARED wakes nobody, so the senders stay and watch for it. */
			drop_unwritten();
			wake_senders(all_writes);
			/* FALLTHROUGH */
		case XACT_EVENT_COMMIT:
		case XACT_EVENT_ABORT:
			all_writes = NIL;
			last_sequence = 0;
			break;
		default:
			break;
	}
}

static void
on_subtransaction_event(SubXactEvent event, SubTransactionId subtransaction,
						SubTransactionId parent, void *argument)
{
	ListCell *cell;

	if (event != SUBXACT_EVENT_ABORT_SUB)
		return;
	foreach (cell, all_writes)
	{
		OwnWrites *writes = lfirst(cell);

		while (writes->chunks != NIL &&
			   ((OwnChunk *) llast(writes->chunks))->subtransaction >= subtransaction)
			writes->chunks = list_delete_last(writes->chunks);
	}
}

void
pending_register_callbacks(void)
{
	RegisterXactCallback(on_transaction_event, NULL);
	RegisterSubXactCallback(on_subtransaction_event, NULL);
}
