/*
 * plan.c
 *	  Planning scans of foreign tables.
 *
 * Conditions, the order and the limit are offered to the sink, and are all applied here too.
 * Whether a sink can use them depends on the remote schema and on the transaction's own writes,
 * and neither is known until the plan runs.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/plancat.h"
#include "optimizer/planmain.h"
#include "optimizer/prep.h"
#include "optimizer/restrictinfo.h"
#include "utils/lsyscache.h"

#include "compat.h"
#include "fdw/fdw.h"
#include "fdw/filter.h"
#include "fdw/order.h"
#include "fdw/summary.h"
#include "fdw/target.h"

#define ASSUMED_ROWS 100000
#define ASSUMED_ARRAY_LENGTH 10

/* Each is a choice of the other tables that supply a key, and their number can multiply. */
#define MAX_LOOKUP_PATHS 32

/* How many keys the restrictions allow; 0 unless they fix every key column. */
static double
estimate_keys(PlannerInfo *root, const RelOptInfo *relation, List *restrictions)
{
	const RelationInfo *info = relation->fdw_private;
	List *conditions = filter_plan(root, relation, restrictions).conditions;
	double keys = info->key != NIL;
	ListCell *part;
	ListCell *cell;

	foreach (part, info->key)
	{
		double values = 0;

		foreach (cell, conditions)
		{
			List *condition = lfirst(cell);

			if (planned_item(condition, PLANNED_TEST) == TEST_ONE_OF && values != 1 &&
				planned_item(condition, PLANNED_ATTRIBUTE) == lfirst_int(part))
				values = planned_item(condition, PLANNED_SHAPE) == OPERAND_ARRAY
							 ? ASSUMED_ARRAY_LENGTH
							 : 1;
		}
		keys *= values;
	}
	return keys;
}

/* NIL if equal values of the key columns can be any number of remote keys. */
static List *
lookup_key(const Sink *sink, Oid table)
{
	List *options = target_options(table);
	List *names = option_column_list(options, "key_columns");
	List *key = NIL;
	ListCell *cell;

	if (names != NIL && sink->implied_key_columns != NULL)
		names = list_concat(names, sink->implied_key_columns(options));
	foreach (cell, names)
	{
		AttrNumber attribute = get_attnum(table, lfirst(cell));
		Oid type;
		int32 typmod;
		Oid collation;

		if (attribute <= 0)
			return NIL;
		get_atttypetypmodcoll(table, attribute, &type, &typmod, &collation);
		type = getBaseTypeAndTypmod(type, &typmod);
		if (type == NUMERICOID && typmod < 0 && !sink->trims_numbers)
			return NIL;
		key = list_append_unique_int(key, attribute);
	}
	return key;
}

static void
get_relation_size(PlannerInfo *root, RelOptInfo *relation, Oid table)
{
	const Sink *sink = sink_require(GetForeignServer(relation->serverid));
	RelationInfo *info = palloc(sizeof(RelationInfo));
	double keys;

	*info = (RelationInfo){sink, lookup_key(sink, table)};
	relation->fdw_private = info;
	if (relation->tuples < 0)
		relation->tuples = ASSUMED_ROWS;
	set_baserel_size_estimates(root, relation);
	keys = estimate_keys(root, relation, relation->baserestrictinfo);
	if (keys > 0)
		relation->rows = Min(relation->rows, keys);
}

static Path *
make_scan_path(PlannerInfo *root, RelOptInfo *relation, double rows, double rows_read, Relids outer)
{
	const RelationInfo *info = relation->fdw_private;
	Cost startup =
		info->sink->request_cost * ROW_TRANSFER_COST + relation->baserestrictcost.startup;
	Cost per_row = ROW_TRANSFER_COST + cpu_tuple_cost + relation->baserestrictcost.per_tuple;

	return (Path *) create_plain_foreignscan_path(root, relation, rows, startup,
												  startup + per_row * rows_read, outer);
}

static bool
is_wanted_member(PlannerInfo *root, RelOptInfo *relation, EquivalenceClass *equivalence,
				 EquivalenceMember *member, void *attribute)
{
	Var *column = plain_column((Node *) member->em_expr, relation);

	return column != NULL && column->varattno == *(int *) attribute;
}

/* The join clauses that could be checked in a scan of the relation, and that name the column. */
static List *
join_clauses_on(PlannerInfo *root, RelOptInfo *relation, int attribute)
{
	List *all = list_concat_copy(
		relation->joininfo,
		generate_implied_equalities_for_column(root, relation, is_wanted_member, &attribute,
											   relation->lateral_referencers));
	List *clauses = NIL;
	ListCell *cell;

	foreach (cell, all)
	{
		List *conditions = filter_plan(root, relation, list_make1(lfirst(cell))).conditions;

		if (conditions != NIL && join_clause_is_movable_to(lfirst(cell), relation) &&
			planned_item(linitial(conditions), PLANNED_TEST) == TEST_ONE_OF &&
			planned_item(linitial(conditions), PLANNED_ATTRIBUTE) == attribute)
			clauses = lappend(clauses, lfirst(cell));
	}
	return clauses;
}

/* The ways to be the inner side of a nested loop, for which other tables supply some of the key. */
static List *
lookup_parameters(PlannerInfo *root, RelOptInfo *relation)
{
	List *choices = NIL;
	ListCell *part;
	ListCell *cell;

	foreach (part, ((const RelationInfo *) relation->fdw_private)->key)
	{
		List *clauses = join_clauses_on(root, relation, lfirst_int(part));
		int earlier = list_length(choices);

		foreach (cell, clauses)
		{
			Relids others =
				bms_difference(lfirst_node(RestrictInfo, cell)->clause_relids, relation->relids);

			for (int i = -1; i < earlier && list_length(choices) < MAX_LOOKUP_PATHS; i++)
			{
				Relids outer = bms_union(
					others, i < 0 ? relation->lateral_relids
								  : ((ParamPathInfo *) list_nth(choices, i))->ppi_req_outer);

				if (!bms_is_empty(outer))
					choices = list_append_unique_ptr(
						choices, get_baserel_parampathinfo(root, relation, outer));
			}
		}
	}
	return choices;
}

/* Where the sink can be given the limit, the few rows are better sorted by a node that knows it. */
static bool
should_sort(PlannerInfo *root, const RelOptInfo *relation)
{
	const RelationInfo *info = relation->fdw_private;
	List *order;

	return info->sink->sorts && order_match(root, relation, NIL, &order) &&
		   !(order_bounds(root->parse) != NIL &&
			 filter_plan(root, relation, relation->baserestrictinfo).is_complete);
}

static void
get_paths(PlannerInfo *root, RelOptInfo *relation, Oid table)
{
	double keys = estimate_keys(root, relation, relation->baserestrictinfo);
	List *choices = lookup_parameters(root, relation);
	Path *path = make_scan_path(root, relation, relation->rows, keys > 0 ? keys : relation->tuples,
								relation->lateral_relids);
	ListCell *cell;

	if (keys == 0 && root->sort_pathkeys != NIL && should_sort(root, relation))
	{
		path->pathkeys = root->sort_pathkeys;
		path->startup_cost = path->total_cost;
	}
	add_path(relation, path);
	foreach (cell, choices)
	{
		const ParamPathInfo *choice = lfirst(cell);

		keys = estimate_keys(root, relation,
							 list_concat_copy(relation->baserestrictinfo, choice->ppi_clauses));
		if (keys > 0)
			add_path(relation, make_scan_path(root, relation, Min(keys, choice->ppi_rows), keys,
											  choice->ppi_req_outer));
	}
}

/* A DELETE is handed the whole old row, but needs only its key unless somebody else will see it. */
static List *
needed_outputs(PlannerInfo *root, const RelOptInfo *relation)
{
	List *outputs = list_copy(relation->reltarget->exprs);
	ListCell *cell;

	if (root->parse->commandType != CMD_DELETE || root->parse->returningList != NIL ||
		!bms_is_member((int) relation->relid, root->all_result_relids) ||
		has_row_triggers(root, relation->relid, CMD_DELETE))
		return outputs;
	foreach (cell, outputs)
	{
		const Var *output = lfirst(cell);

		/* The query's own mentions of the row have the table's type. */
		if (IsA(output, Var) && output->varattno == 0 && output->vartype == RECORDOID)
			outputs = foreach_delete_current(outputs, cell);
	}
	return outputs;
}

static List *
wanted_attributes(PlannerInfo *root, const RelOptInfo *relation, List *conditions)
{
	Bitmapset *used = NULL;
	List *attributes = NIL;
	int member = -1;

	pull_varattnos((Node *) needed_outputs(root, relation), relation->relid, &used);
	pull_varattnos((Node *) conditions, relation->relid, &used);
	while ((member = bms_next_member(used, member)) >= 0)
		attributes = lappend_int(attributes, member + FirstLowInvalidHeapAttributeNumber);
	return attributes;
}

static int
locking_flags(PlannerInfo *root, const RelOptInfo *relation)
{
	PlanRowMark *mark = get_plan_rowmark(root->rowMarks, relation->relid);

	if (bms_is_member((int) relation->relid, root->all_result_relids))
		return SCAN_FOR_UPDATE | (root->parse->commandType == CMD_UPDATE ? SCAN_FOR_REWRITE : 0);
	return mark != NULL && mark->strength != LCS_NONE ? SCAN_FOR_UPDATE : 0;
}

/* A WITH query is planned for all its rows, even if the query around it wants few. */
static bool
wants_all_rows(const PlannerInfo *root)
{
	return root == NULL || (root->tuple_fraction <= 0 && root->parse->limitCount == NULL &&
							wants_all_rows(root->parent_root));
}

static ForeignScan *
get_plan(PlannerInfo *root, RelOptInfo *relation, Oid table, ForeignPath *path, List *target_list,
		 List *clauses, Plan *outer_plan)
{
	List *conditions = extract_actual_clauses(clauses, false);
	List *bounds = order_bounds(root->parse);
	List *order;
	FilterPlan filter;
	int flags;

	if (IS_UPPER_REL(relation))
		return summary_plan(path, target_list, outer_plan);

	filter = filter_plan(root, relation, clauses);
	flags = locking_flags(root, relation) | (filter.is_complete ? SCAN_IS_COMPLETE : 0);
	if (path->path.pathkeys != NIL)
		flags |= SCAN_IS_SORTED;
	if (wants_all_rows(root))
		flags |= SCAN_READS_ALL;
	if (order_match(root, relation, NIL, &order) && bounds != NIL)
	{
		flags |= SCAN_HAS_LIMIT;
		filter.operands = list_concat(filter.operands, bounds);
	}
	return make_foreignscan(target_list, conditions, relation->relid, filter.operands,
							list_make5(filter.conditions, makeInteger(flags),
									   wanted_attributes(root, relation, conditions), order, NIL),
							NIL, NIL, outer_plan);
}

void
plan_add_callbacks(FdwRoutine *routine)
{
	routine->GetForeignRelSize = get_relation_size;
	routine->GetForeignPaths = get_paths;
	routine->GetForeignUpperPaths = summary_add_path;
	routine->GetForeignPlan = get_plan;
}
