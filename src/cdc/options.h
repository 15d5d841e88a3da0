/*
 * options.h
 *	  The options of a subscription that name tables and columns.
 */
#ifndef GCSINK_CDC_OPTIONS_H
#define GCSINK_CDC_OPTIONS_H

#include "cdc/shape.h"
#include "cdc/subscription.h"

/* Raises unless those of the subscription or, if it is given, of one table are valid. */
extern void options_check(const Subscription *subscription, Oid relation);

/* Warns of options that name no table or column, which is most likely a slip. */
extern void options_check_targets(const Subscription *subscription, Oid relation);

/* Has the table's options name its renamed columns anew.  Says whether that changed any. */
extern bool options_follow_renames(const Subscription *subscription, const Connection *connection,
								   Oid relation, const TableSetup *setup, const TableDesc *now);

#endif
