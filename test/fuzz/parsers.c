/*
 * parsers.c
 *	  A target for each parser, and the SQL function that runs one.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/memutils.h"

#include "change/record.h"
#include "change/text.h"
#include "parsers.h"
#include "sinks/bigquery/decimal.h"
#include "sinks/bigtable/bigtable.h"
#include "sinks/bigtable/merge.h"
#include "sinks/datastore/datastore.h"
#include "sinks/destination.h"

PG_MODULE_MAGIC;

Destination *
open_table(const Sink *sink, const Column *columns, int count, const char *const options[][3])
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	Connection connection = {.sink = sink, .server_name = "server"};
	TableDesc *table = palloc(sizeof(TableDesc));
	List *own = list_make2(option_make("project_id", "p"), option_make("instance_id", "i"));
	Destination *destination;

	*table = (TableDesc){"public", "t", count, palloc(sizeof(Column) * count)};
	memcpy(table->columns, columns, sizeof(Column) * count);
	for (; (*options)[0] != NULL; options++)
	{
		const char *column = (*options)[2];
		List **list =
			column != NULL ? &table->columns[table_find_column(table, column)].options : &own;

		*list = lappend(*list, option_make((*options)[0], (*options)[1]));
	}
	table_apply_options(table, &connection, own);
	destination = destination_open(&connection, table);
	MemoryContextSwitchTo(caller);
	return destination;
}

static void
append_hex(StringInfo out, Bytes bytes, char end)
{
	enlargeStringInfo(out, (int) bytes.len * 2);
	if (bytes.len > 0)
		out->len += (int) hex_encode(bytes.data, bytes.len, out->data + out->len);
	appendStringInfoChar(out, end);
}

static uint8
take_byte(Bytes *input)
{
	return (uint8) *wire_read_raw(input, 1).data;
}

/* A line for each field: number, wire type, integer and bytes. */
static void
parse_wire(Bytes input, StringInfo out)
{
	WireField field;

	while (wire_read_field(&input, &field))
	{
		appendStringInfo(out, "%u %d " UINT64_FORMAT " ", field.number, (int) field.type,
						 field.integer);
		append_hex(out, field.bytes, '\n');
	}
}

static void
rewrite_change(const Record *record, const TableDesc *table, StringInfo out)
{
	Value *new_row = palloc(sizeof(Value) * table->column_count);
	Value *old_row = palloc(sizeof(Value) * table->column_count);
	bool has_old_row = record_read_rows(record, table, new_row, old_row);

	record_write_change(out, record->operation, record->table_id, table->column_count,
						record->operation != OPERATION_DELETE ? new_row : NULL,
						has_old_row ? old_row : NULL);
}

static void
rewrite_frame(Bytes frame, StringInfo out)
{
	TableDesc *table = NULL;
	SourceTransaction transaction;
	Record record;

	frame_begin(out);
	while (frame_read_record(&frame, &record))
	{
		if (record.operation == OPERATION_TABLE)
		{
			table = table_decode(record_read_table(&record));
			record_write_table(out, record.table_id, table_encode(table));
		}
		else if (record.operation == OPERATION_BEGIN || record.operation == OPERATION_COMMIT)
		{
			record_read_transaction(&record, &transaction);
			record_write_transaction(out, record.operation, &transaction);
		}
		else if (table != NULL && record.operation >= OPERATION_INSERT &&
				 record.operation <= OPERATION_DELETE)
			rewrite_change(&record, table, out);
	}
}

/* The frame as gcsink writes it, which must be a fixed point. */
static void
parse_records(Bytes input, StringInfo out)
{
	StringInfoData again;

	initStringInfo(&again);
	rewrite_frame(input, out);
	rewrite_frame(bytes_of_buffer(out), &again);
	REQUIRE(bytes_equal(bytes_of_buffer(out), bytes_of_buffer(&again)));
}

/* Each field of the input is a ReadRows response.  A line for each cell. */
static void
parse_chunks(Bytes input, StringInfo out)
{
	Merger *merger = merger_create();
	Bytes previous = {0};
	WireField response;
	Bytes key;
	int count;

	while (wire_read_field(&input, &response))
	{
		merger_feed(merger, response.bytes);
		while (merger_next_row(merger, &key, &count))
		{
			REQUIRE(count > 0 && bytes_compare(previous, key) < 0);
			previous = bytes_copy(key);
			for (int i = 0; i < count; i++)
			{
				MergedCell cell = merger_cell(merger, i);

				append_hex(out, key, ' ');
				append_hex(out, cell.family, ' ');
				append_hex(out, cell.qualifier, ' ');
				appendStringInfo(out, INT64_FORMAT " ", cell.timestamp);
				append_hex(out, cell.value, '\n');
			}
		}
		REQUIRE(bytes_compare(previous, merger_position(merger)) <= 0);
	}
	merger_end_stream(merger);
}

#define TYPE(type_kind) \
	{ \
		.kind = KIND_##type_kind, .name = #type_kind \
	}

static ValueType text_type = TYPE(TEXT);
static Column place_fields[] = {
	{"city", 1, TYPE(TEXT)},
	{"tags", 2, {.kind = KIND_ARRAY, .name = "ARRAY", .element = &text_type}},
};
static Column columns[] = {
	{"a", 1, TYPE(TEXT)},
	{"b", 2, TYPE(TEXT)},
	{"n", 3, TYPE(INT64)},
	{"flag", 4, TYPE(BOOL)},
	{"real", 5, TYPE(FLOAT64)},
	{"blob", 6, TYPE(BYTES)},
	{"at", 7, TYPE(TIMESTAMPTZ)},
	{"day", 8, TYPE(DATE)},
	{"place",
	 9,
	 {.kind = KIND_COMPOSITE, .name = "place", .field_count = 2, .fields = place_fields}},
};

/* The input's first byte chooses one of these, as in KEYS of inputs.py. */
static const struct
{
	const char *key_columns;
	const char *delimiter;
} keys[] = {{"a", "#"}, {"n", "#"}, {"a, b", "#"}, {"a, n, b", "::"}};

static Destination *
open_destination(const Sink *sink, Destination **opened, size_t key)
{
	const char *const options[][3] = {
		{"key_columns", keys[key].key_columns}, {"rowkey_delimiter", keys[key].delimiter}, {NULL}};

	if (opened[key] == NULL)
		opened[key] = open_table(sink, columns, lengthof(columns), options);
	return opened[key];
}

/* No bytes if the key is one that could not be written, such as a very long one. */
static Bytes
encode_key(Destination *destination, const Value *row)
{
	StringInfoData key;
	Refusal refusal;

	initStringInfo(&key);
	if (!destination->sink->encode_key(destination, row, &key, &refusal))
		return (Bytes){0};
	return bytes_of_buffer(&key);
}

/* A Bigtable row key, as JSON.  Only the key that gcsink would write may read as a row's. */
static void
parse_row_key(Bytes input, StringInfo out)
{
	static Destination *opened[lengthof(keys)];
	Destination *destination =
		open_destination(&bigtable_sink, opened, take_byte(&input) % lengthof(keys));
	Value row[lengthof(columns)] = {0};
	Bytes again;

	bigtable_read_key(destination, input, KEY_AS_VALUES, row);
	again = encode_key(destination, row);
	REQUIRE(again.data == NULL || bytes_equal(again, input));
	row_append_json(out, columns, lengthof(columns), row);
}

/* A Datastore entity, as JSON.  The same goes for its key. */
static void
parse_entity(Bytes input, StringInfo out)
{
	static Destination *opened[lengthof(keys)];
	Destination *destination =
		open_destination(&datastore_sink, opened, take_byte(&input) % lengthof(keys));
	bool wanted[lengthof(columns)];
	Value row[lengthof(columns)];
	Bytes key = datastore_field(input, ENTITY_KEY).bytes;
	Bytes again;

	memset(wanted, true, sizeof(wanted));
	datastore_decode_entity(destination, input, wanted, row);
	again = encode_key(destination, row);
	REQUIRE(path_skip_ancestor(&key, again));
	row_append_json(out, columns, lengthof(columns), row);
}

static Datum
numeric_of(const char *text)
{
	return DirectFunctionCall3(numeric_in, CStringGetDatum(text), ObjectIdGetDatum(InvalidOid),
							   Int32GetDatum(-1));
}

/* What bq_decimal_from_avro() should give, by PostgreSQL's own arithmetic. */
static Bytes
expected_decimal(Bytes integer, int scale)
{
	Datum number = numeric_of(psprintf("%d", (int8) take_byte(&integer)));

	while (integer.len > 0)
		number = DirectFunctionCall2(numeric_add,
									 DirectFunctionCall2(numeric_mul, number, numeric_of("256")),
									 numeric_of(psprintf("%d", take_byte(&integer))));
	number = DirectFunctionCall2(numeric_mul, number, numeric_of(psprintf("1e-%d", scale)));
	number = DirectFunctionCall1(numeric_trim_scale, number);
	return bytes_of_string(DatumGetCString(DirectFunctionCall1(numeric_out, number)));
}

/* A scale and Avro's integer.  Gives the number, and whether NUMERIC and BIGNUMERIC hold it. */
static void
parse_decimal(Bytes input, StringInfo out)
{
	static const Field fields[] = {
		{.type = FIELD_NUMERIC, .integer_digits = NUMERIC_INTEGER_DIGITS, .scale = NUMERIC_SCALE},
		{.type = FIELD_BIGNUMERIC,
		 .integer_digits = BIGNUMERIC_INTEGER_DIGITS,
		 .scale = BIGNUMERIC_SCALE},
	};
	int scale = take_byte(&input);
	Bytes text;

	if (!bq_decimal_from_avro(input, scale, &text))
		return;
	REQUIRE(bytes_equal(text, expected_decimal(input, scale)));
	wire_write_raw(out, text);
	for (size_t i = 0; i < lengthof(fields); i++)
	{
		Refusal refusal;

		appendStringInfo(out, " %d", bq_decimal_check(&fields[i], text, &refusal));
	}
}

ParserTarget
parser_target(const char *name)
{
	static const struct
	{
		const char *name;
		ParserTarget target;
	} targets[] = {
		{"wire", parse_wire},
		{"key_texts", parse_key_text},
		{"records", parse_records},
		{"chunks", parse_chunks},
		{"row_keys", parse_row_key},
		{"entities", parse_entity},
		{"decimals", parse_decimal},
		{"laid_out_keys", parse_laid_out_key},
		{"ranges", parse_range},
		{"pages", parse_page},
		{"typed_entities", parse_typed_entity},
		{"json_entities", parse_json_entity},
	};

	for (size_t i = 0; i < lengthof(targets); i++)
	{
		if (strcmp(targets[i].name, name) == 0)
			return targets[i].target;
	}
	elog(ERROR, "unrecognized target \"%s\"", name);
}

/* parse(target text, input bytea) returns bytea */
GCSINK_SQL_FUNCTION(parse)
{
	ParserTarget target = parser_target(text_to_cstring(PG_GETARG_TEXT_PP(0)));
	bytea *input = PG_GETARG_BYTEA_PP(1);
	StringInfoData out;

	initStringInfo(&out);
	target(bytes_make(VARDATA_ANY(input), VARSIZE_ANY_EXHDR(input)), &out);
	PG_RETURN_BYTEA_P(cstring_to_text_with_len(out.data, out.len));
}
