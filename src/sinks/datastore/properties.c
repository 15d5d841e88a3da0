/*
 * properties.c
 *	  Which properties a table's entities have, and which of them are indexed.
 */
#include "postgres.h"

#include "commands/defrem.h"
#include "miscadmin.h"

#include "sinks/datastore/datastore.h"

int
datastore_compare_properties(const void *a, const void *b)
{
	Bytes one = ((const Property *) a)->name;
	Bytes other = ((const Property *) b)->name;

	if (one.len != other.len)
		return one.len < other.len ? -1 : 1;
	return memcmp(one.data, other.data, one.len);
}

static Property
describe_property(const TableDesc *table, int column, const char *name, int position,
				  const ValueType *type, size_t parent_bytes)
{
	Property property = {.name = bytes_of_string(name), .position = position, .type = type};
	size_t path_bytes = parent_bytes + property.name.len;

	check_stack_depth();
	if (path_bytes > MAX_PATH_BYTES || datastore_is_reserved(property.name))
		ereport(
			ERROR, errcode(ERRCODE_INVALID_NAME),
			errmsg("invalid Datastore property name for column \"%s\" of table \"%s\"",
				   table->columns[column].name, table->name),
			errdetail("A name has at most %d bytes, and may not have two underscores at both ends.",
					  MAX_PATH_BYTES),
			parent_bytes == 0 ? errhint("Give another name in option \"column_name\".")
							  : errhint("Rename field \"%s\" of the column's type.",
										utf8_to_server(property.name)));

	while (type->kind == KIND_ARRAY)
		type = type->element;
	if (type->kind == KIND_COMPOSITE)
	{
		Property *fields = palloc(sizeof(Property) * type->field_count);

		for (int i = 0; i < type->field_count; i++)
			fields[i] = describe_property(table, column, server_to_utf8(type->fields[i].name), i,
										  &type->fields[i].type, path_bytes + 1);
		qsort(fields, type->field_count, sizeof(Property), datastore_compare_properties);
		property.fields = (PropertyList){type->field_count, fields};
	}
	return property;
}

bool
datastore_mentions_custom_strategy(List *options)
{
	ListCell *cell;

	foreach (cell, options)
	{
		DefElem *option = lfirst_node(DefElem, cell);

		if (strcmp(option->defname, "index_strategy") == 0 &&
			strcmp(defGetString(option), "custom") == 0)
			return true;
	}
	return false;
}

/* One flag for each column. */
static bool *
choose_indexed_columns(const TableDesc *table, List *options, bool custom)
{
	List *names = option_column_list(options, "indexed_columns");
	bool *indexed = palloc(sizeof(bool) * table->column_count);
	ListCell *cell;

	if (names == NIL ? custom : !datastore_mentions_custom_strategy(options))
		ereport(ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
				errmsg("table \"%s\" lacks option \"%s\"", table->name,
					   custom ? "indexed_columns" : "index_strategy"),
				errhint("Set \"index_strategy\" to 'custom' and \"indexed_columns\" together."));

	memset(indexed, !custom && !option_is(options, "index_strategy", "none"),
		   sizeof(bool) * table->column_count);
	if (!custom)
		return indexed;
	foreach (cell, names)
	{
		const char *name = lfirst(cell);
		int column = table_find_column(table, name);

		if (column < 0)
			option_invalid(
				"indexed_columns", name,
				psprintf(
					"Give columns of table \"%s\". As in SQL, a name with capitals needs double quotes.",
					table->name));
		indexed[column] = true;
	}
	return indexed;
}

static void
require_type(const TableDesc *table, const Column *column, bool fits, const char *remote_type,
			 const char *types)
{
	if (!fits)
		ereport(ERROR, errcode(ERRCODE_FDW_INVALID_DATA_TYPE),
				errmsg("column \"%s\" of table \"%s\" cannot be stored with remote_type '%s'",
					   column->name, table->name, remote_type),
				errdetail("That takes %s, or an array of such values.", types),
				errhint("Change the column's type or its options."));
}

/* The level of a key whose identifier is a value of this type. */
static const KeyLevel *
describe_target(const char *kind, const ValueType *type)
{
	static int only_column = 0;
	KeyLevel *level = palloc(sizeof(KeyLevel));
	Column *column = palloc0(sizeof(Column));

	column->type = *type;
	*level = datastore_key_level(
		server_to_utf8(kind), &(TableDesc){.column_count = 1, .columns = column}, &only_column, 1);
	return level;
}

static void
choose_representation(const TableDesc *table, const Column *column, Property *property)
{
	const char *kind = option_text(column->options, "key_kind", NULL);
	const char *name = option_text(column->options, "remote_type", kind != NULL ? "key" : "");
	const ValueType *type = column->type.kind == KIND_ARRAY ? column->type.element : &column->type;

	if (strcmp(name, "string") == 0)
		property->representation = AS_STRING;
	else if (strcmp(name, "key") == 0)
	{
		require_type(table, column,
					 kind != NULL ? value_kind_form(type->kind) != VALUE_LIST
								  : type->kind == KIND_TEXT,
					 name, "a key literal as text, or with option \"key_kind\" an id or name");
		property->representation = AS_KEY;
		property->target = kind != NULL ? describe_target(kind, type) : NULL;
	}
	else if (strcmp(name, "geo_point") == 0)
	{
		require_type(table, column, strcmp(type->name, "point") == 0, name, "type point");
		property->representation = AS_GEO_POINT;
	}
	else if (strcmp(name, "entity") == 0 && type->kind != KIND_COMPOSITE)
	{
		require_type(table, column, type->kind == KIND_JSONB, name, "jsonb or a composite type");
		property->representation = AS_JSON_ENTITY;
	}
}

void
datastore_describe_properties(const Destination *destination, Datastore *store)
{
	const TableDesc *table = destination->table;
	PropertyList *list = &store->properties;
	bool *indexed;

	store->must_index = option_is(destination->options, "index_strategy", "custom");
	indexed = choose_indexed_columns(table, destination->options, store->must_index);
	list->items = palloc(sizeof(Property) * table->column_count);
	for (int i = 0; i < table->column_count; i++)
	{
		const ValueType *type = &table->columns[i].type;
		Property *property = &list->items[list->count];

		if (table_is_key_column(table, i))
			continue;
		*property = describe_property(table, i, destination->column_names[i], i, type, 0);
		property->indexed = indexed[i];
		choose_representation(table, &table->columns[i], property);
		store->indexed_scalars += indexed[i] && (property->representation == AS_STRING ||
												 value_kind_form(type->kind) != VALUE_LIST);
		list->count++;
	}
	qsort(list->items, list->count, sizeof(Property), datastore_compare_properties);
}

static void
write_quoted_path(StringInfo out, Bytes name)
{
	int start = wire_begin(out, MASK_PATHS);

	appendStringInfoChar(out, '`');
	for (size_t i = 0; i < name.len; i++)
	{
		if (name.data[i] == '`' || name.data[i] == '\\')
			appendStringInfoChar(out, '\\');
		appendStringInfoChar(out, name.data[i]);
	}
	appendStringInfoChar(out, '`');
	wire_end(out, start);
}

Bytes
datastore_mask(const Datastore *store, const bool *wanted)
{
	StringInfoData mask;

	/* An empty mask would write nothing, not even the entity of a table with only key columns. */
	initStringInfo(&mask);
	wire_write_bytes(&mask, MASK_PATHS, bytes_of_string("__key__"));
	for (int i = 0; i < store->properties.count; i++)
	{
		const Property *property = &store->properties.items[i];

		if (wanted != NULL && !wanted[property->position])
			continue;
		if (datastore_is_identifier(property->name))
			wire_write_bytes(&mask, MASK_PATHS, property->name);
		else if (wanted == NULL)
			write_quoted_path(&mask, property->name);
		else
		{
			/* The API does not document the quoting, and a read that missed would give NULL. */
			return bytes_make(NULL, 0);
		}
	}
	return bytes_of_buffer(&mask);
}
