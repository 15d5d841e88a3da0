/*
 * lookup.c
 *	  Reading source rows by key, as the table's owner, whose functions that may run.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/relscan.h"
#include "access/sysattr.h"
#include "access/table.h"
#include "access/tableam.h"
#include "catalog/pg_am.h"
#include "executor/executor.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/partcache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

#include "cdc/membership.h"
#include "cdc/stream.h"
#include "change/text.h"
#include "delivery/catalog.h"
#include "sinks/text_key.h"

/* A partition's bounds, over a row that has only the key columns. */
typedef struct Place
{
	ExprState *bounds; /* NULL passes every key */
	bool needs_other_columns;
	TupleTableSlot *slot;
	int *indexes;		 /* of the key columns in the slot */
	Bitmapset *deciding; /* the parts of the key that the bounds are about */
} Place;

struct Lookup
{
	MemoryContext context;
	StreamTable *table;
	const TableDesc *layout;
	Destination *destination;
	Oid owner;
	bool is_partitioned;
	const char **names;
	Oid *types;
	Codec **codecs;
	List *places; /* made when first needed */
	List *given_places;
	ExprContext *bounds_context;
};

static char *
key_query(const Lookup *lookup, Relation root)
{
	StringInfoData sql;

	initStringInfo(&sql);
	appendStringInfo(&sql, "SELECT tableoid, ctid FROM %s%s WHERE true",
					 lookup->is_partitioned ? "" : "ONLY ",
					 quote_qualified_identifier(get_namespace_name(RelationGetNamespace(root)),
												RelationGetRelationName(root)));
	for (int i = 0; i < lookup->layout->key_count; i++)
	{
		Oid type = lookup->types[i];

		appendStringInfoString(&sql, " AND ");
		generate_operator_clause(&sql, quote_identifier(lookup->names[i]), type,
								 lookup_type_cache(type, TYPECACHE_EQ_OPR)->eq_opr,
								 psprintf("$%d", i + 1), type);
	}

	/* So that the text differs if the parameters' types do. */
	for (int i = 0; i < lookup->layout->key_count; i++)
		appendStringInfo(&sql, " /* %u */", lookup->types[i]);
	return sql.data;
}

static void
keep_plan(const Lookup *lookup, const char *sql)
{
	StreamTable *table = lookup->table;
	RoleSwitch previous;

	if (table->lookup_sql != NULL && strcmp(table->lookup_sql, sql) == 0)
		return;
	if (table->lookup_sql != NULL)
	{
		SPI_freeplan(table->lookup_plan);
		pfree(table->lookup_sql);
	}
	previous = role_assume(lookup->owner);
	SPI_connect();
	table->lookup_plan = SPI_prepare(sql, lookup->layout->key_count, lookup->types);
	if (table->lookup_plan == NULL || SPI_keepplan(table->lookup_plan) != 0)
		elog(ERROR, "could not prepare \"%s\"", sql);
	SPI_finish();
	role_restore(previous);
	table->lookup_sql = MemoryContextStrdup(TopMemoryContext, sql);
}

Lookup *
lookup_begin(StreamTable *table, const TableDesc *layout, Destination *destination)
{
	Relation root = try_table_open(table->relation, AccessShareLock);
	Lookup *lookup = palloc0(sizeof(Lookup));
	bool has_key = true;

	if (root == NULL)
		return NULL;
	lookup->context = CurrentMemoryContext;
	lookup->table = table;
	lookup->layout = layout;
	lookup->destination = destination;
	lookup->owner = root->rd_rel->relowner;
	lookup->is_partitioned = root->rd_rel->relkind == RELKIND_PARTITIONED_TABLE;
	lookup->names = palloc(sizeof(char *) * layout->key_count);
	lookup->types = palloc(sizeof(Oid) * layout->key_count);
	lookup->codecs = palloc(sizeof(Codec *) * layout->key_count);
	for (int i = 0; i < layout->key_count && has_key; i++)
	{
		Form_pg_attribute column =
			TupleDescAttr(RelationGetDescr(root), layout->columns[layout->key[i]].number - 1);

		has_key = !column->attisdropped;
		if (!has_key)
			break;
		lookup->names[i] = pstrdup(NameStr(column->attname));
		lookup->types[i] = getBaseType(column->atttypid);
		lookup->codecs[i] = codec_of_type(lookup->types[i]);
	}
	if (has_key)
		keep_plan(lookup, key_query(lookup, root));
	table_close(root, NoLock);
	return has_key ? lookup : NULL;
}

typedef struct KeyDatum
{
	Codec *codec;
	Value text;
	Datum datum;
} KeyDatum;

static void
convert_key_part(void *argument)
{
	KeyDatum *part = argument;
	bool isnull;

	part->datum = value_to_datum(part->codec, &part->text, &isnull);
}

/* The usual key cannot be refused, and so needs no subtransaction. */
static bool
is_plain_integer(Oid type_now, const ValueType *type, const Value *value)
{
	return value->form == VALUE_INTEGER && ((type_now == INT8OID && type->kind == KIND_INT64) ||
											(type_now == INT4OID && type->kind == KIND_INT32 &&
											 value->integer == (int32) value->integer));
}

/*
 * By way of text, since the columns may have been retyped.  NULL if a part has no value.  The parts
 * that today's type refuses, as after the renaming of an enum label, are added to *refused.
 */
static Datum *
key_datums(const Lookup *lookup, const Value *key, Bitmapset **refused)
{
	const TableDesc *layout = lookup->layout;
	Datum *datums = palloc(sizeof(Datum) * layout->key_count);

	for (int i = 0; i < layout->key_count; i++)
	{
		const Value *value = &key[layout->key[i]];
		KeyDatum part = {lookup->codecs[i]};
		StringInfoData text;

		if (value->form == VALUE_NULL || value->form == VALUE_ABSENT)
			return NULL;
		if (is_plain_integer(lookup->types[i], &layout->columns[layout->key[i]].type, value))
		{
			datums[i] = lookup->types[i] == INT8OID ? Int64GetDatum(value->integer)
													: Int32GetDatum((int32) value->integer);
			continue;
		}
		initStringInfo(&text);
		value_append_text(&text, &layout->columns[layout->key[i]].type, value);
		part.text = value_text(bytes_of_buffer(&text));
		if (try_conversion(convert_key_part, &part) != NULL)
			*refused = bms_add_member(*refused, i);
		datums[i] = part.datum;
	}
	return datums;
}

static Bytes
spell_key(const Lookup *lookup, const Value *key)
{
	StringInfoData spelling;
	Refusal refusal;

	initStringInfo(&spelling);
	if (lookup->destination == NULL)
		text_key_append(&spelling, lookup->layout, key, bytes_of_string(","));
	else if (!destination_encode_key(lookup->destination, key, &spelling, &refusal))
		spelling.len = 0;
	return bytes_of_buffer(&spelling);
}

/* Keys that are equal to SQL, such as 1.0 and 1.00, can be different ones to a service. */
static bool
is_spelled_alike(const Lookup *lookup, const Value *key, const TableDesc *now, const Value *row)
{
	const TableDesc *layout = lookup->layout;
	Value *own = palloc0(sizeof(Value) * layout->column_count);

	for (int i = 0; i < layout->key_count; i++)
	{
		const Column *part = &layout->columns[layout->key[i]];
		const Column *column = table_column_by_number(now, part->number);

		/* A table that has been retyped is about to be swept in its new layout. */
		if (column == NULL || !value_types_match(&column->type, &part->type))
			return true;
		own[layout->key[i]] = row[column - now->columns];
	}
	return bytes_equal(spell_key(lookup, key), spell_key(lookup, own));
}

/* NULL unless the row is published, and is the one with this key. */
static Value *
convert_match(const Lookup *lookup, const Value *key, Source *source, TupleTableSlot *slot)
{
	Value *row = palloc(sizeof(Value) * source->table->column_count);

	return source_convert_row(source, source_keep_row(source, slot), row) &&
				   is_spelled_alike(lookup, key, source->table, row)
			   ? row
			   : NULL;
}

/* NULL if no row can have the key. */
static Datum *
search_datums(const Lookup *lookup, const Value *key)
{
	RoleSwitch previous = role_assume(lookup->owner);
	Bitmapset *refused = NULL;
	Datum *datums = key_datums(lookup, key, &refused);

	role_restore(previous);
	return refused == NULL ? datums : NULL;
}

/* A key WITHOUT OVERLAPS has a GiST index, which cannot be searched in this way. */
static bool
has_btree_for_key(const Lookup *lookup, const Source *source)
{
	Relation index;
	bool is_btree;

	if (!tables_share_key(source->table, lookup->layout))
		return false;
	index = index_open(source->key_index, AccessShareLock);
	is_btree = index->rd_rel->relam == BTREE_AM_OID;
	index_close(index, NoLock);
	return is_btree;
}

static Value *
read_by_index(const Lookup *lookup, const Value *key, const Datum *datums, Relation partition,
			  Source *source)
{
	Relation index = index_open(source->key_index, AccessShareLock);
	ScanKeyData keys[INDEX_MAX_KEYS];
	SysScanDesc scan;
	Value *row = NULL;

	for (int i = 0; i < lookup->layout->key_count; i++)
	{
		Oid type = index->rd_opcintype[i];
		Oid equals = get_opfamily_member(index->rd_opfamily[i], type, type, BTEqualStrategyNumber);

		ScanKeyEntryInitialize(&keys[i], 0, index->rd_index->indkey.values[i],
							   BTEqualStrategyNumber, InvalidOid, index->rd_indcollation[i],
							   get_opcode(equals), datums[i]);
	}
	scan = systable_beginscan(partition, source->key_index, true, GetActiveSnapshot(),
							  lookup->layout->key_count, keys);
	if (systable_getnext(scan) != NULL)
		row = convert_match(lookup, key, source, scan->slot);
	systable_endscan(scan);
	index_close(index, NoLock);
	return row;
}

static Value *
read_by_address(const Lookup *lookup, const Value *key, Oid partition_id, ItemPointer address,
				Source **source)
{
	Relation partition = table_open(partition_id, AccessShareLock);
	TupleTableSlot *slot = table_slot_create(partition, NULL);
	Value *row = NULL;

	*source = source_get(stream.sources, partition);
	if ((*source)->is_published &&
		table_tuple_fetch_row_version(partition, address, GetActiveSnapshot(), slot))
		row = convert_match(lookup, key, *source, slot);
	ExecDropSingleTupleTableSlot(slot);
	table_close(partition, NoLock);
	return row;
}

/* Several rows can be equal to SQL, if that is not how the key's index compares them. */
static Value *
read_by_query(const Lookup *lookup, const Value *key, Datum *datums, Source **source)
{
	MemoryContext caller = CurrentMemoryContext;
	RoleSwitch previous = role_assume(lookup->owner);
	SPITupleTable *matches;
	Value *row = NULL;

	SPI_connect();
	if (SPI_execute_plan(lookup->table->lookup_plan, datums, NULL, true, 0) != SPI_OK_SELECT)
		elog(ERROR, "could not execute \"%s\"", lookup->table->lookup_sql);
	matches = SPI_tuptable;
	role_restore(previous);
	MemoryContextSwitchTo(caller);
	for (uint64 i = 0; i < matches->numvals && row == NULL; i++)
	{
		Datum values[2];
		bool nulls[2];

		heap_deform_tuple(matches->vals[i], matches->tupdesc, values, nulls);
		row = read_by_address(lookup, key, DatumGetObjectId(values[0]),
							  (ItemPointer) DatumGetPointer(values[1]), source);
	}
	SPI_finish();
	return row;
}

/* The snapshot is taken after the lock, or a table rewritten meanwhile would look empty. */
Value *
lookup_row(Lookup *lookup, const Value *key, Oid partition_id, Source **source)
{
	Datum *datums = search_datums(lookup, key);
	Relation partition = NULL;
	Value *row;

	if (datums == NULL)
		return NULL;
	if (!lookup->is_partitioned)
		partition_id = lookup->table->relation;
	if (OidIsValid(partition_id))
	{
		partition = source_open(stream.sources, partition_id, lookup->table->relation, source);
		if (partition == NULL)
			return NULL;
	}

	PushActiveSnapshot(GetLatestSnapshot());
	progress_note_read();
	if (partition != NULL && has_btree_for_key(lookup, *source))
		row = read_by_index(lookup, key, datums, partition, *source);
	else
		row = read_by_query(lookup, key, datums, source);
	PopActiveSnapshot();
	if (partition != NULL)
		table_close(partition, NoLock);
	return row;
}

static Place *
make_place(Lookup *lookup, Relation partition, List *bounds)
{
	Place *place = palloc0(sizeof(Place));
	Bitmapset *unknown = NULL;

	pull_varattnos((Node *) bounds, 1, &unknown);
	place->indexes = palloc(sizeof(int) * lookup->layout->key_count);
	for (int i = 0; i < lookup->layout->key_count; i++)
	{
		AttrNumber number = get_attnum(RelationGetRelid(partition), lookup->names[i]);

		place->indexes[i] = number - 1;
		if (bms_is_member(number - FirstLowInvalidHeapAttributeNumber, unknown))
			place->deciding = bms_add_member(place->deciding, i);
		unknown = bms_del_member(unknown, number - FirstLowInvalidHeapAttributeNumber);
	}
	place->slot =
		MakeTupleTableSlot(CreateTupleDescCopy(RelationGetDescr(partition)), &TTSOpsVirtual);
	ExecStoreAllNullTuple(place->slot);
	place->needs_other_columns = !bms_is_empty(unknown);
	if (!place->needs_other_columns)
		place->bounds = ExecInitCheck((List *) expression_planner((Expr *) bounds), NULL);
	if (lookup->bounds_context == NULL)
		lookup->bounds_context = CreateStandaloneExprContext();
	return place;
}

static void
make_places(Lookup *lookup)
{
	MemoryContext previous = MemoryContextSwitchTo(lookup->context);
	List *partitions =
		membership_open_partitions(stream.subscription, stream.sources, lookup->table->relation);
	ListCell *cell;

	foreach (cell, partitions)
		lookup->places =
			lappend(lookup->places,
					make_place(lookup, lfirst(cell), RelationGetPartitionQual(lfirst(cell))));
	membership_close_partitions(partitions);
	MemoryContextSwitchTo(previous);
}

/* Gives when_unsure if a place's bounds are about a part of the key that its type refuses. */
static bool
is_in_any_place(const Lookup *lookup, List *places, const Value *key, bool when_unsure)
{
	Bitmapset *refused = NULL;
	Datum *datums = key_datums(lookup, key, &refused);
	bool found = false;
	ListCell *cell;

	foreach (cell, places)
	{
		Place *place = lfirst(cell);

		if (found || datums == NULL)
			break;
		for (int i = 0; i < lookup->layout->key_count; i++)
		{
			place->slot->tts_values[place->indexes[i]] = datums[i];
			place->slot->tts_isnull[place->indexes[i]] = bms_is_member(i, refused);
		}
		lookup->bounds_context->ecxt_scantuple = place->slot;
		found = bms_overlap(refused, place->deciding)
					? when_unsure
					: ExecCheck(place->bounds, lookup->bounds_context);
		ResetExprContext(lookup->bounds_context);
	}
	return found;
}

bool
lookup_has_place_for(Lookup *lookup, const Value *key)
{
	RoleSwitch previous;
	bool found;

	if (!lookup->is_partitioned)
		return true;
	previous = role_assume(lookup->owner);
	if (lookup->places == NIL)
		make_places(lookup);
	found = is_in_any_place(lookup, lookup->places, key, true);
	role_restore(previous);
	return found;
}

bool
lookup_has_place_for_any_key(Lookup *lookup)
{
	RoleSwitch previous = role_assume(lookup->owner);
	bool found = false;
	ListCell *cell;

	make_places(lookup);
	role_restore(previous);
	foreach (cell, lookup->places)
		found |= ((Place *) lfirst(cell))->bounds == NULL;
	return found;
}

/* Has a column been retyped since the bounds were made, or the parent of a hash partition dropped?
 */
static bool
is_outdated(Node *node, void *root)
{
	if (node == NULL)
		return false;
	if (IsA(node, Var))
		return ((Var *) node)->vartype !=
			   get_atttype(RelationGetRelid((Relation) root), ((Var *) node)->varattno);
	if (IsA(node, FuncExpr) && ((FuncExpr *) node)->funcid == F_SATISFIES_HASH_PARTITION &&
		!SearchSysCacheExists1(RELOID, linitial_node(Const, ((FuncExpr *) node)->args)->constvalue))
		return true;
	return expression_tree_walker(node, is_outdated, root);
}

bool
lookup_use_bounds(Lookup *lookup, Node *bounds)
{
	Relation root = table_open(lookup->table->relation, AccessShareLock);
	RoleSwitch previous = role_assume(lookup->owner);
	Place *place = NULL;

	if (!is_outdated(bounds, root))
		place = make_place(lookup, root, make_ands_implicit((Expr *) bounds));
	role_restore(previous);
	table_close(root, NoLock);
	lookup->given_places = list_make1(place);
	return place != NULL && !place->needs_other_columns;
}

bool
lookup_is_within_bounds(Lookup *lookup, const Value *key)
{
	RoleSwitch previous = role_assume(lookup->owner);
	bool found = is_in_any_place(lookup, lookup->given_places, key, false);

	role_restore(previous);
	return found;
}
