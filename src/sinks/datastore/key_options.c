/*
 * key_options.c
 *	  How a table's keys are made, by its options.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/varlena.h"

#include "sinks/datastore/datastore.h"

#define ANCESTOR_COLUMNS_RULE \
	"Give pairs of a kind and a column, root first, as in 'Account:account_id, Order:order_id'."

const char *const datastore_key_types[] = {
	[KEY_TYPE_NAME] = "name",
	[KEY_TYPE_AUTO] = "auto",
	[KEY_TYPE_LITERAL] = "literal",
	[KEY_TYPE_URLSAFE] = "urlsafe",
	NULL,
};

static KeyType
key_type_of(List *options)
{
	KeyType type = KEY_TYPE_URLSAFE;

	while (type != KEY_TYPE_NAME && !option_is(options, "key_type", datastore_key_types[type]))
		type--;
	return type;
}

static Bytes
parse_ancestor(const char *value)
{
	StringInfoData path;
	const char *problem;

	initStringInfo(&path);
	if (*value != '\0' &&
		(problem = key_literal_parse(bytes_of_string(server_to_utf8(value)), &path)) != NULL)
		option_invalid("ancestor", value, problem);
	return bytes_of_buffer(&path);
}

/* Returns the columns' names, and adds their kinds as UTF-8 to the other list. */
static List *
parse_ancestor_columns(const char *value, List **kinds)
{
	List *columns = NIL;

	for (const char *rest = value; *rest != '\0';)
	{
		size_t length = strcspn(rest, ":,");
		Bytes kind = bytes_trim(bytes_of_string(server_to_utf8(pnstrdup(rest, length))));
		const char *column = rest + length + 1;
		bool is_quoted = false;
		List *names;

		if (rest[length] != ':' || !datastore_is_valid_name(kind))
			option_invalid("ancestor_columns", value, ANCESTOR_COLUMNS_RULE);
		for (rest = column; *rest != '\0' && (is_quoted || *rest != ','); rest++)
			is_quoted ^= *rest == '"';
		if (!SplitIdentifierString(pnstrdup(column, rest - column), ',', &names) || names == NIL)
			option_invalid("ancestor_columns", value, ANCESTOR_COLUMNS_RULE);
		*kinds = lappend(*kinds, unconstify(char *, bytes_copy(kind).data));
		columns = lappend(columns, linitial(names));
		rest += *rest == ',';
	}
	return columns;
}

List *
datastore_implied_key_columns(List *options)
{
	List *kinds = NIL;

	return parse_ancestor_columns(option_text(options, "ancestor_columns", ""), &kinds);
}

char *
datastore_rename_ancestors(const char *value, List *renames)
{
	List *kinds = NIL;
	List *columns = parse_ancestor_columns(value, &kinds);
	StringInfoData pairs;
	bool renamed = false;

	initStringInfo(&pairs);
	for (int i = 0; i < list_length(columns); i++)
	{
		const char *name = option_text(renames, list_nth(columns, i), list_nth(columns, i));

		appendStringInfo(&pairs, "%s%s:%s", i > 0 ? ", " : "",
						 utf8_to_server(bytes_of_string(list_nth(kinds, i))),
						 quote_identifier(name));
		renamed |= name != list_nth(columns, i);
	}
	return renamed ? pairs.data : NULL;
}

bool
datastore_allocates_keys(List *options)
{
	return key_type_of(options) == KEY_TYPE_AUTO;
}

void
datastore_check_key_options(List *options)
{
	const char *ancestor = NULL;

	if (datastore_implied_key_columns(options) != NIL)
		ancestor = "ancestor_columns";
	if (parse_ancestor(option_text(options, "ancestor", "")).len > 0)
		ancestor = "ancestor";
	if (ancestor != NULL && key_type_of(options) >= KEY_TYPE_LITERAL)
		options_conflict(options, "key_type", ancestor, "Such a key names its own ancestors.");
}

KeyLevel
datastore_key_level(const char *kind, const TableDesc *table, int *columns, int count)
{
	const Column *first = &table->columns[columns[0]];
	KeyLevel level = {.kind = bytes_of_string(kind), .parts = *table};

	level.parts.key = columns;
	level.parts.key_count = count;
	level.is_numeric = count == 1 && datastore_value_field(first->type.kind) == DATASTORE_INTEGER &&
					   !option_is(first->options, "remote_type", "string");
	return level;
}

static gcsink_noreturn void
raise_unfit_key(const TableDesc *table, const char *detail, const char *hint)
{
	ereport(ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
			errmsg("the key of table \"%s\" does not suit its options", table->name),
			errdetail_internal("%s", detail), errhint("%s", hint));
}

static void
check_own_level(const Datastore *store, const TableDesc *parts)
{
	const KeyLevel *own = datastore_own_level(store);
	ValueKind kind = parts->columns[parts->key[0]].type.kind;

	if (store->key_type == KEY_TYPE_AUTO && (!own->is_numeric || kind != KIND_INT64))
		raise_unfit_key(parts, "With key_type 'auto', the id goes in one column of type bigint.",
						"Name such a column in option \"key_columns\", or drop that option.");
	if (store->key_type >= KEY_TYPE_LITERAL && (parts->key_count > 1 || kind != KIND_TEXT))
		raise_unfit_key(parts,
						psprintf("With key_type '%s', the key is one column of type text.",
								 datastore_key_types[store->key_type]),
						"Name such a column in option \"key_columns\".");
}

static void
check_key_column(const TableDesc *table, const Column *column)
{
	if (option_text(column->options, "key_kind", NULL) != NULL ||
		strcmp(option_text(column->options, "remote_type", "string"), "string") != 0)
		raise_unfit_key(table,
						psprintf("Column \"%s\" is part of the key, not a property.", column->name),
						"Drop its option \"remote_type\" or \"key_kind\".");
}

/* Empty for the default layout. */
static const char *
describe_layout(const Datastore *store)
{
	StringInfoData text;

	initStringInfo(&text);
	if (store->key_type >= KEY_TYPE_LITERAL)
		appendStringInfoString(&text, datastore_key_types[store->key_type]);
	if (store->ancestor.len > 0)
		key_literal_print(store->ancestor, &text);
	for (const KeyLevel *level = store->levels; level < datastore_own_level(store); level++)
		appendStringInfo(&text, "%s:", level->kind.data);
	return utf8_to_server(bytes_of_buffer(&text));
}

void
datastore_describe_keys(Destination *destination, Datastore *store)
{
	const TableDesc *table = destination->table;
	List *kinds = NIL;
	List *names =
		parse_ancestor_columns(option_text(destination->options, "ancestor_columns", ""), &kinds);
	int *columns = palloc(sizeof(int) * (list_length(names) + table->key_count));
	List *taken = NIL;
	int own_count = 0;
	int *own = columns + list_length(names);

	store->key_type = key_type_of(destination->options);
	store->ancestor = parse_ancestor(option_text(destination->options, "ancestor", ""));
	store->level_count = list_length(names) + 1;
	store->levels = palloc(sizeof(KeyLevel) * store->level_count);
	for (int i = 0; i < list_length(names); i++)
	{
		columns[i] = table_find_column(table, list_nth(names, i));
		store->levels[i] = datastore_key_level(list_nth(kinds, i), table, &columns[i], 1);
		taken = list_append_unique_int(taken, columns[i]);
	}
	for (int i = 0; i < table->key_count; i++)
	{
		check_key_column(table, &table->columns[table->key[i]]);
		if (!list_member_int(taken, table->key[i]))
			own[own_count++] = table->key[i];
	}
	if (own_count == 0 || list_length(taken) < list_length(names))
		raise_unfit_key(table, "Each ancestor, and the entity itself, needs a column of its own.",
						"Correct option \"key_columns\" or \"ancestor_columns\".");
	store->levels[store->level_count - 1] =
		datastore_key_level(destination->table_name, table, own, own_count);
	check_own_level(store, &datastore_own_level(store)->parts);

	store->has_root_keys =
		store->key_type < KEY_TYPE_LITERAL && store->ancestor.len == 0 && names == NIL;
	destination->key_layout = describe_layout(store);
	if (store->key_type != KEY_TYPE_NAME)
		destination->settled_column = own[0];
}
