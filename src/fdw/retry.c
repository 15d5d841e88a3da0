/*
 * retry.c
 *	  Repairs to the outbox: retrying rejected rows, and discarding pending ones.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "delivery/catalog.h"
#include "delivery/jobs.h"
#include "delivery/rejected.h"
#include "fdw/pending.h"
#include "fdw/reader.h"
#include "fdw/retry.h"

/* A statement's rejection has no place among the rounds, so the WAL tells which came first. */
#define PRECEDES_CHUNK "(r.position >= 0 OR r.stored_at < $3)"

/* Only its rejection keeps a replay from appending a row, so that stays while there can be one. */
#define IS_BEYOND_REPLAY \
	"NOT EXISTS (SELECT FROM gcsink.rounds WHERE destination = r.writer AND number = r.position)" \
	" AND NOT EXISTS (SELECT FROM gcsink.subscription_progress p" \
	"	WHERE p.subscription = r.subscription AND r.ordinal < $3" \
	"		AND r.position >= p.end_lsn - '0/0')"

/* A statement's rejection that no delivered change has superseded is newer than all of those. */
#define OLDEST_FIRST "CASE WHEN position < 0 THEN stored_at END NULLS FIRST, position, ordinal"

static void
add_pair(StringInfo keys, StringInfo ordinals, int64 key, int64 ordinal)
{
	appendBinaryStringInfoNT(keys, (char *) &key, sizeof(key));
	appendBinaryStringInfoNT(ordinals, (char *) &ordinal, sizeof(ordinal));
}

void
retry_supersede(const Chunk *chunk, OutboxScan *scan, Stamp stamp)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink supersede", ALLOCSET_DEFAULT_SIZES);
	MemoryContext previous = MemoryContextSwitchTo(context);
	Bytes frame = outbox_frame(scan);
	int64 ordinal = (int64) stamp.ordinal;
	StringInfoData keys;
	StringInfoData ordinals;
	TableDesc *table;
	Value *new_row;
	Value *old_row;
	Record record;
	bool truncates = false;

	initStringInfo(&keys);
	initStringInfo(&ordinals);
	frame_read_record(&frame, &record);
	table = table_decode(record_read_table(&record));
	new_row = palloc(sizeof(Value) * table->column_count);
	old_row = palloc(sizeof(Value) * table->column_count);
	while (frame_read_record(&frame, &record))
	{
		ordinal++;
		truncates = record.operation == OPERATION_TRUNCATE;
		if (!truncates && record_read_rows(&record, table, new_row, old_row))
			add_pair(&keys, &ordinals, rejection_key(table, old_row), ordinal);
		if (!truncates && record.operation != OPERATION_DELETE)
			add_pair(&keys, &ordinals, rejection_key(table, new_row), ordinal);
	}

	if (truncates)
		catalog_query("UPDATE gcsink.rejections r SET superseded = true"
					  " WHERE writer = $1 AND (position, ordinal) < ($2, $4) AND " PRECEDES_CHUNK,
					  PARAM_INT(chunk->destination), PARAM_INT(stamp.position),
					  PARAM_LSN(chunk->position), PARAM_INT(ordinal));
	else
		catalog_query("UPDATE gcsink.rejections r SET superseded = true"
					  " FROM unnest($4, $5) AS later (key_hash, ordinal)"
					  " WHERE r.writer = $1 AND r.key_hash = later.key_hash AND NOT r.superseded"
					  "	AND (r.position, r.ordinal) < ($2, later.ordinal) AND " PRECEDES_CHUNK,
					  PARAM_INT(chunk->destination), PARAM_INT(stamp.position),
					  PARAM_LSN(chunk->position),
					  param_int_array((int64 *) keys.data, keys.len / (int) sizeof(int64)),
					  param_int_array((int64 *) ordinals.data, ordinals.len / (int) sizeof(int64)));
	MemoryContextSwitchTo(previous);
	MemoryContextDelete(context);
}

/* Of two options with one name, the first counts. */
static List *
with_policy_of(List *current, List *options)
{
	const char *policy = option_text(current, "on_unrepresentable", NULL);

	return policy != NULL ? lcons(option_make("on_unrepresentable", policy), options) : options;
}

/* Other options stay as they were, since they may say where the row goes. */
static void
adopt_current_policy(TableDesc *table, const Sink *sink, Oid relation)
{
	table->options = with_policy_of(target_options(relation), table->options);
	for (Column *column = table->columns; column < table->columns + table->column_count; column++)
	{
		if (column->number != HIDDEN_KEY && get_attname(relation, column->number, true) != NULL)
			column->options = with_policy_of(
				options_normalize(sink, GetForeignColumnOptions(relation, column->number)),
				column->options);
	}
}

/* Leaves the change itself in frame. */
static Target *
open_rejection(Rows rows, Oid server_id, List *options, Bytes *frame)
{
	Oid role = rows_oid(rows, 0, "role");
	Connection *connection = connection_lookup(server_id, role);
	TableDesc *table;
	Record record;

	*frame = rows_bytes(rows, 0, "change");
	frame_read_record(frame, &record);
	table = table_decode(record_read_table(&record));
	if (options != NIL)
		table_apply_options(table, connection, options);
	else if (get_rel_relkind(record.table_id) == RELKIND_FOREIGN_TABLE)
		adopt_current_policy(table, connection->sink, record.table_id);
	return target_create(connection, role, record.table_id, table);
}

/* Afterwards every newer write has been delivered, and so has marked what it supersedes. */
static void
shut_out_newer_writes(const Target *target)
{
	if (pending_has_writes(target))
		ereport(
			ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
			errmsg("cannot retry rejected rows in a transaction that has written to their table"),
			errhint("Commit first."));
	pending_lock(target, true, NULL, -1);
	await_committed_writes(target);
}

/* The old key of an update was deleted the first time, and may be in use again. */
static void
write_again(const Target *target, Bytes frame)
{
	ChunkWriter *chunks = chunk_writer_begin(target);
	Value *new_row = palloc(sizeof(Value) * target->table->column_count);
	Value *old_row = palloc(sizeof(Value) * target->table->column_count);
	Record record;
	bool is_delete;

	frame_read_record(&frame, &record);
	record_read_rows(&record, target->table, new_row, old_row);
	is_delete = record.operation == OPERATION_DELETE;
	chunk_writer_add(chunks, record.operation, is_delete ? NULL : new_row,
					 is_delete ? old_row : NULL, NULL, 0);
	chunk_writer_flush(chunks);
}

int64
retry_through_outbox(int64 writer, Oid server_id, List *options)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink retry", ALLOCSET_DEFAULT_SIZES);
	MemoryContext previous = MemoryContextSwitchTo(context);
	Rows rows = catalog_query("SELECT role::oid, change FROM gcsink.rejections"
							  " WHERE writer = $1 AND key_hash IS NOT NULL"
							  "	AND pg_has_role($2, role, 'USAGE') LIMIT 1",
							  PARAM_INT(writer), PARAM_OID(GetUserId()));
	int64 count = 0;
	Rows stamps;
	Bytes frame;

	if (rows.count > 0)
		shut_out_newer_writes(open_rejection(rows, server_id, options, &frame));
	MemoryContextSwitchTo(previous);
	stamps = catalog_query("SELECT position, ordinal FROM gcsink.rejections r"
						   " WHERE writer = $1 AND pg_has_role($2, role, 'USAGE')"
						   "	AND " IS_BEYOND_REPLAY " ORDER BY " OLDEST_FIRST,
						   PARAM_INT(writer), PARAM_OID(GetUserId()), PARAM_INT(COPY_ORDINAL));
	MemoryContextSwitchTo(context);
	for (int i = 0; i < stamps.count; i++)
	{
		MemoryContextReset(context);
		rows = catalog_query("DELETE FROM gcsink.rejections"
							 " WHERE (writer, position, ordinal) = ($1, $2, $3)"
							 " RETURNING role::oid, change, superseded",
							 PARAM_INT(writer), PARAM_INT(rows_int(stamps, i, "position")),
							 PARAM_INT(rows_int(stamps, i, "ordinal")));
		if (rows.count > 0 && !rows_bool(rows, 0, "superseded"))
		{
			Target *target = open_rejection(rows, server_id, options, &frame);

			write_again(target, frame);
			count++;
		}
	}
	MemoryContextSwitchTo(previous);
	MemoryContextDelete(context);
	return count;
}

static int64
destination_of_relation(Oid relation_id, const char *server)
{
	Relation relation = table_open(relation_id, AccessShareLock);
	Target *target = NULL;

	if (relation->rd_rel->relkind == RELKIND_FOREIGN_TABLE)
		target = target_open(relation, InvalidOid);
	if (target == NULL || strcmp(target->connection->server_name, server) != 0)
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("\"%s\" is not a foreign table of server \"%s\"",
					   RelationGetRelationName(relation), server));
	table_close(relation, NoLock);
	return target->id;
}

int64
discard_pending(const char *server, Oid relation)
{
	int64 destination = OidIsValid(relation) ? destination_of_relation(relation, server) : 0;
	Rows rows;

	job_suspend(JOB_OUTBOX, server);

	/* Only what others have committed: this transaction still counts on its own chunks. */
	rows = catalog_query(
		"WITH chunks AS (DELETE FROM gcsink.outbox"
		"	WHERE server = $1 AND $2 IN (0, destination) AND xid <> $3"
		"	RETURNING destination, row_count, role),"
		" rounds AS (DELETE FROM gcsink.rounds WHERE destination IN (SELECT destination FROM chunks)"
		"	RETURNING destination),"
		" doubted AS (UPDATE gcsink.outbox_destinations SET doubt_since = clock_timestamp()"
		"	WHERE id IN (SELECT destination FROM rounds) AND NOT handed_over),"
		" streams AS (UPDATE gcsink.writers SET stream = NULL, journal = NULL, plan = ''"
		"	WHERE id IN (SELECT destination FROM chunks))"
		" SELECT sum(row_count) AS discarded,"
		"	bool_or(NOT pg_has_role($4, role, 'USAGE')) AS of_others FROM chunks",
		param_name(server), PARAM_INT(destination),
		PARAM_INT(U64FromFullTransactionId(GetTopFullTransactionIdIfAny())),
		PARAM_OID(GetUserId()));
	if (rows_bool(rows, 0, "of_others") &&
		!has_privs_of_role(GetUserId(), GetForeignServerByName(server, false)->owner))
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("must be owner of server \"%s\" to discard other roles' writes", server));
	return rows_int(rows, 0, "discarded");
}
