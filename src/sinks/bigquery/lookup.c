/*
 * lookup.c
 *	  Finding rows by key, in as many jobs as the keys take.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "sinks/bigquery/query.h"

/* A request holds 10 MB.  The first part of a key goes in it twice, and JSON may escape a byte. */
#define JOB_KEYS 10000
#define JOB_BYTES (8 * 1024 * 1024)
#define BYTES_PER_PART 64
#define BYTES_PER_KEY_BYTE 12

struct Lookup
{
	int part_count;
	const Field **parts;
	Bytes *keys; /* part_count texts for each */
	int key_count;
	int next_key;
};

/* Does BigQuery find a row by this field whenever PostgreSQL would by the value read from it? */
static bool
is_comparable(const Destination *destination, const RemoteTable *table, const Field *field,
			  ValueKind kind)
{
	const BigQuery *bigquery = destination->state;

	if (field == NULL || field->repeated || !bq_type_can_be_key(field->type))
		return false;
	if (field->type != FIELD_STRING)
		return bq_type_holds(field->type, kind);

	/* Other writers may spell the same number, time or uuid in other ways. */
	return kind == KIND_TEXT || (bq_in_primary_key(table, field->name) &&
								 (table->mode != NULL || bigquery->mode_is_explicit));
}

Lookup *
bq_lookup_plan(const Destination *destination, const RemoteTable *table, const ScanSpec *spec)
{
	Lookup *lookup = palloc0(sizeof(Lookup));
	const BigQuery *bigquery = destination->state;
	const TableDesc *local = destination->table;
	int count = local->key_count;

	lookup->parts = palloc(sizeof(Field *) * count);
	for (int i = 0; i < count; i++)
	{
		int column = local->key[i];

		lookup->parts[i] = bq_find_field(&table->columns, bigquery->natural.fields[column].name);
		if (!is_comparable(destination, table, lookup->parts[i], local->columns[column].type.kind))
			return NULL;
	}

	lookup->part_count = count;
	lookup->keys = palloc_extended(sizeof(Bytes) * count * spec->key_count, MCXT_ALLOC_HUGE);
	for (int k = 0; k < spec->key_count; k++)
	{
		Bytes *texts = &lookup->keys[(size_t) lookup->key_count * count];
		bool possible = true;

		CHECK_FOR_INTERRUPTS();
		for (int i = 0; possible && i < count; i++)
			possible = bq_parameter_text(destination, local->key[i], lookup->parts[i],
										 &spec->keys[k][local->key[i]], &texts[i]);
		lookup->key_count += possible;
	}
	return lookup;
}

int
bq_lookup_key_count(const Lookup *lookup)
{
	return lookup->key_count;
}

/* The test of the first part alone is what lets BigQuery skip blocks of a clustered table. */
void
bq_lookup_append_where(const Lookup *lookup, StringInfo sql)
{
	appendStringInfo(sql, " WHERE t.%s IN UNNEST(@first_parts)",
					 bq_quote_name(lookup->parts[0]->name));
	if (lookup->part_count == 1)
		return;
	appendStringInfoString(sql, " AND EXISTS (SELECT 1 FROM UNNEST(@keys) AS k WHERE");
	for (int i = 0; i < lookup->part_count; i++)
		appendStringInfo(sql, "%s k.%s = t.%s", i > 0 ? " AND" : "", bq_result_name(i),
						 bq_quote_name(lookup->parts[i]->name));
	appendStringInfoChar(sql, ')');
}

json_t *
bq_lookup_take_keys(Lookup *lookup)
{
	json_t *parameters = json_own(json_array());
	json_t *types = json_own(json_array());
	json_t *firsts =
		bq_add_array_parameter(parameters, "first_parts", bq_scalar_type(lookup->parts[0]));
	json_t *keys = NULL;
	char **names = palloc(sizeof(char *) * lookup->part_count);
	size_t bytes = 0;

	if (lookup->next_key == lookup->key_count)
		return NULL;
	for (int i = 0; i < lookup->part_count; i++)
	{
		names[i] = bq_result_name(i);
		bq_require(json_array_append_new(types, json_pack("{ss so}", "name", names[i], "type",
														  bq_scalar_type(lookup->parts[i]))));
	}
	if (lookup->part_count > 1)
		keys = bq_add_array_parameter(parameters, "keys",
									  json_pack("{ss sO}", "type", "STRUCT", "structTypes", types));

	while (lookup->next_key < lookup->key_count && json_array_size(firsts) < JOB_KEYS &&
		   bytes < JOB_BYTES)
	{
		const Bytes *texts = &lookup->keys[(size_t) lookup->next_key++ * lookup->part_count];
		json_t *members = keys != NULL ? json_object() : NULL;

		if (keys != NULL)
			bq_require(json_array_append_new(keys, json_pack("{so}", "structValues", members)));
		bq_require(json_array_append_new(firsts, bq_scalar_value(texts[0])));
		for (int i = 0; i < lookup->part_count; i++)
		{
			if (keys != NULL)
				bq_require(json_object_set_new(members, names[i], bq_scalar_value(texts[i])));
			bytes += BYTES_PER_PART + BYTES_PER_KEY_BYTE * texts[i].len;
		}
	}
	return parameters;
}
