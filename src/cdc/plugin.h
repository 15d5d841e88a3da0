/*
 * plugin.h
 *	  What a subscription's decoder asks of the output plugin, beyond its options.
 */
#ifndef GCSINK_PLUGIN_H
#define GCSINK_PLUGIN_H

#include "replication/logical.h"

#include "change/record.h"

/* Has it send what only a subscription needs.  The format must be protobuf. */
extern void plugin_serve_subscription(LogicalDecodingContext *decoding, Oid owner);

/*
 * Of such an OPERATION_TRUNCATE_PARTITION: the partitions' OIDs, and what partition_bounds() gave
 * for them all, or NULL.
 */
extern Node *plugin_read_bounds(const Record *record, List **partitions);

#endif
