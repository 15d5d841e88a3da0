/*
 * rpc.h
 *	  gRPC calls that never block.
 *
 * A call belongs to the memory context that was current when it started, and is cancelled when
 * that context goes, before the context's own callbacks run.  Channels are shared per endpoint.
 */
#ifndef GCSINK_RPC_H
#define GCSINK_RPC_H

#include <protobuf-c/protobuf-c.h>

#include "transport/endpoint.h"
#include "transport/status.h"

typedef struct RpcCall RpcCall;

/* gRPC metadata.  The name is in lower case; the value is printable ASCII unless it ends "-bin". */
typedef struct RpcHeader
{
	const char *name;
	Bytes value;
} RpcHeader;

typedef enum RpcEvent
{
	RPC_PENDING,
	RPC_MESSAGE,
	RPC_FINISHED
} RpcEvent;

/*
 * method is "/package.Service/Method"; routing is the value of x-goog-request-params, or NULL.
 * A timeout_ms of 0 sets no deadline.  May wait for an access token, and raises if there is none.
 */
extern RpcCall *rpc_start(const Endpoint *endpoint, const char *method, const char *routing,
						  int timeout_ms);

/* The same, with copies of a list of RpcHeader as further metadata. */
extern RpcCall *rpc_start_with_headers(const Endpoint *endpoint, const char *method,
									   const char *routing, const List *extra_headers,
									   int timeout_ms);

/* Queues a copy of the message, however many are already queued.  last ends the sending side. */
extern void rpc_send(RpcCall *call, Bytes message, bool last);

/* The same for a message in two parts, which spares a large one being copied twice. */
extern void rpc_send_joined(RpcCall *call, Bytes head, Bytes tail, bool last);

/*
 * The call's next message, valid until the next poll, or its end once every message has been
 * taken.  One more message is received in the background meanwhile, and no more than that.
 */
extern RpcEvent rpc_poll(RpcCall *call, Bytes *message);

/* Would rpc_poll() give a message, or the end? */
extern bool rpc_is_ready(const RpcCall *call);

/* After RPC_FINISHED; valid until the call is closed. */
extern const Status *rpc_status(RpcCall *call);

/* Cancels the call if it is still running, and frees it. */
extern void rpc_close(RpcCall *call);

/*
 * Sleeps until some call may have progressed, the latch is set or timeout_ms (-1: none) has
 * passed; then resets the latch and checks for interrupts.  Does not load gRPC.
 */
extern void rpc_wait(long timeout_ms);

/*
 * Waits for the call's next message; false means that the call has ended.  Silence for
 * idle_timeout_ms ends it with DEADLINE_EXCEEDED.
 */
extern bool rpc_next(RpcCall *call, Bytes *message, int idle_timeout_ms);

/*
 * A whole unary call, which must be safe to repeat: a transient failure is retried for a second
 * or two, and UNAUTHENTICATED once with a new token.  Returns the reply, or NULL with *status
 * set; both live in the current memory context.
 */
extern void *rpc_call(const Endpoint *endpoint, const char *method, const char *routing,
					  const ProtobufCMessage *request, const ProtobufCMessageDescriptor *reply,
					  Status *status);

/* The same in two halves, between which the first attempt is on its way.  The arguments must last.
 */
typedef struct UnaryCall
{
	const Endpoint *endpoint;
	const char *method;
	const char *routing;
	Bytes request;
	RpcCall *attempt; /* NULL once the call has ended */
} UnaryCall;

extern UnaryCall rpc_begin_call(const Endpoint *endpoint, const char *method, const char *routing,
								const ProtobufCMessage *request);
extern void *rpc_end_call(UnaryCall *call, const ProtobufCMessageDescriptor *reply, Status *status);

/* Of Status.details: the first of that type, or NULL; and the pause that they ask for, or 0. */
extern void *rpc_find_detail(Bytes details, const ProtobufCMessageDescriptor *type);
extern int rpc_retry_delay_ms(Bytes details);

/* protobuf-c in the current memory context.  Unpacking raises if the bytes are malformed. */
extern Bytes rpc_pack(const ProtobufCMessage *message);
extern void *rpc_unpack(const ProtobufCMessageDescriptor *descriptor, Bytes bytes);

#endif
