/*
 * status.h
 *	  What outbox senders tell sessions, through shared memory.
 */
#ifndef GCSINK_FDW_STATUS_H
#define GCSINK_FDW_STATUS_H

#include "delivery/trouble.h"

typedef struct DestinationStatus
{
	int64 backlog_bytes;
	Trouble trouble;
	uint64 failed_wakeups; /* an attempt that began after this many wake-ups raised the trouble */
	Oid role;			   /* that wrote the backlog; InvalidOid if several did */
} DestinationStatus;

extern Size status_shmem_size(void);
extern void status_shmem_init(void);

/* The trouble is the destination's own, or else its sender's, as the user may see it. */
extern void status_inspect(const char *server, int64 destination, DestinationStatus *status);

/* The bytes that wait for a destination of that status, even if its sender cannot start. */
extern int64 status_backlog(const DestinationStatus *status, int64 destination);

/* For a sender.  It is withdrawn when the sender exits. */
extern void status_publish(int64 destination, const DestinationStatus *status);

/* A session that waits for a transaction keeps saying so, or staged rows would bide their time. */
extern void status_await(const char *server, int64 destination, int64 xid);

/* For a sender: a transaction that has been waited for since it last asked, or 0. */
extern int64 status_take_awaited(int64 destination);

/* A session that is about to commit asks to hear of so many destinations.  An xid of 0 cancels. */
extern void status_expect_receipts(int64 xid, int count);
extern bool status_has_all_receipts(void);

/* One destination has received these transactions.  Sorts xids. */
extern void status_send_receipts(int64 *xids, int count);

/* For qsort() and bsearch(). */
extern int compare_xids(const void *a, const void *b);

#endif
