/*
 * token.c
 *	  Keeps each process's access tokens, and renews them in time.
 *
 * A token is filed under the text of its credentials, and a key file is read again for every call.
 * That takes microseconds, and a replaced key or a changed option then needs no invalidation.
 */
#include "postgres.h"

#include "lib/ilist.h"
#include "utils/memutils.h"

#include "transport/auth/fetch.h"
#include "transport/wait.h"

/* As in Google's clients; just inside the time at which the metadata server has a new token. */
#define RENEWAL_MARGIN_MS (INT64CONST(225) * 1000)
#define MAX_RENEWAL_PAUSE_MS (INT64CONST(30) * 1000)

typedef struct CachedToken
{
	dlist_node node;
	MemoryContext context;
	Bytes identity;
	Authorization authorization; /* with the file's quota project, which options can override */
	int64 renew_at;
	int64 expires_at;
} CachedToken;

static dlist_head tokens = DLIST_STATIC_INIT(tokens);

static void
append_identity_part(StringInfo identity, const char *part, size_t length)
{
	appendStringInfo(identity, "%d:", part != NULL ? (int) length : -1);
	if (part != NULL)
		appendBinaryStringInfo(identity, part, (int) length);
}

/* All that decides which token is issued. */
static Bytes
identity_of(const Credentials *credentials, const CredentialsFile *file)
{
	const char *options[] = {credentials->impersonate, credentials->ca_file};
	StringInfoData identity;

	initStringInfo(&identity);
	append_identity_part(&identity, file->text.data, file->text.len);
	for (size_t i = 0; i < lengthof(options); i++)
		append_identity_part(&identity, options[i], options[i] != NULL ? strlen(options[i]) : 0);
	return bytes_of_buffer(&identity);
}

static void
drop_token(CachedToken *cached)
{
	dlist_delete(&cached->node);
	MemoryContextDelete(cached->context);
}

/* Drops expired tokens on the way, so that those of replaced keys do not pile up. */
static CachedToken *
find_valid_token(Bytes identity)
{
	int64 now = transport_clock_ms();
	dlist_mutable_iter iter;

	dlist_foreach_modify (iter, &tokens)
	{
		CachedToken *cached = dlist_container(CachedToken, node, iter.cur);

		if (now >= cached->expires_at)
			drop_token(cached);
		else if (bytes_equal(cached->identity, identity))
			return cached;
	}
	return NULL;
}

static Authorization
copy_authorization(Authorization authorization)
{
	authorization.token = pstrdup(authorization.token);
	if (authorization.quota_project_id != NULL)
		authorization.quota_project_id = pstrdup(authorization.quota_project_id);
	return authorization;
}

static CachedToken *
store_token(Bytes identity, Authorization authorization, int64 asked_at, int64 lifetime_ms)
{
	static uint64 last_serial;
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink token", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	CachedToken *cached = palloc(sizeof(CachedToken));

	cached->context = context;
	cached->identity = bytes_copy(identity);
	cached->authorization = copy_authorization(authorization);
	cached->authorization.serial = ++last_serial;
	cached->expires_at = asked_at + lifetime_ms;
	cached->renew_at = cached->expires_at - Min(RENEWAL_MARGIN_MS, lifetime_ms / 2);
	MemoryContextSwitchTo(caller);

	MemoryContextSetParent(context, TopMemoryContext);
	dlist_push_head(&tokens, &cached->node);
	return cached;
}

static bool
fetch_token(const Credentials *credentials, const CredentialsFile *file, TokenFetch *fetch)
{
	if (!(file->type != NULL ? file->type->fetch(file, fetch) : metadata_fetch_token(fetch)))
		return false;
	return credentials->impersonate == NULL ||
		   impersonate(fetch,
					   (Impersonation){.url = impersonation_url(credentials->impersonate),
									   .quota_project_id = credentials_file_quota_project(file)});
}

static CachedToken *
renew_token(const Credentials *credentials, CredentialsFile *file, Bytes identity)
{
	TokenFetch fetch = {.ca_file = credentials->ca_file};
	int64 asked_at = transport_clock_ms();
	Authorization issued = {0};
	CachedToken *old;
	bool fetched;
	int64 now;

	credentials_parse(file);
	issued.quota_project_id = credentials_file_quota_project(file);
	fetched = fetch_token(credentials, file, &fetch);

	/* Only now, since the old token may have expired while we waited. */
	old = find_valid_token(identity);
	if (fetched)
	{
		if (old != NULL)
			drop_token(old);
		issued.token = fetch.token;
		return store_token(identity, issued, asked_at, fetch.lifetime_ms);
	}
	if (old == NULL)
		fetch_raise(&fetch, "obtain an access token for Google Cloud");

	ereport(LOG, errcode(fetch.sqlstate),
			errmsg("could not renew an access token for Google Cloud, so the old one stays in use"),
			errdetail_internal("%s", fetch.detail), errhidestmt(true));
	now = transport_clock_ms();
	old->renew_at = now + Min(MAX_RENEWAL_PAUSE_MS, (old->expires_at - now) / 2);
	return old;
}

Authorization
authorization_get(const Credentials *credentials)
{
	MemoryContext scratch =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink credentials", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	CredentialsFile file = credentials_find(credentials);
	Bytes identity = identity_of(credentials, &file);
	CachedToken *cached = find_valid_token(identity);
	Authorization result;

	if (cached == NULL || transport_clock_ms() >= cached->renew_at)
		cached = renew_token(credentials, &file, identity);
	result = cached->authorization;
	result.quota_project_id = credentials_quota_project(credentials, result.quota_project_id);

	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return copy_authorization(result);
}

bool
authorization_is_ready(const Credentials *credentials)
{
	CredentialsFile file = credentials_find(credentials);
	CachedToken *cached = find_valid_token(identity_of(credentials, &file));

	return cached != NULL && transport_clock_ms() < cached->renew_at;
}

List *
authorization_headers(const Authorization *authorization)
{
	List *headers = list_make1(psprintf("Authorization: Bearer %s", authorization->token));

	if (authorization->quota_project_id != NULL)
		headers =
			lappend(headers, psprintf("X-Goog-User-Project: %s", authorization->quota_project_id));
	return headers;
}

void
authorization_refused(const Authorization *authorization)
{
	dlist_mutable_iter iter;

	dlist_foreach_modify (iter, &tokens)
	{
		CachedToken *cached = dlist_container(CachedToken, node, iter.cur);

		if (cached->authorization.serial == authorization->serial)
			drop_token(cached);
	}
}
