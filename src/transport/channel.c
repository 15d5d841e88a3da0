/*
 * channel.c
 *	  Loads gRPC on first use, and shares its channels among calls.
 */
#include "postgres.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "storage/fd.h"
#include "storage/ipc.h"
#include "utils/memutils.h"

#include "transport/channel.h"
#include "transport/file.h"
#include "transport/wait.h"

/* Our eventfd, and gRPC's pollers with their own wake-up descriptors. */
#define GRPC_DESCRIPTORS 5

/* Google takes so many calls on a connection, and gRPC would queue the others. */
#define CALLS_PER_CHANNEL 100

/* Google's front ends cut a connection after an hour, with whatever is in flight on it. */
int transport_connection_lifetime_s = 40 * 60;

const GrpcModule *grpc_module;
pgsocket grpc_wakeup_fd = PGINVALID_SOCKET;

static dlist_head channels = DLIST_STATIC_INIT(channels);

static void
exit_at_once(int status, void *unused)
{
#ifdef GCSINK_COVERAGE
	extern void __gcov_dump(void);

	__gcov_dump();
#endif
	(void) fflush(NULL);
	_exit(status);
}

/*
 * exit() would free OpenSSL's state under gRPC's threads, and their crash would restart the
 * cluster.  gRPC cannot be stopped promptly, so skip the libraries' exit handlers instead.  Those
 * run newest first: registering this late puts ours ahead of them all, yet behind proc_exit()'s
 * own clean-up.
 */
static void
skip_exit_handlers(int status, Datum unused)
{
	(void) on_exit(exit_at_once, NULL);
}

static void
load_grpc(void)
{
	const GrpcModule *(*entry_point)(void);
	const GrpcModule *module;

	/* gRPC logs to raw stderr, and only what a call's status says as well. */
	(void) setenv("GRPC_VERBOSITY", "NONE", false);

	entry_point = (const GrpcModule *(*) (void) ) load_external_function(
		"gcsink_grpc", "gcsink_grpc_module", true, NULL);
	module = entry_point();
	if (module->version != GRPC_MODULE_VERSION)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("libraries \"gcsink\" and \"gcsink_grpc\" are from different releases"),
				errhint("Restart the server to finish upgrading gcsink."));

	if (grpc_wakeup_fd == PGINVALID_SOCKET)
	{
		grpc_wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
		if (grpc_wakeup_fd == PGINVALID_SOCKET)
			ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_RESOURCES),
					errmsg("could not create an event descriptor: %m"));
		for (int i = 0; i < GRPC_DESCRIPTORS; i++)
			ReserveExternalFD();
		on_proc_exit(skip_exit_handlers, (Datum) 0);
	}

	errno = module->start(grpc_wakeup_fd);
	if (errno != 0)
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_RESOURCES),
				errmsg("could not start a thread for gRPC: %m"));
	grpc_module = module;
}

static Channel *
open_channel(const Endpoint *endpoint, const char *ca_file)
{
	const char *trusted_pem = ca_file[0] != '\0' ? ca_file_read(ca_file) : NULL;

	/* The scheme keeps an address from choosing another, such as "unix:". */
	const char *target = psprintf("dns:///%s", endpoint->address);
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink channel", ALLOCSET_SMALL_SIZES);
	Channel *channel = MemoryContextAllocZero(context, sizeof(Channel));

	channel->context = context;
	channel->address = MemoryContextStrdup(context, endpoint->address);
	channel->ca_file = MemoryContextStrdup(context, ca_file);
	channel->plaintext = endpoint->plaintext;
	channel->retire_at = transport_clock_ms() + transport_connection_lifetime_s * INT64CONST(1000);

	if (!AcquireExternalFD())
		ereport(ERROR, errcode(ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION),
				errmsg("could not connect to \"%s\"", endpoint->address),
				errdetail("There are too many open files in this process."),
				errhint("Raise \"max_files_per_process\" and the system's limit on open files."));
	channel->handle = grpc_module->open_channel(target, endpoint->plaintext, trusted_pem);
	MemoryContextSetParent(context, TopMemoryContext);
	dlist_push_head(&channels, &channel->node);
	return channel;
}

static void
close_if_unused(Channel *channel)
{
	if (channel->calls > 0)
		return;
	grpc_module->close_channel(channel->handle);
	ReleaseExternalFD();
	dlist_delete(&channel->node);
	MemoryContextDelete(channel->context);
}

Channel *
channel_acquire(const Endpoint *endpoint)
{
	const char *ca_file = endpoint->plaintext || endpoint->ca_file == NULL ? "" : endpoint->ca_file;
	int64 now = transport_clock_ms();
	Channel *found = NULL;
	dlist_mutable_iter iter;

	if (grpc_module == NULL)
		load_grpc();

	dlist_foreach_modify (iter, &channels)
	{
		Channel *channel = dlist_container(Channel, node, iter.cur);

		if (now >= channel->retire_at)
			close_if_unused(channel);
		else if (channel->calls < CALLS_PER_CHANNEL && channel->plaintext == endpoint->plaintext &&
				 strcmp(channel->address, endpoint->address) == 0 &&
				 strcmp(channel->ca_file, ca_file) == 0)
			found = channel;
	}
	if (found == NULL)
		found = open_channel(endpoint, ca_file);
	found->calls++;
	return found;
}

void
channel_release(Channel *channel)
{
	channel->calls--;
	if (transport_clock_ms() >= channel->retire_at)
		close_if_unused(channel);
}

void
channel_retire(Channel *channel)
{
	channel->retire_at = 0;
}
