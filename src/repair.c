/*
 * repair.c
 *	  gcsink.retry_rejected() and gcsink.discard_pending().
 */
#include "postgres.h"

#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/builtins.h"

#include "cdc/commands.h"
#include "cdc/membership.h"
#include "delivery/catalog.h"
#include "fdw/retry.h"

static Oid
require_server(const char *name)
{
	Oid server = server_require_usage(name, GetUserId());

	sink_require(GetForeignServer(server));
	return server;
}

/* The sender sends a keyed row as it is now.  An appended one has no later version to look for. */
static int64
retry_subscription(const char *name)
{
	Subscription *subscription = subscription_suspend(name);
	Connection *connection = subscription_connection(subscription);
	Rows appended = catalog_query("SELECT writer, relation::oid FROM gcsink.table_progress t"
								  " WHERE subscription = $1 AND is_append AND EXISTS ("
								  "	SELECT FROM gcsink.rejections r WHERE r.writer = t.writer)",
								  PARAM_INT(subscription->id));
	int64 count = 0;

	for (int i = 0; i < appended.count; i++)
		count += retry_through_outbox(
			rows_int(appended, i, "writer"), connection->server_id,
			shape_sink_options(subscription_options(subscription, connection->sink,
													rows_oid(appended, i, "relation")),
							   connection));
	return count +
		   catalog_query("UPDATE gcsink.rejections r SET retry = true WHERE subscription = $1"
						 " AND NOT EXISTS (SELECT FROM gcsink.table_progress t"
						 "	WHERE t.subscription = $1 AND t.writer = r.writer AND t.is_append)",
						 PARAM_INT(subscription->id))
			   .count;
}

GCSINK_SQL_FUNCTION(gcsink_retry_rejected)
{
	char *name = PG_ARGISNULL(0) ? NULL : text_to_cstring(PG_GETARG_TEXT_PP(0));
	int64 count = 0;
	Rows rows;

	PreventCommandIfReadOnly("gcsink.retry_rejected()");
	subscriptions_named(name);
	rows = catalog_query(
		"SELECT DISTINCT source, CASE WHEN subscription IS NULL THEN writer END AS writer"
		" FROM gcsink.rejections WHERE ($1 IS NULL OR source = $1)"
		"	AND pg_has_role($2, role, 'USAGE') ORDER BY 1, 2",
		param_name(name), PARAM_OID(GetUserId()));
	for (int i = 0; i < rows.count; i++)
	{
		char *source = rows_text(rows, i, "source");
		int64 writer = rows_int(rows, i, "writer");

		count += writer != 0 ? retry_through_outbox(writer, require_server(source), NIL)
							 : retry_subscription(source);
	}
	PG_RETURN_INT64(count);
}

GCSINK_SQL_FUNCTION(gcsink_discard_pending)
{
	char *server;

	PreventCommandIfReadOnly("gcsink.discard_pending()");
	if (PG_ARGISNULL(0))
		ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
				errmsg("server name must not be null"));
	server = text_to_cstring(PG_GETARG_TEXT_PP(0));
	require_server(server);
	PG_RETURN_INT64(discard_pending(server, PG_ARGISNULL(1) ? InvalidOid : PG_GETARG_OID(1)));
}
