/*
 * tables.c
 *	  The tables of a subscription, as its sender keeps them in memory.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "cdc/checks.h"
#include "cdc/membership.h"
#include "cdc/stream.h"
#include "delivery/catalog.h"
#include "delivery/worker.h"

static bool catalogs_changed = false;

StreamTable *
tables_find(Oid relation)
{
	bool found;
	StreamTable *table = hash_search(stream.tables, &relation, HASH_ENTER, &found);

	if (!found)
		*table = (StreamTable){.relation = relation};
	return table;
}

bool
table_has_work(const StreamTable *table)
{
	const TableState *state = &table->state;

	return state->published && !state->failed &&
		   (!state->attached || state->waiting || state->copies != NIL || state->needs_check ||
			state->needs_sweep || state->has_retries || state->has_repairs);
}

static void
load_state(TableState *state, Rows rows, int row)
{
	*state = (TableState){
		.known = true,
		.published = rows_bool(rows, row, "published"),
		.failed = rows_text(rows, row, "error") != NULL,
		.attached = rows_bool(rows, row, "attached"),
		.waiting = rows_bool(rows, row, "waiting"),
		.is_append = rows_bool(rows, row, "is_append"),
		.is_shared = rows_bool(rows, row, "is_shared"),
		.keeps_rows = rows_bool(rows, row, "keeps_rows"),
		.needs_check = rows_bool(rows, row, "needs_check"),
		.has_repairs = rows_bool(rows, row, "has_repairs"),
		.copy_overrides = rows_bool(rows, row, "copy_overrides"),
		.needs_sweep = rows_bool(rows, row, "needs_sweep"),
		.has_retries = rows_bool(rows, row, "has_retries"),
		.ready_lsn = rows_int(rows, row, "ready_lsn"),
		.writer_id = rows_int(rows, row, "writer"),
		.setup = membership_setup(stream.subscription, stream.connection->sink, rows, row),
		.copy_stream = rows_text(rows, row, "copy_stream"),
		.snapshot_lsn = rows_int(rows, row, "snapshot_lsn"),
		.snapshot_xmax = (TransactionId) rows_int(rows, row, "snapshot_xmax"),
	};
	if (!XLogRecPtrIsInvalid(state->snapshot_lsn))
		state->snapshot_running =
			rows_int_array(rows, row, "snapshot_running", &state->snapshot_running_count);
}

static void
load_copies(Oid only)
{
	Rows rows = catalog_query("SELECT * FROM gcsink.partition_progress WHERE subscription = $1"
							  "	AND relation BETWEEN $2 AND $3 AND published AND needs_copy"
							  " ORDER BY partition",
							  PARAM_INT(stream.subscription->id), PARAM_OID(only),
							  PARAM_OID(OidIsValid(only) ? only : OID_MAX));

	for (int i = 0; i < rows.count; i++)
	{
		TableState *state = &tables_find(rows_oid(rows, i, "relation"))->state;
		CopyCursor *cursor = palloc(sizeof(CopyCursor));

		*cursor = (CopyCursor){
			.partition = rows_oid(rows, i, "partition"),
			.filenode = rows_oid(rows, i, "copy_filenode"),
			.end_block = (BlockNumber) rows_int(rows, i, "end_block"),
			.block = (BlockNumber) rows_int(rows, i, "next_block"),
			.rows_copied = rows_int(rows, i, "rows_copied"),
		};
		if (!state->is_append)
			state->copies = lappend(state->copies, cursor);
	}
}

/* One table or, with InvalidOid, all.  Returns them. */
static List *
load_tables(Oid only)
{
	List *tables = NIL;
	Rows rows;

	recall_forget();
	worker_begin();
	MemoryContextSwitchTo(stream.state_context);
	rows =
		catalog_query("SELECT * FROM gcsink.subscribed_tables"
					  " WHERE subscription = $1 AND relation BETWEEN $2 AND $3 ORDER BY relation",
					  PARAM_INT(stream.subscription->id), PARAM_OID(only),
					  PARAM_OID(OidIsValid(only) ? only : OID_MAX));
	for (int i = 0; i < rows.count; i++)
	{
		StreamTable *table = tables_find(rows_oid(rows, i, "relation"));

		load_state(&table->state, rows, i);
		table->layout = NULL;
		table->shape = NULL;
		tables = lappend(tables, table);
		catalogs_changed |= table->state.needs_check;
	}
	load_copies(only);
	worker_commit(false);
	return tables;
}

void
table_reload(StreamTable *table)
{
	load_tables(table->relation);
}

static void
follow_schema(StreamTable *table)
{
	const TableState *state = &table->state;
	MemoryContext context;
	MemoryContext previous;

	if (!state->published || state->failed || state->setup.description.len == 0)
		return;
	context = AllocSetContextCreate(CurrentMemoryContext, "gcsink schema", ALLOCSET_DEFAULT_SIZES);
	previous = MemoryContextSwitchTo(context);
	stream.at_hand = table;
	if (schema_follow(table))
		table_reload(table);
	stream.at_hand = NULL;
	MemoryContextSwitchTo(previous);
	MemoryContextDelete(context);
}

/* Everything that was put must have been recorded. */
void
tables_load(void)
{
	HASH_SEQ_STATUS scan;
	StreamTable *table;
	ListCell *cell;

	hash_seq_init(&scan, stream.tables);
	while ((table = hash_seq_search(&scan)) != NULL)
	{
		if (table->sweep != NULL)
			MemoryContextDelete(table->sweep->context);
		table->sweep = NULL;
		table->state = (TableState){0};
	}
	stream.copying = NULL;
	MemoryContextReset(stream.state_context);
	stream.working = load_tables(InvalidOid);
	foreach (cell, stream.working)
	{
		table = lfirst(cell);
		follow_schema(table);
		if (table->state.needs_sweep && !table->state.published)
			reconcile_review_truncates(table);
		if (!table_has_work(table))
			stream.working = foreach_delete_current(stream.working, cell);
	}

	/* A stopped table's stream is forgotten, and a dropped table needs no connection. */
	foreach (cell, list_copy(stream.writing))
	{
		table = lfirst(cell);
		if (!table->state.known || table->state.waiting)
			table_close_writer(table);
	}
}

static void
note_relation_change(Datum argument, Oid relation)
{
	catalogs_changed = true;
	stream.catalog_version++;
}

static void
note_catalog_change(Datum argument, int cache, uint32 hash)
{
	note_relation_change(argument, InvalidOid);
}

void
tables_begin(void)
{
	static const int caches[] = {PUBLICATIONOID, NAMESPACEOID, ENUMOID, AUTHOID, AUTHMEMROLEMEM};

	CacheRegisterRelcacheCallback(note_relation_change, (Datum) 0);
	for (size_t i = 0; i < lengthof(caches); i++)
		CacheRegisterSyscacheCallback(caches[i], note_catalog_change, (Datum) 0);
	stream.catalog_version = 1;
	stream.state_context =
		AllocSetContextCreate(TopMemoryContext, "gcsink tables", ALLOCSET_DEFAULT_SIZES);
	stream.tables = hash_create(
		"gcsink tables", 64, &(HASHCTL){.keysize = sizeof(Oid), .entrysize = sizeof(StreamTable)},
		HASH_ELEM | HASH_BLOBS);

	worker_begin();
	membership_refresh(stream.subscription, CHECK_ALL, InvalidOid);
	worker_commit(true);
	tables_load();
}

static bool
has_unchecked_table(void)
{
	ListCell *cell;

	foreach (cell, stream.working)
	{
		if (((StreamTable *) lfirst(cell))->state.needs_check)
			return true;
	}
	return false;
}

/*
 * A commit is visible a moment before its invalidations arrive.  So if the stream has news of a
 * table, that is urgent, and the catalogs are looked at in any case.
 */
void
tables_refresh(Oid urgent)
{
	bool changed;

	stream.at_hand = NULL;
	worker_begin();
	changed = OidIsValid(urgent) || catalogs_changed;
	catalogs_changed = has_unchecked_table();
	changed = changed && membership_has_changed(stream.subscription, urgent);
	worker_commit(false);
	if (!changed)
		return;

	progress_record_all();
	worker_begin();
	membership_refresh(stream.subscription, CHECK_CHANGED, urgent);
	worker_commit(true);
	tables_load();
}

/* Polling alone would let rows out that were committed after a REVOKE. */
void
table_check_rights(StreamTable *table)
{
	bool can_read;

	if (likely(table->checked_version == stream.catalog_version))
		return;
	worker_begin();
	table->checked_version = stream.catalog_version;
	can_read = check_can_read(table->relation, stream.subscription->owner);
	worker_commit(false);
	if (!can_read)
		tables_refresh(table->relation);
	table->is_closed = !can_read && !table->state.published;
}

Writer *
table_create_writer(const StreamTable *table, bool pending_stream)
{
	MemoryContext previous = MemoryContextSwitchTo(TopMemoryContext);
	Writer *writer = writer_create(&(WriterSpec){.id = table->state.writer_id,
												 .server_id = stream.connection->server_id,
												 .source = stream.subscription->name,
												 .subscription_id = stream.subscription->id,
												 .pending_stream = pending_stream,
												 .doubt_since = stream.doubt_since});

	MemoryContextSwitchTo(previous);
	return writer;
}

/* The table's own, which it may have already. */
Writer *
table_open_writer(StreamTable *table)
{
	if (table->writer == NULL)
	{
		MemoryContext previous = MemoryContextSwitchTo(TopMemoryContext);

		table->writer = table_create_writer(table, false);
		stream.writing = lappend(stream.writing, table);
		MemoryContextSwitchTo(previous);
	}
	return table->writer;
}

/* All that was put into it must have been recorded. */
void
table_close_writer(StreamTable *table)
{
	if (table->writer == NULL)
		return;
	writer_destroy(table->writer);
	stream.writing = list_delete_ptr(stream.writing, table);
	table->writer = NULL;
	table->is_sending = false;
	table->layout = NULL;
	table->shape = NULL;
}

Destination *
table_use_layout(StreamTable *table, Writer *writer, Bytes source_description)
{
	MemoryContext previous;

	if (table->shape_context == NULL)
		table->shape_context =
			AllocSetContextCreate(TopMemoryContext, "gcsink shape", ALLOCSET_SMALL_SIZES);
	if (writer == NULL && table->shape != NULL &&
		bytes_equal(table->shape_description, source_description))
		return table->destination;

	table->layout = NULL;
	MemoryContextReset(table->shape_context);
	previous = MemoryContextSwitchTo(table->shape_context);
	table->shape = shape_make(&table->state.setup, stream.connection, source_description);
	table->shape_description = writer == NULL ? bytes_copy(source_description) : (Bytes){0};
	MemoryContextSwitchTo(previous);

	table->destination =
		writer_use(writer != NULL ? writer : table_open_writer(table), table->relation,
				   table_encode(table->shape->remote), stream.subscription->owner);
	stream.is_unfenced |= table->destination->mode == WRITE_UNFENCED;
	return table->destination;
}

void
table_put_read(StreamTable *table, Writer *writer, Operation operation, Value *row,
			   bool overrides_newer)
{
	if (unlikely(table->remembered != NULL))
		recall_forget();
	shape_put(table->shape, writer != NULL ? writer : table->writer,
			  &(SourceChange){.operation = operation,
							  .new_row = operation == OPERATION_DELETE ? NULL : row,
							  .old_row = operation == OPERATION_DELETE ? row : NULL,
							  .stamp = progress_copy_stamp(),
							  .overrides_newer = overrides_newer});
}

/*
 * A stopped table's changes are dropped, which a copy makes up for only if it has a key.  So an
 * appended one is stopped only where its destination must be begun again anyway.
 */
static bool
is_fault_of_table(const TableState *state, int sqlstate)
{
	switch (sqlstate)
	{
		case ERRCODE_FDW_TABLE_NOT_FOUND:
		case ERRCODE_FDW_INVALID_DATA_TYPE:
		case ERRCODE_DATA_CORRUPTED:
			return true;
		case ERRCODE_FDW_COLUMN_NAME_NOT_FOUND:
		case ERRCODE_DUPLICATE_COLUMN:
		case ERRCODE_UNDEFINED_COLUMN:
		case ERRCODE_INVALID_TABLE_DEFINITION:
		case ERRCODE_NOT_NULL_VIOLATION:
		case ERRCODE_WRONG_OBJECT_TYPE:
			return !state->is_append;
		default:
			return false;
	}
}

static char *
advise_resync(const StreamTable *table, const ErrorData *error)
{
	char *call = psprintf(
		"SELECT gcsink.resync(%s, %s)", quote_literal_cstr(stream.subscription->name),
		quote_literal_cstr(DatumGetCString(DirectFunctionCall1(regclassout, table->relation))));

	if (error->sqlerrcode == ERRCODE_FDW_TABLE_NOT_FOUND)
		return psprintf("Run %s to have it created and filled again.", call);
	if (error->sqlerrcode == ERRCODE_FDW_INVALID_DATA_TYPE)
		return psprintf(
			"Run %s to have the column replaced. If it is in the key, or the destination keeps rows that the table lacks, first set a new \"table_name\" or drop the destination.",
			call);
	return psprintf("%s Then run %s.", error->hint != NULL ? error->hint : "Correct that.", call);
}

bool
tables_contain_error(const ErrorData *error)
{
	const StreamTable *table = stream.at_hand;
	Trouble trouble = {0};

	if (table == NULL || !is_fault_of_table(&table->state, error->sqlerrcode))
		return false;
	worker_begin();
	trouble_set(&trouble, error->sqlerrcode, error->message, error->detail,
				advise_resync(table, error));
	membership_restart(stream.subscription, table->relation, &trouble, true);
	ereport(WARNING, errcode(trouble.sqlstate),
			errmsg("gcsink subscription \"%s\" has stopped a table: %s", stream.subscription->name,
				   trouble.message));
	worker_commit(true);
	return true;
}
