/*
 * setup.h
 *	  How Sink.check_setup reports what it finds.
 */
#ifndef GCSINK_SETUP_H
#define GCSINK_SETUP_H

#include "nodes/execnodes.h"

#include "sinks/sink.h"

/* Names the table that is probed, and the remote schema if the server names none. */
#define SETUP_PROBE_NAME "gcsink_check_setup"

struct SetupReport
{
	ReturnSetInfo *result;
	const char *server;	  /* NULL while the host is checked */
	const char *stage;	  /* the check that an error would fail */
	List *options_in_use; /* each distinct option of the server, its tables and its subscriptions */
};

/* Adds a row.  The fix is shown only if the check has failed. */
extern void setup_report(SetupReport *report, const char *check, bool ok, const char *detail,
						 const char *fix);

/* The same for a call that has failed.  With no fix, the status suggests one. */
extern void setup_report_failure(SetupReport *report, const char *check, const Status *status,
								 const char *fix);

/* Both are lists of the names of IAM permissions, as String nodes. */
extern void setup_report_rights(SetupReport *report, const char *check, List *needed, List *held,
								const char *fix);

#endif
