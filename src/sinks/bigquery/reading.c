/*
 * reading.c
 *	  From BigQuery's values to those of local columns, whether they came as Avro or as JSON.
 *
 * A sound value that its column cannot take becomes text that the column's type refuses.  That
 * error names the row and the column, which are not known here.
 */
#include "postgres.h"

#include "change/text.h"
#include "sinks/bigquery/decimal.h"
#include "sinks/bigquery/reading.h"

/* The types that do not arrive as text, and the limits of those that have any. */
static const struct
{
	ValueType nearest;
	int64 first;
	int64 last;
} scalars[FIELD_RECORD + 1] = {
	[FIELD_BOOL] = {{KIND_BOOL}},
	[FIELD_INT64] = {{KIND_INT64}},
	[FIELD_FLOAT64] = {{KIND_FLOAT64}},
	[FIELD_BYTES] = {{KIND_BYTES}},
	[FIELD_DATE] = {{KIND_DATE}, FIRST_CIVIL_DATE, LAST_CIVIL_DATE},
	[FIELD_TIME] = {{KIND_TIME}, 0, USECS_PER_DAY - 1},
	[FIELD_DATETIME] = {{KIND_TIMESTAMP}, FIRST_CIVIL_TIMESTAMP, LAST_CIVIL_TIMESTAMP},
	[FIELD_TIMESTAMP] = {{KIND_TIMESTAMPTZ},
						 FIRST_CIVIL_TIMESTAMP + UNIX_EPOCH_MICROS,
						 LAST_CIVIL_TIMESTAMP + UNIX_EPOCH_MICROS},
	[FIELD_INTERVAL] = {{KIND_INTERVAL}},
};

void
bq_row_malformed(void)
{
	ereport(ERROR, errcode(ERRCODE_PROTOCOL_VIOLATION),
			errmsg("BigQuery sent a row that is malformed or of an unknown form"));
}

static inline bool
is_in_range(FieldType type, Value scalar)
{
	return scalars[type].last == 0 ||
		   (scalar.integer >= scalars[type].first && scalar.integer <= scalars[type].last);
}

static inline Value
as_nearest_kind(FieldType type, Value scalar)
{
	if (unlikely(!is_in_range(type, scalar)))
		bq_row_malformed();
	return type == FIELD_TIMESTAMP ? value_integer(scalar.integer - UNIX_EPOCH_MICROS) : scalar;
}

Value
bq_read_scalar(const Binding *binding, Value scalar)
{
	FieldType type = binding->field->type;
	ValueKind kind = binding->type->kind;
	StringInfoData text;

	if (scalar.form == VALUE_TEXT)
		return scalar;
	if (type == FIELD_INT64 && (kind == KIND_TIMESTAMP || kind == KIND_TIMESTAMPTZ))
	{
		type = FIELD_TIMESTAMP;
		if (!is_in_range(type, scalar))
			return value_text(
				bytes_of_string(psprintf("microseconds: %lld", (long long) scalar.integer)));
	}
	scalar = as_nearest_kind(type, scalar);
	if (value_kind_form(kind) != VALUE_TEXT)
		return scalar;
	initStringInfo(&text);
	value_append_text(&text, &scalars[type].nearest, &scalar);
	return value_text(bytes_of_buffer(&text));
}

Value
bq_read_record(const Binding *binding, Value members)
{
	const Value *parts = members.list->items;
	Bytes number;

	if (binding->type->kind != KIND_NUMERIC)
		return members;
	if (parts[0].form != VALUE_INTEGER || parts[0].integer != (int) parts[0].integer ||
		parts[1].form != VALUE_BYTES ||
		!bq_decimal_from_avro(parts[1].bytes, (int) parts[0].integer, &number))
		number = bytes_of_string("a record whose scale or value is NULL or out of range");
	return value_text(number);
}

Value
bq_read_range(FieldType element, const Value *bounds)
{
	StringInfoData text;

	initStringInfo(&text);
	for (int i = 0; i < 2; i++)
	{
		Value bound;

		appendStringInfoChar(&text, "[,"[i]);
		if (bounds[i].form == VALUE_NULL)
			continue;
		bound = as_nearest_kind(element, bounds[i]);
		value_append_text(&text, &scalars[element].nearest, &bound);
	}
	appendStringInfoChar(&text, ')');
	return value_text(bytes_of_buffer(&text));
}
