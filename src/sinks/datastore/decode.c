/*
 * decode.c
 *	  An entity as a row.
 */
#include "postgres.h"

#include <math.h>

#include "common/shortest_dec.h"
#include "miscadmin.h"
#include "utils/json.h"

#include "sinks/datastore/datastore.h"
#include "sinks/double.h"

#define FIRST_SECOND ((FIRST_CIVIL_TIMESTAMP + UNIX_EPOCH_MICROS) / USECS_PER_SEC)
#define LAST_SECOND ((LAST_CIVIL_TIMESTAMP + UNIX_EPOCH_MICROS) / USECS_PER_SEC)

/* Where we are, for messages. */
typedef struct Decoder
{
	const Datastore *store;
	const TableDesc *table;
	Bytes key;
	int column;
} Decoder;

/* The members of Value's oneof. */
static const struct
{
	const char *noun;
	WireType wire_type;
} members[] = {
	[DATASTORE_BOOLEAN] = {"a boolean", WIRE_VARINT},
	[DATASTORE_INTEGER] = {"an integer", WIRE_VARINT},
	[DATASTORE_DOUBLE] = {"a double", WIRE_FIXED64},
	[DATASTORE_KEY] = {"a key", WIRE_BYTES},
	[DATASTORE_ENTITY] = {"an embedded entity", WIRE_BYTES},
	[DATASTORE_GEO_POINT] = {"a geographical point", WIRE_BYTES},
	[DATASTORE_ARRAY] = {"an array", WIRE_BYTES},
	[DATASTORE_TIMESTAMP] = {"a timestamp", WIRE_BYTES},
	[DATASTORE_NULL] = {"a null", WIRE_VARINT},
	[DATASTORE_STRING] = {"a string", WIRE_BYTES},
	[DATASTORE_BLOB] = {"a blob", WIRE_BYTES},
};

static Value read_value(Decoder *decoder, const Property *property, const ValueType *type,
						Bytes message);

static gcsink_noreturn void
raise_mismatch(const Decoder *decoder, const ValueType *type, const char *found)
{
	ereport(ERROR, errcode(ERRCODE_FDW_INVALID_DATA_TYPE),
			errmsg("cannot read column \"%s\" of table \"%s\" from Datastore entity %s",
				   decoder->table->columns[decoder->column].name, decoder->table->name,
				   key_literal_for_message(decoder->key)),
			errdetail("The entity has %s where the table has type %s.", found, type->name),
			errhint("Give the column a type that matches the property, or correct the entity."));
}

/* The property that an entry of an entity's map belongs to, or NULL. */
static const Property *
read_entry(const PropertyList *properties, Bytes entry, Bytes *value)
{
	Property sought = {.name = {"", 0}};
	WireField field;

	*value = bytes_make(NULL, 0);
	while (wire_read_field(&entry, &field))
	{
		if (field.number == PROPERTY_NAME)
			sought.name = field.bytes;
		else if (field.number == PROPERTY_VALUE)
			*value = field.bytes;
	}
	return bsearch(&sought, properties->items, properties->count, sizeof(Property),
				   datastore_compare_properties);
}

/* wanted is NULL in an embedded entity, which is read whole. */
static void
read_properties(Decoder *decoder, const PropertyList *properties, Bytes entity, const bool *wanted,
				Value *values)
{
	WireField field;

	while (wire_read_field(&entity, &field))
	{
		const Property *property;
		Bytes value;

		if (field.number != ENTITY_PROPERTIES)
			continue;
		property = read_entry(properties, field.bytes, &value);
		if (property == NULL || (wanted != NULL && !wanted[property->position]))
			continue;
		if (wanted != NULL)
			decoder->column = property->position;
		values[property->position] = read_value(decoder, property, property->type, value);
	}
}

static Value
read_timestamp(const Decoder *decoder, const ValueType *type, Bytes message)
{
	int64 seconds = (int64) datastore_field(message, TIMESTAMP_SECONDS).integer;
	uint64 nanos = datastore_field(message, TIMESTAMP_NANOS).integer;
	int64 micros;

	if (seconds < FIRST_SECOND || seconds > LAST_SECOND || nanos / 1000 >= USECS_PER_SEC ||
		nanos % 1000 != 0)
		raise_mismatch(decoder, type, "an invalid timestamp");
	micros = seconds * USECS_PER_SEC + (int64) nanos / 1000 - UNIX_EPOCH_MICROS;
	if (type->kind != KIND_DATE)
		return value_integer(micros);
	if (micros % USECS_PER_DAY != 0)
		raise_mismatch(decoder, type, "a timestamp that is not at midnight UTC");
	return value_integer(micros / USECS_PER_DAY);
}

static Value
read_array(Decoder *decoder, const Property *property, const ValueType *element, Bytes message)
{
	Value array = value_list(KIND_ARRAY, wire_count_fields(message, ARRAY_VALUES));
	Value *item = array.list->items;
	WireField field;

	while (wire_read_field(&message, &field))
	{
		if (field.number == ARRAY_VALUES)
			*item++ = read_value(decoder, property, element, field.bytes);
	}
	return array;
}

static Value
read_embedded_entity(Decoder *decoder, const PropertyList *fields, Bytes message)
{
	Value composite = value_list(KIND_COMPOSITE, fields->count);

	check_stack_depth();
	read_properties(decoder, fields, message, NULL, composite.list->items);
	return composite;
}

static Value
read_key(const Decoder *decoder, const Property *property, const ValueType *type, Bytes key)
{
	Bytes rest = key;
	StringInfoData literal;
	PathElement extra;
	Value value;

	if (!partition_equal(partition_of_key(key), decoder->store->place))
		raise_mismatch(decoder, type, "a key of another project, database or namespace");
	if (property->target == NULL)
	{
		initStringInfo(&literal);
		if (key_literal_print(key, &literal))
			return value_text(bytes_of_buffer(&literal));
	}
	else if (datastore_decode_level(property->target, &rest, &value) && !path_next(&rest, &extra))
		return value;
	raise_mismatch(decoder, type, key_literal_for_message(key));
}

static Value
read_geo_point(Bytes message)
{
	return value_text(bytes_of_string(psprintf(
		"(%s,%s)",
		double_to_shortest_decimal(wire_double(datastore_field(message, GEO_LONGITUDE).integer)),
		double_to_shortest_decimal(wire_double(datastore_field(message, GEO_LATITUDE).integer)))));
}

/* The field of a Value that holds it. */
static inline WireField
read_member(const Decoder *decoder, const ValueType *type, Bytes message)
{
	WireField member = {0};
	WireField field;

	while (wire_read_field(&message, &field))
	{
		if (field.number < lengthof(members) && members[field.number].noun != NULL)
			member = field;
	}
	if (member.number == 0 || member.type != members[member.number].wire_type)
		raise_mismatch(decoder, type, "a value of unknown type");
	return member;
}

static void
append_json_string(const Decoder *decoder, const ValueType *type, Bytes text, StringInfo out)
{
	if (text.len > 0 && memchr(text.data, '\0', text.len) != NULL)
		raise_mismatch(decoder, type, "a string with a zero byte");
	escape_json(out, bytes_copy(text).data);
}

/* What JSON has no type for is not read as a string, since an UPDATE would store it as one. */
static void
append_json(const Decoder *decoder, const ValueType *type, WireField member, StringInfo out)
{
	bool is_entity = member.number == DATASTORE_ENTITY;
	const char *separator = "";
	const char *number;
	WireField item;

	check_stack_depth();
	switch (member.number)
	{
		case DATASTORE_NULL:
			appendStringInfoString(out, "null");
			return;
		case DATASTORE_BOOLEAN:
			appendStringInfoString(out, member.integer != 0 ? "true" : "false");
			return;
		case DATASTORE_INTEGER:
			appendStringInfo(out, INT64_FORMAT, (int64) member.integer);
			return;
		case DATASTORE_DOUBLE:
			if (!isfinite(wire_double(member.integer)))
				raise_mismatch(decoder, type, "a double that is not finite");
			number = double_to_decimal(wire_double(member.integer));
			appendStringInfo(out, "%s%s", number, strpbrk(number, ".e") == NULL ? ".0" : "");
			return;
		case DATASTORE_STRING:
			append_json_string(decoder, type, member.bytes, out);
			return;
		case DATASTORE_ARRAY:
		case DATASTORE_ENTITY:
			break;
		default:
			raise_mismatch(decoder, type, members[member.number].noun);
	}

	appendStringInfoChar(out, is_entity ? '{' : '[');
	while (wire_read_field(&member.bytes, &item))
	{
		if (item.number != (is_entity ? ENTITY_PROPERTIES : ARRAY_VALUES))
			continue;
		appendStringInfoString(out, separator);
		separator = ",";
		if (is_entity)
		{
			append_json_string(decoder, type, datastore_field(item.bytes, PROPERTY_NAME).bytes,
							   out);
			appendStringInfoChar(out, ':');
			item = datastore_field(item.bytes, PROPERTY_VALUE);
		}
		append_json(decoder, type, read_member(decoder, type, item.bytes), out);
	}
	appendStringInfoChar(out, is_entity ? '}' : ']');
}

static Value
read_json(const Decoder *decoder, const ValueType *type, WireField entity)
{
	StringInfoData json;

	initStringInfo(&json);
	append_json(decoder, type, entity, &json);
	return value_text(bytes_of_buffer(&json));
}

static Value
read_value(Decoder *decoder, const Property *property, const ValueType *type, Bytes message)
{
	WireField member = read_member(decoder, type, message);

	if (member.number == DATASTORE_NULL)
		return value_null();
	if (member.number != datastore_property_field(property, type))
		raise_mismatch(decoder, type, members[member.number].noun);

	switch (member.number)
	{
		case DATASTORE_BOOLEAN:
			return value_integer(member.integer != 0);
		case DATASTORE_INTEGER:
			return value_integer((int64) member.integer);
		case DATASTORE_DOUBLE:
			return value_real(wire_double(member.integer));
		case DATASTORE_TIMESTAMP:
			return read_timestamp(decoder, type, member.bytes);
		case DATASTORE_ARRAY:
			return read_array(decoder, property, type->element, member.bytes);
		case DATASTORE_ENTITY:
			if (type->kind == KIND_JSONB)
				return read_json(decoder, type, member);
			return read_embedded_entity(decoder, &property->fields, member.bytes);
		case DATASTORE_KEY:
			return read_key(decoder, property, type, member.bytes);
		case DATASTORE_GEO_POINT:
			return read_geo_point(member.bytes);
		case DATASTORE_BLOB:
			return value_bytes(member.bytes);
		default:
			return value_text(member.bytes);
	}
}

void
datastore_decode_entity(const Destination *destination, Bytes entity, const bool *wanted,
						Value *row)
{
	const Datastore *store = destination->state;
	Decoder decoder = {.store = store,
					   .table = destination->table,
					   .key = datastore_field(entity, ENTITY_KEY).bytes};

	for (int i = 0; i < destination->table->column_count; i++)
		row[i] = value_null();
	datastore_decode_key(destination, decoder.key, row);
	read_properties(&decoder, &store->properties, entity, wanted, row);
}
