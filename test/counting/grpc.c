/* gRPC over plaintext HTTP/2. Every call is treated as a stream: replies follow each request. */
#include <arpa/inet.h>
#include <nghttp2/nghttp2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>

#include "counting.h"

/* Large enough that flow control never holds a client back. */
#define WINDOW_SIZE (1 << 30)
#define FRAME_SIZE ((1 << 24) - 1)

/* A message follows a compression flag and a 32-bit length. */
#define PREFIX_SIZE 5

typedef struct Call
{
	LIST_ENTRY(Call) link;
	int32_t stream_id;
	const Method *method;
	int64_t memory;
	Buffer request;
	bool has_more; /* the request has further replies, which are made as the client reads */
	bool answered; /* the reply that ends the call has been queued */
	Buffer output; /* replies that are due, and waiting for HTTP/2 to take them */
	size_t output_taken;
	bool responding;
	bool ended;
	Status status;
} Call;

typedef struct Session
{
	nghttp2_session *http2;
	LIST_HEAD(, Call) calls;
} Session;

Status
reply_empty(Exchange exchange)
{
	return STATUS_OK;
}

static const Method *
find_method(const char *path)
{
	static const Method *const services[] = {bigtable_methods, datastore_methods, bigquery_methods,
											 NULL};

	for (const Method *const *service = services; *service != NULL; service++)
	{
		for (const Method *method = *service; method->path != NULL; method++)
		{
			if (strcmp(method->path, path) == 0)
				return method;
		}
	}
	fprintf(stderr, "no such method: %s\n", path);
	return NULL;
}

static void
end_call(Connection *connection, Call *call, Status status)
{
	if (call->answered)
		return;
	call->answered = true;
	reply_later(connection,
				(Reply){.stream_id = call->stream_id, .ends_call = true, .status = status});
}

/* Puts the request's next reply into an empty buffer. */
static Status
make_reply(Call *call, Buffer *reply)
{
	Slice request = {call->request.data + PREFIX_SIZE, call->request.length - PREFIX_SIZE};
	Status status = STATUS_UNIMPLEMENTED;
	uint32_t length;

	buffer_append(reply, (uint8_t[PREFIX_SIZE]){0}, PREFIX_SIZE);
	wire_malformed = false;
	if (call->request.data[0] == 0)
		status = call->method->handler((Exchange){request, reply, &call->memory});
	if (wire_malformed)
		status = STATUS_INVALID_ARGUMENT;
	length = htonl(reply->length - PREFIX_SIZE);
	memcpy(reply->data + 1, &length, sizeof(length));
	call->has_more = status == STATUS_MORE;
	return status;
}

static void
answer(Connection *connection, Call *call)
{
	Reply reply = {.stream_id = call->stream_id};
	Status status = make_reply(call, &reply.bytes);

	if (status > STATUS_OK)
	{
		buffer_free(&reply.bytes);
		end_call(connection, call, status);
	}
	else
		reply_later(connection, reply);
	if (!call->has_more)
		call->request.length = 0;
}

/* How many more bytes the request's prefix, or else the request, needs. */
static size_t
bytes_lacking(const Buffer *request)
{
	uint32_t length = 0;

	if (request->length >= PREFIX_SIZE)
		memcpy(&length, request->data + 1, sizeof(length));
	return PREFIX_SIZE + (size_t) ntohl(length) - request->length;
}

static int
on_header(nghttp2_session *http2, const nghttp2_frame *frame, const uint8_t *name,
		  size_t name_length, const uint8_t *value, size_t value_length, uint8_t flags,
		  void *argument)
{
	Connection *connection = argument;
	Session *session = connection->state;
	Call *call;

	if (strcmp((const char *) name, ":path") != 0)
		return 0;
	call = allocate(sizeof(Call));
	call->stream_id = frame->hd.stream_id;
	call->method = find_method((const char *) value);
	LIST_INSERT_HEAD(&session->calls, call, link);
	if (call->method == NULL)
		end_call(connection, call, STATUS_UNIMPLEMENTED);
	return nghttp2_session_set_stream_user_data(http2, call->stream_id, call);
}

static int
on_data(nghttp2_session *http2, uint8_t flags, int32_t stream_id, const uint8_t *data,
		size_t length, void *connection)
{
	Call *call = nghttp2_session_get_stream_user_data(http2, stream_id);

	while (call != NULL && !call->answered && !call->has_more && length > 0)
	{
		size_t lacking = bytes_lacking(&call->request);
		size_t taken = MIN(lacking, length);

		buffer_reserve(&call->request, lacking);
		buffer_append(&call->request, data, taken);
		data += taken;
		length -= taken;
		if (bytes_lacking(&call->request) == 0)
			answer(connection, call);
	}
	return 0;
}

static int
on_frame(nghttp2_session *http2, const nghttp2_frame *frame, void *connection)
{
	Call *call = nghttp2_session_get_stream_user_data(http2, frame->hd.stream_id);

	if (call != NULL && !call->has_more && (frame->hd.flags & NGHTTP2_FLAG_END_STREAM))
	{
		end_call(connection, call, call->request.length > 0 ? STATUS_INVALID_ARGUMENT : STATUS_OK);
		/* While the call waits out the latency, the next one can use this memory. */
		buffer_free(&call->request);
	}
	return 0;
}

static void
free_call(Call *call)
{
	buffer_free(&call->request);
	buffer_free(&call->output);
	free(call);
}

static int
on_stream_close(nghttp2_session *http2, int32_t stream_id, uint32_t error, void *connection)
{
	Call *call = nghttp2_session_get_stream_user_data(http2, stream_id);

	if (call != NULL)
	{
		LIST_REMOVE(call, link);
		free_call(call);
	}
	return 0;
}

static ssize_t
on_send(nghttp2_session *http2, const uint8_t *data, size_t length, int flags, void *connection)
{
	Buffer *output = &((Connection *) connection)->output;

	if (output->length >= READ_REPLY_BYTES)
		return NGHTTP2_ERR_WOULDBLOCK;
	buffer_append(output, data, length);
	return length;
}

static nghttp2_nv
header(const char *name, const char *value)
{
	return (nghttp2_nv){(uint8_t *) name, (uint8_t *) value, strlen(name), strlen(value)};
}

static ssize_t
read_output(nghttp2_session *http2, int32_t stream_id, uint8_t *frame, size_t room, uint32_t *flags,
			nghttp2_data_source *source, void *connection)
{
	Call *call = source->ptr;
	size_t length;

	if (call->output.length == 0 && call->has_more)
		call->ended = make_reply(call, &call->output) == STATUS_OK;
	length = MIN(room, call->output.length - call->output_taken);
	if (length > 0)
		memcpy(frame, call->output.data + call->output_taken, length);
	else if (!call->ended)
		return NGHTTP2_ERR_DEFERRED;
	call->output_taken += length;
	if (call->output_taken < call->output.length)
		return length;

	call->output.length = call->output_taken = 0;
	if (call->ended)
	{
		char code[12];
		nghttp2_nv trailer;

		snprintf(code, sizeof(code), "%d", call->status);
		trailer = header("grpc-status", code);
		*flags |= NGHTTP2_DATA_FLAG_EOF | NGHTTP2_DATA_FLAG_NO_END_STREAM;
		nghttp2_submit_trailer(http2, stream_id, &trailer, 1);
	}
	return length;
}

static void
grpc_open(Connection *connection)
{
	static const nghttp2_settings_entry settings[] = {
		{NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, WINDOW_SIZE},
		{NGHTTP2_SETTINGS_MAX_FRAME_SIZE, FRAME_SIZE}};
	Session *session = allocate(sizeof(Session));
	nghttp2_session_callbacks *callbacks;

	nghttp2_session_callbacks_new(&callbacks);
	nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
	nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
	nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
	nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_stream_close);
	nghttp2_session_callbacks_set_send_callback(callbacks, on_send);
	nghttp2_session_server_new(&session->http2, callbacks, connection);
	nghttp2_session_callbacks_del(callbacks);

	nghttp2_submit_settings(session->http2, NGHTTP2_FLAG_NONE, settings, 2);
	nghttp2_session_set_local_window_size(session->http2, NGHTTP2_FLAG_NONE, 0, WINDOW_SIZE);
	connection->state = session;
}

static bool
grpc_receive(Connection *connection, Slice bytes)
{
	Session *session = connection->state;

	return nghttp2_session_mem_recv(session->http2, bytes.data, bytes.length) >= 0 &&
		   nghttp2_session_send(session->http2) == 0 && nghttp2_session_want_read(session->http2);
}

static bool
grpc_deliver(Connection *connection, const Reply *reply)
{
	Session *session = connection->state;
	Call *call = nghttp2_session_get_stream_user_data(session->http2, reply->stream_id);

	/* The client has cancelled it. */
	if (call == NULL)
		return true;

	buffer_append(&call->output, reply->bytes.data, reply->bytes.length);
	call->ended = reply->ends_call;
	call->status = reply->status;
	if (call->responding)
		nghttp2_session_resume_data(session->http2, call->stream_id);
	else
	{
		nghttp2_nv headers[] = {header(":status", "200"),
								header("content-type", "application/grpc")};
		nghttp2_data_provider body = {.source.ptr = call, .read_callback = read_output};

		nghttp2_submit_response(session->http2, call->stream_id, headers, 2, &body);
		call->responding = true;
	}
	return nghttp2_session_send(session->http2) == 0;
}

static bool
grpc_refill(Connection *connection)
{
	return nghttp2_session_send(((Session *) connection->state)->http2) == 0;
}

static void
grpc_close(Connection *connection)
{
	Session *session = connection->state;
	Call *next;

	nghttp2_session_del(session->http2);
	for (Call *call = LIST_FIRST(&session->calls); call != NULL; call = next)
	{
		next = LIST_NEXT(call, link);
		free_call(call);
	}
	free(session);
}

const Protocol grpc_protocol = {grpc_open, grpc_receive, grpc_deliver, grpc_close, grpc_refill};
