/*
 * filter.h
 *	  A query's conditions as those of a ScanSpec: recognized when planning, evaluated when
 *executing.
 */
#ifndef GCSINK_FILTER_H
#define GCSINK_FILTER_H

#include "nodes/execnodes.h"
#include "nodes/pathnodes.h"

#include "sinks/sink.h"

/* A planned condition is a list of two: an integer list of these, and the list of its parts. */
enum
{
	PLANNED_TEST,
	PLANNED_ATTRIBUTE,
	PLANNED_OPERAND, /* a position in FilterPlan.operands, or -1 */
	PLANNED_SHAPE,
	PLANNED_IS_FOR_KEY /* it holds only for a key, which has one spelling; only tests with an
						  operand have this */
};

typedef enum OperandShape
{
	OPERAND_VALUE,
	OPERAND_ARRAY,
	OPERAND_PATTERN /* of LIKE */
} OperandShape;

#define planned_item(condition, item) list_nth_int(linitial(condition), item)

typedef struct FilterPlan
{
	List *conditions;
	List *operands; /* expressions that do not depend on the row */
	bool is_complete;
} FilterPlan;

/* filter_plan.c */

extern FilterPlan filter_plan(PlannerInfo *root, const RelOptInfo *relation, List *restrictions);

/* The expression as a column of the relation, or NULL. */
extern Var *plain_column(Node *expression, const RelOptInfo *relation);

/* Do values of the type, under the collation, compare as scan_spec.h says? */
extern bool type_has_plain_equality(Oid type, Oid collation);
extern bool type_has_plain_order(Oid type, Oid collation);

/* The B-tree strategy that the operator has in the type's default order, or 0. */
extern int operator_strategy(Oid comparator, Oid type);

/* filter.c */

typedef struct Filter Filter;

extern Filter *filter_begin(const Destination *destination, List *conditions, List *operands,
							PlanState *parent);

/*
 * A list of Condition.  Clears *is_complete if it lets more rows pass than the planned ones.  For
 * EXPLAIN, context is NULL, and operands that are not constants get arbitrary values.
 */
extern List *filter_evaluate(const Filter *filter, ExprContext *context, bool *is_complete);

/* Rows with every key that the conditions allow.  False if those are not few, or not known. */
extern bool conditions_list_keys(const Destination *destination, List *conditions, List **keys);

#endif
