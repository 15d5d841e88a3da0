/*
 * sink.c
 *	  The Datastore sink: its options, and opening a destination.
 */
#include "postgres.h"

#include "google/datastore/datastore.pb-c.h"
#include "sinks/datastore/datastore.h"
#include "transport/http.h"
#include "transport/rpc.h"

#define DEFAULT_NAME "(default)"
#define MAX_NAMESPACE_BYTES 100
#define LOWER_CASE_AND_DIGITS "abcdefghijklmnopqrstuvwxyz0123456789"

/*
 * Index entries count toward a transaction's 10 MiB, and may be many times the size of small rows.
 * With batch_size the user decides, but a request stays at half of the emulator's 4 MiB.
 */
#define DEFAULT_BATCH_BYTES (512 * 1024)
#define MAX_BATCH_BYTES (1024 * 1024)

/* What Datastore adds to an entity's size for the entity itself. */
#define ENTITY_OVERHEAD 32

static void
check_database_id(const char *name, const char *value)
{
	if (strcmp(value, DEFAULT_NAME) != 0 && value[strspn(value, LOWER_CASE_AND_DIGITS "-")] != '\0')
		option_invalid(name, value,
					   "Give lower-case letters, digits and dashes, or " DEFAULT_NAME ".");
}

static void
check_namespace(const char *name, const char *value)
{
	size_t length = strspn(value, LOWER_CASE_AND_DIGITS "ABCDEFGHIJKLMNOPQRSTUVWXYZ._-");

	if ((value[length] != '\0' && strcmp(value, DEFAULT_NAME) != 0) ||
		length > MAX_NAMESPACE_BYTES || datastore_is_reserved(bytes_make(value, length)))
		option_invalid(
			name, value,
			"Give up to 100 letters, digits, dots, dashes and underscores, without two underscores at both ends.");
}

static void
check_key_kind(const char *name, const char *value)
{
	if (!datastore_is_valid_name(bytes_of_string(server_to_utf8(value))))
		option_invalid(name, value, "Give up to 1500 bytes, without two underscores at both ends.");
}

static const OptionSpec options[] = {
	{"database_id", SCOPE_SERVER, OPTION_WORD, .may_be_empty = true, .check = check_database_id},
	{"namespace", SCOPE_TABLES, OPTION_WORD, .may_be_empty = true, .check = check_namespace,
	 .locates = true},
	{"index_strategy", SCOPE_TABLES, CHOICES("all", "none", "custom")},
	{"indexed_columns", SCOPE_TABLES, COLUMNS},
	{"key_type", SCOPE_TABLES, OPTION_CHOICE, .choices = datastore_key_types},
	{"ancestor", SCOPE_TABLES, OPTION_WORD, .may_be_empty = true},
	{"ancestor_columns", SCOPE_TABLES, OPTION_WORD, .may_be_empty = true,
	 .rename = datastore_rename_ancestors},
	{"use_transactions", SCOPE_TABLES, OPTION_BOOL},
	{"null_mode", SCOPE_TABLES, CHOICES("delete", "skip")},
	{"unmapped_columns", SCOPE_TABLES, CHOICES("keep", "delete")},
	{"remote_type", SCOPE_COLUMN, CHOICES("key", "geo_point", "string", "entity")},
	{"key_kind", SCOPE_COLUMN, OPTION_WORD, .check = check_key_kind},
	{NULL},
};

static void
datastore_check_options(List *given)
{
	datastore_check_key_options(given);
	if (option_is(given, "null_mode", "skip") && option_is(given, "unmapped_columns", "delete"))
		options_conflict(given, "null_mode", "unmapped_columns",
						 "A write that replaces the entity cannot leave a property as it is.");
	if (option_text(given, "key_kind", NULL) != NULL &&
		strcmp(option_text(given, "remote_type", "key"), "key") != 0)
		options_conflict(given, "key_kind", "remote_type", "Only a key has a kind.");
	if (option_text(given, "index_strategy", NULL) != NULL &&
		option_text(given, "indexed_columns", NULL) != NULL &&
		!datastore_mentions_custom_strategy(given))
		options_conflict(given, "index_strategy", "indexed_columns",
						 "Only strategy 'custom' takes a list of columns.");
}

static const char *
datastore_why_unused(const Destination *destination, const char *option, int column)
{
	const TableDesc *table = destination->table;

	if (column < 0 || strcmp(option, "column_name") != 0 || !table_is_key_column(table, column))
		return NULL;

	/* It may free the column's own name for a property. */
	for (int i = 0; i < table->column_count; i++)
	{
		if (i != column &&
			option_is(table->columns[i].options, "column_name", table->columns[column].name))
			return NULL;
	}
	return "The column is part of the key, not a property.";
}

static void
check_kind(const Destination *destination)
{
	if (!datastore_is_valid_name(bytes_of_string(destination->table_name)))
		ereport(
			ERROR, errcode(ERRCODE_INVALID_NAME),
			errmsg("invalid Datastore kind for table \"%s\"", destination->table->name),
			errdetail("A kind has at most %d bytes, and may not have two underscores at both ends.",
					  MAX_NAME_BYTES),
			errhint("Give another name in option \"table_name\"."));
}

/* The API knows the default database and namespace only as the empty string. */
static const char *
id_option(const Destination *destination, const char *name)
{
	const char *id = option_text(destination->options, name, "");

	return strcmp(id, DEFAULT_NAME) == 0 ? "" : id;
}

static void
set_place(const Destination *destination, Datastore *store)
{
	const char *database = id_option(destination, "database_id");
	StringInfoData header;

	store->place = (Partition){bytes_of_string(destination->project_id), bytes_of_string(database),
							   bytes_of_string(id_option(destination, "namespace"))};
	store->partition = partition_encode(store->place);
	store->routing = psprintf("project_id=%s", url_escape(destination->project_id));
	initStringInfo(&header);
	wire_write_bytes(&header, REQUEST_PROJECT, bytes_of_string(destination->project_id));
	if (database[0] != '\0')
	{
		store->routing = psprintf("%s&database_id=%s", store->routing, url_escape(database));
		wire_write_bytes(&header, REQUEST_DATABASE, bytes_of_string(database));
	}
	store->request_header = bytes_of_buffer(&header);
}

static const char *
or_default(const char *id)
{
	return id[0] != '\0' ? id : DEFAULT_NAME;
}

static void
datastore_open(Destination *destination)
{
	Datastore *store = palloc0(sizeof(Datastore));

	destination_require_key(destination);
	check_kind(destination);
	destination->state = store;
	set_place(destination, store);
	store->empty_entity_size =
		(int) (ENTITY_OVERHEAD + KEY_OVERHEAD + store->place.namespace_id.len + 1);
	datastore_describe_keys(destination, store);
	datastore_describe_properties(destination, store);
	destination->clears_undeclared = option_is(destination->options, "unmapped_columns", "delete");
	destination->skips_nulls = option_is(destination->options, "null_mode", "skip");
	if (!destination->clears_undeclared)
		store->write_mask = datastore_mask(store, NULL);

	destination->address = utf8_to_server(bytes_of_string(
		psprintf("%s/%s/%s/%s", destination->project_id, or_default(store->place.database.data),
				 or_default(store->place.namespace_id.data), destination->table_name)));
	store->is_transactional = option_bool(destination->options, "use_transactions", true);
	destination->mode = store->is_transactional ? WRITE_FENCED : WRITE_UNFENCED;
	if (!store->is_transactional)
		destination->guarantee = GUARANTEE_AT_LEAST_ONCE;
	destination->batch_rows = PG_INT32_MAX;
	destination->batch_bytes = option_text(destination->options, "batch_size", NULL) != NULL
								   ? MAX_BATCH_BYTES
								   : DEFAULT_BATCH_BYTES;
}

/* A kind needs no creating.  One look-up shows that the database is there and lets us in. */
static Bytes
datastore_prepare(Destination *destination, bool may_create)
{
	const Datastore *store = destination->state;
	StringInfoData path;
	StringInfoData request;
	Status status;

	if (destination->was_just_scanned)
		return bytes_make("", 0);

	/* An id that is hardly ever in use, so that the reply is small. */
	initStringInfo(&path);
	path_append(&path, (PathElement){datastore_own_level(store)->kind, .id = PG_INT64_MAX});
	initStringInfo(&request);
	wire_write_raw(&request, store->request_header);
	datastore_write_key(&request, LOOKUP_KEYS, store->partition, bytes_of_buffer(&path));

	if (rpc_call(&destination->endpoint, DATASTORE_METHOD("Lookup"), store->routing,
				 rpc_unpack(&google__datastore__v1__lookup_request__descriptor,
							bytes_of_buffer(&request)),
				 &google__datastore__v1__lookup_response__descriptor, &status) == NULL)
		status_raise(&status, "reach Datastore kind \"%s\"", destination->address);
	return bytes_make("", 0);
}

const Sink datastore_sink = {
	.name = "datastore",
	.title = "Datastore",
	.default_endpoint = "datastore.googleapis.com:443",
	.default_timeout_ms = 60000,
	.options = options,
	.request_cost = 300,
	.check_options = datastore_check_options,
	.implied_key_columns = datastore_implied_key_columns,
	.allocates_keys = datastore_allocates_keys,
	.open = datastore_open,
	.why_unused = datastore_why_unused,
	.prepare = datastore_prepare,
	.settle_key = datastore_settle_key,
	.encode_key = datastore_encode_key,
	.encode_change = datastore_encode_change,
	.send = datastore_send,
	.poll = datastore_poll,
	.scan_begin = datastore_scan_begin,
	.scan_next = datastore_scan_next,
	.scan_estimate = datastore_scan_estimate,
	.check_setup = datastore_check_setup,
	.schema_option = "namespace",
	.list_tables = datastore_list_tables,
	.describe_table = datastore_describe_table,
};
