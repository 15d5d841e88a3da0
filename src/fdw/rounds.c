/*
 * rounds.c
 *	  The record of which transactions of one destination may have been sent, and in what order.
 *
 * A round records its transactions, their order and its stamp before anything is sent, so that a
 * replay is the same to the byte.  Its chunks are deleted once all of it is acknowledged.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "utils/snapmgr.h"

#include "crash_point.h"
#include "delivery/catalog.h"
#include "delivery/worker.h"
#include "fdw/retry.h"
#include "fdw/rounds.h"
#include "fdw/status.h"

#define ROUND_TRANSACTIONS 1000
#define ROUND_BYTES (16 * INT64CONST(1024) * 1024)

/* Deleting chunks rewrites all their pages, and after a checkpoint logs them whole a second time.
 */
#define TRUNCATE_BYTES (2 * ROUND_BYTES)

typedef struct Unclaimed
{
	int64 xid;
	XLogRecPtr position;
	int64 bytes;
} Unclaimed;

void
rounds_init(Rounds *rounds, MemoryContext context, int64 destination)
{
	*rounds = (Rounds){.context = context, .destination = destination, .unclaimed_capacity = 16};
	rounds->unclaimed = MemoryContextAlloc(context, sizeof(Unclaimed) * rounds->unclaimed_capacity);
}

void
rounds_add_chunk(Rounds *rounds, const Chunk *chunk)
{
	int count = rounds->unclaimed_count;
	Unclaimed *last;

	if (count == 0 || rounds->unclaimed[count - 1].xid != chunk->xid)
	{
		if (count == rounds->unclaimed_capacity)
		{
			rounds->unclaimed_capacity *= 2;
			rounds->unclaimed =
				repalloc_huge(rounds->unclaimed, sizeof(Unclaimed) * rounds->unclaimed_capacity);
		}
		rounds->unclaimed[rounds->unclaimed_count++] = (Unclaimed){.xid = chunk->xid};
	}
	last = &rounds->unclaimed[rounds->unclaimed_count - 1];
	last->position = Max(last->position, chunk->position);
	last->bytes += chunk->byte_count;
}

static Round *
new_round(int64 number, TimestampTz stamp, int count)
{
	Round *round = palloc(offsetof(Round, xids) + sizeof(int64) * count);

	*round = (Round){.number = number, .stamp = stamp, .count = count};
	return round;
}

/* Only once their record is committed, so that an error leaves nothing behind. */
static void
keep_rounds(Rounds *rounds, List *recorded)
{
	MemoryContext previous = MemoryContextSwitchTo(rounds->context);
	ListCell *cell;

	foreach (cell, recorded)
	{
		const Round *round = lfirst(cell);
		Round *kept = new_round(round->number, round->stamp, round->count);

		memcpy(kept->xids, round->xids, sizeof(int64) * round->count);
		rounds->open = lappend(rounds->open, kept);
		rounds->last_number = Max(rounds->last_number, round->number);
		rounds->last_stamp = Max(rounds->last_stamp, round->stamp);
	}
	MemoryContextSwitchTo(previous);
}

static void
forget_claimed(Rounds *rounds, int64 *claimed, size_t count)
{
	int kept = 0;

	qsort(claimed, count, sizeof(int64), compare_xids);
	for (int i = 0; i < rounds->unclaimed_count; i++)
	{
		if (bsearch(&rounds->unclaimed[i].xid, claimed, count, sizeof(int64), compare_xids) == NULL)
			rounds->unclaimed[kept++] = rounds->unclaimed[i];
	}
	rounds->unclaimed_count = kept;
}

TimestampTz
rounds_load(Rounds *rounds, const char *address)
{
	MemoryContext caller = CurrentMemoryContext;
	List *recorded = NIL;
	StringInfoData claimed;
	TimestampTz doubt_since;
	Rows rows;

	initStringInfo(&claimed);
	worker_begin();
	MemoryContextSwitchTo(caller);

	/*
	 * Rounds that were not handed over may have been in flight until the last sender went.  The
	 * write is durable, so that a standby has these rounds too before we act on them.
	 */
	rows = catalog_query("INSERT INTO gcsink.outbox_destinations AS d (id, server, address)"
						 " VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE"
						 " SET handed_over = false, doubt_since = CASE WHEN d.doubt_since > $4"
						 "	OR (NOT d.handed_over"
						 "		AND EXISTS (SELECT FROM gcsink.rounds WHERE destination = $1))"
						 "	THEN $4 ELSE d.doubt_since END"
						 " RETURNING last_round, last_stamp, doubt_since",
						 PARAM_INT(rounds->destination), param_name(NameStr(my_job->name)),
						 param_text(address), PARAM_TIME(my_job->last_exit));
	rounds->last_number = rows_int(rows, 0, "last_round");
	rounds->last_stamp = rows_int(rows, 0, "last_stamp");
	doubt_since = rows_int(rows, 0, "doubt_since");

	rows = catalog_query("SELECT number, stamp, xids FROM gcsink.rounds WHERE destination = $1"
						 " ORDER BY number",
						 PARAM_INT(rounds->destination));
	for (int i = 0; i < rows.count; i++)
	{
		int count;
		int64 *xids = rows_int_array(rows, i, "xids", &count);
		Round *round = new_round(rows_int(rows, i, "number"), rows_int(rows, i, "stamp"), count);

		memcpy(round->xids, xids, sizeof(int64) * count);
		appendBinaryStringInfoNT(&claimed, (char *) xids, (int) sizeof(int64) * count);
		recorded = lappend(recorded, round);
	}
	worker_commit(true);

	forget_claimed(rounds, (int64 *) claimed.data, claimed.len / sizeof(int64));
	keep_rounds(rounds, recorded);
	return doubt_since;
}

/* This need not be durable: if it is lost, the next sender waits as after a crash. */
void
rounds_hand_over(const Rounds *rounds, TimestampTz doubt_since)
{
	worker_begin();
	catalog_query("UPDATE gcsink.outbox_destinations SET handed_over = true, doubt_since = $2"
				  " WHERE id = $1",
				  PARAM_INT(rounds->destination), PARAM_TIME(doubt_since));
	worker_commit(false);
}

/* Whoever waited for another's lock stored its last chunk after that one had committed. */
static int
compare_positions(const void *a, const void *b)
{
	const Unclaimed *one = a;
	const Unclaimed *other = b;

	return (one->position > other->position) - (one->position < other->position);
}

void
rounds_claim(Rounds *rounds)
{
	TimestampTz stamp = Max(rounds->last_stamp, GetCurrentTimestamp());
	const Unclaimed *unclaimed = rounds->unclaimed;

	/* From the WAL, so that no number comes again even if the server is dropped and made anew. */
	int64 number = Max(rounds->last_number, (int64) GetXLogInsertRecPtr());
	List *recorded = NIL;
	ListCell *cell;

	qsort(rounds->unclaimed, rounds->unclaimed_count, sizeof(Unclaimed), compare_positions);
	for (int first = 0, count; first < rounds->unclaimed_count; first += count)
	{
		int64 bytes = 0;
		Round *round;

		for (count = 0; first + count < rounds->unclaimed_count && count < ROUND_TRANSACTIONS &&
						bytes < ROUND_BYTES;
			 count++)
			bytes += unclaimed[first + count].bytes;
		round = new_round(++number, stamp, count);
		for (int i = 0; i < count; i++)
			round->xids[i] = unclaimed[first + i].xid;
		recorded = lappend(recorded, round);
	}

	worker_begin();
	foreach (cell, recorded)
	{
		Round *round = lfirst(cell);

		catalog_query("INSERT INTO gcsink.rounds (destination, number, stamp, xids)"
					  " VALUES ($1, $2, $3, $4)",
					  PARAM_INT(rounds->destination), PARAM_INT(round->number), PARAM_TIME(stamp),
					  param_int_array(round->xids, round->count));
	}
	CRASH_POINT("before_round");
	worker_commit(true);
	CRASH_POINT("after_round");

	keep_rounds(rounds, recorded);
	rounds->unclaimed_count = 0;
}

static int64
delete_chunks(int64 destination, const Round *round, bool has_rejections)
{
	Stamp stamp = {round->stamp, round->number, 0};
	int64 bytes = 0;

	for (int i = 0; i < round->count; i++)
	{
		OutboxScan *scan =
			outbox_scan_destination(destination, round->xids[i], 0, GetActiveSnapshot());
		Chunk chunk;

		while (outbox_next(scan, &chunk))
		{
			if (has_rejections)
				retry_supersede(&chunk, scan, stamp);
			stamp.ordinal += chunk.row_count;
			bytes += chunk.byte_count;
			outbox_delete(scan);
		}
		outbox_end(scan);
	}
	return bytes;
}

/* This need not be durable: if it is lost, the round is replayed. */
int64
rounds_finish_oldest(Rounds *rounds, Writer *writer, int64 backlog_bytes)
{
	Round *round = linitial(rounds->open);
	int64 bytes = backlog_bytes;
	bool has_rejections;
	Rows rows;

	worker_begin();
	rows = catalog_query(
		"WITH done AS (DELETE FROM gcsink.rounds WHERE destination = $1 AND number = $2)"
		" UPDATE gcsink.outbox_destinations SET last_round = $2, last_stamp = $3 WHERE id = $1"
		" RETURNING EXISTS (SELECT FROM gcsink.rejections"
		"	WHERE writer = $1 AND key_hash IS NOT NULL AND NOT superseded) AS has_rejections",
		PARAM_INT(rounds->destination), PARAM_INT(round->number), PARAM_TIME(round->stamp));
	has_rejections = rows_bool(rows, 0, "has_rejections");
	writer_save(writer);
	if (has_rejections || backlog_bytes < TRUNCATE_BYTES || list_length(rounds->open) > 1 ||
		rounds->unclaimed_count > 0 ||
		!outbox_try_truncate(rounds->destination, round->xids, round->count))
		bytes = delete_chunks(rounds->destination, round, has_rejections);
	CRASH_POINT("before_round_end");
	worker_commit(false);
	CRASH_POINT("after_round_end");

	rounds->open = list_delete_first(rounds->open);
	return bytes;
}
