/*
 * scan.c
 *	  Reading a kind by queries, or given keys by look-ups, a page at a time.
 *
 * Every page is read at the time of the first, and the next is on its way while one is handed out.
 */
#include "postgres.h"

#include "sinks/datastore/read.h"
#include "transport/backoff.h"

#define MAX_LOOKUP_KEYS 1000
#define MAX_FRUITLESS_LOOKUPS 8

/* Counting is billed as one read for each 1,000 entities, and takes time. */
#define MAX_COUNTED 10000000

typedef struct KindScan
{
	KindRead read;
	const bool *wanted;
	Bytes results; /* what is left of the page */

	KindQuery *query; /* NULL for look-ups, and if no key can match */

	PageCall lookup;
	Bytes reply;
	int asked;	 /* the number of keys in it; with none, there is no next page */
	Bytes paths; /* of the keys not yet asked for, each as a field */
	int fruitless_lookups;
} KindScan;

/* Asks again for the keys that the last reply deferred, and for as many new ones as then fit. */
static void
prepare_lookup(KindScan *scan)
{
	Bytes reply = scan->reply;
	WireField field;

	datastore_begin_read(&scan->read, &scan->lookup.request, scan->read.mask);
	scan->asked = 0;
	while (wire_read_field(&reply, &field))
	{
		if (field.number != LOOKUP_REPLY_DEFERRED)
			continue;
		wire_write_bytes(&scan->lookup.request, LOOKUP_KEYS, field.bytes);
		scan->asked++;
	}
	for (; scan->asked < MAX_LOOKUP_KEYS && wire_read_field(&scan->paths, &field); scan->asked++)
		datastore_write_key(&scan->lookup.request, LOOKUP_KEYS, scan->read.store->partition,
							field.bytes);
}

static bool
next_lookup_page(KindScan *scan)
{
	Bytes reply;
	int answered;

	if (scan->asked == 0)
		return false;
	if (scan->lookup.rpc == NULL)
		datastore_send_read(&scan->read, &scan->lookup);
	bytes_free(&scan->reply);
	reply = scan->reply = datastore_receive_read(&scan->read, &scan->lookup, false);
	answered = wire_count_fields(reply, LOOKUP_REPLY_FOUND) +
			   wire_count_fields(reply, LOOKUP_REPLY_MISSING);
	if (answered + wire_count_fields(reply, LOOKUP_REPLY_DEFERRED) != scan->asked)
		datastore_raise_bad_reply(&scan->read, "the reply does not account for every key");
	if (answered > 0)
		scan->fruitless_lookups = 0;
	else if (scan->fruitless_lookups < MAX_FRUITLESS_LOOKUPS)
		backoff_sleep(backoff_delay_ms(scan->fruitless_lookups++, 10, 1000));
	else
		datastore_raise_bad_reply(&scan->read, "every key was deferred again and again");

	scan->results = reply;
	datastore_keep_read_time(&scan->read, reply, LOOKUP_REPLY_TIME);
	prepare_lookup(scan);
	if (scan->asked > 0)
		datastore_send_read(&scan->read, &scan->lookup);
	return true;
}

static Bytes
encode_paths(Destination *destination, const ScanSpec *spec)
{
	StringInfoData out;
	Refusal refusal;

	initStringInfo(&out);
	for (int i = 0; i < spec->key_count; i++)
	{
		int start = wire_begin(&out, LOOKUP_KEYS);

		if (!datastore_encode_key(destination, spec->keys[i], &out, &refusal))
			elog(ERROR, "cannot look up a key that has no encoding: %s", refusal.reason);
		wire_end(&out, start);
	}
	return bytes_of_buffer(&out);
}

/* Conditions compare text, so a key that is spelled another way matches no row. */
static void
point_out_spelling(Destination *destination, const ScanSpec *spec)
{
	Value *row = palloc(sizeof(Value) * destination->table->column_count);
	int column = destination->settled_column;

	for (int i = 0; i < spec->key_count; i++)
	{
		row[column] = spec->keys[i][column];
		if (!datastore_settle_key(destination, row, false))
			continue;
		ereport(WARNING,
				errmsg("no row of table \"%s\" spells its key as \"%s\"", destination->table->name,
					   remote_text(spec->keys[i][column].bytes)),
				errhint("Compare with \"%s\".", utf8_to_server(row[column].bytes)));
		break;
	}
}

void *
datastore_scan_begin(Destination *destination, const ScanSpec *spec)
{
	KindScan *scan = palloc0(sizeof(KindScan));
	Bytes wanted = bytes_make(spec->wanted, sizeof(bool) * destination->table->column_count);
	int64 limit = spec->order == NIL ? spec->limit : 0;

	scan->read.context = CurrentMemoryContext;
	scan->read.destination = destination;
	scan->read.store = destination->state;
	scan->read.by_keys = spec->key_count > 0;
	if (spec->wanted != NULL)
	{
		scan->wanted = (const bool *) bytes_copy(wanted).data;
		scan->read.mask = datastore_mask(scan->read.store, spec->wanted);
	}
	scan->paths = encode_paths(destination, spec);
	initStringInfo(&scan->read.read_time);
	initStringInfo(&scan->lookup.request);
	if (scan->read.by_keys)
	{
		if (scan->read.store->key_type >= KEY_TYPE_LITERAL && spec->conditions != NIL)
			point_out_spelling(destination, spec);
		prepare_lookup(scan);
		return scan;
	}

	if (datastore_key_filter(destination, spec->conditions, &scan->read.filter))
		scan->query = datastore_query_begin(&scan->read, spec, limit);
	if (spec->account != NULL)
		*spec->account = (ScanAccount){scan->read.filter.len > 0, limit > 0};
	return scan;
}

bool
datastore_next_entity(void *state, Bytes *entity)
{
	KindScan *scan = state;
	uint32 number = scan->read.by_keys ? LOOKUP_REPLY_FOUND : BATCH_RESULTS;
	WireField field;

	for (;;)
	{
		while (wire_read_field(&scan->results, &field))
		{
			if (field.number != number)
				continue;
			*entity = datastore_field(field.bytes, RESULT_ENTITY).bytes;
			return true;
		}
		if (!(scan->query != NULL ? datastore_query_next(scan->query, &scan->results)
								  : next_lookup_page(scan)))
			return false;
	}
}

/* A query by ancestor also finds the ancestor itself, if that is of the same kind. */
static bool
is_the_ancestor(const Datastore *store, Bytes entity)
{
	return wire_count_fields(datastore_field(entity, ENTITY_KEY).bytes, KEY_PATH) ==
		   wire_count_fields(store->ancestor, KEY_PATH);
}

bool
datastore_scan_next(void *state, Value *row)
{
	const KindScan *scan = state;
	Bytes entity;

	do
	{
		if (!datastore_next_entity(state, &entity))
			return false;
	} while (unlikely(scan->read.store->ancestor.len > 0) &&
			 is_the_ancestor(scan->read.store, entity));
	datastore_decode_entity(scan->read.destination, entity, scan->wanted, row);
	return true;
}

static Bytes
count_request(const KindScan *scan)
{
	StringInfoData out;
	int query;
	int part;
	int count;
	int bound;

	initStringInfo(&out);
	wire_write_raw(&out, scan->read.store->request_header);
	wire_write_bytes(&out, RUN_QUERY_PARTITION, scan->read.store->partition);
	query = wire_begin(&out, RUN_QUERY_QUERY);
	part = wire_begin(&out, AGGREGATION_QUERY_NESTED);
	datastore_write_selection(&scan->read, &out, scan->read.filter);
	wire_end(&out, part);
	part = wire_begin(&out, AGGREGATION_QUERY_AGGREGATIONS);
	count = wire_begin(&out, AGGREGATION_COUNT);
	bound = wire_begin(&out, COUNT_UP_TO);
	wire_write_varint(&out, WRAPPED_VALUE, MAX_COUNTED);
	wire_end(&out, bound);
	wire_end(&out, count);
	wire_end(&out, part);
	wire_end(&out, query);
	return bytes_of_buffer(&out);
}

double
datastore_scan_estimate(void *state)
{
	const KindScan *scan = state;
	Status status;
	Google__Datastore__V1__RunAggregationQueryResponse *reply =
		rpc_call(&scan->read.destination->endpoint, DATASTORE_METHOD("RunAggregationQuery"),
				 scan->read.store->routing,
				 rpc_unpack(&google__datastore__v1__run_aggregation_query_request__descriptor,
							count_request(scan)),
				 &google__datastore__v1__run_aggregation_query_response__descriptor, &status);
	const Google__Datastore__V1__AggregationResult *result = NULL;

	if (reply == NULL)
		datastore_raise_read(&scan->read, &status);
	if (reply->batch != NULL && reply->batch->n_aggregation_results == 1)
		result = reply->batch->aggregation_results[0];
	if (result == NULL || result->n_aggregate_properties != 1 ||
		result->aggregate_properties[0]->value == NULL)
		datastore_raise_bad_reply(&scan->read, "the reply has no count");
	return (double) result->aggregate_properties[0]->value->integer_value;
}
