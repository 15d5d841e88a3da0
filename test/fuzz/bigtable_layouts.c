/*
 * bigtable_layouts.c
 *	  The target for Bigtable's other key formats, and the codings of their cells.
 */
#include "postgres.h"

#include "change/text.h"
#include "parsers.h"
#include "sinks/bigtable/bigtable.h"

#define KEY "s, n, x, at, d"

static Column columns[] = {
	{"s", 1, {KIND_TEXT, "text"}},		 {"n", 2, {KIND_INT64, "bigint"}},
	{"x", 3, {KIND_FLOAT64, "float8"}},	 {"at", 4, {KIND_TIMESTAMP, "timestamp"}},
	{"d", 5, {KIND_NUMERIC, "numeric"}},
};

/* The input's first byte chooses one of these, as in bigtable_layouts.py. */
static const char *const layouts[][4][3] = {
	{{"key_columns", KEY}, {"rowkey_format", "ordered"}},
	{{"key_columns", KEY}, {"layout", "streamsets"}, {"width", "8", "s"}},
	{{"key_columns", KEY}, {"layout", "seatunnel"}, {"rowkey_delimiter", "#"}},
};

/* A row key, as JSON.  Only the key that gcsink would write may read as a row's. */
void
parse_laid_out_key(Bytes input, StringInfo out)
{
	static Destination *opened[lengthof(layouts)];
	size_t layout = (uint8) *wire_read_raw(&input, 1).data % lengthof(layouts);
	Value row[lengthof(columns)] = {0};
	StringInfoData again;
	Refusal refusal;
	Value cell;

	if (opened[layout] == NULL)
		opened[layout] = open_table(&bigtable_sink, columns, lengthof(columns), layouts[layout]);

	/* The codings that only cells have. */
	for (ValueKind kind = KIND_DATE; kind <= KIND_TIMESTAMP; kind++)
	{
		coding_decode(CODING_JAVA_DATE, kind, input, &cell);
		coding_decode(CODING_WHOLE_SECONDS, kind, input, &cell);
	}

	bigtable_read_key(opened[layout], input, KEY_AS_VALUES, row);
	initStringInfo(&again);
	REQUIRE(input.len > MAX_KEY_BYTES ||
			(bigtable_encode_key(opened[layout], row, &again, &refusal) &&
			 bytes_equal(bytes_of_buffer(&again), input)));
	row_append_json(out, columns, lengthof(columns), row);
}
