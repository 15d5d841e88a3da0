/*
 * admin.c
 *	  Making sure that a table and its column families exist.
 */
#include "postgres.h"

#include "google/bigtable/admin.pb-c.h"
#include "sinks/bigtable/bigtable.h"
#include "transport/backoff.h"
#include "transport/http.h"
#include "transport/rpc.h"

/* How often to look again after losing a race with another creator, and how soon. */
#define MAX_LOST_RACES 6
#define FIRST_DELAY_MS 20
#define MAX_DELAY_MS 1000

typedef Google__Bigtable__Admin__V2__Table Table;
typedef Google__Bigtable__Admin__V2__Table__ColumnFamiliesEntry FamilyEntry;
typedef Google__Bigtable__Admin__V2__ColumnFamily Family;
typedef Google__Bigtable__Admin__V2__GcRule Rule;
typedef Google__Bigtable__Admin__V2__ModifyColumnFamiliesRequest__Modification Modification;

static UnaryCall
begin_admin_call(const Bigtable *bigtable, const char *method, const char *parameter,
				 const char *path, const ProtobufCMessage *request)
{
	return rpc_begin_call(&bigtable->admin_endpoint, method,
						  psprintf("%s=%s", parameter, url_escape(path)), request);
}

/* Each of the three calls replies with the table. */
static Table *
end_admin_call(UnaryCall call, Status *status)
{
	return rpc_end_call(&call, &google__bigtable__admin__v2__table__descriptor, status);
}

static UnaryCall
ask_for_table(const Bigtable *bigtable)
{
	Google__Bigtable__Admin__V2__GetTableRequest request =
		GOOGLE__BIGTABLE__ADMIN__V2__GET_TABLE_REQUEST__INIT;

	request.name = bigtable->table_path;
	request.view = GOOGLE__BIGTABLE__ADMIN__V2__TABLE__VIEW__SCHEMA_VIEW;
	return begin_admin_call(bigtable, BIGTABLE_ADMIN_METHOD("GetTable"), "name", request.name,
							&request.base);
}

void
bigtable_begin_prepare(Destination *destination)
{
	Bigtable *bigtable = destination->state;

	bigtable->early_call = ask_for_table(bigtable);
}

static Table *
get_table(Bigtable *bigtable, Status *status)
{
	UnaryCall call =
		bigtable->early_call.attempt != NULL ? bigtable->early_call : ask_for_table(bigtable);

	bigtable->early_call.attempt = NULL;
	return end_admin_call(call, status);
}

bool
bigtable_table_is_missing(const Destination *destination)
{
	Status status;

	return end_admin_call(ask_for_table(destination->state), &status) == NULL &&
		   status.code == STATUS_CODE_NOT_FOUND;
}

/* The names of the families that rows are written to. */
static List *
needed_families(const Bigtable *bigtable)
{
	List *names = NIL;

	for (int i = 0; i < bigtable->cell_count; i++)
	{
		const Cell *cell = &bigtable->cells[i];

		if (i == 0 || !bytes_equal(cell->family, bigtable->cells[i - 1].family))
			names = lappend(names, pstrdup(cell->family.data));
	}
	return names != NIL ? names : list_make1(pstrdup(bigtable->marker.family.data));
}

/* Raises if the family exists but would refuse every row. */
static bool
has_family(const Destination *destination, const Table *table, const char *name)
{
	for (size_t i = 0; i < table->n_column_families; i++)
	{
		const Family *family = table->column_families[i]->value;

		if (strcmp(table->column_families[i]->key, name) != 0)
			continue;
		if (family != NULL && family->value_type != NULL &&
			family->value_type->kind_case == GOOGLE__BIGTABLE__ADMIN__V2__TYPE__KIND_AGGREGATE_TYPE)
			ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
					errmsg("cannot write to column family \"%s\" of Bigtable table \"%s\"", name,
						   destination->address),
					errdetail("It is an aggregate family, whose cells cannot be set."),
					errhint("Name another family in option \"column_family\"."));
		return true;
	}
	return false;
}

/* table is NULL if it does not exist. */
static List *
missing_families(const Destination *destination, const Table *table)
{
	List *missing = NIL;
	List *needed = needed_families(destination->state);
	ListCell *cell;

	foreach (cell, needed)
	{
		if (table == NULL || !has_family(destination, table, lfirst(cell)))
			missing = lappend(missing, lfirst(cell));
	}
	return missing;
}

static Rule *
new_rule(Google__Bigtable__Admin__V2__GcRule__RuleCase kind)
{
	Rule *rule = palloc(sizeof(Rule));

	google__bigtable__admin__v2__gc_rule__init(rule);
	rule->rule_case = kind;
	return rule;
}

/* A cell goes once it is either too old or one version too many. */
static Rule *
with_max_age(Rule *versions, int seconds)
{
	Rule *age = new_rule(GOOGLE__BIGTABLE__ADMIN__V2__GC_RULE__RULE_MAX_AGE);
	Rule *either = new_rule(GOOGLE__BIGTABLE__ADMIN__V2__GC_RULE__RULE_UNION);
	Rule *both[] = {versions, age};

	age->max_age = palloc(sizeof(*age->max_age));
	google__protobuf__duration__init(age->max_age);
	age->max_age->seconds = seconds;
	either->union_ = palloc(sizeof(*either->union_));
	google__bigtable__admin__v2__gc_rule__union__init(either->union_);
	either->union_->n_rules = lengthof(both);
	either->union_->rules = memcpy(palloc(sizeof(both)), both, sizeof(both));
	return either;
}

static Family *
new_family(const Bigtable *bigtable)
{
	Family *family = palloc(sizeof(Family));

	google__bigtable__admin__v2__column_family__init(family);
	family->gc_rule = new_rule(GOOGLE__BIGTABLE__ADMIN__V2__GC_RULE__RULE_MAX_NUM_VERSIONS);
	family->gc_rule->max_num_versions = bigtable->max_versions;
	if (bigtable->max_age_seconds > 0)
		family->gc_rule = with_max_age(family->gc_rule, bigtable->max_age_seconds);
	return family;
}

static bool
create_table(const Destination *destination, List *families, Status *status)
{
	const Bigtable *bigtable = destination->state;
	Google__Bigtable__Admin__V2__CreateTableRequest request =
		GOOGLE__BIGTABLE__ADMIN__V2__CREATE_TABLE_REQUEST__INIT;
	Table table = GOOGLE__BIGTABLE__ADMIN__V2__TABLE__INIT;
	ListCell *cell;

	table.column_families = palloc(sizeof(FamilyEntry *) * list_length(families));
	foreach (cell, families)
	{
		FamilyEntry *entry = palloc(sizeof(FamilyEntry));

		google__bigtable__admin__v2__table__column_families_entry__init(entry);
		entry->key = lfirst(cell);
		entry->value = new_family(bigtable);
		table.column_families[table.n_column_families++] = entry;
	}
	request.parent = bigtable->instance_path;
	request.table_id = pstrdup(destination->table_name);
	request.table = &table;
	if (end_admin_call(begin_admin_call(bigtable, BIGTABLE_ADMIN_METHOD("CreateTable"), "parent",
										request.parent, &request.base),
					   status) == NULL)
		return false;
	ereport(NOTICE, errmsg("created Bigtable table \"%s\"", destination->table_name));
	return true;
}

static bool
create_families(const Destination *destination, List *families, Status *status)
{
	const Bigtable *bigtable = destination->state;
	Google__Bigtable__Admin__V2__ModifyColumnFamiliesRequest request =
		GOOGLE__BIGTABLE__ADMIN__V2__MODIFY_COLUMN_FAMILIES_REQUEST__INIT;
	ListCell *cell;

	request.name = bigtable->table_path;
	request.modifications = palloc(sizeof(Modification *) * list_length(families));
	foreach (cell, families)
	{
		Modification *modification = palloc(sizeof(Modification));

		google__bigtable__admin__v2__modify_column_families_request__modification__init(
			modification);
		modification->id = lfirst(cell);
		modification->mod_case =
			GOOGLE__BIGTABLE__ADMIN__V2__MODIFY_COLUMN_FAMILIES_REQUEST__MODIFICATION__MOD_CREATE;
		modification->create = new_family(bigtable);
		request.modifications[request.n_modifications++] = modification;
	}
	if (end_admin_call(begin_admin_call(bigtable, BIGTABLE_ADMIN_METHOD("ModifyColumnFamilies"),
										"name", request.name, &request.base),
					   status) == NULL)
		return false;
	foreach (cell, families)
		ereport(NOTICE, errmsg("created column family \"%s\" in Bigtable table \"%s\"",
							   (char *) lfirst(cell), destination->table_name));
	return true;
}

/* Somebody else has made the same thing, or is still changing the table. */
static bool
lost_race(const Status *status)
{
	return status->code == STATUS_CODE_ALREADY_EXISTS ||
		   status->code == STATUS_CODE_FAILED_PRECONDITION || status->code == STATUS_CODE_ABORTED;
}

Bytes
bigtable_prepare(Destination *destination, bool may_create)
{
	for (int lost_races = 0;; lost_races++)
	{
		Status status;
		Table *table = get_table(destination->state, &status);
		List *missing;

		if (table == NULL && status.code != STATUS_CODE_NOT_FOUND)
			status_raise(&status, "look up Bigtable table \"%s\"", destination->address);
		if (table == NULL && (!may_create || destination->must_exist))
			destination_missing(destination);
		missing = missing_families(destination, table);
		if (missing == NIL)
			break;
		if (!may_create)
			ereport(ERROR, errcode(ERRCODE_FDW_COLUMN_NAME_NOT_FOUND),
					errmsg("column family \"%s\" does not exist in Bigtable table \"%s\"",
						   (char *) linitial(missing), destination->address),
					errhint("Create it, or correct option \"column_family\"."));

		if (table == NULL ? create_table(destination, missing, &status)
						  : create_families(destination, missing, &status))
			break;
		if (!lost_race(&status) || lost_races == MAX_LOST_RACES)
			status_raise(&status, "%s Bigtable table \"%s\"",
						 table == NULL ? "create" : "add column families to", destination->address);
		backoff_sleep(backoff_delay_ms(lost_races, FIRST_DELAY_MS, MAX_DELAY_MS));
	}

	/* Rows are encoded the same way whatever else the table holds, so there is nothing to learn. */
	return bytes_of_string("");
}
