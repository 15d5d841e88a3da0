/*
 * order.c
 *	  A query's ORDER BY and LIMIT as offers to a sink, and the sort that stands in for the sink's.
 */
#include "postgres.h"

#include "access/stratnum.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "utils/typcache.h"

#include "fdw/filter.h"
#include "fdw/order.h"

/* Its number among the scan's columns, or 0. */
static int
column_number(Node *expression, const RelOptInfo *relation, List *outputs)
{
	const Var *column = plain_column(expression, relation);
	ListCell *cell;

	foreach (cell, outputs)
	{
		if (equal(expression, lfirst(cell)))
			return foreach_current_index(cell) + 1;
	}
	return outputs == NIL && column != NULL ? column->varattno : 0;
}

bool
order_match(PlannerInfo *root, const RelOptInfo *relation, List *outputs, List **order)
{
	const Query *query = root->parse;
	bool groups = query->hasAggs || query->groupClause != NIL || query->groupingSets != NIL ||
				  root->hasHavingQual;
	ListCell *cell;

	*order = NIL;
	if (!bms_equal(relation->relids, root->all_baserels) || groups != (outputs != NIL) ||
		query->distinctClause != NIL || query->hasWindowFuncs || query->hasTargetSRFs)
		return false;
	foreach (cell, query->sortClause)
	{
		SortGroupClause *clause = lfirst(cell);
		Node *expression = get_sortgroupclause_expr(clause, query->targetList);
		Oid collation = exprCollation(expression);
		int number;
		int strategy;

		while (IsA(expression, RelabelType))
			expression = (Node *) castNode(RelabelType, expression)->arg;
		number = column_number(expression, relation, outputs);
		if (number == 0 || !type_has_plain_order(exprType(expression), collation) ||
			(strategy = operator_strategy(clause->sortop, exprType(expression))) == 0)
			return false;
		*order = lappend(*order, list_make3_int(number, strategy == BTGreaterStrategyNumber,
												clause->nulls_first));
	}
	return true;
}

List *
order_bounds(const Query *query)
{
	Node *offset = query->limitOffset != NULL ? query->limitOffset
											  : (Node *) makeNullConst(INT8OID, -1, InvalidOid);
	List *bounds = list_make2(query->limitCount, offset);

	if (query->limitCount == NULL || query->limitOption == LIMIT_OPTION_WITH_TIES ||
		contain_volatile_functions((Node *) bounds) || contain_subplans((Node *) bounds))
		return NIL;
	return copyObject(bounds);
}

/* An order of text is matched only if it is that of the bytes. */
Tuplesortstate *
order_begin_sort(List *order, TupleDesc type)
{
	int count = list_length(order);
	AttrNumber *attributes = palloc(sizeof(AttrNumber) * count);
	Oid *operators = palloc(sizeof(Oid) * count);
	Oid *collations = palloc(sizeof(Oid) * count);
	bool *nulls_first = palloc(sizeof(bool) * count);

	for (int i = 0; i < count; i++)
	{
		List *item = list_nth(order, i);
		const TypeCacheEntry *entry =
			lookup_type_cache(TupleDescAttr(type, linitial_int(item) - 1)->atttypid,
							  TYPECACHE_LT_OPR | TYPECACHE_GT_OPR);

		attributes[i] = (AttrNumber) linitial_int(item);
		operators[i] = lsecond_int(item) ? entry->gt_opr : entry->lt_opr;
		collations[i] = C_COLLATION_OID;
		nulls_first[i] = lthird_int(item);
	}
	return tuplesort_begin_heap(type, count, attributes, operators, collations, nulls_first,
								work_mem, NULL, TUPLESORT_NONE);
}
