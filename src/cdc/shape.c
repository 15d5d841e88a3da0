/*
 * shape.c
 *	  What a subscription's options make of a table's rows.
 */
#include "postgres.h"

#include "nodes/makefuncs.h"
#include "utils/builtins.h"
#include "utils/jsonb.h"

#include "cdc/shape.h"
#include "sinks/text_key.h"

#define EXTRA_PREFIX "_gcsink_"

static const struct
{
	const char *name;
	ValueType type;
} extra_columns[] = {
	{"source_table", {KIND_TEXT, "text"}},
	{"lsn", {KIND_INT64, "bigint"}},
	{"commit_time", {KIND_TIMESTAMPTZ, "timestamp with time zone"}},
	{"operation", {KIND_TEXT, "text"}},
	{"ordinal", {KIND_INT64, "bigint"}},
	{"deleted", {KIND_BOOL, "boolean"}},
};

bool
names_include(List *names, const char *name)
{
	ListCell *cell;

	foreach (cell, names)
	{
		if (strcmp(lfirst(cell), name) == 0)
			return true;
	}
	return false;
}

static gcsink_noreturn void
report_bad_columns(const char *text)
{
	option_invalid("columns", text,
				   "Give each column's options, as in {\"price\": {\"column_name\": \"cost\"}}.");
}

static char *
scalar_text(const JsonbValue *value)
{
	if (value->type == jbvString)
		return pnstrdup(value->val.string.val, value->val.string.len);
	return JsonbToCString(NULL, &JsonbValueToJsonb(unconstify(JsonbValue *, value))->root, 0);
}

List *
shape_column_options(const Sink *sink, List *options)
{
	const char *text = option_text(options, "columns", NULL);
	JsonbIterator *iterator;
	JsonbIteratorToken token;
	JsonbValue value;
	List *columns = NIL;
	List *current = NIL;
	char *names[2] = {0};
	int depth = 0;

	if (text == NULL)
		return NIL;
	if (*text != '{')
		report_bad_columns(text);
	iterator = JsonbIteratorInit(
		&DatumGetJsonbP(DirectFunctionCall1(jsonb_in, CStringGetDatum(text)))->root);
	while ((token = JsonbIteratorNext(&iterator, &value, false)) != WJB_DONE)
	{
		if (token == WJB_BEGIN_OBJECT && depth < 2)
		{
			depth++;
			current = NIL;
		}
		else if (token == WJB_KEY && depth > 0)
			names[depth - 1] = scalar_text(&value);
		else if (token == WJB_VALUE && depth == 2)
			current = lappend(current, option_make(names[1], scalar_text(&value)));
		else if (token != WJB_END_OBJECT)
			report_bad_columns(text);
		else if (depth-- == 2)
			columns = lappend(columns,
							  makeDefElem(names[0], (Node *) options_normalize(sink, current), -1));
	}
	return columns;
}

void
shape_validate_options(const Sink *sink, List *options)
{
	ListCell *cell;

	foreach (cell, shape_column_options(sink, options))
		options_validate(sink, (List *) lfirst_node(DefElem, cell)->arg, SCOPE_COLUMN);
	foreach (cell, option_column_list(options, "metadata_columns"))
	{
		int number = COLUMN_SOURCE_TABLE;

		while (number <= COLUMN_OPERATION &&
			   strcmp(extra_columns[number - COLUMN_SOURCE_TABLE].name, lfirst(cell)) != 0)
			number++;
		if (number > COLUMN_OPERATION)
			option_invalid("metadata_columns", lfirst(cell),
						   "Valid values are: source_table, lsn, commit_time, operation.");
	}
}

static bool
wants_history(List *options, const Connection *connection)
{
	return option_is(list_concat_copy(options, connection->options), "write_mode", "history");
}

/* To a sink, a history is rows to append. */
List *
shape_sink_options(List *options, const Connection *connection)
{
	if (!wants_history(options, connection))
		return options;
	return lcons(option_make("write_mode", "append"), list_copy(options));
}

Column *
table_column_by_number(const TableDesc *table, AttrNumber number)
{
	/* Unless columns have been dropped, this is the place. */
	if (number > 0 && number <= table->column_count && table->columns[number - 1].number == number)
		return &table->columns[number - 1];
	for (int i = 0; i < table->column_count; i++)
	{
		if (table->columns[i].number == number)
			return &table->columns[i];
	}
	return NULL;
}

bool
tables_share_key(const TableDesc *a, const TableDesc *b)
{
	bool same = a->key_count == b->key_count;

	for (int i = 0; i < a->key_count && same; i++)
		same = a->columns[a->key[i]].number == b->columns[b->key[i]].number;
	return same;
}

/* NULL if the column has been dropped, and the destination has no place for it any more. */
static const char *
recorded_name(const TableSetup *setup, const TableDesc *recorded, const Column *column)
{
	const Column *known = table_column_by_number(recorded, column->number);

	if (known != NULL)
		return known->name;
	if (table_find_column(recorded, column->name) >= 0 ||
		option_is(setup->options, "on_drop_column", "drop"))
		return NULL;
	return column->name;
}

static void
add_column(Shape *shape, Column column, int origin)
{
	shape->origins[shape->remote->column_count] = origin;
	shape->remote->columns[shape->remote->column_count++] = column;
}

static void
add_source_columns(Shape *shape, const TableSetup *setup, const Sink *sink)
{
	const TableDesc *recorded = table_decode(setup->description);
	List *excluded = option_column_list(setup->options, "exclude_columns");
	List *column_options = shape_column_options(sink, setup->options);

	for (int i = 0; i < shape->source->column_count; i++)
	{
		Column column = shape->source->columns[i];
		ListCell *cell;

		column.name = column_is_extra(&column) ? NULL : recorded_name(setup, recorded, &column);
		if (column.name == NULL || names_include(excluded, column.name))
			continue;
		column.options = NIL;
		foreach (cell, column_options)
		{
			if (strcmp(lfirst_node(DefElem, cell)->defname, column.name) == 0)
				column.options = (List *) lfirst_node(DefElem, cell)->arg;
		}
		add_column(shape, column, i);
	}
}

static void
add_extra_columns(Shape *shape, List *options, const TableDesc *held)
{
	List *asked = option_column_list(options, "metadata_columns");

	for (int number = COLUMN_SOURCE_TABLE; number <= COLUMN_DELETED; number++)
	{
		const char *name = extra_columns[number - COLUMN_SOURCE_TABLE].name;

		if (names_include(asked, name) || (number == COLUMN_DELETED && shape->marks_deletes) ||
			(number >= COLUMN_LSN && number <= COLUMN_ORDINAL && shape->is_history))
			add_column(shape,
					   (Column){psprintf(EXTRA_PREFIX "%s", name), (AttrNumber) number,
								extra_columns[number - COLUMN_SOURCE_TABLE].type},
					   -1);
	}
	for (int i = 0; i < held->column_count; i++)
	{
		if (held->columns[i].number == COLUMN_RETIRED)
			add_column(shape, held->columns[i], -1);
	}
}

static void
choose_key(Shape *shape, const Connection *connection, List *options)
{
	TableDesc *source = shape->source;
	TableDesc *remote = shape->remote;
	const char *left_out = NULL;

	remote->key = palloc(sizeof(int) * source->key_count);
	for (int i = 0; i < source->key_count; i++)
	{
		const Column *column = &source->columns[source->key[i]];
		const Column *sent = table_column_by_number(remote, column->number);

		if (sent != NULL)
			remote->key[remote->key_count++] = (int) (sent - remote->columns);
		else
			left_out = column->name;
	}
	table_apply_options(remote, connection, shape_sink_options(options, connection));
	if (connection->sink->allocates_keys != NULL &&
		connection->sink->allocates_keys(remote->options))
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("a subscription cannot let %s choose the keys of table \"%s\"",
				   connection->sink->title, source->name),
			errdetail(
				"Later changes could not find their rows, and a replay would add them again."),
			errhint(
				"Give the table a primary key, such as an identity column, and use that as the key."));
	if (left_out != NULL && option_text(remote->options, "key_columns", NULL) == NULL)
		ereport(
			ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
			errmsg("cannot leave out key column \"%s\" of table \"%s\"", left_out, source->name),
			errhint("Change option \"exclude_columns\" or \"key_columns\" for this table."));

	source->key_count = remote->key_count;
	source->key = palloc(sizeof(int) * remote->key_count);
	for (int i = 0; i < remote->key_count; i++)
	{
		source->key[i] = shape->origins[remote->key[i]];
		if (source->key[i] < 0)
			ereport(ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
					errmsg("key column \"%s\" is not a column of table \"%s\"",
						   remote->columns[remote->key[i]].name, source->name),
					errhint("Correct option \"key_columns\"."));
	}
	if (shape->is_history)
		remote->key_count = 0;
}

Shape *
shape_make(const TableSetup *setup, const Connection *connection, Bytes description)
{
	Shape *shape = palloc0(sizeof(Shape));
	TableDesc *source = shape->source = table_decode(description);
	TableDesc *remote = shape->remote = palloc0(sizeof(TableDesc));
	const TableDesc *held = table_decode(setup->remote_columns);
	int room = source->column_count + (int) lengthof(extra_columns) + held->column_count;

	shape->is_history = wants_history(setup->options, connection);
	shape->marks_deletes = option_is(setup->options, "on_delete", "mark");
	shape->ignores_deletes = option_is(setup->options, "on_delete", "ignore");
	shape->origins = palloc(sizeof(int) * room);
	remote->schema = source->schema;
	remote->name = source->name;
	remote->columns = palloc(sizeof(Column) * room);

	add_source_columns(shape, setup, connection->sink);
	shape->is_plain = remote->column_count == source->column_count;
	add_extra_columns(shape, setup->options, held);
	shape->is_plain &= remote->column_count == source->column_count;
	choose_key(shape, connection, setup->options);

	shape->source_name = value_text(
		bytes_of_string(server_to_utf8(psprintf("%s.%s", source->schema, source->name))));
	shape->new_row = palloc(sizeof(Value) * remote->column_count);
	shape->old_row = palloc(sizeof(Value) * remote->column_count);
	initStringInfo(&shape->frame);
	return shape;
}

bool
row_is_marked(const TableDesc *remote, const Value *row)
{
	const Column *column = table_column_by_number(remote, COLUMN_DELETED);
	const Value *mark = column != NULL ? &row[column - remote->columns] : NULL;

	return mark != NULL && mark->form == VALUE_INTEGER && mark->integer != 0;
}

static Value
extra_value(const Shape *shape, AttrNumber number, const SourceChange *change, Operation operation)
{
	bool is_read = change != NULL && change->commit_time == 0;

	if (number == COLUMN_DELETED)
		return value_integer(operation == OPERATION_DELETE);
	switch (change != NULL ? number : COLUMN_RETIRED)
	{
		case COLUMN_SOURCE_TABLE:
			return shape->source_name;
		case COLUMN_LSN:
			return value_integer((int64) change->stamp.position);
		case COLUMN_COMMIT_TIME:
			return value_integer(is_read ? change->stamp.time : change->commit_time);
		case COLUMN_OPERATION:
			return value_text(bytes_of_string(
				is_read && operation == OPERATION_INSERT ? "copy" : operation_name(operation)));
		case COLUMN_ORDINAL:
			return value_integer(is_read ? 0 : (int64) change->stamp.ordinal);
		default:
			return value_null();
	}
}

/* With no row, the source's columns are NULL.  With no change, the metadata is. */
static Value *
fill_row(const Shape *shape, Value *out, const Value *row, const SourceChange *change,
		 Operation operation)
{
	for (int i = 0; i < shape->remote->column_count; i++)
	{
		if (shape->origins[i] < 0)
			out[i] = extra_value(shape, shape->remote->columns[i].number, change, operation);
		else
			out[i] = row != NULL ? row[shape->origins[i]] : value_null();
	}
	return out;
}

Value *
shape_row(Shape *shape, const Value *row)
{
	return fill_row(shape, shape->new_row, row, NULL, OPERATION_INSERT);
}

static RowChange
make_change(Shape *shape, Operation operation, Value *new_row, Value *old_row)
{
	RowChange change = {.new_row = new_row, .old_row = old_row};
	Bytes frame;

	shape->frame.len = 0;
	record_write_change(&shape->frame, operation, InvalidOid, shape->remote->column_count, new_row,
						old_row);
	frame = bytes_of_buffer(&shape->frame);
	frame_read_record(&frame, &change.record);
	return change;
}

/* A row that tells of a change.  The old values that the WAL lacks are NULL in it. */
static void
put_event(Shape *shape, Writer *writer, const SourceChange *change, Operation operation,
		  const Value *row)
{
	Value *event = fill_row(shape, shape->new_row, row, change, operation);
	const char *lacking = NULL;
	RowChange insertion;

	for (int i = 0; i < shape->remote->column_count; i++)
	{
		if (event[i].form != VALUE_ABSENT)
			continue;
		event[i] = value_null();
		lacking = shape->remote->columns[i].name;
	}
	insertion = make_change(shape, OPERATION_INSERT, event, NULL);
	if (lacking != NULL && operation != OPERATION_DELETE)
		writer_reject(
			writer, &insertion.record, change->stamp,
			psprintf(
				"Column \"%s\": The WAL lacks its unchanged value, as the table did not have REPLICA IDENTITY FULL.",
				lacking));
	else
		writer_put(writer, &insertion, change->stamp, change->overrides_newer);
}

static bool
changes_key(const Shape *shape, const SourceChange *change)
{
	const TableDesc *source = shape->source;
	const Value *rows[] = {change->old_row, change->new_row};
	StringInfoData keys[2];

	if (change->operation != OPERATION_UPDATE || change->old_row == NULL)
		return false;
	for (int side = 0; side < 2; side++)
	{
		initStringInfo(&keys[side]);
		for (int i = 0; i < source->key_count; i++)
		{
			ValueForm form = rows[side][source->key[i]].form;

			if (form == VALUE_NULL || form == VALUE_ABSENT)
				return side == 1 && form == VALUE_NULL;
		}
		if (source->key_count > 0)
			text_key_append(&keys[side], source, rows[side], bytes_of_string(","));
	}
	return !bytes_equal(bytes_of_buffer(&keys[0]), bytes_of_buffer(&keys[1]));
}

/* A change of key is a delete and an insert.  Each appended row needs a stamp of its own. */
static void
put_events(Shape *shape, Writer *writer, SourceChange change)
{
	Operation operation = change.operation;

	if (shape->is_history && change.commit_time != 0)
		change.stamp.ordinal *= 2;
	if (changes_key(shape, &change))
	{
		SourceChange deletion = change;

		deletion.stamp.ordinal -= shape->is_history;
		put_event(shape, writer, &deletion, OPERATION_DELETE, change.old_row);
		operation = OPERATION_INSERT;
	}
	put_event(shape, writer, &change, operation,
			  operation == OPERATION_DELETE ? change.old_row : change.new_row);
}

void
shape_put(Shape *shape, Writer *writer, const SourceChange *change)
{
	Value *new_row = change->new_row;
	Value *old_row = change->old_row;
	RowChange shaped;

	if (shape->is_history || shape->marks_deletes)
	{
		put_events(shape, writer, *change);
		return;
	}
	if (!shape->is_plain && new_row != NULL)
		new_row = fill_row(shape, shape->new_row, new_row, change, change->operation);
	if (!shape->is_plain && old_row != NULL)
		old_row = fill_row(shape, shape->old_row, old_row, NULL, OPERATION_DELETE);
	shaped = make_change(shape, change->operation, new_row, old_row);
	writer_put(writer, &shaped, change->stamp, change->overrides_newer);
}
