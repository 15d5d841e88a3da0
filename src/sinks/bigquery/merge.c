/*
 * merge.c
 *	  The staging table of write mode "merge", and the statements that empty it into the table.
 *
 * Each writer has a staging table of its own for each set of columns.  So none is ever altered, and
 * no name is used twice, which the Write API would be slow to learn of.
 */
#include "postgres.h"

#include "sinks/bigquery/stage.h"

static TableName
staging_name(const Destination *destination)
{
	const BigQuery *bigquery = destination->state;

	return (TableName){destination->project_id, bigquery->dataset,
					   psprintf("%s_%s_%s", bigquery->table,
								option_text(destination->options, "staging_suffix", "tmp"),
								bq_writer_tag(destination, bigquery->facts))};
}

/* The columns that are written.  A delete fills only the key, so none is REQUIRED. */
static json_t *
staging_fields(const BigQuery *bigquery)
{
	json_t *facts = json_own(json_loadb(bigquery->facts.data, bigquery->facts.len, 0, NULL));
	json_t *fields = json_object_get(facts, "fields");
	Field columns = bq_record_from_json(facts);

	for (int i = 0; i < columns.field_count; i++)
	{
		json_object_del(json_array_get(fields, i), "defaultValueExpression");
		if (columns.fields[i].required)
			json_object_del(json_array_get(fields, i), "mode");
	}
	bq_require(
		json_array_append_new(fields, bq_field_to_json(&(Field){BQ_MERGE_CHANGE, FIELD_STRING})));
	bq_require(
		json_array_append_new(fields, bq_field_to_json(&(Field){BQ_MERGE_SEQUENCE, FIELD_STRING})));
	return fields;
}

char *
bq_merge_begin(const Destination *destination)
{
	const BigQuery *bigquery = destination->state;
	TableName name = staging_name(destination);
	RemoteTable staging;
	Status status;

	if (!bq_fetch_named(destination, name, &staging) &&
		http_json(&bigquery->rest, "POST", bq_tables_url(name.project, name.dataset),
				  bq_new_table(name, "staging", staging_fields(bigquery)), &status) == NULL &&
		status.code != STATUS_CODE_ALREADY_EXISTS)
		status_raise(&status, "create a staging table for BigQuery table \"%s\"",
					 destination->address);
	return bq_table_path(name.project, name.dataset, name.table);
}

/* pattern once for each column that is written, or each of the key, with its name for each "?". */
static char *
for_columns(const Destination *destination, bool key_only, const char *pattern,
			const char *separator)
{
	const BigQuery *bigquery = destination->state;
	StringInfoData sql;

	initStringInfo(&sql);
	for (int i = 0; i < bigquery->written.field_count; i++)
	{
		const Binding *column = &bigquery->columns[i];

		if (column->field == NULL || (key_only && !column->is_key))
			continue;
		appendStringInfoString(&sql, sql.len > 0 ? separator : "");
		for (const char *c = pattern; *c != '\0'; c++)
		{
			if (*c == '?')
				appendStringInfoString(&sql, bq_quote_name(column->field->name));
			else
				appendStringInfoChar(&sql, *c);
		}
	}
	return sql.data;
}

/* A row that is deleted and inserted again within one stage must not keep its other columns. */
static char *
reinsertion_clause(const Destination *destination, const RemoteTable *table,
				   const char *assignments)
{
	const BigQuery *bigquery = destination->state;
	StringInfoData resets;

	initStringInfo(&resets);
	for (int i = 0; i < table->columns.field_count; i++)
	{
		const char *name = table->columns.fields[i].name;

		if (bq_find_field(&bigquery->written, name) == NULL)
			appendStringInfo(&resets, ", %s = DEFAULT", bq_quote_name(name));
	}
	if (resets.len == 0)
		return "";
	return psprintf(" WHEN MATCHED AND _s._gcsink_was_deleted THEN UPDATE SET %s%s", assignments,
					resets.data);
}

void
bq_merge_plan(const Destination *destination, const RemoteTable *table, json_t *plan)
{
	const char *staging = bq_quote_table(staging_name(destination));
	const char *key = for_columns(destination, true, "_c.?", ", ");
	const char *assignments = for_columns(destination, false, "? = _s.?", ", ");
	const char *last_changes = psprintf(
		"SELECT _c.*, LOGICAL_OR(_c." BQ_MERGE_CHANGE " = 'DELETE') OVER (PARTITION BY %s)"
		" AS _gcsink_was_deleted FROM %s AS _c WHERE TRUE"
		" QUALIFY ROW_NUMBER() OVER (PARTITION BY %s ORDER BY _c." BQ_MERGE_SEQUENCE " DESC) = 1",
		key, staging, key);
	const char *merge = psprintf(
		"MERGE %s AS _t USING (%s) AS _s ON %s"
		" WHEN MATCHED AND _s." BQ_MERGE_CHANGE " = 'DELETE' THEN DELETE%s"
		" WHEN MATCHED THEN UPDATE SET %s"
		" WHEN NOT MATCHED AND _s." BQ_MERGE_CHANGE " = 'UPSERT' THEN INSERT (%s) VALUES (%s)",
		bq_quote_table(bq_own_name(destination)), last_changes,
		for_columns(destination, true, "_t.? = _s.?", " AND "),
		reinsertion_clause(destination, table, assignments), assignments,
		for_columns(destination, false, "?", ", "), for_columns(destination, false, "_s.?", ", "));

	/* Rows that a failed clean-up has left would undo what others have changed since. */
	bq_require(json_object_set_new(plan, "setup_job", bq_emptying_job(staging_name(destination))));
	bq_require(json_object_set_new(plan, "job", bq_query_job(merge)));
	bq_require(
		json_object_set_new(plan, "cleanup_job", bq_emptying_job(staging_name(destination))));
}
