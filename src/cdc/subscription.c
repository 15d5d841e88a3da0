/*
 * subscription.c
 *	  A subscription's settings and recorded progress.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "cdc/subscription.h"
#include "delivery/catalog.h"

Subscription *
subscription_find(const char *name)
{
	Rows rows = catalog_query("SELECT s.id, s.name, s.publication, s.server, s.owner::oid, p.*,"
							  "	slot.problem"
							  " FROM gcsink.subscription_settings s"
							  "	LEFT JOIN gcsink.subscription_progress p ON p.subscription = s.id"
							  "	JOIN gcsink.subscription_slots slot ON slot.subscription = s.id"
							  " WHERE s.name = $1",
							  param_name(name));
	Subscription *subscription;

	if (rows.count == 0)
		return NULL;
	subscription = palloc(sizeof(Subscription));
	*subscription = (Subscription){
		.id = (int32) rows_int(rows, 0, "id"),
		.name = rows_text(rows, 0, "name"),
		.publication = rows_text(rows, 0, "publication"),
		.server = rows_text(rows, 0, "server"),
		.owner = rows_oid(rows, 0, "owner"),
		.enabled = rows_bool(rows, 0, "enabled"),
		.needs_slot = rows_bool(rows, 0, "needs_slot"),
		.slot_name = rows_text(rows, 0, "slot_name"),
		.slot_problem = rows_text(rows, 0, "problem"),
		.had_requests_in_flight = rows_bool(rows, 0, "in_flight"),
		.position = {rows_int(rows, 0, "end_lsn"),
					 {rows_int(rows, 0, "last_time"), rows_int(rows, 0, "last_lsn"),
					  rows_int(rows, 0, "last_ordinal")}},
	};
	return subscription;
}

List *
subscriptions_named(const char *name)
{
	Rows rows = catalog_query("SELECT name FROM gcsink.subscription_settings"
							  " WHERE $1 IS NULL OR name = $1 ORDER BY name",
							  param_name(name));
	ForeignServer *server = name != NULL ? GetForeignServerByName(name, true) : NULL;
	List *names = NIL;

	if (name != NULL && rows.count == 0 && (server == NULL || sink_of_server(server) == NULL))
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
				errmsg("there is no gcsink subscription or server named \"%s\"", name));
	for (int i = 0; i < rows.count; i++)
		names = lappend(names, rows_text(rows, i, "name"));
	return names;
}

Subscription *
subscription_get(const char *name)
{
	Subscription *subscription = subscription_find(name);

	if (subscription == NULL)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
				errmsg("gcsink subscription \"%s\" does not exist", name));
	return subscription;
}

Subscription *
subscription_require(const char *name)
{
	Subscription *subscription = subscription_get(name);

	if (!has_privs_of_role(GetUserId(), subscription->owner))
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("must be owner of gcsink subscription \"%s\"", name));
	return subscription;
}

Connection *
subscription_connection(const Subscription *subscription)
{
	Oid server = server_require_usage(subscription->server, subscription->owner);

	return connection_lookup(server, subscription->owner);
}

List *
subscription_options(const Subscription *subscription, const Sink *sink, Oid relation)
{
	Rows rows = catalog_query(
		"SELECT o.key, o.value FROM gcsink.subscription_settings s"
		"	LEFT JOIN gcsink.table_settings t ON t.subscription = s.id AND t.relation = $2,"
		"	jsonb_each_text(jsonb_build_object('table_name', t.default_name) || s.options"
		"		|| coalesce(t.options, '{}')) o"
		" WHERE s.id = $1 AND o.value IS NOT NULL",
		PARAM_INT(subscription->id), PARAM_OID(relation));
	List *options = NIL;

	for (int i = 0; i < rows.count; i++)
		options =
			lappend(options, option_make(rows_text(rows, i, "key"), rows_text(rows, i, "value")));
	return options_normalize(sink, options);
}

void
subscription_report_lost(const Subscription *subscription, int level)
{
	ereport(level, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("gcsink subscription \"%s\" has lost changes", subscription->name),
			errdetail_internal("%s", subscription->slot_problem),
			errhint("Run SELECT gcsink.resync(%s).", quote_literal_cstr(subscription->name)));
}

void
subscription_report_stranger(const Subscription *subscription, Oid relation)
{
	ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
			errmsg("table %s is not in gcsink subscription \"%s\"",
				   DatumGetCString(DirectFunctionCall1(regclassout, relation)), subscription->name),
			get_rel_relispartition(relation)
				? errhint("For a partition, name the table that it belongs to.")
				: 0);
}
