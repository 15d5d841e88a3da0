/*
 * reader.h
 *	  Reading a foreign table as a local one would be read.
 */
#ifndef GCSINK_READER_H
#define GCSINK_READER_H

#include "fdw/target.h"

typedef struct ReadSpec
{
	ScanSpec scan; /* but for its keys */
	bool by_key;
	List *keys;		/* of rows (Value *) with their key columns set; any may repeat or be invalid */
	bool only_keys; /* a sink that cannot look up the keys gives other rows too, unless this is set
					 */
	bool only_own;	/* the service is not asked, as if it had no rows */
	bool for_update;
	CommandId before; /* the transaction's writes show if they are of an earlier command */
} ReadSpec;

typedef struct Reader Reader;

/* Waits until other transactions' committed writes have arrived.  Raises if that is held up. */
extern void await_committed_writes(const Target *target);

/* Its memory is a child of the current context.  NULL if a summary cannot be had. */
extern Reader *reader_begin(const Target *target, const ReadSpec *spec);

/* The row is valid until the next call, and may point into the current memory context. */
extern bool reader_next(Reader *reader, Value *row);

/* Has the transaction written or removed any of the wanted rows? */
extern bool reader_has_own_writes(const Reader *reader);

/* As Sink.scan_estimate. */
extern double reader_estimate(Reader *reader);

extern void reader_end(Reader *reader);

#endif
