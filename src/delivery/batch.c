/*
 * batch.c
 *	  Putting changes into batches, so that no two requests in flight touch one key.
 *
 * Within a batch, a later change of a key replaces the earlier one.  Between batches, the later
 * batch waits for the earlier.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "change/wire.h"
#include "delivery/batch.h"
#include "settings.h"

#define FIRST_ENTRY_CAPACITY 8
#define PREFETCH_DISTANCE 16

/* The latest entry with this key, in any batch that is not finished. */
typedef struct KeySlot
{
	uint64 hash;
	Batch *batch;
	int entry;
	char status;
} KeySlot;

#define SH_PREFIX keys
#define SH_ELEMENT_TYPE KeySlot
#define SH_KEY_TYPE uint64
#define SH_KEY hash
#define SH_HASH_KEY(table, key) ((uint32) (key))
#define SH_EQUAL(table, a, b) ((a) == (b))
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

/* With many requests in flight, the table is larger than the CPU's cache. */
static inline void
prefetch_slot(const keys_hash *keys, uint64 hash)
{
	__builtin_prefetch(&keys->data[(uint32) hash & keys->sizemask]);
}

/* Of all writers in the process. */
static uint64 last_batch_number = 0;
static int64 batched_bytes = 0;

uint64
writer_mark(void)
{
	return last_batch_number;
}

bool
batches_exceed_memory(void)
{
	return batched_bytes > gcsink_sender_memory_kb * INT64CONST(1024);
}

static bool
is_ordered_by_key(WriteMode mode)
{
	return mode == WRITE_FENCED || mode == WRITE_UNFENCED;
}

static void
count_memory(Batch *batch)
{
	batched_bytes -= batch->bytes;
	batch->bytes = (int64) sizeof(Entry) * batch->entry_capacity + batch->encoded.maxlen +
				   batch->sources.maxlen;
	batched_bytes += batch->bytes;
}

static void
resize_buffer(StringInfo buffer, Size size)
{
	buffer->maxlen = (int) Min(size + 1, MaxAllocSize);
	buffer->data = repalloc(buffer->data, buffer->maxlen);
}

static void
trim_batch(Batch *batch)
{
	resize_buffer(&batch->encoded, batch->encoded.len);
	resize_buffer(&batch->sources, batch->sources.len);
	batch->entry_capacity = batch->entry_count;
	batch->entries = repalloc(batch->entries, sizeof(Entry) * batch->entry_count);
	batch->sealed = true;
	count_memory(batch);
}

/* A batch is likely to be as large as the one before it, and growing would copy its rows. */
static void
size_like(Batch *batch, const Batch *model)
{
	Size limit =
		Min(model->layout->destination->batch_bytes, gcsink_sender_memory_kb * (1024L / 16));

	resize_buffer(&batch->encoded, Min(model->encoded.len, limit) * 9 / 8);
	resize_buffer(&batch->sources, Min(model->sources.len, limit) * 9 / 8);
	batch->entry_capacity += model->entry_count;
}

/* The batch that takes the next change. */
Batch *
batch_open(Writer *writer)
{
	MemoryContext context;
	MemoryContext previous;
	Batch *last = writer->batch_count > 0 ? batch_of(dlist_tail_node(&writer->batches)) : NULL;
	Batch *batch;

	if (likely(last != NULL && !last->sealed && last->layout == writer->layout))
		return last;

	context = AllocSetContextCreate(writer->context, "gcsink batch", ALLOCSET_DEFAULT_SIZES);
	previous = MemoryContextSwitchTo(context);
	batch = palloc0(sizeof(Batch));
	batch->context = context;
	batch->layout = writer->layout;
	batch->number = ++last_batch_number;
	batch->row_limit = PG_INT32_MAX;
	batch->entry_capacity = FIRST_ENTRY_CAPACITY;
	initStringInfo(&batch->encoded);
	initStringInfo(&batch->sources);
	if (last != NULL)
		trim_batch(last);

	/* A staged batch may stay nearly empty for minutes. */
	if (last != NULL && !batch->layout->is_staged)
		size_like(batch, last);
	batch->entries = palloc(sizeof(Entry) * batch->entry_capacity);
	count_memory(batch);
	MemoryContextSwitchTo(previous);

	dlist_push_tail(&writer->batches, &batch->link);
	writer->batch_count++;
	batch->layout->batch_count++;
	return batch;
}

void
batch_free(Writer *writer, Batch *batch)
{
	bool has_keys = is_ordered_by_key(batch_mode(batch)) && writer->batch_count > 1;

	for (int i = 0; has_keys && i < batch->entry_count; i++)
	{
		KeySlot *slot = keys_lookup(writer->keys, batch->entries[i].key_hash);

		if (i + PREFETCH_DISTANCE < batch->entry_count)
			prefetch_slot(writer->keys, batch->entries[i + PREFETCH_DISTANCE].key_hash);
		if (slot != NULL && slot->batch == batch)
			keys_delete_item(writer->keys, slot);
	}
	batched_bytes -= batch->bytes;
	writer->last_entry_count = batch->entry_count;
	dlist_delete(&batch->link);
	batch->layout->batch_count--;
	MemoryContextDelete(batch->context);

	/* The table never shrinks, and there may be a thousand writers. */
	if (--writer->batch_count == 0 && writer->keys != NULL)
	{
		keys_destroy(writer->keys);
		writer->keys = NULL;
	}
}

void
batch_settle(Batch *batch, Entry *entry)
{
	batch->unsettled -= entry->state != ENTRY_SETTLED;
	entry->state = ENTRY_SETTLED;
}

void
batch_settle_all(Batch *batch)
{
	for (int i = 0; i < batch->entry_count; i++)
		batch_settle(batch, &batch->entries[i]);
}

void
batch_reject_refused(Writer *writer, Batch *batch)
{
	for (Entry *entry = batch->entries; entry < batch->entries + batch->entry_count; entry++)
	{
		Record record = {
			.operation = (Operation) entry->operation,
			.body = {batch->sources.data + entry->source_start + entry->key_length,
					 entry->body_length},
		};

		if (entry->state != ENTRY_REFUSED)
			continue;
		rejection_record(writer, batch->layout, &record, entry->stamp, entry->refusal);
		batch_settle(batch, entry);
		batch->change_count--;
	}
}

/* The entry of the open batch that this key's change would replace, or NULL. */
static Entry *
find_replaced(Batch *batch, const KeySlot *slot, Bytes key)
{
	Entry *entry;

	if (slot == NULL || slot->batch != batch)
		return NULL;
	entry = &batch->entries[slot->entry];
	if (bytes_equal(key, bytes_make(batch->sources.data + entry->source_start, entry->key_length)))
		return entry;

	/* Two keys with one hash: the slot can stand for both only if they are in separate batches. */
	batch->sealed = true;
	return NULL;
}

static Entry *
add_entry(Batch *batch, const Change *change, const Record *record, int encoded_start)
{
	const Destination *destination = batch->layout->destination;
	Entry *entry;

	if (batch->entry_count == batch->entry_capacity)
	{
		batch->entry_capacity *= 2;
		batch->entries = repalloc(batch->entries, sizeof(Entry) * batch->entry_capacity);
	}
	entry = &batch->entries[batch->entry_count++];
	*entry = (Entry){
		.stamp = change->stamp,
		.encoded_start = encoded_start,
		.encoded_length = batch->encoded.len - encoded_start,
		.source_start = batch->sources.len,
		.key_length = (int) change->key.len,
		.body_length = (int) record->body.len,
		.operation = (uint8) record->operation,
		.clears_row = change->is_delete || change->follows_delete,
		.overrides_newer = change->overrides_newer,
	};
	wire_write_raw(&batch->sources, change->key);
	wire_write_raw(&batch->sources, record->body);
	count_memory(batch);
	batch->unsettled++;
	batch->change_count++;
	if (batch->unsettled >= destination->batch_rows ||
		Max(batch->encoded.len, batch->sources.len) >= destination->batch_bytes)
		batch->sealed = true;
	return entry;
}

static bool
needs_every_write(const Destination *destination)
{
	return destination->skips_nulls || destination->keeps_versions;
}

/* Says whether that has altered the change. */
static bool
inherit_effects(Change *change, const Entry *replaced)
{
	bool alters = replaced->clears_row || (replaced->overrides_newer && !change->overrides_newer);

	change->follows_delete = replaced->clears_row;
	change->overrides_newer |= replaced->overrides_newer;
	return alters;
}

static bool
put_in_key_order(Writer *writer, Change *change, const Record *record, Refusal *refusal)
{
	Destination *destination = writer->layout->destination;
	uint64 hash = bytes_hash(change->key, 0);
	Batch *batch = batch_open(writer);
	Entry *replaced;
	KeySlot *slot;
	bool found;
	int start = batch->encoded.len;

	if (writer->keys == NULL)
		writer->keys =
			keys_create(writer->context, 4 * writer->last_entry_count + FIRST_ENTRY_CAPACITY, NULL);

	/* An earlier change of the key seldom alters this one, so encode it while the slot is fetched.
	 */
	prefetch_slot(writer->keys, hash);
	if (!destination_encode_change(destination, change, &batch->encoded, refusal))
		return false;
	slot = keys_insert(writer->keys, hash, &found);
	replaced = find_replaced(batch, found ? slot : NULL, change->key);
	if (replaced != NULL && !change->is_delete && needs_every_write(destination))
	{
		batch->sealed = true;
		replaced = NULL;
	}
	if (batch->sealed || (replaced != NULL && inherit_effects(change, replaced)))
	{
		batch->encoded.len = start;
		batch = batch_open(writer);
		start = batch->encoded.len;
		if (!destination_encode_change(destination, change, &batch->encoded, refusal))
			return false;
	}
	if (replaced != NULL)
		batch_settle(batch, replaced);
	else if (found)
		batch->follows = Max(batch->follows, slot->batch->number);
	slot->batch = batch;
	slot->entry = batch->entry_count;
	add_entry(batch, change, record, start)->key_hash = hash;
	return true;
}

static bool
put_in_any_order(Writer *writer, Change *change, const Record *record, Refusal *refusal)
{
	Batch *batch = batch_open(writer);
	int start = batch->encoded.len;

	if (!destination_encode_change(writer->layout->destination, change, &batch->encoded, refusal))
		return false;
	add_entry(batch, change, record, start);
	return true;
}

static bool
put_change(Writer *writer, Change change, const Record *record, Refusal *refusal)
{
	if (is_ordered_by_key(writer->layout->destination->mode))
		return put_in_key_order(writer, &change, record, refusal);
	return put_in_any_order(writer, &change, record, refusal);
}

/* Deletes the old row, unless the new one takes its place. */
static bool
put_old_row(Writer *writer, const RowChange *change, Stamp stamp, bool overrides_newer,
			const StringInfoData *new_key, Refusal *refusal)
{
	Change deletion = {
		.row = change->old_row,
		.stamp = stamp,
		.is_delete = true,
		.overrides_newer = overrides_newer,
	};

	/* A key that the service cannot hold names no row there.  One that we lack might. */
	if (!destination_encode_key(writer->layout->destination, change->old_row, &writer->old_key,
								refusal))
		return refusal->column < 0 || change->old_row[refusal->column].form != VALUE_ABSENT;

	deletion.key = bytes_of_buffer(&writer->old_key);
	if (new_key != NULL && bytes_equal(deletion.key, bytes_of_buffer(new_key)))
		return true;
	return put_change(writer, deletion, &change->record, refusal);
}

static bool
put_both_rows(Writer *writer, const RowChange *change, Stamp stamp, bool overrides_newer,
			  Refusal *refusal)
{
	Destination *destination = writer->layout->destination;
	bool has_key;

	if (change->record.operation == OPERATION_DELETE)
		return put_old_row(writer, change, stamp, overrides_newer, NULL, refusal);

	has_key = destination_encode_key(destination, change->new_row, &writer->key, refusal);
	if (change->old_row != NULL)
	{
		Refusal of_old_row;

		if (!put_old_row(writer, change, stamp, overrides_newer, has_key ? &writer->key : NULL,
						 &of_old_row))
		{
			*refusal = of_old_row;
			return false;
		}
	}
	return has_key && put_change(writer,
								 (Change){.row = change->new_row,
										  .key = bytes_of_buffer(&writer->key),
										  .stamp = stamp,
										  .overrides_newer = overrides_newer},
								 &change->record, refusal);
}

void
writer_put(Writer *writer, RowChange *change, Stamp stamp, bool overrides_newer)
{
	Destination *destination = writer->layout->destination;
	Refusal refusal;

	if (writer->layout->uses_stream && stream_already_has(writer, stamp))
		return;
	if (unlikely(writer->layout->is_staged))
		stage_admit(writer, stamp, change->record.body.len);
	if (destination->mode == WRITE_APPEND && change->record.operation != OPERATION_INSERT)
		refuse(&refusal, -1, ERRCODE_FEATURE_NOT_SUPPORTED, NULL,
			   "The destination only takes appended rows, and this is an update or a delete.");
	else if (put_both_rows(writer, change, stamp, overrides_newer, &refusal))
		return;
	rejection_record(writer, writer->layout, &change->record, stamp,
					 refusal_describe(destination, &refusal));
}

void
writer_put_row(Writer *writer, Operation operation, Value *row, Stamp stamp, bool overrides_newer)
{
	RowChange change = {
		.new_row = operation == OPERATION_DELETE ? NULL : row,
		.old_row = operation == OPERATION_DELETE ? row : NULL,
	};
	Bytes frame;

	writer->frame.len = 0;
	record_write_change(&writer->frame, operation, writer->layout->relation,
						writer->layout->destination->table->column_count, change.new_row,
						change.old_row);
	frame = bytes_of_buffer(&writer->frame);
	frame_read_record(&frame, &change.record);
	writer_put(writer, &change, stamp, overrides_newer);
}
