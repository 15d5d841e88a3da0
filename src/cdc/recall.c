/*
 * recall.c
 *	  Taking unchanged TOAST values from the destination, for rows that only it still has.
 *
 * A read must wait for all earlier writes, and may take a second.  So it asks for the keys of the
 * frame's later updates too, and from then on the table's rows are remembered as they go out.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "cdc/stream.h"

#define RECALL_BYTES (16 * 1024 * 1024)
#define MAX_KEYS_PER_READ 500
#define FIRST_KEYS_PER_READ 16

typedef struct RememberedRow
{
	Bytes key;
	Bytes frame; /* one insert in the stream's layout; empty if the destination has no such row */
} RememberedRow;

/* Holds every table's remembered rows. */
static MemoryContext context = NULL;
static List *tables = NIL;
static int keys_per_read = FIRST_KEYS_PER_READ;

void
recall_forget(void)
{
	ListCell *cell;

	if (likely(tables == NIL))
		return;
	foreach (cell, tables)
		((StreamTable *) lfirst(cell))->remembered = NULL;
	tables = NIL;
	MemoryContextReset(context);
}

static uint32
hash_key(const void *key, Size size)
{
	return (uint32) bytes_hash(*(const Bytes *) key, 0);
}

static int
compare_keys(const void *a, const void *b, Size size)
{
	return !bytes_equal(*(const Bytes *) a, *(const Bytes *) b);
}

static void
begin_remembering(StreamTable *table)
{
	MemoryContext previous;

	if (context == NULL)
		context = AllocSetContextCreate(TopMemoryContext, "gcsink recall", ALLOCSET_DEFAULT_SIZES);
	previous = MemoryContextSwitchTo(context);
	table->remembered = hash_create("gcsink remembered rows", 64,
									&(HASHCTL){.keysize = sizeof(Bytes),
											   .entrysize = sizeof(RememberedRow),
											   .hash = hash_key,
											   .match = compare_keys,
											   .hcxt = context},
									HASH_ELEM | HASH_FUNCTION | HASH_COMPARE | HASH_CONTEXT);
	tables = lappend(tables, table);
	MemoryContextSwitchTo(previous);
}

static Bytes
keep(const StringInfoData *buffer)
{
	return bytes_make(memcpy(MemoryContextAlloc(context, buffer->len), buffer->data, buffer->len),
					  buffer->len);
}

/* NULL if the service cannot hold the row's key. */
static RememberedRow *
enter_key(StreamTable *table, const Value *row, bool *is_new)
{
	RememberedRow *entry = NULL;
	StringInfoData key;
	Refusal refusal;
	bool found = true;

	initStringInfo(&key);
	if (destination_encode_key(table->destination, shape_row(table->shape, row), &key, &refusal))
	{
		Bytes bytes = bytes_of_buffer(&key);

		entry = hash_search(table->remembered, &bytes, HASH_ENTER, &found);
		if (!found)
			*entry = (RememberedRow){keep(&key)};
	}
	pfree(key.data);
	*is_new = !found;
	return entry;
}

/* Returns the bytes that it takes. */
static size_t
remember(StreamTable *table, const Value *row, bool exists)
{
	bool is_new;
	RememberedRow *entry = enter_key(table, row, &is_new);
	StringInfoData frame;

	if (entry == NULL)
		return 0;
	initStringInfo(&frame);
	if (exists)
		record_write_change(&frame, OPERATION_INSERT, InvalidOid, table->layout->column_count, row,
							NULL);
	entry->frame = keep(&frame);
	pfree(frame.data);
	return entry->frame.len;
}

static void
limit_memory(void)
{
	if (context != NULL && MemoryContextMemAllocated(context, true) > RECALL_BYTES)
		recall_forget();
}

void
recall_note(StreamTable *table, const Value *new_row, const Value *old_row)
{
	if (old_row != NULL)
		remember(table, old_row, false);
	if (new_row != NULL)
		remember(table, new_row, true);
	limit_memory();
}

/* Until the read says otherwise, the key counts as missing. */
static void
ask_for(StreamTable *table, const Value *row, Value **keys, int *count)
{
	Size size = sizeof(Value) * table->shape->remote->column_count;
	bool is_new;

	enter_key(table, row, &is_new);
	if (is_new)
		keys[(*count)++] = memcpy(palloc(size), shape_row(table->shape, row), size);
}

static void
ask_for_later_updates(StreamTable *table, Value **keys, int *count)
{
	int column_count = table->layout->column_count;
	Value *new_row = palloc(sizeof(Value) * column_count);
	Value *old_row = palloc(sizeof(Value) * column_count);
	Bytes rest = stream.unapplied;
	Record record;

	while (*count < keys_per_read && frame_read_record(&rest, &record))
	{
		bool has_old_row;

		if (record.table_id == table->relation && record.operation == OPERATION_TABLE)
			break;
		if (record.table_id != table->relation || record.operation != OPERATION_UPDATE)
			continue;
		has_old_row = record_read_rows(&record, table->layout, new_row, old_row);
		if (row_lacks_value(new_row, column_count))
			ask_for(table, has_old_row ? old_row : new_row, keys, count);
	}
}

static void
read_rows(StreamTable *table, Value **keys, int count)
{
	const Shape *shape = table->shape;
	const Sink *sink = table->destination->sink;
	bool *wanted = palloc(sizeof(bool) * shape->remote->column_count);
	Value *remote = palloc0(sizeof(Value) * shape->remote->column_count);
	Value *row = palloc0(sizeof(Value) * table->layout->column_count);
	ScanSpec spec = {wanted, keys, count, KEY_AS_ADDRESS};
	size_t largest = 0;
	void *scan;

	for (int i = 0; i < shape->remote->column_count; i++)
		wanted[i] = shape->origins[i] >= 0;
	progress_record_all();
	scan = sink->scan_begin(table->destination, &spec);
	MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "gcsink recalled row", ALLOCSET_DEFAULT_SIZES));
	while (sink->scan_next(scan, remote))
	{
		size_t size;

		for (int i = 0; i < shape->remote->column_count; i++)
		{
			if (wanted[i])
				row[shape->origins[i]] = remote[i];
		}
		size = remember(table, row, true);
		largest = Max(largest, size);
		MemoryContextReset(CurrentMemoryContext);
	}
	if (largest > 0)
		keys_per_read = (int) Min(RECALL_BYTES / 2 / largest + 1, MAX_KEYS_PER_READ);
}

static void
read_ahead(StreamTable *table, const Value *row)
{
	MemoryContext read_context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink recall read", ALLOCSET_DEFAULT_SIZES);
	MemoryContext previous = MemoryContextSwitchTo(read_context);
	Value **keys = palloc(sizeof(Value *) * keys_per_read);
	int count = 0;

	ask_for(table, row, keys, &count);
	if (count > 0)
	{
		ask_for_later_updates(table, keys, &count);
		read_rows(table, keys, count);
	}
	MemoryContextSwitchTo(previous);
	MemoryContextDelete(read_context);
}

bool
recall_values(StreamTable *table, Value *new_row, const Value *old_row)
{
	const Value *key = old_row != NULL ? old_row : new_row;
	const RememberedRow *entry;
	Value *earlier;
	Record record;
	Bytes frame;
	bool is_new;

	limit_memory();
	if (table->remembered == NULL)
		begin_remembering(table);
	read_ahead(table, key);
	entry = enter_key(table, key, &is_new);
	frame = entry != NULL ? entry->frame : (Bytes){0};
	if (!frame_read_record(&frame, &record))
		return false;

	earlier = palloc(sizeof(Value) * table->layout->column_count);
	record_read_rows(&record, table->layout, earlier, NULL);
	for (int i = 0; i < table->layout->column_count; i++)
	{
		if (new_row[i].form == VALUE_ABSENT)
			new_row[i] = earlier[i];
	}
	pfree(earlier);
	return true;
}
