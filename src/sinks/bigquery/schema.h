/*
 * schema.h
 *	  BigQuery's columns and names, and which PostgreSQL types go with them.
 */
#ifndef GCSINK_BIGQUERY_SCHEMA_H
#define GCSINK_BIGQUERY_SCHEMA_H

#include "sinks/sink.h"
#include "transport/http.h"

#define BQ_MAX_RECORD_DEPTH 15

typedef enum FieldType
{
	FIELD_UNKNOWN,
	FIELD_BOOL,
	FIELD_INT64,
	FIELD_FLOAT64,
	FIELD_NUMERIC,
	FIELD_BIGNUMERIC,
	FIELD_STRING,
	FIELD_BYTES,
	FIELD_DATE,
	FIELD_TIME,
	FIELD_DATETIME,
	FIELD_TIMESTAMP,
	FIELD_INTERVAL,
	FIELD_JSON,
	FIELD_GEOGRAPHY,
	FIELD_RANGE,
	FIELD_RECORD
} FieldType;

/* A column, or a member of a record. */
typedef struct Field
{
	const char *name; /* UTF-8 */
	FieldType type;
	bool repeated;
	bool required;
	bool has_default;
	bool has_collation;
	int integer_digits; /* of a decimal, before the point */
	int scale;
	int precision;	  /* 0 unless option "remote_type" gives one */
	int64 max_length; /* 0 if there is no limit */
	int field_count;
	struct Field *fields;
	FieldType element; /* of a range */
} Field;

/* A local column, or an attribute of a composite, and the field that holds it. */
typedef struct Binding
{
	const Field *field;	   /* NULL if there is none */
	const ValueType *type; /* that of the elements, if the field is repeated */
	bool is_key;
	int member_count;
	struct Binding *members; /* of a record, or the bounds of a range that is written */
} Binding;

typedef enum Direction
{
	FOR_WRITING,
	FOR_READING
} Direction;

/* The nearest names that BigQuery allows.  Arguments and results are UTF-8. */
extern const char *bq_table_name(const Destination *destination, const char *name);
extern const char *bq_column_name(const Destination *destination, const char *name);

/* Is it letters, digits and underscores, and does not start with a digit? */
extern bool bq_is_classic_name(const char *name);

extern const char *bq_type_name(FieldType type);
extern bool bq_type_can_be_key(FieldType type);

/* Is it DATE, DATETIME or TIMESTAMP? */
extern bool bq_type_is_moment(FieldType type);

/* The value of option "remote_type".  The type is FIELD_UNKNOWN if it is not valid. */
extern Field bq_parse_type(const char *text);

/* Can values of this kind be written to it? */
extern bool bq_type_holds(FieldType type, ValueKind kind);

/* As column names do, this ignores letter case.  NULL if the record has no such member. */
extern const Field *bq_find_field(const Field *record, const char *name);

/* The columns that gcsink would create.  Needs Destination.mode. */
extern Field bq_natural_columns(const Destination *destination);

/* To and from the REST API's form.  object is a table's schema or a field of type RECORD. */
extern Field bq_record_from_json(const json_t *object);
extern json_t *bq_field_to_json(const Field *field);

/* Raises unless the field, which is for that column, can be used in that direction. */
extern Binding bq_bind(const Destination *destination, int column, const Field *field,
					   Direction direction, bool allow_missing);

#endif
