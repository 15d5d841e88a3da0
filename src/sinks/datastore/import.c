/*
 * import.c
 *	  Listing a namespace's kinds, and guessing a kind's columns from its first entities.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "sinks/datastore/datastore.h"

/* For a property that has values of several types, or of one that no column can read. */
#define KIND_UNREADABLE ((ValueKind) -1)

static const ValueKind member_kinds[] = {
	[DATASTORE_BOOLEAN] = KIND_BOOL,		  [DATASTORE_INTEGER] = KIND_INT64,
	[DATASTORE_DOUBLE] = KIND_FLOAT64,		  [DATASTORE_KEY] = KIND_UNREADABLE,
	[DATASTORE_ENTITY] = KIND_COMPOSITE,	  [DATASTORE_GEO_POINT] = KIND_UNREADABLE,
	[DATASTORE_ARRAY] = KIND_ARRAY,			  [DATASTORE_STRING] = KIND_TEXT,
	[DATASTORE_TIMESTAMP] = KIND_TIMESTAMPTZ, [DATASTORE_BLOB] = KIND_BYTES,
};

static void observe_entity(ValueType *composite, Bytes entity);

List *
datastore_list_tables(Destination *destination)
{
	Destination kinds = *destination;
	List *names = NIL;
	Bytes entity;
	void *scan;

	kinds.address = kinds.table_name = "__kind__";
	scan = datastore_scan_begin(&kinds, &(ScanSpec){0});
	while (datastore_next_entity(scan, &entity))
	{
		Bytes path = datastore_field(datastore_field(entity, ENTITY_KEY).bytes, KEY_PATH).bytes;
		Bytes name = datastore_field(path, PATH_NAME).bytes;

		if (!datastore_is_reserved(name))
			names = lappend(names, (char *) bytes_copy(name).data);
	}
	return names;
}

static void
observe_kind(ValueType *type, ValueKind kind)
{
	type->kind = type->kind == 0 || type->kind == kind ? kind : KIND_UNREADABLE;
}

static void
observe_value(ValueType *type, Bytes value)
{
	WireField member;
	WireField item;

	check_stack_depth();
	while (wire_read_field(&value, &member))
	{
		if (member.number >= lengthof(member_kinds) || member_kinds[member.number] == 0)
			continue;
		observe_kind(type, member_kinds[member.number]);
		if (type->kind == KIND_COMPOSITE)
			observe_entity(type, member.bytes);
		if (type->kind == KIND_ARRAY && type->element == NULL)
			type->element = palloc0(sizeof(ValueType));
		while (type->kind == KIND_ARRAY && wire_read_field(&member.bytes, &item))
			observe_value(type->element, item.bytes);
	}
}

static void
observe_entity(ValueType *composite, Bytes entity)
{
	WireField field;

	while (wire_read_field(&entity, &field))
	{
		Column *column;

		if (field.number != ENTITY_PROPERTIES)
			continue;
		column = composite_enter_field(
			composite, utf8_to_server(datastore_field(field.bytes, PROPERTY_NAME).bytes));
		if (column != NULL)
			observe_value(&column->type, datastore_field(field.bytes, PROPERTY_VALUE).bytes);
	}
}

/* What was only ever null becomes text.  False if no column can read the property. */
static bool
settle(ValueType *type)
{
	bool is_readable = type->kind != KIND_UNREADABLE;

	if (type->kind == 0)
		type->kind = KIND_TEXT;
	if (type->kind == KIND_ARRAY)
		return settle(type->element);
	for (int i = 0; i < type->field_count; i++)
		is_readable &= settle(&type->fields[i].type);
	columns_sort_by_name(type->fields, type->field_count);
	return is_readable;
}

/* Ancestors, or a mix of ids and names, leave the type unreadable.  False if no literal suits it.
 */
static bool
observe_key(ValueType *type, Bytes key)
{
	Bytes name = datastore_field(datastore_field(key, KEY_PATH).bytes, PATH_NAME).bytes;
	StringInfoData literal;
	Value number;

	if (wire_count_fields(key, KEY_PATH) != 1)
		observe_kind(type, KIND_UNREADABLE);
	else if (name.len == 0)
		observe_kind(type, KIND_INT64);
	else if (!datastore_parse_numeric_name(name, &number)) /* which suits both */
		observe_kind(type, KIND_TEXT);
	initStringInfo(&literal);
	return key_literal_print(key, &literal);
}

bool
datastore_describe_table(Destination *destination, TableDesc *table)
{
	void *scan = datastore_scan_begin(destination, &(ScanSpec){.limit = IMPORT_SAMPLE_ROWS});
	ValueType properties = {.kind = KIND_COMPOSITE};
	Column key = {.name = "id"};
	bool has_literals = true;
	Bytes entity;

	for (int i = 0; i < IMPORT_SAMPLE_ROWS && datastore_next_entity(scan, &entity); i++)
	{
		has_literals &= observe_key(&key.type, datastore_field(entity, ENTITY_KEY).bytes);
		observe_entity(&properties, entity);
	}
	if (!settle(&key.type))
	{
		key = (Column){.name = "key", .type.kind = KIND_TEXT};
		table->options = list_make1(option_make("key_type", has_literals ? "literal" : "urlsafe"));
	}

	settle(&properties);
	table->columns = palloc(sizeof(Column) * (properties.field_count + 1));
	table->column_count = 1;
	for (int i = 0; i < properties.field_count; i++)
	{
		Column *column = &properties.fields[i];

		if (strcmp(column->name, key.name) == 0)
			key.name = psprintf("%s_", key.name);
		if (settle(&column->type))
			table->columns[table->column_count++] = *column;
		else
			ereport(WARNING,
					errmsg("property \"%s\" of Datastore kind \"%s\" gets no column", column->name,
						   destination->address),
					errdetail("It holds keys, geographical points or values of several types."));
	}
	table->columns[0] = key;
	table->key = palloc0(sizeof(int));
	table->key_count = 1;
	return true;
}
