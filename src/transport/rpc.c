/*
 * rpc.c
 *	  gRPC calls that never block.
 */
#include "postgres.h"

#include <sys/eventfd.h>

#include "miscadmin.h"
#include "utils/memutils.h"

#include "google/rpc/status.pb-c.h"
#include "out_of_memory.h"
#include "transport/channel.h"
#include "transport/retry.h"
#include "transport/token.h"
#include "transport/usage.h"
#include "transport/wait.h"

/* Routing, token and quota project. */
#define OWN_HEADERS 3

TransportUsage transport_usage;

struct RpcCall
{
	dlist_node node;
	MemoryContext context; /* its own, so that closing the call leaves no callback behind */
	MemoryContextCallback cleanup;
	Channel *channel;
	PumpedCall *pumped;
	Authorization authorization;
	bool announced; /* rpc_wait() has returned for the event that the next poll will find */
	int silent_ms;	/* the silence for which rpc_next() gave up, or 0 */
	bool finished;
	Status status;
};

static dlist_head open_calls = DLIST_STATIC_INIT(open_calls);

/* protobuf-c recurses without a limit, but allocates at every level, so this bounds its depth. */
static void *
unpack_allocate(void *unused, size_t size)
{
	if (stack_is_too_deep())
		return NULL;
	return palloc_extended(size, MCXT_ALLOC_HUGE | MCXT_ALLOC_NO_OOM);
}

static void
unpack_free(void *unused, void *pointer)
{
	if (pointer != NULL)
		pfree(pointer);
}

static void *
try_unpack(const ProtobufCMessageDescriptor *descriptor, Bytes bytes)
{
	ProtobufCAllocator allocator = {unpack_allocate, unpack_free, NULL};

	return protobuf_c_message_unpack(descriptor, &allocator, bytes.len,
									 (const uint8_t *) bytes.data);
}

void *
rpc_unpack(const ProtobufCMessageDescriptor *descriptor, Bytes bytes)
{
	void *message = try_unpack(descriptor, bytes);

	if (message == NULL)
		ereport(ERROR, errcode(ERRCODE_PROTOCOL_VIOLATION),
				errmsg("could not decode a message of type \"%s\"", descriptor->name),
				errdetail("Its %zu bytes are malformed, nested too deeply or too large for memory.",
						  bytes.len));
	return message;
}

Bytes
rpc_pack(const ProtobufCMessage *message)
{
	uint8_t *buffer = palloc(protobuf_c_message_get_packed_size(message));

	return bytes_make(buffer, protobuf_c_message_pack(message, buffer));
}

static void
release_call(void *arg)
{
	RpcCall *call = arg;

	if (call->pumped != NULL)
	{
		dlist_delete(&call->node);
		grpc_module->close_call(call->pumped);
	}
	if (call->channel != NULL)
		channel_release(call->channel);
}

RpcCall *
rpc_start(const Endpoint *endpoint, const char *method, const char *routing, int timeout_ms)
{
	return rpc_start_with_headers(endpoint, method, routing, NIL, timeout_ms);
}

RpcCall *
rpc_start_with_headers(const Endpoint *endpoint, const char *method, const char *routing,
					   const List *extra_headers, int timeout_ms)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink call", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	RpcCall *call = palloc0(sizeof(RpcCall));
	RpcHeader *headers = palloc((OWN_HEADERS + list_length(extra_headers)) * sizeof(RpcHeader));
	int nheaders = 0;
	ListCell *cell;

	transport_usage.requests++;
	call->context = context;
	call->cleanup = (MemoryContextCallback){.func = release_call, .arg = call};
	MemoryContextRegisterResetCallback(context, &call->cleanup);
	call->status.address = pstrdup(endpoint->address);

	foreach (cell, extra_headers)
		headers[nheaders++] = *(RpcHeader *) lfirst(cell);
	if (routing != NULL)
		headers[nheaders++] = (RpcHeader){"x-goog-request-params", bytes_of_string(routing)};
	if (endpoint->credentials != NULL)
	{
		call->authorization = authorization_get(endpoint->credentials);
		headers[nheaders++] = (RpcHeader){
			"authorization", bytes_of_string(psprintf("Bearer %s", call->authorization.token))};
		if (call->authorization.quota_project_id != NULL)
			headers[nheaders++] = (RpcHeader){
				"x-goog-user-project", bytes_of_string(call->authorization.quota_project_id)};
	}

	call->channel = channel_acquire(endpoint);
	call->pumped =
		grpc_module->open_call(call->channel->handle, method, headers, nheaders, timeout_ms);
	if (call->pumped == NULL)
		raise_out_of_memory();
	dlist_push_head(&open_calls, &call->node);
	MemoryContextSwitchTo(caller);
	return call;
}

void
rpc_send_joined(RpcCall *call, Bytes head, Bytes tail, bool last)
{
	if (!grpc_module->send(call->pumped, head, tail, last))
		raise_out_of_memory();
}

void
rpc_send(RpcCall *call, Bytes message, bool last)
{
	rpc_send_joined(call, message, bytes_of_string(""), last);
}

void *
rpc_find_detail(Bytes details, const ProtobufCMessageDescriptor *type)
{
	Google__Rpc__Status *status = try_unpack(&google__rpc__status__descriptor, details);

	for (size_t i = 0; status != NULL && i < status->n_details; i++)
	{
		const Google__Protobuf__Any *detail = status->details[i];

		if (strcmp(detail->type_url, psprintf("type.googleapis.com/%s", type->name)) == 0)
			return try_unpack(type, bytes_make(detail->value.data, detail->value.len));
	}
	return NULL;
}

int
rpc_retry_delay_ms(Bytes details)
{
	const Google__Rpc__RetryInfo *info =
		rpc_find_detail(details, &google__rpc__retry_info__descriptor);
	double delay;

	if (info == NULL || info->retry_delay == NULL)
		return 0;
	delay = (double) info->retry_delay->seconds * 1000 + info->retry_delay->nanos / 1e6;
	return (int) Max(1, Min(delay, STATUS_MAX_RETRY_DELAY_MS));
}

static void
read_status(RpcCall *call)
{
	Status *status = &call->status;
	CallResult result = grpc_module->result(call->pumped);
	const char *token = call->authorization.token;

	status->code = result.code;
	status->never_sent = result.never_sent;
	status->message = "";
	if (result.code == STATUS_CODE_OK)
		return;
	if (result.code == STATUS_CODE_DEADLINE_EXCEEDED && call->silent_ms > 0)
		result.message = bytes_of_string(psprintf("no reply for %d ms", call->silent_ms));
	status->message =
		remote_message(result.message, token != NULL ? list_make1((char *) token) : NIL);
	status->details = result.details;

	/* gRPC's own refusal has the code of a quota, but the reply would only come again. */
	if (result.code == STATUS_CODE_RESOURCE_EXHAUSTED &&
		strstr(status->message, "Received message larger than max") != NULL)
		status->code = STATUS_CODE_OUT_OF_RANGE;
	status->retry_delay_ms = rpc_retry_delay_ms(result.details);
}

static void
finish(RpcCall *call)
{
	MemoryContext caller = MemoryContextSwitchTo(call->context);

	read_status(call);
	MemoryContextSwitchTo(caller);
	call->finished = true;

	if (call->status.code == STATUS_CODE_UNAUTHENTICATED)
		authorization_refused(&call->authorization);

	/* Callers have their own back-off; gRPC's, up to two minutes for DNS, would only add to it. */
	if (call->status.code == STATUS_CODE_UNAVAILABLE && call->status.never_sent)
		channel_retire(call->channel);
}

RpcEvent
rpc_poll(RpcCall *call, Bytes *message)
{
	RpcEvent event = grpc_module->poll(call->pumped, message);

	if (event == RPC_MESSAGE)
		transport_usage.bytes_received += (int64) message->len;
	call->announced = event == RPC_FINISHED;
	if (event == RPC_FINISHED && !call->finished)
		finish(call);
	return event;
}

bool
rpc_is_ready(const RpcCall *call)
{
	return grpc_module->peek(call->pumped) != RPC_PENDING;
}

const Status *
rpc_status(RpcCall *call)
{
	Assert(call->finished);
	return &call->status;
}

void
rpc_close(RpcCall *call)
{
	MemoryContextDelete(call->context);
}

static void
wait_for_pump(long timeout_ms)
{
	eventfd_t count;

	if (transport_wait(grpc_wakeup_fd, timeout_ms))
		(void) eventfd_read(grpc_wakeup_fd, &count);
}

/* Has any call an event that rpc_wait() has not yet returned for? */
static bool
announce_events(void)
{
	bool any = false;
	dlist_iter iter;

	dlist_foreach (iter, &open_calls)
	{
		RpcCall *call = dlist_container(RpcCall, node, iter.cur);

		if (!call->announced && rpc_is_ready(call))
			any = call->announced = true;
	}
	return any;
}

/*
 * Since the caller last polled, it may have made a whole call or fetched a token, and the waits
 * in there use up wake-ups that were meant for it.  So look for those before sleeping.
 */
void
rpc_wait(long timeout_ms)
{
	if (!announce_events() && !transport_latch_was_reset())
	{
		wait_for_pump(timeout_ms);
		(void) transport_latch_was_reset();
	}
	CHECK_FOR_INTERRUPTS();
}

bool
rpc_next(RpcCall *call, Bytes *message, int idle_timeout_ms)
{
	int64 expires_at = transport_clock_ms() + idle_timeout_ms;
	bool may_expire = idle_timeout_ms > 0;
	RpcEvent event;

	CHECK_FOR_INTERRUPTS();
	while ((event = rpc_poll(call, message)) == RPC_PENDING)
	{
		long left = (long) (expires_at - transport_clock_ms());

		if (may_expire && left <= 0)
		{
			call->silent_ms = idle_timeout_ms;
			grpc_module->expire(call->pumped);
			may_expire = false;
		}
		wait_for_pump(may_expire ? left : -1);
	}
	return event == RPC_MESSAGE;
}

static void *
await_reply(RpcCall *call, const ProtobufCMessageDescriptor *descriptor, Status *status)
{
	void *reply = NULL;
	Bytes message;

	while (rpc_next(call, &message, 0))
		if (reply == NULL)
			reply = rpc_unpack(descriptor, message);

	*status = call->status;
	status->address = pstrdup(status->address);
	status->message = pstrdup(status->message);
	if (status->details.len > 0)
		status->details = bytes_copy(status->details);
	if (status->code == STATUS_CODE_OK && reply == NULL)
	{
		status->code = STATUS_CODE_INTERNAL;
		status->message = "the call ended without a reply";
	}
	return status->code == STATUS_CODE_OK ? reply : NULL;
}

static void
start_attempt(UnaryCall *call)
{
	call->attempt =
		rpc_start(call->endpoint, call->method, call->routing, call->endpoint->timeout_ms);
	rpc_send(call->attempt, call->request, true);
}

UnaryCall
rpc_begin_call(const Endpoint *endpoint, const char *method, const char *routing,
			   const ProtobufCMessage *request)
{
	UnaryCall call = {endpoint, method, routing, rpc_pack(request)};

	start_attempt(&call);
	return call;
}

void *
rpc_end_call(UnaryCall *call, const ProtobufCMessageDescriptor *reply, Status *status)
{
	Retry retry = retry_begin(call->endpoint->credentials);

	for (;; start_attempt(call))
	{
		void *result = await_reply(call->attempt, reply, status);

		rpc_close(call->attempt);
		call->attempt = NULL;
		if (result != NULL || !retry_after(&retry, status))
		{
			bytes_free(&call->request);
			return result;
		}
	}
}

void *
rpc_call(const Endpoint *endpoint, const char *method, const char *routing,
		 const ProtobufCMessage *request, const ProtobufCMessageDescriptor *reply, Status *status)
{
	UnaryCall call = rpc_begin_call(endpoint, method, routing, request);

	return rpc_end_call(&call, reply, status);
}
