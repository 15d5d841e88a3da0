/*
 * trouble.h
 *	  Why delivery is held up, in a form that fits shared memory.
 */
#ifndef GCSINK_TROUBLE_H
#define GCSINK_TROUBLE_H

#include "datatype/timestamp.h"

typedef struct Trouble
{
	TimestampTz since; /* 0 if there is none */
	int sqlstate;
	bool is_final;		/* the retries have run out */
	char message[1024]; /* with the cause and, where known, the fix */
} Trouble;

/*
 * These keep since, if it is set, and say whether the message is new.  detail and hint may be
 * NULL.
 */
extern bool trouble_set(Trouble *trouble, int sqlstate, const char *message, const char *detail,
						const char *hint);
extern bool trouble_set_error(Trouble *trouble, const ErrorData *error);

/* Has it lasted too long to be a single lost packet? */
extern bool trouble_persists(const Trouble *trouble);

/* Is it of a kind that goes on until somebody changes something? */
extern bool trouble_needs_help(const Trouble *trouble);

/* A subscription's error as the user may see it: without its text, if that may quote a row. */
extern const char *trouble_shown_error(const char *subscription, int sqlstate, const char *message);

/* The same for writes that are all one role's or, with InvalidOid, several roles'. */
extern void trouble_screen(Trouble *trouble, Oid writer);

#endif
