/*
 * jobs.h
 *	  The shared list of work that needs a background worker.
 *
 * Tables are the only truth: a job merely says that somebody should look at them.  It exists from
 * the first wake-up until its worker finds nothing to do.  Until then the launcher keeps starting
 * a worker for it.
 */
#ifndef GCSINK_JOBS_H
#define GCSINK_JOBS_H

#include "access/xlogdefs.h"
#include "nodes/pg_list.h"
#include "storage/latch.h"
#include "storage/lwlock.h"

#include "delivery/trouble.h"

/* How long a worker may take to finish what is in flight, before it is terminated. */
#define STOP_GRACE_MS 600

typedef enum JobKind
{
	JOB_FREE,
	JOB_SCOUT,		 /* looks for the other kinds in a database; has no name */
	JOB_OUTBOX,		 /* named after its foreign server */
	JOB_SUBSCRIPTION /* named after its subscription */
} JobKind;

/* What a subscription's workers tell other sessions. */
typedef struct StreamStatus
{
	pid_t decoder_pid;
	uint64 checked_wakeups;	   /* the tables were looked over after this many wake-ups */
	bool has_work;			   /* a copy or a sweep is still to be done */
	XLogRecPtr delivered_lsn;  /* invalid until the slot is ready */
	TimestampTz oldest_unsent; /* the commit time of a transaction not yet delivered, or 0 */
} StreamStatus;

typedef struct Job
{
	JobKind kind;
	Oid database;
	NameData name;
	uint64 id;		/* never used again */
	uint64 wakeups; /* rises with each wake-up, and from one job of a name to the next */
	bool finished;	/* the worker found nothing more to do, and nobody has woken it since */

	pid_t pid; /* 0 while there is no worker */
	Latch *latch;
	bool is_at_work; /* until then it has nothing to finish, and may be waiting for its stopper */
	bool stop_requested;
	TimestampTz last_exit; /* every earlier worker of this job was gone by then */
	int failures;
	bool failing; /* the worker, or its helper, has reported the error that will end it */

	Trouble trouble;
	uint64 failed_wakeups; /* a worker that began after this many wake-ups ended in the trouble */

	Latch *wal_reader; /* a decoder that is waiting for the next commit */
	StreamStatus stream;
} Job;

typedef struct JobTable
{
	LWLock *lock; /* for everything here, but wal_reader is read without it */
	Latch *launcher;
	uint64 last_id;
	bool overflowed; /* a wake-up was dropped, so every database must be scouted again */
	bool starved;	 /* some job is waiting for a worker slot */
	int used;		 /* no job lies at or beyond this index */
	int capacity;
	Job jobs[FLEXIBLE_ARRAY_MEMBER];
} JobTable;

extern JobTable *job_table;

/* The job of this worker. */
extern Job *my_job;

extern Size jobs_shmem_size(void);
extern void jobs_shmem_init(void);

/* Raises unless gcsink is in shared_preload_libraries. */
extern void jobs_require_preload(void);

/* Never raises.  Returns the job's count of wake-ups, or 0 if there is no room for the job. */
extern uint64 job_wake(JobKind kind, Oid database, const char *name);

extern uint64 job_name_hash(JobKind kind, const char *name);

/* Copies a job of this database.  False if there is none. */
extern bool job_inspect(JobKind kind, const char *name, Job *copy);

/* Did a worker that began after that wake-up end in trouble that will not pass by itself? */
extern bool job_has_failed(const Job *job, uint64 wakeups);

/*
 * Stops the job's worker, and keeps the next one from reading anything until this transaction
 * ends.  Then the job is woken, so that it sees what was changed.
 */
extern void job_suspend(JobKind kind, const char *name);

extern bool job_is_suspended_by_me(JobKind kind, const char *name);

/* Stops every worker in a database.  The launcher starts them again if it is still there. */
extern void jobs_stop_database(Oid database);

/* Called after each commit that wrote WAL. */
extern void jobs_wake_wal_readers(void);

/* For workers.  job_attach() is false if the job has gone, or has a worker already. */
extern bool job_attach(uint64 id);
extern Job *job_find_by_id(uint64 id);
extern void job_await_suspension(void);
extern uint64 job_wakeups(void);
extern bool job_stop_requested(void);

/* False if the job was woken after job_wakeups() gave this count; the worker must look again. */
extern bool job_finish(uint64 wakeups);

/* Trouble that the worker is riding out.  Clearing it also ends the back-off between restarts. */
extern void job_report_trouble(const Trouble *trouble);
extern void job_clear_trouble(void);

/* Takes max_retries from the server's options. */
extern void job_limit_retries(List *options);

/* After a failure that followed so many others.  If it is one too many, makes the trouble final. */
extern bool job_runs_out_of_retries(Trouble *trouble, int earlier_failures);

/* For a worker that is about to exit because of it.  Says whether the message is new. */
extern bool job_report_failure(const ErrorData *error);

#endif
