/*
 * definition.c
 *	  Checking a foreign table as a whole when it is created or altered.
 *
 * A validator sees the options of one object, and no columns.  So after the statement the table is
 * opened as for its first use, but without credentials or calls.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "commands/tablecmds.h"
#include "foreign/fdwapi.h"
#include "tcop/utility.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"

#include "delivery/attempt.h"
#include "fdw/definition.h"
#include "fdw/target.h"

typedef struct Definition
{
	Oid relation;
	Target *target; /* NULL unless the table can be used */
} Definition;

static ProcessUtility_hook_type next_utility_hook;

static bool
is_own_table(Oid relation)
{
	return get_rel_relkind(relation) == RELKIND_FOREIGN_TABLE &&
		   sink_of_server(GetForeignServer(GetForeignServerIdByRelId(relation))) != NULL;
}

static void
open_definition(void *argument)
{
	Definition *definition = argument;
	ForeignTable *foreign = GetForeignTable(definition->relation);
	Connection *connection = connection_draft(foreign->serverid);
	Relation relation = table_open(definition->relation, NoLock);
	Target *target = target_open_through(connection, relation, InvalidOid);

	destination_check_definition(target->destination,
								 options_normalize(connection->sink, foreign->options));
	table_close(relation, NoLock);
	definition->target = target;
}

/* NULL too if the table only lacks its key, or its server an option, since those may follow. */
static ErrorData *
find_fault(Definition *definition)
{
	ErrorData *error = attempt(open_definition, definition);

	if (error != NULL && error->sqlerrcode == ERRCODE_QUERY_CANCELED)
		ReThrowError(error);
	return error != NULL && error->sqlerrcode != ERRCODE_FDW_OPTION_NAME_NOT_FOUND ? error : NULL;
}

static void
warn_of_new_forms(const Target *before, const Target *after)
{
	for (int i = 0; i < after->table->column_count; i++)
	{
		const Column *column = &after->table->columns[i];
		int earlier = table_find_column(before->table, column->name);
		const char *option;

		if (earlier < 0 || table_is_key_column(after->table, i))
			continue;
		option = options_changed_form(after->connection->sink,
									  before->table->columns[earlier].options, column->options);
		if (option == NULL)
			continue;
		ereport(
			WARNING, errcode(ERRCODE_WARNING),
			errmsg("changing option \"%s\" does not convert the rows of foreign table \"%s\"",
				   option, after->table->name),
			errdetail("Values that were written the other way may be misread."),
			errhint("To convert them, insert them from a second table that has the old option."));
		return;
	}
}

static Oid
created_table(const CreateStmt *statement)
{
	return get_relname_relid(statement->relation->relname,
							 RangeVarGetCreationNamespace(statement->relation));
}

/* Locks it as the statement will, so that no lock has to be upgraded. */
static Oid
altered_table(AlterTableStmt *statement)
{
	if (!is_own_table(RangeVarGetRelid(statement->relation, NoLock, true)))
		return InvalidOid;
	return AlterTableLookupRelation(statement, AlterTableGetLockLevel(statement->cmds));
}

/* A table that was unusable before may be mended a step at a time. */
static void
check_table(Oid relation, bool may_be_unfinished, const Target *before)
{
	Definition definition = {relation};
	ErrorData *fault;

	CommandCounterIncrement();
	if (!is_own_table(relation))
		return;
	fault = find_fault(&definition);
	if (fault != NULL)
	{
		fault->elevel = may_be_unfinished ? WARNING : ERROR;
		fault->context = NULL; /* it is collected again */
		ThrowErrorData(fault);
	}
	else if (before != NULL && definition.target != NULL)
		warn_of_new_forms(before, definition.target);
}

static void
process_utility(PlannedStmt *plan, const char *query, bool read_only_tree,
				ProcessUtilityContext context, ParamListInfo parameters,
				QueryEnvironment *environment, DestReceiver *receiver, QueryCompletion *completion)
{
	/* A restore turns this off, and gives a table's column options in later statements. */
	NodeTag tag = check_function_bodies && !XactReadOnly ? nodeTag(plan->utilityStmt) : T_Invalid;
	const CreateStmt *creation = NULL;
	Definition before = {InvalidOid};
	bool may_be_unfinished = false;

	if (tag == T_CreateForeignTableStmt)
	{
		/* There is no syntax for the options of a partition's columns. */
		creation = &((CreateForeignTableStmt *) plan->utilityStmt)->base;
		may_be_unfinished = creation->inhRelations != NIL;
		if (OidIsValid(created_table(creation)))
			creation = NULL;
	}
	else if (tag == T_AlterTableStmt && context != PROCESS_UTILITY_SUBCOMMAND)
	{
		/* A subcommand is one step of a statement, such as the column options of a CREATE. */
		before.relation = altered_table((AlterTableStmt *) plan->utilityStmt);
		if (is_own_table(before.relation))
			find_fault(&before);
		may_be_unfinished = before.target == NULL;
	}

	(next_utility_hook != NULL ? next_utility_hook : standard_ProcessUtility)(
		plan, query, read_only_tree, context, parameters, environment, receiver, completion);

	if (creation != NULL)
		check_table(created_table(creation), may_be_unfinished, NULL);
	else if (OidIsValid(before.relation))
		check_table(before.relation, may_be_unfinished, before.target);
}

void
definition_register_hook(void)
{
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
}
