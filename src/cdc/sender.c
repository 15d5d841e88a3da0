/*
 * sender.c
 *	  The worker that delivers one subscription.
 *
 * It runs ordinary short transactions, so it can record progress and read tables at any time, in
 * the middle of a huge source transaction too.  Any error ends it and its decoder; the launcher
 * starts them again from the recorded position.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/ipc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "cdc/decoder.h"
#include "cdc/membership.h"
#include "cdc/stream.h"
#include "delivery/worker.h"

#define REFRESH_MS 1000
#define TURN_BYTES (128 * 1024)

Stream stream;

/* False if there is nothing to do. */
static bool
load_subscription(void)
{
	Subscription *subscription;
	bool wanted;

	worker_begin();
	MemoryContextSwitchTo(TopMemoryContext);
	subscription = stream.subscription = subscription_find(NameStr(my_job->name));
	wanted = subscription != NULL && (subscription->enabled || subscription->needs_slot);
	if (wanted && subscription->slot_problem != NULL)
	{
		subscription_report_lost(subscription, WARNING);
		wanted = false;
	}
	if (wanted)
	{
		stream.connection = subscription_connection(subscription);
		stream.sources = source_cache_of(subscription->publication);
	}
	worker_commit(false);
	return wanted;
}

/* Takes the decoder's first frame, which says where the slot is, and records that if it is new. */
static void
start_stream(void)
{
	const Subscription *subscription = stream.subscription;
	Bytes frame;

	worker_report("waiting for the replication slot");
	decoder_start(subscription->slot_name, subscription->publication, subscription->owner,
				  subscription->needs_slot ? InvalidXLogRecPtr : subscription->position.end_lsn);
	while (!decoder_receive(&frame))
	{
		if (job_stop_requested())
			proc_exit(0);
		worker_wait(TimestampTzPlusMilliseconds(GetCurrentTimestamp(), REFRESH_MS));
	}
	apply_frame(frame);

	/* It was moved between our look at it and the decoder's taking it. */
	if (!subscription->needs_slot && stream.put.end_lsn > subscription->position.end_lsn)
		proc_exit(0);
	if (subscription->needs_slot)
		progress_record_all();
}

/* Work on a table that is locked, or has older writers, is put off so that the stream goes on. */
static bool
is_ready(StreamTable *table)
{
	const TableState *state = &table->state;
	bool copies_whole = state->waiting && state->is_append;
	bool ready;

	/* Until the stream has passed what made the work necessary, older changes would undo it. */
	if (state->needs_check || stream.put.end_lsn < state->ready_lsn)
		return false;
	if (!copies_whole && (!state->attached || state->waiting))
		return true;

	worker_begin();
	if (state->copies != NIL)
		ready = !relation_is_locked(((CopyCursor *) linitial(state->copies))->partition);
	else
		ready = !membership_is_locked(stream.subscription, table->relation);
	if (ready && (copies_whole || state->copies != NIL))
		ready = copy_may_begin(table);
	worker_commit(false);
	return ready;
}

static void
work_on(StreamTable *table)
{
	const TableState *state = &table->state;

	stream.at_hand = table;
	if (!state->attached || state->waiting)
		copy_attach(table);
	else if (state->copies != NIL)
		copy_step(table);
	else if (state->needs_sweep)
		reconcile_sweep_step(table);
	else if (state->has_retries)
		reconcile_retry(table);
	else
		reconcile_repair_step(table);
	stream.at_hand = NULL;
}

/* Does one step of a copy or the like, and says whether it did. */
static bool
do_work(void)
{
	ListCell *cell;

	foreach (cell, stream.working)
	{
		StreamTable *table = lfirst(cell);

		if (!table_has_work(table))
			stream.working = foreach_delete_current(stream.working, cell);
		else if (is_ready(table))
		{
			work_on(table);
			return true;
		}
	}
	return false;
}

/* A table that is not copied has its changes delivered from the first, so it cannot wait. */
static void
attach_uncopied_tables(void)
{
	List *tables = list_copy(stream.working);
	ListCell *cell;

	foreach (cell, tables)
	{
		StreamTable *table = lfirst(cell);

		if (table->state.known && !table->state.attached && !table->state.waiting)
			work_on(table);
	}
}

/* Small frames are taken many at a time, or the stream would fall behind a copy's steps. */
static bool
apply_frames(void)
{
	size_t bytes = 0;
	Bytes frame;

	while (bytes < TURN_BYTES && decoder_receive(&frame))
	{
		apply_frame(frame);
		bytes += frame.len;
	}
	return bytes > 0;
}

/* A failed check makes the list anew. */
static void
check_rights_for_work(void)
{
	List *tables = list_copy(stream.working);
	ListCell *cell;

	foreach (cell, tables)
		table_check_rights(lfirst(cell));
}

static void
stream_changes(void)
{
	MemoryContext context =
		AllocSetContextCreate(TopMemoryContext, "gcsink frame", ALLOCSET_DEFAULT_SIZES);
	TimestampTz last_refresh = 0;
	uint64 checked_wakeups = 0;

	MemoryContextSwitchTo(context);
	attach_uncopied_tables();
	while (!job_stop_requested())
	{
		uint64 wakeups = job_wakeups();
		TimestampTz now = GetCurrentTimestamp();
		TimestampTz next;
		bool busy;

		CHECK_FOR_INTERRUPTS();
		MemoryContextReset(context);
		if (wakeups != checked_wakeups || TimestampDifferenceExceeds(last_refresh, now, REFRESH_MS))
		{
			tables_refresh(InvalidOid);
			last_refresh = now;
		}
		if (wakeups != checked_wakeups)
			progress_hurry(checked_wakeups = wakeups);

		check_rights_for_work();
		busy = do_work();
		worker_report(stream.working != NIL ? "copying" : "streaming");
		progress_make_room();
		next = progress_pump();

		/* Last before the wait, since any other wait may use up the decoder's wake-up. */
		if (!apply_frames() && !busy)
			worker_wait(next);
	}
	progress_record_all();
}

/* After one table's own fault, the next sender replays what is unrecorded without that table. */
static void
deliver(void)
{
	PG_TRY();
	{
		tables_begin();
		stream_changes();
	}
	PG_CATCH();
	{
		ErrorData *error = worker_recover(TopMemoryContext);

		if (!tables_contain_error(error))
			ReThrowError(error);
	}
	PG_END_TRY();
}

static void
run_sender(void)
{
	uint64 wakeups = job_wakeups();

	if (load_subscription())
	{
		progress_begin();
		start_stream();
		if (stream.subscription->enabled)
		{
			deliver();
			return;
		}
	}
	job_finish(wakeups);
}

GCSINK_WORKER(gcsink_subscription_main)
{
	worker_run_job(run_sender);
}
