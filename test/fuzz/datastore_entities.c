/*
 * datastore_entities.c
 *	  The target for Datastore's other key types, and for properties with option remote_type.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "change/text.h"
#include "parsers.h"
#include "sinks/datastore/datastore.h"
#include "sinks/destination.h"

extern const Sink datastore_sink;

static const Column columns[] = {
	{"k", 1, {KIND_TEXT, "text"}},		 {"parent", 2, {KIND_INT64, "bigint"}},
	{"literal", 3, {KIND_TEXT, "text"}}, {"account", 4, {KIND_INT64, "bigint"}},
	{"place", 5, {KIND_TEXT, "point"}},	 {"json", 6, {KIND_JSONB, "jsonb"}},
};
static const char *const column_options[lengthof(columns)][2] = {
	[2] = {"remote_type", "key"},
	[3] = {"key_kind", "Account"},
	[4] = {"remote_type", "geo_point"},
	[5] = {"remote_type", "entity"},
};

/* The input's first byte chooses one of these, as in datastore_keys.py. */
static const char *const keys[][2] = {
	{"ancestor_columns", "Parent:parent"}, {"key_type", "literal"}, {"key_type", "urlsafe"}};

static Destination *
open_table(const char *option, const char *value)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	Connection connection = {.sink = &datastore_sink, .server_name = "server"};
	TableDesc *table = palloc(sizeof(TableDesc));
	Destination *destination;

	*table = (TableDesc){"public", "t", lengthof(columns),
						 memcpy(palloc(sizeof(columns)), columns, sizeof(columns))};
	for (size_t i = 0; i < lengthof(columns); i++)
	{
		if (column_options[i][0] != NULL)
			table->columns[i].options =
				list_make1(option_make(column_options[i][0], column_options[i][1]));
	}
	table_apply_options(table, &connection,
						list_make3(option_make("project_id", "p"), option_make("key_columns", "k"),
								   option_make(option, value)));
	destination = destination_open(&connection, table);
	MemoryContextSwitchTo(caller);
	return destination;
}

/* An entity, as JSON.  If its key can be written again, that must be the same key. */
void
parse_typed_entity(Bytes input, StringInfo out)
{
	static Destination *opened[lengthof(keys)];
	size_t choice = (uint8) *wire_read_raw(&input, 1).data % lengthof(keys);
	Bytes key = datastore_field(input, ENTITY_KEY).bytes;
	bool wanted[lengthof(columns)];
	Value row[lengthof(columns)];
	StringInfoData again;
	Refusal refusal;

	if (opened[choice] == NULL)
		opened[choice] = open_table(keys[choice][0], keys[choice][1]);
	memset(wanted, true, sizeof(wanted));
	datastore_decode_entity(opened[choice], input, wanted, row);
	initStringInfo(&again);
	REQUIRE(!datastore_encode_key(opened[choice], row, &again, &refusal) ||
			path_skip_ancestor(&key, bytes_of_buffer(&again)));
	row_append_json(out, columns, lengthof(columns), row);
}
