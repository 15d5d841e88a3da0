/*
 * row.h
 *	  A row that a scan gave, as the datums of a foreign table.
 */
#ifndef GCSINK_ROW_H
#define GCSINK_ROW_H

#include "fdw/target.h"

typedef struct RowBuilder RowBuilder;

/* wanted is per column; NULL wants all. */
extern RowBuilder *row_builder_create(const Target *target, const bool *wanted);

/* Fills count attributes, in the current memory context.  An error names the row and column. */
extern void row_build(RowBuilder *builder, Value *row, Datum *values, bool *nulls, int count);

/* A row of only the key, which points only into the current memory context. */
extern Value *row_copy_key(const TableDesc *table, const Value *row);

#endif
