/*
 * destination.c
 *	  Opening a destination, and the rules that all services share.
 */
#include "postgres.h"

#include "catalog/pg_foreign_server.h"
#include "catalog/pg_user_mapping.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "sinks/destination.h"
#include "transport/token.h"

Oid
server_require_usage(const char *name, Oid role)
{
	Oid server = get_foreign_server_oid(name, false);
	AclResult access = server_aclcheck(server, role);

	if (access != ACLCHECK_OK)
		aclcheck_error(access, OBJECT_FOREIGN_SERVER, name);
	return server;
}

static const Credentials *
lookup_credentials(Connection *connection, Oid role)
{
	Credentials *credentials = palloc0(sizeof(Credentials));
	UserMapping *mapping;
	List *options;

	if (!SearchSysCacheExists2(USERMAPPINGUSERSERVER, role, connection->server_id) &&
		!SearchSysCacheExists2(USERMAPPINGUSERSERVER, InvalidOid, connection->server_id))
		ereport(
			ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
			errmsg("role \"%s\" has no user mapping for server \"%s\"",
				   GetUserNameFromId(role, false), connection->server_name),
			errhint(
				"Run CREATE USER MAPPING FOR %s SERVER %s, with option \"credentials_path\" or \"credentials_json\" unless the host has Application Default Credentials.",
				quote_identifier(GetUserNameFromId(role, false)),
				quote_identifier(connection->server_name)));
	mapping = GetUserMapping(role, connection->server_id);
	options = options_normalize(connection->sink, mapping->options);
	connection->mapping_id = mapping->umid;
	connection->mapping_options = options;
	credentials->path = option_text(options, "credentials_path", NULL);
	credentials->json = option_text(options, "credentials_json", NULL);
	credentials->impersonate = option_text(options, "impersonate", NULL);
	credentials->quota_project_id = option_text(options, "quota_project_id", NULL);
	credentials->ca_file = option_text(connection->options, "ca_file", NULL);
	return credentials;
}

const Sink *
sink_require(const ForeignServer *server)
{
	const Sink *sink = sink_of_server(server);

	if (sink == NULL)
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("server \"%s\" does not use one of gcsink's foreign-data wrappers",
					   server->servername));
	return sink;
}

static Connection *
read_server(Oid server_id)
{
	ForeignServer *server = GetForeignServer(server_id);
	Connection *connection = palloc0(sizeof(Connection));

	connection->sink = sink_require(server);
	connection->server_name = server->servername;
	connection->server_id = server_id;
	connection->options = options_normalize(connection->sink, server->options);
	return connection;
}

Connection *
connection_draft(Oid server_id)
{
	Connection *connection = read_server(server_id);

	connection->options =
		lappend(options_filter_connection(connection->sink, connection->options, false),
				option_make("project_id", "unknown"));
	return connection;
}

Connection *
connection_lookup(Oid server_id, Oid role)
{
	Connection *connection = read_server(server_id);

	if (option_text(connection->options, "emulator_host", NULL) == NULL)
		connection->credentials = lookup_credentials(connection, role);
	return connection;
}

bool
connection_equal(const Connection *a, const Connection *b)
{
	return a->server_id == b->server_id && a->mapping_id == b->mapping_id &&
		   equal(a->options, b->options) && equal(a->mapping_options, b->mapping_options);
}

static void
apply_key_columns(TableDesc *table, List *names)
{
	ListCell *cell;

	table->key = palloc(sizeof(int) * list_length(names));
	table->key_count = 0;
	foreach (cell, names)
	{
		const char *name = lfirst(cell);
		int column = table_find_column(table, name);

		if (column < 0)
			ereport(
				ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
				errmsg("key column \"%s\" is not a column of table \"%s\"", name, table->name),
				errhint(
					"Correct option \"key_columns\". As in SQL, a name with capitals needs double quotes."));
		if (table_is_key_column(table, column))
			ereport(
				ERROR, errcode(ERRCODE_DUPLICATE_COLUMN),
				errmsg("column \"%s\" appears twice in the key of table \"%s\"", name, table->name),
				errhint("Correct option \"key_columns\"."));
		table->key[table->key_count++] = column;
	}
}

/* They go first. */
static void
add_implied_key_columns(TableDesc *table, List *names)
{
	for (int i = list_length(names) - 1; i >= 0; i--)
	{
		int column = table_find_column(table, list_nth(names, i));
		int *key = palloc(sizeof(int) * (table->key_count + 1));

		if (column < 0)
			ereport(
				ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
				errmsg(
					"the options of table \"%s\" make its key from column \"%s\", which it lacks",
					table->name, (char *) list_nth(names, i)),
				errhint("Correct them. As in SQL, a name with capitals needs double quotes."));
		if (table_is_key_column(table, column))
			continue;
		key[0] = column;
		memcpy(key + 1, table->key, sizeof(int) * table->key_count++);
		table->key = key;
	}
}

static void
check_needed_options(const TableDesc *table, const Connection *connection)
{
	for (const OptionSpec *spec = connection->sink->options; spec->name != NULL; spec++)
	{
		const char *value =
			spec->needs != NULL ? option_text(table->options, spec->name, NULL) : NULL;

		if (value != NULL && option_text(table->options, spec->needs, NULL) == NULL &&
			!option_is(connection->options, spec->name, value))
			ereport(ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
					errmsg("option \"%s\" of table \"%s\" needs option \"%s\"", spec->name,
						   table->name, spec->needs),
					errhint("Set it, or drop \"%s\".", spec->name));
	}
}

/* So that a record of a column alone says how its values were stored. */
static void
hand_down_forms(TableDesc *table, const Sink *sink)
{
	for (const OptionSpec *spec = sink->options; spec->name != NULL; spec++)
	{
		const char *value = spec->gives_form ? option_text(table->options, spec->name, NULL) : NULL;

		for (int i = 0; value != NULL && i < table->column_count; i++)
		{
			List **own = &table->columns[i].options;

			if (option_text(*own, spec->name, NULL) == NULL)
				*own = lappend(list_copy(*own), option_make(spec->name, value));
		}
	}
}

void
table_apply_options(TableDesc *table, const Connection *connection, List *options)
{
	List *key_columns;

	options = list_concat_copy(
		options, options_filter_connection(connection->sink, connection->options, false));
	if (option_text(options, "project_id", NULL) == NULL && connection->credentials != NULL)
	{
		char *project = credentials_project_id(connection->credentials);

		if (project != NULL)
			options = lappend(options, option_make("project_id", project));
	}
	table->options = options;
	check_needed_options(table, connection);
	hand_down_forms(table, connection->sink);

	key_columns = option_column_list(options, "key_columns");
	if (key_columns != NIL)
		apply_key_columns(table, key_columns);
	if (table->key_count > 0 && connection->sink->implied_key_columns != NULL)
		add_implied_key_columns(table, connection->sink->implied_key_columns(options));
}

static const char **
remote_column_names(const TableDesc *table)
{
	const char **names = palloc(sizeof(char *) * table->column_count);

	for (int i = 0; i < table->column_count; i++)
		names[i] = server_to_utf8(
			option_text(table->columns[i].options, "column_name", table->columns[i].name));
	return names;
}

static void
check_places(const Destination *destination)
{
	const TableDesc *table = destination->table;

	for (int i = 0; i < table->column_count; i++)
	{
		for (int j = 0; j < i; j++)
		{
			if (strcmp(destination->column_places[i], destination->column_places[j]) == 0)
				ereport(
					ERROR, errcode(ERRCODE_DUPLICATE_COLUMN),
					errmsg("columns \"%s\" and \"%s\" of table \"%s\" have the same remote name",
						   table->columns[j].name, table->columns[i].name, table->name),
					errhint("Set option \"column_name\" on one of them."));
		}
	}
}

Destination *
destination_open(const Connection *connection, const TableDesc *table)
{
	const Sink *sink = connection->sink;
	Destination *destination = palloc0(sizeof(Destination));
	List *options = list_concat_copy(table->options,
									 options_filter_connection(sink, connection->options, true));
	const char *emulator = option_text(options, "emulator_host", NULL);

	destination->context = CurrentMemoryContext;
	destination->sink = sink;
	destination->table = table;
	destination->options = options;
	destination->server_name = connection->server_name;
	destination->project_id = destination_require_option(destination, "project_id");
	destination->table_name = server_to_utf8(option_text(options, "table_name", table->name));
	destination->column_names = remote_column_names(table);
	destination->column_places = remote_column_names(table);
	destination->key_layout = "";
	destination->settled_column = -1;
	destination->guarantee = GUARANTEE_EXACTLY_ONCE;
	destination->endpoint = (Endpoint){
		.address = emulator ? emulator : option_text(options, "endpoint", sink->default_endpoint),
		.plaintext = emulator != NULL,
		.ca_file = option_text(options, "ca_file", NULL),
		.credentials = connection->credentials,
		.timeout_ms = option_duration_ms(options, "request_timeout", sink->default_timeout_ms),
	};

	if (sink->check_options != NULL)
		sink->check_options(options);
	sink->open(destination);
	check_places(destination);
	destination->batch_rows =
		Min(destination->batch_rows, option_integer(options, "batch_size", PG_INT32_MAX));
	return destination;
}

void
destination_check_definition(const Destination *destination, List *own_options)
{
	if (destination->sink->check_definition != NULL)
		destination->sink->check_definition(destination, own_options);
}

const char *
destination_why_unused(const Destination *destination, const char *option, int column)
{
	const char *reason = options_why_unused(destination->sink, destination->options, option);

	return reason != NULL ? reason : destination->sink->why_unused(destination, option, column);
}

void
destination_report_unused(const Destination *destination, List *options, int column, int level)
{
	const TableDesc *table = destination->table;
	ListCell *cell;

	foreach (cell, options)
	{
		const char *name = lfirst_node(DefElem, cell)->defname;
		const char *reason = destination_why_unused(destination, name, column);

		if (reason != NULL)
			ereport(level, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
					column < 0
						? errmsg("option \"%s\" does not apply to table \"%s\"", name, table->name)
						: errmsg("option \"%s\" does not apply to column \"%s\" of table \"%s\"",
								 name, table->columns[column].name, table->name),
					errdetail_internal("%s", reason),
					errhint("Drop it, or change the options that it depends on."));
	}
}

/* Bytes suit the key of any table. */
Destination *
destination_open_probe(const Connection *connection, List *options)
{
	TableDesc *table = palloc(sizeof(TableDesc));
	Column *key = palloc(sizeof(Column));
	Connection plain = *connection;

	plain.options = options_without_defaults(connection->sink, connection->options);
	*key = (Column){"key", 1, {KIND_BYTES, "bytea"}};
	*table = (TableDesc){"gcsink", "probe", 1, key};
	table_apply_options(table, &plain,
						lcons(option_make("key_columns", key->name), list_copy(options)));
	return destination_open(&plain, table);
}

/* The service's replies would otherwise stay for as long as the destination. */
Bytes
destination_prepare(Destination *destination)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink prepare", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Bytes facts = destination->sink->prepare(
		destination, option_bool(destination->options, "create_table", true));

	destination->was_just_scanned = false;
	MemoryContextSwitchTo(caller);
	facts = bytes_copy(facts);
	MemoryContextDelete(context);
	destination_learn(destination, facts);
	return facts;
}

void
destination_learn(Destination *destination, Bytes facts)
{
	MemoryContext previous;

	if (destination->sink->learn == NULL)
		return;
	previous = MemoryContextSwitchTo(destination->context);
	destination->sink->learn(destination, bytes_copy(facts));
	MemoryContextSwitchTo(previous);
}

const char *
destination_require_option(const Destination *destination, const char *name)
{
	const char *value = option_text(destination->options, name, NULL);

	if (value == NULL)
		ereport(ERROR, errcode(ERRCODE_FDW_OPTION_NAME_NOT_FOUND),
				errmsg("server \"%s\" lacks option \"%s\"", destination->server_name, name),
				errhint("Run ALTER SERVER %s OPTIONS (ADD %s '...').",
						quote_identifier(destination->server_name), name));
	return server_to_utf8(value);
}

void
destination_require_key(const Destination *destination)
{
	if (destination->table->key_count == 0)
		ereport(ERROR, errcode(ERRCODE_FDW_OPTION_NAME_NOT_FOUND),
				errmsg("table \"%s\" has no key, which %s needs here", destination->table->name,
					   destination->sink->title),
				errhint("Set option \"key_columns\" to the columns that identify a row."));
}

void
destination_missing(const Destination *destination)
{
	ereport(
		ERROR, errcode(ERRCODE_FDW_TABLE_NOT_FOUND),
		errmsg("%s table \"%s\" does not exist", destination->sink->title, destination->address),
		errhint(
			"Create it, or correct the options that name it. A foreign table's first write and a subscription's first copy create it, unless \"create_table\" is false."));
}
