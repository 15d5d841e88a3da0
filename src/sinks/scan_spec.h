/*
 * scan_spec.h
 *	  What a scan is asked for.
 *
 * Conditions, an order and a limit are offers.  The reader applies them all again, so a sink uses
 * those that it can and must only never leave out a row that the reader would have kept.  Values
 * compare as in PostgreSQL: text by its UTF-8 bytes, and NaN as one value above all others.
 */
#ifndef GCSINK_SCAN_SPEC_H
#define GCSINK_SCAN_SPEC_H

#include "change/value.h"

/* The first five have the numbers of the B-tree strategies. */
typedef enum Test
{
	TEST_LESS = 1,
	TEST_LESS_OR_EQUAL,
	TEST_ONE_OF, /* of any number of values */
	TEST_GREATER_OR_EQUAL,
	TEST_GREATER,
	TEST_NONE_OF, /* of one value or more */
	TEST_STARTS_WITH,
	TEST_IS_NULL,
	TEST_IS_NOT_NULL,
	TEST_AND, /* of any number of parts */
	TEST_OR
} Test;

/* A NULL column passes only TEST_IS_NULL. */
typedef struct Condition
{
	Test test;
	int column;
	int value_count;
	Value *values; /* never NULLs; numbers may be wider than the column */
	List *parts;   /* of Condition */
} Condition;

/* With a summary, the column is one of its result. */
typedef struct Ordering
{
	int column;
	bool descending;
	bool nulls_first;
} Ordering;

typedef enum Measure
{
	MEASURE_GROUP, /* rows are grouped by the column */
	MEASURE_ROWS,  /* has no column */
	MEASURE_COUNT,
	MEASURE_COUNT_DISTINCT,
	MEASURE_SUM,
	MEASURE_MIN,
	MEASURE_MAX
} Measure;

/* Asks for a row per group in place of the table's rows.  Unlike the rest, this is exact. */
typedef struct Summary
{
	const TableDesc *result;
	Measure *measures; /* these two per column of the result */
	int *columns;
} Summary;

/* What a sink made of the offers. */
typedef struct ScanAccount
{
	bool by_range;
	bool is_limited;
	bool is_filtered;
	bool is_sorted;
	bool is_sampled;	   /* rows were passed over; may be set as late as the scan's end */
	const char *statement; /* UTF-8; NULL if the service has no query language */
} ScanAccount;

/* What a row's key is read for, which matters where different values can make one remote key. */
typedef enum KeyUse
{
	KEY_AS_VALUES,
	KEY_AS_ADDRESS, /* to be encoded again, so any of those values will do */
	KEY_AS_ORIGIN	/* to find the row that it was made of; if that is unsure, it is left out */
} KeyUse;

typedef struct ScanSpec
{
	const bool *wanted; /* per column; the others may be left NULL */

	/* Rows with distinct, encodable keys, to read only those; with key_count 0, read all. */
	Value *const *keys;
	int key_count;
	KeyUse key_use;

	List *conditions; /* of Condition; a row must pass them all */
	bool is_complete; /* the reader keeps every row that does */

	bool reads_all; /* the reader is not expected to stop early */

	/* The reader keeps only so many rows (0: all), which are the first in this order. */
	int64 limit;
	List *order;	  /* of Ordering */
	bool needs_order; /* the reader sorts all rows, unless the account says that they are sorted */

	/* If positive, so many rows will do, the more evenly spread the better, and Sink.scan_estimate
	 * may be called. */
	int sample_rows;

	const Summary *summary;

	/* The rows will be written back changed, which must not lose what the table does not declare.
	 */
	bool for_rewrite;

	ScanAccount *account; /* filled in by Sink.scan_begin, unless it is NULL */
	bool account_only;	  /* it calls nobody, and no row will be asked for */
} ScanSpec;

#endif
