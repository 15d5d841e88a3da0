/*
 * summary.h
 *	  Having a service compute aggregates and groups.
 */
#ifndef GCSINK_SUMMARY_H
#define GCSINK_SUMMARY_H

#include "nodes/pathnodes.h"
#include "nodes/plannodes.h"

#include "fdw/target.h"

extern void summary_add_path(PlannerInfo *root, UpperRelationKind stage, RelOptInfo *input,
							 RelOptInfo *output, void *extra);
extern ForeignScan *summary_plan(ForeignPath *path, List *target_list, Plan *fallback);

typedef struct SummaryScan
{
	Summary request;
	List *outputs; /* SCAN_OUTPUTS */
	struct RowBuilder *builder;
	Datum *values; /* of the result, in which an average is a sum and a count */
	bool *nulls;
} SummaryScan;

extern SummaryScan *summary_begin(const Target *target, TupleDesc columns, List *outputs);

/* The column of the result for the output with this number, which is no average. */
extern int summary_result_column(const SummaryScan *summary, int number);

/* Fills the slot from a row of the result. */
extern void summary_store(SummaryScan *summary, Value *row, TupleTableSlot *slot);

#endif
