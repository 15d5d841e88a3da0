/*
 * table.c
 *	  Finding, creating, widening and checking the remote table.
 */
#include "postgres.h"

#include "utils/formatting.h"

#include "sinks/bigquery/stage.h"
#include "transport/backoff.h"

#define MODE_LABEL "gcsink_write_mode"
#define STALENESS_LABEL "gcsink_max_staleness"

/* Together these outlast the ten seconds over which BigQuery counts a table's updates. */
#define MAX_ATTEMPTS 10
#define FIRST_DELAY_MS 100
#define MAX_DELAY_MS 3000

char *
bq_project_url(const char *project)
{
	return psprintf("/bigquery/v2/projects/%s", url_escape(project));
}

char *
bq_table_path(const char *project, const char *dataset, const char *table)
{
	return psprintf("projects/%s/datasets/%s/tables/%s", project, dataset, table);
}

char *
bq_tables_url(const char *project, const char *dataset)
{
	return psprintf("%s/datasets/%s/tables", bq_project_url(project), url_escape(dataset));
}

static char *
table_url(TableName name)
{
	return psprintf("%s/%s", bq_tables_url(name.project, name.dataset), url_escape(name.table));
}

TableName
bq_own_name(const Destination *destination)
{
	const BigQuery *bigquery = destination->state;

	return (TableName){destination->project_id, bigquery->dataset, bigquery->table};
}

/* Takes over the reference to patch. */
static json_t *
patch_table(const Destination *destination, json_t *patch, Status *status)
{
	const BigQuery *bigquery = destination->state;

	return http_json(&bigquery->rest, "PATCH", table_url(bq_own_name(destination)), json_own(patch),
					 status);
}

const char *
bq_table_location(const RemoteTable *table)
{
	return json_member_text(table->resource, "location");
}

void
bq_read_table(json_t *resource, RemoteTable *table)
{
	const json_t *labels = json_object_get(resource, "labels");
	const char *staleness = json_member_text(labels, STALENESS_LABEL);
	const json_t *constraints = json_object_get(resource, "tableConstraints");

	table->resource = resource;
	table->columns = bq_record_from_json(json_object_get(resource, "schema"));
	table->primary_key = json_object_get(json_object_get(constraints, "primaryKey"), "columns");
	table->mode = json_member_text(labels, MODE_LABEL);
	table->staleness = staleness != NULL ? (int) (strtol(staleness, NULL, 10) & PG_INT32_MAX) : 0;
}

/* False if the table does not exist. */
bool
bq_fetch_named(const Destination *destination, TableName name, RemoteTable *table)
{
	const BigQuery *bigquery = destination->state;
	Status status;
	json_t *resource = http_json(&bigquery->rest, "GET", table_url(name), NULL, &status);

	if (resource == NULL && status.code != STATUS_CODE_NOT_FOUND)
		status_raise(&status, "look up BigQuery table \"%s\"", destination->address);
	if (resource != NULL)
		bq_read_table(resource, table);
	return resource != NULL;
}

bool
bq_fetch_table(const Destination *destination, RemoteTable *table)
{
	return bq_fetch_named(destination, bq_own_name(destination), table);
}

bool
bq_lists_name(const json_t *names, const char *name)
{
	for (size_t i = 0; i < json_array_size(names); i++)
	{
		const char *listed = json_string_value(json_array_get(names, i));

		if (listed != NULL && pg_strcasecmp(listed, name) == 0)
			return true;
	}
	return false;
}

bool
bq_in_primary_key(const RemoteTable *table, const char *name)
{
	return bq_lists_name(table->primary_key, name);
}

static void
create_dataset(const Destination *destination)
{
	const BigQuery *bigquery = destination->state;
	const char *url = psprintf("%s/datasets", bq_project_url(destination->project_id));
	json_t *dataset;
	Status status;

	if (bigquery->location == NULL)
		ereport(
			ERROR, errcode(ERRCODE_FDW_SCHEMA_NOT_FOUND),
			errmsg("dataset of BigQuery table \"%s\" does not exist", destination->address),
			errhint(
				"Create the dataset, or set option \"location\" on server \"%s\" to have it created there.",
				destination->server_name));
	dataset = json_own(json_pack("{s{ss ss} ss}", "datasetReference", "projectId",
								 destination->project_id, "datasetId", bigquery->dataset,
								 "location", bigquery->location));
	if (http_json(&bigquery->rest, "POST", url, dataset, &status) != NULL)
		ereport(NOTICE, errmsg("created BigQuery dataset \"%s\" in location \"%s\"",
							   bigquery->dataset, bigquery->location));
	else if (status.code != STATUS_CODE_ALREADY_EXISTS &&
			 status.code != STATUS_CODE_RESOURCE_EXHAUSTED)
		status_raise(&status, "create BigQuery dataset \"%s\"", bigquery->dataset);
}

/*
 * Appends to the "fields" of object, which record was read from, all that natural has and record
 * lacks, at any depth.  Returns how many fields that made.
 */
static int
add_missing_fields(json_t *object, const Field *record, const Field *natural)
{
	json_t *fields = json_object_get(object, "fields");
	int added = 0;

	for (int i = 0; i < natural->field_count; i++)
	{
		const Field *wanted = &natural->fields[i];
		const Field *found = bq_find_field(record, wanted->name);

		if (found == NULL)
		{
			bq_require(json_array_append_new(fields, bq_field_to_json(wanted)));
			added++;
		}
		else if (found->type == FIELD_RECORD && found->field_count > 0)
			added +=
				add_missing_fields(json_array_get(fields, found - record->fields), found, wanted);
	}
	return added;
}

static json_t *
empty_schema(void)
{
	return json_own(json_pack("{s[]}", "fields"));
}

json_t *
bq_new_table(TableName name, const char *label, json_t *fields)
{
	return json_own(json_pack("{s{ss ss ss} s{ss} s{sO}}", "tableReference", "projectId",
							  name.project, "datasetId", name.dataset, "tableId", name.table,
							  "labels", MODE_LABEL, label, "schema", "fields", fields));
}

static bool
tunes_merges(List *options)
{
	return option_text(options, "merge_interval", NULL) != NULL ||
		   option_text(options, "merge_threshold", NULL) != NULL ||
		   option_text(options, "staging_suffix", NULL) != NULL;
}

static json_t *
create_table(const Destination *destination, Status *status)
{
	const BigQuery *bigquery = destination->state;
	json_t *schema = empty_schema();
	json_t *resource = bq_new_table(bq_own_name(destination), bq_method_label(bigquery->method),
									json_object_get(schema, "fields"));
	const char *url = bq_tables_url(destination->project_id, bigquery->dataset);
	json_t *created;

	add_missing_fields(schema, &(Field){0}, &bigquery->written);
	bq_declare_layout(destination, resource);

	created = http_json(&bigquery->rest, "POST", url, resource, status);
	if (created == NULL && status->code == STATUS_CODE_NOT_FOUND)
	{
		create_dataset(destination);
		created = http_json(&bigquery->rest, "POST", url, resource, status);
	}
	if (created != NULL)
		ereport(
			NOTICE, errmsg("created BigQuery table \"%s\"", destination->address),
			bigquery->method == METHOD_UPSERT && !bigquery->mode_is_explicit &&
					tunes_merges(destination->options)
				? errdetail(
					  "It takes upserts, so the options for write mode \"merge\" do not apply to it.")
				: 0);
	return created;
}

/* CDC ingestion bars the DML of a table's owner, so only an option can choose it for theirs. */
static Method
method_for(const Destination *destination, const RemoteTable *table)
{
	const BigQuery *bigquery = destination->state;

	if (destination->mode == WRITE_APPEND || bigquery->mode_is_explicit)
		return bigquery->method;
	return table->mode == NULL || strcmp(table->mode, bq_method_label(METHOD_MERGE)) == 0
			   ? METHOD_MERGE
			   : METHOD_UPSERT;
}

static void
check_mode(const Destination *destination, const RemoteTable *table)
{
	const char *type = json_member_text(table->resource, "type");
	const char *mode = bq_method_label(method_for(destination, table));

	if (type != NULL && strcmp(type, "TABLE") != 0)
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("cannot write to BigQuery table \"%s\"", destination->address),
				errdetail("It is of type %s, which can only be read.",
						  remote_text(bytes_of_string(type))));
	if (table->mode != NULL && strcmp(table->mode, mode) != 0)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("cannot %s to BigQuery table \"%s\"", mode, destination->address),
			errdetail("Its label \"%s\" says that it was created for write mode \"%s\".",
					  MODE_LABEL, remote_text(bytes_of_string(table->mode))),
			errhint(
				"Set options \"write_mode\" and \"key_columns\" to match, or choose another \"table_name\"."));
}

static bool
key_is_primary(const Destination *destination, const RemoteTable *table)
{
	const BigQuery *bigquery = destination->state;
	const TableDesc *local = destination->table;
	bool same = json_array_size(table->primary_key) == (size_t) local->key_count;

	for (int i = 0; i < local->key_count; i++)
		same &= bq_in_primary_key(table, bigquery->natural.fields[local->key[i]].name);
	return same;
}

/* A merge matches rows by any columns that BigQuery can compare. */
static void
check_key(const Destination *destination, const RemoteTable *table)
{
	const BigQuery *bigquery = destination->state;
	const TableDesc *local = destination->table;

	for (int i = 0; i < local->key_count; i++)
	{
		const char *name = local->columns[local->key[i]].name;
		const Field *field =
			bq_find_field(&table->columns, bigquery->natural.fields[local->key[i]].name);

		if (field == NULL || field->repeated || !bq_type_can_be_key(field->type))
			ereport(ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
					errmsg("key column \"%s\" cannot identify rows of BigQuery table \"%s\"", name,
						   destination->address),
					field == NULL ? errdetail("The table has no such column.")
								  : errdetail("BigQuery allows no key of the column's type."),
					errhint("Choose other \"key_columns\"."));
		if (field->has_collation)
			ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("key column \"%s\" has a collation in BigQuery table \"%s\"", name,
						   destination->address),
					errdetail("Keys that differ in PostgreSQL could be one row in BigQuery."),
					errhint("Write to a table whose key has no collation."));
	}
	if (!key_is_primary(destination, table) && method_for(destination, table) == METHOD_UPSERT)
		ereport(ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
				errmsg("key of table \"%s\" is not the primary key of BigQuery table \"%s\"",
					   local->name, destination->address),
				json_array_size(table->primary_key) == 0
					? errdetail("The BigQuery table has no primary key.")
					: errdetail("The primary key is %s.",
								remote_text(json_serialize(table->primary_key))),
				errhint("Make option \"key_columns\" and the primary key name the same columns."));
}

/* The name of a field, at any depth, that nothing local fills.  NULL if there is none. */
static const char *
undeclared_field(const Field *record, const Field *natural)
{
	for (int i = 0; i < record->field_count; i++)
	{
		const Field *field = &record->fields[i];
		const Field *local = bq_find_field(natural, field->name);
		const char *name = local != NULL ? undeclared_field(field, local) : field->name;

		if (name != NULL)
			return name;
	}
	return NULL;
}

/* The name of a field that an update would clear, or NULL.  A merge replaces only records whole. */
const char *
bq_erased_field(const Destination *destination, const RemoteTable *table)
{
	const Field *natural = &((const BigQuery *) destination->state)->written;
	const char *name = NULL;

	if (method_for(destination, table) != METHOD_MERGE)
		return undeclared_field(&table->columns, natural);
	for (int i = 0; name == NULL && i < natural->field_count; i++)
	{
		const Field *field = bq_find_field(&table->columns, natural->fields[i].name);

		name = field != NULL ? undeclared_field(field, &natural->fields[i]) : NULL;
	}
	return name;
}

static void
check_required_fields(const Destination *destination, const Field *record, const Field *natural)
{
	for (int i = 0; i < record->field_count; i++)
	{
		const Field *field = &record->fields[i];
		const Field *local = bq_find_field(natural, field->name);

		if (local != NULL)
			check_required_fields(destination, field, local);
		else if (field->required && !field->has_default)
			ereport(
				ERROR, errcode(ERRCODE_NOT_NULL_VIOLATION),
				errmsg("table \"%s\" has nothing for field \"%s\" of BigQuery table \"%s\"",
					   destination->table->name, remote_text(bytes_of_string(field->name)),
					   destination->address),
				errdetail("The field is REQUIRED and has no default."),
				errhint(
					"Add it to the local table, or make it NULLABLE. Option \"relax_columns\" does that for a column outside the primary key."));
	}
}

static void
check_columns(const Destination *destination, const RemoteTable *table, bool allow_missing)
{
	const BigQuery *bigquery = destination->state;

	for (int i = 0; i < destination->table->column_count; i++)
		bq_bind(destination, i, bq_find_field(&table->columns, bigquery->natural.fields[i].name),
				FOR_WRITING, allow_missing);
}

/*
 * May REQUIRED columns that the local table lacks be relaxed?  A merge writes no NULL to them
 * unless it inserts, so a statement on somebody else's table needs the option.
 */
static bool
relaxes_undeclared(const Destination *destination, const RemoteTable *table)
{
	return option_bool(destination->options, "relax_columns",
					   !destination->for_statement || table->mode != NULL ||
						   method_for(destination, table) != METHOD_MERGE);
}

/* Makes top-level fields NULLABLE where rows have no value for them.  Returns how many. */
static int
relax_fields(const Destination *destination, json_t *fields, const RemoteTable *table)
{
	const BigQuery *bigquery = destination->state;
	int relaxed = 0;

	for (int i = 0; i < table->columns.field_count; i++)
	{
		const Field *field = &table->columns.fields[i];
		const Field *local = bq_find_field(&bigquery->written, field->name);

		if (!field->required ||
			(local != NULL
				 ? !bms_is_member((int) (local - bigquery->written.fields), bigquery->to_relax)
				 : field->has_default || bq_in_primary_key(table, field->name) ||
					   !relaxes_undeclared(destination, table)))
			continue;
		bq_require(json_object_set_new(json_array_get(fields, i), "mode", json_string("NULLABLE")));
		relaxed++;
	}
	return relaxed;
}

/*
 * Adds and relaxes columns.  Returns false, with *status set, if that was refused.  BigQuery
 * refuses a list that leaves out a column, so a racing writer's are never lost.
 */
static bool
widen(const Destination *destination, RemoteTable *table, bool may_add, Status *status)
{
	const BigQuery *bigquery = destination->state;
	json_t *schema = table->columns.field_count == 0
						 ? empty_schema()
						 : json_own(json_deep_copy(json_object_get(table->resource, "schema")));
	json_t *fields = json_object_get(schema, "fields");
	int relaxed = relax_fields(destination, fields, table);
	int added = may_add ? add_missing_fields(schema, &table->columns, &bigquery->natural) : 0;
	Field widened;
	json_t *patched;

	/* The rows that the table already has would lack a REQUIRED column. */
	for (size_t i = table->columns.field_count; i < json_array_size(fields); i++)
	{
		if (strcmp(json_member_text(json_array_get(fields, i), "mode"), "REQUIRED") == 0)
			json_object_del(json_array_get(fields, i), "mode");
	}
	widened = bq_record_from_json(schema);
	check_required_fields(destination, &widened, &bigquery->written);

	/* Relaxing cannot be undone, so it is left to a sender, which has committed rows in hand. */
	for (int i = 0; destination->sender_name == NULL && i < table->columns.field_count; i++)
	{
		if (table->columns.fields[i].required)
			bq_require(
				json_object_set_new(json_array_get(fields, i), "mode", json_string("REQUIRED")));
		relaxed = 0;
	}
	if (added + relaxed == 0)
		return true;

	patched = patch_table(destination, json_pack("{sO}", "schema", schema), status);
	if (patched == NULL)
		return false;
	if (added > 0)
		ereport(NOTICE, errmsg_plural("added %d column to BigQuery table \"%s\"",
									  "added %d columns to BigQuery table \"%s\"", added, added,
									  destination->address));
	if (relaxed > 0)
		ereport(LOG, errmsg_plural("made %d column of BigQuery table \"%s\" NULLABLE",
								   "made %d columns of BigQuery table \"%s\" NULLABLE", relaxed,
								   relaxed, destination->address));
	bq_read_table(patched, table);
	return true;
}

/* The service does not report the setting, so a label does. */
static void
follow_staleness(const Destination *destination, const RemoteTable *table)
{
	int seconds = option_seconds(destination->options, "max_staleness");
	Status status;

	if (seconds == 0 || method_for(destination, table) != METHOD_UPSERT ||
		(seconds == table->staleness && destination->sender_name == NULL))
		return;
	if (seconds != table->staleness &&
		patch_table(destination,
					json_pack("{s{ss}}", "labels", STALENESS_LABEL, psprintf("%d", seconds)),
					&status) == NULL)
		status_raise(&status, "label BigQuery table \"%s\"", destination->address);
	bq_set_staleness(destination, bq_table_location(table), seconds);
}

/* Did a change fail only because somebody else changed the table after it was read? */
static bool
lost_race(const Destination *destination, const RemoteTable *table)
{
	RemoteTable now;

	return !bq_fetch_table(destination, &now) ||
		   !json_equal(json_object_get(now.resource, "schema"),
					   json_object_get(table->resource, "schema"));
}

/* False if another attempt may succeed.  Raises if none will, or if this is the last. */
static bool
try_to_prepare(const Destination *destination, bool may_create, int attempt, RemoteTable *table)
{
	const BigQuery *bigquery = destination->state;
	bool last = attempt == MAX_ATTEMPTS;
	bool may_add =
		option_bool(destination->options, "add_columns", !bigquery->ignores_unknown_columns);
	bool exists = attempt == 1 && destination->was_just_scanned
					  ? bq_recall_table(destination, table)
					  : bq_fetch_table(destination, table);
	Status status;

	if (exists && method_for(destination, table) == METHOD_UPSERT &&
		option_is(destination->options, "stream_type", "pending"))
		options_conflict(
			lcons(option_make("write_mode", "upsert"), list_copy(destination->options)),
			"stream_type", "write_mode",
			"The table was not created for merges, and BigQuery takes upserts on the default stream only.");
	if (!exists)
	{
		json_t *created;

		if (!may_create || destination->must_exist)
			destination_missing(destination);
		created = create_table(destination, &status);
		if (created == NULL && (last || (status.code != STATUS_CODE_ALREADY_EXISTS &&
										 status.code != STATUS_CODE_RESOURCE_EXHAUSTED)))
			status_raise(&status, "create BigQuery table \"%s\"", destination->address);
		if (created == NULL)
			return false;
		bq_read_table(created, table);
	}

	/* Nothing is added to a table that will be refused anyway. */
	check_mode(destination, table);
	if (destination->mode == WRITE_STAMPED)
		check_key(destination, table);
	check_columns(destination, table, may_add);

	if (widen(destination, table, may_add, &status))
		return true;
	if (last || (status.code != STATUS_CODE_RESOURCE_EXHAUSTED && !lost_race(destination, table)))
		status_raise(&status, "alter the columns of BigQuery table \"%s\"", destination->address);
	return false;
}

static void
prepare_table(const Destination *destination, bool may_create, RemoteTable *table)
{
	for (int attempt = 1; !try_to_prepare(destination, may_create, attempt, table); attempt++)
		backoff_sleep(backoff_delay_ms(attempt - 1, FIRST_DELAY_MS, MAX_DELAY_MS));
}

/* Makes room for the NULLs that have been encoded. */
void
bq_relax(Destination *destination)
{
	BigQuery *bigquery = destination->state;
	RemoteTable table;

	prepare_table(destination, false, &table);
	bigquery->relaxable = bms_del_members(bigquery->relaxable, bigquery->to_relax);
	bms_free(bigquery->to_relax);
	bigquery->to_relax = NULL;
}

/*
 * The facts are the REST API's JSON for a schema, with only the columns that are written; with
 * "merge" if that is the write mode; and with "primary_key" if the rows are not written by that.
 */
static Bytes
make_facts(const Destination *destination, const RemoteTable *table)
{
	const BigQuery *bigquery = destination->state;
	const json_t *fields = json_object_get(json_object_get(table->resource, "schema"), "fields");
	json_t *facts = empty_schema();

	for (int i = 0; i < table->columns.field_count; i++)
	{
		if (bq_find_field(&bigquery->written, table->columns.fields[i].name) != NULL)
			json_array_append(json_object_get(facts, "fields"), json_array_get(fields, i));
	}
	if (method_for(destination, table) == METHOD_MERGE)
		bq_require(json_object_set_new(facts, "merge", json_true()));
	if (table->primary_key != NULL && !key_is_primary(destination, table))
		bq_require(json_object_set_new(facts, "primary_key", json_deep_copy(table->primary_key)));
	return json_serialize(facts);
}

static void
note_location(Destination *destination, const char *location)
{
	BigQuery *bigquery = destination->state;
	const char *path;

	if (location == NULL)
		return;
	path = psprintf("projects/%s/locations/%s", destination->project_id,
					asc_tolower(location, strlen(location)));
	if (bigquery->write_location == NULL || strcmp(path, bigquery->write_location) != 0)
		bigquery->write_location = MemoryContextStrdup(destination->context, path);
}

Bytes
bq_prepare(Destination *destination, bool may_create)
{
	const BigQuery *bigquery = destination->state;
	RemoteTable table;
	const char *erased;

	if (destination->table->column_count == 0)
		ereport(ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
				errmsg("cannot write table \"%s\" to BigQuery", destination->table->name),
				errdetail("It has no columns."), errhint("Give the table a column."));
	prepare_table(destination, may_create, &table);
	note_location(destination, bq_table_location(&table));
	follow_staleness(destination, &table);
	if (bigquery->method == METHOD_LOAD)
		bq_load_prepare(destination, &table);
	erased = bq_erased_field(destination, &table);
	if (destination->mode == WRITE_STAMPED && erased != NULL)
		ereport(WARNING,
				errmsg("table \"%s\" has nothing for field \"%s\" of BigQuery table \"%s\"",
					   destination->table->name, remote_text(bytes_of_string(erased)),
					   destination->address),
				errdetail("An upsert replaces the whole row, and so clears every such field."));
	return make_facts(destination, &table);
}
