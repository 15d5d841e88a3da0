/*
 * rounds.h
 *	  The record of which transactions of one destination may have been sent, and in what order.
 */
#ifndef GCSINK_ROUNDS_H
#define GCSINK_ROUNDS_H

#include "delivery/writer.h"
#include "fdw/outbox.h"

typedef struct Round
{
	int64 number;
	TimestampTz stamp;
	uint64 mark; /* of the writer, once all of the round has been put */
	bool has_sent_receipts;
	int count;
	int64 xids[FLEXIBLE_ARRAY_MEMBER];
} Round;

typedef struct Rounds
{
	MemoryContext context;
	int64 destination;
	List *open; /* of Round, oldest first */
	int64 last_number;
	TimestampTz last_stamp;

	/* Committed, and not yet in a round. */
	struct Unclaimed *unclaimed;
	int unclaimed_count;
	int unclaimed_capacity;
} Rounds;

extern void rounds_init(Rounds *rounds, MemoryContext context, int64 destination);

/* Each committed chunk must be shown once, those of one transaction together. */
extern void rounds_add_chunk(Rounds *rounds, const Chunk *chunk);

/* Takes over the rounds that an earlier sender left.  Returns WriterSpec.doubt_since. */
extern TimestampTz rounds_load(Rounds *rounds, const char *address);

/* For a sender that will send no more: tells the next one just what is in doubt. */
extern void rounds_hand_over(const Rounds *rounds, TimestampTz doubt_since);

/* Durably puts every unclaimed transaction in a round. */
extern void rounds_claim(Rounds *rounds);

/* Deletes the oldest round and its chunks, and saves the writer.  Returns their share of bytes. */
extern int64 rounds_finish_oldest(Rounds *rounds, Writer *writer, int64 backlog_bytes);

#endif
