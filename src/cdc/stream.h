/*
 * stream.h
 *	  The inside of a subscription's sender, shared by the files that make it up.
 */
#ifndef GCSINK_STREAM_H
#define GCSINK_STREAM_H

#include "executor/spi.h"
#include "storage/lock.h"
#include "utils/hsearch.h"

#include "cdc/notes.h"
#include "cdc/plugin.h"
#include "cdc/remote.h"
#include "cdc/source.h"
#include "cdc/subscription.h"
#include "delivery/sweep.h"

/* A table, or a partition of one, that is still to be copied. */
typedef struct CopyCursor
{
	Oid partition;
	Oid filenode; /* InvalidOid until the copy has begun */
	BlockNumber end_block;
	BlockNumber block;
	OffsetNumber offset; /* rows of that block up to this one are done */
	int64 rows_copied;
} CopyCursor;

/* A row of gcsink.table_progress.  All zeros for a table that the subscription does not know. */
typedef struct TableState
{
	bool known;
	bool published;
	bool failed;
	bool attached; /* its destination has been created or taken over */
	bool waiting;  /* its changes are dropped, since a copy that has yet to begin will cover them */
	bool is_append;
	bool is_shared;	 /* others' rows may be in the destination */
	bool keeps_rows; /* and so may rows that the source has deleted */
	bool copy_overrides;
	bool needs_check;
	bool needs_sweep;
	bool has_retries;
	bool has_repairs;
	XLogRecPtr ready_lsn; /* copy and sweep wait for the stream to get here */
	int64 writer_id;
	TableSetup setup;
	List *copies; /* of CopyCursor */

	/* The transactions that must end before a copy begins; NULL until they have been listed. */
	VirtualTransactionId *earlier_writers;
	int earlier_writer_count;

	/* An append table's copy: the stream that is still to be committed, and what the copy saw. */
	const char *copy_stream;
	XLogRecPtr snapshot_lsn;
	TransactionId snapshot_xmax;
	int64 *snapshot_running;
	int snapshot_running_count;
} TableState;

typedef struct StreamTable
{
	Oid relation;
	TableState state;
	Writer *writer;

	uint64 checked_version; /* of the catalogs, when the owner's rights were last checked */
	bool is_closed;	 /* the owner cannot read it, and it has left, so that no check stops it */
	bool is_sending; /* it has one of the places for writers that are being pumped */

	/* The layout of the stream's changes.  The copy's is that of today's catalogs. */
	MemoryContext layout_context;
	Bytes source_description;
	const TableDesc *layout; /* NULL unless the writer is using it */
	Value *new_row;
	Value *old_row;
	Oid partition;	  /* the last that the stream has named */
	HTAB *remembered; /* see recall.c; usually NULL */

	/* The layout that the writer is using, if shape is set. */
	MemoryContext shape_context;
	Bytes shape_description;
	Shape *shape;
	Destination *destination;

	RemoteScan *sweep;
	char *lookup_sql;
	SPIPlanPtr lookup_plan;
} StreamTable;

typedef struct Stream
{
	Subscription *subscription;
	Connection *connection;
	SourceCache *sources;
	HTAB *tables;
	uint64 catalog_version;		 /* rises with each invalidation */
	MemoryContext state_context; /* holds what every TableState points to */
	List *writing;				 /* the tables that have a writer */
	List *working;				 /* those with a copy, a sweep or the like still to do */
	bool is_unfenced;			 /* so a successor must know whether requests were in flight */
	TimestampTz doubt_since;
	StreamTable *at_hand; /* the table that an error would be about, or NULL */

	Bytes unapplied;	 /* the rest of the frame at hand */
	StreamPosition put;	 /* all up to here is with the writers, or beyond */
	XLogRecPtr read_lsn; /* rows that were read from tables are no newer than this */
	uint64 copy_ordinal;
	CopyCursor *copying;
	bool wants_flush;
	bool has_moved_rows; /* there may be notes of them; see apply.c */
} Stream;

extern Stream stream;

/* tables.c */
extern void tables_begin(void);
extern StreamTable *tables_find(Oid relation);
extern void tables_load(void);
extern void tables_refresh(Oid urgent);
extern void table_check_rights(StreamTable *table);
extern void table_reload(StreamTable *table);
extern bool table_has_work(const StreamTable *table);
extern Writer *table_create_writer(const StreamTable *table, bool pending_stream);
extern Writer *table_open_writer(StreamTable *table);
extern void table_close_writer(StreamTable *table);

/* Sets the table's shape for that layout, and has a writer use it; with NULL, the table's own. */
extern Destination *table_use_layout(StreamTable *table, Writer *writer, Bytes source_description);

/* For a row that was read from the table, or a key that it lacks, in the layout that is in use. */
extern void table_put_read(StreamTable *table, Writer *writer, Operation operation, Value *row,
						   bool overrides_newer);

/* Stops the table at hand if the error is that table's own, and says whether it did. */
extern bool tables_contain_error(const ErrorData *error);

/* schema.c */
extern bool schema_follow(StreamTable *table);

/* progress.c */
extern void progress_begin(void);
extern void progress_hurry(uint64 wakeups);
extern void progress_note_in_flight(void);
extern void progress_report_trouble(const Trouble *trouble);
extern TimestampTz progress_pump(void);
extern void progress_make_room(void);
extern void progress_record_all(void);
extern void progress_record_news(void);
extern Stamp progress_copy_stamp(void);
extern NoteId progress_moved_row_id(Stamp stamp);
extern void progress_note_read(void);
extern void progress_await_standbys(void);

/* apply.c */
extern void apply_frame(Bytes frame);

/* copy.c */
extern bool copy_may_begin(StreamTable *table);
extern void copy_attach(StreamTable *table);
extern void copy_step(StreamTable *table);

/* reconcile.c */
extern void reconcile_truncate(StreamTable *table, Destination *destination, Stamp stamp);

/*
 * These put the deletion for each row that is concerned, and the second records that.  False if
 * they cannot tell which rows those are.
 */
extern bool reconcile_delete_within(StreamTable *table, Expr *bounds, SourceChange deletion);
extern bool reconcile_truncate_partitions(StreamTable *table, const Truncation *truncation,
										  TransactionId xid, SourceChange deletion);

/* When a sweep has ended, or never will: reports any TRUNCATE that was left to it in vain. */
extern void reconcile_review_truncates(StreamTable *table);

extern void reconcile_sweep_step(StreamTable *table);
extern void reconcile_retry(StreamTable *table);
extern void reconcile_repair_step(StreamTable *table);

/* recall.c.  Rows are in the stream's layout, which must be in use. */

/* Outside a transaction.  Fills in what the new row lacks; false if the destination has no row. */
extern bool recall_values(StreamTable *table, Value *new_row, const Value *old_row);

/* While a table has remembered rows, each of its changes must be noted, or all be forgotten. */
extern void recall_note(StreamTable *table, const Value *new_row, const Value *old_row);
extern void recall_forget(void);

/* lookup.c.  Finds source rows by key, within one transaction. */
typedef struct Lookup Lookup;

/*
 * NULL if the table, or one of the layout's key columns, has been dropped.  Keys are the same if
 * they are to the destination, which has that layout; with none, if their text is.
 */
extern Lookup *lookup_begin(StreamTable *table, const TableDesc *layout, Destination *destination);

/*
 * The published row that has this key now, laid out as *source says, or NULL.  With a valid
 * partition, only that is searched.  Valid until the next look-up.
 */
extern Value *lookup_row(Lookup *lookup, const Value *key, Oid partition, Source **source);

/* By number: the columns of the layout that tell whether a row's partition has left. */
extern Bitmapset *lookup_placing_columns(const Lookup *lookup);

/* False if the row, which has its key and more_columns, may be from a partition that has left. */
extern bool lookup_has_place_for(Lookup *lookup, const Value *row, const Bitmapset *more_columns);

/* Will a sweep take every row of these partitions for the table's own? */
extern bool lookup_has_place_for_all_of(const Lookup *lookup, List *partitions);

/* Does any row of the partition or table, which a look-up has locked, have this TOAST value? */
extern bool lookup_has_toast_value(Oid partition, Oid id);

#endif
