/*
 * query.c
 *	  Reading a kind by queries, a page at a time.
 *
 * A page can be asked for only with the cursor of the one before it.  So once a scan has proved
 * long, the keys that are left are cut into ranges, each a query of its own with a page on its way.
 * As ranges end, the longer ones are cut again.
 */
#include "postgres.h"

#include "common/pg_prng.h"
#include "utils/timestamp.h"

#include "sinks/datastore/read.h"

/*
 * Pages start small, since every entity read is billed and a LIMIT may want few, and grow toward a
 * size in bytes.  The emulator would send a whole kind in one reply.  If the reader may stop early,
 * the same factor bounds the rows that are read ahead by those handed out.
 */
#define FIRST_PAGE_ROWS 32
#define MAX_PAGE_ROWS 2000
#define PAGE_GROWTH 4
#define PAGE_BYTES (4 * 1024 * 1024)

/* A scan is long after so many rows, or after PAGE_BYTES. */
#define LONG_SCAN_ROWS 512

#define MAX_RANGES 192
#define RANGE_PAGE_BYTES (512 * 1024)

/* The service is known to end a batch there, and rows that won't come must not count as asked. */
#define RANGE_PAGE_ROWS 300

/*
 * A scan reads ahead what its reader takes in so many round trips.  Toward the end it lays in more,
 * to keep the reader busy while a few ranges that cannot be cut are left.
 */
#define TRIPS_AHEAD 2
#define FINAL_TRIPS_AHEAD 4
#define FINAL_GAPS (4 * MAX_RANGES)
#define MAX_BYTES_AHEAD (48 * 1024 * 1024)

/* ANALYZE reads a page from each of so many stretches, and more pages only if those fall short. */
#define MAX_STRETCHES 100
#define KEYS_PER_STRETCH 10

typedef struct QueryRange
{
	Bytes end; /* the last path that it may have; empty if there is no such bound */
	int gaps;  /* of the sample, that it had left when last counted */
	Bytes filter;
	StringInfoData cursor;

	/* Of the page on its way, or else the most for the next. */
	int64 rows;
	int64 row_bytes;
	bool is_probing;
	TimestampTz sent_at;
	PageCall call;
} QueryRange;

typedef struct Page
{
	Bytes reply;
	Bytes batch;
	int64 rows;
} Page;

typedef enum Stage
{
	STAGE_FINAL,	/* no range will be cut */
	STAGE_UNPROVEN, /* the scan may yet turn out to be long */
	STAGE_SAMPLING,
	STAGE_CUT /* and may be cut further */
} Stage;

struct KindQuery
{
	KindRead *read;
	Stage stage;
	bool reads_all;
	bool wants_spread; /* the reader stops early, and wants rows from all over */
	KeySample sample;

	/* The rows that were read before the first cut, and the last one's path. */
	int64 serial_rows;
	Bytes serial_end;

	/* Of QueryRange, first come first served. */
	List *waiting;
	List *running;
	int gaps; /* of them all */

	List *pages; /* that the reader has yet to get */
	Page *current;

	int64 rows_expected; /* that the reader takes in all, or 0 if that is unknown */
	int64 rows_taken;	 /* in the pages that the reader has finished */
	int64 bytes_taken;
	TimestampTz handed_out_at;
	int64 reader_us; /* that it has spent on them */
	int64 trip_us;	 /* of the last page that had to be waited for */

	/* In the pages that have been asked for, and that the reader has not finished. */
	int64 rows_ahead;
	int64 bytes_ahead;

	int64 max_page_rows;
	int64 max_page_bytes;
	int64 widest_row; /* in bytes, of the averages of all pages */
};

static QueryRange *
make_range(Bytes filter)
{
	QueryRange *range = palloc0(sizeof(QueryRange));

	range->filter = filter;
	initStringInfo(&range->cursor);
	initStringInfo(&range->call.request);
	return range;
}

KindQuery *
datastore_query_begin(KindRead *read, const ScanSpec *spec, int64 limit)
{
	KindQuery *query = palloc0(sizeof(KindQuery));
	QueryRange *whole = make_range(bytes_copy(read->filter));

	query->read = read;
	query->stage = limit == 0 && spec->wanted != NULL ? STAGE_UNPROVEN : STAGE_FINAL;
	query->reads_all = spec->reads_all;
	query->wants_spread = spec->sample_rows > 0;
	query->rows_expected = query->wants_spread ? spec->sample_rows : limit;
	query->max_page_rows = MAX_PAGE_ROWS;
	query->max_page_bytes = PAGE_BYTES;
	whole->rows = FIRST_PAGE_ROWS;
	query->waiting = list_make1(whole);
	return query;
}

static int64
rows_that_fit(const KindQuery *query, int64 row_bytes)
{
	return Min(query->max_page_rows, Max(1, query->max_page_bytes / row_bytes));
}

static bool
may_read_ahead(const KindQuery *query, int64 rows, int64 row_bytes)
{
	bool is_ending = query->gaps <= FINAL_GAPS && query->sample.call.rpc == NULL;
	double bytes = (double) query->bytes_taken / (double) Max(query->reader_us, 1) *
				   (double) query->trip_us * (is_ending ? FINAL_TRIPS_AHEAD : TRIPS_AHEAD);

	if (query->running == NIL && query->pages == NIL)
		return true;
	if (!query->reads_all && query->rows_ahead + rows > query->rows_taken * PAGE_GROWTH)
		return false;
	return query->bytes_ahead + rows * row_bytes <=
		   (int64) Min(Max(bytes, PAGE_BYTES), MAX_BYTES_AHEAD);
}

static void
send_pages(KindQuery *query)
{
	while (query->waiting != NIL)
	{
		QueryRange *range = linitial(query->waiting);
		int64 rows = range->rows;

		if (query->rows_taken < query->rows_expected)
			rows = Min(rows, query->rows_expected - query->rows_taken - query->rows_ahead);
		if (rows <= 0 || !may_read_ahead(query, rows, range->row_bytes))
			return;
		range->rows = rows;
		datastore_write_query(query->read, &range->call.request, false, range->filter,
							  bytes_of_buffer(&range->cursor), rows);
		datastore_send_read(query->read, &range->call);
		range->sent_at = GetCurrentTimestamp();
		query->rows_ahead += rows;
		query->bytes_ahead += rows * range->row_bytes;
		query->waiting = list_delete_first(query->waiting);
		query->running = lappend(query->running, range);
	}
}

static int
room_for_ranges(const KindQuery *query)
{
	return MAX_RANGES - list_length(query->waiting) - list_length(query->running);
}

/* Into how many ranges what follows this path is cut, if it has so many gaps. */
static int
count_shares(KindQuery *query, Bytes last, int gaps)
{
	int64 rows = query->rows_taken + query->rows_ahead;
	int64 gaps_per_page;

	if (query->wants_spread)
		return (int) Min(Min(gaps, MAX_STRETCHES), (query->rows_expected - rows) / FIRST_PAGE_ROWS);
	if (query->stage == STAGE_SAMPLING)
	{
		bytes_free(&query->serial_end);
		query->serial_end = bytes_copy(last);
		query->serial_rows = rows;
	}

	/* None is meant to be shorter than a page, judging by the sampled keys among the first rows. */
	gaps_per_page = datastore_count_sampled(&query->sample, query->serial_end) *
					Min(RANGE_PAGE_ROWS, RANGE_PAGE_BYTES / query->widest_row) / query->serial_rows;
	return (int) Min(Min(room_for_ranges(query), gaps / Max(gaps_per_page, 1)),
					 (gaps * MAX_RANGES + query->gaps / 2) / Max(query->gaps, 1));
}

static void
add_share(KindQuery *query, QueryRange *share, bool is_first)
{
	/*
	 * Entities further on may be far larger than any seen so far, so only one is read at first. Not
	 * for ANALYZE, which keeps all that it reads in memory anyway.
	 */
	share->is_probing = !is_first && !query->wants_spread;
	share->row_bytes = query->widest_row;
	share->rows = share->is_probing ? 1 : rows_that_fit(query, query->widest_row);

	/* ANALYZE stops within a round of the stretches, which must not favor low keys. */
	query->waiting = list_insert_nth(
		query->waiting,
		query->wants_spread
			? (int) pg_prng_uint64_range(&pg_global_prng_state, 0, list_length(query->waiting))
			: 0,
		share);
}

/* Puts in the range's place others, which hold what follows this path and end at the cuts. */
static void
replace_range(KindQuery *query, const QueryRange *range, Bytes last, List *cuts)
{
	int shares = list_length(cuts) + 1;
	int64 missing = query->rows_expected - query->rows_taken - query->rows_ahead;

	query->max_page_bytes = RANGE_PAGE_BYTES;
	query->max_page_rows =
		query->wants_spread ? Min(MAX_PAGE_ROWS, missing / shares) : RANGE_PAGE_ROWS;
	for (int i = 0; i < shares; i++)
	{
		Bytes end = i < shares - 1 ? *(Bytes *) list_nth(cuts, i) : bytes_copy(range->end);
		QueryRange *share =
			make_range(datastore_narrow_filter(query->read->store, query->read->filter, last, end));

		share->end = end;
		share->gaps = datastore_count_gaps(&query->sample, last, end);
		query->gaps += share->gaps;
		add_share(query, share, i == 0);
		last = end;
	}
	list_free_deep(cuts);
}

/* A few long gaps in the sample would be all that is left for many round trips. */
static List *
cuts_within_gap(const KindQuery *query, const QueryRange *range, const Page *page, Bytes last)
{
	Bytes results = page->batch;
	WireField result = {0};
	Bytes first;
	List *cuts;

	if (query->stage != STAGE_CUT || query->sample.call.rpc != NULL || range->end.len == 0 ||
		room_for_ranges(query) < MAX_RANGES / 2)
		return NIL;

	/* Shares will be as long as this page. */
	if (page->rows < rows_that_fit(query, range->row_bytes) / 2)
		return NIL;
	while (result.number != BATCH_RESULTS && wire_read_field(&results, &result))
		continue;
	first = path_of_result(result.bytes);
	cuts = datastore_cuts_by_ids(first, last, range->end, MAX_RANGES / 8);
	bytes_free(&first);
	return cuts;
}

/* Says whether other ranges have taken over what follows its page. */
static bool
cut_range(KindQuery *query, QueryRange *range, const Page *page)
{
	Bytes last = path_of_result(datastore_field(page->batch, BATCH_RESULTS).bytes);
	bool is_cut;
	List *cuts;

	/* The first keys were asked for together with this page, so they are about to come. */
	datastore_refine_sample(query->read, &query->sample,
							query->wants_spread ? MAX_STRETCHES * KEYS_PER_STRETCH : 1);
	query->gaps -= range->gaps;
	range->gaps = datastore_count_gaps(&query->sample, last, range->end);
	query->gaps += range->gaps;
	cuts = datastore_cuts_by_sample(&query->sample, last, range->gaps,
									count_shares(query, last, range->gaps));
	if (cuts == NIL && range->gaps <= 1)
		cuts = cuts_within_gap(query, range, page, last);

	is_cut = cuts != NIL;
	if (is_cut)
	{
		query->stage = STAGE_CUT;
		replace_range(query, range, last, cuts);
	}
	if (query->wants_spread)
		query->stage = STAGE_FINAL;
	bytes_free(&last);
	return is_cut;
}

static void
free_range(KindQuery *query, QueryRange *range)
{
	query->gaps -= range->gaps;
	bytes_free(&range->end);
	bytes_free(&range->filter);
	pfree(range->cursor.data);
	pfree(range->call.request.data);
	pfree(range);
}

static bool
query_goes_on(const KindRead *read, const Page *page)
{
	uint64 more = datastore_field(page->batch, BATCH_MORE_RESULTS).integer;

	/* The limit's state means only that there may be more. */
	if (more == MORE_RESULTS(NO_MORE_RESULTS) ||
		(more == MORE_RESULTS(MORE_RESULTS_AFTER_LIMIT) && page->rows == 0))
		return false;
	if (datastore_field(page->batch, BATCH_END_CURSOR).bytes.len == 0 ||
		(more != MORE_RESULTS(NOT_FINISHED) && more != MORE_RESULTS(MORE_RESULTS_AFTER_LIMIT)))
		datastore_raise_bad_reply(read, "the reply does not say how the query goes on");
	return true;
}

/* Waits for the page that was asked for first. */
static void
receive_page(KindQuery *query)
{
	QueryRange *range = linitial(query->running);
	Page *page = palloc(sizeof(Page));
	bool is_late = !rpc_is_ready(range->call.rpc);

	page->reply = datastore_receive_read(query->read, &range->call, false);
	if (is_late)
		query->trip_us = GetCurrentTimestamp() - range->sent_at;
	page->batch = datastore_field(page->reply, RUN_QUERY_REPLY_BATCH).bytes;
	page->rows = wire_count_fields(page->batch, BATCH_RESULTS);
	datastore_keep_read_time(query->read, page->batch, BATCH_TIME);
	query->running = list_delete_first(query->running);
	query->pages = lappend(query->pages, page);
	query->rows_ahead += page->rows - range->rows;
	query->bytes_ahead += (int64) page->reply.len - range->rows * range->row_bytes;
	if (page->rows > 0)
	{
		range->row_bytes = (int64) page->reply.len / page->rows;
		query->widest_row = Max(query->widest_row, range->row_bytes);
		range->rows = range->is_probing
						  ? rows_that_fit(query, query->widest_row)
						  : Min(range->rows * PAGE_GROWTH, rows_that_fit(query, range->row_bytes));
		range->is_probing = false;
	}

	if (!query_goes_on(query->read, page) ||
		(page->rows > 0 && query->stage >= STAGE_SAMPLING && cut_range(query, range, page)))
	{
		free_range(query, range);
		return;
	}
	resetStringInfo(&range->cursor);
	wire_write_raw(&range->cursor, datastore_field(page->batch, BATCH_END_CURSOR).bytes);
	query->waiting = lappend(query->waiting, range);
}

static void
finish_page(KindQuery *query)
{
	Page *page = query->current;

	query->reader_us += GetCurrentTimestamp() - query->handed_out_at;
	query->rows_taken += page->rows;
	query->rows_ahead -= page->rows;
	query->bytes_taken += (int64) page->reply.len;
	query->bytes_ahead -= (int64) page->reply.len;
	bytes_free(&page->reply);
	pfree(page);
	query->current = NULL;
}

/* A whole kind with more than a page is likely to have many more. */
static bool
has_proved_long(const KindQuery *query)
{
	bool reads_kind = query->reads_all && query->read->filter.len == 0;

	return query->wants_spread || query->bytes_taken >= PAGE_BYTES ||
		   query->rows_taken >= (reads_kind ? FIRST_PAGE_ROWS : LONG_SCAN_ROWS);
}

static bool
next_page_has_come(const KindQuery *query)
{
	return query->running != NIL &&
		   rpc_is_ready(((QueryRange *) linitial(query->running))->call.rpc);
}

bool
datastore_query_next(KindQuery *query, Bytes *batch)
{
	MemoryContext caller;

	if (query->waiting == NIL && query->running == NIL && query->pages == NIL)
		return false;
	caller = MemoryContextSwitchTo(query->read->context);
	if (query->current != NULL)
		finish_page(query);
	send_pages(query);
	if (query->stage == STAGE_UNPROVEN && has_proved_long(query))
	{
		datastore_begin_sample(query->read, &query->sample);
		query->stage = STAGE_SAMPLING;
	}

	while (query->pages == NIL || (query->stage == STAGE_CUT && next_page_has_come(query)))
		receive_page(query);
	query->current = linitial(query->pages);
	query->pages = list_delete_first(query->pages);
	send_pages(query);
	query->handed_out_at = GetCurrentTimestamp();
	*batch = query->current->batch;
	MemoryContextSwitchTo(caller);
	return true;
}
