/*
 * trouble.c
 *	  Why delivery is held up.
 */
#include "postgres.h"

#include "access/xact.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "compat.h"
#include "delivery/catalog.h"
#include "delivery/trouble.h"

#define PERSISTENT_AFTER_MS 1000
#define HIDDEN_ERROR "An error with SQLSTATE %s, whose text only %s may see."

/* Allocates nothing, since callers hold a lock or are handling an error. */
bool
trouble_set(Trouble *trouble, int sqlstate, const char *message, const char *detail,
			const char *hint)
{
	char text[sizeof(trouble->message) + MAX_MULTIBYTE_CHAR_LEN];
	bool is_new;

	snprintf(text, sizeof(text), "%s%s%s%s%s", message, detail ? ": " : "", detail ? detail : "",
			 hint ? " HINT: " : "", hint ? hint : "");
	text[pg_mbcliplen(text, (int) strlen(text), sizeof(trouble->message) - 1)] = '\0';
	is_new = trouble->since == 0 || strcmp(trouble->message, text) != 0;

	if (trouble->since == 0)
		trouble->since = GetCurrentTimestamp();
	trouble->sqlstate = sqlstate;
	trouble->is_final = false;
	strlcpy(trouble->message, text, sizeof(trouble->message));
	return is_new;
}

bool
trouble_set_error(Trouble *trouble, const ErrorData *error)
{
	return trouble_set(trouble, error->sqlerrcode, error->message, error->detail, error->hint);
}

bool
trouble_persists(const Trouble *trouble)
{
	return trouble->since != 0 &&
		   TimestampDifferenceExceeds(trouble->since, GetCurrentTimestamp(), PERSISTENT_AFTER_MS);
}

bool
trouble_needs_help(const Trouble *trouble)
{
	if (trouble->since == 0)
		return false;
	if (trouble->is_final)
		return true;
	switch (ERRCODE_TO_CATEGORY(trouble->sqlstate))
	{
		case ERRCODE_CONNECTION_EXCEPTION:
		case ERRCODE_TRANSACTION_ROLLBACK:
		case ERRCODE_OPERATOR_INTERVENTION:
			return false;
		case ERRCODE_INSUFFICIENT_RESOURCES:
			return trouble->sqlstate == ERRCODE_CONFIGURATION_LIMIT_EXCEEDED;
		default:
			return trouble->sqlstate != ERRCODE_OBJECT_IN_USE &&
				   trouble->sqlstate != ERRCODE_FDW_ERROR;
	}
}

/* A service may quote a key or a value under most codes, and so may a table's own functions. */
static bool
may_quote_row(int sqlstate)
{
	switch (ERRCODE_TO_CATEGORY(sqlstate))
	{
		case ERRCODE_CONNECTION_EXCEPTION:
		case ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION:
		case ERRCODE_INSUFFICIENT_RESOURCES:
		case ERRCODE_OPERATOR_INTERVENTION:
		case ERRCODE_SYSTEM_ERROR:
		case ERRCODE_CONFIG_FILE_ERROR:
			return false;
		default:
			return sqlstate != ERRCODE_INSUFFICIENT_PRIVILEGE &&
				   sqlstate != ERRCODE_FDW_TABLE_NOT_FOUND;
	}
}

/* After a commit the catalogs cannot be asked. */
void
trouble_screen(Trouble *trouble, Oid writer)
{
	if (trouble->since == 0 || !may_quote_row(trouble->sqlstate) || writer == GetUserId() ||
		(IsTransactionState() && has_privs_of_role(GetUserId(), writer)))
		return;
	snprintf(trouble->message, sizeof(trouble->message), HIDDEN_ERROR,
			 unpack_sql_state(trouble->sqlstate),
			 "a superuser or the writer of all the pending rows");
}

const char *
trouble_shown_error(const char *subscription, int sqlstate, const char *message)
{
	if (!may_quote_row(sqlstate) ||
		catalog_query("SELECT FROM gcsink.subscription_settings"
					  " WHERE name = $1 AND pg_has_role($2, owner, 'USAGE')",
					  param_name(subscription), PARAM_OID(GetUserId()))
				.count > 0)
		return message;
	return psprintf(HIDDEN_ERROR, unpack_sql_state(sqlstate), "the subscription's owner");
}

GCSINK_SQL_FUNCTION(gcsink_shown_error)
{
	PG_RETURN_TEXT_P(cstring_to_text(trouble_shown_error(
		NameStr(*PG_GETARG_NAME(0)), PG_GETARG_INT32(1), text_to_cstring(PG_GETARG_TEXT_PP(2)))));
}
