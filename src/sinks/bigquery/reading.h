/*
 * reading.h
 *	  From BigQuery's values to those of local columns, whether they came as Avro or as JSON.
 *
 * A scalar arrives in the form of the kind that is nearest to its type, but for a TIMESTAMP, which
 * counts microseconds from 1970.
 */
#ifndef GCSINK_BIGQUERY_READING_H
#define GCSINK_BIGQUERY_READING_H

#include "sinks/bigquery/schema.h"

extern gcsink_noreturn void bq_row_malformed(void);

extern Value bq_read_scalar(const Binding *binding, Value scalar);

/* members is a list with an item for each of the binding's. */
extern Value bq_read_record(const Binding *binding, Value members);

/* As a literal of PostgreSQL's range types.  A bound that is NULL is open. */
extern Value bq_read_range(FieldType element, const Value *bounds);

#endif
