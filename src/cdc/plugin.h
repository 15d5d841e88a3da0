/*
 * plugin.h
 *	  What a subscription's decoder asks of the output plugin, beyond its options.
 */
#ifndef GCSINK_PLUGIN_H
#define GCSINK_PLUGIN_H

#include "replication/logical.h"

/* Has it send OPERATION_PARTITION and OPERATION_UNREADABLE records.  The format must be protobuf.
 */
extern void plugin_serve_subscription(LogicalDecodingContext *decoding, Oid owner);

#endif
