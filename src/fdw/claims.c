/*
 * claims.c
 *	  Whether the keys that a statement gives to rows are free.
 *
 * A key that the statement has not touched is as it was when the statement began, so many can be
 * looked up at once, and later.  If a trigger, a function or another part of the statement writes
 *to the destination, the transaction's own writes are consulted again for each key.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"

#include "change/text.h"
#include "fdw/claims.h"
#include "fdw/key_set.h"
#include "fdw/pending.h"
#include "fdw/reader.h"
#include "fdw/row.h"

struct Claims
{
	const Target *target;
	CommandId command;
	bool is_alone;
	KeySet *foreseen;
	KeySet *taken;
	KeySet *vacated;
	MemoryContext batch_context;
	List *unchecked; /* rows that have moved to a key that is yet to be looked up */
};

Claims *
claims_begin(const Target *target, bool is_alone)
{
	Claims *claims = palloc(sizeof(Claims));

	*claims = (Claims){
		target,
		GetCurrentCommandId(true),
		is_alone,
		key_set_create(),
		key_set_create(),
		key_set_create(),
		AllocSetContextCreate(CurrentMemoryContext, "gcsink claims", ALLOCSET_DEFAULT_SIZES)};
	return claims;
}

static bool
is_only_writer(const Claims *claims)
{
	return claims->is_alone && !pending_written_after(claims->target, claims->command);
}

static Value *
blank_row(const Claims *claims)
{
	return palloc0(sizeof(Value) * claims->target->table->column_count);
}

static Reader *
look_up(const Claims *claims, List *rows, CommandId before, bool only_own)
{
	bool *wanted = palloc0(sizeof(bool) * claims->target->table->column_count);

	return reader_begin(claims->target, &(ReadSpec){.scan.wanted = wanted,
													.by_key = true,
													.keys = rows,
													.only_keys = true,
													.only_own = only_own,
													.for_update = true,
													.before = before});
}

static bool
exists_now(const Claims *claims, Value *row, Bytes key)
{
	bool is_foreseen = key_set_contains(claims->foreseen, key);
	Reader *reader = look_up(claims, list_make1(row), InvalidCommandId, is_foreseen);
	bool exists = is_foreseen && !reader_has_own_writes(reader)
					  ? key_set_contains(claims->taken, key)
					  : reader_next(reader, blank_row(claims));

	reader_end(reader);
	return exists;
}

bool
claims_has_foreseen(Claims *claims, const Value *row)
{
	StringInfo key = makeStringInfo();
	Refusal refusal;

	return !destination_encode_key(claims->target->destination, row, key, &refusal) ||
		   key_set_contains(claims->foreseen, bytes_of_buffer(key));
}

void
claims_foresee(Claims *claims, List *rows)
{
	Value *found = blank_row(claims);
	List *unknown = NIL;
	StringInfoData key;
	Refusal refusal;
	Reader *reader;
	ListCell *cell;

	initStringInfo(&key);
	foreach (cell, rows)
	{
		if (destination_encode_key(claims->target->destination, lfirst(cell), &key, &refusal) &&
			key_set_add(claims->foreseen, bytes_of_buffer(&key)))
			unknown = lappend(unknown, lfirst(cell));
	}
	reader = look_up(claims, unknown, claims->command, false);
	while (reader_next(reader, found))
	{
		if (destination_encode_key(claims->target->destination, found, &key, &refusal))
			claims_take(claims, bytes_of_buffer(&key));
	}
	reader_end(reader);
}

bool
claims_is_free(Claims *claims, Value *row, Bytes key)
{
	return is_only_writer(claims) ? !key_set_contains(claims->taken, key)
								  : !exists_now(claims, row, key);
}

void
claims_take(Claims *claims, Bytes key)
{
	key_set_add(claims->taken, key);
}

static gcsink_noreturn void
report_duplicate(const Claims *claims, const Value *row)
{
	const TableDesc *table = claims->target->table;

	ereport(ERROR, errcode(ERRCODE_UNIQUE_VIOLATION),
			errmsg("duplicate key value in foreign table \"%s\"", table->name),
			errdetail("Key (%s) already exists.",
					  remote_text(bytes_of_string(row_describe_key(table, row)))));
}

static void
check_moves(Claims *claims)
{
	MemoryContext previous = MemoryContextSwitchTo(claims->batch_context);
	Reader *reader = look_up(claims, claims->unchecked, claims->command, false);
	Value *found = blank_row(claims);

	if (reader_next(reader, found))
		report_duplicate(claims, found);
	reader_end(reader);
	MemoryContextSwitchTo(previous);
	MemoryContextReset(claims->batch_context);
	claims->unchecked = NIL;
}

static void
check_later(Claims *claims, const Value *row)
{
	MemoryContext previous = MemoryContextSwitchTo(claims->batch_context);

	claims->unchecked = lappend(claims->unchecked, row_copy_key(claims->target->table, row));
	MemoryContextSwitchTo(previous);
	if (list_length(claims->unchecked) == CLAIM_BATCH_ROWS)
		check_moves(claims);
}

/* A statement moves a row once, so a key that it has filled stays so. */
void
claims_move(Claims *claims, Value *row, Bytes old_key, Bytes new_key)
{
	if (!claims_is_free(claims, row, new_key))
		report_duplicate(claims, row);
	if (!is_only_writer(claims))
		return;
	if (!key_set_contains(claims->vacated, new_key))
		check_later(claims, row);
	claims_take(claims, new_key);
	key_set_add(claims->vacated, old_key);
}

void
claims_end(Claims *claims)
{
	if (claims->unchecked != NIL)
		check_moves(claims);
	key_set_clear(claims->foreseen);
	key_set_clear(claims->taken);
	key_set_clear(claims->vacated);
}
