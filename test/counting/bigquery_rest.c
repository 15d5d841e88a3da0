/* BigQuery's REST API: every dataset exists, tables are remembered, and queries find the stock. */
#include <stdio.h>
#include <string.h>

#include "counting.h"

#define LOCATION "US"
#define MAX_PATH 4096

/* The parts of /bigquery/v2/projects/PROJECT/COLLECTION/ID/tables/TABLE. Absent ones are empty. */
typedef struct Route
{
	char project[MAX_PATH];
	char collection[16];
	char id[MAX_PATH];
	char table[MAX_PATH];
} Route;

/* Table resources by "project/dataset/table". */
static json_t *tables;

static int
fail(json_t **reply, int status, const char *reason, const char *message)
{
	*reply = json_pack("{s:{si ss s:[{ss ss}]}}", "error", "code", status, "message", message,
					   "errors", "reason", reason, "message", message);
	return status;
}

static int
serve_dataset(const char *verb, const Route *route, json_t **reply)
{
	if (strcmp(verb, "POST") == 0)
		return fail(reply, 409, "duplicate", "Already Exists: Dataset");
	*reply = json_pack("{ss s:{ss ss}}", "location", LOCATION, "datasetReference", "projectId",
					   route->project, "datasetId", route->id);
	return 200;
}

static int
serve_table(const char *verb, const Route *route, json_t *body, json_t **reply)
{
	bool inserting = strcmp(verb, "POST") == 0;
	const char *name = route->table;
	char key[3 * MAX_PATH];
	json_t *table;

	if (inserting && json_unpack(body, "{s:{ss}}", "tableReference", "tableId", &name) != 0)
		return fail(reply, 400, "invalid", "The table has no tableReference.tableId");
	if (tables == NULL)
		tables = json_object();
	snprintf(key, sizeof(key), "%s/%s/%s", route->project, route->id, name);
	table = json_object_get(tables, key);

	if (inserting && table != NULL)
		return fail(reply, 409, "duplicate", "Already Exists: Table");
	if (inserting)
	{
		table = json_pack("{ss ss ss ss}", "type", "TABLE", "location", LOCATION, "etag", "1",
						  "numRows", "0");
		json_object_set_new(tables, key, table);
	}
	if (table == NULL)
		return fail(reply, 404, "notFound", "Not found: Table");
	if (strcmp(verb, "DELETE") == 0)
	{
		json_object_del(tables, key);
		return 204;
	}
	json_object_update(table, body);
	*reply = json_incref(table);
	return 200;
}

/* A query for one key gets its row in the reply.  The key is the row's first cell. */
static void
answer_look_up(json_t *body, json_t *reply)
{
	json_t *result = json_object_get(stock, "look_up");
	json_t *key;
	json_t *cell;

	if (json_unpack(body, "{s:[{s:{s:[{so}!]}}]}", "queryParameters", "parameterValue",
					"arrayValues", "value", &key) != 0 ||
		json_unpack(result, "{s:[{s:[o]}]}", "rows", "f", &cell) != 0)
		return;
	json_object_set(cell, "v", key);
	json_object_update(reply, result);
}

/* jobs.query gives an empty result in its reply too. */
static void
answer_emptiness_check(json_t *body, json_t *reply)
{
	const char *query = json_string_value(json_object_get(body, "query"));

	if (stocked_rows() == 0 && query != NULL && strstr(query, " LIMIT 1") != NULL)
		json_object_update_new(reply, json_pack("{ss s{s[{ss ss}]}}", "totalRows", "0", "schema",
												"fields", "name", "c0", "type", "INTEGER"));
}

/* One reply serves as a finished job and as its result, whose rows are left to the Read API. */
static int
serve_job(const Route *route, json_t *body, json_t **reply)
{
	static json_t *jobs; /* by id, whether it is a load */
	const char *id = route->id[0] ? route->id : "job";

	if (jobs == NULL)
		jobs = json_object();
	json_unpack(body, "{s:{ss}}", "jobReference", "jobId", &id);
	if (body == NULL && json_object_get(jobs, id) == NULL)
		return fail(reply, 404, "notFound", "Not found: Job");
	if (body != NULL)
		json_object_set_new(
			jobs, id,
			json_boolean(json_object_get(json_object_get(body, "configuration"), "load")));
	*reply = json_pack("{s:{ss ss ss} s:{ss} sb s:{s:[]} s:{s:{s:{ss ss ss}}}}", "jobReference",
					   "projectId", route->project, "jobId", id, "location", LOCATION, "status",
					   "state", "DONE", "jobComplete", true, "schema", "fields", "configuration",
					   "query", "destinationTable", "projectId", route->project, "datasetId",
					   "_results", "tableId", "empty");
	if (json_is_true(json_object_get(jobs, id)))
		json_object_set_new(*reply, "configuration", json_pack("{s:{}}", "load"));
	answer_look_up(body, *reply);
	answer_emptiness_check(body, *reply);
	return 200;
}

int
bigquery_rest(const char *verb, const char *path, json_t *body, json_t **reply)
{
	Route route = {0};
	int tables_end = 0;

	sscanf(path, "/bigquery/v2/projects/%4095[^/]/%15[^/]/%4095[^/]/tables%n/%4095s", route.project,
		   route.collection, route.id, &tables_end, route.table);

	if (strcmp(route.collection, "queries") == 0 || strcmp(route.collection, "jobs") == 0)
		return serve_job(&route, body, reply);
	if (strcmp(route.collection, "datasets") == 0 && tables_end == 0)
		return serve_dataset(verb, &route, reply);
	if (strcmp(route.collection, "datasets") == 0 && (route.table[0] || body != NULL))
		return serve_table(verb, &route, body, reply);
	return fail(reply, 501, "notImplemented", "The counting endpoint does not serve this request");
}
