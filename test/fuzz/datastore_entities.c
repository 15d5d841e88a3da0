/*
 * datastore_entities.c
 *	  The target for Datastore's other key types, and for properties with option remote_type.
 */
#include "postgres.h"

#include "change/text.h"
#include "parsers.h"
#include "sinks/datastore/datastore.h"

static const Column columns[] = {
	{"k", 1, {KIND_TEXT, "text"}},		 {"parent", 2, {KIND_INT64, "bigint"}},
	{"literal", 3, {KIND_TEXT, "text"}}, {"account", 4, {KIND_INT64, "bigint"}},
	{"place", 5, {KIND_TEXT, "point"}},	 {"json", 6, {KIND_JSONB, "jsonb"}},
};

/* The input's first byte chooses one of these, as in datastore_keys.py. */
static const char *const keys[][2] = {
	{"ancestor_columns", "Parent:parent"}, {"key_type", "literal"}, {"key_type", "urlsafe"}};

static Destination *
open_keyed_by(const char *option, const char *value)
{
	const char *const options[][3] = {{option, value},
									  {"key_columns", "k"},
									  {"remote_type", "key", "literal"},
									  {"key_kind", "Account", "account"},
									  {"remote_type", "geo_point", "place"},
									  {"remote_type", "entity", "json"},
									  {NULL}};

	return open_table(&datastore_sink, columns, lengthof(columns), options);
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
		opened[choice] = open_keyed_by(keys[choice][0], keys[choice][1]);
	memset(wanted, true, sizeof(wanted));
	datastore_decode_entity(opened[choice], input, wanted, row);
	initStringInfo(&again);
	REQUIRE(!datastore_encode_key(opened[choice], row, &again, &refusal) ||
			path_skip_ancestor(&key, bytes_of_buffer(&again)));
	row_append_json(out, columns, lengthof(columns), row);
}
