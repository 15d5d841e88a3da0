/*
 * await.h
 *	  Waiting until a subscription has delivered what has been committed.
 */
#ifndef GCSINK_AWAIT_H
#define GCSINK_AWAIT_H

#include "delivery/poll.h"

/* Returns the position that a subscription must reach to have delivered every commit so far. */
extern XLogRecPtr await_flush_commits(void);

/* False if the time is up.  Resets the current memory context. */
extern bool await_subscription(Wait *wait, const char *name);

/* As gcsink.wait_for_delivery() does, except that other tables may be stopped. */
extern void await_table(const char *subscription, Oid relation);

#endif
