/*
 * read.c
 *	  The calls that a scan makes, one for each page.
 */
#include "postgres.h"

#include "sinks/datastore/read.h"
#include "transport/retry.h"

void
datastore_raise_read(const KindRead *read, const Status *status)
{
	status_raise(status, "read Datastore kind \"%s\"", read->destination->address);
}

void
datastore_raise_bad_reply(const KindRead *read, const char *message)
{
	datastore_raise_read(read, &(Status){.code = STATUS_CODE_INTERNAL,
										 .message = message,
										 .address = read->destination->endpoint.address});
}

void
datastore_begin_read(const KindRead *read, StringInfo request, Bytes mask)
{
	resetStringInfo(request);
	wire_write_raw(request, read->store->request_header);
	if (mask.len > 0)
		wire_write_bytes(request, read->by_keys ? LOOKUP_MASK : RUN_QUERY_MASK, mask);
	if (read->read_time.len > 0)
	{
		int options = wire_begin(request, READ_OPTIONS);

		wire_write_bytes(request, READ_OPTIONS_TIME, bytes_of_buffer(&read->read_time));
		wire_end(request, options);
	}
}

void
datastore_write_selection(const KindRead *read, StringInfo query, Bytes filter)
{
	int kind = wire_begin(query, QUERY_KIND);

	wire_write_bytes(query, KIND_EXPRESSION_NAME, bytes_of_string(read->destination->table_name));
	wire_end(query, kind);
	if (filter.len > 0)
		wire_write_bytes(query, QUERY_FILTER, filter);
}

void
datastore_write_query(const KindRead *read, StringInfo request, bool for_sample, Bytes filter,
					  Bytes cursor, int64 limit)
{
	int query;
	int part;

	datastore_begin_read(read, request, for_sample ? bytes_make(NULL, 0) : read->mask);
	wire_write_bytes(request, RUN_QUERY_PARTITION, read->store->partition);
	query = wire_begin(request, RUN_QUERY_QUERY);
	datastore_write_selection(read, request, filter);
	if (for_sample)
	{
		part = wire_begin(request, QUERY_PROJECTION);
		datastore_write_reference(request, PROJECTION_PROPERTY, "__key__");
		wire_end(request, part);
	}
	part = wire_begin(request, QUERY_ORDER);
	datastore_write_reference(request, ORDER_PROPERTY, for_sample ? "__scatter__" : "__key__");
	wire_write_varint(request, ORDER_DIRECTION,
					  GOOGLE__DATASTORE__V1__PROPERTY_ORDER__DIRECTION__ASCENDING);
	wire_end(request, part);
	wire_write_bytes(request, QUERY_START_CURSOR, cursor);
	part = wire_begin(request, QUERY_LIMIT);
	wire_write_varint(request, WRAPPED_VALUE, limit);
	wire_end(request, part);
	wire_end(request, query);
}

void
datastore_send_read(const KindRead *read, PageCall *call)
{
	const Endpoint *endpoint = &read->destination->endpoint;
	MemoryContext caller = MemoryContextSwitchTo(read->context);

	call->rpc = rpc_start(endpoint,
						  read->by_keys ? DATASTORE_METHOD("Lookup") : DATASTORE_METHOD("RunQuery"),
						  read->store->routing, endpoint->timeout_ms);
	MemoryContextSwitchTo(caller);
	rpc_send(call->rpc, bytes_of_buffer(&call->request), true);
}

Bytes
datastore_receive_read(KindRead *read, PageCall *call, bool may_fail)
{
	Retry retry = retry_begin(read->destination->endpoint.credentials);

	for (;;)
	{
		Bytes reply = {0};
		Bytes message;
		Status status;
		bool is_over;

		while (rpc_next(call->rpc, &message, 0))
		{
			MemoryContext caller = MemoryContextSwitchTo(read->context);

			bytes_free(&reply);
			reply = bytes_copy(message);
			MemoryContextSwitchTo(caller);
		}
		status = *rpc_status(call->rpc);
		is_over = status.code == STATUS_CODE_OK || !retry_after(&retry, &status);
		if (is_over && status.code != STATUS_CODE_OK && !may_fail)
			datastore_raise_read(read, &status);
		rpc_close(call->rpc);
		call->rpc = NULL;
		if (status.code != STATUS_CODE_OK)
			bytes_free(&reply);
		if (is_over)
			return reply;
		datastore_send_read(read, call);
	}
}

void
datastore_keep_read_time(KindRead *read, Bytes message, uint32 number)
{
	if (read->read_time.len == 0)
		wire_write_raw(&read->read_time, datastore_field(message, number).bytes);
}
