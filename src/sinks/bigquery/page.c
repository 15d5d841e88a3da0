/*
 * page.c
 *	  Turning the JSON rows in a query's reply into values, the same as those of the Read API.
 */
#include "postgres.h"

#include "common/base64.h"
#include "utils/builtins.h"
#include "utils/float.h"

#include "sinks/bigquery/decimal.h"
#include "sinks/bigquery/query.h"
#include "sinks/bigquery/reading.h"

struct ResultPage
{
	Field record;
	int column_count;
	Binding *columns;
	const json_t *rows;
	size_t next_row;
};

static Value read_member(const Binding *binding, const json_t *record, const Field *record_field);

static void
expect(bool is_sound)
{
	if (!is_sound)
		bq_row_malformed();
}

Field
bq_page_columns(const json_t *reply)
{
	return bq_record_from_json(json_object_get(reply, "schema"));
}

ResultPage *
bq_page_open(const Destination *destination, const json_t *reply, const char **names,
			 bool allow_missing)
{
	const json_t *rows = json_object_get(reply, "rows");
	const char *total = json_member_text(reply, "totalRows");
	ResultPage *page = palloc(sizeof(ResultPage));

	if (total == NULL || strtoull(total, NULL, 10) != json_array_size(rows))
		return NULL;
	*page = (ResultPage){bq_page_columns(reply), destination->table->column_count, .rows = rows};
	page->columns = palloc0(sizeof(Binding) * page->column_count);
	for (int i = 0; i < page->column_count; i++)
	{
		const Field *field = names[i] != NULL ? bq_find_field(&page->record, names[i]) : NULL;

		expect((field != NULL) == (names[i] != NULL));
		if (field != NULL)
			page->columns[i] = bq_bind(destination, i, field, FOR_READING, allow_missing);
	}
	return page;
}

static Datum
parse(PGFunction input, const char *text)
{
	return DirectFunctionCall3(input, CStringGetDatum(text), ObjectIdGetDatum(InvalidOid),
							   Int32GetDatum(-1));
}

/* "Y-M D H:M:S.F", where each of the three parts may have a sign. */
static Value
read_interval(const char *text)
{
	char months[16];
	char days[16];
	char time[32];
	char *end;
	int64 count;
	Interval interval;

	expect(sscanf(text, "%15s %15s %31s", months, days, time) == 3);
	count = (int64) strtol(months + (*months == '-'), &end, 10) * MONTHS_PER_YEAR;
	expect(*end == '-');
	count += pg_strtoint16(end + 1);
	expect(count == (int32) count);
	interval.month = (int32) (*months == '-' ? -count : count);
	interval.day = pg_strtoint32(days);

	/* IntervalStyle has no bearing on a time alone. */
	interval.time = ((Interval *) DatumGetPointer(parse(interval_in, time)))->time;
	return value_interval(interval);
}

static Value
read_bytes(Bytes text)
{
	int size = pg_b64_dec_len((int) text.len);
	char *bytes = palloc(size);

	size = pg_b64_decode(text.data, (int) text.len, (void *) bytes, size);
	expect(size >= 0);
	return value_bytes(bytes_make(bytes, size));
}

static Value
read_scalar(FieldType type, Bytes text)
{
	switch (type)
	{
		case FIELD_BOOL:
			return value_integer(DatumGetBool(parse(boolin, text.data)));
		case FIELD_INT64:
		case FIELD_TIMESTAMP:
			return value_integer(DatumGetInt64(parse(int8in, text.data)));
		case FIELD_FLOAT64:
			return value_real(DatumGetFloat8(parse(float8in, text.data)));
		case FIELD_NUMERIC:
		case FIELD_BIGNUMERIC:
			return value_text(bq_decimal_trim(bytes_of_string(
				DatumGetCString(DirectFunctionCall1(numeric_out, parse(numeric_in, text.data))))));
		case FIELD_BYTES:
			return read_bytes(text);
		case FIELD_DATE:
			return value_integer(DatumGetInt32(parse(date_in, text.data)));
		case FIELD_TIME:
			return value_integer(DatumGetInt64(parse(time_in, text.data)));
		case FIELD_DATETIME:
			return value_integer(DatumGetInt64(parse(timestamp_in, text.data)));
		case FIELD_INTERVAL:
			return read_interval(text.data);
		default:
			return value_text(text);
	}
}

/* From "[a, b)". */
static Value
read_range(FieldType element, const char *text)
{
	char texts[2][40];
	Value bounds[2];

	expect(bq_type_is_moment(element) &&
		   sscanf(text, "[%39[^,], %39[^)])", texts[0], texts[1]) == 2);
	for (int i = 0; i < 2; i++)
	{
		bool is_open = strcmp(texts[i], "UNBOUNDED") == 0 || strcmp(texts[i], "NULL") == 0;

		bounds[i] = is_open ? value_null() : read_scalar(element, bytes_of_string(texts[i]));
	}
	return bq_read_range(element, bounds);
}

static Value
read_record(const Binding *binding, const json_t *record)
{
	Value members = value_list(KIND_COMPOSITE, binding->member_count);

	for (int i = 0; i < binding->member_count; i++)
		members.list->items[i] = read_member(&binding->members[i], record, binding->field);
	return bq_read_record(binding, members);
}

/* A column, or one element of an array. */
static Value
read_value(const Binding *binding, const json_t *value)
{
	FieldType type = binding->field->type;
	Bytes text = bytes_make(json_string_value(value), json_string_length(value));

	if (json_is_null(value))
		return value_null();
	if (type == FIELD_RECORD)
		return read_record(binding, value);
	expect(json_is_string(value));
	if (type == FIELD_RANGE)
		return read_range(binding->field->element, text.data);
	return bq_read_scalar(binding, read_scalar(type, text));
}

static const json_t *
cell_value(const json_t *cells, size_t index)
{
	return json_object_get(json_array_get(cells, index), "v");
}

static Value
read_member(const Binding *binding, const json_t *record, const Field *record_field)
{
	const json_t *value;
	Value array;

	if (binding->field == NULL)
		return value_null();
	value = cell_value(json_object_get(record, "f"), binding->field - record_field->fields);
	if (!binding->field->repeated)
		return read_value(binding, value);

	expect(json_is_array(value) || json_is_null(value));
	array = value_list(KIND_ARRAY, (int) json_array_size(value));
	for (int i = 0; i < array.list->count; i++)
		array.list->items[i] = read_value(binding, cell_value(value, i));
	return array;
}

bool
bq_page_next(ResultPage *page, Value *row)
{
	const json_t *record = json_array_get(page->rows, page->next_row++);

	for (int i = 0; record != NULL && i < page->column_count; i++)
		row[i] = read_member(&page->columns[i], record, &page->record);
	return record != NULL;
}
