/*
 * outbox.h
 *	  The table in which writes wait for delivery.
 *
 * A write is stored there by the transaction that makes it, so MVCC gives savepoints, two-phase
 * commit and crash safety.  The table is reached without SQL, since every statement uses it.
 */
#ifndef GCSINK_OUTBOX_H
#define GCSINK_OUTBOX_H

#include "access/stratnum.h"
#include "access/xlogdefs.h"
#include "utils/snapshot.h"

#include "bytes.h"

/* One row of gcsink.outbox.  Its frame is a table description and then changes. */
typedef struct Chunk
{
	int64 destination;
	int64 xid;			 /* with its epoch */
	int32 sequence;		 /* orders the chunks of one transaction */
	XLogRecPtr position; /* when it was stored; a transaction's last one orders it among others */
	const char *server;
	Oid role;
	int32 row_count;
	int32 byte_count;
} Chunk;

typedef struct OutboxScan OutboxScan;

/* Names a remote table as reached through one server of this database, whose OID pg_upgrade keeps.
 */
extern int64 destination_id(const char *server, const char *address);

/* Fills in xid, position and byte_count itself. */
extern void outbox_insert(Chunk *chunk, const char *address, Bytes frame);

/* A destination's chunks by transaction and sequence, from a sequence on.  An xid of 0 is any. */
extern OutboxScan *outbox_scan_destination(int64 destination, int64 xid, int32 sequence,
										   Snapshot snapshot);

/* A server's chunks by transaction, for the transactions that compare so with xid. */
extern OutboxScan *outbox_scan_server(const char *server, StrategyNumber strategy, int64 xid,
									  Snapshot snapshot);

extern bool outbox_next(OutboxScan *scan, Chunk *chunk);

/* These act on the chunk last returned. */
extern char *outbox_address(OutboxScan *scan);
extern Bytes outbox_frame(OutboxScan *scan); /* a copy */
extern void outbox_delete(OutboxScan *scan);

extern void outbox_end(OutboxScan *scan);

/*
 * For a worker.  Empties the table if it has no chunks but the destination's of these transactions,
 * nobody is using it, and VACUUM could truncate it too.  If it says that it has, others wait for
 * the commit.
 */
extern bool outbox_try_truncate(int64 destination, const int64 *xids, int count);

/* Has the server any chunk, even of a transaction that is still open or prepared? */
extern bool outbox_holds_server(const char *server);

#endif
