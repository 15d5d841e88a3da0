/*
 * split.c
 *	  Choosing the keys at which a query is cut into ranges.
 *
 * Datastore gives a small, random share of all entities a hidden property __scatter__, so a query
 * in its order samples the keys.  Any keys make a correct set of cuts, if they are in order.
 */
#include "postgres.h"

#include "lib/qunique.h"

#include "sinks/datastore/read.h"

/* A query for keys alone is billed as about one read. */
#define KEYS_PER_CALL 1000
#define MAX_SAMPLE_KEYS 10000

/* A new range takes two round trips at least. */
#define MIN_PAGES_TO_CUT 3

static int
compare_paths(const void *a, const void *b)
{
	return path_compare(*(const Bytes *) a, *(const Bytes *) b);
}

static void
sort_sample(KeySample *sample)
{
	qsort(sample->paths, sample->collected, sizeof(Bytes), compare_paths);
	sample->count = (int) qunique(sample->paths, sample->collected, sizeof(Bytes), compare_paths);
	sample->collected = sample->count;
}

/* The sample is of the whole kind, since its order with a filter would need a composite index. */
static void
ask_for_keys(const KindRead *read, KeySample *sample, Bytes cursor)
{
	datastore_write_query(read, &sample->call.request, true, bytes_make(NULL, 0), cursor,
						  Min(sample->left, KEYS_PER_CALL));
	datastore_send_read(read, &sample->call);
}

/* After a failure the scan can do without, and meets any lasting trouble itself. */
static void
collect_keys(KindRead *read, KeySample *sample)
{
	Bytes reply = datastore_receive_read(read, &sample->call, true);
	Bytes batch = datastore_field(reply, RUN_QUERY_REPLY_BATCH).bytes;
	Bytes cursor = datastore_field(batch, BATCH_END_CURSOR).bytes;
	uint64 more = datastore_field(batch, BATCH_MORE_RESULTS).integer;
	int left_before = sample->left;
	WireField field;

	while (sample->left > 0 && wire_read_field(&batch, &field))
	{
		Bytes path;

		if (field.number != BATCH_RESULTS)
			continue;
		sample->left--;
		path = path_of_result(field.bytes);
		if (datastore_filter_passes(read->filter, path))
			sample->paths[sample->collected++] = path;
		else
			bytes_free(&path);
	}

	if (sample->left > 0 && cursor.len > 0 &&
		(more == MORE_RESULTS(NOT_FINISHED) || left_before - sample->left == KEYS_PER_CALL))
		ask_for_keys(read, sample, cursor);
	bytes_free(&reply);
}

void
datastore_begin_sample(KindRead *read, KeySample *sample)
{
	*sample =
		(KeySample){.paths = palloc(sizeof(Bytes) * MAX_SAMPLE_KEYS), .left = MAX_SAMPLE_KEYS};
	initStringInfo(&sample->call.request);
	ask_for_keys(read, sample, bytes_make(NULL, 0));
}

void
datastore_refine_sample(KindRead *read, KeySample *sample, int least_keys)
{
	while (sample->call.rpc != NULL &&
		   (MAX_SAMPLE_KEYS - sample->left < least_keys || rpc_is_ready(sample->call.rpc)))
		collect_keys(read, sample);
	if (sample->collected > sample->count &&
		(sample->call.rpc == NULL || sample->collected >= sample->count * 3 / 2))
		sort_sample(sample);
}

int
datastore_count_sampled(const KeySample *sample, Bytes last)
{
	int low = 0;

	for (int high = sample->count; low < high;)
	{
		int middle = (low + high) / 2;

		if (path_compare(sample->paths[middle], last) <= 0)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

int
datastore_count_gaps(const KeySample *sample, Bytes after, Bytes end)
{
	return (end.len > 0 ? datastore_count_sampled(sample, end) : sample->count + 1) -
		   datastore_count_sampled(sample, after);
}

static List *
add_cut(List *cuts, Bytes path)
{
	Bytes *cut = palloc(sizeof(Bytes));

	*cut = path;
	return lappend(cuts, cut);
}

List *
datastore_cuts_by_sample(const KeySample *sample, Bytes after, int gaps, int shares)
{
	int first = datastore_count_sampled(sample, after);
	List *cuts = NIL;

	Assert(shares <= gaps);
	for (int i = 1; i < shares; i++)
		cuts = add_cut(cuts, bytes_copy(sample->paths[first + i * gaps / shares - 1]));
	return cuts;
}

/* Of two entities of one kind. */
static bool
are_numbered_siblings(Bytes a, Bytes b)
{
	return path_last(a).id > 0 && path_last(b).id > 0 &&
		   bytes_equal(path_parent(a), path_parent(b));
}

List *
datastore_cuts_by_ids(Bytes page_start, Bytes page_end, Bytes end, int max_shares)
{
	PathElement element = path_last(page_end);
	int64 page_span;
	int64 span;
	int64 shares;
	List *cuts = NIL;

	if (!are_numbered_siblings(page_start, page_end) || !are_numbered_siblings(page_end, end))
		return NIL;
	page_span = element.id - path_last(page_start).id;
	span = path_last(end).id - element.id;
	if (page_span <= 0 || span / page_span < MIN_PAGES_TO_CUT)
		return NIL;
	shares = Min(span / (page_span + 1) + 1, max_shares);
	for (int i = 1; i < shares; i++)
	{
		StringInfoData path;

		element.id += span / shares;
		initStringInfo(&path);
		wire_write_raw(&path, path_parent(page_end));
		path_append(&path, element);
		cuts = add_cut(cuts, bytes_of_buffer(&path));
	}
	return cuts;
}
