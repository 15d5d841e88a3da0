/*
 * options.c
 *	  The options of a subscription that name tables and columns.
 */
#include "postgres.h"

#include "commands/defrem.h"
#include "utils/builtins.h"
#include "utils/json.h"
#include "utils/lsyscache.h"

#include "cdc/options.h"
#include "delivery/catalog.h"

static const char *const pattern_options[] = {"include_tables", "exclude_tables"};

/* Those in options "exclude_columns" and "columns". */
static List *
named_columns(const Sink *sink, List *options)
{
	List *names = option_column_list(options, "exclude_columns");
	ListCell *cell;

	foreach (cell, shape_column_options(sink, options))
		names = lappend(names, lfirst_node(DefElem, cell)->defname);
	return names;
}

void
options_check(const Subscription *subscription, Oid relation)
{
	const Sink *sink = subscription_connection(subscription)->sink;
	List *options = subscription_options(subscription, sink, relation);

	options_validate(sink, options, SCOPE_SUBSCRIPTION);
	shape_validate_options(sink, options);
	for (size_t i = 0; i < lengthof(pattern_options); i++)
	{
		const char *name = pattern_options[i];

		/* This raises if the pattern is malformed. */
		catalog_query("SELECT gcsink.name_matches('pg_class'::regclass, $1)",
					  param_text(option_text(options, name, NULL)));
		if (catalog_query("SELECT FROM gcsink.table_settings"
						  " WHERE subscription = $1 AND relation = $2 AND options ? $3",
						  PARAM_INT(subscription->id), PARAM_OID(relation), param_text(name))
				.count > 0)
			ereport(ERROR, errcode(ERRCODE_FDW_INVALID_OPTION_NAME),
					errmsg("option \"%s\" cannot be set for one table", name),
					errhint("Set it with gcsink.alter_subscription()."));
	}
}

void
options_check_targets(const Subscription *subscription, Oid relation)
{
	const Sink *sink = subscription_connection(subscription)->sink;
	List *options = subscription_options(subscription, sink, relation);
	List *inherited =
		OidIsValid(relation)
			? named_columns(sink, subscription_options(subscription, sink, InvalidOid))
			: NIL;
	ListCell *cell;

	foreach (cell, named_columns(sink, options))
	{
		if (!names_include(inherited, lfirst(cell)) &&
			catalog_query("SELECT FROM pg_attribute WHERE attname = $3 AND (attrelid = $2 OR $2 = 0"
						  "	AND attrelid IN (SELECT relation FROM gcsink.table_progress"
						  "		WHERE subscription = $1)) LIMIT 1",
						  PARAM_INT(subscription->id), PARAM_OID(relation),
						  param_name(lfirst(cell)))
					.count == 0)
			ereport(
				WARNING, errcode(ERRCODE_UNDEFINED_COLUMN),
				errmsg("the options name column \"%s\", which %s", (char *) lfirst(cell),
					   OidIsValid(relation) ? "the table does not have" : "no table has"),
				errhint("Check options \"exclude_columns\" and \"columns\", and the letter case."));
	}
	for (size_t i = 0; i < lengthof(pattern_options) && !OidIsValid(relation); i++)
	{
		const char *pattern = option_text(options, pattern_options[i], NULL);

		if (pattern != NULL && catalog_query("SELECT FROM pg_class"
											 " WHERE relkind IN ('r', 'p') AND NOT relispartition"
											 "	AND gcsink.name_matches(oid, $1) LIMIT 1",
											 param_text(pattern))
									   .count == 0)
			ereport(
				WARNING, errcode(ERRCODE_UNDEFINED_TABLE),
				errmsg("option \"%s\" matches no table", pattern_options[i]),
				errhint("Give a regular expression for whole names, such as 'orders|audit_.*'."));
	}
}

/* As options_after_renames() takes them. */
static List *
find_renames(const TableDesc *before, const TableDesc *now)
{
	List *renames = NIL;

	for (const Column *old = before->columns; old < before->columns + before->column_count; old++)
	{
		const Column *column = table_column_by_number(now, old->number);

		if (column != NULL && strcmp(column->name, old->name) != 0)
			renames = lappend(renames, option_make(old->name, column->name));
	}
	return renames;
}

static void
set_option(const Subscription *subscription, Oid relation, const char *name, const char *value)
{
	catalog_query("UPDATE gcsink.table_settings SET options = options || jsonb_build_object($3, $4)"
				  " WHERE subscription = $1 AND relation = $2",
				  PARAM_INT(subscription->id), PARAM_OID(relation), param_text(name),
				  param_text(value));
}

bool
options_follow_renames(const Subscription *subscription, const Connection *connection, Oid relation,
					   const TableSetup *setup, const TableDesc *now)
{
	List *new_names = find_renames(table_decode(setup->description), now);
	List *changed = options_after_renames(
		connection->sink, list_concat_copy(setup->options, connection->options), new_names);
	StringInfoData renames;
	ListCell *cell;

	foreach (cell, changed)
		set_option(subscription, relation, lfirst_node(DefElem, cell)->defname,
				   defGetString(lfirst(cell)));

	initStringInfo(&renames);
	foreach (cell, shape_column_options(connection->sink, setup->options))
	{
		const char *old_name = lfirst_node(DefElem, cell)->defname;
		const char *new_name = option_text(new_names, old_name, NULL);

		if (new_name == NULL)
			continue;
		appendStringInfoChar(&renames, renames.len == 0 ? '{' : ',');
		escape_json(&renames, old_name);
		appendStringInfoChar(&renames, ':');
		escape_json(&renames, new_name);
	}
	if (renames.len > 0)
		catalog_query(
			"UPDATE gcsink.table_settings SET options = options || jsonb_build_object("
			"	'columns', (SELECT jsonb_object_agg(coalesce($4::jsonb ->> key, key), value)"
			"		FROM jsonb_each($3::jsonb)))"
			" WHERE subscription = $1 AND relation = $2",
			PARAM_INT(subscription->id), PARAM_OID(relation),
			param_text(option_text(setup->options, "columns", NULL)),
			param_text(psprintf("%s}", renames.data)));
	return changed != NIL || renames.len > 0;
}
