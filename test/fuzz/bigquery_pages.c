/*
 * bigquery_pages.c
 *	  The target for the rows that come with a query's reply.
 */
#include "postgres.h"

#include "change/text.h"
#include "parsers.h"
#include "sinks/bigquery/query.h"

static ValueType text_type = {KIND_TEXT, "text"};
static Column place_fields[] = {
	{"at", 1, {KIND_TIMESTAMPTZ, "timestamptz"}},
	{"tags", 2, {.kind = KIND_ARRAY, .name = "text[]", .element = &text_type}},
};

/* A text column takes a field of any type but RECORD. */
static Column columns[] = {
	{"any", 1, {KIND_TEXT, "text"}},
	{"place",
	 2,
	 {.kind = KIND_COMPOSITE, .name = "place", .field_count = 2, .fields = place_fields}},
	{"amount", 3, {KIND_NUMERIC, "numeric"}},
};
static const char *const options[][3] = {{"dataset", "d"}, {"numeric_as", "record"}, {NULL}};

/* A reply of jobs.query.  Gives a line of JSON for each row. */
void
parse_page(Bytes input, StringInfo out)
{
	static Destination *destination;
	const char *names[] = {"any", "place", "amount"};
	json_t *reply = json_own(json_loadb(input.data, input.len, JSON_ALLOW_NUL, NULL));
	Value row[lengthof(columns)];
	ResultPage *page;

	if (destination == NULL)
		destination = open_table(&bigquery_sink, columns, lengthof(columns), options);
	page = bq_page_open(destination, reply, names, true);
	while (page != NULL && bq_page_next(page, row))
	{
		row_append_json(out, columns, lengthof(columns), row);
		appendStringInfoChar(out, '\n');
	}
}
