/*
 * outline.c
 *	  A table's size, and keys that divide it evenly, from SampleRowKeys.
 */
#include "postgres.h"

#include "sinks/bigtable/bigtable.h"
#include "transport/rpc.h"

/* Reading from each takes a call. */
#define MAX_STRETCHES 100

/* From proto/google/bigtable/data.proto. */
enum
{
	REQUEST_TABLE_NAME = 1,
	REQUEST_APP_PROFILE_ID = 2,
	RESPONSE_ROW_KEY = 1,
	RESPONSE_OFFSET_BYTES = 2
};

static void
divide(TableOutline *outline, const Bytes *keys, int key_count)
{
	outline->stretch_count = Min(key_count + 1, MAX_STRETCHES);
	outline->stretches = palloc0(sizeof(KeyRange) * outline->stretch_count);
	for (int i = 1; i < outline->stretch_count; i++)
	{
		Bytes key = keys[(int64) i * (key_count + 1) / outline->stretch_count - 1];

		outline->stretches[i - 1].end = (KeyBound){key, false};
		outline->stretches[i].start = (KeyBound){key, true};
	}
}

TableOutline
bigtable_outline(const Destination *destination)
{
	const Bigtable *bigtable = destination->state;
	RpcCall *call = rpc_start(&destination->endpoint, BIGTABLE_DATA_METHOD("SampleRowKeys"),
							  bigtable->data_routing, destination->endpoint.timeout_ms);
	StringInfo request = makeStringInfo();
	StringInfo keys = makeStringInfo();
	TableOutline outline = {0};
	Bytes last = {0};
	Bytes response;
	WireField field;

	wire_write_bytes(request, REQUEST_TABLE_NAME, bytes_of_string(bigtable->table_path));
	wire_write_bytes(request, REQUEST_APP_PROFILE_ID, bytes_of_string(bigtable->app_profile_id));
	rpc_send(call, bytes_of_buffer(request), true);
	while (rpc_next(call, &response, 0))
	{
		while (wire_read_field(&response, &field))
		{
			if (field.number == RESPONSE_OFFSET_BYTES)
				outline.bytes = Max(outline.bytes, field.integer);

			/* The end of the table is an empty key. */
			if (field.number == RESPONSE_ROW_KEY && bytes_compare(field.bytes, last) > 0)
			{
				last = bytes_copy(field.bytes);
				appendBinaryStringInfoNT(keys, (char *) &last, sizeof(Bytes));
			}
		}
	}

	/* A scan can tell what it is that is missing. */
	if (rpc_status(call)->code != STATUS_CODE_OK && rpc_status(call)->code != STATUS_CODE_NOT_FOUND)
		status_raise(rpc_status(call), "measure Bigtable table \"%s\"", destination->address);
	divide(&outline, (const Bytes *) keys->data, keys->len / (int) sizeof(Bytes));
	return outline;
}
