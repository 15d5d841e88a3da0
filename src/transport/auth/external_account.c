/*
 * external_account.c
 *	  Workload identity federation: another provider's token is traded for Google's.
 */
#include "postgres.h"

#include "transport/auth/fetch.h"
#include "transport/file.h"

#define SOURCE_HINT "Use credentials whose \"credential_source\" is a file or a URL."
#define PROVIDER_HINT "Check \"credential_source\" in the credentials, and the identity provider."

typedef struct ExternalAccount
{
	const char *audience;
	const char *subject_token_type;
	const char *token_url;
	const char *user_project;

	/* Where the subject token is: in a file, or else at a URL. */
	const char *path;
	HttpRequest request;
	const char *json_field; /* NULL if the token is the whole text */

	Impersonation impersonation; /* url is NULL if there is none */
} ExternalAccount;

static List *
read_source_headers(const CredentialsFile *source)
{
	json_t *object = json_object_get(source->json, "headers");
	List *headers = NIL;

	for (void *item = json_object_iter(object); item != NULL;
		 item = json_object_iter_next(object, item))
	{
		const char *name = json_object_iter_key(item);
		const char *value = json_string_value(json_object_iter_value(item));

		if (value == NULL || !is_header_text(name) || !is_header_text(value))
			credentials_refuse(source, "Field \"headers\" holds an invalid HTTP header.", NULL);
		headers = lappend(headers, psprintf("%s: %s", name, value));
	}
	return headers;
}

static const char *
read_source_format(const CredentialsFile *source)
{
	CredentialsFile format = {.origin = source->origin,
							  .json = json_object_get(source->json, "format")};
	const char *type = json_member_text(format.json, "type");

	if (type == NULL || strcmp(type, "text") == 0)
		return NULL;
	if (strcmp(type, "json") != 0)
		credentials_refuse(source, "The type of field \"format\" is neither text nor json.", NULL);
	return credentials_require(&format, "subject_token_field_name");
}

static void
read_source(const CredentialsFile *file, ExternalAccount *account)
{
	CredentialsFile source = {.origin = file->origin,
							  .json = json_object_get(file->json, "credential_source")};
	const char *url = json_member_text(source.json, "url");

	if (json_object_get(source.json, "executable") != NULL)
		credentials_refuse(file, "They ask for a program to be run, which gcsink never does.",
						   SOURCE_HINT);
	if (json_object_get(source.json, "environment_id") != NULL)
		credentials_refuse(file, "Federation with an AWS role is not supported.", SOURCE_HINT);

	account->json_field = read_source_format(&source);
	account->path = json_member_text(source.json, "file");
	if (account->path != NULL)
		return;
	if (url == NULL || url_origin(url) == NULL)
		credentials_refuse(file, "Field \"credential_source\" names no file or HTTP URL.",
						   SOURCE_HINT);

	/* Other clouds' metadata servers speak plain HTTP, as Google's does. */
	account->request = (HttpRequest){.method = "GET",
									 .url = url,
									 .headers = read_source_headers(&source),
									 .local = !url_is_https(url)};
}

static void
read_impersonation(const CredentialsFile *file, Impersonation *impersonation)
{
	const char *url_field = "service_account_impersonation_url";
	const json_t *lifetime = json_object_get(
		json_object_get(file->json, "service_account_impersonation"), "token_lifetime_seconds");

	if (json_member_text(file->json, url_field) != NULL)
		impersonation->url = credentials_url(file, url_field, NULL);
	if (lifetime == NULL)
		return;
	if (json_integer_value(lifetime) < 600 || json_integer_value(lifetime) > 43200)
		credentials_refuse(
			file, "Field \"token_lifetime_seconds\" is not a number from 600 to 43200.", NULL);
	impersonation->lifetime_seconds = (int) json_integer_value(lifetime);
}

static ExternalAccount
read_account(const CredentialsFile *file)
{
	ExternalAccount account = {0};

	read_source(file, &account);
	read_impersonation(file, &account.impersonation);
	account.audience = credentials_require(file, "audience");
	account.subject_token_type = credentials_require(file, "subject_token_type");
	account.token_url = credentials_url(file, "token_url", "https://sts.googleapis.com/v1/token");
	account.user_project = json_member_text(file->json, "workforce_pool_user_project");
	if (json_member_text(file->json, "client_id") != NULL)
		credentials_refuse(file, "Authenticating as an OAuth client is not supported.",
						   "Use credentials without field \"client_id\".");
	return account;
}

static const char *
trimmed(Bytes text)
{
	text = bytes_trim(text);
	return text.len > 0 ? pnstrdup(text.data, text.len) : NULL;
}

/* Providers replace their tokens as they expire, so this is done at every renewal. */
static bool
get_subject_token(const ExternalAccount *account, TokenFetch *fetch, const char **token)
{
	Bytes text;

	if (account->path == NULL)
	{
		if (!fetch_call(fetch, account->request, PROVIDER_HINT, &text))
			return false;
	}
	else if (!small_file_read(account->path, &text))
	{
		const char *reason = strerror(errno);

		return fetch_failed(fetch,
							psprintf("Could not read subject token file \"%s\": %s.",
									 remote_text(bytes_of_string(account->path)), reason),
							SMALL_FILE_HINT);
	}

	*token = account->json_field != NULL ? json_member_text(fetch_parse(text), account->json_field)
										 : trimmed(text);
	return *token != NULL ||
		   fetch_failed(fetch, "The credential source holds no subject token in the stated format.",
						PROVIDER_HINT);
}

static void
check_external(const CredentialsFile *file)
{
	(void) read_account(file);
}

static bool
fetch_external(const CredentialsFile *file, TokenFetch *fetch)
{
	ExternalAccount account = read_account(file);
	const char *subject_token = NULL;
	StringInfoData form;

	if (!get_subject_token(&account, fetch, &subject_token))
		return false;

	initStringInfo(&form);
	form_add(&form, "grant_type", "urn:ietf:params:oauth:grant-type:token-exchange");
	form_add(&form, "requested_token_type", "urn:ietf:params:oauth:token-type:access_token");
	form_add(&form, "audience", account.audience);
	form_add(&form, "scope", CLOUD_PLATFORM_SCOPE);
	form_add(&form, "subject_token_type", account.subject_token_type);
	form_add_secret(fetch, &form, "subject_token", subject_token);
	if (account.user_project != NULL)
		form_add(
			&form, "options",
			json_serialize(json_own(json_pack("{ss}", "userProject", account.user_project))).data);

	if (!fetch_oauth_token(fetch, form_request(account.token_url, &form),
						   "Check that the subject token is current, and that the identity pool's "
						   "provider accepts its issuer and audience."))
		return false;
	return account.impersonation.url == NULL || impersonate(fetch, account.impersonation);
}

const CredentialsType external_account_type = {.name = "external_account",
											   .privileged = true,
											   .check = check_external,
											   .fetch = fetch_external};
