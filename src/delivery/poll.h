/*
 * poll.h
 *	  What a session does while it waits for delivery.
 */
#ifndef GCSINK_POLL_H
#define GCSINK_POLL_H

#include "access/xlogdefs.h"
#include "datatype/timestamp.h"

#include "compat.h"

typedef struct Wait
{
	XLogRecPtr position; /* of the last commit that counts */
	Oid relation;		 /* if it is valid, other tables may be stopped */
	TimestampTz deadline;
	TimestampTz last_inspection;
	TimestampTz last_report;
	int polls;
} Wait;

/* Sleeps a little.  False if the time is up. */
extern bool poll_pause(Wait *wait);

/* True at most once in each interval. */
extern bool poll_is_due(TimestampTz *last, int interval_ms);

/* A NOTICE, every few seconds.  error may be NULL. */
extern void poll_report_progress(Wait *wait, const char *name, const char *error,
								 const char *progress);
extern gcsink_noreturn void poll_report_failure(const char *name, int sqlstate,
												const char *message);

#endif
