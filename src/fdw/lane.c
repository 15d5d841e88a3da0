/*
 * lane.c
 *	  Delivering the outbox of one destination.
 *
 * Several rounds are in flight at once, and finish in order.  No transaction is open while the
 * service is called, so a call that hangs holds no snapshot, and other lanes can run meanwhile.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "crash_point.h"
#include "delivery/sweep.h"
#include "delivery/worker.h"
#include "fdw/lane.h"
#include "fdw/rounds.h"
#include "fdw/status.h"
#include "fdw/target.h"
#include "settings.h"
#include "transport/backoff.h"

#define FEED_BYTES (2 * 1024 * 1024) /* before other lanes get their turn */
#define SWEEP_ROWS 10000			 /* the same */
#define PUMP_BYTES (128 * 1024) /* so that a full batch is sent while it is in the CPU's cache */
#define FIRST_RETRY_MS 100
#define MAX_RETRY_MS 5000
#define DRAIN_MS (STOP_GRACE_MS / 2)

/* The next chunk to put into the writer. */
typedef struct Cursor
{
	int round;
	int transaction;
	int32 sequence;
	uint64 ordinal;
} Cursor;

struct Lane
{
	MemoryContext context;
	MemoryContext step_context;
	int64 id;
	Oid server_id;
	const char *address;
	bool loaded;
	bool stepping;
	bool connection_changed;
	TimestampTz drain_until; /* 0 until the sender is asked to stop */
	bool stopped;

	Rounds rounds;
	Writer *writer;
	Cursor cursor;
	Sweep *sweep;
	bool awaits_idle_writer;
	TimestampTz doubt_since;

	int64 backlog_bytes;
	Oid role; /* as in DestinationStatus */
	Trouble trouble;
	int failures;
	TimestampTz retry_at;
	uint64 attempt_wakeups; /* when the writer was made */
	uint64 probe_mark;		/* the trouble is over when the writer passes this */
	bool status_is_stale;
};

Lane *
lane_create(int64 destination, Oid server_id, const char *address)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink lane", ALLOCSET_SMALL_SIZES);
	Lane *lane = MemoryContextAllocZero(context, sizeof(Lane));

	lane->context = context;
	lane->step_context = AllocSetContextCreate(context, "gcsink lane step", ALLOCSET_SMALL_SIZES);
	lane->id = destination;
	lane->server_id = server_id;
	lane->address = MemoryContextStrdup(context, address);
	rounds_init(&lane->rounds, context, destination);
	return lane;
}

void
lane_add_chunk(Lane *lane, const Chunk *chunk)
{
	rounds_add_chunk(&lane->rounds, chunk);
	lane->role = lane->backlog_bytes == 0 || lane->role == chunk->role ? chunk->role : InvalidOid;
	lane->backlog_bytes += chunk->byte_count;
	lane->status_is_stale = true;
}

static void
publish_status(Lane *lane)
{
	const Trouble *trouble = lane->writer != NULL ? writer_trouble(lane->writer) : NULL;
	DestinationStatus status;

	if (!lane->status_is_stale && trouble == NULL && lane->trouble.since == 0)
		return;
	status = (DestinationStatus){lane->backlog_bytes, trouble != NULL ? *trouble : lane->trouble};
	status.role = lane->role;
	if (lane->trouble.since != 0)
		status.trouble.since = lane->trouble.since;
	if (status.trouble.is_final)
		status.failed_wakeups = PG_UINT64_MAX;
	else if (lane->writer == NULL)
		status.failed_wakeups = lane->attempt_wakeups;
	status_publish(lane->id, &status);
	lane->status_is_stale = status.trouble.since != 0;
}

/* Goes on with a TRUNCATE, and says whether every key has now been deleted. */
static bool
feed_truncation(Lane *lane, Destination *destination, Stamp stamp)
{
	if (lane->sweep == NULL)
	{
		MemoryContext previous;

		lane->awaits_idle_writer = !writer_is_idle(lane->writer);
		if (lane->awaits_idle_writer)
			return false;
		CRASH_POINT("before_truncate");
		if (destination->mode == WRITE_APPEND)
		{
			writer_truncate(lane->writer, stamp);
			CRASH_POINT("after_truncate");
			return true;
		}
		previous = MemoryContextSwitchTo(lane->context);
		lane->sweep = sweep_begin(destination);
		MemoryContextSwitchTo(previous);
	}
	for (int i = 0; i < SWEEP_ROWS && !writer_is_full(lane->writer); i++)
	{
		Value *row = sweep_next(lane->sweep);

		if (row == NULL)
		{
			sweep_end(lane->sweep);
			lane->sweep = NULL;
			CRASH_POINT("after_truncate");
			return true;
		}
		writer_put_row(lane->writer, OPERATION_DELETE, row, stamp, true);
	}
	return false;
}

/* False if it must be fed again: only a TRUNCATE, which has a chunk to itself, stops part-way. */
static bool
feed_chunk(Lane *lane, const Round *round, Oid role, Bytes frame)
{
	Destination *destination = NULL;
	RowChange change;
	Value *old_row = NULL;
	size_t left_at_pump = frame.len;

	while (frame_read_record(&frame, &change.record))
	{
		Stamp stamp = {round->stamp, round->number, lane->cursor.ordinal + 1};

		if (change.record.operation == OPERATION_TABLE)
		{
			Bytes description = record_read_table(&change.record);
			const Connection *connection;
			Bytes facts;

			destination = writer_use(lane->writer, change.record.table_id, description, role);
			if (writer_take_facts(lane->writer, &connection, &facts))
			{
				worker_begin();
				target_remember(connection, description, facts);
				worker_commit(false);
			}
			change.new_row = palloc(sizeof(Value) * destination->table->column_count);
			old_row = palloc(sizeof(Value) * destination->table->column_count);
			continue;
		}
		if (destination == NULL)
			elog(ERROR, "outbox chunk does not begin with a table description");

		if (change.record.operation != OPERATION_TRUNCATE)
		{
			change.old_row =
				record_read_rows(&change.record, destination->table, change.new_row, old_row)
					? old_row
					: NULL;
			writer_put(lane->writer, &change, stamp, change.record.operation != OPERATION_INSERT);
		}
		else if (!feed_truncation(lane, destination, stamp))
			return false;
		lane->cursor.ordinal++;
		if (left_at_pump - frame.len >= PUMP_BYTES)
		{
			writer_pump(lane->writer, false);
			left_at_pump = frame.len;
		}
	}
	return true;
}

static bool
has_unfed_round(const Lane *lane)
{
	return lane->cursor.round < list_length(lane->rounds.open);
}

static bool
can_feed(const Lane *lane)
{
	return !writer_is_full(lane->writer) &&
		   (!lane->awaits_idle_writer || writer_is_idle(lane->writer));
}

/* Copies the cursor's chunk, and says whether it is the last of its transaction. */
static bool
fetch_chunk(const Lane *lane, const Round *round, Chunk *chunk, Bytes *frame)
{
	MemoryContext caller = CurrentMemoryContext;
	OutboxScan *scan;
	Chunk next;
	bool is_last;

	worker_begin();
	MemoryContextSwitchTo(caller);
	scan = outbox_scan_destination(lane->id, round->xids[lane->cursor.transaction],
								   lane->cursor.sequence, GetActiveSnapshot());
	if (!outbox_next(scan, chunk))
		ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("pending writes for \"%s\" are missing from the outbox", lane->address),
				errhint("Call gcsink.discard_pending() to give up the others too."));
	*frame = outbox_frame(scan);
	is_last = !outbox_next(scan, &next);
	outbox_end(scan);
	worker_commit(false);
	return is_last;
}

static void
send_receipts(Round *round)
{
	size_t size = sizeof(int64) * round->count;

	if (!round->has_sent_receipts)
		status_send_receipts(memcpy(palloc(size), round->xids, size), round->count);
	round->has_sent_receipts = true;
}

static void
pass_transaction(Lane *lane, Round *round)
{
	lane->cursor.sequence = 0;
	if (++lane->cursor.transaction < round->count)
		return;
	round->mark = writer_mark();

	/* COMMIT does not wait for a stage to be published. */
	if (writer_is_staging(lane->writer))
		send_receipts(round);
	lane->cursor = (Cursor){.round = lane->cursor.round + 1};
}

static void
feed_rounds(Lane *lane)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink chunk", ALLOCSET_DEFAULT_SIZES);
	MemoryContext previous = MemoryContextSwitchTo(context);

	for (int budget = FEED_BYTES; budget > 0 && has_unfed_round(lane) && can_feed(lane);)
	{
		Round *round = list_nth(lane->rounds.open, lane->cursor.round);
		Chunk chunk;
		Bytes frame;
		bool is_last = fetch_chunk(lane, round, &chunk, &frame);

		if (!feed_chunk(lane, round, chunk.role, frame))
			break;
		lane->cursor.sequence = chunk.sequence + 1;
		if (is_last)
			pass_transaction(lane, round);
		budget -= chunk.byte_count;
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(previous);
	MemoryContextDelete(context);
	if (lane->probe_mark == 0)
		lane->probe_mark = writer_mark();
}

static void
finish_rounds(Lane *lane)
{
	if (lane->failures > 0 && lane->probe_mark != 0 &&
		writer_has_passed(lane->writer, lane->probe_mark))
	{
		ereport(LOG, errmsg("gcsink is delivering to \"%s\" again", lane->address));
		lane->failures = 0;
		lane->trouble.since = 0;
	}
	while (lane->cursor.round > 0)
	{
		Round *round = linitial(lane->rounds.open);

		if (!writer_has_passed(lane->writer, round->mark))
			break;
		lane->backlog_bytes -=
			rounds_finish_oldest(&lane->rounds, lane->writer, lane->backlog_bytes);
		lane->cursor.round--;
		lane->status_is_stale = true;
		publish_status(lane);
		send_receipts(round);
		pfree(round);
	}
	if (writer_has_unsaved_retries(lane->writer))
	{
		worker_begin();
		writer_save(lane->writer);
		worker_commit(false);
	}
}

static bool
has_more_to_feed(const Lane *lane)
{
	return lane->drain_until == 0 && (has_unfed_round(lane) || lane->rounds.unclaimed_count > 0);
}

/* The next writer starts again from the oldest round. */
static void
drop_writer(Lane *lane)
{
	if (lane->sweep != NULL)
		sweep_end(lane->sweep);
	if (lane->writer != NULL)
		lane->doubt_since = writer_destroy(lane->writer);
	lane->sweep = NULL;
	lane->writer = NULL;
	lane->cursor = (Cursor){0};
	lane->awaits_idle_writer = false;
	lane->probe_mark = 0;
}

static void
renew_writer(Lane *lane)
{
	MemoryContext previous;

	if (lane->connection_changed && lane->writer != NULL)
	{
		const Trouble *trouble = writer_trouble(lane->writer);

		worker_begin();
		if (writer_is_idle(lane->writer) || (trouble != NULL && trouble->is_final) ||
			writer_is_outdated(lane->writer))
			drop_writer(lane);
		worker_commit(false);
	}
	lane->connection_changed = false;
	if (lane->writer != NULL)
		return;

	previous = MemoryContextSwitchTo(lane->context);
	lane->attempt_wakeups = job_wakeups();
	lane->writer = writer_create(&(WriterSpec){.id = lane->id,
											   .server_id = lane->server_id,
											   .source = NameStr(my_job->name),
											   .doubt_since = lane->doubt_since});
	MemoryContextSwitchTo(previous);
}

/* Staged rows stay in the outbox, so they must go before it is full. */
static uint64
awaited_mark(const Lane *lane)
{
	int64 xid = status_take_awaited(lane->id);

	if (lane->awaits_idle_writer || lane->backlog_bytes / 1024 > gcsink_max_backlog_kb / 2)
		return writer_mark();
	for (int i = 0; xid != 0 && i < lane->cursor.round; i++)
	{
		const Round *round = list_nth(lane->rounds.open, i);

		for (int j = 0; j < round->count; j++)
		{
			if (round->xids[j] == xid)
				return round->mark;
		}
	}
	return 0;
}

static TimestampTz
advance(Lane *lane)
{
	TimestampTz next;

	if (!lane->loaded)
		lane->doubt_since = rounds_load(&lane->rounds, lane->address);
	lane->loaded = true;
	renew_writer(lane);

	if (has_more_to_feed(lane) && can_feed(lane))
	{
		if (!has_unfed_round(lane))
			rounds_claim(&lane->rounds);
		feed_rounds(lane);
	}
	if (writer_is_staging(lane->writer))
		writer_review_stage(lane->writer, awaited_mark(lane),
							lane->cursor.sequence == 0 || lane->awaits_idle_writer);
	next = writer_pump(lane->writer, !has_more_to_feed(lane) || !can_feed(lane));
	finish_rounds(lane);
	return has_more_to_feed(lane) && can_feed(lane) ? 0 : next;
}

static void
handle_error(Lane *lane)
{
	ErrorData *error = worker_recover(lane->step_context);
	const Trouble *earlier = lane->writer != NULL ? writer_trouble(lane->writer) : NULL;
	bool is_new;

	if (lane->trouble.since == 0 && earlier != NULL)
		lane->trouble = *earlier;
	is_new = trouble_set_error(&lane->trouble, error);
	if (job_runs_out_of_retries(&lane->trouble, lane->failures))
		lane->retry_at = DT_NOEND;
	else
	{
		if (is_new)
			ereport(LOG, errcode(error->sqlerrcode),
					errmsg("gcsink will keep trying: %s", lane->trouble.message));
		lane->retry_at = TimestampTzPlusMilliseconds(
			GetCurrentTimestamp(), backoff_delay_ms(lane->failures, FIRST_RETRY_MS, MAX_RETRY_MS));
	}
	lane->failures++;
	drop_writer(lane);
}

/* Requests that are answered in time spare the next sender the wait after doubt. */
static void
wind_down(Lane *lane)
{
	TimestampTz now = GetCurrentTimestamp();

	if (lane->drain_until == 0)
		lane->drain_until = TimestampTzPlusMilliseconds(now, DRAIN_MS);
	if (lane->writer != NULL && !writer_is_idle(lane->writer) && now < lane->drain_until)
		return;
	drop_writer(lane);
	if (lane->rounds.open != NIL)
		rounds_hand_over(&lane->rounds, lane->doubt_since);
	lane->stopped = true;
}

TimestampTz
lane_step(Lane *lane)
{
	MemoryContext previous;
	volatile TimestampTz next = lane->retry_at;

	publish_status(lane);
	if (lane->stepping || lane_is_idle(lane))
		return DT_NOEND;

	previous = MemoryContextSwitchTo(lane->step_context);
	if (lane->retry_at <= GetCurrentTimestamp())
	{
		lane->stepping = true;
		PG_TRY();
		{
			next = advance(lane);
		}
		PG_CATCH();
		{
			handle_error(lane);
			next = lane->retry_at;
		}
		PG_END_TRY();
		lane->stepping = false;
	}
	if (job_stop_requested())
		wind_down(lane);
	publish_status(lane);
	MemoryContextSwitchTo(previous);
	MemoryContextReset(lane->step_context);
	return next;
}

void
lane_note_connection_change(Lane *lane, Oid server_id)
{
	if (lane->retry_at == DT_NOEND)
	{
		lane->failures = 0;
		lane->trouble = (Trouble){0};
	}
	lane->retry_at = 0;
	lane->connection_changed = true;
	lane->server_id = server_id;
}

bool
lane_is_idle(const Lane *lane)
{
	return lane->stopped || (lane->rounds.open == NIL && !has_more_to_feed(lane));
}
