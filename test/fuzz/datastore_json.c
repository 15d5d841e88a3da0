/*
 * datastore_json.c
 *	  The target for a jsonb value that is stored as an embedded entity.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "utils/builtins.h"

#include "parsers.h"
#include "sinks/datastore/datastore.h"

static Column columns[] = {{"k", 1, {KIND_INT64, "bigint"}}, {"j", 2, {KIND_JSONB, "jsonb"}}};
static const char *const options[][3] = {
	{"key_columns", "k"}, {"remote_type", "entity", "j"}, {NULL}};

static Datum
jsonb_of(Bytes text)
{
	pg_verifymbstr(text.data, (int) text.len, false);
	return DirectFunctionCall1(jsonb_in, CStringGetDatum(bytes_copy(text).data));
}

/* JSON text.  Gives the entity, or nothing.  What is taken must read back as an equal value. */
void
parse_json_entity(Bytes input, StringInfo out)
{
	static Destination *destination;
	Datum json = jsonb_of(input);
	Value row[] = {value_integer(1), value_text(bytes_of_string(
										 DatumGetCString(DirectFunctionCall1(jsonb_out, json))))};
	Change change = {.row = row};
	StringInfoData key;
	StringInfoData mutations;
	Refusal refusal;
	Bytes entity;

	if (destination == NULL)
		destination = open_table(&datastore_sink, columns, lengthof(columns), options);
	initStringInfo(&key);
	initStringInfo(&mutations);
	REQUIRE(datastore_encode_key(destination, row, &key, &refusal));
	change.key = bytes_of_buffer(&key);
	if (!datastore_encode_change(destination, &change, &mutations, &refusal))
		return;

	entity = datastore_field(bytes_of_buffer(&mutations), COMMIT_MUTATIONS).bytes;
	entity = datastore_field(entity, MUTATION_UPSERT).bytes;
	datastore_decode_entity(destination, entity, (bool[]){true, true}, row);
	REQUIRE(DatumGetBool(DirectFunctionCall2(jsonb_eq, json, jsonb_of(row[1].bytes))));
	wire_write_raw(out, entity);
}
