/*
 * key.c
 *	  Key columns to an entity's key, and back.
 *
 * One integer column gives a numeric id.  Ids must be positive, so zero and negative numbers become
 * names.  Any other key is the name that text_key.h makes of it.  Ancestors' columns follow
 * the same rules.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "sinks/datastore/datastore.h"
#include "sinks/destination.h"
#include "sinks/text_key.h"

#define NAME_ESCAPE '\\'
#define MAX_KEY_BYTES (6 * 1024)

/*
 * A name may not be empty or reserved, so a backslash goes before such a text.  Texts that look
 * like the result get one too, which keeps all of them distinct and leaves every other text alone.
 */
static bool
needs_escape(Bytes text)
{
	while (text.len > 0 && text.data[0] == NAME_ESCAPE)
		wire_read_raw(&text, 1);
	return text.len == 0 || datastore_is_reserved(text);
}

static bool
write_name(const TableDesc *table, const Value *row, StringInfo out, Refusal *refusal)
{
	int start = wire_begin(out, PATH_NAME);

	text_key_append(out, table, row, KEY_DELIMITER);
	if (unlikely(needs_escape(bytes_make(out->data + start, out->len - start))))
	{
		wire_reserve(out, 1);
		memmove(out->data + start + 1, out->data + start, out->len++ - start);
		out->data[start] = NAME_ESCAPE;
	}
	if (out->len - start > MAX_NAME_BYTES)
		return refuse(
			refusal, table->key_count == 1 ? table->key[0] : -1, ERRCODE_PROGRAM_LIMIT_EXCEEDED,
			"Shorten the key, or choose other \"key_columns\".",
			"The key has %d bytes, and Datastore allows %d.", out->len - start, MAX_NAME_BYTES);
	wire_end(out, start);
	return true;
}

bool
datastore_encode_level(const KeyLevel *level, const Value *row, StringInfo out, Refusal *refusal)
{
	const Value *first = &row[level->parts.key[0]];
	int element = wire_begin(out, KEY_PATH);

	wire_write_bytes(out, PATH_KIND, level->kind);
	if (level->is_numeric && first->integer > 0)
		wire_write_varint(out, PATH_ID, first->integer);
	else if (!write_name(&level->parts, row, out, refusal))
		return false;
	wire_end(out, element);
	return true;
}

static bool
encode_parent(const Datastore *store, const Value *row, StringInfo out, Refusal *refusal)
{
	wire_write_raw(out, store->ancestor);
	for (const KeyLevel *level = store->levels; level < datastore_own_level(store); level++)
	{
		if (!datastore_encode_level(level, row, out, refusal))
			return false;
	}
	return true;
}

bool
datastore_check_path(const Datastore *store, Bytes path, int column, Refusal *refusal)
{
	size_t size = KEY_OVERHEAD + store->place.namespace_id.len + 1 + path_size(path);

	return (size <= MAX_KEY_BYTES && wire_count_fields(path, KEY_PATH) <= MAX_PATH_DEPTH) ||
		   refuse(refusal, column, ERRCODE_PROGRAM_LIMIT_EXCEEDED, "Shorten the key.",
				  "Datastore allows a key %d bytes and %d kinds, ancestors included.",
				  MAX_KEY_BYTES, MAX_PATH_DEPTH);
}

static const char *
describe_partition(Partition partition)
{
	return psprintf("project \"%s\", database \"%s\" and namespace \"%s\"",
					remote_text(partition.project), remote_text(partition.database),
					remote_text(partition.namespace_id));
}

static bool
parse_key_text(const Datastore *store, const Value *row, StringInfo out, Refusal *refusal)
{
	const KeyLevel *own = datastore_own_level(store);
	int column = own->parts.key[0];
	int start = out->len;
	Partition partition = store->place;
	const char *problem = store->key_type == KEY_TYPE_LITERAL
							  ? key_literal_parse(row[column].bytes, out)
							  : key_urlsafe_parse(row[column].bytes, &partition, out);
	Bytes kind;

	if (problem != NULL)
		return refuse(refusal, column, ERRCODE_INVALID_TEXT_REPRESENTATION,
					  "Correct the key, or option \"key_type\".", "%s", problem);
	if (!partition_equal(partition, store->place))
		return refuse(refusal, column, ERRCODE_INVALID_PARAMETER_VALUE,
					  "Correct the key, or write it to a table with those options.",
					  "The key is of %s, and the table of %s.", describe_partition(partition),
					  describe_partition(store->place));
	kind = path_last(bytes_make(out->data + start, out->len - start)).kind;
	return bytes_equal(kind, own->kind) ||
		   refuse(refusal, column, ERRCODE_INVALID_PARAMETER_VALUE,
				  "Correct the key, or option \"table_name\". Letter case matters in a kind.",
				  "The key is of kind \"%s\", and the table of kind \"%s\".", remote_text(kind),
				  remote_text(own->kind));
}

bool
datastore_encode_key(Destination *destination, const Value *row, StringInfo out, Refusal *refusal)
{
	const Datastore *store = destination->state;
	int start = out->len;

	if (likely(store->has_root_keys))
		return datastore_encode_level(store->levels, row, out, refusal);
	if (store->key_type >= KEY_TYPE_LITERAL
			? !parse_key_text(store, row, out, refusal)
			: !encode_parent(store, row, out, refusal) ||
				  !datastore_encode_level(datastore_own_level(store), row, out, refusal))
		return false;
	return datastore_check_path(store, bytes_make(out->data + start, out->len - start), -1,
								refusal);
}

void
datastore_write_key(StringInfo out, uint32 number, Bytes partition, Bytes path)
{
	int key = wire_begin(out, number);

	wire_write_bytes(out, KEY_PARTITION, partition);
	wire_write_raw(out, path);
	wire_end(out, key);
}

/* A row whose key is wrong is left as it is, to be refused. */
bool
datastore_settle_key(Destination *destination, Value *row, bool is_insert)
{
	const Datastore *store = destination->state;
	Value *settled = &row[destination->settled_column];
	Value given = *settled;
	StringInfoData path;
	Refusal refusal;

	initStringInfo(&path);
	if (store->key_type != KEY_TYPE_AUTO)
	{
		if (!destination_encode_key(destination, row, &path, &refusal))
			return false;
		datastore_decode_key(destination, bytes_of_buffer(&path), row);
		return !bytes_equal(settled->bytes, given.bytes);
	}
	if (!is_insert || given.form != VALUE_NULL)
		return false;

	/* Any id shows whether the ancestors will do. */
	*settled = value_integer(1);
	if (destination_encode_key(destination, row, &path, &refusal))
	{
		resetStringInfo(&path);
		encode_parent(store, row, &path, &refusal);
		*settled = value_integer(datastore_allocate_id(destination, bytes_of_buffer(&path)));
		return true;
	}
	*settled = given;
	return false;
}

/* Only the very text that such a key is given, or two entities could read as one row. */
bool
datastore_parse_numeric_name(Bytes name, Value *value)
{
	char text[MAXINT8LEN + 1];

	*value = value_integer(strtoi64(bytes_copy(name).data, NULL, 10));
	return value->integer <= 0 &&
		   bytes_equal(name, bytes_make(text, pg_lltoa(value->integer, text)));
}

bool
datastore_decode_level(const KeyLevel *level, Bytes *path, Value *row)
{
	Value *first = &row[level->parts.key[0]];
	PathElement element;

	if (!path_next(path, &element) || !bytes_equal(element.kind, level->kind))
		return false;
	if (element.name.len == 0)
	{
		*first = value_integer(element.id);
		return level->is_numeric && element.id > 0;
	}
	if (level->is_numeric)
		return datastore_parse_numeric_name(element.name, first);
	if (needs_escape(element.name) && *wire_read_raw(&element.name, 1).data != NAME_ESCAPE)
		return false;
	return text_key_parse(element.name, &level->parts, row, KEY_DELIMITER);
}

static bool
decode_levels(const Datastore *store, Bytes path, Value *row)
{
	PathElement extra;

	if (!path_skip_ancestor(&path, store->ancestor))
		return false;
	for (int i = 0; i < store->level_count; i++)
	{
		if (!datastore_decode_level(&store->levels[i], &path, row))
			return false;
	}
	return !path_next(&path, &extra);
}

static bool
print_key_text(const Datastore *store, Bytes path, Value *row)
{
	StringInfoData text;

	initStringInfo(&text);
	if (store->key_type == KEY_TYPE_URLSAFE)
		key_urlsafe_print(store->place, path, &text);
	else if (!key_literal_print(path, &text))
		return false;
	row[store->levels->parts.key[0]] = value_text(bytes_of_buffer(&text));
	return true;
}

static const char *
describe_expected_key(const Datastore *store)
{
	const KeyLevel *own = datastore_own_level(store);
	const char *ancestors = store->has_root_keys ? "without ancestors"
												 : "with just the ancestors that its options give";

	if (store->key_type == KEY_TYPE_LITERAL)
		return "that a key literal can spell, so without quotes, backticks or commas";
	if (own->is_numeric)
		return psprintf(
			"%s, whose identifier is a positive numeric id, or zero or a negative number as a name",
			ancestors);
	if (own->parts.key_count == 1)
		return psprintf("%s, whose identifier is a name", ancestors);
	return psprintf("%s, whose identifier is a name of %d parts joined by \"#\"", ancestors,
					own->parts.key_count);
}

void
datastore_decode_key(const Destination *destination, Bytes key, Value *row)
{
	const Datastore *store = destination->state;

	if (store->key_type >= KEY_TYPE_LITERAL ? print_key_text(store, key, row)
											: decode_levels(store, key, row))
		return;
	ereport(
		ERROR, errcode(ERRCODE_FDW_INVALID_DATA_TYPE),
		errmsg("cannot read the key of Datastore entity %s into table \"%s\"",
			   key_literal_for_message(key), destination->table->name),
		errdetail("The table needs a key %s.", describe_expected_key(store)),
		errhint(
			"Make \"key_columns\" and their types match the keys of the kind. A text column with key_type 'urlsafe' can read any key."));
}
