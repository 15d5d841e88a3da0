/*
 * scan.c
 *	  Reading a range of a table, or the rows of given keys, with ReadRows.
 *
 * Rows arrive in key order, so a call that breaks is followed by one for what lies beyond the
 * merger's position.  A long list of keys is sorted, and takes several calls in the same way.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "sinks/bigtable/bigtable.h"
#include "transport/retry.h"
#include "transport/rpc.h"

/* Bigtable takes a request of 512 KiB; this leaves room for the last key. */
#define FULL_REQUEST_BYTES (500 * 1024)

/* From proto/google/bigtable/data.proto. */
enum
{
	REQUEST_TABLE_NAME = 1,
	REQUEST_ROWS = 2,
	REQUEST_FILTER = 3,
	REQUEST_ROWS_LIMIT = 4,
	REQUEST_APP_PROFILE_ID = 5,
	ROW_SET_ROW_KEYS = 1,
	ROW_SET_ROW_RANGES = 2,
	ROW_RANGE_START_KEY_CLOSED = 1,
	ROW_RANGE_START_KEY_OPEN = 2,
	ROW_RANGE_END_KEY_OPEN = 3,
	ROW_RANGE_END_KEY_CLOSED = 4
};

typedef struct AskedKey
{
	Bytes bytes;
	Value *parts; /* only where the bytes alone may not tell them */
} AskedKey;

typedef struct BigtableScan
{
	Destination *destination;
	MemoryContext call_context;
	bool *wanted; /* per column */
	KeyUse key_use;
	bool reads_version;
	Bytes filter;
	Merger *merger;
	MergedCell *newest; /* per Cell, in the current row; its value's data is NULL if it has none */

	/* Sorted.  The open call asks for those from next_key up to, but not including, end_key. */
	AskedKey *keys;
	int key_count;
	int next_key;
	int end_key;

	/* Without keys.  The limit only ends a call, since the reader may yet want more. */
	KeyRange range;
	int64 limit;

	/* A sample is the first rows of each stretch of the table. */
	int sample_rows;
	TableOutline outline;
	int next_stretch;
	ScanAccount *account;

	int64 rows_read;
	int64 bytes_read;

	RpcCall *call;
	Bytes call_position; /* the merger's, when the call began */
	bool finished;
	bool retrying;
	Retry retry;
} BigtableScan;

static int
compare_keys(const void *a, const void *b)
{
	return bytes_compare(((const AskedKey *) a)->bytes, ((const AskedKey *) b)->bytes);
}

static AskedKey *
sorted_keys(Destination *destination, const ScanSpec *spec)
{
	const Bigtable *bigtable = destination->state;
	const TableDesc *table = destination->table;
	AskedKey *keys = palloc0(sizeof(AskedKey) * spec->key_count);
	StringInfoData key;
	Refusal refusal;

	initStringInfo(&key);
	for (int i = 0; i < spec->key_count; i++)
	{
		resetStringInfo(&key);
		if (!bigtable_encode_key(destination, spec->keys[i], &key, &refusal))
			elog(ERROR, "cannot look up a key that has no encoding");
		keys[i].bytes = bytes_copy(bytes_of_buffer(&key));
		if (bigtable->key_format != KEY_JOINED)
			continue;
		keys[i].parts = palloc(sizeof(Value) * table->key_count);
		for (int j = 0; j < table->key_count; j++)
			keys[i].parts[j] = value_copy(spec->keys[i][table->key[j]]);
	}
	qsort(keys, spec->key_count, sizeof(AskedKey), compare_keys);
	return keys;
}

/* What one stretch falls short by is shared among the rest.  False if there is none left. */
static bool
begin_stretch(BigtableScan *scan)
{
	int left = scan->outline.stretch_count - scan->next_stretch;

	if (scan->limit > 0 && scan->rows_read >= scan->limit && scan->account != NULL)
		scan->account->is_sampled = true;
	if (left == 0)
		return false;
	scan->range = scan->outline.stretches[scan->next_stretch++];
	scan->limit = scan->rows_read + Max(1, (scan->sample_rows - scan->rows_read) / left);
	scan->finished = false;
	return true;
}

void *
bigtable_scan_begin(Destination *destination, const ScanSpec *spec)
{
	const Bigtable *bigtable = destination->state;
	size_t wanted_size = sizeof(bool) * destination->table->column_count;
	BigtableScan *scan = palloc0(sizeof(BigtableScan));

	scan->destination = destination;
	scan->call_context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink Bigtable scan", ALLOCSET_SMALL_SIZES);
	scan->wanted = memcpy(palloc(wanted_size), spec->wanted, wanted_size);
	scan->key_use = spec->key_use;
	scan->reads_version = bigtable->version_column >= 0 && spec->wanted[bigtable->version_column] &&
						  !table_is_key_column(destination->table, bigtable->version_column);
	scan->filter = scan->reads_version ? bigtable_plain_filter()
									   : bigtable_projection_filter(bigtable, spec->wanted);
	scan->merger = merger_create();
	scan->newest = palloc(sizeof(MergedCell) * bigtable->cell_count);
	scan->keys = sorted_keys(destination, spec);
	scan->key_count = spec->key_count;
	if (spec->key_count > 0)
		return scan;

	if (spec->sample_rows > 0)
	{
		scan->sample_rows = spec->sample_rows;
		scan->outline = bigtable_outline(destination);
		scan->account = spec->account;
		begin_stretch(scan);
		return scan;
	}

	scan->range = bigtable_key_range(destination, spec->conditions);
	scan->finished = key_range_is_empty(&scan->range);
	scan->limit = spec->order == NIL ? spec->limit : 0;
	if (spec->account != NULL)
		*spec->account = (ScanAccount){key_range_has_bound(&scan->range), scan->limit > 0};
	return scan;
}

void *
bigtable_sample_begin(Destination *destination, Merger **merger)
{
	bool *wanted = palloc0(sizeof(bool) * destination->table->column_count);
	BigtableScan *scan =
		bigtable_scan_begin(destination, &(ScanSpec){wanted, .limit = IMPORT_SAMPLE_ROWS});

	scan->filter = bigtable_plain_filter();
	*merger = scan->merger;
	return scan;
}

/* An empty key would not mean the same everywhere. */
static void
write_bound(StringInfo request, KeyBound bound, uint32 closed, uint32 open)
{
	if (bound.key.len > 0)
		wire_write_bytes(request, bound.inclusive ? closed : open, bound.key);
}

static KeyRange
remaining_range(const BigtableScan *scan)
{
	Bytes position = merger_position(scan->merger);
	KeyRange range = scan->range;

	if (bytes_compare(position, range.start.key) >= 0)
		range.start = (KeyBound){position, false};
	return range;
}

/* Asks for the rows that are still to come, or for as many of the keys as fit. */
static void
write_row_set(BigtableScan *scan, StringInfo request)
{
	int rows = wire_begin(request, REQUEST_ROWS);

	if (scan->key_count > 0)
	{
		scan->end_key = scan->next_key;
		while (scan->end_key < scan->key_count && request->len < FULL_REQUEST_BYTES)
			wire_write_bytes(request, ROW_SET_ROW_KEYS, scan->keys[scan->end_key++].bytes);
	}
	else
	{
		KeyRange rest = remaining_range(scan);
		int range = wire_begin(request, ROW_SET_ROW_RANGES);

		write_bound(request, rest.start, ROW_RANGE_START_KEY_CLOSED, ROW_RANGE_START_KEY_OPEN);
		write_bound(request, rest.end, ROW_RANGE_END_KEY_CLOSED, ROW_RANGE_END_KEY_OPEN);
		wire_end(request, range);
	}
	wire_end(request, rows);
}

static void
start_call(BigtableScan *scan)
{
	const Bigtable *bigtable = scan->destination->state;
	MemoryContext caller = MemoryContextSwitchTo(scan->call_context);
	StringInfoData request;

	scan->call_position = bytes_copy(merger_position(scan->merger));
	initStringInfo(&request);
	wire_write_bytes(&request, REQUEST_TABLE_NAME, bytes_of_string(bigtable->table_path));
	wire_write_bytes(&request, REQUEST_APP_PROFILE_ID, bytes_of_string(bigtable->app_profile_id));
	wire_write_bytes(&request, REQUEST_FILTER, scan->filter);
	if (scan->key_count > 0 || scan->call_position.len > 0 || key_range_has_bound(&scan->range))
		write_row_set(scan, &request);
	if (scan->rows_read >= scan->limit)
		scan->limit = 0;
	else
		wire_write_varint(&request, REQUEST_ROWS_LIMIT, scan->limit - scan->rows_read);

	/* The reader sets the pace, so silence has a limit but the call as a whole has none. */
	scan->call = rpc_start(&scan->destination->endpoint, BIGTABLE_DATA_METHOD("ReadRows"),
						   bigtable->data_routing, 0);
	rpc_send(scan->call, bytes_of_buffer(&request), true);
	MemoryContextSwitchTo(caller);
}

/* Waits until it is time for another call, or raises.  Each step forward earns fresh tries. */
static void
await_retry(BigtableScan *scan, Status status)
{
	const Destination *destination = scan->destination;
	const Bigtable *bigtable = destination->state;

	/* A missing app profile is NOT_FOUND too. */
	if (status.code == STATUS_CODE_NOT_FOUND &&
		(*bigtable->app_profile_id == '\0' || bigtable_table_is_missing(destination)))
		destination_missing(destination);

	if (!scan->retrying || !bytes_equal(merger_position(scan->merger), scan->call_position))
		scan->retry = retry_begin(destination->endpoint.credentials);
	scan->retrying = true;
	if (!retry_after(&scan->retry, &status))
		status_raise(&status, "read Bigtable table \"%s\"", destination->address);
}

static void
recover(BigtableScan *scan, const Status *status)
{
	Bytes position = merger_position(scan->merger);

	/* The filter may name a family that is yet to be created, whose columns are simply NULL. */
	if (status->code == STATUS_CODE_NOT_FOUND &&
		!bytes_equal(scan->filter, bigtable_plain_filter()))
		scan->filter = bigtable_plain_filter();
	else
		await_retry(scan, *status);

	merger_abandon_stream(scan->merger);
	while (scan->next_key < scan->key_count &&
		   bytes_compare(scan->keys[scan->next_key].bytes, position) <= 0)
		scan->next_key++;
}

static void
end_call(BigtableScan *scan)
{
	const Status *status = rpc_status(scan->call);
	bool complete = status->code == STATUS_CODE_OK;
	KeyRange rest;

	if (complete)
	{
		merger_end_stream(scan->merger);
		scan->next_key = scan->end_key;
		scan->retrying = false;
	}
	else
		recover(scan, status);

	/* A request for no keys would read the whole table. */
	rest = remaining_range(scan);
	if (scan->key_count > 0)
		scan->finished = scan->next_key == scan->key_count;
	else
		scan->finished =
			key_range_is_empty(&rest) || (complete && (scan->sample_rows > 0 || scan->limit == 0 ||
													   scan->rows_read < scan->limit));
	scan->call = NULL;
	MemoryContextReset(scan->call_context);
}

/* Of two copies of one version, the shorter is the one that the filter stripped. */
static bool
supersedes(const MergedCell *cell, const MergedCell *other)
{
	return other->value.data == NULL || cell->timestamp > other->timestamp ||
		   (cell->timestamp == other->timestamp && cell->value.len > other->value.len);
}

static bool
is_named_as(const MergedCell *merged, const Cell *cell)
{
	return bytes_equal(merged->qualifier, cell->qualifier) &&
		   bytes_equal(merged->family, cell->family);
}

/* Cells mostly come in the order of ours. */
static const Cell *
find_cell(const Bigtable *bigtable, const MergedCell *merged, int expected)
{
	if (expected < bigtable->cell_count && is_named_as(merged, &bigtable->cells[expected]))
		return &bigtable->cells[expected];
	return bsearch(&(Cell){.family = merged->family, .qualifier = merged->qualifier},
				   bigtable->cells, bigtable->cell_count, sizeof(Cell), bigtable_compare_cells);
}

/* Returns the latest timestamp among the cells that the table writes, or -1. */
static int64
find_newest_cells(BigtableScan *scan, int merged_count)
{
	const Bigtable *bigtable = scan->destination->state;
	int64 latest = -1;
	int expected = 0;

	for (int i = 0; i < bigtable->cell_count; i++)
		scan->newest[i].value.data = NULL;
	for (int i = 0; i < merged_count; i++)
	{
		MergedCell merged = merger_cell(scan->merger, i);
		const Cell *cell = find_cell(bigtable, &merged, expected);

		if (cell != NULL)
			expected = (int) (cell - bigtable->cells) + 1;
		scan->bytes_read += (int64) merged.value.len;
		if (cell != NULL && scan->wanted[cell->column] &&
			supersedes(&merged, &scan->newest[cell - bigtable->cells]))
			scan->newest[cell - bigtable->cells] = merged;
		if (scan->reads_version && (cell != NULL || is_named_as(&merged, &bigtable->marker)))
			latest = Max(latest, merged.timestamp);
	}
	return latest;
}

bool
bigtable_next_merged(void *state, Bytes *key, int *cell_count)
{
	BigtableScan *scan = state;

	while (!merger_next_row(scan->merger, key, cell_count))
	{
		Bytes response;

		if (scan->finished && (scan->sample_rows == 0 || !begin_stretch(scan)))
			return false;
		if (scan->call == NULL)
			start_call(scan);
		if (rpc_next(scan->call, &response, scan->destination->endpoint.timeout_ms))
			merger_feed(scan->merger, response);
		else
			end_call(scan);
	}
	scan->rows_read++;
	scan->bytes_read += (int64) key->len;
	return true;
}

static bool
read_key(const BigtableScan *scan, Bytes key, Value *row)
{
	const TableDesc *table = scan->destination->table;
	const AskedKey *asked = NULL;

	if (scan->key_count > 0 && scan->keys->parts != NULL)
		asked =
			bsearch(&(AskedKey){key}, scan->keys, scan->key_count, sizeof(AskedKey), compare_keys);
	if (asked == NULL)
		return bigtable_read_key(scan->destination, key, scan->key_use, row);
	for (int i = 0; i < table->key_count; i++)
		row[table->key[i]] = asked->parts[i];
	return true;
}

bool
bigtable_scan_next(void *state, Value *row)
{
	BigtableScan *scan = state;
	const Destination *destination = scan->destination;
	const Bigtable *bigtable = destination->state;
	Bytes key;
	int merged_count;
	int64 latest;

	if (bigtable->version_column >= 0)
		row[bigtable->version_column] = value_null();
	do
	{
		if (!bigtable_next_merged(scan, &key, &merged_count))
			return false;
	} while (!read_key(scan, key, row));
	latest = find_newest_cells(scan, merged_count);
	if (latest >= 0)
		row[bigtable->version_column] = value_integer(latest / bigtable->version_unit);
	for (int i = 0; i < bigtable->cell_count; i++)
	{
		const Cell *cell = &bigtable->cells[i];
		Bytes bytes = scan->newest[i].value;

		row[cell->column] =
			bytes.data != NULL ? bigtable_decode_cell(destination, key, cell, bytes) : value_null();
	}
	return true;
}

/* The service tells only how many bytes the table has. */
double
bigtable_scan_estimate(void *state)
{
	const BigtableScan *scan = state;

	return (double) scan->outline.bytes * (double) scan->rows_read / (double) scan->bytes_read;
}
