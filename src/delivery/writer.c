/*
 * writer.c
 *	  A writer's life, its layouts and what it records.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "crash_point.h"
#include "delivery/batch.h"
#include "delivery/catalog.h"
#include "delivery/worker.h"

#define DEFAULT_MAX_IN_FLIGHT 48
#define LAYOUTS_KEPT 8

Writer *
writer_create(const WriterSpec *spec)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink writer", ALLOCSET_START_SMALL_SIZES);
	MemoryContext previous = MemoryContextSwitchTo(context);
	Writer *writer = palloc0(sizeof(Writer));

	writer->context = context;
	writer->spec = *spec;
	writer->spec.source = pstrdup(spec->source);
	writer->stream_recovered = spec->pending_stream;
	dlist_init(&writer->batches);
	initStringInfo(&writer->key);
	initStringInfo(&writer->old_key);
	initStringInfo(&writer->frame);
	MemoryContextSwitchTo(previous);
	return writer;
}

TimestampTz
writer_destroy(Writer *writer)
{
	TimestampTz doubt_since = writer->spec.doubt_since;

	while (writer->batch_count > 0)
	{
		Batch *batch = batch_of(dlist_head_node(&writer->batches));

		if (batch->request != NULL || batch->in_doubt)
			doubt_since = Max(doubt_since, batch->sent_at);
		batch_free(writer, batch);
	}
	MemoryContextDelete(writer->context);
	return doubt_since;
}

static void
drop_unused_layouts(Writer *writer)
{
	ListCell *cell;

	foreach (cell, writer->layouts)
	{
		Layout *layout = lfirst(cell);

		if (layout->batch_count > 0 || layout == writer->layout || layout == writer->stale_layout)
			continue;
		writer->layouts = foreach_delete_current(writer->layouts, cell);
		MemoryContextDelete(layout->destination->context);
	}
}

Layout *
layout_open(Oid server_id, Oid relation, Bytes description, Oid role)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink layout", ALLOCSET_SMALL_SIZES);
	MemoryContext previous = MemoryContextSwitchTo(context);
	Layout *layout = palloc0(sizeof(Layout));

	layout->description = bytes_copy(description);
	layout->role = role;
	layout->relation = relation;

	worker_begin();
	MemoryContextSwitchTo(context);
	layout->connection = connection_lookup(server_id, role);
	layout->destination = destination_open(layout->connection, table_decode(description));
	layout->destination->sender_name = worker_sender_name();
	worker_commit(false);
	MemoryContextSwitchTo(previous);
	return layout;
}

void
layout_prepare(Layout *layout)
{
	MemoryContext previous = MemoryContextSwitchTo(layout->destination->context);

	CRASH_POINT("before_prepare");
	layout->facts = destination_prepare(layout->destination);
	layout->facts_are_new = true;
	CRASH_POINT("after_prepare");
	MemoryContextSwitchTo(previous);
}

void
writer_adopt(Writer *writer, Layout *layout)
{
	MemoryContext previous = MemoryContextSwitchTo(writer->context);

	MemoryContextSetParent(layout->destination->context, writer->context);
	layout->destination->must_exist = writer->spec.subscription_id != 0;
	layout->is_staged = layout->destination->is_staged && !writer->spec.pending_stream;
	layout->uses_stream =
		layout->is_staged || writer->spec.pending_stream ||
		(layout->destination->mode == WRITE_APPEND && !layout->destination->may_repeat_rows);

	writer->layouts = lappend(writer->layouts, layout);
	writer->max_in_flight =
		option_integer(layout->destination->options, "max_in_flight", DEFAULT_MAX_IN_FLIGHT);
	MemoryContextSwitchTo(previous);
}

static Layout *
add_layout(Writer *writer, Oid relation, Bytes description, Oid role)
{
	MemoryContext previous = MemoryContextSwitchTo(writer->context);
	Layout *layout = layout_open(writer->spec.server_id, relation, description, role);

	MemoryContextSwitchTo(previous);
	layout->destination->must_exist = writer->spec.subscription_id != 0;
	layout_prepare(layout);
	writer_adopt(writer, layout);
	return layout;
}

Destination *
writer_use(Writer *writer, Oid relation, Bytes description, Oid role)
{
	ListCell *cell;

	foreach (cell, writer->layouts)
	{
		Layout *layout = lfirst(cell);

		if (layout->relation == relation && layout->role == role &&
			bytes_equal(layout->description, description))
		{
			if (layout != writer->layout)
				stage_close(writer);
			writer->layout = layout;
			return layout->destination;
		}
	}
	stage_close(writer);
	if (list_length(writer->layouts) >= LAYOUTS_KEPT)
		drop_unused_layouts(writer);
	writer->layout = add_layout(writer, relation, description, role);
	return writer->layout->destination;
}

bool
writer_take_facts(Writer *writer, const Connection **connection, Bytes *facts)
{
	bool are_new = writer->layout->facts_are_new;

	writer->layout->facts_are_new = false;
	*connection = writer->layout->connection;
	*facts = writer->layout->facts;
	return are_new;
}

bool
writer_is_outdated(Writer *writer)
{
	ListCell *cell;

	foreach (cell, writer->layouts)
	{
		Layout *layout = lfirst(cell);

		if (!connection_equal(layout->connection,
							  connection_lookup(writer->spec.server_id, layout->role)))
			return true;
	}
	return false;
}

/* Two batches beyond those in flight: one that is ready to go, and one that is being filled. */
bool
writer_is_full(const Writer *writer)
{
	return writer->batch_count > 0 &&
		   (writer->batch_count > writer->max_in_flight + 1 || batches_exceed_memory());
}

bool
writer_is_idle(const Writer *writer)
{
	return writer->batch_count == 0 && !writer_is_staging(writer);
}

bool
writer_awaits_reply(const Writer *writer)
{
	return writer->in_flight > 0;
}

bool
writer_has_passed(const Writer *writer, uint64 mark)
{
	if (writer->stage.held_from != 0)
		return writer->stage.held_from > mark;
	return writer->batch_count == 0 || batch_of(writer->batches.head.next)->number > mark;
}

const Trouble *
writer_trouble(const Writer *writer)
{
	return writer->trouble.since != 0 ? &writer->trouble : NULL;
}

bool
writer_has_unsaved_retries(const Writer *writer)
{
	return writer->unsaved_retries > 0;
}

void
writer_save(Writer *writer)
{
	if (writer->unsaved_rows > 0 || writer->unsaved_retries > 0)
		catalog_query("INSERT INTO gcsink.writers AS w (id, rows_sent, retries, guarantee)"
					  " VALUES ($1, $2, $3, $4) ON CONFLICT (id) DO UPDATE"
					  " SET rows_sent = w.rows_sent + $2, retries = w.retries + $3, guarantee = $4",
					  PARAM_INT(writer->spec.id), PARAM_INT(writer->unsaved_rows),
					  PARAM_INT(writer->unsaved_retries),
					  param_text(writer->layout->destination->guarantee));
	writer->unsaved_rows = 0;
	writer->unsaved_retries = 0;
	if (writer->journal_is_behind)
		stream_save(writer);
}

const char *
writer_stream(const Writer *writer)
{
	return writer->stream;
}
