/*
 * module.c
 *	  The entry point of the gcsink_grpc library, and the settings of its channels.
 */
#include "postgres.h"

#include <grpc/grpc.h>
#include <grpc/grpc_security.h>
#include <limits.h>
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif

#include "transport/grpc/pump.h"
#include "transport/signals.h"

PG_MODULE_MAGIC;

/* Room for the largest row of any service, 256 MB, in one message. */
#define MAX_MESSAGE_BYTES (272 * 1024 * 1024)

/* Trailers carry error details, and too small a cap would hide the error itself. */
#define MAX_METADATA_BYTES (1024 * 1024)

static grpc_arg
integer_arg(char *key, int value)
{
	return (grpc_arg){.type = GRPC_ARG_INTEGER, .key = key, .value.integer = value};
}

static grpc_channel *
open_channel(const char *target, bool plaintext, const char *trusted_pem)
{
	grpc_arg settings[] = {
		{.type = GRPC_ARG_STRING,
		 .key = GRPC_ARG_PRIMARY_USER_AGENT_STRING,
		 .value.string = "gcsink"},
		integer_arg(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, MAX_MESSAGE_BYTES),
		integer_arg(GRPC_ARG_MAX_METADATA_SIZE, MAX_METADATA_BYTES),
		integer_arg(GRPC_ARG_ENABLE_HTTP_PROXY, !plaintext),
		integer_arg(GRPC_ARG_ENABLE_CHANNELZ, false),

		/* Only callers know what is safe to send again, and DNS records have no say in it. */
		integer_arg(GRPC_ARG_ENABLE_RETRIES, false),
		integer_arg(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, true),

		/* A new channel makes a new connection, and an old one retries soon. */
		integer_arg(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, true),
		integer_arg(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100),
		integer_arg(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500),

		/* Ping while calls are open, except an emulator, which would hang up on us for it. */
		integer_arg(GRPC_ARG_KEEPALIVE_TIME_MS, plaintext ? INT_MAX : 60 * 1000),
		integer_arg(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20 * 1000),
		integer_arg(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0),

		/* Close an unused connection before a NAT or the service silently drops it. */
		integer_arg(GRPC_ARG_CLIENT_IDLE_TIMEOUT_MS, 2 * 60 * 1000),
	};
	grpc_channel_args args = {lengthof(settings), settings};
	grpc_channel_credentials *security;
	grpc_channel *channel;
	sigset_t mask;

	signals_block(&mask);
	security = plaintext ? grpc_insecure_credentials_create()
						 : grpc_ssl_credentials_create(trusted_pem, NULL, NULL, NULL);
	channel = grpc_channel_create(target, security, &args);
	grpc_channel_credentials_release(security);
	signals_restore(&mask);
	return channel;
}

static void
close_channel(grpc_channel *channel)
{
	sigset_t mask;

	signals_block(&mask);
	grpc_channel_destroy(channel);
	signals_restore(&mask);
}

const GrpcModule *
gcsink_grpc_module(void)
{
	static const GrpcModule module = {
		.version = GRPC_MODULE_VERSION,
		.start = pump_start,
		.open_channel = open_channel,
		.close_channel = close_channel,
		.open_call = pump_open_call,
		.send = pump_send,
		.peek = pump_peek,
		.poll = pump_poll,
		.result = pump_result,
		.expire = pump_expire,
		.close_call = pump_close_call,
	};

	return &module;
}
