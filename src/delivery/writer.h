/*
 * writer.h
 *	  Takes the changes for one remote table, and sees that each arrives once and in order.
 *
 * A writer batches changes, keeps many requests in flight, repeats those that fail and sets aside
 * rows that the service refuses.  It never waits for a reply: its owner calls writer_pump().  After
 * an error it is of no further use; the owner makes a new one and replays what was not finished.
 */
#ifndef GCSINK_WRITER_H
#define GCSINK_WRITER_H

#include "change/record.h"
#include "delivery/trouble.h"
#include "sinks/destination.h"

/* The ordinals of copied rows lie above those of any change. */
#define COPY_ORDINAL (UINT64CONST(1) << 62)

typedef struct WriterSpec
{
	int64 id; /* of its row in gcsink.writers */
	Oid server_id;
	const char *source;	   /* the server's or the subscription's name */
	int32 subscription_id; /* 0 for the outbox */

	/* Appends go to a pending stream, with no journal; the owner commits writer_stream(). */
	bool pending_stream;

	/* An earlier writer may have had requests in flight until then; 0 if it surely had none. */
	TimestampTz doubt_since;
} WriterSpec;

typedef struct Writer Writer;

/* A table description in use with one role. */
typedef struct Layout
{
	Bytes description;
	Oid role;
	Oid relation;
	Connection *connection;
	Destination *destination; /* its context holds this layout */
	Bytes facts;
	bool facts_are_new;
	int batch_count; /* that still need it */
	bool is_staged;
	bool uses_stream; /* its rows go to known offsets */
} Layout;

/* A change, decoded. */
typedef struct RowChange
{
	Record record; /* what a rejection keeps */
	Value *new_row;
	Value *old_row; /* NULL if the record has none */
} RowChange;

/* Its memory is a child of the current context. */
extern Writer *writer_create(const WriterSpec *spec);

/* Returns the doubt_since for its successor. */
extern TimestampTz writer_destroy(Writer *writer);

/*
 * Says how the changes that follow are laid out; description has been through
 * table_apply_options().  One that is new to the writer is prepared, which calls the service.
 */
extern Destination *writer_use(Writer *writer, Oid relation, Bytes description, Oid role);

/*
 * The same in steps, for whoever takes over a remote table and must look at it first.  The layout's
 * memory is a child of the current context until a writer adopts it; writer_use() then finds it.
 */
extern Layout *layout_open(Oid server_id, Oid relation, Bytes description, Oid role);
extern void layout_prepare(Layout *layout);
extern void writer_adopt(Writer *writer, Layout *layout);

/* What the layout in use was prepared with, and whether that has just happened. */
extern bool writer_take_facts(Writer *writer, const Connection **connection, Bytes *facts);

/* Would any of its layouts now be opened with other options or credentials? */
extern bool writer_is_outdated(Writer *writer);

/* Stamps must rise from one change to the next.  Both allocate in the current memory context. */
extern void writer_put(Writer *writer, RowChange *change, Stamp stamp, bool overrides_newer);
extern void writer_put_row(Writer *writer, Operation operation, Value *row, Stamp stamp,
						   bool overrides_newer);

/* WRITE_APPEND: removes every row, and waits for the service.  The writer must be idle. */
extern void writer_truncate(Writer *writer, Stamp stamp);

/* Carries out what an earlier writer has left undone, as the first change would. */
extern void writer_recover(Writer *writer);

/* Sets aside a change, in the layout that is in use, instead of sending it. */
extern void writer_reject(Writer *writer, const Record *record, Stamp stamp, const char *reason);

/* Should the owner hold further changes back? */
extern bool writer_is_full(const Writer *writer);

/*
 * Collects replies and sends what may go; with flush, a batch that is not full too.  Must be called
 * outside a transaction, unless the stream is pending.  Returns when to call it again at the
 * latest, which is DT_NOEND if the writer is idle.
 */
extern TimestampTz writer_pump(Writer *writer, bool flush);

/* A mark stands for everything that has been put so far, into any writer of the process. */
extern uint64 writer_mark(void);
extern bool writer_has_passed(const Writer *writer, uint64 mark);
extern bool writer_is_idle(const Writer *writer);
extern bool writer_awaits_reply(const Writer *writer);

/* Has it nothing to send, though it may hold rows for a stage that is not yet due? */
extern bool writer_is_resting(const Writer *writer);

/*
 * Staged rows count as not delivered until they are published.  While there are any, the owner
 * must keep saying which mark somebody is waiting for, or 0, and whether it has put only whole
 * transactions.
 */
extern bool writer_is_staging(const Writer *writer);
extern void writer_review_stage(Writer *writer, uint64 awaited_mark, bool between_transactions);

/* Why its requests are failing, or NULL. */
extern const Trouble *writer_trouble(const Writer *writer);

/* Records counters and acknowledged appends, in the caller's transaction. */
extern void writer_save(Writer *writer);
extern bool writer_has_unsaved_retries(const Writer *writer);

/* The pending stream, or NULL if no row was sent. */
extern const char *writer_stream(const Writer *writer);

#endif
