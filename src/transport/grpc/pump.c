/*
 * pump.c
 *	  Drives gRPC calls from a thread of its own.
 *
 * gRPC's completion queue cannot be waited on together with the latch, and it takes only one send
 * and one receive per call at a time.  So the pump thread sits on the queue, starts a call's next
 * batch when the last completes, and wakes the main thread through an eventfd.  Nothing in this
 * file may call into PostgreSQL.
 *
 * Both threads change a call under its mutex and then call advance().  Batches are started outside
 * the mutex, because starting one may encrypt and write megabytes.  A call is freed by whichever
 * thread drops the last reference: the owner has one, and so has each running batch.
 */
#include "postgres.h"

#include <grpc/byte_buffer.h>
#include <grpc/byte_buffer_reader.h>
#include <grpc/grpc.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include "transport/grpc/pump.h"
#include "transport/signals.h"

/* A message this large is left to the pump thread, so that the caller can make the next meanwhile.
 */
#define HANDOVER_BYTES (64 * 1024)

typedef struct Outgoing
{
	struct Outgoing *next;
	bool last;
	size_t len;
	char data[FLEXIBLE_ARRAY_MEMBER];
} Outgoing;

/* A completion tag.  gRPC owns the buffers of a batch while it is running. */
typedef struct Batch
{
	PumpedCall *call;
	bool running;
} Batch;

typedef struct Operations
{
	grpc_op ops[3];
	int count;
} Operations;

struct PumpedCall
{
	grpc_call *handle;
	pthread_mutex_t mutex;
	int references;
	bool opened;
	bool closed;

	Batch handover; /* has no operations, and only brings the pump thread to this call */

	Batch sending;
	Outgoing *queue_head;
	Outgoing *queue_tail;
	grpc_byte_buffer *outgoing;
	bool connected;	   /* the channel has had a connection for this call */
	bool message_sent; /* gRPC has been given a message */
	bool sending_over;

	Batch receiving;
	grpc_metadata_array reply_headers;
	grpc_byte_buffer *incoming;
	bool has_ahead;
	grpc_slice ahead; /* received, and waiting for poll() */
	grpc_slice taken; /* what poll() last returned; main thread only */
	bool receiving_over;

	Batch finishing;
	grpc_metadata_array trailers;
	grpc_status_code code;
	grpc_slice status_message;
	bool has_status;

	int nheaders;
	grpc_metadata headers[FLEXIBLE_ARRAY_MEMBER];
};

static grpc_completion_queue *completions;
static int wakeup;

static void complete(Batch *batch, bool success);

static Bytes
bytes_of_slice(const grpc_slice *slice)
{
	return bytes_make(GRPC_SLICE_START_PTR(*slice), GRPC_SLICE_LENGTH(*slice));
}

static void
discard_queue(PumpedCall *call)
{
	while (call->queue_head != NULL)
	{
		Outgoing *message = call->queue_head;

		call->queue_head = message->next;
		free(message);
	}
}

static void
release(PumpedCall *call)
{
	bool unused;

	pthread_mutex_lock(&call->mutex);
	unused = --call->references == 0;
	pthread_mutex_unlock(&call->mutex);
	if (!unused)
		return;

	discard_queue(call);
	grpc_slice_unref(call->ahead);
	grpc_slice_unref(call->taken);
	grpc_slice_unref(call->status_message);
	grpc_metadata_array_destroy(&call->reply_headers);
	grpc_metadata_array_destroy(&call->trailers);
	grpc_call_unref(call->handle);
	for (int i = 0; i < call->nheaders; i++)
	{
		grpc_slice_unref(call->headers[i].key);
		grpc_slice_unref(call->headers[i].value);
	}
	pthread_mutex_destroy(&call->mutex);
	free(call);
}

/* False if it is running already. */
static bool
mark_running(Batch *batch)
{
	if (batch->running)
		return false;
	batch->running = true;
	batch->call->references++;
	return true;
}

static grpc_op *
add_operation(Operations *operations, Batch *batch, grpc_op_type type)
{
	mark_running(batch);
	operations->ops[operations->count] = (grpc_op){.op = type};
	return &operations->ops[operations->count++];
}

static void
plan_sending(PumpedCall *call, Operations *operations)
{
	Outgoing *message = call->queue_head;
	Batch *batch = &call->sending;
	grpc_slice slice;

	if (batch->running || call->sending_over)
		return;
	if (!call->opened)
	{
		grpc_op *op = add_operation(operations, batch, GRPC_OP_SEND_INITIAL_METADATA);

		op->data.send_initial_metadata.metadata = call->headers;
		op->data.send_initial_metadata.count = call->nheaders;
	}

	/*
	 * Without a connection the headers go alone.  If they fail, gRPC never had a message, which is
	 * the only proof there is that the service did not get one.
	 */
	if (message == NULL || !call->connected)
		return;

	call->queue_head = message->next;
	call->message_sent = true;
	call->sending_over = message->last;
	slice = grpc_slice_new_with_user_data(message->data, message->len, free, message);
	call->outgoing = grpc_raw_byte_buffer_create(&slice, 1);
	grpc_slice_unref(slice);
	add_operation(operations, batch, GRPC_OP_SEND_MESSAGE)->data.send_message.send_message =
		call->outgoing;
	if (call->sending_over)
		add_operation(operations, batch, GRPC_OP_SEND_CLOSE_FROM_CLIENT);
}

static void
plan_receiving(PumpedCall *call, Operations *operations)
{
	Batch *batch = &call->receiving;

	if (batch->running || call->receiving_over || call->has_ahead)
		return;
	if (!call->opened)
		add_operation(operations, batch, GRPC_OP_RECV_INITIAL_METADATA)
			->data.recv_initial_metadata.recv_initial_metadata = &call->reply_headers;
	add_operation(operations, batch, GRPC_OP_RECV_MESSAGE)->data.recv_message.recv_message =
		&call->incoming;
}

/* gRPC completes this batch only when every message has been received, or the call is cancelled. */
static void
plan_finishing(PumpedCall *call, Operations *operations)
{
	grpc_op *op;

	if (call->opened)
		return;
	op = add_operation(operations, &call->finishing, GRPC_OP_RECV_STATUS_ON_CLIENT);
	op->data.recv_status_on_client.trailing_metadata = &call->trailers;
	op->data.recv_status_on_client.status = &call->code;
	op->data.recv_status_on_client.status_details = &call->status_message;
}

static void
cancel(PumpedCall *call, grpc_status_code code, const char *message)
{
	sigset_t mask;

	signals_block(&mask);
	grpc_call_cancel_with_status(call->handle, code, message, NULL);
	signals_restore(&mask);
}

static void
start_batch(Batch *batch, const Operations *operations)
{
	grpc_call_error error;
	sigset_t mask;

	signals_block(&mask);
	error =
		grpc_call_start_batch(batch->call->handle, operations->ops, operations->count, batch, NULL);
	if (error != GRPC_CALL_OK)
	{
		cancel(batch->call, GRPC_STATUS_INTERNAL, grpc_call_error_to_string(error));
		complete(batch, false);
	}
	signals_restore(&mask);
}

/* Starts whatever the call can do next.  The caller holds a reference, but not the mutex. */
static void
advance(PumpedCall *call)
{
	Operations sending = {.count = 0};
	Operations receiving = {.count = 0};
	Operations finishing = {.count = 0};

	pthread_mutex_lock(&call->mutex);
	if (!call->closed && !call->has_status && !call->handover.running)
	{
		plan_sending(call, &sending);
		plan_receiving(call, &receiving);
		plan_finishing(call, &finishing);
		call->opened = true;
	}
	pthread_mutex_unlock(&call->mutex);

	if (sending.count > 0)
		start_batch(&call->sending, &sending);
	if (finishing.count > 0)
		start_batch(&call->finishing, &finishing);
	if (receiving.count > 0)
		start_batch(&call->receiving, &receiving);
}

/* The caller holds the mutex. */
static RpcEvent
next_event(const PumpedCall *call)
{
	if (call->has_ahead)
		return RPC_MESSAGE;
	return call->has_status && !call->receiving.running ? RPC_FINISHED : RPC_PENDING;
}

/* Joins the pieces of the message just received.  False at the end of the stream. */
static bool
take_incoming(PumpedCall *call, grpc_slice *message)
{
	grpc_byte_buffer_reader reader;
	bool readable;

	if (call->incoming == NULL)
		return false;
	readable = grpc_byte_buffer_reader_init(&reader, call->incoming);
	if (readable)
	{
		*message = grpc_byte_buffer_reader_readall(&reader);
		grpc_byte_buffer_reader_destroy(&reader);
	}
	else
		cancel(call, GRPC_STATUS_INTERNAL, "could not read a message");
	grpc_byte_buffer_destroy(call->incoming);
	call->incoming = NULL;
	return readable;
}

static void
complete(Batch *batch, bool success)
{
	PumpedCall *call = batch->call;
	grpc_slice message = grpc_empty_slice();
	bool received = batch == &call->receiving && take_incoming(call, &message);
	bool was_pending;
	bool wake;

	pthread_mutex_lock(&call->mutex);
	was_pending = next_event(call) == RPC_PENDING;
	batch->running = false;
	if (batch == &call->sending)
	{
		grpc_byte_buffer_destroy(call->outgoing);
		call->outgoing = NULL;
		call->connected |= success;
		call->sending_over |= !success;
	}
	else if (batch == &call->receiving)
	{
		call->ahead = message;
		call->has_ahead = received;
		call->receiving_over = !received;
	}
	else if (batch == &call->finishing)
		call->has_status = true;
	wake = was_pending && next_event(call) != RPC_PENDING && !call->closed;
	pthread_mutex_unlock(&call->mutex);

	if (wake)
		(void) eventfd_write(wakeup, 1);
	advance(call);
	release(call);
}

static void *
pump_main(void *unused)
{
	for (;;)
	{
		grpc_event event =
			grpc_completion_queue_next(completions, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);

		if (event.type == GRPC_OP_COMPLETE)
			complete(event.tag, event.success != 0);
	}
	return NULL;
}

int
pump_start(int wakeup_fd)
{
	pthread_t thread;
	sigset_t mask;
	int error;

	wakeup = wakeup_fd;
	signals_block(&mask);
	if (completions == NULL)
	{
		grpc_init();
		completions = grpc_completion_queue_create_for_next(NULL);
	}
	error = pthread_create(&thread, NULL, pump_main, NULL);
	signals_restore(&mask);
	return error;
}

/* Nothing goes out until the first send or poll, so that a unary request takes a single write. */
PumpedCall *
pump_open_call(grpc_channel *channel, const char *method, const RpcHeader *headers, int nheaders,
			   int timeout_ms)
{
	PumpedCall *call = calloc(1, offsetof(PumpedCall, headers) + nheaders * sizeof(grpc_metadata));
	gpr_timespec deadline = gpr_inf_future(GPR_CLOCK_MONOTONIC);
	grpc_slice path;
	sigset_t mask;

	if (call == NULL)
		return NULL;
	pthread_mutex_init(&call->mutex, NULL);
	call->references = 1;
	call->handover.call = call->sending.call = call->receiving.call = call->finishing.call = call;
	call->ahead = call->taken = call->status_message = grpc_empty_slice();
	call->code = GRPC_STATUS_INTERNAL;
	grpc_metadata_array_init(&call->reply_headers);
	grpc_metadata_array_init(&call->trailers);
	call->nheaders = nheaders;
	for (int i = 0; i < nheaders; i++)
	{
		call->headers[i].key = grpc_slice_from_copied_string(headers[i].name);
		call->headers[i].value =
			grpc_slice_from_copied_buffer(headers[i].value.data, headers[i].value.len);
	}
	if (timeout_ms > 0)
		deadline = gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
								gpr_time_from_millis(timeout_ms, GPR_TIMESPAN));

	path = grpc_slice_from_copied_string(method);
	signals_block(&mask);
	call->connected = grpc_channel_check_connectivity_state(channel, false) == GRPC_CHANNEL_READY;
	call->handle = grpc_channel_create_call(channel, NULL, GRPC_PROPAGATE_DEFAULTS, completions,
											path, NULL, deadline, NULL);
	signals_restore(&mask);
	grpc_slice_unref(path);
	return call;
}

bool
pump_send(PumpedCall *call, Bytes head, Bytes tail, bool last)
{
	Outgoing *copy = malloc(offsetof(Outgoing, data) + head.len + tail.len);
	bool hands_over;

	if (copy == NULL)
		return false;
	copy->next = NULL;
	copy->last = last;
	copy->len = head.len + tail.len;
	if (head.len > 0)
		memcpy(copy->data, head.data, head.len);
	if (tail.len > 0)
		memcpy(copy->data + head.len, tail.data, tail.len);

	pthread_mutex_lock(&call->mutex);
	if (call->queue_head == NULL)
		call->queue_head = copy;
	else
		call->queue_tail->next = copy;
	call->queue_tail = copy;
	hands_over = copy->len >= HANDOVER_BYTES && mark_running(&call->handover);
	pthread_mutex_unlock(&call->mutex);

	if (hands_over)
		start_batch(&call->handover, &(Operations){.count = 0});
	else
		advance(call);
	return true;
}

RpcEvent
pump_peek(PumpedCall *call)
{
	RpcEvent event;

	pthread_mutex_lock(&call->mutex);
	event = next_event(call);
	pthread_mutex_unlock(&call->mutex);
	return event;
}

RpcEvent
pump_poll(PumpedCall *call, Bytes *message)
{
	RpcEvent event;

	grpc_slice_unref(call->taken);
	call->taken = grpc_empty_slice();

	pthread_mutex_lock(&call->mutex);
	event = next_event(call);
	if (event == RPC_MESSAGE)
	{
		call->taken = call->ahead;
		call->ahead = grpc_empty_slice();
		call->has_ahead = false;
		*message = bytes_of_slice(&call->taken);
	}
	pthread_mutex_unlock(&call->mutex);

	advance(call);
	return event;
}

/* Once the status is in, the pump thread changes none of these fields. */
CallResult
pump_result(PumpedCall *call)
{
	CallResult result = {
		.code = call->code >= GRPC_STATUS_OK && call->code <= GRPC_STATUS_UNAUTHENTICATED
					? (StatusCode) call->code
					: STATUS_CODE_UNKNOWN,
		.message = bytes_of_slice(&call->status_message),
		.never_sent = call->code != GRPC_STATUS_OK && !call->message_sent,
	};

	for (size_t i = 0; i < call->trailers.count; i++)
	{
		const grpc_metadata *trailer = &call->trailers.metadata[i];

		if (grpc_slice_str_cmp(trailer->key, "grpc-status-details-bin") == 0)
			result.details = bytes_of_slice(&trailer->value);
	}
	return result;
}

void
pump_expire(PumpedCall *call)
{
	cancel(call, GRPC_STATUS_DEADLINE_EXCEEDED, "expired by the client");
}

void
pump_close_call(PumpedCall *call)
{
	bool running;
	sigset_t mask;

	pthread_mutex_lock(&call->mutex);
	call->closed = true;
	running = call->opened && !call->has_status;
	pthread_mutex_unlock(&call->mutex);

	if (running)
		cancel(call, GRPC_STATUS_CANCELLED, "cancelled by the client");
	signals_block(&mask);
	release(call);
	signals_restore(&mask);
}
