/*
 * privileges.h
 *	  Rules of privilege and secrecy that neither a validator nor a GRANT can enforce.
 */
#ifndef GCSINK_PRIVILEGES_H
#define GCSINK_PRIVILEGES_H

#include "foreign/foreign.h"

#include "delivery/trouble.h"

extern void privileges_register_hook(void);

/* Raises unless the user may change the options of this server, which is as it was before. */
extern void privileges_check_server_change(const ForeignServer *server);

/* A subscription's error as the user may see it: without its text, if that may quote a row. */
extern const char *privileges_shown_error(const char *subscription, int sqlstate,
										  const char *message);

/* The same for the trouble of writes that are all one role's or, with InvalidOid, several roles'.
 */
extern void privileges_screen_trouble(Trouble *trouble, Oid writer);

#endif
