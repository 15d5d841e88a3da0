/*
 * quota.h
 *	  Keeping within the number of stages that a remote table takes in a day.
 */
#ifndef GCSINK_QUOTA_H
#define GCSINK_QUOTA_H

#include "sinks/sink.h"

extern Size quota_shmem_size(void);
extern void quota_shmem_init(void);

/* Counts one stage against Destination.daily_stages, or is false with when to ask again. */
extern bool quota_take(const Destination *destination, TimestampTz now, TimestampTz *retry_at);

#endif
