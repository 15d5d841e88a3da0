/*
 * quota.c
 *	  Keeping within the number of stages that a remote table takes in a day.
 *
 * A part of the quota can be spent at once, and the rest comes back evenly over the day.  Accounts
 * are in shared memory, since senders come and go and several may write to one table.
 */
#include "postgres.h"

#include "storage/shmem.h"
#include "storage/spin.h"
#include "utils/timestamp.h"

#include "delivery/quota.h"

#define ACCOUNTS 4096
#define PROBES 16
#define BURST_DIVISOR 6

typedef struct Account
{
	uint64 table;
	TimestampTz repaid_at; /* from then on the account is free */
} Account;

static struct
{
	slock_t mutex;
	Account accounts[ACCOUNTS];
} * ledger;

Size
quota_shmem_size(void)
{
	return sizeof(*ledger);
}

void
quota_shmem_init(void)
{
	bool found;

	ledger = ShmemInitStruct("gcsink quotas", sizeof(*ledger), &found);
	if (found)
		return;
	memset(ledger, 0, sizeof(*ledger));
	SpinLockInit(&ledger->mutex);
}

/* If none is free, the table takes over the least debt of another. */
static Account *
find_account(uint64 table)
{
	Account *least = NULL;

	for (uint64 i = 0; i < PROBES; i++)
	{
		Account *account = &ledger->accounts[(table + i) % ACCOUNTS];

		if (account->table == table)
			return account;
		if (least == NULL || account->repaid_at < least->repaid_at)
			least = account;
	}
	least->table = table;
	return least;
}

bool
quota_take(const Destination *destination, TimestampTz now, TimestampTz *retry_at)
{
	int burst = destination->daily_stages / BURST_DIVISOR;
	int64 period = USECS_PER_DAY / (destination->daily_stages - burst);
	uint64 table = bytes_hash(bytes_of_string(destination->address), 0);
	TimestampTz allowed_at;
	Account *account;

	SpinLockAcquire(&ledger->mutex);
	account = find_account(table);
	allowed_at = account->repaid_at - (burst - 1) * period;
	if (allowed_at <= now)
		account->repaid_at = Max(account->repaid_at, now) + period;
	SpinLockRelease(&ledger->mutex);
	if (allowed_at <= now)
		return true;

	if (*retry_at != allowed_at)
		ereport(LOG,
				errmsg("gcsink is holding back rows for %s table \"%s\" for %ld ms",
					   destination->sink->title, destination->address,
					   TimestampDifferenceMilliseconds(now, allowed_at)),
				errdetail("That keeps it within its daily quota of jobs."));
	*retry_at = allowed_at;
	return false;
}
