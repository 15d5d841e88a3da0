/*
 * privileges.c
 *	  Rules of privilege and secrecy that neither a validator nor a GRANT can enforce.
 */
#include "postgres.h"

#include "commands/defrem.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/guc.h"

#include "delivery/catalog.h"
#include "privileges.h"
#include "sinks/destination.h"

static ProcessUtility_hook_type next_utility_hook;

/* The options of a statement in which a key belongs, or is likely to be put by mistake. */
static List *
connection_options(Node *statement)
{
	switch (nodeTag(statement))
	{
		case T_CreateUserMappingStmt:
			return ((CreateUserMappingStmt *) statement)->options;
		case T_AlterUserMappingStmt:
			return ((AlterUserMappingStmt *) statement)->options;
		case T_CreateForeignServerStmt:
			return ((CreateForeignServerStmt *) statement)->options;
		case T_AlterForeignServerStmt:
			return ((AlterForeignServerStmt *) statement)->options;
		default:
			return NIL;
	}
}

/* By the value, since the option's name may be the mistake. */
static bool
holds_key(List *options)
{
	ListCell *cell;

	foreach (cell, options)
	{
		DefElem *option = lfirst_node(DefElem, cell);

		if (option->arg != NULL && (strstr(defGetString(option), "PRIVATE KEY") != NULL ||
									strstr(defGetString(option), "\"refresh_token\"") != NULL))
			return true;
	}
	return false;
}

static void
hide_statement(void *unused)
{
	errhidestmt(true);
	errhidecontext(true);
}

/*
 * pg_dump leaves out the options that its role may not see, and a mapping without options means
 * the host's own credentials.  A restore is known by its turning off check_function_bodies.
 */
static void
warn_of_restored_mapping(const CreateUserMappingStmt *mapping)
{
	bool is_public = mapping->user->roletype == ROLESPEC_PUBLIC;

	if (check_function_bodies || mapping->options != NIL ||
		sink_of_server(GetForeignServerByName(mapping->servername, false)) == NULL ||
		(!is_public && superuser_arg(get_rolespec_oid(mapping->user, false))))
		return;
	ereport(
		WARNING,
		errmsg("user mapping for server \"%s\" gives \"%s\" the database host's own credentials",
			   mapping->servername, is_public ? "PUBLIC" : get_rolespec_name(mapping->user)),
		errdetail("A dump that no superuser made lacks the options of user mappings."),
		errhint("Unless that is meant, set option \"credentials_json\" or drop the mapping."));
}

static void
process_utility(PlannedStmt *plan, const char *query, bool read_only_tree,
				ProcessUtilityContext context, ParamListInfo parameters,
				QueryEnvironment *environment, DestReceiver *receiver, QueryCompletion *completion)
{
	ErrorContextCallback secrecy = {error_context_stack, hide_statement};
	Node *statement = plan->utilityStmt;
	bool creates_mapping = IsA(statement, CreateUserMappingStmt);
	bool is_secret = holds_key(connection_options(statement));

	if (is_secret)
		error_context_stack = &secrecy;
	(next_utility_hook != NULL ? next_utility_hook : standard_ProcessUtility)(
		plan, query, read_only_tree, context, parameters, environment, receiver, completion);
	if (is_secret)
		error_context_stack = secrecy.previous;
	if (creates_mapping)
		warn_of_restored_mapping((CreateUserMappingStmt *) statement);
}

void
privileges_register_hook(void)
{
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
}

/* A validator sees neither the options that are dropped nor the server's user mappings. */
void
privileges_check_server_change(const ForeignServer *server)
{
	const Sink *sink = sink_of_server(server);
	bool lends;
	Rows mappings;

	if (sink == NULL || superuser())
		return;
	lends = options_are_privileged(sink, server->options, SCOPE_SERVER);
	mappings = catalog_query("SELECT umuser FROM pg_user_mapping WHERE umserver = $1",
							 PARAM_OID(server->serverid));
	for (int i = 0; i < mappings.count && !lends; i++)
		lends = options_are_privileged(
			sink, GetUserMapping(rows_oid(mappings, i, "umuser"), server->serverid)->options,
			SCOPE_USER_MAPPING);
	if (lends)
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("permission denied to change the options of server \"%s\"", server->servername),
			errdetail("It, or one of its user mappings, uses the files, network or credentials "
					  "of the database host."),
			errhint("Ask a superuser to change them."));
}
