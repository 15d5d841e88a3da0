/*
 * The benchmarks' counting endpoint: it acknowledges writes to Bigtable, Datastore and BigQuery
 * without storing them, and makes up rows for reads, cheaply enough not to be what is measured.
 *
 * main.c has the sockets and the delay, grpc.c and http.c the two protocols, and each service has
 * a file of handlers. Field numbers are those of Google's messages, named in the comments.
 */
#ifndef COUNTING_H
#define COUNTING_H

#include <jansson.h>
#include <openssl/ssl.h>

#include "wire.h"

typedef enum Status
{
	STATUS_MORE = -1, /* a handler has another message for the same request */
	STATUS_OK = 0,
	STATUS_INVALID_ARGUMENT = 3,
	STATUS_NOT_FOUND = 5,
	STATUS_ALREADY_EXISTS = 6,
	STATUS_OUT_OF_RANGE = 11,
	STATUS_UNIMPLEMENTED = 12
} Status;

typedef struct Reply
{
	Buffer bytes;
	int32_t stream_id; /* this and the rest are for gRPC */
	bool ends_call;
	Status status;
} Reply;

typedef struct Connection Connection;

/* Functions that return false have the connection closed. */
typedef struct Protocol
{
	void (*open)(Connection *connection);
	bool (*receive)(Connection *connection, Slice bytes);
	bool (*deliver)(Connection *connection, const Reply *reply);
	void (*close)(Connection *connection);
	bool (*refill)(Connection *connection); /* NULL unless it holds output back for want of room */
} Protocol;

struct Connection
{
	int socket;
	SSL *tls; /* NULL in plaintext */
	bool has_begun;
	const Protocol *protocol;
	void *state; /* the protocol's */
	Buffer output;
	bool awaits_room;
};

extern const Protocol grpc_protocol;
extern const Protocol http_protocol;

/* Takes over the reply's bytes, and has it delivered after the latency. Order is kept. */
extern void reply_later(Connection *connection, Reply reply);

/* A gRPC handler appends one message to reply, or fails the call. */
typedef struct Exchange
{
	Slice request;
	Buffer *reply;
	int64_t *memory; /* starts at 0, and lasts from one request of a call to the next */
} Exchange;

typedef struct Method
{
	const char *path;
	Status (*handler)(Exchange exchange);
} Method;

/* Each list ends with a NULL path. */
extern const Method bigtable_methods[];
extern const Method datastore_methods[];
extern const Method bigquery_methods[];

extern Status reply_empty(Exchange exchange);

/* Returns the HTTP status, and in *reply a new reference or NULL. */
extern int bigquery_rest(const char *verb, const char *path, json_t *body, json_t **reply);

/*
 * What a POST to /stock has set.  Every table reads as "rows" rows, with the keys from FIRST_KEY
 * on. They are copies of the last row that was written while there were none or, for BigQuery, of
 * "avro_row", the bytes that follow the key in a record of "avro_schema".  A query for one key
 * gets the schema and the row of "look_up", which is a reply of jobs.query.
 */
extern json_t *stock;

#define stocked_rows() json_integer_value(json_object_get(stock, "rows"))

/* So that all keys have as many digits, and sort as their text does. */
#define FIRST_KEY 100000000

#define READ_REPLY_BYTES (1 << 20)

extern int64_t bigtable_rows;
extern int64_t datastore_rows;
extern int64_t bigquery_rows;

#endif
