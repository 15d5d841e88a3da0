/*
 * reconcile.c
 *	  Bringing a keyed destination in line with its source, where the stream does not say how.
 */
#include "postgres.h"

#include "access/table.h"
#include "utils/memutils.h"

#include "cdc/membership.h"
#include "cdc/stream.h"
#include "crash_point.h"
#include "delivery/catalog.h"
#include "delivery/worker.h"

/* Between these, the stream gets its turn. */
#define SWEEP_STEP_ROWS 1000

void
reconcile_truncate(StreamTable *table, Destination *destination, Stamp stamp)
{
	Sweep *sweep = sweep_begin(destination);
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink truncate", ALLOCSET_SMALL_SIZES);
	MemoryContext previous = MemoryContextSwitchTo(context);
	Value *row;

	CRASH_POINT("before_truncate");
	while ((row = sweep_next(sweep)) != NULL)
	{
		writer_put_row(table->writer, OPERATION_DELETE, row, stamp, true);
		if (writer_is_full(table->writer))
			progress_make_room();
		MemoryContextReset(context);
	}
	CRASH_POINT("after_truncate");
	MemoryContextSwitchTo(previous);
	MemoryContextDelete(context);
	sweep_end(sweep);
}

/* The rows of a partition that was detached or dropped have not vanished, unless so wished. */
static bool
has_vanished(const StreamTable *table, Lookup *lookup, const Value *key)
{
	return option_is(table->state.setup.options, "on_detach", "delete") ||
		   lookup_has_place_for(lookup, key);
}

/* Says whether it has seen the last key. */
static bool
delete_vanished_rows(StreamTable *table)
{
	Lookup *lookup;
	bool done;

	table_use_layout(table, NULL, table->sweep->description);
	worker_begin();
	lookup = lookup_begin(table, table->shape->source, table->sweep->destination);
	MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "gcsink sweep step", ALLOCSET_DEFAULT_SIZES));
	done = lookup == NULL;
	for (int i = 0; i < SWEEP_STEP_ROWS && !done && !writer_is_full(table->writer); i++)
	{
		Value *row = remote_scan_next(table->sweep);
		Source *source;

		done = row == NULL;
		if (!done && lookup_row(lookup, row, InvalidOid, &source) == NULL &&
			has_vanished(table, lookup, row))
			table_put_read(table, NULL, OPERATION_DELETE, row, true);
	}
	worker_commit(false);
	return done;
}

/* NULL if the table has been dropped, or has left and been altered, which no check follows. */
static RemoteScan *
begin_sweep(StreamTable *table)
{
	const TableSetup *setup = &table->state.setup;
	MemoryContext context =
		AllocSetContextCreate(TopMemoryContext, "gcsink sweep", ALLOCSET_DEFAULT_SIZES);
	Shape *shape;
	RemoteScan *scan;

	progress_record_all();
	worker_begin();
	MemoryContextSwitchTo(context);
	shape = shape_make(setup, stream.connection, setup->description);
	scan = remote_scan_begin(destination_open(stream.connection, shape->remote), table->relation,
							 shape->marks_deletes, KEY_AS_ORIGIN, !table->state.published);
	worker_commit(false);
	if (scan == NULL)
		MemoryContextDelete(context);
	else
		scan->takes_any_text = true;
	return scan;
}

/* The stream does not say which rows the partitions held, or what values a mark should keep. */
bool
reconcile_truncate_partitions(StreamTable *table, Node *bounds, Stamp stamp,
							  TimestampTz commit_time)
{
	RemoteScan *scan = bounds != NULL ? begin_sweep(table) : NULL;
	SourceChange deletion = {OPERATION_DELETE, NULL, NULL, stamp, commit_time, true};
	bool can_tell;

	if (scan == NULL)
		return false;
	table_use_layout(table, NULL, scan->description);
	CRASH_POINT("before_truncate");
	do
	{
		Lookup *lookup;

		worker_begin();
		lookup = lookup_begin(table, table->shape->source, NULL);
		can_tell = lookup != NULL && lookup_use_bounds(lookup, bounds);
		MemoryContextSwitchTo(AllocSetContextCreate(CurrentMemoryContext, "gcsink truncate step",
													ALLOCSET_DEFAULT_SIZES));
		for (int i = 0; can_tell && i < SWEEP_STEP_ROWS && !writer_is_full(table->writer); i++)
		{
			deletion.old_row = remote_scan_next(scan);
			if (deletion.old_row == NULL)
				break;
			if (lookup_is_within_bounds(lookup, deletion.old_row))
				shape_put(table->shape, table->writer, &deletion);
		}
		worker_commit(false);
		progress_make_room();
	} while (can_tell && !scan->at_end);
	CRASH_POINT("after_truncate");
	remote_scan_warn(scan);
	MemoryContextDelete(scan->context);
	return can_tell;
}

static bool
sweep_reaches(StreamTable *table, List *partitions)
{
	List *published =
		membership_open_partitions(stream.subscription, stream.sources, table->relation);
	bool any_has_left = false;
	Lookup *lookup;
	ListCell *cell;

	if (published == NIL)
		return false;
	membership_close_partitions(published);
	foreach (cell, partitions)
	{
		Source *source;
		Relation partition =
			source_open(stream.sources, lfirst_oid(cell), table->relation, &source);

		any_has_left |= partition == NULL;
		if (partition != NULL)
			table_close(partition, AccessShareLock);
	}
	if (!any_has_left || option_is(table->state.setup.options, "on_detach", "delete"))
		return true;
	lookup = lookup_begin(table, table->shape->source, NULL);
	return lookup != NULL && lookup_has_place_for_any_key(lookup);
}

/* A table that has left has no status to show it in. */
void
reconcile_report_missed_truncate(StreamTable *table, List *partitions)
{
	worker_begin();
	if (!sweep_reaches(table, partitions))
	{
		catalog_query("UPDATE gcsink.table_progress SET needs_backfill = true"
					  " WHERE subscription = $1 AND relation = $2",
					  PARAM_INT(stream.subscription->id), PARAM_OID(table->relation));
		ereport(
			WARNING, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("gcsink subscription \"%s\" could not follow a TRUNCATE in table \"%s\"",
				   stream.subscription->name, table->shape->source->name),
			errdetail(
				"The table or the partition has left the publication since, so %s table \"%s\" keeps the rows.",
				table->destination->sink->title, table->destination->address),
			errhint("Remove them with the service's own tools."));
	}
	worker_commit(false);
}

/* Removes remote rows that the source no longer has.  After a crash it begins again. */
void
reconcile_sweep_step(StreamTable *table)
{
	if (table->sweep == NULL)
		table->sweep = begin_sweep(table);
	if (table->sweep != NULL)
	{
		if (!delete_vanished_rows(table))
			return;
		remote_scan_warn(table->sweep);
		MemoryContextDelete(table->sweep->context);
		table->sweep = NULL;
	}

	progress_record_all();
	worker_begin();
	catalog_query("UPDATE gcsink.table_progress SET needs_sweep = false"
				  " WHERE subscription = $1 AND relation = $2",
				  PARAM_INT(stream.subscription->id), PARAM_OID(table->relation));
	worker_commit(false);
	table->state.needs_sweep = false;
}

/*
 * Takes a frame of changes in the destination's layout.  What is sent for each key is the row as it
 * is now, so nothing newer can be overwritten.
 */
static void
send_again(StreamTable *table, Bytes frame, bool delete_anywhere)
{
	Record record;
	TableDesc *layout;
	Value *new_row;
	Value *old_row;
	Lookup *lookup;
	Bytes description;

	frame_read_record(&frame, &record);
	description = record_read_table(&record);
	layout = table_decode(description);
	new_row = palloc(sizeof(Value) * layout->column_count);
	old_row = palloc(sizeof(Value) * layout->column_count);
	lookup = lookup_begin(table, layout, destination_open(stream.connection, layout));
	MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "gcsink row again", ALLOCSET_DEFAULT_SIZES));

	while (lookup != NULL && frame_read_record(&frame, &record))
	{
		Value *row = record.operation == OPERATION_DELETE ? old_row : new_row;
		Source *source;
		Value *current;

		record_read_rows(&record, layout, new_row, old_row);
		current = lookup_row(lookup, row, InvalidOid, &source);
		if (current != NULL)
		{
			table_use_layout(table, NULL, source->description);
			table_put_read(table, NULL, OPERATION_INSERT, current, true);
		}
		else if ((record.operation == OPERATION_DELETE || row_is_marked(layout, row)) &&
				 (delete_anywhere || has_vanished(table, lookup, row)))
		{
			table_use_layout(table, NULL, description);
			table_put_read(table, NULL, OPERATION_DELETE, row, true);
		}
		MemoryContextReset(CurrentMemoryContext);
	}
}

void
reconcile_retry(StreamTable *table)
{
	int64 position = 0;
	int64 ordinal = 0;
	Rows rows;

	do
	{
		worker_begin();
		rows = catalog_query("SELECT position, ordinal, change FROM gcsink.rejections"
							 " WHERE writer = $1 AND (position, ordinal) > ($2, $3) AND retry"
							 " ORDER BY 1, 2 LIMIT 1",
							 PARAM_INT(table->state.writer_id), PARAM_INT(position),
							 PARAM_INT(ordinal));
		if (rows.count > 0)
		{
			position = rows_int(rows, 0, "position");
			ordinal = rows_int(rows, 0, "ordinal");
			send_again(table, rows_bytes(rows, 0, "change"), true);
		}
		worker_commit(false);
		progress_make_room();
	} while (rows.count > 0);

	progress_record_all();
	worker_begin();
	catalog_query("DELETE FROM gcsink.rejections WHERE writer = $1 AND retry",
				  PARAM_INT(table->state.writer_id));
	worker_commit(false);
	table->state.has_retries = false;
}

void
reconcile_repair_step(StreamTable *table)
{
	Rows rows;
	int64 number = 0;

	/* The short ones are ddl.c's. */
	worker_begin();
	rows = catalog_query("SELECT * FROM gcsink.repairs WHERE writer = $1 AND length(frame) > 4"
						 " ORDER BY number LIMIT 1",
						 PARAM_INT(table->state.writer_id));
	if (rows.count > 0)
	{
		number = rows_int(rows, 0, "number");
		send_again(table, rows_bytes(rows, 0, "frame"), rows_bool(rows, 0, "remove_extra"));
	}
	worker_commit(false);
	table->state.has_repairs = rows.count > 0;

	progress_record_all();
	worker_begin();
	catalog_query("DELETE FROM gcsink.repairs WHERE writer = $1 AND number = $2",
				  PARAM_INT(table->state.writer_id), PARAM_INT(number));
	worker_commit(false);
}
