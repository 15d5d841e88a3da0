/*
 * merge.c
 *	  Putting rows together from the chunks of ReadRows responses.
 *
 * A chunk is a cell or a piece of one, and leaves out the key, family and qualifier where they
 * repeat.  A row may span responses, and the service may take it back until it commits it.
 */
#include "postgres.h"

#include "change/wire.h"
#include "sinks/bigtable/bigtable.h"
#include "sinks/bigtable/merge.h"

/* From proto/google/bigtable/data.proto and proto/google/protobuf/wrappers.proto. */
enum
{
	RESPONSE_CHUNKS = 1,
	RESPONSE_LAST_SCANNED_ROW_KEY = 2,
	CHUNK_ROW_KEY = 1,
	CHUNK_FAMILY_NAME = 2,
	CHUNK_QUALIFIER = 3,
	CHUNK_TIMESTAMP = 4,
	CHUNK_LABELS = 5,
	CHUNK_VALUE = 6,
	CHUNK_VALUE_SIZE = 7,
	CHUNK_RESET_ROW = 8,
	CHUNK_COMMIT_ROW = 9,
	WRAPPER_VALUE = 1
};

typedef struct Chunk
{
	Bytes key;
	Bytes family;
	Bytes qualifier;
	int64 timestamp;
	Bytes value;
	bool has_family;
	bool has_qualifier;
	bool has_labels;
	bool continues;
	bool resets;
	bool commits;
} Chunk;

/* Part of Merger.contents, which moves as it grows. */
typedef struct Span
{
	int start;
	int length;
} Span;

typedef struct StoredCell
{
	Span family;
	Span qualifier;
	Span value;
	int64 timestamp;
} StoredCell;

typedef enum MergeState
{
	BETWEEN_ROWS,
	BETWEEN_CELLS,
	INSIDE_CELL
} MergeState;

struct Merger
{
	MergeState state;
	Bytes unread;		/* of the current response */
	Bytes last_scanned; /* counts only once that response's chunks have been read */
	StringInfoData position;

	/* The open row, or the one that was last returned. */
	StringInfoData contents;
	Span key;
	StoredCell *cells;
	int cell_count;
	int cell_capacity;
};

static gcsink_noreturn void
report_violation(const char *detail)
{
	ereport(ERROR, errcode(ERRCODE_PROTOCOL_VIOLATION),
			errmsg("invalid stream of rows from Bigtable"), errdetail_internal("%s", detail));
}

Merger *
merger_create(void)
{
	Merger *merger = palloc0(sizeof(Merger));

	initStringInfo(&merger->position);
	initStringInfo(&merger->contents);
	merger->cell_capacity = 16;
	merger->cells = palloc(sizeof(StoredCell) * merger->cell_capacity);
	return merger;
}

static inline Bytes
unwrap(Bytes wrapper)
{
	Bytes value = {0};
	WireField field;

	while (wire_read_field(&wrapper, &field))
	{
		if (field.number == WRAPPER_VALUE)
			value = field.bytes;
	}
	return value;
}

static void
read_chunk(Bytes message, Chunk *chunk)
{
	WireField field;

	while (wire_read_field(&message, &field))
	{
		switch (field.number)
		{
			case CHUNK_ROW_KEY:
				chunk->key = field.bytes;
				break;
			case CHUNK_FAMILY_NAME:
				chunk->has_family = true;
				chunk->family = unwrap(field.bytes);
				break;
			case CHUNK_QUALIFIER:
				chunk->has_qualifier = true;
				chunk->qualifier = unwrap(field.bytes);
				break;
			case CHUNK_TIMESTAMP:
				chunk->timestamp = (int64) field.integer;
				break;
			case CHUNK_LABELS:
				chunk->has_labels = true;
				break;
			case CHUNK_VALUE:
				chunk->value = field.bytes;
				break;
			case CHUNK_VALUE_SIZE:
				chunk->continues = field.integer != 0;
				break;
			case CHUNK_RESET_ROW:
				chunk->resets = field.integer != 0;
				break;
			case CHUNK_COMMIT_ROW:
				chunk->commits = field.integer != 0;
				break;
			default:
				break;
		}
	}
}

static Span
store(Merger *merger, Bytes bytes)
{
	Span span = {merger->contents.len, (int) bytes.len};

	wire_write_raw(&merger->contents, bytes);
	return span;
}

static Bytes
stored(const Merger *merger, Span span)
{
	return bytes_make(merger->contents.data + span.start, span.length);
}

static bool
is_ahead(const Merger *merger, Bytes key)
{
	return bytes_compare(key, merger_position(merger)) > 0;
}

static void
advance(Merger *merger, Bytes key)
{
	merger->position.len = 0;
	wire_write_raw(&merger->position, key);
}

/* Has the chunk anything that only the first one of a cell may have? */
static bool
describes_cell(const Chunk *chunk)
{
	return chunk->has_family || chunk->has_qualifier || chunk->timestamp != 0 || chunk->has_labels;
}

static void
reset_row(Merger *merger, const Chunk *chunk)
{
	if (merger->state == BETWEEN_ROWS)
		report_violation("A row was reset before it began.");
	if (chunk->key.len > 0 || describes_cell(chunk) || chunk->value.len > 0 || chunk->continues ||
		chunk->commits)
		report_violation("A chunk that resets its row also has data.");
	merger->state = BETWEEN_ROWS;
}

static void
begin_row(Merger *merger, const Chunk *chunk)
{
	if (chunk->key.len == 0 || !chunk->has_family)
		report_violation("A row begins without its key or column family.");
	if (!is_ahead(merger, chunk->key))
		report_violation("The row keys are not in ascending order.");
	merger->contents.len = 0;
	merger->cell_count = 0;
	merger->key = store(merger, chunk->key);
}

static void
begin_cell(Merger *merger, const Chunk *chunk)
{
	StoredCell *cell;

	if (chunk->has_family && !chunk->has_qualifier)
		report_violation("A column family begins without a qualifier.");
	if (merger->cell_count == merger->cell_capacity)
	{
		merger->cells = repalloc(merger->cells, sizeof(StoredCell) * merger->cell_capacity * 2);
		merger->cell_capacity *= 2;
	}

	/* A row's first cell has both names. */
	cell = &merger->cells[merger->cell_count++];
	cell->family = chunk->has_family ? store(merger, chunk->family) : cell[-1].family;
	cell->qualifier = chunk->has_qualifier ? store(merger, chunk->qualifier) : cell[-1].qualifier;
	cell->timestamp = chunk->timestamp;
	cell->value = store(merger, chunk->value);
}

static void
continue_cell(Merger *merger, const Chunk *chunk)
{
	if (describes_cell(chunk))
		report_violation("A cell begins before the previous one is complete.");
	merger->cells[merger->cell_count - 1].value.length += store(merger, chunk->value).length;
}

/* True if the chunk completes a row. */
static bool
merge_chunk(Merger *merger, const Chunk *chunk)
{
	if (chunk->resets)
	{
		reset_row(merger, chunk);
		return false;
	}

	if (merger->state == BETWEEN_ROWS)
		begin_row(merger, chunk);
	else if (chunk->key.len > 0 && !bytes_equal(chunk->key, stored(merger, merger->key)))
		report_violation("A row begins before the previous one is committed.");

	if (merger->state == INSIDE_CELL)
		continue_cell(merger, chunk);
	else
		begin_cell(merger, chunk);
	merger->state = chunk->continues ? INSIDE_CELL : BETWEEN_CELLS;

	if (!chunk->commits)
		return false;
	if (chunk->continues)
		report_violation("A row is committed in the middle of a cell.");
	merger->state = BETWEEN_ROWS;
	advance(merger, stored(merger, merger->key));
	return true;
}

void
merger_feed(Merger *merger, Bytes response)
{
	Assert(merger->unread.len == 0);
	merger->unread = response;
}

bool
merger_next_row(Merger *merger, Bytes *key, int *cell_count)
{
	WireField field;

	while (wire_read_field(&merger->unread, &field))
	{
		if (field.number == RESPONSE_CHUNKS)
		{
			Chunk chunk = {0};

			read_chunk(field.bytes, &chunk);
			if (merge_chunk(merger, &chunk))
			{
				*key = stored(merger, merger->key);
				*cell_count = merger->cell_count;
				return true;
			}
		}
		else if (field.number == RESPONSE_LAST_SCANNED_ROW_KEY)
			merger->last_scanned = field.bytes;
	}

	/* Passing an open row would lose it, should the stream break. */
	if (merger->state == BETWEEN_ROWS && is_ahead(merger, merger->last_scanned))
		advance(merger, merger->last_scanned);
	merger->last_scanned = (Bytes){0};
	return false;
}

MergedCell
merger_cell(const Merger *merger, int index)
{
	const StoredCell *cell = &merger->cells[index];

	return (MergedCell){stored(merger, cell->family), stored(merger, cell->qualifier),
						cell->timestamp, stored(merger, cell->value)};
}

void
merger_end_stream(Merger *merger)
{
	if (merger->state != BETWEEN_ROWS)
		report_violation("It ends in the middle of a row.");
}

void
merger_abandon_stream(Merger *merger)
{
	merger->state = BETWEEN_ROWS;
}

Bytes
merger_position(const Merger *merger)
{
	return bytes_of_buffer(&merger->position);
}
