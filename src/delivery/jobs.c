/*
 * jobs.c
 *	  The shared list of work that needs a background worker.
 */
#include "postgres.h"

#include <signal.h>

#include "access/xlog.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/shmem.h"
#include "utils/builtins.h"
#include "utils/pg_lsn.h"
#include "utils/timestamp.h"

#include "bytes.h"
#include "compat.h"
#include "delivery/commit.h"
#include "delivery/jobs.h"
#include "delivery/locks.h"
#include "sinks/options.h"
#include "transport/backoff.h"

#define STOP_POLL_MS 5

JobTable *job_table = NULL;
Job *my_job = NULL;

static uint64 wakeups_at_attach;
static int max_retries = PG_INT32_MAX;

/* Jobs beyond the number of workers wait their turn, and show why. */
static int
job_capacity(void)
{
	return 2 * max_worker_processes + 64;
}

Size
jobs_shmem_size(void)
{
	return add_size(offsetof(JobTable, jobs), mul_size(job_capacity(), sizeof(Job)));
}

void
jobs_shmem_init(void)
{
	bool found;

	job_table = ShmemInitStruct("gcsink jobs", jobs_shmem_size(), &found);
	if (found)
		return;
	memset(job_table, 0, jobs_shmem_size());
	job_table->lock = &GetNamedLWLockTranche("gcsink")->lock;
	job_table->capacity = job_capacity();
}

void
jobs_require_preload(void)
{
	if (job_table == NULL)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("gcsink is not in \"shared_preload_libraries\""),
			errdetail("Writes are delivered by background workers that start with the server."),
			errhint(
				"Add gcsink to \"shared_preload_libraries\" in postgresql.conf, and restart the server."));
}

static Job *
find_job(JobKind kind, Oid database, const char *name)
{
	for (Job *job = job_table->jobs; job < job_table->jobs + job_table->used; job++)
	{
		if (job->kind == kind && job->database == database && namestrcmp(&job->name, name) == 0)
			return job;
	}
	return NULL;
}

Job *
job_find_by_id(uint64 id)
{
	for (Job *job = job_table->jobs; job < job_table->jobs + job_table->used; job++)
	{
		if (job->kind != JOB_FREE && job->id == id)
			return job;
	}
	return NULL;
}

static Job *
add_job(JobKind kind, Oid database, const char *name)
{
	for (int i = 0; i < job_table->capacity; i++)
	{
		Job *job = &job_table->jobs[i];

		if (job->kind != JOB_FREE)
			continue;
		*job = (Job){.kind = kind, .database = database, .id = ++job_table->last_id};
		namestrcpy(&job->name, name);
		job->last_exit = GetCurrentTimestamp();
		job_table->used = Max(job_table->used, i + 1);
		return job;
	}
	job_table->overflowed = true;
	return NULL;
}

uint64
job_wake(JobKind kind, Oid database, const char *name)
{
	uint64 wakeups = 0;
	Latch *latch;
	Job *job;

	if (job_table == NULL || RecoveryInProgress())
		return 0;
	LWLockAcquire(job_table->lock, LW_EXCLUSIVE);
	job = find_job(kind, database, name);
	if (job == NULL)
		job = add_job(kind, database, name);
	latch = job_table->launcher;
	if (job != NULL)
	{
		wakeups = job->wakeups = ++job_table->last_id;
		job->finished = false;
		job->failures = Min(job->failures, 1);
		if (job->latch != NULL)
			latch = job->latch;
	}
	LWLockRelease(job_table->lock);

	if (latch != NULL)
		SetLatch(latch);
	return wakeups;
}

bool
job_inspect(JobKind kind, const char *name, Job *copy)
{
	Job *job;

	if (job_table == NULL)
		return false;
	LWLockAcquire(job_table->lock, LW_SHARED);
	job = find_job(kind, MyDatabaseId, name);
	if (job != NULL)
		*copy = *job;
	LWLockRelease(job_table->lock);
	return job != NULL;
}

/* Asks first, since a worker that drains spares the next one the wait after doubt.  SIGINT ends it.
 */
static void
stop_worker(Job *job, pid_t pid, bool gently)
{
	TimestampTz start = GetCurrentTimestamp();
	bool terminated = false;

	for (;;)
	{
		bool running;

		LWLockAcquire(job_table->lock, LW_EXCLUSIVE);
		running = pid != 0 && job->pid == pid;
		if (running && !job->stop_requested)
		{
			job->stop_requested = true;
			SetLatch(job->latch);
		}
		if (running && !terminated &&
			(!gently || !job->is_at_work ||
			 TimestampDifferenceExceeds(start, GetCurrentTimestamp(), STOP_GRACE_MS)))
			terminated = kill(pid, SIGINT) == 0;
		LWLockRelease(job_table->lock);
		if (!running)
			return;
		backoff_sleep(STOP_POLL_MS);
	}
}

uint64
job_name_hash(JobKind kind, const char *name)
{
	return bytes_hash(bytes_of_string(name), kind);
}

void
job_suspend(JobKind kind, const char *name)
{
	Job *job;
	pid_t pid;

	jobs_require_preload();
	if (!lock_acquire(LOCK_SPACE_JOB, job_name_hash(kind, name), ExclusiveLock))
		return;
	commit_wakes_job(kind, name);

	LWLockAcquire(job_table->lock, LW_SHARED);
	job = find_job(kind, MyDatabaseId, name);
	pid = job != NULL ? job->pid : 0;
	LWLockRelease(job_table->lock);
	if (job == NULL)
		return;
	stop_worker(job, pid, true);

	/* What the last worker reported may no longer hold once this transaction commits. */
	LWLockAcquire(job_table->lock, LW_EXCLUSIVE);
	if (job == find_job(kind, MyDatabaseId, name))
	{
		job->trouble.since = 0;
		job->failures = 0;
		job->stream = (StreamStatus){0};
	}
	LWLockRelease(job_table->lock);
}

bool
job_is_suspended_by_me(JobKind kind, const char *name)
{
	LOCKTAG tag = lock_tag(LOCK_SPACE_JOB, job_name_hash(kind, name));

	return lock_held_by_me(&tag, ExclusiveLock);
}

void
job_await_suspension(void)
{
	lock_acquire(LOCK_SPACE_JOB, job_name_hash(my_job->kind, NameStr(my_job->name)), ShareLock);
}

void
jobs_stop_database(Oid database)
{
	for (int i = 0; job_table != NULL && i < job_table->capacity; i++)
	{
		Job *job = &job_table->jobs[i];
		pid_t pid;

		LWLockAcquire(job_table->lock, LW_SHARED);
		pid = job->kind != JOB_FREE && job->database == database ? job->pid : 0;
		LWLockRelease(job_table->lock);
		stop_worker(job, pid, false);
	}
}

/* Takes no lock: a decoder that is missed finds the commit at its next poll. */
void
jobs_wake_wal_readers(void)
{
	for (int i = 0; i < job_table->used; i++)
	{
		volatile Job *job = &job_table->jobs[i];
		Latch *latch = job->wal_reader;

		if (latch != NULL && job->database == MyDatabaseId)
			SetLatch(latch);
	}
}

static void
job_detach(int code, Datum argument)
{
	Latch *launcher;

	LWLockReleaseAll();
	LWLockAcquire(job_table->lock, LW_EXCLUSIVE);
	my_job->pid = 0;
	my_job->latch = NULL;
	my_job->last_exit = GetCurrentTimestamp();
	my_job->failures = my_job->finished || my_job->stop_requested ? 0 : my_job->failures + 1;
	my_job->stop_requested = my_job->is_at_work = false;
	launcher = job_table->launcher;
	LWLockRelease(job_table->lock);
	if (launcher != NULL)
		SetLatch(launcher);
}

bool
job_attach(uint64 id)
{
	Job *job;

	LWLockAcquire(job_table->lock, LW_EXCLUSIVE);
	job = job_find_by_id(id);
	if (job != NULL && job->pid == 0)
	{
		my_job = job;
		job->pid = MyProcPid;
		job->latch = MyLatch;
		job->failing = false;
		wakeups_at_attach = job->wakeups;
	}
	LWLockRelease(job_table->lock);

	/* Registered before the database connection's, so it runs once that has been wound up. */
	if (my_job != NULL)
		before_shmem_exit(job_detach, (Datum) 0);
	return my_job != NULL;
}

uint64
job_wakeups(void)
{
	uint64 wakeups;

	LWLockAcquire(job_table->lock, LW_SHARED);
	wakeups = my_job->wakeups;
	LWLockRelease(job_table->lock);
	return wakeups;
}

bool
job_stop_requested(void)
{
	return ((volatile Job *) my_job)->stop_requested;
}

bool
job_finish(uint64 wakeups)
{
	bool finished;

	LWLockAcquire(job_table->lock, LW_EXCLUSIVE);
	finished = my_job->finished = my_job->wakeups == wakeups;
	LWLockRelease(job_table->lock);
	return finished;
}

void
job_report_trouble(const Trouble *trouble)
{
	LWLockAcquire(job_table->lock, LW_EXCLUSIVE);
	if (!my_job->failing)
	{
		my_job->trouble = *trouble;
		my_job->failed_wakeups = 0;
	}
	LWLockRelease(job_table->lock);
}

void
job_clear_trouble(void)
{
	LWLockAcquire(job_table->lock, LW_EXCLUSIVE);
	if (!my_job->failing)
	{
		my_job->trouble.since = 0;
		my_job->failed_wakeups = 0;
		my_job->failures = 0;
	}
	LWLockRelease(job_table->lock);
}

void
job_limit_retries(List *options)
{
	max_retries = option_integer(options, "max_retries", PG_INT32_MAX);
}

bool
job_runs_out_of_retries(Trouble *trouble, int earlier_failures)
{
	char summary[256];

	if (earlier_failures < max_retries)
		return false;
	snprintf(summary, sizeof(summary), "delivery has used up \"max_retries\", and waits for %s",
			 my_job->kind == JOB_OUTBOX ? "any ALTER SERVER" : "gcsink.resume_subscription()");
	trouble_set(trouble, trouble->sqlstate, summary, trouble->message, NULL);
	trouble->is_final = true;
	ereport(WARNING, errcode(trouble->sqlstate),
			errmsg("gcsink has stopped delivering for \"%s\"", NameStr(my_job->name)),
			errdetail_internal("%s", trouble->message));
	return true;
}

bool
job_report_failure(const ErrorData *error)
{
	Trouble trouble;
	int failures;
	bool is_new;

	LWLockAcquire(job_table->lock, LW_EXCLUSIVE);
	my_job->failing = true;
	is_new = trouble_set_error(&my_job->trouble, error);
	my_job->failed_wakeups = wakeups_at_attach != 0 ? wakeups_at_attach : my_job->wakeups;
	trouble = my_job->trouble;
	failures = my_job->failures;
	LWLockRelease(job_table->lock);

	/* An outbox sender counts for each of its tables. */
	if (my_job->kind == JOB_SUBSCRIPTION && job_runs_out_of_retries(&trouble, failures))
	{
		LWLockAcquire(job_table->lock, LW_EXCLUSIVE);
		my_job->trouble = trouble;
		LWLockRelease(job_table->lock);
	}
	return is_new;
}

bool
job_has_failed(const Job *job, uint64 wakeups)
{
	return trouble_needs_help(&job->trouble) &&
		   (job->failed_wakeups >= wakeups || job->trouble.is_final);
}

/* The jobs of this database, for the status views. */
GCSINK_SQL_FUNCTION(gcsink_job_status)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;

	InitMaterializedSRF(fcinfo, 0);
	for (int i = 0; job_table != NULL && i < job_table->capacity; i++)
	{
		const char *error;
		Job job;

		LWLockAcquire(job_table->lock, LW_SHARED);
		job = job_table->jobs[i];
		LWLockRelease(job_table->lock);
		error =
			job.kind == JOB_SUBSCRIPTION
				? trouble_shown_error(NameStr(job.name), job.trouble.sqlstate, job.trouble.message)
				: job.trouble.message;
		if (job.kind != JOB_FREE && job.kind != JOB_SCOUT && job.database == MyDatabaseId)
			tuplestore_putvalues(result->setResult, result->setDesc,
								 (Datum[]){BoolGetDatum(job.kind == JOB_SUBSCRIPTION),
										   NameGetDatum(&job.name), Int32GetDatum(job.pid),
										   CStringGetTextDatum(error),
										   BoolGetDatum(job_has_failed(&job, 1)),
										   LSNGetDatum(job.stream.delivered_lsn),
										   TimestampTzGetDatum(job.stream.oldest_unsent)},
								 (bool[]){false, false, job.pid == 0, job.trouble.since == 0, false,
										  XLogRecPtrIsInvalid(job.stream.delivered_lsn),
										  job.stream.oldest_unsent == 0});
	}
	PG_RETURN_VOID();
}
