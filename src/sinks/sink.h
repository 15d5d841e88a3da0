/*
 * sink.h
 *	  What a service must provide, and all that the rest of gcsink knows of one.
 *
 * A sink encodes rows, sends requests and scans.  Batching, order, retries, the journal and
 * rejected rows are delivery's business.  Sinks never read catalogs and may run outside a
 * transaction.  Nothing has a close function: handles hang on memory contexts.
 */
#ifndef GCSINK_SINK_H
#define GCSINK_SINK_H

#include "nodes/bitmapset.h"

#include "change/value.h"
#include "sinks/options.h"
#include "sinks/scan_spec.h"
#include "transport/endpoint.h"
#include "transport/status.h"

typedef struct Sink Sink;
typedef struct SetupReport SetupReport;

/* How a destination keeps a repeated or late request from doing harm. */
typedef enum WriteMode
{
	/* Rows are appended to a stream at known offsets.  There are no updates or deletes. */
	WRITE_APPEND,

	/* Per key, the highest stamp wins, in whatever order requests arrive. */
	WRITE_STAMPED,

	/* Per key, the last request wins, and the sink shuts out those that it gave up on. */
	WRITE_FENCED,

	/* Per key, the last request wins, and one in doubt may land until its deadline has passed. */
	WRITE_UNFENCED
} WriteMode;

/* For Destination.guarantee, which may also say in other words what has been given up. */
#define GUARANTEE_EXACTLY_ONCE "exactly once"
#define GUARANTEE_AT_LEAST_ONCE "at least once"

/* A remote table, as seen through one table description by one user mapping. */
typedef struct Destination
{
	MemoryContext context; /* holds this and whatever the sink adds to it */
	const Sink *sink;
	const TableDesc *table;
	List *options; /* the table's, then the server's */
	const char *server_name;

	/* From the options that all services share.  These names are UTF-8. */
	const char *project_id;
	const char *table_name;
	const char **column_names;

	/* Its address is emulator_host, endpoint or the sink's default; copy it for other hosts. */
	Endpoint endpoint;

	/*
	 * In a sender: a name of letters, digits and dashes that no other sender anywhere has, and
	 * that is the same again after a crash.  NULL elsewhere.
	 */
	const char *sender_name;

	/* Sink.prepare must report a missing table, since a new one would lack the earlier rows. */
	bool must_exist;

	/* The next Sink.prepare may go by what a scan has just found, and need not ask again. */
	bool was_just_scanned;

	/* It serves a statement on a foreign table, which loses nothing by being refused. */
	bool for_statement;

	/* Set by Sink.open. */
	const char *address; /* the remote table's full name, in the server encoding */
	WriteMode mode;
	int batch_rows;	 /* at most this many rows go in a request */
	int batch_bytes; /* a request takes no further row once it has this many bytes */
	void *state;

	/* Where options say how keys are made: a text that differs if they make them differently. */
	const char *key_layout;

	/* The key column that Sink.settle_key may change; -1 at first. */
	int settled_column;

	/* It may change these too.  Columns with equal places are one and the same remotely. */
	const char **column_places;
	const char *guarantee;	  /* for the status views; GUARANTEE_EXACTLY_ONCE at first */
	bool clears_undeclared;	  /* a write empties the remote columns that the table lacks */
	bool skips_nulls;		  /* a NULL leaves the remote value as it is */
	bool keeps_versions;	  /* a write of a key does not make the one before needless */
	Bitmapset *nullable_keys; /* key columns in which Sink.encode_key takes a NULL */

	/* WRITE_APPEND: requests go to no stream of their own, so a repeated one doubles its rows. */
	bool may_repeat_rows;

	/*
	 * Rows go to a stage, which is published so long after its first row, or when it has so many
	 * rows, or when somebody waits for them.  Sink.learn may still change these.
	 */
	bool is_staged;
	int stage_ms;
	int stage_rows; /* no limit unless it is positive */

	/* If positive, a stage ends at about this size, even within a transaction. */
	int stage_bytes;
	int stage_row_overhead; /* what a row takes there beyond its encoding */

	/* If positive, a stage also ends at about so many requests. */
	int stage_requests;

	/* If positive, no more stages than this are published in a day, whoever waits for them. */
	int daily_stages;
} Destination;

/* Orders changes, and is the same when one is replayed.  Compared member by member. */
typedef struct Stamp
{
	TimestampTz time;
	uint64 position;
	uint64 ordinal;
} Stamp;

/* A row to store whole, or a key to delete. */
typedef struct Change
{
	Value *row;	 /* of a delete, only the key columns mean anything */
	Bytes key;	 /* from Sink.encode_key; empty with WRITE_APPEND */
	Stamp stamp; /* zero if the change is only tried or compared */
	bool is_delete;

	/* Only whether it is refused matters, and its encoding is thrown away. */
	bool is_trial;

	/* It stands for a delete and then this row, so undeclared cells and properties go too. */
	bool follows_delete;

	/* It must show even where another writer has left a version with a later time. */
	bool overrides_newer;
} Change;

/* Why a row cannot be stored as it is. */
typedef struct Refusal
{
	int column; /* -1 if it is the row as a whole */
	int sqlstate;
	const char *reason; /* a sentence that gives the limit */
	const char *hint;	/* a sentence that gives the fix, or NULL */
	Value nearest;		/* what on_unrepresentable 'clamp' would store; NULL if nothing */
} Refusal;

typedef enum RequestOutcome
{
	REQUEST_WRITTEN,

	/* Not a row's fault.  The rows that are not marked as written will be sent again. */
	REQUEST_FAILED,

	/*
	 * Some row's own fault, which no repeat will cure.  Mark it if the service named it for sure,
	 * as WRITE_APPEND must; otherwise delivery halves the request until it is alone.
	 */
	REQUEST_REFUSED,

	/* The remote table is gone or is no longer as Sink.prepare found it. */
	REQUEST_STALE,

	/* WRITE_APPEND: the stream already has rows at this offset. */
	REQUEST_OFFSET_TAKEN,

	/* WRITE_APPEND: the stream has expired or was finalized. */
	REQUEST_STREAM_CLOSED
} RequestOutcome;

#define STREAM_GONE (-1)
#define STREAM_TABLE_GONE (-2) /* and with it whatever the stream had written */

typedef struct RowOutcome
{
	bool written;
	const char *refusal; /* the service's words, in the request's memory context */
} RowOutcome;

/*
 * One attempt to write some rows.  It has a memory context of its own, which is current in
 * Sink.send and Sink.poll and goes once the outcome is known, or along with the destination's.
 */
typedef struct Request
{
	Bytes rows; /* what Sink.encode_change gave, end to end; valid during Sink.send only */
	int row_count;
	const char *stream; /* of an append or a stage, or NULL */
	int64 offset;
	void *state;

	/* Set by the time that Sink.poll returns true. */
	RequestOutcome outcome;
	Status status;			  /* unless all was written */
	bool in_doubt;			  /* rows not marked as written may have landed, or may yet */
	RowOutcome *row_outcomes; /* row_count of them, zeroed at first */
} Request;

typedef enum PlanOutcome
{
	PLAN_RUNNING,
	PLAN_DONE,
	PLAN_FAILED, /* none of its rows shows, or ever will */
	PLAN_UNKNOWN /* the service has forgotten it */
} PlanOutcome;

/* Where a service has no schema, Sink.describe_table looks at so many rows. */
#define IMPORT_SAMPLE_ROWS 1000

struct Sink
{
	const char *name;  /* as in the name of its validator function */
	const char *title; /* for messages */
	const char *default_endpoint;
	int default_timeout_ms;
	const OptionSpec *options; /* beyond those that all services share */
	int request_cost;		   /* a scan's first row takes as long as so many later ones */
	bool summarizes;		   /* it may be given a ScanSpec.summary */
	bool sorts;				   /* it may meet ScanSpec.needs_order */
	bool trims_numbers;		   /* 1.0 and 1.00 are one key */

	/*
	 * Raises if options contradict each other; may be NULL.  It is given those of each DDL
	 * statement, which are only a part of what will apply, and all of a table's before Sink.open.
	 */
	void (*check_options)(List *options);

	/*
	 * Both may be NULL.  The one gives the names of columns that the options make part of the key,
	 * listed in key_columns or not.  The other says if the service chooses the keys of new rows.
	 */
	List *(*implied_key_columns)(List *options);
	bool (*allocates_keys)(List *options);

	/* Reads the options and the description, and raises if they are unusable.  Calls nobody. */
	void (*open)(Destination *destination);

	/*
	 * When a table is defined: raises if options that only Sink.prepare reads do not suit it.  It
	 * is given the options that are not the server's defaults.  Calls nobody, and may be NULL.
	 */
	void (*check_definition)(const Destination *destination, List *own_options);

	/*
	 * A sentence if the table, or that column unless it is -1, can have no use for an option that
	 * it has been given, and otherwise NULL.  Calls nobody.
	 */
	const char *(*why_unused)(const Destination *destination, const char *option, int column);

	/*
	 * Makes sure that the remote table can take these rows.  If may_create, it creates what is
	 * missing, with a NOTICE; it adds missing columns where that is how the service works.  Raises
	 * on failure.  Returns what Sink.learn needs to know, which is stored for later releases too.
	 */
	Bytes (*prepare)(Destination *destination, bool may_create);

	/* May be NULL.  Starts the first call of a Sink.prepare that will follow a short scan. */
	void (*begin_prepare)(Destination *destination);

	/*
	 * NULL unless the service keeps a list of each table's columns.  The names are UTF-8, as in
	 * Destination.column_names.  Both raise on failure, and do nothing if there is no such column.
	 */
	void (*rename_column)(Destination *destination, const char *name, const char *new_name);
	void (*drop_column)(Destination *destination, const char *name);

	/* Takes in the result of a prepare, perhaps of another process.  NULL if there is no need. */
	void (*learn)(Destination *destination, Bytes facts);

	/*
	 * Before a foreign table's row is stored: gives Destination.settled_column the value that a
	 * scan will show, and returns whether that changed it.  Only key columns are set, and they may
	 * be NULL.  For an insert it may ask the service for a new key, and raises if that fails.
	 */
	bool (*settle_key)(Destination *destination, Value *row, bool is_insert);

	/*
	 * Appends bytes that are equal just if two rows are the same remote row.  Only nullable_keys
	 * can be NULL.  Needs no Sink.learn, and takes key values in any form that Sink.scan_next
	 * gives.
	 */
	bool (*encode_key)(Destination *destination, const Value *row, StringInfo out,
					   Refusal *refusal);

	/*
	 * Appends the change as it goes in a request, or refuses whatever the service would refuse or
	 * alter.  Runs for every row, in a short-lived memory context.
	 */
	bool (*encode_change)(Destination *destination, const Change *change, StringInfo out,
						  Refusal *refusal);

	/*
	 * As a rule, neither waits for the service.  Many requests are in flight at once, and are
	 * polled oldest first after each rpc_wait() and at least every 100 ms.  Each ends within the
	 * endpoint's timeout or a small multiple of it; with WRITE_UNFENCED that timeout is the call's
	 * deadline.
	 */
	void (*send)(Destination *destination, Request *request);
	bool (*poll)(Destination *destination, Request *request);

	/*
	 * WRITE_APPEND.  These wait for the service and raise on failure.  The rows of a pending stream
	 * show only once it is finalized and committed; both steps may be repeated.  Finalizing returns
	 * the stream's length, or STREAM_GONE or STREAM_TABLE_GONE.
	 */
	char *(*stream_create)(Destination *destination, bool pending);
	int64 (*stream_finalize)(Destination *destination, const char *stream);
	void (*stream_commit)(Destination *destination, const char *stream);

	/*
	 * Destination.is_staged.  These wait for the service and raise on failure.  A stage is a stream
	 * that takes requests at known offsets, and whose rows do not show.  Sealing it gives a plan,
	 * which is stored for later releases too and holds whatever depends on columns or options.
	 * Publishing takes the plan as far as it goes without waiting for a job, and sets *status if it
	 * has failed.  It may be repeated by any process, and then comes to the same end.
	 */
	char *(*stage_begin)(Destination *destination);
	Bytes (*stage_seal)(Destination *destination, const char *stream, int64 length);
	PlanOutcome (*stage_publish)(Destination *destination, Bytes plan, Status *status);

	/* WRITE_APPEND: a plan, as above, that removes every row. */
	Bytes (*plan_truncation)(Destination *destination);

	/*
	 * A scan needs no Sink.prepare, streams its rows, and lasts as long as the memory context that
	 * was current when it began.  It sees every acknowledged write.  A row is valid until the next
	 * one is asked for, and may point into the short-lived context that is then current.
	 * Only a scan for a summary may be declined, with NULL.
	 */
	void *(*scan_begin)(Destination *destination, const ScanSpec *spec);
	bool (*scan_next)(void *scan, Value *row);

	/* Once a scan of the whole table has given rows: about how many there are in all. */
	double (*scan_estimate)(void *scan);

	/*
	 * For IMPORT FOREIGN SCHEMA, whose remote schema is the value of schema_option.  The
	 * destination's own columns mean nothing.  Listing gives UTF-8 names.  Describing sets the
	 * columns, the key and any further options, or warns and returns false.
	 */
	const char *schema_option;
	List *(*list_tables)(Destination *destination);
	bool (*describe_table)(Destination *destination, TableDesc *table);

	/* Reports through setup.h, changing nothing.  An error counts as not reachable.  May be NULL.
	 */
	void (*check_setup)(Destination *destination, SetupReport *report);
};

/* Fills in a refusal, and returns false for the encoder to return. */
extern bool refuse(Refusal *refusal, int column, int sqlstate, const char *hint, const char *reason,
				   ...) pg_attribute_printf(5, 6);

/* Refuses a date or timestamp outside the years 1 to 9999, and offers the nearest one inside. */
extern bool check_civil_range(const Destination *destination, int column, ValueKind kind,
							  int64 value, Refusal *refusal);

/* A server option without which the sink cannot work, as UTF-8.  Raises if it is not set. */
extern const char *destination_require_option(const Destination *destination, const char *name);

/* Raises unless the table has a key. */
extern void destination_require_key(const Destination *destination);

/* Raises because the remote table does not exist, and either may not be created or is only read. */
extern gcsink_noreturn void destination_missing(const Destination *destination);

#endif
