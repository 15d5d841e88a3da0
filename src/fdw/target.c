/*
 * target.c
 *	  A foreign table, opened for one statement.
 *
 * What was learnt of a remote table is kept, so that the usual write makes no call and an outage
 * does not fail it.  Senders keep it in a table, so that sessions never contend for its rows.
 */
#include "postgres.h"

#include "foreign/fdwapi.h"
#include "miscadmin.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "change/record.h"
#include "delivery/catalog.h"
#include "fdw/outbox.h"
#include "fdw/target.h"

typedef struct KnownLayout
{
	int64 id;
	Bytes facts;
} KnownLayout;

static HTAB *known_layouts = NULL;

List *
target_options(Oid relation)
{
	ForeignTable *table = GetForeignTable(relation);
	ForeignServer *server = GetForeignServer(table->serverid);

	return options_normalize(sink_require(server), list_concat(table->options, server->options));
}

bool
target_allows(Oid relation, const char *option)
{
	List *options = target_options(relation);
	const Sink *sink = sink_require(GetForeignServer(GetForeignServerIdByRelId(relation)));

	return option_bool(options, option, true) && !options_forbid_writes(sink, options);
}

Target *
target_create(Connection *connection, Oid role, Oid relation, TableDesc *table)
{
	Target *target = palloc0(sizeof(Target));

	target->relation = relation;
	target->role = role;
	target->connection = connection;
	target->table = table;
	target->description = table_encode(table);
	target->destination = destination_open(connection, table);
	target->destination->for_statement = true;
	target->id = destination_id(connection->server_name, target->destination->address);
	return target;
}

/* Where the service chooses keys, a table need not show them.  Its changes still carry them. */
static void
add_hidden_key(TableDesc *table, List *options, const Sink *sink)
{
	if (!sink->allocates_keys(options) || option_column_list(options, "key_columns") != NIL)
		return;

	/* The codecs point into the old array, so that stays. */
	table->columns = memcpy(palloc(sizeof(Column) * (table->column_count + 1)), table->columns,
							sizeof(Column) * table->column_count);
	table->columns[table->column_count] =
		(Column){"_gcsink_id", HIDDEN_KEY, {KIND_INT64, "bigint"}};
	table->key = palloc(sizeof(int));
	table->key[0] = table->column_count++;
	table->key_count = 1;
}

Target *
target_open(Relation relation, Oid role)
{
	Oid server = GetForeignServerIdByRelId(RelationGetRelid(relation));
	Oid user = OidIsValid(role) ? role : GetUserId();

	return target_open_through(connection_lookup(server, user), relation, user);
}

Target *
target_open_through(Connection *connection, Relation relation, Oid role)
{
	ForeignTable *foreign = GetForeignTable(RelationGetRelid(relation));
	Codec **codecs;
	TableDesc *table = table_describe(relation, NULL, &codecs);
	Target *target;

	for (Column *column = table->columns; column < table->columns + table->column_count; column++)
		column->options = options_normalize(
			connection->sink, GetForeignColumnOptions(foreign->relid, column->number));
	if (connection->sink->allocates_keys != NULL)
		add_hidden_key(table, target_options(foreign->relid), connection->sink);
	table_apply_options(table, connection, options_normalize(connection->sink, foreign->options));
	target = target_create(connection, role, foreign->relid, table);
	target->codecs = codecs;
	return target;
}

/* Other options or credentials have yet to show that they work. */
static int64
layout_id(const Connection *connection, Bytes description)
{
	char *settings = nodeToString(list_make2(connection->options, connection->mapping_options));

	return (int64) bytes_hash(description,
							  bytes_hash(bytes_of_string(settings), connection->server_id));
}

static void
keep_in_session(int64 id, Bytes facts)
{
	MemoryContext previous = MemoryContextSwitchTo(TopMemoryContext);
	Bytes copy = bytes_copy(facts);
	bool found;
	KnownLayout *known = hash_search(known_layouts, &id, HASH_ENTER, &found);

	if (found)
		pfree(unconstify(char *, known->facts.data));
	known->facts = copy;
	MemoryContextSwitchTo(previous);
}

void
target_prepare(Target *target)
{
	int64 id = layout_id(target->connection, target->description);
	KnownLayout *known;
	Rows stored;

	if (known_layouts == NULL)
		known_layouts =
			hash_create("gcsink known layouts", 16,
						&(HASHCTL){.keysize = sizeof(int64), .entrysize = sizeof(KnownLayout)},
						HASH_ELEM | HASH_BLOBS);
	known = hash_search(known_layouts, &id, HASH_FIND, NULL);
	if (known != NULL)
	{
		destination_learn(target->destination, known->facts);
		return;
	}

	stored = catalog_query("SELECT facts FROM gcsink.known_layouts WHERE id = $1", PARAM_INT(id));
	if (stored.count == 0)
	{
		target_refresh(target);
		return;
	}
	destination_learn(target->destination, rows_bytes(stored, 0, "facts"));
	keep_in_session(id, rows_bytes(stored, 0, "facts"));
}

bool
target_refresh(Target *target)
{
	if (target->facts_are_fresh)
		return false;
	keep_in_session(layout_id(target->connection, target->description),
					destination_prepare(target->destination));
	target->facts_are_fresh = true;
	return true;
}

void
target_remember(const Connection *connection, Bytes description, Bytes facts)
{
	catalog_query("INSERT INTO gcsink.known_layouts AS k (id, server, facts) VALUES ($1, $2, $3)"
				  " ON CONFLICT (id) DO UPDATE SET facts = $3 WHERE k.facts <> $3",
				  PARAM_INT(layout_id(connection, description)),
				  param_name(connection->server_name), param_bytes(facts));
}

void
target_require_key(const Target *target, const char *action)
{
	if (!target_has_key(target))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot %s foreign table \"%s\"", action, target->table->name),
				errdetail("Rows are only ever appended to its %s table.",
						  target->destination->sink->title),
				errhint("Use a table with option \"key_columns\" that is not in append mode."));
}
