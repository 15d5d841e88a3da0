/*
 * bigquery.h
 *	  What the files of the BigQuery sink share.
 */
#ifndef GCSINK_BIGQUERY_H
#define GCSINK_BIGQUERY_H

#include "sinks/bigquery/schema.h"

/* With a batch and the descriptor beside it, such a row still fits a request of 20 MB. */
#define BQ_MAX_ROW_MB 16
#define BQ_BATCH_BYTES (1024 * 1024)

#define BQ_MAX_CLUSTERING_COLUMNS 4

#define BQ_COMMIT_TIME "_gcsink_commit_time"

/* A pending stream must be committed within a day, even after an outage. */
#define BQ_MAX_STAGE_MS (4 * 3600 * 1000)

/* How rows get into the table. */
typedef enum Method
{
	METHOD_APPEND,
	METHOD_UPSERT,
	METHOD_MERGE,
	METHOD_LOAD
} Method;

/* Destination.state.  Names are UTF-8. */
typedef struct Spool Spool;

typedef struct BigQuery
{
	const char *query;	 /* what is read in place of the table, or NULL */
	const char *dataset; /* may be NULL with a query */
	const char *table;
	const char *location; /* NULL unless the option is set */
	const char *path;	  /* the table, as the Storage API names it */
	const char *default_stream;
	Endpoint rest;
	Endpoint storage;
	Method method; /* Sink.learn may change it, unless an option gave it */
	bool mode_is_explicit;
	bool ignores_unknown_columns;
	bool clamps_floats;
	const char *restriction; /* on the rows that are read, or NULL */
	Field natural;			 /* a record of the columns, as gcsink would create them */
	Field written;			 /* the same, and then BQ_COMMIT_TIME if gcsink fills that in itself */

	/* Set by Sink.prepare, if the service says: "projects/P/locations/L". */
	const char *write_location;

	/* Set by Sink.learn. */
	Bytes facts;
	Binding *columns; /* for the fields of "written" */
	Bytes writer_schema;

	/* REQUIRED columns that may be made NULLABLE, and those in which a row has had a NULL. */
	Bitmapset *relaxable;
	Bitmapset *to_relax;

	Spool *spool;	/* the rows that wait for a direct upload, or NULL */
	int mismatches; /* connections in a row on which the service disowned the table or columns */

	/* Of the stage in a bucket: each object's URI, and how many rows it has. */
	json_t *objects;
} BigQuery;

typedef struct TableName
{
	const char *project;
	const char *dataset;
	const char *table;
} TableName;

/* What tables.get says. */
typedef struct RemoteTable
{
	json_t *resource;
	Field columns;
	const json_t *primary_key; /* an array of names, or NULL */
	const char *mode;		   /* from the label; NULL unless gcsink created the table */
	int staleness;			   /* the seconds of max_staleness that gcsink has set, or 0 */
} RemoteTable;

/* sink.c */
extern const Sink bigquery_sink;

/* The value of the label on a table that is created for it. */
extern const char *bq_method_label(Method method);
extern void bq_set_method(Destination *destination, Method method);

/* options.c */
extern const OptionSpec bq_options[];
extern void bq_check_options(List *options);
extern const char *bq_why_unused(const Destination *destination, const char *option, int column);
extern char *bq_base_url(const char *name, const char *value, const char *scheme);

/* create.c */
extern bool bq_partitions_by_time(const Destination *destination, const char *time);
extern Field bq_written_columns(const Destination *destination);
extern void bq_declare_layout(const Destination *destination, json_t *resource);
extern void bq_set_staleness(const Destination *destination, const char *location, int seconds);

/* convert.c.  Each sets two values, or refuses. */
extern bool bq_split_range(FieldType element, Bytes range, Value *bounds, Refusal *refusal);
extern bool bq_split_decimal(Bytes text, Value *parts, Refusal *refusal);

/* table.c */
extern char *bq_project_url(const char *project);
extern char *bq_table_path(const char *project, const char *dataset, const char *table);
extern char *bq_tables_url(const char *project, const char *dataset);
extern TableName bq_own_name(const Destination *destination);
extern const char *bq_table_location(const RemoteTable *table);
extern json_t *bq_new_table(TableName name, const char *label, json_t *fields);
extern bool bq_fetch_named(const Destination *destination, TableName name, RemoteTable *table);
extern void bq_read_table(json_t *resource, RemoteTable *table);
extern bool bq_fetch_table(const Destination *destination, RemoteTable *table);
extern bool bq_lists_name(const json_t *names, const char *name);
extern bool bq_in_primary_key(const RemoteTable *table, const char *name);
extern const char *bq_erased_field(const Destination *destination, const RemoteTable *table);

/* As the last scan in this process found it.  False if that found none, or there was no scan. */
extern bool bq_recall_table(const Destination *destination, RemoteTable *table);
extern void bq_relax(Destination *destination);
extern Bytes bq_prepare(Destination *destination, bool may_create);

/* alter.c */
extern void bq_alter_table(const Destination *destination, const char *location,
						   const char *action);
extern void bq_rename_column(Destination *destination, const char *name, const char *new_name);
extern void bq_drop_column(Destination *destination, const char *name);

/* descriptor.c */
extern void bq_learn(Destination *destination, Bytes facts);

/* encode.c */
extern void bq_append_key_text(StringInfo out, const ValueType *type, const Value *value);
extern bool bq_encode_key(Destination *destination, const Value *row, StringInfo out,
						  Refusal *refusal);
extern bool bq_encode_change(Destination *destination, const Change *change, StringInfo out,
							 Refusal *refusal);

/* append.c */
extern void bq_send(Destination *destination, Request *request);
extern bool bq_poll(Destination *destination, Request *request);

/* stream.c */
extern char *bq_routing(const char *parameter, const char *value);
extern int bq_storage_error(const Status *status);
extern char *bq_create_stream_on(Destination *destination, const char *table_path, bool pending);
extern bool bq_try_commit(Destination *destination, const char *stream, Status *status);
extern char *bq_stream_create(Destination *destination, bool pending);
extern int64 bq_stream_finalize(Destination *destination, const char *stream);
extern void bq_stream_commit(Destination *destination, const char *stream);

/* setup.c */
extern void bq_check_setup(Destination *destination, SetupReport *report);

/* scan.c */
extern void *bq_scan_begin(Destination *destination, const ScanSpec *spec);
extern bool bq_scan_next(void *state, Value *row);
extern double bq_scan_estimate(void *state);

/* import.c */
extern List *bq_list_tables(Destination *destination);
extern bool bq_describe_table(Destination *destination, TableDesc *table);

#define BQ_WRITE_METHOD(name) "/google.cloud.bigquery.storage.v1.BigQueryWrite/" name
#define BQ_READ_METHOD(name) "/google.cloud.bigquery.storage.v1.BigQueryRead/" name

/* protobuf-c's names for the Storage API's types, and for its macros and constants. */
#define StorageType(name) Google__Cloud__Bigquery__Storage__V1__##name
#define STORAGE(name) GOOGLE__CLOUD__BIGQUERY__STORAGE__V1__##name
#define STORAGE_ERROR(name) STORAGE(STORAGE_ERROR__STORAGE_ERROR_CODE__##name)
#define storage_descriptor(name) (&google__cloud__bigquery__storage__v1__##name##__descriptor)

#endif
