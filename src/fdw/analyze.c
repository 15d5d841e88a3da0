/*
 * analyze.c
 *	  ANALYZE of a foreign table, from a sample and the service's idea of its size.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "fdw/fdw.h"
#include "fdw/reader.h"
#include "fdw/row.h"

/* The transaction's own writes are left out, since laying them over takes the whole table. */
static int
sample_rows(Relation relation, int level, HeapTuple *rows, int wanted_rows, double *total,
			double *dead)
{
	Target *target = target_open(relation, relation->rd_rel->relowner);
	TupleDesc type = RelationGetDescr(relation);
	int column_count = target->table->column_count;
	bool *wanted = memset(palloc(sizeof(bool) * column_count), true, sizeof(bool) * column_count);
	ScanAccount account = {0};
	ScanSpec spec = {wanted, .sample_rows = wanted_rows + 1, .account = &account};
	Reader *reader = reader_begin(target, &(ReadSpec){spec, .before = FirstCommandId});
	RowBuilder *builder = row_builder_create(target, NULL);
	Value *row = palloc0(sizeof(Value) * column_count);
	Datum *values = palloc0(sizeof(Datum) * type->natts);
	bool *nulls = palloc(sizeof(bool) * type->natts);
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink sample", ALLOCSET_DEFAULT_SIZES);
	int count = 0;
	bool has_more;

	for (;;)
	{
		MemoryContext previous = MemoryContextSwitchTo(context);

		CHECK_FOR_INTERRUPTS();
		has_more = reader_next(reader, row);
		if (has_more)
			row_build(builder, row, values, nulls, type->natts);
		MemoryContextSwitchTo(previous);
		if (!has_more || count == wanted_rows)
			break;
		rows[count++] = heap_form_tuple(type, values, nulls);
		MemoryContextReset(context);
	}

	*dead = 0;
	*total = has_more || account.is_sampled ? reader_estimate(reader) : 0;
	*total = Max(*total, count + has_more);
	reader_end(reader);
	MemoryContextDelete(context);
	ereport(level, errmsg("\"%s\": %d rows in sample, %.0f estimated total rows",
						  RelationGetRelationName(relation), count, *total));
	return count;
}

static bool
analyze_table(Relation relation, AcquireSampleRowsFunc *sampler, BlockNumber *pages)
{
	*sampler = sample_rows;

	/* With none, a parent table's sample would leave this one out. */
	*pages = 1;
	return true;
}

void
analyze_add_callbacks(FdwRoutine *routine)
{
	routine->AnalyzeForeignTable = analyze_table;
}
