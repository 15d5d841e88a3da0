/*
 * schema.c
 *	  The columns that gcsink creates, those that it finds, and whether they suit a local type.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "sinks/bigquery/bigquery.h"
#include "sinks/bigquery/decimal.h"

#define KIND_BIT(kind) (1U << (kind))
#define INTEGER_KINDS (KIND_BIT(KIND_INT16) | KIND_BIT(KIND_INT32) | KIND_BIT(KIND_INT64))
#define DECIMAL_KINDS (INTEGER_KINDS | KIND_BIT(KIND_NUMERIC))
#define ALL_KINDS (~0U)

static const struct
{
	const char *name;
	const char *legacy_name; /* which tables.get uses */
	uint32 kinds;			 /* those that it holds without loss, given a check of each value */
	bool can_be_key;
} types[] = {
	[FIELD_UNKNOWN] = {"unknown"},
	[FIELD_BOOL] = {"BOOL", "BOOLEAN", KIND_BIT(KIND_BOOL), true},
	[FIELD_INT64] = {"INT64", "INTEGER", INTEGER_KINDS, true},
	[FIELD_FLOAT64] = {"FLOAT64", "FLOAT", KIND_BIT(KIND_FLOAT32) | KIND_BIT(KIND_FLOAT64)},
	[FIELD_NUMERIC] = {"NUMERIC", NULL, DECIMAL_KINDS, true},
	[FIELD_BIGNUMERIC] = {"BIGNUMERIC", NULL, DECIMAL_KINDS, true},
	[FIELD_STRING] = {"STRING", NULL, ALL_KINDS, true},
	[FIELD_BYTES] = {"BYTES", NULL, KIND_BIT(KIND_BYTES), true},
	[FIELD_DATE] = {"DATE", NULL, KIND_BIT(KIND_DATE), true},
	[FIELD_TIME] = {"TIME", NULL, KIND_BIT(KIND_TIME)},
	[FIELD_DATETIME] = {"DATETIME", NULL, KIND_BIT(KIND_TIMESTAMP), true},
	[FIELD_TIMESTAMP] = {"TIMESTAMP", NULL, KIND_BIT(KIND_TIMESTAMPTZ), true},
	[FIELD_INTERVAL] = {"INTERVAL", NULL, KIND_BIT(KIND_INTERVAL)},
	[FIELD_JSON] = {"JSON", NULL, KIND_BIT(KIND_JSON) | KIND_BIT(KIND_JSONB)},
	[FIELD_GEOGRAPHY] = {"GEOGRAPHY"},
	[FIELD_RANGE] = {"RANGE"},
	[FIELD_RECORD] = {"RECORD", "STRUCT", KIND_BIT(KIND_COMPOSITE)},
};

/* What holds for a whole column while its members are bound. */
typedef struct Binder
{
	const Destination *destination;
	const Column *column;
	Direction direction;
	bool allow_missing;
} Binder;

/* What option "numeric_as" calls a record. */
static Column decimal_parts[] = {
	{"scale", 1, {KIND_INT32, "integer"}},
	{"value", 2, {KIND_BYTES, "bytea"}},
};

static Field natural_record(const Destination *destination, const Column *columns, int count,
							const char **names, int depth);

const char *
bq_type_name(FieldType type)
{
	return types[type].name;
}

bool
bq_type_can_be_key(FieldType type)
{
	return types[type].can_be_key;
}

bool
bq_type_is_moment(FieldType type)
{
	return type == FIELD_DATE || type == FIELD_DATETIME || type == FIELD_TIMESTAMP;
}

/* These pairs change a value's form or may lose digits, so an option must ask for them. */
static bool
type_converts(FieldType type, ValueKind kind)
{
	if (kind == KIND_NUMERIC)
		return type == FIELD_FLOAT64 || type == FIELD_RECORD;
	return type == FIELD_INT64 && (kind == KIND_TIMESTAMP || kind == KIND_TIMESTAMPTZ);
}

static bool
type_takes(FieldType type, ValueKind kind)
{
	return bq_type_holds(type, kind) ||
		   (kind == KIND_TEXT && (type == FIELD_GEOGRAPHY || type == FIELD_RANGE));
}

bool
bq_type_holds(FieldType type, ValueKind kind)
{
	return (types[type].kinds & KIND_BIT(kind)) != 0;
}

const Field *
bq_find_field(const Field *record, const char *name)
{
	for (int i = 0; i < record->field_count; i++)
	{
		if (pg_strcasecmp(record->fields[i].name, name) == 0)
			return &record->fields[i];
	}
	return NULL;
}

static FieldType
natural_decimal_type(const Destination *destination, const ValueType *type)
{
	int integer_digits = type->precision - type->scale;

	if (option_is(destination->options, "numeric_as", "string"))
		return FIELD_STRING;
	if (option_is(destination->options, "numeric_as", "float"))
		return FIELD_FLOAT64;
	if (option_is(destination->options, "numeric_as", "numeric"))
		return FIELD_NUMERIC;
	if (option_is(destination->options, "numeric_as", "bignumeric") || type->precision == 0)
		return FIELD_BIGNUMERIC;
	if (integer_digits <= NUMERIC_INTEGER_DIGITS && type->scale <= NUMERIC_SCALE)
		return FIELD_NUMERIC;
	if (integer_digits < BIGNUMERIC_INTEGER_DIGITS && type->scale <= BIGNUMERIC_SCALE)
		return FIELD_BIGNUMERIC;
	return FIELD_STRING;
}

static FieldType
natural_scalar_type(const Destination *destination, const ValueType *type)
{
	switch (type->kind)
	{
		case KIND_BOOL:
			return FIELD_BOOL;
		case KIND_INT16:
		case KIND_INT32:
		case KIND_INT64:
			return FIELD_INT64;
		case KIND_FLOAT32:
		case KIND_FLOAT64:
			return FIELD_FLOAT64;
		case KIND_NUMERIC:
			return natural_decimal_type(destination, type);
		case KIND_BYTES:
			return FIELD_BYTES;
		case KIND_DATE:
			return FIELD_DATE;
		case KIND_TIME:
			return FIELD_TIME;
		case KIND_TIMESTAMP:
			return FIELD_DATETIME;
		case KIND_TIMESTAMPTZ:
			return FIELD_TIMESTAMP;
		case KIND_INTERVAL:
			return FIELD_INTERVAL;
		case KIND_JSONB:
			return FIELD_JSON;
		default:
			return FIELD_STRING;
	}
}

/* A composite keeps its members even if it becomes a STRING, since it may meet a RECORD. */
static Field
natural_field(const Destination *destination, const ValueType *type, int depth)
{
	bool repeated = type->kind == KIND_ARRAY;
	Field field;

	if (repeated)
		type = type->element;
	if (type->kind == KIND_COMPOSITE)
		field = natural_record(destination, type->fields, type->field_count, NULL, depth + 1);
	else if (type->kind == KIND_NUMERIC && option_is(destination->options, "numeric_as", "record"))
		field =
			natural_record(destination, decimal_parts, lengthof(decimal_parts), NULL, depth + 1);
	else
		return (Field){.type = natural_scalar_type(destination, type), .repeated = repeated};
	field.repeated = repeated;
	if (field.field_count == 0 || depth + 1 >= BQ_MAX_RECORD_DEPTH)
		field.type = FIELD_STRING;
	return field;
}

static Field
natural_record(const Destination *destination, const Column *columns, int count, const char **names,
			   int depth)
{
	Field record = {.type = FIELD_RECORD, .fields = palloc(sizeof(Field) * count)};

	check_stack_depth();
	for (int i = 0; i < count; i++)
	{
		const char *name =
			bq_column_name(destination, names ? names[i] : server_to_utf8(columns[i].name));
		const Field *rival = bq_find_field(&record, name);

		if (rival != NULL)
			ereport(
				ERROR, errcode(ERRCODE_DUPLICATE_COLUMN),
				errmsg("\"%s\" and \"%s\" in table \"%s\" would have the same name in BigQuery",
					   columns[rival - record.fields].name, columns[i].name,
					   destination->table->name),
				errdetail(
					"BigQuery ignores letter case, and an underscore replaces each character that it refuses."),
				depth == 0 ? errhint("Set option \"column_name\" on one of the columns.")
						   : errhint("Rename one of the composite type's attributes."));
		record.fields[i] = natural_field(destination, &columns[i].type, depth);
		record.fields[i].name = name;
		record.field_count++;
	}
	return record;
}

/* Of an array, the option gives the type of the elements. */
static void
apply_remote_type(const Destination *destination, int position, Field *field)
{
	const Column *column = &destination->table->columns[position];
	const char *option = option_text(column->options, "remote_type", NULL);
	ValueKind kind = field->repeated ? column->type.element->kind : column->type.kind;
	bool is_key =
		destination->mode == WRITE_STAMPED && table_is_key_column(destination->table, position);
	Field chosen;

	if (option == NULL)
		return;
	chosen = bq_parse_type(option);
	if (!(type_takes(chosen.type, kind) || type_converts(chosen.type, kind)) ||
		(is_key && !bq_type_can_be_key(chosen.type)))
		ereport(ERROR, errcode(ERRCODE_FDW_INVALID_DATA_TYPE),
				errmsg("%scolumn \"%s\" of type %s cannot have BigQuery type %s",
					   is_key ? "key " : "", column->name, column->type.name, option),
				errhint("Change or drop its option \"remote_type\"."));
	field->type = chosen.type;
	field->element = chosen.element;
	field->max_length = chosen.max_length;
	field->precision = chosen.precision;
	field->scale = chosen.scale;
}

Field
bq_natural_columns(const Destination *destination)
{
	const TableDesc *table = destination->table;
	Field record = natural_record(destination, table->columns, table->column_count,
								  destination->column_names, 0);

	for (int i = 0; i < table->column_count; i++)
	{
		apply_remote_type(destination, i, &record.fields[i]);
		record.fields[i].required = table->columns[i].not_null && !record.fields[i].repeated &&
									!option_bool(destination->options, "all_nullable", true);
	}
	for (int i = 0; destination->mode == WRITE_STAMPED && i < table->key_count; i++)
	{
		Field *field = &record.fields[table->key[i]];

		if (field->repeated || !bq_type_can_be_key(field->type))
			field->type = FIELD_STRING;
		field->repeated = false;
		field->required = true;
	}
	return record;
}

static FieldType
type_from_name(const char *name)
{
	for (size_t i = 0; name != NULL && i < lengthof(types); i++)
	{
		if (pg_strcasecmp(name, types[i].name) == 0 ||
			(types[i].legacy_name != NULL && pg_strcasecmp(name, types[i].legacy_name) == 0))
			return (FieldType) i;
	}
	return FIELD_UNKNOWN;
}

/* As in STRING(10) and NUMERIC(9, 2).  scale is empty if there is none. */
static Field
limited_type(FieldType type, const char *size, const char *scale)
{
	bool big = type == FIELD_BIGNUMERIC;
	int64 limit = strtoll(size, NULL, 10);
	int places = (int) strtol(scale, NULL, 10);

	if ((type == FIELD_STRING || type == FIELD_BYTES) && limit > 0 && *scale == '\0')
		return (Field){.type = type, .max_length = limit};
	if ((big || type == FIELD_NUMERIC) && places <= (big ? BIGNUMERIC_SCALE : NUMERIC_SCALE) &&
		limit >= Max(1, places) &&
		limit - places <= (big ? BIGNUMERIC_INTEGER_DIGITS - 1 : NUMERIC_INTEGER_DIGITS))
		return (Field){.type = type, .precision = (int) limit, .scale = places};
	return (Field){0};
}

Field
bq_parse_type(const char *text)
{
	char name[16];
	char element[16];
	char size[19];
	char scale[3];
	int end = 0;
	Field field = {.type = type_from_name(text)};

	if (sscanf(text, "%15[A-Za-z] < %15[A-Za-z] >%n", name, element, &end) == 2 && end > 0 &&
		text[end] == '\0' && type_from_name(name) == FIELD_RANGE &&
		bq_type_is_moment(type_from_name(element)))
		return (Field){.type = FIELD_RANGE, .element = type_from_name(element)};
	if (sscanf(text, "%15[A-Za-z] ( %18[0-9] )%n", name, size, &end) == 2 && text[end] == '\0')
		return limited_type(type_from_name(name), size, "");
	if (sscanf(text, "%15[A-Za-z] ( %18[0-9] , %2[0-9] )%n", name, size, scale, &end) == 3 &&
		text[end] == '\0')
		return limited_type(type_from_name(name), size, scale);
	return field.type == FIELD_RANGE || field.type == FIELD_RECORD ? (Field){0} : field;
}

/* The REST API sends 64-bit integers as strings.  0 if the member is missing. */
static int64
integer_member(const json_t *object, const char *name, int64 maximum)
{
	const char *text = json_member_text(object, name);
	int64 value = text != NULL ? strtoll(text, NULL, 10) : 0;

	return Max(0, Min(value, maximum));
}

static void
read_decimal_limits(const json_t *object, Field *field)
{
	bool big = field->type == FIELD_BIGNUMERIC;
	int precision = (int) integer_member(object, "precision", PG_INT16_MAX);

	field->scale = big ? BIGNUMERIC_SCALE : NUMERIC_SCALE;
	field->integer_digits = big ? BIGNUMERIC_INTEGER_DIGITS : NUMERIC_INTEGER_DIGITS;
	if (precision == 0)
		return;
	field->scale = (int) integer_member(object, "scale", Min(field->scale, precision));
	field->integer_digits = Min(field->integer_digits, precision - field->scale);
}

static Field
field_from_json(const json_t *object)
{
	const char *mode = json_member_text(object, "mode");
	Field field = bq_record_from_json(object);

	field.name = json_member_text(object, "name");
	if (field.name == NULL)
		ereport(ERROR, errcode(ERRCODE_PROTOCOL_VIOLATION),
				errmsg("BigQuery described a column that has no name"));
	field.type = type_from_name(json_member_text(object, "type"));
	field.element =
		type_from_name(json_member_text(json_object_get(object, "rangeElementType"), "type"));
	field.repeated = mode != NULL && pg_strcasecmp(mode, "REPEATED") == 0;
	field.required = mode != NULL && pg_strcasecmp(mode, "REQUIRED") == 0;
	field.has_default = json_member_text(object, "defaultValueExpression") != NULL;
	field.has_collation = json_member_text(object, "collation") != NULL;
	field.max_length = integer_member(object, "maxLength", PG_INT64_MAX);
	if (field.type == FIELD_NUMERIC || field.type == FIELD_BIGNUMERIC)
		read_decimal_limits(object, &field);
	return field;
}

Field
bq_record_from_json(const json_t *object)
{
	const json_t *members = json_object_get(object, "fields");
	Field record = {.type = FIELD_RECORD, .field_count = (int) json_array_size(members)};

	check_stack_depth();
	if (record.field_count > 0)
		record.fields = palloc(sizeof(Field) * record.field_count);
	for (int i = 0; i < record.field_count; i++)
		record.fields[i] = field_from_json(json_array_get(members, i));
	return record;
}

static char *
limit_text(int64 limit)
{
	return limit > 0 ? psprintf("%lld", (long long) limit) : NULL;
}

/* Gives a new reference.  The field is one of gcsink's own. */
json_t *
bq_field_to_json(const Field *field)
{
	const char *mode = field->repeated ? "REPEATED" : field->required ? "REQUIRED" : "NULLABLE";
	json_t *members = field->type == FIELD_RECORD ? json_array() : NULL;

	for (int i = 0; members != NULL && i < field->field_count; i++)
		json_array_append_new(members, bq_field_to_json(&field->fields[i]));
	return json_pack("{ss ss ss ss* ss* ss* so* so*}", "name", field->name, "type",
					 bq_type_name(field->type), "mode", mode, "maxLength",
					 limit_text(field->max_length), "precision", limit_text(field->precision),
					 "scale", limit_text(field->scale), "fields", members, "rangeElementType",
					 field->type == FIELD_RANGE
						 ? json_pack("{ss}", "type", bq_type_name(field->element))
						 : NULL);
}

static bool
type_suits(FieldType type, FieldType natural, ValueKind kind, Direction direction)
{
	if (type_takes(type, kind) || (type == natural && type_converts(type, kind)))
		return true;
	if (direction == FOR_WRITING)
		return false;
	if (kind == KIND_TEXT)
		return type != FIELD_RECORD && type != FIELD_UNKNOWN;
	return kind == KIND_NUMERIC && type == FIELD_INT64;
}

static gcsink_noreturn void
report_mismatch(const Binder *binder, const ValueType *type, const Field *field)
{
	const char *address = binder->destination->address;

	ereport(ERROR, errcode(ERRCODE_FDW_INVALID_DATA_TYPE),
			binder->direction == FOR_WRITING
				? errmsg("cannot write column \"%s\" to BigQuery table \"%s\"",
						 binder->column->name, address)
				: errmsg("cannot read column \"%s\" from BigQuery table \"%s\"",
						 binder->column->name, address),
			errdetail("Field \"%s\" has type %s%s, which does not match type %s.",
					  remote_text(bytes_of_string(field->name)), field->repeated ? "REPEATED " : "",
					  bq_type_name(field->type), type->name),
			errhint("Change the column's type on one side."));
}

static gcsink_noreturn void
report_missing(const Binder *binder, const Field *natural)
{
	ereport(
		ERROR, errcode(ERRCODE_FDW_COLUMN_NAME_NOT_FOUND),
		errmsg("BigQuery table \"%s\" has no field \"%s\" for column \"%s\"",
			   binder->destination->address, remote_text(bytes_of_string(natural->name)),
			   binder->column->name),
		errhint(
			"Add it in BigQuery, or set option \"column_name\". Writing adds it, unless \"add_columns\" is false."));
}

static void
bind_bounds(Binding *binding)
{
	FieldType element = binding->field->element;
	Field *fields = palloc(sizeof(Field) * 2);
	ValueType *type = palloc0(sizeof(ValueType));

	type->kind = element == FIELD_DATE		 ? KIND_DATE
				 : element == FIELD_DATETIME ? KIND_TIMESTAMP
											 : KIND_TIMESTAMPTZ;
	binding->member_count = 2;
	binding->members = palloc(sizeof(Binding) * 2);
	for (int i = 0; i < 2; i++)
	{
		fields[i] = (Field){i == 0 ? "start" : "end", element};
		binding->members[i] = (Binding){&fields[i], type};
	}
}

static Binding
bind_field(const Binder *binder, const ValueType *type, const Field *natural, const Field *field)
{
	Binding binding = {.field = field, .type = type};
	const Column *members;

	if (field == NULL && !binder->allow_missing)
		report_missing(binder, natural);
	if (field == NULL)
		return binding;
	if (field->repeated && type->kind != KIND_ARRAY)
		report_mismatch(binder, type, field);
	if (field->repeated)
		binding.type = type->element;
	if (!type_suits(field->type, natural->type, binding.type->kind, binder->direction))
		report_mismatch(binder, type, field);
	if (field->type == FIELD_RANGE && binder->direction == FOR_WRITING)
	{
		if (!bq_type_is_moment(field->element))
			report_mismatch(binder, type, field);
		bind_bounds(&binding);
	}
	if (field->type != FIELD_RECORD)
		return binding;

	members = binding.type->kind == KIND_NUMERIC ? decimal_parts : binding.type->fields;
	binding.member_count = natural->field_count;
	binding.members = palloc(sizeof(Binding) * natural->field_count);
	for (int i = 0; i < natural->field_count; i++)
		binding.members[i] = bind_field(binder, &members[i].type, &natural->fields[i],
										bq_find_field(field, natural->fields[i].name));
	if (members == decimal_parts &&
		(binding.members[0].field == NULL || binding.members[1].field == NULL))
		report_mismatch(binder, type, field);
	return binding;
}

Binding
bq_bind(const Destination *destination, int column, const Field *field, Direction direction,
		bool allow_missing)
{
	const BigQuery *bigquery = destination->state;
	Binder binder = {destination, &destination->table->columns[column], direction,
					 allow_missing || bigquery->ignores_unknown_columns};
	Binding binding =
		bind_field(&binder, &binder.column->type, &bigquery->natural.fields[column], field);

	binding.is_key =
		destination->mode == WRITE_STAMPED && table_is_key_column(destination->table, column);
	return binding;
}
