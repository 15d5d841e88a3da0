/*
 * pump.h
 *	  Calls driven by the pump thread.  module.h describes each function.
 */
#ifndef GCSINK_GRPC_PUMP_H
#define GCSINK_GRPC_PUMP_H

#include "transport/grpc/module.h"

extern int pump_start(int wakeup_fd);
extern PumpedCall *pump_open_call(struct grpc_channel *channel, const char *method,
								  const RpcHeader *headers, int nheaders, int timeout_ms);
extern bool pump_send(PumpedCall *call, Bytes head, Bytes tail, bool last);
extern RpcEvent pump_peek(PumpedCall *call);
extern RpcEvent pump_poll(PumpedCall *call, Bytes *message);
extern CallResult pump_result(PumpedCall *call);
extern void pump_expire(PumpedCall *call);
extern void pump_close_call(PumpedCall *call);

#endif
