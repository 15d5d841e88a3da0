/*
 * sweep.c
 *	  Reading the keys of a destination.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "delivery/sweep.h"

struct Sweep
{
	MemoryContext context;
	MemoryContext row_context;
	const Sink *sink;
	void *scan;
	Value *row;
};

static Sweep *
begin_keys(Destination *destination, int64 limit)
{
	const TableDesc *table = destination->table;
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink sweep", ALLOCSET_DEFAULT_SIZES);
	MemoryContext previous = MemoryContextSwitchTo(context);
	Sweep *sweep = palloc(sizeof(Sweep));
	ScanSpec *spec = palloc0(sizeof(ScanSpec));
	bool *wanted = palloc0(sizeof(bool) * table->column_count);

	for (int i = 0; i < table->key_count; i++)
		wanted[table->key[i]] = true;
	spec->wanted = wanted;
	spec->key_use = KEY_AS_ADDRESS;
	spec->is_complete = true;
	spec->limit = limit;
	spec->reads_all = limit == 0;
	sweep->context = context;
	sweep->row_context = AllocSetContextCreate(context, "gcsink sweep row", ALLOCSET_SMALL_SIZES);
	sweep->sink = destination->sink;
	sweep->row = palloc0(sizeof(Value) * table->column_count);
	sweep->scan = destination->sink->scan_begin(destination, spec);
	MemoryContextSwitchTo(previous);
	return sweep;
}

Sweep *
sweep_begin(Destination *destination)
{
	return begin_keys(destination, 0);
}

Value *
sweep_next(Sweep *sweep)
{
	MemoryContext previous = MemoryContextSwitchTo(sweep->row_context);
	bool found;

	MemoryContextReset(sweep->row_context);
	found = sweep->sink->scan_next(sweep->scan, sweep->row);
	MemoryContextSwitchTo(previous);
	return found ? sweep->row : NULL;
}

void
sweep_end(Sweep *sweep)
{
	MemoryContextDelete(sweep->context);
}

bool
destination_has_rows(Destination *destination)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink probe", ALLOCSET_SMALL_SIZES);
	MemoryContext previous = MemoryContextSwitchTo(context);
	volatile bool has_rows = false;

	/* A scan holds nothing but memory, so no subtransaction is needed to recover. */
	PG_TRY();
	{
		has_rows = sweep_next(begin_keys(destination, 1)) != NULL;
	}
	PG_CATCH();
	{
		if (geterrcode() != ERRCODE_FDW_TABLE_NOT_FOUND ||
			!option_bool(destination->options, "create_table", true))
			PG_RE_THROW();
		FlushErrorState();
	}
	PG_END_TRY();
	MemoryContextSwitchTo(previous);
	MemoryContextDelete(context);
	destination->was_just_scanned = true;
	return has_rows;
}
