/*
 * decoder.h
 *	  The worker that holds a subscription's slot, as its sender sees it.
 */
#ifndef GCSINK_DECODER_H
#define GCSINK_DECODER_H

#include "access/xlogdefs.h"

#include "bytes.h"

/*
 * Starts it, to end with this process.  With an invalid start it makes the slot anew.  Its first
 * record is a PROGRESS, and so is its last before each pause.
 */
extern void decoder_start(const char *slot_name, const char *publication, Oid owner,
						  XLogRecPtr start);

/* A frame, valid until the next call; false if none is ready.  Exits if the decoder has gone. */
extern bool decoder_receive(Bytes *frame);

/* Lets the slot move on.  The position must be durably recorded. */
extern void decoder_confirm(XLogRecPtr position);

#endif
