/*
 * subscription.h
 *	  A subscription's settings and recorded progress.
 */
#ifndef GCSINK_SUBSCRIPTION_H
#define GCSINK_SUBSCRIPTION_H

#include "access/xlogdefs.h"

#include "sinks/destination.h"

/* How far the stream has been delivered. */
typedef struct StreamPosition
{
	XLogRecPtr end_lsn; /* every transaction that committed before this */
	Stamp last;			/* and, of the next, the changes up to this one */
} StreamPosition;

typedef struct Subscription
{
	int32 id;
	const char *name;
	const char *publication;
	const char *server;
	Oid owner;

	bool enabled;
	bool needs_slot;
	const char *slot_name;
	const char *slot_problem; /* why changes are missing from the slot, or NULL */
	bool had_requests_in_flight;
	StreamPosition position;
} Subscription;

/* NULL if there is none. */
extern Subscription *subscription_find(const char *name);

/* The same, but raises. */
extern Subscription *subscription_get(const char *name);

/*
 * For functions that take a subscription, a server, or NULL for all: the names of the subscriptions
 * that are meant.  Raises if nothing has the name.
 */
extern List *subscriptions_named(const char *name);

/* Raises unless it exists and the current user may act for its owner. */
extern Subscription *subscription_require(const char *name);

/* Raises unless the owner may use the server. */
extern Connection *subscription_connection(const Subscription *subscription);

/* The subscription's, under those of one table and its default name, unless that is InvalidOid. */
extern List *subscription_options(const Subscription *subscription, const Sink *sink, Oid relation);

extern void subscription_report_lost(const Subscription *subscription, int level);
extern gcsink_noreturn void subscription_report_stranger(const Subscription *subscription,
														 Oid relation);

#endif
