/*
 * encode_json.c
 *	  A jsonb object as an embedded entity.
 *
 * Jansson parses it, since PostgreSQL's parser may need the catalogs to convert its text.
 */
#include "postgres.h"

#include "sinks/datastore/encoder.h"
#include "sinks/double.h"
#include "transport/http.h"

/* An escape takes at most six bytes for one, so no longer text fits in an entity. */
#define MAX_JSON_BYTES ((size_t) 6 * 1024 * 1024)

static bool write_member(Encoder *encoder, json_t *json, bool indexed, int depth,
						 size_t name_bytes);

/* Jansson would round a number that no double holds, and refuse a whole one beyond 64 bits. */
static bool
copy_number(Encoder *encoder, Bytes number, StringInfo out)
{
	const char *text = bytes_copy(number).data;
	int64 integer;

	wire_write_raw(out, number);
	if (key_text_to_id(number, &integer))
		return true;
	if (strchr(text, '.') == NULL)
		appendStringInfoString(out, ".0");
	return decimal_survives_as_double(text) ||
		   refuse(encoder->refusal, encoder->column, ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE,
				  "Round the number, make it a string, or drop option \"remote_type\".",
				  "The number %s is neither a 64-bit integer nor a double.", remote_text(number));
}

/* jsonb's text has no exponents. */
static bool
copy_checking_numbers(Encoder *encoder, Bytes text, StringInfo out)
{
	bool in_string = false;

	for (text = bytes_copy(text); text.len > 0;)
	{
		size_t digits = in_string ? 0 : strspn(text.data, "-.0123456789");

		in_string ^= text.data[0] == '"';
		if (digits == 0)
			wire_write_raw(out, wire_read_raw(&text, text.data[0] == '\\' ? 2 : 1));
		else if (!copy_number(encoder, wire_read_raw(&text, digits), out))
			return false;
	}
	return true;
}

static int64
count_members(json_t *json)
{
	int64 count = 1;

	for (size_t i = 0; i < json_array_size(json); i++)
		count += count_members(json_array_get(json, i));
	for (void *at = json_object_iter(json); at != NULL; at = json_object_iter_next(json, at))
		count += count_members(json_object_iter_value(at));
	return count;
}

static Value
scalar_value(const json_t *json, ValueType *type)
{
	switch (json_typeof(json))
	{
		case JSON_STRING:
			type->kind = KIND_TEXT;
			return value_text(bytes_make(json_string_value(json), json_string_length(json)));
		case JSON_INTEGER:
			type->kind = KIND_INT64;
			return value_integer(json_integer_value(json));
		case JSON_REAL:
			type->kind = KIND_FLOAT64;
			return value_real(json_real_value(json));
		default:
			type->kind = KIND_BOOL;
			return json_is_boolean(json) ? value_integer(json_is_true(json)) : value_null();
	}
}

static bool
write_array(Encoder *encoder, json_t *array, bool indexed, int depth, size_t name_bytes)
{
	int start = wire_begin(encoder->out, DATASTORE_ARRAY);

	for (size_t i = 0; i < json_array_size(array); i++)
	{
		ValueType type;
		Value value = scalar_value(json_array_get(array, i), &type);

		if (json_is_array(json_array_get(array, i)))
			return refuse(encoder->refusal, encoder->column, ERRCODE_FEATURE_NOT_SUPPORTED, NULL,
						  NESTED_ARRAY_RULE);
		if (!datastore_unindex_long(encoder, &value, &indexed))
			return false;
	}
	for (size_t i = 0; i < json_array_size(array); i++)
	{
		int item = wire_begin(encoder->out, ARRAY_VALUES);

		if (!write_member(encoder, json_array_get(array, i), indexed, depth + 1, name_bytes))
			return false;
		wire_end(encoder->out, item);
	}
	wire_end(encoder->out, start);
	encoder->size += SIZE_OF_FLAG;
	return true;
}

/* name_bytes is the length of the names around it, with a dot after each. */
static bool
write_object(Encoder *encoder, json_t *object, bool indexed, int depth, size_t name_bytes)
{
	int start = wire_begin(encoder->out, DATASTORE_ENTITY);

	for (void *at = json_object_iter(object); at != NULL; at = json_object_iter_next(object, at))
	{
		Bytes name = bytes_of_string(json_object_iter_key(at));
		int entry = wire_begin(encoder->out, ENTITY_PROPERTIES);
		int content;

		if (!datastore_is_valid_name(name) || name_bytes + name.len > MAX_PATH_BYTES)
			return refuse(
				encoder->refusal, encoder->column, ERRCODE_INVALID_NAME, NULL,
				"A property's name has 1 to %d bytes, with those around it, and may not have two underscores at both ends.",
				MAX_PATH_BYTES);
		wire_write_bytes(encoder->out, PROPERTY_NAME, name);
		encoder->size += name.len + 1;
		content = wire_begin(encoder->out, PROPERTY_VALUE);
		if (!write_member(encoder, json_object_iter_value(at), indexed, depth + 1,
						  name_bytes + name.len + 1))
			return false;
		wire_end(encoder->out, content);
		wire_end(encoder->out, entry);
	}
	wire_end(encoder->out, start);
	encoder->size += SIZE_OF_EMBEDDED_ENTITY;
	return true;
}

static bool
write_member(Encoder *encoder, json_t *json, bool indexed, int depth, size_t name_bytes)
{
	static const Property native = {.representation = AS_NATIVE};

	if (!json_is_array(json) && !json_is_object(json))
	{
		ValueType type = {0};
		Value value = scalar_value(json, &type);

		return datastore_write_value(encoder, &native, &type, &value, indexed, depth);
	}
	if (!datastore_check_depth(encoder, depth))
		return false;
	if (json_is_array(json))
		return write_array(encoder, json, indexed, depth, name_bytes);
	if (!indexed)
		wire_write_varint(encoder->out, DATASTORE_EXCLUDED, true);
	return write_object(encoder, json, indexed, depth, name_bytes);
}

bool
datastore_write_json(Encoder *encoder, const Property *property, Bytes text, bool indexed,
					 int depth)
{
	StringInfoData checked;
	json_t *json;

	if (text.len == 0 || text.data[0] != '{')
		return refuse(encoder->refusal, encoder->column, ERRCODE_INVALID_PARAMETER_VALUE, NULL,
					  "Only a JSON object can be an embedded entity.");
	if (text.len > MAX_JSON_BYTES)
		return refuse(encoder->refusal, encoder->column, ERRCODE_PROGRAM_LIMIT_EXCEEDED, NULL,
					  "The JSON text has %zu bytes, which is far more than an entity holds.",
					  text.len);
	initStringInfo(&checked);
	if (!copy_checking_numbers(encoder, text, &checked))
		return false;

	/* The text is valid, so only its depth can be at fault. */
	json = json_own(json_loadb(checked.data, checked.len, 0, NULL));
	if (json == NULL)
		return datastore_check_depth(encoder, PG_INT32_MAX);
	return datastore_unindex_numerous(encoder, count_members(json), &indexed) &&
		   write_object(encoder, json, indexed, depth, property->name.len + 1);
}
