/*
 * select.c
 *	  The SELECT of a scan: its columns or aggregates, and its order and limit.
 */
#include "postgres.h"

#include "sinks/bigquery/query.h"

Select *
bq_select_begin(const Destination *destination, const RemoteTable *table)
{
	const BigQuery *bigquery = destination->state;
	Select *select = palloc0(sizeof(Select));

	select->destination = destination;
	select->parameters = json_own(json_array());
	select->fields = palloc(sizeof(Field *) * bigquery->natural.field_count);
	for (int i = 0; i < bigquery->natural.field_count; i++)
		select->fields[i] = bq_find_field(&table->columns, bigquery->natural.fields[i].name);
	return select;
}

char *
bq_source(const Destination *destination)
{
	const BigQuery *bigquery = destination->state;
	char *source;

	/* What the user wrote may end in a comment. */
	source = bigquery->query != NULL ? psprintf("(%s\n)", bigquery->query)
									 : bq_quote_table(bq_own_name(destination));
	if (bigquery->restriction != NULL)
		source = psprintf("(SELECT * FROM %s AS _row WHERE %s\n)", source, bigquery->restriction);
	return psprintf("%s AS t", source);
}

static char *
qualified(const char *name)
{
	return psprintf("t.%s", bq_quote_name(name));
}

static void
append_output(StringInfo sql, const char *expression, int position)
{
	appendStringInfo(sql, "%s%s AS %s", sql->len == 0 ? "SELECT " : ", ", expression,
					 bq_result_name(position));
}

void
bq_append_select(StringInfo sql, const Select *select, const char **names)
{
	for (int i = 0; i < select->destination->table->column_count; i++)
	{
		if (names[i] != NULL)
			append_output(sql, qualified(names[i]), i);
	}
	if (sql->len == 0)
		appendStringInfoString(sql, "SELECT TRUE AS present");
	appendStringInfo(sql, " FROM %s", bq_source(select->destination));
}

bool
bq_can_order(const Select *select, List *order)
{
	ListCell *cell;

	foreach (cell, order)
	{
		if (bq_comparable_field(select, ((const Ordering *) lfirst(cell))->column) == NULL)
			return false;
	}
	return true;
}

bool
bq_can_limit(const Select *select, const ScanSpec *spec)
{
	Select trial = *select;

	if (spec->limit == 0 || !spec->is_complete || !bq_can_order(select, spec->order))
		return false;
	trial.parameters = json_own(json_array());
	return bq_append_where(makeStringInfo(), &trial, spec->conditions);
}

/* NULL if BigQuery's answer could differ. */
static const char *
measure_sql(const Select *select, Measure measure, int column, ValueKind result)
{
	const Field *field;
	const char *name;

	if (measure == MEASURE_ROWS)
		return "COUNT(*)";
	field = measure == MEASURE_COUNT ? select->fields[column] : bq_comparable_field(select, column);
	if (field == NULL || field->repeated)
		return NULL;
	name = qualified(field->name);
	switch (measure)
	{
		case MEASURE_COUNT:
			return psprintf("COUNT(%s)", name);
		case MEASURE_COUNT_DISTINCT:
			return psprintf("COUNT(DISTINCT %s)", name);
		case MEASURE_SUM:
			if (field->type == FIELD_INT64 && result == KIND_NUMERIC)
				return psprintf("SUM(CAST(%s AS NUMERIC))", name);
			return field->type != FIELD_BIGNUMERIC ? psprintf("SUM(%s)", name) : NULL;
		case MEASURE_MIN:
			/* One NaN would make the minimum NaN, which is right only for the maximum. */
			if (field->type == FIELD_FLOAT64)
				return psprintf("COALESCE(MIN(IF(IS_NAN(%s), NULL, %s)), MIN(%s))", name, name,
								name);
			return psprintf("MIN(%s)", name);
		case MEASURE_MAX:
			return psprintf("MAX(%s)", name);
		default:
			return name;
	}
}

void
bq_append_order(StringInfo sql, const Select *select, const ScanSpec *spec)
{
	const Summary *summary = spec->summary;
	const TableDesc *table = summary != NULL ? summary->result : select->destination->table;
	ListCell *cell;

	foreach (cell, spec->order)
	{
		const Ordering *ordering = lfirst(cell);
		int column = ordering->column;
		ValueKind kind = table->columns[column].type.kind;
		const char *term = summary != NULL ? measure_sql(select, summary->measures[column],
														 summary->columns[column], kind)
										   : qualified(select->fields[column]->name);
		const char *direction = psprintf("%s NULLS %s", ordering->descending ? "DESC" : "ASC",
										 ordering->nulls_first ? "FIRST" : "LAST");

		appendStringInfoString(sql, foreach_current_index(cell) == 0 ? " ORDER BY " : ", ");

		/* BigQuery puts NaN below all numbers. */
		if (value_kind_form(kind) == VALUE_REAL)
			appendStringInfo(sql, "IS_NAN(%s) %s, ", term, direction);
		appendStringInfo(sql, "%s %s", term, direction);
	}
}

StringInfo
bq_summary_sql(Select *select, const ScanSpec *spec)
{
	const Summary *summary = spec->summary;
	StringInfo sql = makeStringInfo();
	StringInfoData groups;

	initStringInfo(&groups);
	for (int i = 0; i < summary->result->column_count; i++)
	{
		const char *output = measure_sql(select, summary->measures[i], summary->columns[i],
										 summary->result->columns[i].type.kind);

		if (output == NULL)
			return NULL;
		append_output(sql, output, i);
		if (summary->measures[i] == MEASURE_GROUP)
			appendStringInfo(&groups, "%s%s", groups.len == 0 ? " GROUP BY " : ", ", output);
	}
	appendStringInfo(sql, " FROM %s", bq_source(select->destination));
	if (!spec->is_complete || !bq_append_where(sql, select, spec->conditions))
		return NULL;
	appendStringInfoString(sql, groups.data);
	return sql;
}
