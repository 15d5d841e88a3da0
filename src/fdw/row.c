/*
 * row.c
 *	  A row that a scan gave, as the datums of a foreign table.
 */
#include "postgres.h"

#include "change/text.h"
#include "fdw/row.h"

struct RowBuilder
{
	const Target *target;
	int count;
	int *columns; /* those that are wanted */
	bool *is_key;
	StringInfoData keys[2];

	/* For error messages. */
	int64 row_number;
	Value *row;
	int column;
};

RowBuilder *
row_builder_create(const Target *target, const bool *wanted)
{
	RowBuilder *builder = palloc0(sizeof(RowBuilder));
	const TableDesc *table = target->table;

	builder->target = target;
	builder->columns = palloc(sizeof(int) * table->column_count);
	builder->is_key = palloc(sizeof(bool) * table->column_count);
	for (int i = 0; i < table->column_count; i++)
	{
		if ((wanted == NULL || wanted[i]) && table->columns[i].number != HIDDEN_KEY)
			builder->columns[builder->count++] = i;
		builder->is_key[i] = target_has_key(target) && table_is_key_column(table, i);
	}
	initStringInfo(&builder->keys[0]);
	initStringInfo(&builder->keys[1]);
	return builder;
}

static void
describe_conversion(void *argument)
{
	const RowBuilder *builder = argument;
	const TableDesc *table = builder->target->table;
	const char *key = row_describe_key(table, builder->row);
	const char *column = table->columns[builder->column].name;

	if (key != NULL)
		errcontext("column \"%s\" of foreign table \"%s\", in the row with key (%s)", column,
				   table->name, remote_text(bytes_of_string(key)));
	else
		errcontext("column \"%s\" of foreign table \"%s\", in row %lld of the scan", column,
				   table->name, (long long) builder->row_number);
}

/*
 * Input functions take many spellings of a value.  But another writer's row "007", if it were read
 * as 7, would be looked up and updated as row "7".
 */
static void
check_spelling(RowBuilder *builder, Datum datum)
{
	const Target *target = builder->target;
	Value *part = &builder->row[builder->column];
	Value found = *part;
	Value own = datum_to_value(target->codecs[builder->column], datum, false);
	Refusal refusal;
	bool is_same;

	if ((own.form == VALUE_TEXT && bytes_equal(own.bytes, found.bytes)) ||
		!destination_encode_key(target->destination, builder->row, &builder->keys[0], &refusal))
		return;
	*part = own;
	is_same =
		destination_encode_key(target->destination, builder->row, &builder->keys[1], &refusal) &&
		bytes_equal(bytes_of_buffer(&builder->keys[0]), bytes_of_buffer(&builder->keys[1]));
	*part = found;
	if (is_same)
		return;

	resetStringInfo(&builder->keys[0]);
	value_append_text(&builder->keys[0], &target->table->columns[builder->column].type, &own);
	ereport(
		ERROR, errcode(ERRCODE_FDW_INVALID_DATA_TYPE),
		errmsg("remote key \"%s\" is not spelled as gcsink spells it", remote_text(found.bytes)),
		errdetail("A look-up or update would go to the key \"%s\" instead.",
				  remote_text(bytes_of_buffer(&builder->keys[0]))),
		errhint("Declare the column as text."));
}

void
row_build(RowBuilder *builder, Value *row, Datum *values, bool *nulls, int count)
{
	const Target *target = builder->target;
	ErrorContextCallback context = {error_context_stack, describe_conversion, builder};

	memset(nulls, true, sizeof(bool) * count);
	builder->row_number++;
	builder->row = row;
	error_context_stack = &context;
	for (int i = 0; i < builder->count; i++)
	{
		int column = builder->columns[i];
		int index = target->table->columns[column].number - 1;

		builder->column = column;
		values[index] = value_to_datum(target->codecs[column], &row[column], &nulls[index]);
		if (builder->is_key[column] && row[column].form == VALUE_TEXT)
			check_spelling(builder, values[index]);
	}
	error_context_stack = context.previous;
}

Value *
row_copy_key(const TableDesc *table, const Value *row)
{
	Value *key = palloc0(sizeof(Value) * table->column_count);

	for (int i = 0; i < table->key_count; i++)
		key[table->key[i]] = value_copy(row[table->key[i]]);
	return key;
}
