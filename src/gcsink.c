/*
 * gcsink.c
 *	  Loading the library: settings, shared memory, hooks and the launcher.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/shmem.h"
#include "utils/guc.h"

#include "cdc/ddl.h"
#include "delivery/commit.h"
#include "delivery/quota.h"
#include "delivery/worker.h"
#include "fdw/definition.h"
#include "fdw/pending.h"
#include "fdw/status.h"
#include "guards.h"
#include "privileges.h"
#include "settings.h"
#include "transport/endpoint.h"

PG_MODULE_MAGIC;

extern PGDLLEXPORT void _PG_init(void);

bool gcsink_synchronous_commit = true;
int gcsink_commit_timeout_ms = 30 * 1000;
int gcsink_max_backlog_kb = 1024 * 1024;
int gcsink_sender_memory_kb = 64 * 1024;

static shmem_request_hook_type next_shmem_request_hook;
static shmem_startup_hook_type next_shmem_startup_hook;

static void
define_settings(void)
{
	DefineCustomBoolVariable(
		"gcsink.synchronous_commit",
		"Makes COMMIT wait until writes to foreign tables have been delivered.", NULL,
		&gcsink_synchronous_commit, gcsink_synchronous_commit, PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomIntVariable(
		"gcsink.commit_timeout",
		"Sets how long COMMIT waits for delivery, and a read for delivery that is failing.",
		"Zero waits without end.", &gcsink_commit_timeout_ms, gcsink_commit_timeout_ms, 0, INT_MAX,
		PGC_USERSET, GUC_UNIT_MS, NULL, NULL, NULL);
	DefineCustomIntVariable(
		"gcsink.max_backlog",
		"Sets how much may wait for delivery to one remote table before further writes fail.", NULL,
		&gcsink_max_backlog_kb, gcsink_max_backlog_kb, 1, INT_MAX, PGC_SUSET, GUC_UNIT_KB, NULL,
		NULL, NULL);
	DefineCustomIntVariable("gcsink.sender_memory",
							"Sets the memory that a sender may use for unacknowledged rows.", NULL,
							&gcsink_sender_memory_kb, gcsink_sender_memory_kb, 1024, MAX_KILOBYTES,
							PGC_SIGHUP, GUC_UNIT_KB, NULL, NULL, NULL);
	DefineCustomIntVariable("gcsink.connection_lifetime",
							"Sets the age at which a connection to a service takes no new call.",
							NULL, &transport_connection_lifetime_s, transport_connection_lifetime_s,
							1, INT_MAX, PGC_SUSET, GUC_UNIT_S, NULL, NULL, NULL);
	MarkGUCPrefixReserved("gcsink");
}

static void
request_shmem(void)
{
	if (next_shmem_request_hook != NULL)
		next_shmem_request_hook();
	RequestAddinShmemSpace(add_size(jobs_shmem_size(), status_shmem_size()));
	RequestAddinShmemSpace(quota_shmem_size());
	RequestNamedLWLockTranche("gcsink", 1);
}

static void
initialize_shmem(void)
{
	if (next_shmem_startup_hook != NULL)
		next_shmem_startup_hook();
	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	jobs_shmem_init();
	status_shmem_init();
	quota_shmem_init();
	LWLockRelease(AddinShmemInitLock);
}

/* Without the preload, foreign tables can still be read and the output plugin used. */
void
_PG_init(void)
{
	define_settings();
	pending_register_callbacks();
	if (!process_shared_preload_libraries_in_progress)
		return;

	next_shmem_request_hook = shmem_request_hook;
	shmem_request_hook = request_shmem;
	next_shmem_startup_hook = shmem_startup_hook;
	shmem_startup_hook = initialize_shmem;
	commit_register_callbacks();
	guards_register();
	ddl_register_hook();
	definition_register_hook();
	privileges_register_hook();
	if (!IsBinaryUpgrade)
		launcher_register();
}
