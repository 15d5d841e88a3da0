/*
 * alter.c
 *	  Renaming and dropping columns, which only DDL can do.
 */
#include "postgres.h"

#include "sinks/bigquery/query.h"

/* Is it part of the primary key, the clustering or the partitioning? */
static bool
is_fixed(const RemoteTable *table, const char *name)
{
	const char *by_time =
		json_member_text(json_object_get(table->resource, "timePartitioning"), "field");
	const char *by_range =
		json_member_text(json_object_get(table->resource, "rangePartitioning"), "field");

	return bq_in_primary_key(table, name) ||
		   bq_lists_name(json_object_get(json_object_get(table->resource, "clustering"), "fields"),
						 name) ||
		   (by_time != NULL && pg_strcasecmp(by_time, name) == 0) ||
		   (by_range != NULL && pg_strcasecmp(by_range, name) == 0);
}

static const Field *
find_column(const Destination *destination, RemoteTable *table, const char *name)
{
	return bq_fetch_table(destination, table)
			   ? bq_find_field(&table->columns, bq_column_name(destination, name))
			   : NULL;
}

void
bq_alter_table(const Destination *destination, const char *location, const char *action)
{
	bq_run_statement(&(QueryJob){
		destination, location,
		psprintf("ALTER TABLE %s %s", bq_quote_table(bq_own_name(destination)), action)});
}

void
bq_rename_column(Destination *destination, const char *name, const char *new_name)
{
	RemoteTable table;
	const Field *field = find_column(destination, &table, name);
	const Field *other;

	if (field == NULL)
		return;
	new_name = bq_column_name(destination, new_name);
	other = bq_find_field(&table.columns, new_name);
	if (other == field)
		return;
	if (other != NULL || is_fixed(&table, field->name))
		ereport(
			ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
			errmsg("cannot rename column \"%s\" of BigQuery table \"%s\"",
				   remote_text(bytes_of_string(field->name)), destination->address),
			other != NULL
				? errdetail("The table has a column with the new name already.")
				: errdetail("It is part of the primary key, the clustering or the partitioning."),
			errhint(
				"Keep the name with \"column_name\" in option \"columns\", or drop the BigQuery table."));
	bq_alter_table(
		destination, bq_table_location(&table),
		psprintf("RENAME COLUMN %s TO %s", bq_quote_name(field->name), bq_quote_name(new_name)));
}

void
bq_drop_column(Destination *destination, const char *name)
{
	RemoteTable table;
	const Field *field = find_column(destination, &table, name);

	if (field == NULL)
		return;
	if (is_fixed(&table, field->name))
		ereport(ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
				errmsg("cannot drop column \"%s\" of BigQuery table \"%s\"",
					   remote_text(bytes_of_string(field->name)), destination->address),
				errdetail("It is part of the primary key, the clustering or the partitioning."),
				errhint("Set option \"on_drop_column\" to 'keep', or drop the BigQuery table."));
	bq_alter_table(destination, bq_table_location(&table),
				   psprintf("DROP COLUMN %s", bq_quote_name(field->name)));
}
