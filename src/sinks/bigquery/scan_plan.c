/*
 * scan_plan.c
 *	  Choosing between the Read API and a query for a scan, and what to ask of them.
 */
#include "postgres.h"

#include "sinks/bigquery/query.h"

/* TABLESAMPLE takes whole blocks, of up to about 1 GB.  So many bytes are a few of them. */
#define SAMPLE_BYTES 4e9

/* So few rows come with the query's reply, which saves a read session. */
#define SMALL_RESULT_ROWS 100

/* What bq_find_table() has seen, by table_identity(). */
static json_t *seen_tables;

static bool
is_base_table(const RemoteTable *table)
{
	const char *type = json_member_text(table->resource, "type");

	return type == NULL || strcmp(type, "TABLE") == 0;
}

/* The Read API refuses views, and misses upserts that BigQuery has yet to merge. */
static bool
needs_query(const RemoteTable *table)
{
	return !is_base_table(table) || json_array_size(table->primary_key) > 0 ||
		   (table->mode != NULL && strcmp(table->mode, bq_method_label(METHOD_APPEND)) != 0);
}

/* Selecting no field would read them all, so rows are counted by a narrow one. */
static const Field *
narrow_field(const Field *columns)
{
	for (int i = 0; i < columns->field_count; i++)
	{
		const Field *field = &columns->fields[i];

		if (!field->repeated && bq_type_can_be_key(field->type) && field->type != FIELD_STRING &&
			field->type != FIELD_BYTES)
			return field;
	}
	return &columns->fields[0];
}

RemoteTable
bq_assumed_table(const Destination *destination)
{
	const BigQuery *bigquery = destination->state;
	json_t *fields = json_own(json_array());
	json_t *key = json_own(json_array());

	for (int i = 0; i < bigquery->natural.field_count; i++)
	{
		json_array_append_new(fields, bq_field_to_json(&bigquery->natural.fields[i]));
		if (bigquery->natural.fields[i].required)
			json_array_append_new(key, json_string(bigquery->natural.fields[i].name));
	}
	return (RemoteTable){.columns =
							 bq_record_from_json(json_own(json_pack("{sO}", "fields", fields))),
						 .primary_key = key,
						 .mode = bq_method_label(bigquery->method)};
}

static char *
table_identity(const Destination *destination)
{
	const BigQuery *bigquery = destination->state;

	return psprintf("%s %s %s %s", bigquery->rest.address, destination->project_id,
					bigquery->dataset != NULL ? bigquery->dataset : "", bq_source(destination));
}

bool
bq_recall_table(const Destination *destination, RemoteTable *table)
{
	json_t *seen = json_object_get(seen_tables, table_identity(destination));

	if (seen != NULL)
		bq_read_table(json_own(json_incref(seen)), table);
	return seen != NULL;
}

/* Only BigQuery can tell that gcsink created the table, and so has spelled all its keys. */
RemoteTable
bq_expected_table(const Destination *destination)
{
	RemoteTable table;

	if (!bq_recall_table(destination, &table))
	{
		table = bq_assumed_table(destination);
		table.mode = NULL;
	}
	return table;
}

/* A query's columns are those of its empty result, which costs nothing. */
RemoteTable
bq_find_table(const Destination *destination)
{
	const BigQuery *bigquery = destination->state;
	RemoteTable table;
	bool exists;

	if (bigquery->query == NULL)
		exists = bq_fetch_table(destination, &table);
	else
	{
		QueryJob probe = {destination, bigquery->location,
						  psprintf("SELECT * FROM %s LIMIT 0", bq_source(destination))};

		exists =
			bq_fetch_named(destination, bq_result_table(&probe, bq_run_statement(&probe)), &table);
	}
	if (!exists)
	{
		json_object_del(seen_tables, table_identity(destination));
		destination_missing(destination);
	}
	if (seen_tables == NULL)
		seen_tables = json_object();
	bq_require(json_object_set(seen_tables, table_identity(destination), table.resource));
	return table;
}

static void
check_rewritable(const Destination *destination, const RemoteTable *table)
{
	const char *name = bq_erased_field(destination, table);

	if (name != NULL)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg(
				"cannot update table \"%s\", which has nothing for field \"%s\" of BigQuery table \"%s\"",
				destination->table->name, remote_text(bytes_of_string(name)), destination->address),
			errdetail("An upsert replaces the whole row, and so would clear the field."),
			errhint("Add a column for it to the foreign table."));
}

/* The same destination, for rows of other columns. */
static const Destination *
destination_of_result(const Destination *source, const TableDesc *result)
{
	Destination *destination = memcpy(palloc(sizeof(Destination)), source, sizeof(Destination));
	BigQuery *bigquery = memcpy(palloc(sizeof(BigQuery)), source->state, sizeof(BigQuery));

	destination->table = result;
	destination->state = bigquery;
	destination->column_names = palloc(sizeof(char *) * result->column_count);
	for (int i = 0; i < result->column_count; i++)
		destination->column_names[i] = bq_result_name(i);
	bigquery->natural = bq_natural_columns(destination);
	return destination;
}

/* Up to ORDER BY. */
static StringInfo
begin_query(ScanPlan *plan, const ScanSpec *spec)
{
	StringInfo sql = makeStringInfo();

	bq_append_select(sql, plan->select, plan->names);
	if (plan->lookup != NULL)
		bq_lookup_append_where(plan->lookup, sql);
	else
		bq_append_where(sql, plan->select, spec->conditions);
	for (int i = 0; i < plan->destination->table->column_count; i++)
		plan->names[i] = plan->names[i] != NULL ? bq_result_name(i) : NULL;
	return sql;
}

static void
end_query(ScanPlan *plan, const ScanSpec *spec, StringInfo sql, int64 limit)
{
	if (plan->account.is_sorted)
		bq_append_order(sql, plan->select, spec);
	if (limit > 0)
		appendStringInfo(sql, " LIMIT " INT64_FORMAT, limit);
	plan->account.is_limited = limit > 0;
	plan->account.statement = plan->query.sql = sql->data;
}

/* Returns the same as a query, for EXPLAIN. */
static char *
plan_direct_read(ScanPlan *plan, Select *select, const RemoteTable *table, const ScanSpec *spec)
{
	const BigQuery *bigquery = plan->destination->state;
	StringInfoData sql;

	for (int i = 0; i < plan->destination->table->column_count; i++)
	{
		if (plan->names[i] != NULL)
			plan->selected_fields = lappend(plan->selected_fields, (char *) plan->names[i]);
	}
	if (plan->selected_fields == NIL && table->columns.field_count > 0)
		plan->selected_fields = list_make1((char *) narrow_field(&table->columns)->name);
	plan->restriction = bq_restriction(select, spec->conditions);
	if (bigquery->restriction != NULL)
		plan->restriction = psprintf("(%s\n) AND %s", bigquery->restriction,
									 plan->restriction != NULL ? plan->restriction : "TRUE");

	initStringInfo(&sql);
	bq_append_select(&sql, select, plan->names);
	bq_append_where(&sql, select, spec->conditions);
	return sql.data;
}

/* The REST API sends 64-bit integers as strings. */
static double
number_member(const json_t *object, const char *name)
{
	const char *text = json_member_text(object, name);

	return text != NULL ? strtod(text, NULL) : 0;
}

/* A random sample of a table, from a share of its blocks if it is large. */
static char *
sample_clause(ScanPlan *plan, const RemoteTable *table, int sample_rows)
{
	double bytes = number_member(table->resource, "numBytes");
	double rows = number_member(table->resource, "numRows");
	double share = Max(SAMPLE_BYTES / Max(bytes, 1), 2.0 * sample_rows / Max(rows, 1));

	if (share >= 1)
		return " ORDER BY RAND()";

	/* Applying a table's pending changes would read all of it. */
	plan->query.is_fresh = false;
	plan->account.is_sampled = true;
	plan->row_count =
		rows + number_member(json_object_get(table->resource, "streamingBuffer"), "estimatedRows");
	return psprintf(" TABLESAMPLE SYSTEM (%.9f PERCENT) ORDER BY RAND()", 100 * share);
}

/*
 * The Read API costs less than a query, so it is used unless a query saves rows or a sort.
 * BigQuery cannot sort a result of any size, nor sample a table with row-level security.
 */
static void
plan_rows(ScanPlan *plan, const RemoteTable *table, const ScanSpec *spec, bool may_try)
{
	const Destination *destination = plan->destination;
	const BigQuery *bigquery = destination->state;
	bool is_top = spec->key_count == 0 && bq_can_limit(plan->select, spec);
	bool sorts_all = may_try && spec->needs_order && !is_top && spec->key_count == 0 &&
					 bq_can_order(plan->select, spec->order);
	bool is_random = may_try && spec->sample_rows > 0 && is_base_table(table) &&
					 bigquery->query == NULL && bigquery->restriction == NULL;
	StringInfo sql;

	plan->names = palloc0(sizeof(char *) * destination->table->column_count);
	for (int i = 0; i < destination->table->column_count; i++)
	{
		/* A column that gcsink has yet to add to a table of its own is NULL so far. */
		if (spec->wanted[i] && plan->select->fields[i] != NULL)
			plan->names[i] = plan->select->fields[i]->name;
	}
	if (spec->key_count > 0)
		plan->lookup = bq_lookup_plan(destination, table, spec);
	plan->account.is_sorted = sorts_all || (is_top && spec->order != NIL);
	if (plan->lookup == NULL && bigquery->query == NULL && !needs_query(table) &&
		!plan->account.is_sorted && !is_random)
	{
		plan->account.statement = plan_direct_read(plan, plan->select, table, spec);
		return;
	}

	sql = begin_query(plan, spec);
	if (is_random)
		appendStringInfoString(sql, sample_clause(plan, table, spec->sample_rows));
	end_query(plan, spec, sql, is_top ? spec->limit : spec->sample_rows);
	plan->query.is_small = plan->lookup != NULL || (is_top && spec->limit <= SMALL_RESULT_ROWS);
	plan->query.is_trial = sorts_all || is_random;
}

static void
plan_summary(ScanPlan *plan, const ScanSpec *spec, bool may_try)
{
	StringInfo sql = bq_summary_sql(plan->select, spec);

	if (sql == NULL)
		return;
	plan->account.is_sorted = plan->query.is_trial = may_try && spec->needs_order;
	end_query(plan, spec, sql, plan->account.is_sorted || spec->order == NIL ? spec->limit : 0);
	plan->destination = destination_of_result(plan->destination, spec->summary->result);
	plan->names = plan->destination->column_names;
}

ScanPlan
bq_plan_scan(const Destination *destination, const RemoteTable *table, const ScanSpec *spec,
			 bool may_try)
{
	Select *select = bq_select_begin(destination, table);
	ScanPlan plan = {destination, .is_own_table = table->mode != NULL, .select = select,
					 .query = {destination, bq_table_location(table),
							   .parameters = select->parameters, .is_fresh = true}};

	if (spec->for_rewrite)
		check_rewritable(destination, table);
	if (spec->summary == NULL)
		plan_rows(&plan, table, spec, may_try);
	else
		plan_summary(&plan, spec, may_try);
	plan.account.is_filtered = select->is_filtered;
	return plan;
}

void
bq_check_columns(const ScanPlan *plan, const ScanSpec *spec)
{
	for (int i = 0; spec->summary == NULL && i < plan->destination->table->column_count; i++)
	{
		if (spec->wanted[i])
			bq_bind(plan->destination, i, plan->select->fields[i], FOR_READING, plan->is_own_table);
	}
}

static bool
have_same_type(const Field *a, const Field *b)
{
	bool is_same = a != NULL && b != NULL && a->type == b->type && a->repeated == b->repeated &&
				   a->field_count == b->field_count;

	for (int i = 0; is_same && i < a->field_count; i++)
		is_same = have_same_type(&a->fields[i], bq_find_field(b, a->fields[i].name));
	return is_same;
}

bool
bq_plan_fits(const ScanPlan *plan, const ScanSpec *spec, const Field *result)
{
	for (int i = 0; i < plan->destination->table->column_count; i++)
	{
		if (spec->wanted[i] &&
			!have_same_type(plan->select->fields[i], bq_find_field(result, bq_result_name(i))))
			return false;
	}
	return true;
}
