/*
 * path.c
 *	  Writing and reading the parts of a Key.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "sinks/datastore/path.h"

#define SIZE_OF_ID 8

bool
datastore_is_identifier(Bytes name)
{
	for (size_t i = 0; i < name.len; i++)
	{
		unsigned char c = pg_ascii_tolower(name.data[i]);

		if (c != '_' && (c < 'a' || c > 'z') && (i == 0 || !isdigit(c)))
			return false;
	}
	return name.len > 0;
}

bool
datastore_is_valid_name(Bytes name)
{
	return name.len > 0 && name.len <= MAX_NAME_BYTES && !datastore_is_reserved(name) &&
		   pg_verify_mbstr(PG_UTF8, name.data, (int) name.len, true);
}

Bytes
partition_encode(Partition partition)
{
	StringInfoData out;

	initStringInfo(&out);
	wire_write_bytes(&out, PARTITION_PROJECT, partition.project);
	if (partition.database.len > 0)
		wire_write_bytes(&out, PARTITION_DATABASE, partition.database);
	if (partition.namespace_id.len > 0)
		wire_write_bytes(&out, PARTITION_NAMESPACE, partition.namespace_id);
	return bytes_of_buffer(&out);
}

Partition
partition_of_key(Bytes key)
{
	Bytes message = datastore_field(key, KEY_PARTITION).bytes;

	return (Partition){datastore_field(message, PARTITION_PROJECT).bytes,
					   datastore_field(message, PARTITION_DATABASE).bytes,
					   datastore_field(message, PARTITION_NAMESPACE).bytes};
}

bool
partition_equal(Partition a, Partition b)
{
	return bytes_equal(a.project, b.project) && bytes_equal(a.database, b.database) &&
		   bytes_equal(a.namespace_id, b.namespace_id);
}

/* With neither a name nor an id, the element is one that Datastore is to complete. */
void
path_append(StringInfo out, PathElement element)
{
	int start = wire_begin(out, KEY_PATH);

	wire_write_bytes(out, PATH_KIND, element.kind);
	if (element.name.len > 0)
		wire_write_bytes(out, PATH_NAME, element.name);
	else if (element.id != 0)
		wire_write_varint(out, PATH_ID, element.id);
	wire_end(out, start);
}

const char *
path_append_checked(StringInfo out, PathElement element)
{
	if (element.name.len == 0 && element.id == 0)
		return "Each kind in a key needs a name that is not empty, or an id other than 0.";
	if (!datastore_is_valid_name(element.kind) ||
		(element.name.len > 0 && !datastore_is_valid_name(element.name)))
		return "A kind or name is 1 to 1500 bytes of UTF-8, without two underscores at both ends.";
	path_append(out, element);
	return NULL;
}

bool
path_next(Bytes *path, PathElement *element)
{
	WireField field;
	WireField part;

	do
	{
		if (!wire_read_field(path, &field))
			return false;
	} while (field.number != KEY_PATH);

	*element = (PathElement){0};
	while (wire_read_field(&field.bytes, &part))
	{
		if (part.number == PATH_KIND)
			element->kind = part.bytes;
		else if (part.number == PATH_NAME) /* of a oneof's members, the last counts */
			*element = (PathElement){element->kind, .name = part.bytes};
		else if (part.number == PATH_ID)
			*element = (PathElement){element->kind, .id = (int64) part.integer};
	}
	return true;
}

PathElement
path_last(Bytes path)
{
	PathElement last = {0};

	while (path_next(&path, &last))
		;
	return last;
}

Bytes
path_parent(Bytes path)
{
	Bytes rest = path;
	size_t length = 0;
	PathElement element;

	while (path_next(&rest, &element) && rest.len > 0)
		length = path.len - rest.len;
	return bytes_make(path.data, length);
}

bool
path_skip_ancestor(Bytes *path, Bytes ancestor)
{
	PathElement expected;
	PathElement found;

	while (path_next(&ancestor, &expected))
	{
		if (!path_next(path, &found) || !bytes_equal(found.kind, expected.kind) ||
			!bytes_equal(found.name, expected.name) || found.id != expected.id)
			return false;
	}
	return true;
}

int
path_compare(Bytes a, Bytes b)
{
	for (;;)
	{
		PathElement x;
		PathElement y;
		bool has_x = path_next(&a, &x);
		bool has_y = path_next(&b, &y);
		int order;

		if (!has_x || !has_y)
			return has_x - has_y;
		if ((order = bytes_compare(x.kind, y.kind)) != 0 ||
			(order = bytes_compare(x.name, y.name)) != 0)
			return order;
		if (x.id != y.id)
			return x.id < y.id ? -1 : 1;
	}
}

Bytes
path_of_result(Bytes result)
{
	Bytes key = datastore_field(datastore_field(result, RESULT_ENTITY).bytes, ENTITY_KEY).bytes;
	StringInfoData out;
	PathElement element;
	Bytes path;

	initStringInfo(&out);
	while (path_next(&key, &element))
		path_append(&out, element);
	path = bytes_copy(bytes_of_buffer(&out));
	pfree(out.data);
	return path;
}

size_t
path_size(Bytes path)
{
	PathElement element;
	size_t size = 0;

	while (path_next(&path, &element))
		size += element.kind.len + 1 + (element.name.len > 0 ? element.name.len + 1 : SIZE_OF_ID);
	return size;
}
