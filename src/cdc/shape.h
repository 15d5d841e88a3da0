/*
 * shape.h
 *	  What a subscription's options make of a table's rows: which columns go out, under what names,
 *	  and what stands for a delete.
 */
#ifndef GCSINK_SHAPE_H
#define GCSINK_SHAPE_H

#include "delivery/writer.h"

/* Columns that are not the source's have these numbers, which are stored. */
typedef enum ExtraColumn
{
	/* A name that a column used to have.  It is written as NULL, which clears it. */
	COLUMN_RETIRED = 0,

	COLUMN_SOURCE_TABLE = 2001,
	COLUMN_LSN,
	COLUMN_COMMIT_TIME,
	COLUMN_OPERATION,
	COLUMN_ORDINAL,
	COLUMN_DELETED
} ExtraColumn;

#define column_is_extra(column) \
	((column)->number == COLUMN_RETIRED || (column)->number >= COLUMN_SOURCE_TABLE)

/* What is recorded of a subscription's table. */
typedef struct TableSetup
{
	List *options;
	Bytes description;	  /* the plugin's, as of the last check; empty before the first */
	Bytes remote_columns; /* a description with the columns that the destination has; or empty */
} TableSetup;

typedef struct Shape
{
	TableDesc *source; /* with the key that the options give it */
	TableDesc *remote;
	int *origins; /* per remote column: its position in the source, or -1 */

	bool is_plain; /* a source row is a remote row as it stands */
	bool is_history;
	bool marks_deletes;
	bool ignores_deletes;

	/* Private. */
	Value source_name;
	Value *new_row;
	Value *old_row;
	StringInfoData frame;
} Shape;

/* One change, laid out as a shape's source. */
typedef struct SourceChange
{
	Operation operation;
	Value *new_row;
	Value *old_row;
	Stamp stamp;
	TimestampTz commit_time; /* 0 for a row that was read from the table */
	bool overrides_newer;
} SourceChange;

/*
 * The description may be older or newer than the recorded one.  Its columns take the recorded names
 * all the same, so that a replay or a lagging stream never takes the destination backwards.
 */
extern Shape *shape_make(const TableSetup *setup, const Connection *connection, Bytes description);

/* The options as a sink takes them. */
extern List *shape_sink_options(List *options, const Connection *connection);

/* The writer must be using the shape's remote description. */
extern void shape_put(Shape *shape, Writer *writer, const SourceChange *change);

/* The remote row, with NULL for all that says when and how it was written.  Valid until the next.
 */
extern Value *shape_row(Shape *shape, const Value *row);

/* Is this remote row one that only marks a delete? */
extern bool row_is_marked(const TableDesc *remote, const Value *row);

/* For a List of C strings. */
extern bool names_include(List *names, const char *name);

/* NULL if there is none. */
extern Column *table_column_by_number(const TableDesc *table, AttrNumber number);

/* Are their keys the same columns, by number and in the same order? */
extern bool tables_share_key(const TableDesc *a, const TableDesc *b);

/* Raises unless the options that only subscriptions have are valid. */
extern void shape_validate_options(const Sink *sink, List *options);

/* The columns that option "columns" names, as a List of DefElem whose arg is a List of options. */
extern List *shape_column_options(const Sink *sink, List *options);

#endif
