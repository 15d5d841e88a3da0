/*
 * stream.c
 *	  Creating, finalizing and committing write streams.
 */
#include "postgres.h"

#include "google/bigquery/write.pb-c.h"
#include "sinks/bigquery/bigquery.h"
#include "transport/backoff.h"
#include "transport/rpc.h"

/* Short, since other destinations wait meanwhile.  Delivery sits out a longer lag. */
#define LAG_ATTEMPTS 4
#define FIRST_DELAY_MS 100
#define MAX_DELAY_MS 500

typedef StorageType(StorageError) StorageError;
typedef StorageType(WriteStream) WriteStream;
typedef StorageType(FinalizeWriteStreamResponse) FinalizeWriteStreamResponse;
typedef StorageType(BatchCommitWriteStreamsResponse) BatchCommitWriteStreamsResponse;

char *
bq_routing(const char *parameter, const char *value)
{
	return psprintf("%s=%s", parameter, url_escape(value));
}

/* The code of the StorageError among the details, or 0. */
int
bq_storage_error(const Status *status)
{
	const StorageError *error = rpc_find_detail(status->details, storage_descriptor(storage_error));

	return error != NULL ? (int) error->code : 0;
}

/* The Write API gives either code for a missing table, and for one that it has yet to learn of. */
static bool
may_be_lag(const Status *status)
{
	return status->code == STATUS_CODE_NOT_FOUND || status->code == STATUS_CODE_PERMISSION_DENIED;
}

static void *
call_through_lag(const Destination *destination, const char *method, const char *routing,
				 const ProtobufCMessage *request, const ProtobufCMessageDescriptor *descriptor,
				 Status *status)
{
	for (int attempt = 1;; attempt++)
	{
		void *reply =
			rpc_call(&destination->endpoint, method, routing, request, descriptor, status);

		if (reply != NULL || !may_be_lag(status) || attempt == LAG_ATTEMPTS ||
			bq_storage_error(status) == STORAGE_ERROR(STREAM_NOT_FOUND))
			return reply;
		backoff_sleep(backoff_delay_ms(attempt - 1, FIRST_DELAY_MS, MAX_DELAY_MS));
	}
}

/* Only the REST API tells a missing table from a missing permission. */
static bool
table_is_gone(const Destination *destination, const Status *status)
{
	RemoteTable table;

	return may_be_lag(status) && !bq_fetch_table(destination, &table);
}

/* If a reply is lost, the repeat makes a second stream.  The first stays empty and expires. */
char *
bq_create_stream_on(Destination *destination, const char *table_path, bool pending)
{
	StorageType(CreateWriteStreamRequest) request = STORAGE(CREATE_WRITE_STREAM_REQUEST__INIT);
	WriteStream wanted = STORAGE(WRITE_STREAM__INIT);
	WriteStream *stream;
	Status status;

	wanted.type =
		pending ? STORAGE(WRITE_STREAM__TYPE__PENDING) : STORAGE(WRITE_STREAM__TYPE__COMMITTED);
	request.parent = (char *) table_path;
	request.write_stream = &wanted;
	stream = call_through_lag(destination, BQ_WRITE_METHOD("CreateWriteStream"),
							  bq_routing("parent", table_path), &request.base,
							  storage_descriptor(write_stream), &status);
	if (stream == NULL && table_is_gone(destination, &status))
		destination_missing(destination);
	if (stream == NULL)
		status_raise(&status, "create a write stream for BigQuery table \"%s\"",
					 destination->address);
	return stream->name;
}

char *
bq_stream_create(Destination *destination, bool pending)
{
	return bq_create_stream_on(destination, ((const BigQuery *) destination->state)->path, pending);
}

static bool
stream_is_gone(StatusCode code, int error)
{
	return code == STATUS_CODE_NOT_FOUND || error == STORAGE_ERROR(STREAM_NOT_FOUND) ||
		   error == STORAGE_ERROR(INVALID_STREAM_STATE);
}

int64
bq_stream_finalize(Destination *destination, const char *stream)
{
	StorageType(FinalizeWriteStreamRequest) request = STORAGE(FINALIZE_WRITE_STREAM_REQUEST__INIT);
	FinalizeWriteStreamResponse *reply;
	Status status;
	int error;

	request.name = (char *) stream;
	reply = call_through_lag(destination, BQ_WRITE_METHOD("FinalizeWriteStream"),
							 bq_routing("name", stream), &request.base,
							 storage_descriptor(finalize_write_stream_response), &status);
	if (reply != NULL)
		return reply->row_count;

	error = bq_storage_error(&status);
	if (table_is_gone(destination, &status))
		return STREAM_TABLE_GONE;
	if (stream_is_gone(status.code, error))
		return STREAM_GONE;
	status_raise(&status, "finalize a write stream of BigQuery table \"%s\"", destination->address);
}

/* The status is NOT_FOUND if the stream has gone. */
bool
bq_try_commit(Destination *destination, const char *stream, Status *status)
{
	StorageType(BatchCommitWriteStreamsRequest) request =
		STORAGE(BATCH_COMMIT_WRITE_STREAMS_REQUEST__INIT);
	BatchCommitWriteStreamsResponse *reply;
	const StorageError *error;
	char *end;

	/* TABLE/streams/ID */
	request.parent = pstrdup(stream);
	for (int i = 0; i < 2 && (end = strrchr(request.parent, '/')) != NULL; i++)
		*end = '\0';
	request.n_write_streams = 1;
	request.write_streams = (char **) &stream;
	reply = call_through_lag(destination, BQ_WRITE_METHOD("BatchCommitWriteStreams"),
							 bq_routing("parent", request.parent), &request.base,
							 storage_descriptor(batch_commit_write_streams_response), status);
	if (reply == NULL)
		return false;

	/* A commit that fails is still a call that succeeds. */
	error = reply->n_stream_errors > 0 ? reply->stream_errors[0] : NULL;
	if (reply->commit_time != NULL ||
		(error != NULL && error->code == STORAGE_ERROR(STREAM_ALREADY_COMMITTED)))
		return true;
	status->code = error != NULL && stream_is_gone(STATUS_CODE_OK, (int) error->code)
					   ? STATUS_CODE_NOT_FOUND
					   : STATUS_CODE_FAILED_PRECONDITION;
	status->message = error != NULL ? remote_message(bytes_of_string(error->error_message), NIL)
									: "the reply has no commit time";
	return false;
}

void
bq_stream_commit(Destination *destination, const char *stream)
{
	Status status;

	if (!bq_try_commit(destination, stream, &status))
		status_raise(&status, "commit a write stream of BigQuery table \"%s\"",
					 destination->address);
}
