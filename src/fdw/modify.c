/*
 * modify.c
 *	  INSERT, UPDATE, DELETE, COPY and TRUNCATE on foreign tables.
 *
 * Each row is tried with the sink's own encoder, so that a bad one fails the statement, and is then
 * put in the outbox.  Nothing is sent from here.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "commands/explain.h"
#include "executor/executor.h"
#include "nodes/makefuncs.h"
#include "optimizer/appendinfo.h"
#include "optimizer/optimizer.h"
#include "optimizer/planmain.h"
#include "parser/parsetree.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "delivery/rejected.h"
#include "fdw/claims.h"
#include "fdw/fdw.h"
#include "fdw/key_set.h"
#include "fdw/pending.h"
#include "fdw/row.h"

/* The name under which PostgreSQL itself passes the old row to an UPDATE. */
#define OLD_ROW "wholerow"

typedef struct Modification
{
	Target *target;
	ChunkWriter *chunks;
	MemoryContext row_context;
	bool skips_conflicts;
	bool rejects;
	bool destination_is_locked;
	bool is_alone; /* no other part of the statement writes */
	Claims *claims;
	KeySet *done;			/* the keys that have been changed, if a row may come twice */
	KeySet *inserted;		/* in that case, also those that have been given a new row */
	PlanState *coming_rows; /* an insert's input, if it can be read ahead and rewound */
	AttrNumber old_row_attribute;
	TupleTableSlot *old_slot;
	TupleTableSlot *settling_slot; /* if the sink may change a key column */
	bool has_hidden_key;

	int64 row_number;
	int64 rejected_count;
	uint64 rejection_position;

	Value *new_row;
	Value *old_row;
	StringInfoData new_key;
	StringInfoData old_key;
	StringInfoData encoded;
} Modification;

static int
allowed_commands(Relation relation)
{
	if (!target_allows(RelationGetRelid(relation), "updatable"))
		return 0;
	return (1 << CMD_INSERT) | (1 << CMD_UPDATE) | (1 << CMD_DELETE);
}

static void
add_update_targets(PlannerInfo *root, Index index, RangeTblEntry *entry, Relation relation)
{
	add_row_identity_var(root,
						 makeVar((int) index, InvalidAttrNumber, RECORDOID, -1, InvalidOid, 0),
						 index, OLD_ROW);
}

/* PostgreSQL can pass rows in batches only if nobody asks which of them were inserted. */
static bool
needs_single_rows(const TriggerDesc *triggers, bool returns_or_checks)
{
	return returns_or_checks || (triggers != NULL && (triggers->trig_insert_before_row ||
													  triggers->trig_insert_after_row));
}

/* Not if a volatile function could tell that the rows were made sooner. */
static bool
should_read_ahead(PlannerInfo *root, const ModifyTable *plan, Index index)
{
	Relation relation = table_open(planner_rt_fetch(index, root)->relid, NoLock);
	const TriggerDesc *triggers = relation->trigdesc;
	bool is_single = needs_single_rows(triggers, plan->returningLists != NIL ||
													 plan->withCheckOptionLists != NIL);
	bool acts_between_rows = (triggers != NULL && triggers->trig_insert_before_row) ||
							 contain_volatile_functions((Node *) plan->returningLists);

	table_close(relation, NoLock);
	return is_single && !(acts_between_rows && contain_volatile_functions((Node *) root->parse));
}

/* Says whether a join can give a row twice, which must then be changed once. */
static List *
plan_modify(PlannerInfo *root, ModifyTable *plan, Index relation, int index)
{
	if (plan->onConflictAction == ONCONFLICT_NOTHING && !bms_is_empty(root->all_baserels) &&
		should_read_ahead(root, plan, relation))
		outerPlan(plan) = materialize_finished_plan(outerPlan(plan));
	return list_make1(makeBoolean(bms_membership(root->all_baserels) == BMS_MULTIPLE));
}

static Modification *
open_modification(ModifyTableState *parent, ResultRelInfo *result)
{
	Modification *modification = palloc0(sizeof(Modification));
	ModifyTable *plan = (ModifyTable *) parent->ps.plan;
	int settled;

	modification->target =
		target_open(result->ri_RelationDesc, result_check_as_user(result, parent->ps.state));
	settled = modification->target->destination->settled_column;
	modification->has_hidden_key =
		settled >= 0 && modification->target->table->columns[settled].number == HIDDEN_KEY;
	if (settled >= 0 && !modification->has_hidden_key)
		modification->settling_slot = ExecInitExtraTupleSlot(
			parent->ps.state, RelationGetDescr(result->ri_RelationDesc), &TTSOpsVirtual);
	modification->skips_conflicts = plan != NULL && plan->onConflictAction == ONCONFLICT_NOTHING &&
									target_has_key(modification->target) &&
									!modification->has_hidden_key;
	modification->rejects = option_is(modification->target->table->options, "on_error", "reject");
	modification->is_alone = parent->ps.state->es_plannedstmt == NULL ||
							 !parent->ps.state->es_plannedstmt->hasModifyingCTE;
	result->ri_FdwState = modification;
	return modification;
}

/* Another part of the statement that has begun to write to the table, or NULL. */
static const Modification *
find_other_part(const EState *state, const ResultRelInfo *own)
{
	List *results = list_concat_copy(state->es_opened_result_relations,
									 state->es_tuple_routing_result_relations);
	ListCell *cell;

	foreach (cell, results)
	{
		const ResultRelInfo *result = lfirst(cell);
		const Modification *other = result->ri_FdwState;

		if (result->ri_RelationDesc == own->ri_RelationDesc && other != NULL &&
			other->chunks != NULL)
			return other;
	}
	return NULL;
}

/* The parts of one statement fill the same chunks, and together change a row only once. */
static void
start_modification(const EState *state, ResultRelInfo *result, bool may_repeat_rows)
{
	Modification *modification = result->ri_FdwState;
	const Modification *other = modification->is_alone ? NULL : find_other_part(state, result);
	int column_count = modification->target->table->column_count;

	modification->chunks = other != NULL && other->target->role == modification->target->role
							   ? other->chunks
							   : chunk_writer_begin(modification->target);
	if (may_repeat_rows || !modification->is_alone)
	{
		modification->done = other != NULL ? other->done : key_set_create();
		modification->inserted = other != NULL ? other->inserted : key_set_create();
	}
	target_prepare(modification->target);
	modification->claims = claims_begin(modification->target, modification->is_alone);
	modification->row_context =
		AllocSetContextCreate(CurrentMemoryContext, "gcsink row", ALLOCSET_DEFAULT_SIZES);
	modification->new_row = palloc0(sizeof(Value) * column_count);
	modification->old_row = palloc0(sizeof(Value) * column_count);
	initStringInfo(&modification->new_key);
	initStringInfo(&modification->old_key);
	initStringInfo(&modification->encoded);
}

static void
begin_modify(ModifyTableState *parent, ResultRelInfo *result, List *private, int index, int flags)
{
	Modification *modification = open_modification(parent, result);

	if (parent->operation != CMD_INSERT)
	{
		const char *action = parent->operation == CMD_UPDATE ? "update" : "delete from";

		target_require_key(modification->target, action);
		if (modification->has_hidden_key)
			ereport(
				ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot %s foreign table \"%s\"", action, modification->target->table->name),
				errdetail("It has no column for the keys of its rows."),
				errhint("Add a bigint column, and name it in option \"key_columns\"."));
		modification->old_row_attribute =
			ExecFindJunkAttributeInTlist(outerPlanState(parent)->plan->targetlist, OLD_ROW);
		modification->old_slot = ExecInitExtraTupleSlot(
			parent->ps.state, RelationGetDescr(result->ri_RelationDesc), &TTSOpsHeapTuple);
	}
	else if (modification->skips_conflicts && IsA(outerPlanState(parent), MaterialState))
	{
		modification->coming_rows = outerPlanState(parent);
		castNode(MaterialState, modification->coming_rows)->eflags |= EXEC_FLAG_MARK;
	}
	if (!(flags & EXEC_FLAG_EXPLAIN_ONLY))
		start_modification(parent->ps.state, result,
						   parent->operation != CMD_INSERT && boolVal(linitial(private)));
}

/* For COPY, and for rows routed to a partition, which an UPDATE may have opened already. */
static void
begin_insert(ModifyTableState *parent, ResultRelInfo *result)
{
	if (result->ri_FdwState != NULL)
		return;
	open_modification(parent, result);
	start_modification(parent->ps.state, result, false);
}

static void
end_modify(EState *state, ResultRelInfo *result)
{
	Modification *modification = result->ri_FdwState;

	if (modification == NULL || modification->chunks == NULL)
		return;
	claims_end(modification->claims);
	if (modification->done != NULL)
	{
		key_set_clear(modification->done);
		key_set_clear(modification->inserted);
	}
	chunk_writer_flush(modification->chunks);
	if (modification->rejected_count > 0)
		ereport(WARNING,
				errmsg_plural("%lld row was not written to foreign table \"%s\"",
							  "%lld rows were not written to foreign table \"%s\"",
							  modification->rejected_count,
							  (long long) modification->rejected_count,
							  modification->target->table->name),
				errhint("See the view gcsink.rejected_rows."));
}

static uint64
hash_key(const Modification *modification, const StringInfoData *key)
{
	return target_key_hash(modification->target, bytes_of_buffer(key));
}

static void
check_not_null(const Target *target, Form_pg_attribute attribute, bool isnull)
{
	if (unlikely(isnull && attribute->attnotnull))
		ereport(
			ERROR, errcode(ERRCODE_NOT_NULL_VIOLATION),
			errmsg("null value in column \"%s\" of relation \"%s\" violates not-null constraint",
				   NameStr(attribute->attname), target->table->name));
}

/* PostgreSQL leaves this to the remote side, which knows nothing of the bounds. */
static void
check_partition(EState *state, ResultRelInfo *result, TupleTableSlot *slot)
{
	if (result->ri_RelationDesc->rd_rel->relispartition)
		ExecPartitionCheck(result, slot, state, true);
}

/* A row of only the slot's key. */
static Value *
take_key(const Target *target, TupleTableSlot *slot, Value *row)
{
	slot_getallattrs(slot);
	for (int i = 0; i < target->table->column_count; i++)
		row[i].form = VALUE_ABSENT;
	for (int i = 0; i < target->table->key_count; i++)
	{
		int column = target->table->key[i];
		int index = target->table->columns[column].number - 1;

		row[column] = datum_to_value(target->codecs[column], slot->tts_values[index],
									 slot->tts_isnull[index]);
	}
	return row;
}

static MemoryContext
begin_row(Modification *modification)
{
	MemoryContextReset(modification->row_context);
	return MemoryContextSwitchTo(modification->row_context);
}

/* The slot itself is changed, so that RETURNING and triggers see the key that is stored. */
static void
settle_key(Modification *modification, TupleTableSlot *slot, bool is_insert)
{
	const Target *target = modification->target;
	TupleTableSlot *settling = modification->settling_slot;
	int column = target->destination->settled_column;
	int index = target->table->columns[column].number - 1;
	MemoryContext previous = begin_row(modification);
	Value *row = take_key(target, slot, modification->new_row);

	if (target->destination->sink->settle_key(target->destination, row, is_insert))
	{
		ExecCopySlot(settling, slot);
		settling->tts_values[index] =
			value_to_datum(target->codecs[column], &row[column], &settling->tts_isnull[index]);
		ExecCopySlot(slot, settling);
	}
	MemoryContextSwitchTo(previous);
}

/* False if the service cannot hold it. */
static bool
take_new_row(Modification *modification, TupleTableSlot *slot, Refusal *refusal)
{
	Target *target = modification->target;
	Change change = {.row = modification->new_row, .is_trial = true};
	int visible_count = target->table->column_count - modification->has_hidden_key;

	modification->row_number++;
	slot_getallattrs(slot);
	for (int i = 0; i < visible_count; i++)
	{
		int index = target->table->columns[i].number - 1;

		check_not_null(target, TupleDescAttr(slot->tts_tupleDescriptor, index),
					   slot->tts_isnull[index]);
		datum_into_value(target->codecs[i], slot->tts_values[index], slot->tts_isnull[index],
						 &change.row[i]);
	}
	if (modification->has_hidden_key)
	{
		change.row[visible_count] = value_null();
		target->destination->sink->settle_key(target->destination, change.row, true);
	}
	if (!destination_encode_key(target->destination, change.row, &modification->new_key, refusal))
		return false;
	change.key = bytes_of_buffer(&modification->new_key);

	/* The remote table may have been widened since we last looked. */
	modification->encoded.len = 0;
	while (
		!destination_encode_change(target->destination, &change, &modification->encoded, refusal))
	{
		if (target->destination->sink->learn == NULL || !target_refresh(target))
			return false;
	}
	return true;
}

/* Raises, or sets the new row aside as part of the transaction. */
static void
refuse_row(Modification *modification, Operation operation, const Refusal *refusal)
{
	const Target *target = modification->target;
	StringInfoData buffer;
	Record record;
	Bytes frame;

	if (!modification->rejects)
		refusal_raise(target->destination, refusal);
	if (modification->rejected_count++ == 0)
		modification->rejection_position = pending_rejection_position();

	/* A chunk that is stored after the rejection counts as a newer write. */
	if (target_has_key(target))
		chunk_writer_flush_key(modification->chunks,
							   hash_key(modification, &modification->new_key));
	initStringInfo(&buffer);
	record_write_change(&buffer, operation, target->relation, target->table->column_count,
						modification->new_row, NULL);
	frame = bytes_of_buffer(&buffer);
	frame_read_record(&frame, &record);
	rejection_store(
		&(WriterSpec){.id = target->id, .source = target->connection->server_name},
		&(Layout){.destination = target->destination,
				  .description = target->description,
				  .relation = target->relation,
				  .role = target->role},
		&record,
		(Stamp){.position = modification->rejection_position, .ordinal = modification->row_number},
		refusal_describe(target->destination, refusal));
}

/* Keeps only its key.  False if the statement has changed the row already. */
static bool
take_old_row(Modification *modification, TupleTableSlot *plan_slot)
{
	Destination *destination = modification->target->destination;
	Refusal refusal;
	bool isnull;
	Datum row = ExecGetJunkAttribute(plan_slot, modification->old_row_attribute, &isnull);

	if (isnull)
		elog(ERROR, "%s is NULL", OLD_ROW);
	ExecStoreHeapTupleDatum(row, modification->old_slot);
	take_key(modification->target, modification->old_slot, modification->old_row);
	if (!destination_encode_key(destination, modification->old_row, &modification->old_key,
								&refusal))
		refusal_raise(destination, &refusal);
	return modification->done == NULL ||
		   key_set_add(modification->done, bytes_of_buffer(&modification->old_key));
}

/* Has another part of the statement put a new row in the old one's place? */
static bool
is_replaced(const Modification *modification)
{
	return modification->inserted != NULL &&
		   key_set_contains(modification->inserted, bytes_of_buffer(&modification->old_key));
}

static void
foresee_keys(Modification *modification, TupleTableSlot **slots, int count)
{
	MemoryContext previous = begin_row(modification);
	Size row_size = sizeof(Value) * modification->target->table->column_count;
	List *rows = NIL;

	for (int i = 0; i < count; i++)
		rows = lappend(rows, take_key(modification->target, slots[i], palloc(row_size)));
	claims_foresee(modification->claims, rows);
	MemoryContextSwitchTo(previous);
}

/* The slot is a copy, so moving the input on and back again leaves it as it is. */
static void
foresee_coming_keys(Modification *modification, TupleTableSlot *slot)
{
	const Target *target = modification->target;
	PlanState *input = modification->coming_rows;
	MemoryContext previous = begin_row(modification);
	List *rows = list_make1(take_key(target, slot, modification->new_row));

	if (input != NULL && !claims_has_foreseen(modification->claims, linitial(rows)))
	{
		ExecMarkPos(input);
		while (list_length(rows) < CLAIM_BATCH_ROWS)
		{
			MemoryContextSwitchTo(previous);
			slot = ExecProcNode(input);
			MemoryContextSwitchTo(modification->row_context);
			if (TupIsNull(slot))
				break;
			rows = lappend(
				rows, row_copy_key(target->table, take_key(target, slot, modification->old_row)));
		}
		ExecRestrPos(input);
	}
	claims_foresee(modification->claims, rows);
	MemoryContextSwitchTo(previous);
}

/* This and add_update() return whether the row counts. */
static bool
add_insert(Modification *modification, TupleTableSlot *slot)
{
	bool has_key = target_has_key(modification->target);
	Refusal refusal;
	uint64 hash;

	if (!take_new_row(modification, slot, &refusal))
	{
		refuse_row(modification, OPERATION_INSERT, &refusal);
		return false;
	}
	if (modification->skips_conflicts)
	{
		Bytes key = bytes_of_buffer(&modification->new_key);

		if (!claims_is_free(modification->claims, modification->new_row, key))
			return false;
		claims_take(modification->claims, key);
	}
	if (has_key && modification->inserted != NULL)
		key_set_add(modification->inserted, bytes_of_buffer(&modification->new_key));
	hash = hash_key(modification, &modification->new_key);
	if (has_key && !modification->destination_is_locked)
		modification->destination_is_locked = pending_lock(modification->target, false, &hash, 1);
	chunk_writer_add(modification->chunks, OPERATION_INSERT, modification->new_row, NULL, &hash,
					 has_key ? 1 : 0);
	return true;
}

/* Rows go to the outbox in chunks anyway, so only looking up their keys gains from a batch. */
static int
batch_size(ResultRelInfo *result)
{
	const Modification *modification = result->ri_FdwState;

	if (modification == NULL || !modification->skips_conflicts ||
		needs_single_rows(result->ri_TrigDesc, result->ri_projectReturning != NULL ||
												   result->ri_WithCheckOptions != NIL))
		return 1;
	return CLAIM_BATCH_ROWS;
}

static bool
insert_slot(Modification *modification, TupleTableSlot *slot)
{
	MemoryContext previous = begin_row(modification);
	bool counts = add_insert(modification, slot);

	MemoryContextSwitchTo(previous);
	return counts;
}

static TupleTableSlot **
insert_batch(EState *state, ResultRelInfo *result, TupleTableSlot **slots,
			 TupleTableSlot **plan_slots, int *count)
{
	Modification *modification = result->ri_FdwState;
	int inserted = 0;

	for (int i = 0; i < *count; i++)
	{
		if (modification->settling_slot != NULL)
			settle_key(modification, slots[i], true);
		check_partition(state, result, slots[i]);
	}
	foresee_keys(modification, slots, *count);
	for (int i = 0; i < *count; i++)
		inserted += insert_slot(modification, slots[i]);

	/* Without row triggers, RETURNING or check options, nobody asks which rows those were. */
	*count = inserted;
	return slots;
}

static TupleTableSlot *
insert_row(EState *state, ResultRelInfo *result, TupleTableSlot *slot, TupleTableSlot *plan_slot)
{
	Modification *modification = result->ri_FdwState;

	if (modification->settling_slot != NULL)
		settle_key(modification, slot, true);
	check_partition(state, result, slot);
	if (modification->skips_conflicts)
		foresee_coming_keys(modification, slot);
	return insert_slot(modification, slot) ? slot : NULL;
}

/* The scan has locked the old key, here and for a delete. */
static bool
add_update(Modification *modification, TupleTableSlot *slot, TupleTableSlot *plan_slot)
{
	Refusal refusal;
	uint64 hashes[2];
	bool is_storable;
	bool moves;

	if (!take_old_row(modification, plan_slot) || is_replaced(modification))
		return false;
	is_storable = take_new_row(modification, slot, &refusal);
	moves = !bytes_equal(bytes_of_buffer(&modification->new_key),
						 bytes_of_buffer(&modification->old_key));

	/* A retry writes just the new row, which would leave a moved one under both keys. */
	if (!is_storable && moves)
		refusal_raise(modification->target->destination, &refusal);
	if (!is_storable)
	{
		refuse_row(modification, OPERATION_UPDATE, &refusal);
		return false;
	}

	hashes[0] = hash_key(modification, &modification->new_key);
	if (moves)
	{
		hashes[1] = hash_key(modification, &modification->old_key);
		claims_move(modification->claims, modification->new_row,
					bytes_of_buffer(&modification->old_key),
					bytes_of_buffer(&modification->new_key));
	}
	chunk_writer_add(modification->chunks, OPERATION_UPDATE, modification->new_row,
					 moves ? modification->old_row : NULL, hashes, moves ? 2 : 1);
	return true;
}

static TupleTableSlot *
update_row(EState *state, ResultRelInfo *result, TupleTableSlot *slot, TupleTableSlot *plan_slot)
{
	Modification *modification = result->ri_FdwState;
	MemoryContext previous;
	bool counts;

	if (modification->settling_slot != NULL)
		settle_key(modification, slot, false);
	check_partition(state, result, slot);
	previous = begin_row(modification);
	counts = add_update(modification, slot, plan_slot);
	MemoryContextSwitchTo(previous);
	return counts ? slot : NULL;
}

static TupleTableSlot *
delete_row(EState *state, ResultRelInfo *result, TupleTableSlot *slot, TupleTableSlot *plan_slot)
{
	Modification *modification = result->ri_FdwState;
	MemoryContext previous = begin_row(modification);
	bool counts = take_old_row(modification, plan_slot);
	uint64 hash = hash_key(modification, &modification->old_key);

	/* A row that is replaced is gone already, but RETURNING may be all that can save its values. */
	if (counts && !is_replaced(modification))
		chunk_writer_add(modification->chunks, OPERATION_DELETE, NULL, modification->old_row, &hash,
						 1);
	MemoryContextSwitchTo(previous);
	return counts ? ExecCopySlot(slot, modification->old_slot) : NULL;
}

static void
truncate_tables(List *relations, DropBehavior behavior, bool restart_sequences)
{
	ListCell *cell;

	foreach (cell, relations)
	{
		Target *target = target_open(lfirst(cell), InvalidOid);
		ChunkWriter *chunks;

		if (!target_allows(target->relation, "truncatable"))
			ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg("foreign table \"%s\" does not allow truncates", target->table->name));
		chunks = chunk_writer_begin(target);
		target_prepare(target);
		pending_lock(target, true, NULL, -1);
		chunk_writer_add(chunks, OPERATION_TRUNCATE, NULL, NULL, NULL, 0);
		chunk_writer_flush(chunks);
	}
}

static void
explain_modify(ModifyTableState *parent, ResultRelInfo *result, List *private, int index,
			   ExplainState *explain)
{
	Modification *modification = result->ri_FdwState;

	ExplainPropertyText("Remote Table", modification->target->destination->address, explain);
}

void
modify_add_callbacks(FdwRoutine *routine)
{
	routine->IsForeignRelUpdatable = allowed_commands;
	routine->AddForeignUpdateTargets = add_update_targets;
	routine->PlanForeignModify = plan_modify;
	routine->BeginForeignModify = begin_modify;
	routine->BeginForeignInsert = begin_insert;
	routine->ExecForeignInsert = insert_row;
	routine->GetForeignModifyBatchSize = batch_size;
	routine->ExecForeignBatchInsert = insert_batch;
	routine->ExecForeignUpdate = update_row;
	routine->ExecForeignDelete = delete_row;
	routine->EndForeignModify = end_modify;
	routine->EndForeignInsert = end_modify;
	routine->ExecForeignTruncate = truncate_tables;
	routine->ExplainForeignModify = explain_modify;
}
