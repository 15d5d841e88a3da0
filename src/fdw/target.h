/*
 * target.h
 *	  A foreign table, opened for one statement.
 */
#ifndef GCSINK_TARGET_H
#define GCSINK_TARGET_H

#include "executor/tuptable.h"

#include "change/datum.h"
#include "sinks/destination.h"

/* The number of a last column that holds the key and is no column of the relation. */
#define HIDDEN_KEY InvalidAttrNumber

typedef struct Target
{
	Oid relation;
	Oid role;
	Connection *connection;
	TableDesc *table;
	Codec **codecs;
	Bytes description;
	Destination *destination;
	int64 id; /* destination_id() */
	bool facts_are_fresh;
} Target;

/* The table's options followed by its server's.  Needs no user mapping. */
extern List *target_options(Oid relation);

/* Is this option, which is "updatable" or the like, in force? */
extern bool target_allows(Oid relation, const char *option);

/* A role of InvalidOid is the current user.  Calls no service. */
extern Target *target_open(Relation relation, Oid role);
extern Target *target_open_through(Connection *connection, Relation relation, Oid role);

/* From a description that has been through table_apply_options().  It has no codecs. */
extern Target *target_create(Connection *connection, Oid role, Oid relation, TableDesc *table);

/* Readies it for encoding, from what is remembered of the remote table if anything is. */
extern void target_prepare(Target *target);

/* Asks the service again.  False if that has been done for this statement already. */
extern bool target_refresh(Target *target);

/* For a sender: keeps what it has learnt for sessions to come. */
extern void target_remember(const Connection *connection, Bytes description, Bytes facts);

#define target_has_key(target) ((target)->destination->mode != WRITE_APPEND)

/* Raises unless its rows can be changed once they are written.  action is "update", or the like. */
extern void target_require_key(const Target *target, const char *action);

#endif
