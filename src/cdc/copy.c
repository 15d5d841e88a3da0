/*
 * copy.c
 *	  Copying the rows that a table already has.
 *
 * A keyed table is copied a range at a time between the stream's frames, each range under a fresh
 * snapshot and stamped with the stream's position.  A snapshot is never behind the stream, and
 * later changes overwrite what it saw.  So the copy holds no old snapshot, and resumes at its last
 * range.
 *
 * Appended rows overwrite nothing.  Such a table is copied under one snapshot into a pending
 * stream, which is committed whole; the changes that the snapshot saw are then skipped.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/tableam.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "replication/slot.h"
#include "storage/bufmgr.h"
#include "storage/proc.h"
#include "storage/procarray.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "cdc/checks.h"
#include "cdc/membership.h"
#include "cdc/stream.h"
#include "crash_point.h"
#include "delivery/catalog.h"
#include "delivery/worker.h"

#define RANGE_BLOCKS 256
#define PUMP_BLOCKS 32 /* under one snapshot, so that reading and sending overlap */

static bool
is_among(VirtualTransactionId transaction, const VirtualTransactionId *others, int count)
{
	for (int i = 0; i < count; i++)
	{
		if (VirtualTransactionIdEquals(transaction, others[i]))
			return true;
	}
	return false;
}

/* VACUUM holds a lock that looks like a writer's, and may do so for hours. */
static bool
is_vacuum(VirtualTransactionId transaction)
{
	int all_count;
	int other_count;
	VirtualTransactionId *all =
		GetCurrentVirtualXIDs(InvalidTransactionId, false, false, 0, &all_count);
	VirtualTransactionId *others = GetCurrentVirtualXIDs(
		InvalidTransactionId, false, false, PROC_IS_AUTOVACUUM | PROC_IN_VACUUM, &other_count);

	return is_among(transaction, all, all_count) && !is_among(transaction, others, other_count);
}

static void
list_earlier_writers(StreamTable *table)
{
	TableState *state = &table->state;
	Rows rows = catalog_query("SELECT partition::oid FROM gcsink.partition_progress"
							  " WHERE subscription = $1 AND relation = $2 AND published"
							  "	AND needs_copy AND coalesce(copy_filenode, 0) = 0",
							  PARAM_INT(stream.subscription->id), PARAM_OID(table->relation));
	StringInfoData writers;

	initStringInfo(&writers);
	for (int i = 0; i < rows.count; i++)
	{
		LOCKTAG tag;
		int count;
		VirtualTransactionId *holders;

		SET_LOCKTAG_RELATION(tag, MyDatabaseId, rows_oid(rows, i, "partition"));
		holders = GetLockConflicts(&tag, ShareLock, &count);
		appendBinaryStringInfo(&writers, (char *) holders, count * (int) sizeof(*holders));
		pfree(holders);
	}
	state->earlier_writer_count = writers.len / (int) sizeof(VirtualTransactionId);
	state->earlier_writers =
		memcpy(MemoryContextAlloc(stream.state_context, writers.len), writers.data, writers.len);
}

/*
 * In a transaction.  What began before the slot or the publication included the table is not in the
 * stream, so the copy must see how it ends.
 */
bool
copy_may_begin(StreamTable *table)
{
	TableState *state = &table->state;

	if (state->earlier_writers == NULL)
		list_earlier_writers(table);
	for (; state->earlier_writer_count > 0; state->earlier_writer_count--)
	{
		VirtualTransactionId writer = state->earlier_writers[state->earlier_writer_count - 1];

		if (!is_vacuum(writer) && !VirtualXactLock(writer, false))
			return false;
	}
	return true;
}

/* Rows in later blocks are written later, and so are in the stream. */
static void
rewind_cursor(CopyCursor *cursor, Relation partition)
{
	*cursor = (CopyCursor){
		.partition = RelationGetRelid(partition),
		.filenode = partition->rd_rel->relfilenode,
		.end_block = RelationGetNumberOfBlocks(partition),
	};
}

static void
pump_alone(Writer *writer, bool until_idle)
{
	for (;;)
	{
		TimestampTz next = writer_pump(writer, true);

		progress_report_trouble(writer_trouble(writer));
		if (until_idle ? writer_is_idle(writer) : !writer_is_full(writer))
			return;
		worker_wait(next);
	}
}

/*
 * Copies from the cursor up to a block, under the active snapshot.  When the writer is full it
 * stops there, unless it must keep the snapshot.
 */
static void
copy_blocks(StreamTable *table, Writer *writer, Relation partition, CopyCursor *cursor,
			BlockNumber end_block, bool keep_snapshot)
{
	Source *source = source_get(stream.sources, partition);
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink copy row", ALLOCSET_DEFAULT_SIZES);
	Value *row = palloc(sizeof(Value) * source->table->column_count);
	TupleTableSlot *slot = table_slot_create(partition, NULL);
	TableScanDesc scan =
		table_beginscan_strat(partition, GetActiveSnapshot(), 0, NULL, true, false);
	bool stopped = false;

	table_use_layout(table, writer, source->description);
	if (writer == NULL)
		writer = table->writer;
	end_block = Min(end_block, ((HeapScanDesc) scan)->rs_nblocks);
	if (cursor->block < end_block)
		heap_setscanlimits(scan, cursor->block, end_block - cursor->block);

	while (!stopped && cursor->block < end_block &&
		   table_scan_getnextslot(scan, ForwardScanDirection, slot))
	{
		BlockNumber block = ItemPointerGetBlockNumber(&slot->tts_tid);
		OffsetNumber offset = ItemPointerGetOffsetNumber(&slot->tts_tid);
		MemoryContext previous;

		if (block == cursor->block && offset <= cursor->offset)
			continue;
		previous = MemoryContextSwitchTo(context);
		if (source_convert_row(source, slot, row))
		{
			table_put_read(table, writer, OPERATION_INSERT, row, table->state.copy_overrides);
			cursor->rows_copied++;
		}
		if (keep_snapshot && block / PUMP_BLOCKS != cursor->block / PUMP_BLOCKS &&
			standbys_have(stream.read_lsn))
			writer_pump(writer, false);
		cursor->block = block;
		cursor->offset = offset;
		stopped = writer_is_full(writer) && !keep_snapshot;
		if (writer_is_full(writer) && keep_snapshot)
		{
			progress_await_standbys();
			pump_alone(writer, false);
		}
		MemoryContextSwitchTo(previous);
		MemoryContextReset(context);
	}
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	MemoryContextDelete(context);
	if (stopped)
		return;

	/* VACUUM may have shortened the table. */
	cursor->block = cursor->block < end_block ? end_block : cursor->end_block;
	cursor->offset = InvalidOffsetNumber;
}

static void
record_copied(const CopyCursor *cursor)
{
	catalog_query("UPDATE gcsink.partition_progress SET needs_copy = false, rows_copied = $3"
				  " WHERE subscription = $1 AND partition = $2",
				  PARAM_INT(stream.subscription->id), PARAM_OID(cursor->partition),
				  PARAM_INT(cursor->rows_copied));
}

/* Says whether the partition is done, or has gone. */
static bool
copy_range(StreamTable *table, CopyCursor *cursor)
{
	Source *source;
	Relation partition = source_open(stream.sources, cursor->partition, table->relation, &source);
	bool in_one_go;

	if (partition == NULL)
		return true;
	if (cursor->filenode != partition->rd_rel->relfilenode)
		rewind_cursor(cursor, partition);

	/* A row that an update moves between ranges is caught only if the stream brings the update. */
	in_one_go = !source->publishes[OPERATION_UPDATE];
	PushActiveSnapshot(GetLatestSnapshot());
	progress_note_read();
	if (in_one_go)
		rewind_cursor(cursor, partition);
	copy_blocks(table, NULL, partition, cursor,
				in_one_go ? cursor->end_block
						  : cursor->block + Min(RANGE_BLOCKS, cursor->end_block - cursor->block),
				in_one_go);
	PopActiveSnapshot();
	table_close(partition, NoLock);
	return cursor->block >= cursor->end_block;
}

void
copy_step(StreamTable *table)
{
	CopyCursor *cursor = linitial(table->state.copies);
	bool done;

	/* Other writers go unattended while a snapshot is held, so they must not be in mid-request. */
	if (stream.copying != cursor)
	{
		progress_record_news();
		table_use_layout(table, NULL, table->state.setup.description);
		stream.copying = cursor;
	}
	progress_note_in_flight();

	CRASH_POINT("before_copy_range");
	worker_begin();
	done = copy_range(table, cursor);
	worker_commit(false);
	CRASH_POINT("after_copy_range");
	if (!done)
		return;

	progress_record_all();
	worker_begin();
	record_copied(cursor);
	worker_commit(false);
	stream.copying = NULL;
	table->state.copies = list_delete_first(table->state.copies);
}

static void
record_snapshot(const StreamTable *table, Snapshot snapshot, XLogRecPtr taken_at, const char *name)
{
	int64 *running = palloc(sizeof(int64) * snapshot->xcnt);

	for (uint32 i = 0; i < snapshot->xcnt; i++)
		running[i] = snapshot->xip[i];
	catalog_query(
		"UPDATE gcsink.table_progress SET copy_stream = coalesce($3, ''), snapshot_lsn = $4,"
		"	snapshot_xmax = $5, snapshot_running = $6"
		" WHERE subscription = $1 AND relation = $2",
		PARAM_INT(stream.subscription->id), PARAM_OID(table->relation), param_text(name),
		PARAM_LSN(taken_at), PARAM_INT(snapshot->xmax),
		param_int_array(running, (int) snapshot->xcnt));
}

/* The rows of a partition that is not yet recorded would be neither copied nor streamed. */
static void
require_same_partitions(const StreamTable *table)
{
	if (get_rel_relkind(table->relation) == RELKIND_PARTITIONED_TABLE &&
		catalog_query("SELECT FROM gcsink.changed_partitions($1::integer)"
					  " WHERE relation = $2 AND (is_new OR relisted)",
					  PARAM_INT(stream.subscription->id), PARAM_OID(table->relation))
				.count > 0)
		ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				errmsg("table \"%s\" got a partition as its copy began",
					   get_rel_name(table->relation)));
}

/* Returns the stream's name, which is empty if there were no rows. */
static char *
fill_pending_stream(StreamTable *table, Writer *writer, Destination *destination)
{
	MemoryContext caller = CurrentMemoryContext;
	List *partitions;
	List *cursors = NIL;
	ListCell *cell;
	XLogRecPtr taken_at;
	char *name;

	worker_begin();
	partitions = membership_open_partitions(stream.subscription, stream.sources, table->relation);
	PushActiveSnapshot(GetLatestSnapshot());
	progress_note_read();
	taken_at = GetXLogInsertRecPtr();
	require_same_partitions(table);
	foreach (cell, partitions)
	{
		CopyCursor *cursor = palloc(sizeof(CopyCursor));

		rewind_cursor(cursor, lfirst(cell));
		copy_blocks(table, writer, lfirst(cell), cursor, cursor->end_block, true);
		cursors = lappend(cursors, cursor);
	}
	pump_alone(writer, true);
	name = MemoryContextStrdup(caller, writer_stream(writer) != NULL ? writer_stream(writer) : "");
	if (*name != '\0' && destination->sink->stream_finalize(destination, name) < 0)
		ereport(ERROR, errcode(ERRCODE_CONNECTION_FAILURE),
				errmsg("the write stream for the copy of table \"%s\" has expired",
					   destination->table->name));

	record_snapshot(table, GetActiveSnapshot(), taken_at, name);
	foreach (cell, cursors)
		record_copied(lfirst(cell));
	writer_save(writer);
	PopActiveSnapshot();
	membership_close_partitions(partitions);
	CRASH_POINT("before_copy_stream");
	worker_commit(true);
	CRASH_POINT("after_copy_stream");
	return name;
}

static void
copy_whole(StreamTable *table, Layout *layout)
{
	Destination *destination = layout->destination;
	Writer *writer = table_create_writer(table, true);
	const char *name = table->state.copy_stream;

	writer_adopt(writer, layout);
	if (name == NULL)
		name = fill_pending_stream(table, writer, destination);
	progress_await_standbys();
	if (*name != '\0')
		destination->sink->stream_commit(destination, name);
	CRASH_POINT("after_copy_commit");
	writer_destroy(writer);
}

static bool
has_sharer(const StreamTable *table, const Destination *destination, bool only_attached)
{
	Oid sharer;

	worker_begin();
	sharer = check_find_sharer(stream.subscription, table->relation, destination->address,
							   only_attached);
	worker_commit(false);
	return OidIsValid(sharer);
}

/* A table that has yet to be copied loses nothing by being stopped, and the others go on. */
static bool
take_over_destination(StreamTable *table, const Shape *shape, Layout *layout)
{
	const TableState *state = &table->state;
	Destination *destination = layout->destination;
	MemoryContext context = CurrentMemoryContext;
	Trouble trouble = {0};
	ErrorData *volatile error = NULL;

	PG_TRY();
	{
		if (destination->sink->begin_prepare != NULL)
			destination->sink->begin_prepare(destination);
		if (state->waiting && state->copy_stream == NULL &&
			(state->attached ? state->is_append && !shape->is_history
							 : !has_sharer(table, destination, true)))
			membership_require_empty(destination, !state->attached);
		layout_prepare(layout);
	}
	PG_CATCH();
	{
		error = worker_recover(context);
	}
	PG_END_TRY();
	if (error == NULL)
		return true;

	/* Missing rights and credentials hold for every table, and are tried again. */
	trouble_set_error(&trouble, error);
	if (!state->waiting || state->copy_stream != NULL || !trouble_needs_help(&trouble) ||
		trouble.sqlstate == ERRCODE_INSUFFICIENT_PRIVILEGE ||
		ERRCODE_TO_CATEGORY(trouble.sqlstate) == ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION)
		ReThrowError(error);
	worker_begin();
	membership_restart(stream.subscription, table->relation, &trouble, false);
	worker_commit(true);
	return false;
}

/* A truncation that is on record must be over before the copy, even if the option has changed. */
static void
make_way_for_copy(StreamTable *table, Bytes description, bool truncates)
{
	bool has_plan;

	worker_begin();
	has_plan = catalog_query("SELECT FROM gcsink.writers WHERE id = $1 AND length(plan) > 0",
							 PARAM_INT(table->state.writer_id))
				   .count > 0;
	worker_commit(false);
	if (!has_plan && !truncates)
		return;
	table_use_layout(table, NULL, description);
	writer_recover(table->writer);
	if (truncates)
		writer_truncate(table->writer, progress_copy_stamp());
	progress_record_all();
}

/* Creates or takes over the destination, after which the table's changes are delivered. */
void
copy_attach(StreamTable *table)
{
	const TableState *state = &table->state;
	Bytes description = state->setup.description;
	bool is_first = !state->attached;
	Shape *shape;
	Layout *layout;
	Destination *destination;

	/* It has just been dropped, or taken out of the publication. */
	if (description.len == 0)
	{
		tables_refresh(table->relation);
		return;
	}

	/* The changes that were dropped while it waited must not come again after this. */
	progress_record_news();
	shape = shape_make(&state->setup, stream.connection, description);
	layout = layout_open(stream.connection->server_id, table->relation, table_encode(shape->remote),
						 stream.subscription->owner);
	destination = layout->destination;

	/* What only a sender may change waits until there are rows to send. */
	if (!state->waiting || state->copy_stream != NULL)
		destination->sender_name = NULL;
	if (take_over_destination(table, shape, layout))
	{
		bool is_shared = is_first && (option_is(destination->options, "if_not_empty", "append") ||
									  has_sharer(table, destination, false));
		bool truncates = is_first && state->waiting &&
						 option_is(destination->options, "if_not_empty", "truncate");

		if (state->waiting && !state->is_append)
			writer_adopt(table_open_writer(table), layout);
		if (state->is_append && is_first && state->copy_stream == NULL)
			make_way_for_copy(table, description, truncates);
		else if (truncates && !state->is_append)
		{
			reconcile_truncate(table, table_use_layout(table, NULL, description),
							   progress_copy_stamp());
			progress_record_all();
		}
		if (state->waiting && state->is_append)
			copy_whole(table, layout);

		worker_begin();
		catalog_query("UPDATE gcsink.table_progress SET attached = true, waiting = false,"
					  "	copy_stream = NULL, is_shared = $3, copy_overrides = copy_overrides OR $3"
					  " WHERE subscription = $1 AND relation = $2",
					  PARAM_INT(stream.subscription->id), PARAM_OID(table->relation),
					  PARAM_BOOL(is_first ? is_shared : state->is_shared));
		worker_commit(true);
	}
	table_reload(table);
}
