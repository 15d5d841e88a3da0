/*
 * checks.c
 *	  What a table must be like for its changes to be delivered.
 */
#include "postgres.h"

#include "access/tableam.h"
#include "catalog/pg_namespace.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/rls.h"

#include "cdc/checks.h"
#include "delivery/catalog.h"

bool
check_can_read(Oid relation, Oid role)
{
	bool is_missing = false;

	return pg_class_aclcheck_ext(relation, role, ACL_SELECT, &is_missing) == ACLCHECK_OK &&
		   schema_aclcheck(get_rel_namespace(relation), role) == ACLCHECK_OK &&
		   check_enable_rls(relation, role, true) != RLS_ENABLED;
}

/* Decoding sees every row, so the owner must be one who could read them all. */
static void
check_rights(Oid relation, Oid owner)
{
	AclResult access = pg_class_aclcheck(relation, owner, ACL_SELECT);

	if (access != ACLCHECK_OK)
		aclcheck_error(access, OBJECT_TABLE, get_rel_name(relation));
	access = schema_aclcheck(get_rel_namespace(relation), owner);
	if (access != ACLCHECK_OK)
		aclcheck_error(access, OBJECT_SCHEMA, get_namespace_name(get_rel_namespace(relation)));
	if (check_enable_rls(relation, owner, true) == RLS_ENABLED)
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("role \"%s\" cannot subscribe to table \"%s\", which has row-level security",
				   GetUserNameFromId(owner, false), get_rel_name(relation)),
			errhint(
				"Subscribe as a role that bypasses it, and use a row filter in the publication."));
}

static void
check_append(const Destination *destination, const Source *source, const Shape *shape)
{
	const char *name = destination->table->name;

	if (!shape->is_history && source->has_identity &&
		(source->publishes[OPERATION_UPDATE] || source->publishes[OPERATION_DELETE]))
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("cannot deliver the updates and deletes of table \"%s\"", name),
			errdetail("Rows would only be appended to its %s table.", destination->sink->title),
			errhint(
				"Give it a primary key or option \"key_columns\", without append mode; or set \"write_mode\" to 'history'; or publish only inserts."));
	if (option_is(destination->options, "on_truncate", "apply") ||
		(shape->is_history && option_is(destination->options, "if_not_empty", "truncate")))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot truncate the destination of table \"%s\"", name),
				errdetail("Rows are only appended to its %s table.", destination->sink->title),
				errhint("Change option \"on_truncate\" or \"if_not_empty\" for this table."));
	if (shape->marks_deletes || (shape->ignores_deletes && !shape->is_history))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("option \"on_delete\" does not apply to table \"%s\"", name),
				errdetail("Rows are only appended to its %s table.", destination->sink->title),
				errhint("Set it to 'apply' for this table."));
}

static void
check_identity(const Shape *shape, const Source *source, bool warn)
{
	const TableDesc *table = shape->source;

	if (!source->publishes[OPERATION_UPDATE] && !source->publishes[OPERATION_DELETE])
		return;
	if (!source->has_identity && warn)
		ereport(WARNING, errcode(ERRCODE_WARNING),
				errmsg("UPDATE and DELETE on table \"%s\" will fail while it is in the publication",
					   table->name),
				errdetail("The publication sends them, but the table has no replica identity."),
				errhint("Give it a primary key, or publish only inserts."));
	for (int i = 0; source->has_identity && i < table->key_count; i++)
	{
		if (!source->in_identity[table->key[i]])
			ereport(
				ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("key column \"%s\" is not in the replica identity of table \"%s\"",
					   table->columns[table->key[i]].name, table->name),
				errhint(
					"Set REPLICA IDENTITY FULL on the table, or change option \"key_columns\"."));
	}
}

bool
check_keeps_rows(const Shape *shape, const Source *source)
{
	return shape->ignores_deletes || !source->publishes[OPERATION_DELETE];
}

static bool
may_be_toasted(Relation partition, const Column *column)
{
	AttrNumber number = get_attnum(RelationGetRelid(partition), column->name);
	Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(partition), number - 1);

	return OidIsValid(partition->rd_rel->reltoastrelid) && attribute->attlen == -1 &&
		   attribute->attstorage != TYPSTORAGE_PLAIN;
}

/*
 * An unchanged TOAST value is read from the table, which is right only if a later state will do and
 * a row that has gone is deleted anyway.
 */
static void
check_old_values(Relation partition, const Source *source, const Shape *shape)
{
	const char *name = RelationGetRelationName(partition);
	bool needs_toast = source->publishes[OPERATION_UPDATE] &&
					   (shape->is_history || check_keeps_rows(shape, source));
	bool needs_all = shape->marks_deletes &&
					 (source->publishes[OPERATION_UPDATE] || source->publishes[OPERATION_DELETE]);

	for (int i = 0; i < shape->remote->column_count && source->has_identity; i++)
	{
		int origin = shape->origins[i];
		const Column *column = &shape->remote->columns[i];

		if (origin < 0 || source->in_identity[origin] ||
			!(needs_all || (needs_toast && may_be_toasted(partition, column))))
			continue;
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("table \"%s\" needs REPLICA IDENTITY FULL", name),
			needs_all
				? errdetail("A row that is marked as deleted would lose its column \"%s\".",
							column->name)
				: errdetail(
					  "The WAL lacks a large value of column \"%s\" that an update leaves unchanged, and %s.",
					  column->name,
					  shape->is_history ? "a history cannot take a later one"
										: "a deleted row must keep it"),
			errhint("Run ALTER TABLE %s REPLICA IDENTITY FULL.",
					quote_qualified_identifier(get_namespace_name(RelationGetNamespace(partition)),
											   name)));
	}
}

void
check_partition(Relation partition, const Source *source, const Shape *shape,
				const Destination *destination, bool warn)
{
	if (partition->rd_tableam != GetHeapamTableAmRoutine())
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot subscribe to table \"%s\", whose access method is not heap",
					   RelationGetRelationName(partition)),
				errhint("Leave it out with option \"exclude_tables\"."));
	if (destination->mode == WRITE_APPEND)
		check_append(destination, source, shape);
	check_identity(shape, source, warn);
	check_old_values(partition, source, shape);

	/* The stream does not say which rows a partition held. */
	if (partition->rd_rel->relispartition &&
		option_is(destination->options, "on_detach", "delete") &&
		(destination->mode == WRITE_APPEND || check_keeps_rows(shape, source) ||
		 option_is(destination->options, "if_not_empty", "append")))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot delete the rows of detached partitions of table \"%s\"",
					   shape->source->name),
				errdetail("Its destination keeps rows that the table does not have."),
				errhint("Set option \"on_detach\" to 'keep' for this table."));
}

Oid
check_find_sharer(const Subscription *subscription, Oid relation, const char *address,
				  bool only_attached)
{
	Rows others = catalog_query("SELECT relation FROM gcsink.subscribed_tables"
								" WHERE subscription = $1 AND address = $3 AND relation <> $2"
								"	AND published AND (attached OR NOT $4) LIMIT 1",
								PARAM_INT(subscription->id), PARAM_OID(relation),
								param_text(address), PARAM_BOOL(only_attached));

	return others.count > 0 ? rows_oid(others, 0, "relation") : InvalidOid;
}

void
check_may_remove_extra(const Subscription *subscription, Oid relation)
{
	Rows shared = catalog_query("SELECT address FROM gcsink.subscribed_tables"
								" WHERE subscription = $1 AND published AND address IS NOT NULL"
								" GROUP BY address HAVING count(*) > 1"
								"	AND bool_or($2 IN (0, relation::oid)) LIMIT 1",
								PARAM_INT(subscription->id), PARAM_OID(relation));

	if (shared.count > 0)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot remove extra rows from \"%s\", which several tables share",
					   rows_text(shared, 0, "address")),
				errdetail("The rows of each are extra to the others."),
				errhint("Leave out remove_extra, or name a table that has its own destination."));
}

/*
 * Tables may share a destination if none of them takes it for its own: each has either named it
 * and clears nothing there, or has said from the start that it appends.
 */
static void
check_sharing(const Subscription *subscription, Oid relation, const Destination *destination)
{
	Oid sharer = check_find_sharer(subscription, relation, destination->address, false);
	Rows owners;

	if (!OidIsValid(sharer))
		return;
	owners = catalog_query(
		"SELECT FROM gcsink.subscribed_tables"
		" WHERE subscription = $1 AND published AND (address = $3 OR relation = $2)"
		"	AND NOT (gcsink.option_is(subscription, relation, 'table_name', lower($4 COLLATE \"C\"))"
		"		AND NOT gcsink.option_is(subscription, relation, 'if_not_empty', 'truncate')"
		"		AND NOT gcsink.option_is(subscription, relation, 'on_truncate', 'apply')"
		"		AND NOT gcsink.option_is(subscription, relation, 'on_detach', 'delete'))"
		"	AND NOT ((is_shared OR NOT attached OR relation = $2)"
		"		AND gcsink.option_is(subscription, relation, 'if_not_empty', 'append'))",
		PARAM_INT(subscription->id), PARAM_OID(relation), param_text(destination->address),
		param_text(option_text(destination->options, "table_name", "")));
	if (owners.count > 0)
		ereport(
			ERROR, errcode(ERRCODE_DUPLICATE_OBJECT),
			errmsg("tables \"%s\" and \"%s\" would share %s table \"%s\"", get_rel_name(sharer),
				   destination->table->name, destination->sink->title, destination->address),
			errhint(
				"Set option \"table_name\" for one of them with gcsink.set_table_options(). To merge them, set it for both, with no option that truncates the destination or deletes detached rows."));
	catalog_query("UPDATE gcsink.table_progress SET is_shared = true, needs_sweep = false"
				  " WHERE subscription = $1 AND (address = $3 OR relation = $2)"
				  "	AND (needs_sweep OR NOT is_shared)",
				  PARAM_INT(subscription->id), PARAM_OID(relation),
				  param_text(destination->address));
}

void
check_table(const Subscription *subscription, Oid relation, const Destination *destination)
{
	check_rights(relation, subscription->owner);
	check_sharing(subscription, relation, destination);
}
