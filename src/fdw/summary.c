/*
 * summary.c
 *	  Having a service compute aggregates and groups.
 *
 * The plan that would have computed them locally becomes the scan's child.  It runs in the
 * service's place if the transaction has writes of its own, or if the sink declines.
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/planmain.h"
#include "optimizer/tlist.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/numeric.h"

#include "fdw/fdw.h"
#include "fdw/filter.h"
#include "fdw/order.h"
#include "fdw/row.h"
#include "fdw/summary.h"

/* The items of ForeignPath.fdw_private. */
enum
{
	PATH_SCAN_PRIVATE,
	PATH_OPERANDS,
	PATH_HAVING
};

static const struct
{
	const char *name;
	Measure measure;
} aggregates[] = {
	{"count", MEASURE_COUNT}, {"sum", MEASURE_SUM},	  {"avg", MEASURE_SUM},
	{"min", MEASURE_MIN},	  {"max", MEASURE_MAX},	  {"bool_and", MEASURE_MIN},
	{"bool_or", MEASURE_MAX}, {"every", MEASURE_MIN},
};

/* The decimal places of a sum of unlimited numerics depend on each value's own. */
static bool
can_add(const Var *column, const Aggref *call)
{
	int32 typmod = column->vartypmod;
	Oid type = getBaseTypeAndTypmod(column->vartype, &typmod);

	return type == INT2OID || type == INT4OID || type == INT8OID ||
		   (type == NUMERICOID && typmod >= 0) || call->aggtype == FLOAT8OID;
}

static bool
can_measure(Measure measure, const Var *column, const Aggref *call)
{
	switch (measure)
	{
		case MEASURE_COUNT:
			return true;
		case MEASURE_COUNT_DISTINCT:
			return type_has_plain_equality(column->vartype, call->inputcollid);
		case MEASURE_SUM:
			return call->aggdistinct == NIL && can_add(column, call);
		default:
			return type_has_plain_order(column->vartype, call->inputcollid);
	}
}

/* A relabeled column, such as an integer as an oid, may compare otherwise. */
static Var *
measured_column(Node *expression, const RelOptInfo *relation)
{
	Var *column = plain_column(expression, relation);
	Oid seen = getBaseType(exprType(expression));
	Oid stored = column != NULL ? getBaseType(column->vartype) : InvalidOid;

	return stored == seen || (stored == VARCHAROID && seen == TEXTOID) ? column : NULL;
}

/* An item of SCAN_OUTPUTS, or NIL. */
static List *
match_aggregate(const Aggref *call, const RelOptInfo *relation)
{
	const char *name = get_func_name(call->aggfnoid);
	Var *column;

	if (call->aggfnoid >= FirstGenbkiObjectId || call->aggfilter != NULL || call->aggorder != NIL)
		return NIL;
	if (call->aggstar)
		return list_make3_int(MEASURE_ROWS, 0, false);
	for (size_t i = 0; i < lengthof(aggregates); i++)
	{
		Measure measure = aggregates[i].measure;

		if (strcmp(name, aggregates[i].name) != 0)
			continue;
		if (measure == MEASURE_COUNT && call->aggdistinct != NIL)
			measure = MEASURE_COUNT_DISTINCT;
		column = measured_column((Node *) linitial_node(TargetEntry, call->args)->expr, relation);
		if (column != NULL && can_measure(measure, column, call))
			return list_make3_int(measure, column->varattno, strcmp(name, "avg") == 0);
	}
	return NIL;
}

static bool
groups_by_columns(const Query *query, const RelOptInfo *relation)
{
	ListCell *cell;

	foreach (cell, query->groupClause)
	{
		SortGroupClause *clause = lfirst(cell);
		Node *expression = get_sortgroupclause_expr(clause, query->targetList);
		Var *column = measured_column(expression, relation);

		if (column == NULL ||
			!type_has_plain_equality(column->vartype, exprCollation(expression)) ||
			operator_strategy(clause->eqop, column->vartype) != TEST_ONE_OF)
			return false;
	}
	return query->groupingSets == NIL;
}

/* Outside aggregates, the only columns that a query can use are those that it groups by. */
static List *
match_outputs(List *expressions, const RelOptInfo *relation)
{
	List *outputs = NIL;
	ListCell *cell;

	foreach (cell, expressions)
	{
		Node *expression = lfirst(cell);
		List *output = NIL;

		if (IsA(expression, Aggref))
			output = match_aggregate((Aggref *) expression, relation);
		else if (IsA(expression, Var))
			output = list_make3_int(MEASURE_GROUP, castNode(Var, expression)->varattno, false);
		if (output == NIL)
			return NIL;
		outputs = lappend(outputs, output);
	}
	return outputs;
}

/* The local path, made to give just these expressions of every group.  NULL if it cannot be. */
static Path *
make_fallback(PlannerInfo *root, Path *path, List *expressions)
{
	PathTarget *target = create_empty_pathtarget();

	if (IsA(path, AggPath))
		castNode(AggPath, path)->qual = NIL;
	else if (IsA(path, GroupPath))
		castNode(GroupPath, path)->qual = NIL;
	else
		return NULL;
	add_new_columns_to_pathtarget(target, expressions);
	path->pathtarget = set_pathtarget_cost_width(root, target);
	return path;
}

/* The service does not work out an average, and so cannot sort by it. */
static bool
match_group_order(PlannerInfo *root, const RelOptInfo *relation, List *expressions, List *outputs,
				  List **order)
{
	ListCell *cell;

	if (root->parse->groupClause == NIL || !order_match(root, relation, expressions, order))
		return false;
	foreach (cell, *order)
	{
		if (lthird_int(list_nth(outputs, linitial_int(lfirst(cell)) - 1)))
			return false;
	}
	return true;
}

void
summary_add_path(PlannerInfo *root, UpperRelationKind stage, RelOptInfo *input, RelOptInfo *output,
				 void *extra)
{
	const RelationInfo *info = input->fdw_private;
	List *having;
	List *expressions;
	List *outputs;
	FilterPlan filter;
	Path *fallback;
	Path *path;
	Cost startup;
	List *order = NIL;
	int flags = SCAN_IS_COMPLETE;

	if (stage != UPPERREL_GROUP_AGG || input->reloptkind != RELOPT_BASEREL || info == NULL ||
		IS_DUMMY_REL(input) || !info->sink->summarizes || !groups_by_columns(root->parse, input))
		return;
	having = (List *) ((GroupPathExtraData *) extra)->havingQual;
	expressions = list_concat_unique(
		NIL, pull_var_clause((Node *) list_concat_copy(output->reltarget->exprs, having),
							 PVC_INCLUDE_AGGREGATES | PVC_INCLUDE_PLACEHOLDERS));
	outputs = match_outputs(expressions, input);
	filter = filter_plan(root, input, input->baserestrictinfo);
	if (outputs == NIL || !filter.is_complete ||
		(fallback = make_fallback(root, linitial(output->pathlist), expressions)) == NULL)
		return;

	if (match_group_order(root, input, expressions, outputs, &order))
	{
		List *bounds = having == NIL ? order_bounds(root->parse) : NIL;

		flags |= (order != NIL ? SCAN_IS_SORTED : 0) | (bounds != NIL ? SCAN_HAS_LIMIT : 0);
		filter.operands = list_concat(filter.operands, bounds);
	}

	/* Sending groups is never worse than sending their rows. */
	output->pathlist = NIL;
	startup = input->cheapest_total_path->startup_cost;
	path = (Path *) create_plain_foreign_upper_path(
		root, output, fallback->rows, startup, startup + fallback->rows * ROW_TRANSFER_COST,
		fallback,
		list_make3(list_make5(filter.conditions, makeInteger(flags), NIL, order, outputs),
				   filter.operands, having));
	if (flags & SCAN_IS_SORTED)
		path->pathkeys = root->sort_pathkeys;
	add_path(output, path);
}

ForeignScan *
summary_plan(ForeignPath *path, List *target_list, Plan *fallback)
{
	return make_foreignscan(target_list, list_nth(path->fdw_private, PATH_HAVING), 0,
							list_nth(path->fdw_private, PATH_OPERANDS),
							list_nth(path->fdw_private, PATH_SCAN_PRIVATE),
							copyObject(fallback->targetlist), NIL, fallback);
}

static void
add_result(Summary *request, TupleDesc result, int *count, const char *name, Measure measure,
		   int column, Oid type, int32 typmod)
{
	request->measures[*count] = measure;
	request->columns[*count] = column;
	TupleDescInitEntry(result, (AttrNumber)++ * count, name, type, typmod, 0);
}

SummaryScan *
summary_begin(const Target *target, TupleDesc columns, List *outputs)
{
	SummaryScan *summary = palloc0(sizeof(SummaryScan));
	Target *result = memcpy(palloc(sizeof(Target)), target, sizeof(Target));
	int width = list_length(outputs);
	int count = 0;
	TupleDesc type;
	ListCell *cell;

	foreach (cell, outputs)
		width += lthird_int(lfirst(cell));
	type = CreateTemplateTupleDesc(width);
	summary->request.measures = palloc(sizeof(Measure) * width);
	summary->request.columns = palloc(sizeof(int) * width);
	foreach (cell, outputs)
	{
		List *output = lfirst(cell);
		Measure measure = linitial_int(output);
		int column = measure == MEASURE_ROWS
						 ? -1
						 : table_column_of_number(target->table, lsecond_int(output));
		Form_pg_attribute attribute = TupleDescAttr(columns, foreach_current_index(cell));
		const char *name = column >= 0 ? target->table->columns[column].name : "count";
		int32 typmod = attribute->atttypmod;

		/* The service drops trailing zeros, which the column's scale restores. */
		if (column >= 0 && typmod < 0 && getBaseType(attribute->atttypid) == NUMERICOID &&
			target->table->columns[column].type.precision > 0)
			typmod =
				numeric_typmod(NUMERIC_MAX_PRECISION, target->table->columns[column].type.scale);
		add_result(&summary->request, type, &count, name, measure, column, attribute->atttypid,
				   typmod);
		if (lthird_int(output))
			add_result(&summary->request, type, &count, name, MEASURE_COUNT, column, INT8OID, -1);
	}

	result->table = table_describe_row(type, &result->codecs);
	result->table->name = target->table->name;
	summary->request.result = result->table;
	summary->outputs = outputs;
	summary->builder = row_builder_create(result, NULL);
	summary->values = palloc(sizeof(Datum) * width);
	summary->nulls = palloc(sizeof(bool) * width);
	return summary;
}

int
summary_result_column(const SummaryScan *summary, int number)
{
	int column = 0;

	for (int i = 0; i < number - 1; i++)
		column += 1 + lthird_int(list_nth(summary->outputs, i));
	return column;
}

/* As PostgreSQL's own averages divide. */
static Datum
average(ValueKind kind, Datum sum, int64 count)
{
	if (kind == KIND_FLOAT64)
		return Float8GetDatum(DatumGetFloat8(sum) / (double) count);
	return DirectFunctionCall2(numeric_div, sum, NumericGetDatum(int64_to_numeric(count)));
}

void
summary_store(SummaryScan *summary, Value *row, TupleTableSlot *slot)
{
	const TableDesc *result = summary->request.result;
	int next = 0;
	ListCell *cell;

	row_build(summary->builder, row, summary->values, summary->nulls, result->column_count);
	foreach (cell, summary->outputs)
	{
		int i = foreach_current_index(cell);
		bool is_average = lthird_int(lfirst(cell));

		slot->tts_values[i] = summary->values[next];
		slot->tts_isnull[i] = summary->nulls[next];
		if (is_average && !slot->tts_isnull[i])
			slot->tts_values[i] = average(result->columns[next].type.kind, summary->values[next],
										  DatumGetInt64(summary->values[next + 1]));
		next += 1 + is_average;
	}
}
