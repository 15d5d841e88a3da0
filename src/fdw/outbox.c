/*
 * outbox.c
 *	  The table in which writes wait for delivery.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/heapam.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/index.h"
#include "commands/tablecmds.h"
#include "commands/vacuum.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "compat.h"
#include "crash_point.h"
#include "delivery/attempt.h"
#include "delivery/catalog.h"
#include "fdw/outbox.h"

/* The columns of gcsink.outbox, from 0. */
enum
{
	OUTBOX_DESTINATION,
	OUTBOX_XID,
	OUTBOX_POSITION,
	OUTBOX_SEQUENCE,
	OUTBOX_ROLE,
	OUTBOX_ROW_COUNT,
	OUTBOX_BYTE_COUNT,
	OUTBOX_SERVER,
	OUTBOX_ADDRESS,
	OUTBOX_FRAME,
	OUTBOX_COLUMNS
};

struct OutboxScan
{
	Relation table;
	SysScanDesc scan;
	HeapTuple tuple;
	Datum values[OUTBOX_COLUMNS];
	NameData server;
};

int64
destination_id(const char *server, const char *address)
{
	return (int64) bytes_hash(bytes_of_string(address),
							  bytes_hash(bytes_of_string(server), MyDatabaseId));
}

static Relation
open_outbox(LOCKMODE mode)
{
	Relation table = table_open(catalog_relation_id("outbox"), mode);

	if (RelationGetNumberOfAttributes(table) != OUTBOX_COLUMNS)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("the installed version of gcsink does not match its library"),
				errhint("Run ALTER EXTENSION gcsink UPDATE."));
	return table;
}

static void
insert_index_entries(Relation table, ItemPointer tid, const Datum *values)
{
	List *indexes = RelationGetIndexList(table);
	ListCell *cell;

	foreach (cell, indexes)
	{
		Relation index = index_open(lfirst_oid(cell), RowExclusiveLock);
		Datum keys[INDEX_MAX_KEYS];
		bool nulls[INDEX_MAX_KEYS] = {0};

		for (int i = 0; i < index->rd_index->indnatts; i++)
			keys[i] = values[index->rd_index->indkey.values[i] - 1];
		index_insert(index, keys, nulls, tid, table, UNIQUE_CHECK_NO, false, BuildIndexInfo(index));
		index_close(index, NoLock);
	}
}

void
outbox_insert(Chunk *chunk, const char *address, Bytes frame)
{
	Relation table = open_outbox(RowExclusiveLock);
	Datum values[OUTBOX_COLUMNS];
	bool nulls[OUTBOX_COLUMNS] = {0};
	HeapTuple tuple;

	chunk->xid = (int64) U64FromFullTransactionId(GetTopFullTransactionId());
	chunk->byte_count = (int32) frame.len;

	/* As good as a sequence, and it leaves the session's lastval() alone. */
	chunk->position = GetXLogInsertRecPtr();

	values[OUTBOX_DESTINATION] = Int64GetDatum(chunk->destination);
	values[OUTBOX_XID] = Int64GetDatum(chunk->xid);
	values[OUTBOX_POSITION] = LSNGetDatum(chunk->position);
	values[OUTBOX_SEQUENCE] = Int32GetDatum(chunk->sequence);
	values[OUTBOX_ROLE] = ObjectIdGetDatum(chunk->role);
	values[OUTBOX_ROW_COUNT] = Int32GetDatum(chunk->row_count);
	values[OUTBOX_BYTE_COUNT] = Int32GetDatum(chunk->byte_count);
	values[OUTBOX_SERVER] = param_name(chunk->server).value;
	values[OUTBOX_ADDRESS] = CStringGetTextDatum(address);
	values[OUTBOX_FRAME] = param_bytes(frame).value;
	tuple = heap_form_tuple(RelationGetDescr(table), values, nulls);

	CRASH_POINT("before_outbox_write");

	/* No slot has any use for these rows, and decoding them would cost as much as storing them. */
	heap_insert(table, tuple, GetCurrentCommandId(true), HEAP_INSERT_NO_LOGICAL, NULL);
	insert_index_entries(table, &tuple->t_self, values);
	CRASH_POINT("after_outbox_write");
	table_close(table, NoLock);
}

OutboxScan *
outbox_scan_destination(int64 destination, int64 xid, int32 sequence, Snapshot snapshot)
{
	OutboxScan *scan = palloc(sizeof(OutboxScan));
	ScanKeyData keys[3];

	ScanKeyInit(&keys[0], OUTBOX_DESTINATION + 1, BTEqualStrategyNumber, F_INT8EQ,
				Int64GetDatum(destination));
	ScanKeyInit(&keys[1], OUTBOX_XID + 1, BTEqualStrategyNumber, F_INT8EQ, Int64GetDatum(xid));
	ScanKeyInit(&keys[2], OUTBOX_SEQUENCE + 1, BTGreaterEqualStrategyNumber, F_INT4GE,
				Int32GetDatum(sequence));
	scan->table = open_outbox(AccessShareLock);
	scan->scan = systable_beginscan(scan->table, catalog_relation_id("outbox_pkey"), true, snapshot,
									xid != 0 ? 3 : 1, keys);
	return scan;
}

OutboxScan *
outbox_scan_server(const char *server, StrategyNumber strategy, int64 xid, Snapshot snapshot)
{
	OutboxScan *scan = palloc(sizeof(OutboxScan));
	ScanKeyData keys[2];

	namestrcpy(&scan->server, server);
	ScanKeyInit(&keys[0], OUTBOX_SERVER + 1, BTEqualStrategyNumber, F_NAMEEQ,
				NameGetDatum(&scan->server));
	ScanKeyInit(&keys[1], OUTBOX_XID + 1, strategy,
				strategy == BTEqualStrategyNumber ? F_INT8EQ : F_INT8GE, Int64GetDatum(xid));
	scan->table = open_outbox(AccessShareLock);
	scan->scan = systable_beginscan(scan->table, catalog_relation_id("outbox_server_xid_idx"), true,
									snapshot, 2, keys);
	return scan;
}

bool
outbox_next(OutboxScan *scan, Chunk *chunk)
{
	bool nulls[OUTBOX_COLUMNS];

	scan->tuple = systable_getnext(scan->scan);
	if (scan->tuple == NULL)
		return false;
	heap_deform_tuple(scan->tuple, RelationGetDescr(scan->table), scan->values, nulls);
	*chunk = (Chunk){
		.destination = DatumGetInt64(scan->values[OUTBOX_DESTINATION]),
		.xid = DatumGetInt64(scan->values[OUTBOX_XID]),
		.position = DatumGetLSN(scan->values[OUTBOX_POSITION]),
		.sequence = DatumGetInt32(scan->values[OUTBOX_SEQUENCE]),
		.role = DatumGetObjectId(scan->values[OUTBOX_ROLE]),
		.row_count = DatumGetInt32(scan->values[OUTBOX_ROW_COUNT]),
		.byte_count = DatumGetInt32(scan->values[OUTBOX_BYTE_COUNT]),
		.server = NameStr(*DatumGetName(scan->values[OUTBOX_SERVER])),
	};
	return true;
}

char *
outbox_address(OutboxScan *scan)
{
	return TextDatumGetCString(scan->values[OUTBOX_ADDRESS]);
}

Bytes
outbox_frame(OutboxScan *scan)
{
	bytea *frame = DatumGetByteaPCopy(scan->values[OUTBOX_FRAME]);

	return bytes_make(VARDATA_ANY(frame), VARSIZE_ANY_EXHDR(frame));
}

void
outbox_delete(OutboxScan *scan)
{
	LockRelation(scan->table, RowExclusiveLock);
	simple_heap_delete(scan->table, &scan->tuple->t_self);
}

void
outbox_end(OutboxScan *scan)
{
	systable_endscan(scan->scan);
	table_close(scan->table, AccessShareLock);
	pfree(scan);
}

/* Chunks of open and prepared transactions count too. */
static bool
holds_only(int64 destination, const int64 *xids, int count)
{
	OutboxScan *scan = palloc(sizeof(OutboxScan));
	SnapshotData dirty;
	Chunk chunk;
	bool is_listed = true;

	InitDirtySnapshot(dirty);
	scan->table = open_outbox(AccessShareLock);
	scan->scan = systable_beginscan(scan->table, InvalidOid, false, &dirty, 0, NULL);
	while (is_listed && outbox_next(scan, &chunk))
	{
		is_listed = false;
		for (int i = 0; i < count && chunk.destination == destination; i++)
			is_listed |= xids[i] == chunk.xid;
	}
	outbox_end(scan);
	return is_listed;
}

typedef struct Truncation
{
	Relation table;
	int64 destination;
	const int64 *xids;
	int count;
} Truncation;

/* Autovacuum locks just the TOAST table, and a GRANT just the row in pg_class. */
static bool
try_to_lock_all(Relation table)
{
	List *relations =
		list_concat(list_make2_oid(RelationGetRelid(table), table->rd_rel->reltoastrelid),
					RelationGetIndexList(table));
	ListCell *cell;

	if (catalog_query("SELECT FROM pg_class WHERE oid = $1 FOR UPDATE SKIP LOCKED",
					  PARAM_OID(RelationGetRelid(table)))
			.count == 0)
		return false;
	foreach (cell, relations)
	{
		if (!ConditionalLockRelationOid(lfirst_oid(cell), AccessExclusiveLock))
			return false;
	}
	return true;
}

/* Nothing is logged for logical decoding, as nothing was of the rows. */
static void
truncate_or_raise(void *argument)
{
	const Truncation *truncation = argument;

	if (!try_to_lock_all(truncation->table) ||
		!holds_only(truncation->destination, truncation->xids, truncation->count))
		ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE), errmsg("the outbox is in use"));
	truncate_unpublished(truncation->table);
}

/* The first look spares others, and standbys, a lock that is of no use. */
bool
outbox_try_truncate(int64 destination, const int64 *xids, int count)
{
	Truncation truncation = {open_outbox(AccessShareLock), destination, xids, count};
	bool is_done = vacuum_may_truncate((StdRdOptions *) truncation.table->rd_options) &&
				   holds_only(destination, xids, count) &&
				   attempt(truncate_or_raise, &truncation) == NULL;

	table_close(truncation.table, NoLock);
	return is_done;
}

bool
outbox_holds_server(const char *server)
{
	SnapshotData dirty;
	OutboxScan *scan;
	Chunk chunk;
	bool found;

	InitDirtySnapshot(dirty);
	scan = outbox_scan_server(server, BTGreaterEqualStrategyNumber, 0, &dirty);
	found = outbox_next(scan, &chunk);
	outbox_end(scan);
	return found;
}
