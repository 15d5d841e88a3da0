/*
 * poll.c
 *	  What a session does while it waits for delivery.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "delivery/poll.h"
#include "transport/backoff.h"

#define MAX_POLL_MS 20
#define REPORT_MS 5000

bool
poll_pause(Wait *wait)
{
	if (GetCurrentTimestamp() >= wait->deadline)
		return false;
	backoff_sleep(Min(1 + wait->polls / 8, MAX_POLL_MS));
	wait->polls++;
	return true;
}

bool
poll_is_due(TimestampTz *last, int interval_ms)
{
	TimestampTz now = GetCurrentTimestamp();

	if (!TimestampDifferenceExceeds(*last, now, interval_ms))
		return false;
	*last = now;
	return true;
}

void
poll_report_failure(const char *name, int sqlstate, const char *message)
{
	ereport(ERROR, errcode(sqlstate), errmsg("delivery for \"%s\" has failed", name),
			errdetail_internal("%s", message));
}

void
poll_report_progress(Wait *wait, const char *name, const char *error, const char *progress)
{
	if (poll_is_due(&wait->last_report, REPORT_MS))
		ereport(NOTICE, errmsg("still waiting for \"%s\": %s", name, progress),
				error != NULL ? errdetail("Delivery is held up: %s", error) : 0);
}
