/*
 * batch.h
 *	  The inside of a writer, shared by the files that make it up.
 */
#ifndef GCSINK_BATCH_H
#define GCSINK_BATCH_H

#include "lib/ilist.h"

#include "delivery/writer.h"

typedef enum EntryState
{
	ENTRY_WAITING,
	ENTRY_SENT,
	ENTRY_REFUSED, /* and not yet recorded as rejected */
	ENTRY_SETTLED  /* written, rejected, or replaced by a later entry */
} EntryState;

/* One row of a batch.  Its key, and then its record's body, are at source_start. */
typedef struct Entry
{
	Stamp stamp;
	uint64 key_hash;
	int encoded_start;
	int encoded_length;
	int source_start;
	int key_length;
	int body_length;
	uint8 operation;
	uint8 state;
	bool clears_row;
	bool overrides_newer;
	const char *refusal;
} Entry;

typedef struct Batch
{
	dlist_node link;
	MemoryContext context;
	Layout *layout;
	uint64 number;
	uint64 follows; /* batches up to this one have keys in common with it, and must finish first */
	bool sealed;
	bool ends_stage;
	int64 bytes; /* that its buffers take */

	StringInfoData encoded;
	StringInfoData sources;
	Entry *entries;
	int entry_count;
	int entry_capacity;
	int unsettled;
	int change_count; /* put, less those rejected */

	/* The attempt in flight, and what the earlier ones left behind. */
	Request *request;
	MemoryContext request_context;
	TimestampTz sent_at;
	int row_limit; /* lowered while a refused row is being tracked down */
	int failures;
	TimestampTz retry_at;
	bool in_doubt;
	TimestampTz doubt_until; /* its keys stay locked so long */

	/* Its place in the stream, once that is in the journal. */
	bool journaled;
	int64 offset;
	int64 end_offset;
} Batch;

/* How far a stream holds the source's changes. */
typedef struct StreamPoint
{
	int64 offset;
	uint64 position;
	uint64 ordinal;
} StreamPoint;

typedef struct Stage
{
	/* The stage that takes the next change. */
	uint64 first_batch; /* 0 if there is none */
	uint64 position;	/* of its last change */
	int64 rows;
	int64 bytes;
	TimestampTz due_at;
	bool is_due;

	int closed_count; /* stages that take no more changes, and have yet to be published */

	/* The oldest stage. */
	uint64 held_from; /* its first batch, once that has finished; else 0 */
	int64 held_rows;
	bool has_stream;	/* Writer.stream is its own */
	StreamPoint before; /* what had been delivered when that stream began */
	Bytes plan;
	int polls;

	/* Of the open stage, where Destination.stage_requests limits them. */
	int batches;
	uint64 last_batch;
} Stage;

struct Writer
{
	MemoryContext context;
	WriterSpec spec;
	List *layouts;
	Layout *layout; /* in use */
	int max_in_flight;

	dlist_head batches; /* oldest first; only the last may be unsealed */
	int batch_count;
	int in_flight;
	int last_entry_count; /* the next batch is likely to be as large */
	struct keys_hash *keys;
	StringInfoData key;
	StringInfoData old_key;
	StringInfoData frame;

	/* These wait until nothing is in flight. */
	Layout *stale_layout;
	bool stream_needs_repair;

	bool stream_recovered;
	bool stream_closed;
	bool journal_is_behind;
	char *stream;
	StreamPoint acknowledged;
	Stamp next_rejected; /* by an earlier writer, from the last change on; its time is not set */
	Stage stage;

	Trouble trouble;
	int64 unsaved_rows;
	int64 unsaved_retries;
};

#define batch_mode(batch) ((batch)->layout->destination->mode)
#define batch_uses_stream(batch) ((batch)->layout->uses_stream)
#define batch_of(node) dlist_container(Batch, link, node)

/* batch.c */
extern Batch *batch_open(Writer *writer);
extern void batch_free(Writer *writer, Batch *batch);
extern void batch_settle(Batch *batch, Entry *entry);
extern void batch_settle_all(Batch *batch);
extern void batch_reject_refused(Writer *writer, Batch *batch);
extern bool batches_exceed_memory(void);

/* append.c */
extern bool stream_already_has(Writer *writer, Stamp stamp);
extern void stream_journal_batches(Writer *writer);
extern void stream_note_finished(Writer *writer, const Batch *batch);
extern void stream_repair(Writer *writer);
extern gcsink_noreturn void stream_diverged(Writer *writer, Batch *batch);
extern void stream_save(Writer *writer);
extern void stream_set(Writer *writer, const char *stream);
extern gcsink_noreturn void stream_report_unaccountable(const Writer *writer,
														const Destination *destination,
														const char *detail);

/* stage.c */
extern void stage_admit(Writer *writer, Stamp stamp, size_t size);
extern void stage_close(Writer *writer);
extern void stage_recover(Writer *writer);

/* For the oldest batch, all of which is acknowledged.  False while its stage is being published. */
extern bool stage_finish_batch(Writer *writer, Batch *batch, TimestampTz now);

/* rejected.c */
extern bool rejection_exists(Writer *writer, Stamp stamp);
extern void rejection_record(Writer *writer, const Layout *layout, const Record *record,
							 Stamp stamp, const char *reason);

#endif
