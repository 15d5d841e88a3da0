/*
 * module.h
 *	  What the gcsink_grpc library offers to gcsink.
 *
 * None of these functions calls into PostgreSQL, so none raises.  All are for the main thread.
 */
#ifndef GCSINK_GRPC_MODULE_H
#define GCSINK_GRPC_MODULE_H

#include "transport/rpc.h"

/* An upgrade can replace the library under a running server.  Raise this with any change here. */
#define GRPC_MODULE_VERSION 4

struct grpc_channel;
typedef struct PumpedCall PumpedCall;

/* How a call ended.  The bytes belong to the call. */
typedef struct CallResult
{
	StatusCode code;
	Bytes message;
	Bytes details;
	bool never_sent;
} CallResult;

typedef struct GrpcModule
{
	int version;

	/*
	 * Starts gRPC and the pump thread, which adds to the eventfd whenever a call has something for
	 * poll().  Returns 0 or an errno.
	 */
	int (*start)(int wakeup_fd);

	/* With TLS, trusted_pem replaces the system's roots unless it is NULL. */
	struct grpc_channel *(*open_channel)(const char *target, bool plaintext,
										 const char *trusted_pem);
	void (*close_channel)(struct grpc_channel *channel);

	/* These two fail only for want of memory. */
	PumpedCall *(*open_call)(struct grpc_channel *channel, const char *method,
							 const RpcHeader *headers, int nheaders, int timeout_ms);
	bool (*send)(PumpedCall *call, Bytes head, Bytes tail, bool last);

	/* peek() tells what poll() would return, and takes nothing. */
	RpcEvent (*peek)(PumpedCall *call);
	RpcEvent (*poll)(PumpedCall *call, Bytes *message);
	CallResult (*result)(PumpedCall *call);

	/* Makes the call end with DEADLINE_EXCEEDED. */
	void (*expire)(PumpedCall *call);
	void (*close_call)(PumpedCall *call);
} GrpcModule;

extern PGDLLEXPORT const GrpcModule *gcsink_grpc_module(void);

#endif
