/*
 * checks.h
 *	  What a table must be like for its changes to be delivered.
 */
#ifndef GCSINK_CHECKS_H
#define GCSINK_CHECKS_H

#include "cdc/shape.h"
#include "cdc/source.h"
#include "cdc/subscription.h"

/* Do rows stay in the destination after the source has deleted them? */
extern bool check_keeps_rows(const Shape *shape, const Source *source);

/* May the role read every row?  False if the table has been dropped. */
extern bool check_can_read(Oid relation, Oid role);

/* Another table of the subscription that goes to this address, or InvalidOid. */
extern Oid check_find_sharer(const Subscription *subscription, Oid relation, const char *address,
							 bool only_attached);

/* These raise, with the fix. */
extern void check_may_remove_extra(const Subscription *subscription, Oid relation); /* or all */
extern void check_partition(Relation partition, const Source *source, const Shape *shape,
							const Destination *destination, bool warn);
extern void check_table(const Subscription *subscription, Oid relation,
						const Destination *destination);

#endif
