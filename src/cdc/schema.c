/*
 * schema.c
 *	  Having a destination follow the columns of its table.
 *
 * The destination is brought from the columns that it is recorded to have to those of the last
 * check, a step at a time.  Each step may be repeated, and is recorded before the next.
 *
 * Some services keep a list of columns, and are asked to change it.  In the others a column is
 * only a name in each row, which is cleared by copying the table again with a NULL for it.  A
 * copy also converts values whose stored form has changed.
 */
#include "postgres.h"

#include "cdc/stream.h"
#include "crash_point.h"
#include "delivery/catalog.h"
#include "delivery/worker.h"

typedef struct SchemaChange
{
	StreamTable *table;
	const Shape *shape;
	Destination *destination;
	List *held; /* of Column: what the destination has */
	bool needs_copy;
} SchemaChange;

static const char *
remote_name(const Column *column)
{
	return option_text(column->options, "column_name", column->name);
}

static Bytes
encode_columns(List *columns)
{
	TableDesc table = {
		.schema = "", .name = "", .columns = palloc(sizeof(Column) * list_length(columns))};
	ListCell *cell;

	foreach (cell, columns)
		table.columns[table.column_count++] = *(Column *) lfirst(cell);
	return table_encode(&table);
}

static List *
list_columns(const TableDesc *table)
{
	List *columns = NIL;

	for (int i = 0; i < table->column_count; i++)
		columns = lappend(columns, &table->columns[i]);
	return columns;
}

static void
record_columns(const SchemaChange *change)
{
	const StreamTable *table = change->table;

	CRASH_POINT("before_columns");
	worker_begin();
	catalog_query("UPDATE gcsink.table_progress SET remote_columns = $3"
				  " WHERE subscription = $1 AND relation = $2",
				  PARAM_INT(stream.subscription->id), PARAM_OID(table->relation),
				  param_bytes(encode_columns(change->held)));
	if (change->needs_copy)
		catalog_query("WITH partitions AS (UPDATE gcsink.partition_progress"
					  "	SET needs_copy = true, copy_filenode = NULL"
					  "	WHERE subscription = $1 AND relation = $2)"
					  " UPDATE gcsink.table_progress SET ready_lsn = pg_current_wal_insert_lsn()"
					  " WHERE subscription = $1 AND relation = $2",
					  PARAM_INT(stream.subscription->id), PARAM_OID(table->relation));
	worker_commit(table->state.attached);
	CRASH_POINT("after_columns");
}

/* What the table now has for a column of the destination; NULL if it was dropped or left out. */
static const Column *
wanted_column(const SchemaChange *change, const Column *held)
{
	return table_column_by_number(change->shape->remote, held->number);
}

static bool
is_key(const SchemaChange *change, const Column *wanted)
{
	const TableDesc *remote = change->shape->remote;

	return table_is_key_column(remote, (int) (wanted - remote->columns));
}

static bool
drops_columns(const SchemaChange *change)
{
	return option_is(change->destination->options, "on_drop_column", "drop");
}

/* Does another column want this one's name? */
static bool
is_in_the_way(const SchemaChange *change, const Column *held,
			  int (*compare)(const char *, const char *))
{
	const TableDesc *remote = change->shape->remote;
	const Column *own = wanted_column(change, held);

	if (own != NULL && compare(remote_name(own), remote_name(held)) == 0)
		return false;
	for (int i = 0; i < remote->column_count; i++)
	{
		if (compare(remote_name(&remote->columns[i]), remote_name(held)) == 0)
			return true;
	}
	return false;
}

static void
retire_names(SchemaChange *change)
{
	const TableState *state = &change->table->state;
	ListCell *cell;

	foreach (cell, change->held)
	{
		Column *held = lfirst(cell);
		const Column *wanted = wanted_column(change, held);
		bool is_taken = is_in_the_way(change, held, strcmp);

		if (wanted != NULL && !is_key(change, wanted) &&
			options_changed_form(change->destination->sink, held->options, wanted->options) != NULL)
			change->needs_copy = true;
		if (held->number == COLUMN_RETIRED && (is_taken || state->copies == NIL))
			change->held = foreach_delete_current(change->held, cell);
		else if (held->number == COLUMN_RETIRED)
			continue;
		else if (is_taken)
		{
			change->needs_copy = true;
			change->held = foreach_delete_current(change->held, cell);
		}
		else if (wanted == NULL ? drops_columns(change)
								: strcmp(remote_name(wanted), remote_name(held)) != 0 &&
									  !is_key(change, wanted))
		{
			change->needs_copy = true;
			held->number = COLUMN_RETIRED;
		}
	}
}

/* A resync may begin a retyped column afresh, if the copy will bring back all that it held. */
static bool
is_made_again(const SchemaChange *change, const Column *held, const Column *wanted)
{
	const TableState *state = &change->table->state;

	return state->waiting && !state->is_append && !state->is_shared && !state->keeps_rows &&
		   !change->shape->marks_deletes && !is_key(change, wanted) &&
		   strcmp(held->type.name, wanted->type.name) != 0;
}

static void
drop_columns(SchemaChange *change)
{
	ListCell *cell;

	foreach (cell, change->held)
	{
		const Column *held = lfirst(cell);
		const Column *wanted = wanted_column(change, held);

		if (wanted == NULL ? !drops_columns(change) : !is_made_again(change, held, wanted))
			continue;
		change->destination->sink->drop_column(change->destination,
											   server_to_utf8(remote_name(held)));
		change->held = foreach_delete_current(change->held, cell);
		record_columns(change);
	}
}

static void
rename_column(SchemaChange *change, Column *held, const char *name)
{
	change->destination->sink->rename_column(change->destination, server_to_utf8(remote_name(held)),
											 server_to_utf8(name));
	held->name = name;
	held->options = NIL;
	record_columns(change);
}

/* Columns that are in the way step aside first, so that names can be swapped or used again. */
static void
rename_columns(SchemaChange *change)
{
	ListCell *cell;

	foreach (cell, change->held)
	{
		Column *held = lfirst(cell);

		if (is_in_the_way(change, held, pg_strcasecmp))
			rename_column(change, held, psprintf("%s_old_%d", remote_name(held), held->number));
	}
	foreach (cell, change->held)
	{
		Column *held = lfirst(cell);
		const Column *wanted = wanted_column(change, held);

		if (wanted != NULL && strcmp(remote_name(wanted), remote_name(held)) != 0)
			rename_column(change, held, remote_name(wanted));
	}
}

/* The table's columns, and then those that only the destination still has. */
static List *
merge_columns(const SchemaChange *change)
{
	List *columns = list_columns(change->shape->remote);
	ListCell *cell;

	foreach (cell, change->held)
	{
		if (wanted_column(change, lfirst(cell)) == NULL)
			columns = lappend(columns, lfirst(cell));
	}
	return columns;
}

/* Nothing may be in flight.  Says whether the table's record has changed. */
bool
schema_follow(StreamTable *table)
{
	const TableState *state = &table->state;
	TableSetup setup = {state->setup.options, state->setup.description};
	SchemaChange change = {
		.table = table,
		.shape = shape_make(&setup, stream.connection, setup.description),
	};

	if (state->attached && state->setup.remote_columns.len > 0)
	{
		change.held = list_columns(table_decode(state->setup.remote_columns));
		if (bytes_equal(encode_columns(list_columns(change.shape->remote)),
						state->setup.remote_columns))
			return false;
		change.destination = destination_open(stream.connection, change.shape->remote);
		if (stream.connection->sink->rename_column == NULL)
			retire_names(&change);
		else
		{
			drop_columns(&change);
			rename_columns(&change);
		}
	}
	change.held = merge_columns(&change);
	if (bytes_equal(encode_columns(change.held), state->setup.remote_columns) && !change.needs_copy)
		return false;

	/*
	 * A type that the service cannot follow must show before it is recorded.  An appended table
	 * waits until the stream gets there, since stopping it would lose the changes before.
	 */
	table_close_writer(table);
	if (change.destination != NULL && !state->waiting && !state->is_append)
	{
		change.destination->must_exist = true;
		destination_prepare(change.destination);
	}
	record_columns(&change);
	return true;
}
