/*
 * remote.c
 *	  Reading a subscription's destination, as values that could be written again.
 */
#include "postgres.h"

#include "access/table.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "cdc/remote.h"
#include "delivery/attempt.h"
#include "delivery/catalog.h"

static bool
orders_events(const Destination *destination, const Column *column)
{
	return destination->mode == WRITE_APPEND &&
		   (column->number == COLUMN_LSN || column->number == COLUMN_ORDINAL ||
			column->number == COLUMN_OPERATION);
}

RemoteScan *
remote_scan_begin(Destination *destination, Oid relation, bool whole_rows,
				  const Bitmapset *more_columns, KeyUse use, bool altered_ok)
{
	const TableDesc *remote = destination->table;
	Relation root = try_table_open(relation, AccessShareLock);
	RemoteScan *scan = palloc0(sizeof(RemoteScan));
	ScanSpec *spec = palloc0(sizeof(ScanSpec));
	bool *wanted = palloc0(sizeof(bool) * remote->column_count);
	const TableDesc *local = &(TableDesc){0};
	Codec **codecs = NULL;

	if (root == NULL && !altered_ok)
		return NULL;
	scan->owner = root != NULL ? root->rd_rel->relowner : GetUserId();
	if (root != NULL)
	{
		local = table_describe(root, NULL, &codecs);
		table_close(root, AccessShareLock);
	}

	scan->codecs = palloc0(sizeof(Codec *) * remote->column_count);
	for (int i = 0; i < remote->column_count; i++)
	{
		const Column *column = &remote->columns[i];
		const Column *origin = table_column_by_number(local, column->number);

		wanted[i] = column_is_extra(column)
						? column->number == COLUMN_DELETED || orders_events(destination, column)
						: whole_rows || table_is_key_column(remote, i) ||
							  bms_is_member(column->number, more_columns);
		if (!wanted[i] || column_is_extra(column))
			continue;
		if (origin != NULL && value_types_match(&origin->type, &column->type))
			scan->codecs[i] = codecs[origin - local->columns];
		else if (!altered_ok)
			ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
					errmsg("could not read the destination of table \"%s\"", remote->name),
					errdetail("The table was altered meanwhile."));
		else if (column->type.kind != KIND_ARRAY && column->type.kind != KIND_COMPOSITE)
			scan->codecs[i] = codec_of_type(builtin_type(column->type.kind));
	}

	spec->wanted = scan->wanted = wanted;
	spec->key_use = use;
	spec->reads_all = true;
	scan->context = CurrentMemoryContext;
	scan->more_columns = more_columns;
	scan->destination = destination;
	scan->description = table_encode(remote);
	scan->row = palloc0(sizeof(Value) * remote->column_count);
	scan->scan = destination->sink->scan_begin(destination, spec);
	return scan;
}

/* A sink may give any value as text, in lists too, and services respell JSON. */
static bool
needs_conversion(const RemoteScan *scan, int column)
{
	ValueKind kind = scan->destination->table->columns[column].type.kind;
	ValueForm form = scan->row[column].form;

	return scan->codecs[column] != NULL && form != VALUE_NULL &&
		   (form != value_kind_form(kind) || form == VALUE_LIST || kind == KIND_JSONB);
}

static void
convert_values(void *argument)
{
	const RemoteScan *scan = argument;

	/* A domain's checks are code that only the table's owner has chosen to trust. */
	RoleSwitch previous = role_assume(scan->owner);

	for (int i = 0; i < scan->destination->table->column_count; i++)
	{
		Datum datum;
		bool isnull;

		if (!needs_conversion(scan, i))
			continue;
		datum = value_to_datum(scan->codecs[i], &scan->row[i], &isnull);
		scan->row[i] = datum_to_value(scan->codecs[i], datum, isnull);
	}
	role_restore(previous);
}

ErrorData *
try_conversion(void (*convert)(void *), void *argument)
{
	ErrorData *error = attempt(convert, argument);

	if (error != NULL && error->sqlerrcode != ERRCODE_FDW_INVALID_DATA_TYPE &&
		ERRCODE_TO_CATEGORY(error->sqlerrcode) != ERRCODE_DATA_EXCEPTION &&
		ERRCODE_TO_CATEGORY(error->sqlerrcode) != ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION)
		ReThrowError(error);
	return error;
}

/*
 * A scan holds nothing but memory, and has passed a row by the time that it decodes it.  Where the
 * service keeps a list of columns, a wrong type is the whole table's fault, and would come again.
 */
static ErrorData *
try_fetch(RemoteScan *scan)
{
	MemoryContext context = CurrentMemoryContext;
	ErrorData *volatile error = NULL;

	PG_TRY();
	{
		scan->at_end = !scan->destination->sink->scan_next(scan->scan, scan->row);
	}
	PG_CATCH();
	{
		if (geterrcode() != ERRCODE_FDW_INVALID_DATA_TYPE ||
			scan->destination->sink->rename_column != NULL)
			PG_RE_THROW();
		error = take_error(context);
	}
	PG_END_TRY();
	return error;
}

/* Returns why the row is not one of the table's, or NULL. */
static ErrorData *
convert_row(RemoteScan *scan)
{
	bool converts = false;

	for (int i = 0; i < scan->destination->table->column_count; i++)
	{
		if (!scan->wanted[i] || scan->destination->table->columns[i].number == COLUMN_DELETED)
			scan->row[i] = value_null();
		converts |= needs_conversion(scan, i);
	}
	return converts ? try_conversion(convert_values, scan) : NULL;
}

Value *
remote_scan_next(RemoteScan *scan)
{
	for (;;)
	{
		ErrorData *error;

		CHECK_FOR_INTERRUPTS();
		MemoryContextReset(CurrentMemoryContext);
		error = try_fetch(scan);
		if (scan->at_end)
			return NULL;
		if (error == NULL && row_is_marked(scan->destination->table, scan->row))
			continue;
		if (error == NULL)
		{
			error = convert_row(scan);
			if (error == NULL || scan->takes_any_text)
				return scan->row;
		}
		if (scan->unreadable_rows++ == 0)
			scan->first_fault = MemoryContextStrdup(scan->context, error->message);
	}
}

void
remote_scan_warn(const RemoteScan *scan)
{
	const Destination *destination = scan->destination;

	if (scan->unreadable_rows > 0)
		ereport(WARNING, errcode(ERRCODE_FDW_INVALID_DATA_TYPE),
				errmsg_plural("%s table \"%s\" has %lld row that cannot be from table \"%s\"",
							  "%s table \"%s\" has %lld rows that cannot be from table \"%s\"",
							  scan->unreadable_rows, destination->sink->title, destination->address,
							  (long long) scan->unreadable_rows, destination->table->name),
				errdetail("The first fault is: %s.", scan->first_fault),
				errhint("Remove such rows with the service's own tools."));
}
