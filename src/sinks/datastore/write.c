/*
 * write.c
 *	  Sending a request as one commit, which is a fenced transaction unless the user declines that.
 */
#include "postgres.h"

#include "google/datastore/datastore.pb-c.h"
#include "sinks/datastore/datastore.h"
#include "sinks/datastore/fence.h"
#include "transport/rpc.h"
#include "transport/wait.h"

#define COMMIT_MODE_NAMED(name) GOOGLE__DATASTORE__V1__COMMIT_REQUEST__MODE__##name

typedef enum WriteStep
{
	STEP_WAITING, /* for a fence */
	STEP_ADVANCING,
	STEP_COMMITTING,

	/*
	 * The commit was invalid, and goes again without its rows.  They are to blame only if that
	 * succeeds: a wrong project, database or quota project gets the same code.  A lone row,
	 * which would now be rejected, is first tried once more, in case such a fault has just ended.
	 */
	STEP_BLAMING,
	STEP_DONE
} WriteStep;

/* Request.state */
typedef struct Write
{
	WriteStep step;
	Bytes rows;
	FenceLease *lease; /* NULL without transactions */
	int64 wait_until;
	bool blamed; /* STEP_BLAMING has succeeded */

	/* Finished calls stay open until the request goes, since its status points into them. */
	RpcCall *call;
	Bytes reply;
} Write;

static void
start_commit(const Destination *destination, Write *write, WriteStep step)
{
	const Datastore *store = destination->state;
	StringInfoData message;

	initStringInfo(&message);
	wire_write_raw(&message, store->request_header);
	wire_write_varint(&message, COMMIT_MODE,
					  write->lease != NULL ? COMMIT_MODE_NAMED(TRANSACTIONAL)
										   : COMMIT_MODE_NAMED(NON_TRANSACTIONAL));
	if (write->lease != NULL)
	{
		int transaction = wire_begin(&message, COMMIT_SINGLE_USE_TRANSACTION);

		wire_write_bytes(&message, TRANSACTION_READ_WRITE, bytes_make(NULL, 0));
		wire_end(&message, transaction);
		fence_write_mutations(write->lease, &message);
	}

	write->step = step;
	write->reply = bytes_make(NULL, 0);
	write->call = rpc_start(&destination->endpoint, DATASTORE_METHOD("Commit"), store->routing,
							destination->endpoint.timeout_ms);
	rpc_send_joined(write->call, bytes_of_buffer(&message),
					step == STEP_COMMITTING ? write->rows : bytes_of_string(""), true);
}

static void
finish(Request *request, RequestOutcome outcome, FenceOutcome fence)
{
	Write *write = request->state;

	if (write->lease != NULL)
		fence_release(write->lease, fence);
	write->step = STEP_DONE;
	request->outcome = outcome;
}

static Status
own_status(const Destination *destination, StatusCode code, const char *message)
{
	return (Status){.code = code, .message = message, .address = destination->endpoint.address};
}

static void
seek_fence(const Destination *destination, Request *request)
{
	Write *write = request->state;
	FenceGrant grant = write->lease != NULL ? fence_acquire(write->lease) : FENCE_READY;

	write->step = STEP_WAITING;
	if (grant == FENCE_READY)
		start_commit(destination, write, STEP_COMMITTING);
	else if (transport_clock_ms() >= write->wait_until)
	{
		request->status = own_status(destination, STATUS_CODE_DEADLINE_EXCEEDED,
									 "earlier commits did not end in time");
		finish(request, REQUEST_FAILED, FENCE_IN_DOUBT);
	}
	else if (grant == FENCE_STALE)
		start_commit(destination, write, STEP_ADVANCING);
}

static FenceOutcome
fence_after_failure(const Status *status)
{
	switch (status->code)
	{
		case STATUS_CODE_FAILED_PRECONDITION:
			return FENCE_CONFLICT;
		case STATUS_CODE_INVALID_ARGUMENT:
		case STATUS_CODE_NOT_FOUND:
		case STATUS_CODE_PERMISSION_DENIED:
		case STATUS_CODE_UNAUTHENTICATED:
			return FENCE_VERSION_KNOWN;
		default:
			return status->never_sent ? FENCE_VERSION_KNOWN : FENCE_IN_DOUBT;
	}
}

static void
commit_failed(const Destination *destination, Request *request, const Status *status)
{
	Write *write = request->state;
	FenceOutcome fence = fence_after_failure(status);

	request->status = *status;
	if (write->step == STEP_COMMITTING && status->code == STATUS_CODE_INVALID_ARGUMENT)
	{
		if (write->blamed)
			finish(request, REQUEST_REFUSED, fence);
		else
			start_commit(destination, write, STEP_BLAMING);
		return;
	}

	/* An aborted commit is over, so newer writes need not wait for its deadline. */
	request->in_doubt = write->step == STEP_COMMITTING && fence == FENCE_IN_DOUBT &&
						status->code != STATUS_CODE_ABORTED;
	finish(request, REQUEST_FAILED, write->step == STEP_ADVANCING ? FENCE_IN_DOUBT : fence);
}

static void
commit_succeeded(const Destination *destination, Request *request)
{
	Write *write = request->state;
	FenceOutcome fence = write->lease != NULL ? fence_read_versions(write->lease, write->reply)
											  : FENCE_VERSION_KNOWN;

	if (fence != FENCE_VERSION_KNOWN)
	{
		request->status =
			own_status(destination, STATUS_CODE_INTERNAL, "the commit did not change its fence");
		request->in_doubt = write->step == STEP_COMMITTING;
		finish(request, REQUEST_FAILED, fence);
	}
	else if (write->step == STEP_COMMITTING)
		finish(request, REQUEST_WRITTEN, fence);
	else if (write->step == STEP_BLAMING && request->row_count > 1)
		finish(request, REQUEST_REFUSED, fence);
	else
	{
		write->blamed |= write->step == STEP_BLAMING;
		if (write->lease != NULL)
			fence_release(write->lease, fence);
		seek_fence(destination, request);
	}
}

void
datastore_send(Destination *destination, Request *request)
{
	Write *write = palloc0(sizeof(Write));

	request->state = write;
	write->rows = request->rows;
	if (((const Datastore *) destination->state)->is_transactional)
		write->lease = fence_lease_create(destination);
	write->wait_until = transport_clock_ms() + destination->endpoint.timeout_ms;
	seek_fence(destination, request);

	/* The caller's bytes do not last, and these may yet have to be sent. */
	if (write->step != STEP_COMMITTING || request->row_count == 1)
		write->rows = bytes_copy(request->rows);
}

bool
datastore_poll(Destination *destination, Request *request)
{
	Write *write = request->state;

	if (write->step == STEP_WAITING)
		seek_fence(destination, request);
	while (write->step != STEP_WAITING && write->step != STEP_DONE)
	{
		Bytes message;
		RpcEvent event = rpc_poll(write->call, &message);

		if (event == RPC_PENDING)
			break;
		if (event == RPC_MESSAGE)
			write->reply = bytes_copy(message);
		else if (rpc_status(write->call)->code == STATUS_CODE_OK)
			commit_succeeded(destination, request);
		else
			commit_failed(destination, request, rpc_status(write->call));
	}
	return write->step == STEP_DONE;
}
