/*
 * lines.c
 *	  Encoded rows as the lines of JSON that a load job reads.
 *
 * They are made from the Write API's messages, so that one encoder checks and converts all values.
 */
#include "postgres.h"

#include "common/base64.h"
#include "utils/json.h"

#include "change/text.h"
#include "change/wire.h"
#include "sinks/bigquery/stage.h"

static void append_record(StringInfo out, const Binding *members, int count, Bytes message);

static void
append_quoted(StringInfo out, ValueKind kind, Value value)
{
	appendStringInfoChar(out, '"');
	value_append_text(out, &(ValueType){.kind = kind}, &value);
	appendStringInfoChar(out, '"');
}

static void
append_base64(StringInfo out, Bytes bytes)
{
	int size = pg_b64_enc_len((int) bytes.len);

	appendStringInfoChar(out, '"');
	enlargeStringInfo(out, size);
	out->len +=
		pg_b64_encode((const void *) bytes.data, (int) bytes.len, out->data + out->len, size);
	appendStringInfoChar(out, '"');
}

/* Within valid JSON, a line end can only be spacing. */
static void
append_document(StringInfo out, Bytes text)
{
	for (size_t i = 0; i < text.len; i++)
		appendStringInfoCharMacro(out, text.data[i] == '\n' || text.data[i] == '\r' ? ' '
																					: text.data[i]);
}

/* Numbers are quoted, which keeps every digit and has room for NaN. */
static void
append_value(StringInfo out, const Binding *binding, const WireField *value)
{
	int64 integer = (int64) value->integer;
	char *text;

	switch (binding->field->type)
	{
		case FIELD_BOOL:
			appendStringInfoString(out, integer != 0 ? "true" : "false");
			break;
		case FIELD_INT64:
			append_quoted(out, KIND_INT64, value_integer(integer));
			break;
		case FIELD_FLOAT64:
			append_quoted(out, KIND_FLOAT64, value_real(wire_double(value->integer)));
			break;
		case FIELD_DATE:
			append_quoted(out, KIND_DATE, value_integer(integer - UNIX_EPOCH_DAYS));
			break;
		case FIELD_TIMESTAMP:
			/* Without a zone it is read as UTC. */
			append_quoted(out, KIND_TIMESTAMP, value_integer(integer - UNIX_EPOCH_MICROS));
			break;
		case FIELD_BYTES:
			append_base64(out, value->bytes);
			break;
		case FIELD_JSON:
			append_document(out, value->bytes);
			break;
		case FIELD_RECORD:
		case FIELD_RANGE:
			append_record(out, binding->members, binding->member_count, value->bytes);
			break;
		default:
			text = pnstrdup(value->bytes.data, value->bytes.len);
			escape_json(out, text);
			pfree(text);
			break;
	}
}

/* NULL is spelled out, since a field that is left out would get its column's default. */
static void
append_record(StringInfo out, const Binding *members, int count, Bytes message)
{
	WireField value;
	bool has_value = wire_read_field(&message, &value);
	bool is_first = true;

	appendStringInfoChar(out, '{');
	for (int i = 0; i < count; i++)
	{
		const Field *field = members[i].field;
		int found = 0;

		if (field == NULL)
			continue;
		if (!is_first)
			appendStringInfoChar(out, ',');
		is_first = false;
		escape_json(out, field->name);
		appendStringInfoString(out, field->repeated ? ":[" : ":");
		for (; has_value && value.number == (uint32) i + 1;
			 has_value = wire_read_field(&message, &value))
		{
			if (found++ > 0)
				appendStringInfoChar(out, ',');
			append_value(out, &members[i], &value);
		}
		appendStringInfoString(out, field->repeated ? "]" : found == 0 ? "null" : "");
	}
	appendStringInfoChar(out, '}');
}

Bytes
bq_rows_as_lines(const Destination *destination, Bytes rows)
{
	const BigQuery *bigquery = destination->state;
	StringInfoData lines;
	WireField row;

	initStringInfo(&lines);
	while (wire_read_field(&rows, &row))
	{
		append_record(&lines, bigquery->columns, bigquery->written.field_count, row.bytes);
		appendStringInfoChar(&lines, '\n');
	}
	return bytes_of_buffer(&lines);
}
