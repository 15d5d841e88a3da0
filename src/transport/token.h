/*
 * token.h
 *	  Access tokens, for gRPC and REST alike.
 */
#ifndef GCSINK_TOKEN_H
#define GCSINK_TOKEN_H

#include "nodes/pg_list.h"

#include "transport/endpoint.h"

/* What a call carries. */
typedef struct Authorization
{
	const char *token;
	const char *quota_project_id; /* or NULL */
	uint64 serial;				  /* tells this token from all others that the process has had */
} Authorization;

/* A valid token, cached per process and renewed before it expires.  Raises if there is none. */
extern Authorization authorization_get(const Credentials *credentials);

/* Would authorization_get() answer without calling anybody? */
extern bool authorization_is_ready(const Credentials *credentials);

/* As HTTP header lines. */
extern List *authorization_headers(const Authorization *authorization);

/* The service refused the token, so the next call needs another.  Never raises. */
extern void authorization_refused(const Authorization *authorization);

/* The project that the credentials belong to, or NULL if they name none. */
extern char *credentials_project_id(const Credentials *credentials);

/*
 * Checks the text of a credentials file without using it, and raises if it is unusable.  Unless
 * privileged, it must be a service_account or authorized_user file that names only Google's own
 * token URL, since any other can make the server read files or call arbitrary hosts.
 */
extern void credentials_check_json(const char *json, bool privileged);

/* Would that check refuse this usable text unless privileged? */
extern bool credentials_json_is_privileged(const char *json);

#endif
