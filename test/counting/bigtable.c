/* Bigtable: counts the entries of MutateRows, and remembers tables and their families. */
#include <stdio.h>
#include <string.h>

#include "counting.h"

#define DATA "/google.bigtable.v2.Bigtable/"
#define ADMIN "/google.bigtable.admin.v2.BigtableTableAdmin/"

int64_t bigtable_rows;

/* By table name and then by family name, the bytes of a ColumnFamily. */
static json_t *tables;

static Buffer sample_entry;

static json_t *
find_table(Slice name)
{
	if (tables == NULL)
		tables = json_object();
	return json_object_getn(tables, (const char *) name.data, name.length);
}

static void
set_family(json_t *table, Slice name, Slice family)
{
	const char *bytes = family.length > 0 ? (const char *) family.data : "";

	json_object_setn_new(table, (const char *) name.data, name.length,
						 json_stringn_nocheck(bytes, family.length));
}

static Status
describe_table(Buffer *reply, Slice name)
{
	json_t *table = find_table(name);

	if (table == NULL)
		return STATUS_NOT_FOUND;
	put_bytes(reply, 1, name);
	for (void *at = json_object_iter(table); at != NULL; at = json_object_iter_next(table, at))
	{
		const json_t *family = json_object_iter_value(at);
		size_t column_families = begin_message(reply, 3);

		put_bytes(reply, 1, text_slice(json_object_iter_key(at)));
		put_bytes(reply, 2,
				  (Slice){(const uint8_t *) json_string_value(family), json_string_length(family)});
		end_message(reply, column_families);
	}
	return STATUS_OK;
}

static Status
get_table(Exchange exchange)
{
	return describe_table(exchange.reply, get_bytes(exchange.request, 1));
}

static Status
create_table(Exchange exchange)
{
	Slice parent = get_bytes(exchange.request, 1);
	Slice table_id = get_bytes(exchange.request, 2);
	Slice definition = get_bytes(exchange.request, 3);
	Status status = STATUS_ALREADY_EXISTS;
	Buffer name = {0};

	buffer_append(&name, parent.data, parent.length);
	buffer_printf(&name, "/tables/");
	buffer_append(&name, table_id.data, table_id.length);
	if (find_table(buffer_slice(&name)) == NULL)
	{
		json_t *table = json_object();
		Slice family;

		while (next_bytes(&definition, 3, &family))
			set_family(table, get_bytes(family, 1), get_bytes(family, 2));
		json_object_setn_new(tables, (const char *) name.data, name.length, table);
		status = describe_table(exchange.reply, buffer_slice(&name));
	}
	buffer_free(&name);
	return status;
}

static Status
modify_column_families(Exchange exchange)
{
	Slice name = get_bytes(exchange.request, 1);
	json_t *table = find_table(name);
	Slice modification;

	while (table != NULL && next_bytes(&exchange.request, 2, &modification))
	{
		Slice id = get_bytes(modification, 1);
		Field create = last_field(modification, 2);
		bool drop = last_field(modification, 4).integer;

		if (drop)
			json_object_deln(table, (const char *) id.data, id.length);
		else
			set_family(table, id, create.number ? create.bytes : get_bytes(modification, 3));
	}
	return describe_table(exchange.reply, name);
}

static Status
mutate_rows(Exchange exchange)
{
	int64_t count = 0;
	Slice entry;

	while (next_bytes(&exchange.request, 2, &entry))
	{
		size_t result = begin_message(exchange.reply, 1);

		if (count == 0 && stocked_rows() == 0)
		{
			sample_entry.length = 0;
			buffer_append(&sample_entry, entry.data, entry.length);
		}
		put_integer(exchange.reply, 1, count++);  /* index */
		put_bytes(exchange.reply, 2, (Slice){0}); /* status: OK */
		end_message(exchange.reply, result);
	}
	if (!wire_malformed)
		bigtable_rows += count;
	return STATUS_OK;
}

static void
put_wrapped(Buffer *message, int number, Slice value)
{
	size_t wrapper = begin_message(message, number);

	put_bytes(message, 1, value);
	end_message(message, wrapper);
}

/* A chunk for each cell that the sample sets, of which the first has the key. */
static void
put_row(Buffer *reply, Slice key)
{
	Slice entry = buffer_slice(&sample_entry);
	Slice mutation;

	for (bool is_first = true; next_bytes(&entry, 2, &mutation); is_first = false)
	{
		Slice cell = get_bytes(mutation, 1);
		size_t chunk = begin_message(reply, 1);

		if (is_first)
		{
			put_bytes(reply, 1, key);
			put_wrapped(reply, 2, get_bytes(cell, 1)); /* family_name */
		}
		put_wrapped(reply, 3, get_bytes(cell, 2));			/* qualifier */
		put_integer(reply, 4, last_field(cell, 3).integer); /* timestamp_micros */
		put_bytes(reply, 6, get_bytes(cell, 4));			/* value */
		if (entry.length == 0)
			put_integer(reply, 9, true); /* commit_row */
		end_message(reply, chunk);
	}
}

/* The rows differ only in their keys, so all but the first are copies. */
static void
put_stocked_rows(Buffer *reply, int64_t *next, int64_t count)
{
	char key[24];
	int key_length = snprintf(key, sizeof(key), "%lld", (long long) (FIRST_KEY + *next));
	Buffer row = {0};
	uint8_t *digits;

	put_row(&row, text_slice(key));
	if (row.length == 0)
		return;
	digits = memmem(row.data, row.length, key, key_length);
	for (; *next < count && reply->length < READ_REPLY_BYTES; ++*next)
	{
		buffer_append(reply, row.data, row.length);
		for (int i = key_length - 1; ++digits[i] > '9'; i--)
			digits[i] = '0';
	}
	buffer_free(&row);
}

static Status
read_rows(Exchange exchange)
{
	Slice row_set = get_bytes(exchange.request, 2);
	int64_t count = stocked_rows();
	Slice key;

	while (count > 0 && next_bytes(&row_set, 1, &key))
		put_row(exchange.reply, key);
	if (get_bytes(exchange.request, 2).length > 0)
		return STATUS_OK;
	put_stocked_rows(exchange.reply, exchange.memory, count);
	return *exchange.memory < count ? STATUS_MORE : STATUS_OK;
}

const Method bigtable_methods[] = {
	{DATA "MutateRows", mutate_rows},	 {DATA "ReadRows", read_rows},
	{DATA "PingAndWarm", reply_empty},	 {ADMIN "GetTable", get_table},
	{ADMIN "CreateTable", create_table}, {ADMIN "ModifyColumnFamilies", modify_column_families},
	{ADMIN "DropRowRange", reply_empty}, {NULL},
};
