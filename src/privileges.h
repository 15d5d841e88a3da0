/*
 * privileges.h
 *	  Rules of privilege and secrecy that neither a validator nor a GRANT can enforce.
 */
#ifndef GCSINK_PRIVILEGES_H
#define GCSINK_PRIVILEGES_H

#include "foreign/foreign.h"

extern void privileges_register_hook(void);

/* Raises unless the user may change the options of this server, which is as it was before. */
extern void privileges_check_server_change(const ForeignServer *server);

#endif
