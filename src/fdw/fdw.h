/*
 * fdw.h
 *	  The callbacks of the foreign-data wrapper, and what planning hands to execution.
 */
#ifndef GCSINK_FDW_H
#define GCSINK_FDW_H

#include "foreign/fdwapi.h"

/* What fetching a row is taken to cost. */
#define ROW_TRANSFER_COST 0.1

/* The items of ForeignScan.fdw_private. */
enum
{
	SCAN_FILTER,	 /* FilterPlan.conditions, whose operands are the first fdw_exprs */
	SCAN_FLAGS,		 /* Integer */
	SCAN_ATTRIBUTES, /* integer list: the numbers of the wanted columns; 0 wants all */
	SCAN_ORDER,		 /* integer lists: column number, descending, nulls first */
	SCAN_OUTPUTS	 /* of a summary, integer lists: Measure, column number, is it an average */
};

enum
{
	SCAN_IS_COMPLETE = 1 << 0, /* the filter is all that the query asks of a row */
	SCAN_HAS_LIMIT = 1 << 1,   /* the last two fdw_exprs are LIMIT and OFFSET */
	SCAN_FOR_UPDATE = 1 << 2,
	SCAN_FOR_REWRITE = 1 << 3,
	SCAN_IS_SORTED = 1 << 4, /* no node above sorts the rows */
	SCAN_READS_ALL = 1 << 5
};

/* The planner's RelOptInfo.fdw_private. */
typedef struct RelationInfo
{
	const struct Sink *sink;
	List *key; /* column numbers */
} RelationInfo;

/* Each fills in its share of the routine. */
extern void plan_add_callbacks(FdwRoutine *routine);
extern void scan_add_callbacks(FdwRoutine *routine);
extern void modify_add_callbacks(FdwRoutine *routine);
extern void analyze_add_callbacks(FdwRoutine *routine);
extern void import_add_callbacks(FdwRoutine *routine);

#endif
