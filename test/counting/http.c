/* As much of HTTP/1.1 as JSON requests with a Content-Length need. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "counting.h"

#define UPLOAD_PREFIX "/upload"
#define LENGTH_HEADER "\r\nContent-Length:"

json_t *stock;

typedef struct Request
{
	Buffer input;
	size_t head_length; /* 0 until the whole head has come */
	size_t body_length;
} Request;

static void
write_response(Buffer *output, int status, json_t *body)
{
	char *text = json_dumps(body, 0);

	buffer_printf(output,
				  "HTTP/1.1 %d -\r\nContent-Type: application/json" LENGTH_HEADER " %zu\r\n\r\n%s",
				  status, text ? strlen(text) : 0, text ? text : "");
	free(text);
	json_decref(body);
}

/* Each row has a line.  The lines that frame a multipart body end in CRLF. */
static void
count_lines(const Request *request)
{
	const uint8_t *at = request->input.data + request->head_length;
	const uint8_t *end = at + request->body_length;

	for (; (at = memchr(at, '\n', end - at)) != NULL; at++)
		bigquery_rows += at[-1] != '\r';
}

static bool
respond(Connection *connection, const Request *request)
{
	const char *head = (const char *) request->input.data;
	char verb[16];
	char path[4096];
	json_t *body;
	json_t *result = NULL;
	Reply reply = {0};
	int status = 200;

	if (sscanf(head, "%15s %4095[^ ?]", verb, path) != 2)
		return false;

	/* The observer's own request is not delayed. */
	if (strcmp(path, "/count") == 0)
	{
		write_response(&connection->output, 200,
					   json_pack("{sI sI sI}", "bigtable", (json_int_t) bigtable_rows, "bigquery",
								 (json_int_t) bigquery_rows, "datastore",
								 (json_int_t) datastore_rows));
		return true;
	}
	body = json_loadb(head + request->head_length, request->body_length, 0, NULL);
	if (strcmp(path, "/stock") == 0)
	{
		json_decref(stock);
		stock = json_incref(body);
		result = json_object();
	}
	else if (strstr(path, "/storage/v1/") != NULL)
	{
		/* Every bucket exists and is empty. */
		count_lines(request);
		result = json_object();
	}
	else if (starts_with(text_slice(path), UPLOAD_PREFIX))
	{
		const char *job = memchr(head + request->head_length, '{', request->body_length);

		body = json_loadb(job, head + request->head_length + request->body_length - job,
						  JSON_DISABLE_EOF_CHECK, NULL);
		count_lines(request);
		status = bigquery_rest(verb, path + strlen(UPLOAD_PREFIX), body, &result);
	}
	else
		status = bigquery_rest(verb, path, body, &result);
	write_response(&reply.bytes, status, result);
	json_decref(body);
	reply_later(connection, reply);
	return true;
}

/* Makes the head a C string, once it is complete. */
static bool
read_head(Connection *connection, Request *request)
{
	char *head = (char *) request->input.data;
	char *end = memmem(head, request->input.length, "\r\n\r\n", 4);
	const char *length;

	if (end == NULL)
		return false;
	*end = '\0';
	length = strcasestr(head, LENGTH_HEADER);
	request->head_length = end + 4 - head;
	request->body_length = length ? strtoul(length + strlen(LENGTH_HEADER), NULL, 10) : 0;
	if (strcasestr(head, "\r\nExpect: 100-continue"))
		buffer_printf(&connection->output, "HTTP/1.1 100 Continue\r\n\r\n");
	return true;
}

static void
http_open(Connection *connection)
{
	connection->state = allocate(sizeof(Request));
}

static bool
http_receive(Connection *connection, Slice bytes)
{
	Request *request = connection->state;

	buffer_append(&request->input, bytes.data, bytes.length);
	while ((request->head_length > 0 || read_head(connection, request)) &&
		   request->input.length - request->head_length >= request->body_length)
	{
		if (!respond(connection, request))
			return false;
		buffer_consume(&request->input, request->head_length + request->body_length);
		request->head_length = 0;
	}
	return true;
}

static bool
http_deliver(Connection *connection, const Reply *reply)
{
	buffer_append(&connection->output, reply->bytes.data, reply->bytes.length);
	return true;
}

static void
http_close(Connection *connection)
{
	Request *request = connection->state;

	buffer_free(&request->input);
	free(request);
}

const Protocol http_protocol = {http_open, http_receive, http_deliver, http_close};
