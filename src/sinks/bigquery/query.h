/*
 * query.h
 *	  Reading through query jobs, and the GoogleSQL for them and for the Read API.
 */
#ifndef GCSINK_BIGQUERY_QUERY_H
#define GCSINK_BIGQUERY_QUERY_H

#include "sinks/bigquery/bigquery.h"

/* job.c */

typedef struct QueryJob
{
	const Destination *destination;
	const char *location; /* may be NULL */
	const char *sql;
	json_t *parameters; /* an array, or NULL */
	bool is_fresh; /* it sees every change that BigQuery has taken, whatever max_staleness says */
	bool is_small; /* its rows are asked for in the same request */
	bool is_trial; /* there is another way, should BigQuery refuse it */
} QueryJob;

extern char *bq_new_job_id(void);

/* Both give the job as it is now, or NULL: if there is none, or with *status set. */
extern json_t *bq_find_job(const Destination *destination, const char *id, const char *location);
extern json_t *bq_job_resource(const Destination *destination, const char *id, const char *location,
							   json_t *configuration);
extern json_t *bq_insert_job(const Destination *destination, const char *id, const char *location,
							 json_t *configuration, Status *status);

extern bool bq_job_is_done(const json_t *job);

/* Of a job that is done.  Sets *status if it has failed. */
extern bool bq_job_has_succeeded(const Destination *destination, const json_t *job, Status *status);

/* The finished job, or NULL with *status set if the statement was refused or has failed. */
extern json_t *bq_run_once(const QueryJob *query, Status *status);

/*
 * The finished job or, for a small query, perhaps a reply of jobs.query.  Raises on failure, but
 * returns NULL for a trial that is refused.  A job that an error leaves running is cancelled.
 */
extern json_t *bq_run_statement(const QueryJob *query);

/* The table that holds the result, given what bq_run_statement() returned. */
extern TableName bq_result_table(const QueryJob *query, json_t *job);

/* sql.c */

extern char *bq_quote_name(const char *name);
extern char *bq_quote_table(TableName name);

/* What a result table calls a local column. */
extern char *bq_result_name(int column);

/* False if the field cannot hold the value, so that no row has it. */
extern bool bq_parameter_text(const Destination *destination, int column, const Field *field,
							  const Value *value, Bytes *text);

/* text is the value's from bq_parameter_text(). */
extern char *bq_literal(const Field *field, const Value *value, Bytes text);

/* jansson passes a failure to allocate on as NULL, which must not just leave a value out. */
extern void bq_require(int result);

extern json_t *bq_scalar_type(const Field *field);
extern json_t *bq_scalar_value(Bytes text);

/* Returns the array that takes the parameter's values. */
extern json_t *bq_add_array_parameter(json_t *parameters, const char *name, json_t *element_type);

/* lookup.c */

typedef struct Lookup Lookup;

/* NULL if BigQuery cannot compare some part of the key. */
extern Lookup *bq_lookup_plan(const Destination *destination, const RemoteTable *table,
							  const ScanSpec *spec);

/* Those of the keys that the fields can hold. */
extern int bq_lookup_key_count(const Lookup *lookup);
extern void bq_lookup_append_where(const Lookup *lookup, StringInfo sql);

/* The parameters for as many of the remaining keys as one job takes.  NULL if there are none. */
extern json_t *bq_lookup_take_keys(Lookup *lookup);

/* page.c */

typedef struct ResultPage ResultPage;

/* The columns of the result in a reply of jobs.query. */
extern Field bq_page_columns(const json_t *reply);

/* Arguments as for bq_decoder_make().  NULL unless the reply holds all the rows of its result. */
extern ResultPage *bq_page_open(const Destination *destination, const json_t *reply,
								const char **names, bool allow_missing);
extern bool bq_page_next(ResultPage *page, Value *row);

/* select.c */

typedef struct Select
{
	const Destination *destination;
	const Field **fields; /* per column; NULL if the remote table lacks it */
	json_t *parameters;
	bool is_filtered;
} Select;

extern Select *bq_select_begin(const Destination *destination, const RemoteTable *table);

/* The table or the query, as it stands after FROM. */
extern char *bq_source(const Destination *destination);

/* Up to WHERE.  names has a name for each local column, or NULL to leave it out. */
extern void bq_append_select(StringInfo sql, const Select *select, const char **names);

/* Can BigQuery tell which rows the reader will keep? */
extern bool bq_can_limit(const Select *select, const ScanSpec *spec);
extern bool bq_can_order(const Select *select, List *order);
extern void bq_append_order(StringInfo sql, const Select *select, const ScanSpec *spec);

/* NULL if BigQuery's answer could differ from PostgreSQL's. */
extern StringInfo bq_summary_sql(Select *select, const ScanSpec *spec);

/* scan_plan.c */

typedef struct ScanPlan
{
	const Destination *destination; /* whose table describes the rows that are read */
	const char **names;				/* each column's in what is read; NULL if it is not read */
	bool is_own_table;
	Select *select;
	ScanAccount account; /* without a statement if the scan is declined */
	double row_count;	 /* of the table, if only a share of it is read */

	/* The table itself is read, unless the query has SQL. */
	List *selected_fields;
	const char *restriction;
	QueryJob query;
	Lookup *lookup; /* gives the query's parameters, if it is for keys */
} ScanPlan;

/* These call nobody: the table as gcsink would create it, and as it was last seen, if ever. */
extern RemoteTable bq_assumed_table(const Destination *destination);
extern RemoteTable bq_expected_table(const Destination *destination);

/* Asks BigQuery, and raises if there is no such table. */
extern RemoteTable bq_find_table(const Destination *destination);

/* Without may_try, the plan's query is no trial. */
extern ScanPlan bq_plan_scan(const Destination *destination, const RemoteTable *table,
							 const ScanSpec *spec, bool may_try);

/* Raises unless the wanted columns can be read from the fields that the plan goes by. */
extern void bq_check_columns(const ScanPlan *plan, const ScanSpec *spec);

/* Does a query's result show that the plan went by the right fields? */
extern bool bq_plan_fits(const ScanPlan *plan, const ScanSpec *spec, const Field *result);

/* where.c */

/* The column's field, if BigQuery compares its values as PostgreSQL does, but for NaN. */
extern const Field *bq_comparable_field(const Select *select, int column);

/* Adds to the parameters.  Returns whether just the rows that pass the conditions match. */
extern bool bq_append_where(StringInfo sql, Select *select, List *conditions);

/* The same for the Read API, which takes no parameters.  NULL if every row matches. */
extern char *bq_restriction(const Select *select, List *conditions);

#endif
