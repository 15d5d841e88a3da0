/*
 * read.h
 *	  What the files that read from Datastore share.
 */
#ifndef GCSINK_DATASTORE_READ_H
#define GCSINK_DATASTORE_READ_H

#include "google/datastore/datastore.pb-c.h"
#include "sinks/datastore/datastore.h"
#include "transport/rpc.h"

#define MORE_RESULTS(name) GOOGLE__DATASTORE__V1__QUERY_RESULT_BATCH__MORE_RESULTS_TYPE__##name

/* The calls of one scan, which all read at the time of the first. */
typedef struct KindRead
{
	MemoryContext context;
	const Destination *destination;
	const Datastore *store;
	bool by_keys;
	Bytes mask;
	Bytes filter;
	StringInfoData read_time;
} KindRead;

typedef struct PageCall
{
	StringInfoData request;
	RpcCall *rpc; /* NULL unless it is on its way */
} PageCall;

/* read.c */
extern gcsink_noreturn void datastore_raise_read(const KindRead *read, const Status *status);
extern gcsink_noreturn void datastore_raise_bad_reply(const KindRead *read, const char *message);
extern void datastore_begin_read(const KindRead *read, StringInfo request, Bytes mask);
extern void datastore_write_selection(const KindRead *read, StringInfo query, Bytes filter);
extern void datastore_keep_read_time(KindRead *read, Bytes message, uint32 number);
extern void datastore_send_read(const KindRead *read, PageCall *call);

/* Writes a RunQuery request.  For a sample it asks for keys in random order, else in key order. */
extern void datastore_write_query(const KindRead *read, StringInfo request, bool for_sample,
								  Bytes filter, Bytes cursor, int64 limit);

/*
 * Waits for the reply, with retries.  A failure raises, or with may_fail gives an empty reply.  The
 * caller frees it.
 */
extern Bytes datastore_receive_read(KindRead *read, PageCall *call, bool may_fail);

/* query.c.  A batch is a QueryResultBatch, valid until the next one is asked for. */
typedef struct KindQuery KindQuery;

extern KindQuery *datastore_query_begin(KindRead *read, const ScanSpec *spec, int64 limit);
extern bool datastore_query_next(KindQuery *query, Bytes *batch);

/* split.c.  Paths that pass the scan's filter. */
typedef struct KeySample
{
	Bytes *paths;
	int count;	   /* the first so many are distinct and in key order, and only they are used */
	int collected; /* in all */
	int left;	   /* that may still be asked for */
	PageCall call;
} KeySample;

/* Asks for the first keys. */
extern void datastore_begin_sample(KindRead *read, KeySample *sample);

/* Takes in the keys that have come, and asks for more.  Waits until so many have been seen. */
extern void datastore_refine_sample(KindRead *read, KeySample *sample, int least_keys);

/* The sampled keys up to and including this path. */
extern int datastore_count_sampled(const KeySample *sample, Bytes last);

/* Between the sampled keys after one path and up to another, which is empty for no end. */
extern int datastore_count_gaps(const KeySample *sample, Bytes after, Bytes end);

/*
 * These give Bytes pointers to new paths, in key order.  The first deals out so many gaps evenly.
 * The second cuts what is left after a page into shares of about that page's ids, if it can.
 */
extern List *datastore_cuts_by_sample(const KeySample *sample, Bytes after, int gaps, int shares);
extern List *datastore_cuts_by_ids(Bytes page_start, Bytes page_end, Bytes end, int max_shares);

#endif
