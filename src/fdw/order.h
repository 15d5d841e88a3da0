/*
 * order.h
 *	  A query's ORDER BY and LIMIT as offers to a sink, and the sort that stands in for the sink's.
 */
#ifndef GCSINK_ORDER_H
#define GCSINK_ORDER_H

#include "nodes/pathnodes.h"
#include "utils/tuplesort.h"

/*
 * Does the query sort and limit just the rows of a scan, in an order that a sink can know?  Sets
 * *order as for SCAN_ORDER.  outputs are a summary's expressions, or NIL for the table's own rows.
 */
extern bool order_match(PlannerInfo *root, const RelOptInfo *relation, List *outputs, List **order);

/* The expressions of LIMIT and OFFSET.  NIL unless a scan can work them out beforehand. */
extern List *order_bounds(const Query *query);

extern Tuplesortstate *order_begin_sort(List *order, TupleDesc type);

#endif
