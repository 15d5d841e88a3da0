/*
 * parsers.h
 *	  gcsink's parsers behind one signature, for the property tests and the fuzzer.
 *
 * A target returns an account of what it read, or raises as the parser does on bad input.  An
 * internal error (SQLSTATE XX000) means that a property does not hold.
 */
#ifndef GCSINK_PARSERS_H
#define GCSINK_PARSERS_H

#include "sinks/sink.h"

extern const Sink bigtable_sink;
extern const Sink datastore_sink;

#define REQUIRE(property) \
	do \
	{ \
		if (!(property)) \
			elog(ERROR, "property does not hold: %s", #property); \
	} while (0)

typedef void (*ParserTarget)(Bytes input, StringInfo out);

extern ParserTarget parser_target(const char *name);

/*
 * A table of copies of the columns, for the life of the process.  Opening calls nobody.  Each
 * option is a name, a value and the column's name or NULL; a null name ends them.
 */
extern Destination *open_table(const Sink *sink, const Column *columns, int count,
							   const char *const options[][3]);

/* bigtable_layouts.c */
extern void parse_laid_out_key(Bytes input, StringInfo out);

/* datastore_keys.c */
extern void parse_key_text(Bytes input, StringInfo out);

/* datastore_entities.c */
extern void parse_typed_entity(Bytes input, StringInfo out);

/* datastore_json.c */
extern void parse_json_entity(Bytes input, StringInfo out);

/* bigquery_pages.c */
extern void parse_page(Bytes input, StringInfo out);

/* bigquery_ranges.c */
extern void parse_range(Bytes input, StringInfo out);

#endif
