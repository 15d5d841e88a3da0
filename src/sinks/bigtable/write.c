/*
 * write.c
 *	  Sending a MutateRows request, and judging its replies.
 *
 * The replies report on the entries in any order, and may leave some out.  Bigtable can fail an
 * entry for the fault of another, so no row is ever named as the refused one.
 */
#include "postgres.h"

#include "change/wire.h"
#include "sinks/bigtable/bigtable.h"
#include "transport/rpc.h"

/* From proto/google/bigtable/data.proto and proto/google/rpc/status.proto. */
enum
{
	REQUEST_TABLE_NAME = 1,
	REQUEST_APP_PROFILE_ID = 3,
	RESPONSE_ENTRIES = 1,
	ENTRY_INDEX = 1,
	ENTRY_STATUS = 2,
	RPC_STATUS_CODE = 1,
	RPC_STATUS_MESSAGE = 2
};

/* How the emulator's message starts, under INTERNAL, where the service says NOT_FOUND. */
#define EMULATOR_UNKNOWN_FAMILY "unknown family"

/* FeatureFlags with retry_info, in base64.  Without it the service never says how long to wait. */
#define FEATURES "OAE="

typedef struct Attempt
{
	RpcCall *call;
	bool *reported; /* per row */
	int reported_count;
} Attempt;

void
bigtable_send(Destination *destination, Request *request)
{
	const Bigtable *bigtable = destination->state;
	Attempt *attempt = palloc0(sizeof(Attempt));
	RpcHeader features = {"bigtable-features", bytes_of_string(FEATURES)};
	StringInfoData message;

	attempt->reported = palloc0(sizeof(bool) * request->row_count);
	request->state = attempt;
	request->outcome = REQUEST_WRITTEN;
	request->in_doubt = false;

	initStringInfo(&message);
	wire_write_bytes(&message, REQUEST_TABLE_NAME, bytes_of_string(bigtable->table_path));
	wire_write_bytes(&message, REQUEST_APP_PROFILE_ID, bytes_of_string(bigtable->app_profile_id));
	attempt->call = rpc_start_with_headers(
		&destination->endpoint, BIGTABLE_DATA_METHOD("MutateRows"), bigtable->data_routing,
		list_make1(&features), destination->endpoint.timeout_ms);
	rpc_send_joined(attempt->call, bytes_of_buffer(&message), request->rows, true);
}

/* Does the code say that the service turned the write down, so that it can never land? */
static bool
is_definite(StatusCode code)
{
	switch (code)
	{
		case STATUS_CODE_INVALID_ARGUMENT:
		case STATUS_CODE_NOT_FOUND:
		case STATUS_CODE_PERMISSION_DENIED:
		case STATUS_CODE_RESOURCE_EXHAUSTED:
		case STATUS_CODE_FAILED_PRECONDITION:
		case STATUS_CODE_OUT_OF_RANGE:
		case STATUS_CODE_UNIMPLEMENTED:
		case STATUS_CODE_UNAUTHENTICATED:
			return true;
		default:
			return false;
	}
}

/*
 * Of several kinds of failure in one request, the one to cure first is its outcome: a search for
 * a refused row makes sense only once the table is there and the service is well.
 */
static int
urgency(RequestOutcome outcome)
{
	switch (outcome)
	{
		case REQUEST_STALE:
			return 3;
		case REQUEST_FAILED:
			return 2;
		case REQUEST_REFUSED:
			return 1;
		default:
			return 0;
	}
}

static void
fail_entry(const Destination *destination, Request *request, StatusCode code, Bytes message)
{
	Bytes family_words = bytes_of_string(EMULATOR_UNKNOWN_FAMILY);
	RequestOutcome outcome = REQUEST_FAILED;

	if (code == STATUS_CODE_NOT_FOUND ||
		bytes_equal(bytes_make(message.data, Min(message.len, family_words.len)), family_words))
		outcome = REQUEST_STALE;
	else if (code == STATUS_CODE_INVALID_ARGUMENT)
		outcome = REQUEST_REFUSED;
	else if (!is_definite(code))
		request->in_doubt = true;

	if (urgency(outcome) > urgency(request->outcome))
	{
		request->outcome = outcome;
		request->status = (Status){.code = code,
								   .message = remote_message(message, NIL),
								   .address = destination->endpoint.address};
	}
}

static void
read_entry(const Destination *destination, Request *request, Bytes entry)
{
	Attempt *attempt = request->state;
	uint64 index = 0;
	uint64 code = STATUS_CODE_OK;
	Bytes status = {0};
	Bytes message = {0};
	WireField field;

	while (wire_read_field(&entry, &field))
	{
		if (field.number == ENTRY_INDEX)
			index = field.integer;
		else if (field.number == ENTRY_STATUS)
			status = field.bytes;
	}
	while (wire_read_field(&status, &field))
	{
		if (field.number == RPC_STATUS_CODE)
			code = field.integer;
		else if (field.number == RPC_STATUS_MESSAGE)
			message = field.bytes;
	}

	/* Whichever row was meant stays unreported, and so is sent again. */
	if (index >= (uint64) request->row_count)
		return;

	if (code != STATUS_CODE_OK)
	{
		request->row_outcomes[index].written = false;
		fail_entry(destination, request,
				   code <= STATUS_CODE_UNAUTHENTICATED ? (StatusCode) code : STATUS_CODE_UNKNOWN,
				   message);
	}
	else if (!attempt->reported[index])
		request->row_outcomes[index].written = true;
	attempt->reported_count += !attempt->reported[index];
	attempt->reported[index] = true;
}

/*
 * The call has ended without a word on some rows.  Its own status is never taken as a row's
 * fault: the encoder keeps to the limits on rows, which leaves the options as the likely cause.
 */
static void
fail_unreported(Request *request, Status status)
{
	const Attempt *attempt = request->state;
	RequestOutcome outcome = status.code == STATUS_CODE_NOT_FOUND ? REQUEST_STALE : REQUEST_FAILED;

	if (status.code == STATUS_CODE_OK)
	{
		status.code = STATUS_CODE_INTERNAL;
		status.message = psprintf("the reply left out %d of %d rows",
								  request->row_count - attempt->reported_count, request->row_count);
	}

	/* Once the service has begun on a request, no status vouches for the rest of it. */
	if (attempt->reported_count > 0 || !(status.never_sent || is_definite(status.code)))
		request->in_doubt = true;

	if (urgency(outcome) >= urgency(request->outcome))
	{
		request->outcome = outcome;
		request->status = status;
	}
}

bool
bigtable_poll(Destination *destination, Request *request)
{
	Attempt *attempt = request->state;
	RpcEvent event;
	Bytes reply;
	WireField field;

	while ((event = rpc_poll(attempt->call, &reply)) == RPC_MESSAGE)
	{
		while (wire_read_field(&reply, &field))
		{
			if (field.number == RESPONSE_ENTRIES && field.type == WIRE_BYTES)
				read_entry(destination, request, field.bytes);
		}
	}
	if (event == RPC_PENDING)
		return false;
	if (attempt->reported_count < request->row_count)
		fail_unreported(request, *rpc_status(attempt->call));
	return true;
}
