/*
 * scan.c
 *	  Executing and explaining scans of foreign tables.
 */
#include "postgres.h"

#include "commands/explain.h"
#include "common/int.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "fdw/fdw.h"
#include "fdw/filter.h"
#include "fdw/order.h"
#include "fdw/reader.h"
#include "fdw/row.h"
#include "fdw/summary.h"
#include "transport/usage.h"

typedef struct ScanExecution
{
	Target *target;
	int flags;
	bool *wanted;
	Filter *filter;
	List *order;
	List *bounds; /* LIMIT and OFFSET, as ExprStates */
	RowBuilder *builder;
	SummaryScan *summary;
	Value *row;

	/* A pass lasts from one rescan to the next.  Without a reader, the child plan gives the rows.
	 */
	MemoryContext pass_context;
	bool is_in_pass;
	Reader *reader;
	Tuplesortstate *sort; /* if the rows must be sorted, and the sink has not done it */
	TupleTableSlot *sorted_slot;

	/* For EXPLAIN ANALYZE: the last pass, and the sums over all. */
	bool has_account;
	bool by_key;
	ScanAccount account;
	StringInfoData statement;
	TransportUsage usage;
} ScanExecution;

static List *
plan_order(const ScanExecution *scan, List *planned)
{
	List *order = NIL;
	ListCell *cell;

	foreach (cell, planned)
	{
		List *item = lfirst(cell);
		Ordering *ordering = palloc(sizeof(Ordering));
		int column = scan->summary != NULL
						 ? summary_result_column(scan->summary, linitial_int(item))
						 : table_column_of_number(scan->target->table, linitial_int(item));

		*ordering = (Ordering){column, lsecond_int(item), lthird_int(item)};
		order = lappend(order, ordering);
	}
	return order;
}

static void
begin_scan(ForeignScanState *node, int flags)
{
	ForeignScan *plan = castNode(ForeignScan, node->ss.ps.plan);
	EState *state = node->ss.ps.state;
	Index position = bms_next_member(plan->fs_relids, -1);
	List *attributes = list_nth(plan->fdw_private, SCAN_ATTRIBUTES);
	List *outputs = list_nth(plan->fdw_private, SCAN_OUTPUTS);
	ScanExecution *scan = palloc0(sizeof(ScanExecution));
	List *operands = plan->fdw_exprs;
	const TableDesc *table;

	scan->target = target_open(ExecOpenScanRelation(state, position, flags),
							   scan_check_as_user(plan, position, state));
	table = scan->target->table;
	scan->flags = intVal(list_nth(plan->fdw_private, SCAN_FLAGS));
	if (scan->flags & SCAN_HAS_LIMIT)
	{
		int count = list_length(operands) - 2;

		scan->bounds = ExecInitExprList(list_copy_tail(operands, count), &node->ss.ps);
		operands = list_truncate(list_copy(operands), count);
	}
	if (scan->flags & SCAN_IS_SORTED)
		scan->sorted_slot = ExecInitExtraTupleSlot(
			state, node->ss.ss_ScanTupleSlot->tts_tupleDescriptor, &TTSOpsMinimalTuple);
	scan->filter = filter_begin(scan->target->destination, list_nth(plan->fdw_private, SCAN_FILTER),
								operands, &node->ss.ps);

	scan->wanted = palloc(sizeof(bool) * table->column_count);
	for (int i = 0; i < table->column_count; i++)
		scan->wanted[i] = list_member_int(attributes, 0) ||
						  list_member_int(attributes, table->columns[i].number) ||
						  ((scan->flags & SCAN_FOR_UPDATE) && table_is_key_column(table, i));
	if (outputs != NIL)
	{
		scan->summary =
			summary_begin(scan->target, node->ss.ss_ScanTupleSlot->tts_tupleDescriptor, outputs);
		table = scan->summary->request.result;
	}
	else
		scan->builder = row_builder_create(scan->target, scan->wanted);
	if (scan->flags & (SCAN_HAS_LIMIT | SCAN_IS_SORTED))
		scan->order = plan_order(scan, list_nth(plan->fdw_private, SCAN_ORDER));
	scan->row = palloc0(sizeof(Value) * table->column_count);
	scan->pass_context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink scan", ALLOCSET_DEFAULT_SIZES);
	initStringInfo(&scan->statement);
	node->fdw_state = scan;
}

/* -1 for NULL.  EXPLAIN takes a parameter as 1. */
static int64
evaluate_bound(ForeignScanState *node, ExprState *bound, bool account_only)
{
	bool isnull;
	Datum value;

	if (account_only && !IsA(bound->expr, Const))
		return 1;
	value = ExecEvalExpr(bound, node->ss.ps.ps_ExprContext, &isnull);
	return isnull ? -1 : DatumGetInt64(value);
}

static ReadSpec
evaluate_spec(ForeignScanState *node, ScanExecution *scan, bool account_only)
{
	ExprContext *context = account_only ? NULL : node->ss.ps.ps_ExprContext;
	ReadSpec spec = {
		.scan = {.wanted = scan->wanted,
				 .is_complete = (scan->flags & SCAN_IS_COMPLETE) != 0,
				 .reads_all = (scan->flags & SCAN_READS_ALL) != 0,
				 .order = scan->order,
				 .needs_order = (scan->flags & SCAN_IS_SORTED) != 0,
				 .summary = scan->summary != NULL ? &scan->summary->request : NULL,
				 .for_rewrite = (scan->flags & SCAN_FOR_REWRITE) != 0,
				 .account = &scan->account,
				 .account_only = account_only},
		.for_update = (scan->flags & SCAN_FOR_UPDATE) != 0,
		.before = node->ss.ps.state->es_snapshot->curcid,
	};

	spec.scan.conditions = filter_evaluate(scan->filter, context, &spec.scan.is_complete);
	spec.by_key = scan->summary == NULL && target_has_key(scan->target) &&
				  conditions_list_keys(scan->target->destination, spec.scan.conditions, &spec.keys);
	if (scan->bounds != NIL)
	{
		int64 count = evaluate_bound(node, linitial(scan->bounds), account_only);
		int64 offset = evaluate_bound(node, lsecond(scan->bounds), account_only);

		if (count < 0 || pg_add_s64_overflow(count, Max(offset, 0), &spec.scan.limit))
			spec.scan.limit = 0;
	}
	return spec;
}

static void
begin_pass(ForeignScanState *node, ScanExecution *scan, bool account_only)
{
	MemoryContext previous = MemoryContextSwitchTo(scan->pass_context);
	ReadSpec spec = evaluate_spec(node, scan, account_only);

	scan->account = (ScanAccount){0};
	scan->reader = reader_begin(scan->target, &spec);
	scan->is_in_pass = true;
	scan->has_account = true;
	scan->by_key = spec.by_key;
	resetStringInfo(&scan->statement);
	if (scan->account.statement != NULL)
		appendStringInfoString(&scan->statement, scan->account.statement);
	MemoryContextSwitchTo(previous);
}

/* The executor calls us in a context that lasts for one row, which no plan node expects. */
static bool
read_from_child(ForeignScanState *node, TupleTableSlot *slot)
{
	MemoryContext previous = MemoryContextSwitchTo(node->ss.ps.state->es_query_cxt);
	TupleTableSlot *row = ExecProcNode(outerPlanState(node));

	MemoryContextSwitchTo(previous);
	if (!TupIsNull(row))
		ExecCopySlot(slot, row);
	return !TupIsNull(row);
}

static bool
read_row(ForeignScanState *node, ScanExecution *scan, TupleTableSlot *slot)
{
	if (scan->reader == NULL)
		return read_from_child(node, slot);
	if (!reader_next(scan->reader, scan->row))
		return false;
	if (scan->summary != NULL)
		summary_store(scan->summary, scan->row, slot);
	else
		row_build(scan->builder, scan->row, slot->tts_values, slot->tts_isnull,
				  slot->tts_tupleDescriptor->natts);
	ExecStoreVirtualTuple(slot);
	return true;
}

static void
read_sorted_row(ForeignScanState *node, ScanExecution *scan, TupleTableSlot *slot)
{
	if (scan->sort == NULL)
	{
		MemoryContext previous = MemoryContextSwitchTo(scan->pass_context);

		scan->sort = order_begin_sort(
			list_nth(castNode(ForeignScan, node->ss.ps.plan)->fdw_private, SCAN_ORDER),
			slot->tts_tupleDescriptor);
		MemoryContextSwitchTo(previous);
		while (read_row(node, scan, slot))
		{
			tuplesort_puttupleslot(scan->sort, slot);
			ExecClearTuple(slot);
			ResetExprContext(node->ss.ps.ps_ExprContext);
			CHECK_FOR_INTERRUPTS();
		}
		tuplesort_performsort(scan->sort);
	}
	if (tuplesort_gettupleslot(scan->sort, true, false, scan->sorted_slot, NULL))
		ExecCopySlot(slot, scan->sorted_slot);
}

static TupleTableSlot *
iterate_scan(ForeignScanState *node)
{
	ScanExecution *scan = node->fdw_state;
	TupleTableSlot *slot = ExecClearTuple(node->ss.ss_ScanTupleSlot);
	TransportUsage before = transport_usage;

	if (!scan->is_in_pass)
		begin_pass(node, scan, false);
	if ((scan->flags & SCAN_IS_SORTED) && !scan->account.is_sorted)
		read_sorted_row(node, scan, slot);
	else
		read_row(node, scan, slot);
	scan->usage.requests += transport_usage.requests - before.requests;
	scan->usage.bytes_received += transport_usage.bytes_received - before.bytes_received;
	return slot;
}

static void
end_pass(ForeignScanState *node)
{
	ScanExecution *scan = node->fdw_state;

	if (scan->sort != NULL)
	{
		ExecClearTuple(scan->sorted_slot);
		tuplesort_end(scan->sort);
	}
	scan->sort = NULL;
	if (scan->reader != NULL)
		reader_end(scan->reader);
	scan->reader = NULL;
	scan->is_in_pass = false;
	MemoryContextReset(scan->pass_context);
}

static const char *
describe_rows(const ScanExecution *scan)
{
	if (scan->summary != NULL)
		return scan->statement.len > 0 ? "aggregated" : "none, as the child plan runs instead";
	if (scan->by_key)
		return "by key";
	if (scan->account.by_range)
		return scan->account.is_limited ? "by key range, limited" : "by key range";
	if (scan->account.is_limited)
		return "limited";
	return scan->account.is_filtered ? "filtered" : "all";
}

static void
explain_scan(ForeignScanState *node, ExplainState *explain)
{
	ScanExecution *scan = node->fdw_state;

	if (!scan->has_account)
		begin_pass(node, scan, true);
	ExplainPropertyText("Remote Table", scan->target->destination->address, explain);
	ExplainPropertyText("Remote Rows", describe_rows(scan), explain);
	if (scan->flags & SCAN_IS_SORTED)
		ExplainPropertyText("Sorted", scan->account.is_sorted ? "remotely" : "locally", explain);
	if (scan->statement.len > 0)
		ExplainPropertyText("Remote SQL", utf8_to_server(bytes_of_buffer(&scan->statement)),
							explain);
	if (explain->analyze)
	{
		ExplainPropertyInteger("Remote Requests", NULL, scan->usage.requests, explain);
		ExplainPropertyInteger("Remote Bytes", NULL, scan->usage.bytes_received, explain);
	}
}

void
scan_add_callbacks(FdwRoutine *routine)
{
	routine->BeginForeignScan = begin_scan;
	routine->IterateForeignScan = iterate_scan;
	routine->ReScanForeignScan = end_pass;
	routine->EndForeignScan = end_pass;
	routine->ExplainForeignScan = explain_scan;
}
