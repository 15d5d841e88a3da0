/*
 * stage.c
 *	  Rows that are sent to a stage, and show only when it is published.
 *
 * A stage is a run of batches in one layout, and goes to a stream of its own.  Until it is
 * published its rows count as not delivered, so their source keeps them, and after any error the
 * stage is simply abandoned.  Once all its batches are acknowledged, the sink gives a plan that
 * publishes them once however often it is carried out.  The plan is durably recorded first, and the
 * next writer carries a recorded plan to its end before it sends anything.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "crash_point.h"
#include "delivery/batch.h"
#include "delivery/quota.h"
#include "delivery/worker.h"
#include "transport/backoff.h"

#define FIRST_POLL_MS 20
#define MAX_POLL_MS 2000

void
stage_close(Writer *writer)
{
	Stage *stage = &writer->stage;
	Batch *last;

	if (stage->first_batch == 0)
		return;
	last = batch_open(writer);
	last->sealed = last->ends_stage = true;
	stage->first_batch = 0;
	stage->closed_count++;
}

/*
 * Appended rows show a whole transaction at a time.  While a stage is being published, the next one
 * grows.  A caller that is in a transaction could not have the plan recorded.
 */
static void
close_if_due(Writer *writer, bool between_transactions)
{
	if (writer->stage.is_due && writer->stage.closed_count == 0 && !IsTransactionState() &&
		(between_transactions || writer->layout->destination->mode != WRITE_APPEND))
		stage_close(writer);
}

static bool
is_full(const Stage *stage, const Destination *destination)
{
	return (destination->stage_bytes > 0 && stage->bytes >= destination->stage_bytes) ||
		   (destination->stage_requests > 0 && stage->batches >= destination->stage_requests);
}

void
stage_admit(Writer *writer, Stamp stamp, size_t size)
{
	const Destination *destination = writer->layout->destination;
	Stage *stage = &writer->stage;

	if (is_full(stage, destination) && !IsTransactionState())
		stage_close(writer);
	close_if_due(writer, stamp.position != stage->position);
	if (stage->first_batch == 0)
	{
		stage->first_batch = batch_open(writer)->number;
		stage->due_at = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), destination->stage_ms);
		stage->is_due = false;
		stage->rows = 0;
		stage->bytes = 0;
		stage->batches = 0;
	}
	if (destination->stage_requests > 0 && batch_open(writer)->number != stage->last_batch)
	{
		stage->last_batch = batch_open(writer)->number;
		stage->batches++;
	}
	stage->position = stamp.position;
	stage->bytes += (int64) size + destination->stage_row_overhead;
	stage->is_due |= ++stage->rows == destination->stage_rows;
}

bool
writer_is_staging(const Writer *writer)
{
	return writer->stage.first_batch != 0 || writer->stage.closed_count > 0;
}

void
writer_review_stage(Writer *writer, uint64 awaited_mark, bool between_transactions)
{
	Stage *stage = &writer->stage;

	if (stage->first_batch == 0)
		return;
	stage->is_due |= stage->first_batch <= awaited_mark || GetCurrentTimestamp() >= stage->due_at;
	close_if_due(writer, between_transactions);
}

/* Records the outcome, unless there is none yet.  Raises if the rows must be sent again. */
static bool
carry_out_plan(Writer *writer, Destination *destination)
{
	MemoryContext context =
		AllocSetContextCreate(writer->context, "gcsink publication", ALLOCSET_SMALL_SIZES);
	MemoryContext previous = MemoryContextSwitchTo(context);
	Stage *stage = &writer->stage;
	Status status;
	PlanOutcome outcome = destination->sink->stage_publish(destination, stage->plan, &status);

	if (outcome == PLAN_UNKNOWN)
		stream_report_unaccountable(writer, destination,
									"Its pending stream went away while it was being committed.");
	if (outcome != PLAN_RUNNING)
	{
		CRASH_POINT("after_publish");
		if (outcome == PLAN_FAILED)
			writer->acknowledged = stage->before;
		pfree(unconstify(char *, stage->plan.data));
		stage->plan = (Bytes){0};
		stage->has_stream = false;
		stage->polls = 0;
		stream_set(writer, NULL);

		/* This need not be durable: the plan would come to the same end again. */
		worker_begin();
		stream_save(writer);
		worker_commit(false);
	}
	if (outcome == PLAN_FAILED)
		status_raise(&status, "complete a write to %s table \"%s\"", destination->sink->title,
					 destination->address);
	MemoryContextSwitchTo(previous);
	MemoryContextDelete(context);
	return outcome == PLAN_DONE;
}

static long
next_poll_ms(Stage *stage)
{
	return backoff_delay_ms(stage->polls++ / 2, FIRST_POLL_MS, MAX_POLL_MS);
}

void
stage_recover(Writer *writer)
{
	while (!carry_out_plan(writer, writer->layout->destination))
		backoff_sleep(next_poll_ms(&writer->stage));
}

static void
record_plan(Writer *writer, Bytes plan)
{
	MemoryContext previous = MemoryContextSwitchTo(writer->context);

	writer->stage.plan = bytes_copy(plan);
	MemoryContextSwitchTo(previous);

	worker_begin();
	stream_save(writer);
	CRASH_POINT("before_plan");
	worker_commit(true);
	CRASH_POINT("after_plan");
}

static void
seal(Writer *writer, Batch *last)
{
	Destination *destination = last->layout->destination;
	MemoryContext previous = MemoryContextSwitchTo(last->context);

	record_plan(writer, destination->sink->stage_seal(destination, writer->stream,
													  writer->acknowledged.offset));
	MemoryContextSwitchTo(previous);
}

void
writer_recover(Writer *writer)
{
	(void) stream_already_has(writer, (Stamp){0});
}

/* Where a replay sends the earlier rows again, it must remove them again too. */
void
writer_truncate(Writer *writer, Stamp stamp)
{
	Destination *destination = writer->layout->destination;

	if (stream_already_has(writer, stamp) && writer->layout->uses_stream)
		return;
	stream_set(writer, NULL);
	writer->stage.before = writer->acknowledged;
	writer->stage.has_stream = true;
	writer->acknowledged = (StreamPoint){0, stamp.position, stamp.ordinal};
	record_plan(writer, destination->sink->plan_truncation(destination));
	stage_recover(writer);
}

bool
stage_finish_batch(Writer *writer, Batch *batch, TimestampTz now)
{
	Stage *stage = &writer->stage;

	if (stage->held_from == 0)
		stage->held_from = batch->number;
	stage->held_rows += batch->change_count;
	batch->change_count = 0;
	if (!batch->ends_stage)
		return true;

	if (stage->has_stream)
	{
		const Destination *destination = batch->layout->destination;

		if (stage->plan.len == 0 && destination->daily_stages > 0 &&
			!quota_take(destination, now, &batch->retry_at))
			return false;
		if (stage->plan.len == 0)
			seal(writer, batch);
		else if (now < batch->retry_at)
			return false;
		if (!carry_out_plan(writer, batch->layout->destination))
		{
			batch->retry_at = TimestampTzPlusMilliseconds(now, next_poll_ms(stage));
			return false;
		}
	}
	writer->unsaved_rows += stage->held_rows;
	stage->held_rows = 0;
	stage->held_from = 0;
	stage->closed_count--;
	return true;
}
