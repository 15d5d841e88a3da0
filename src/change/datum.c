/*
 * datum.c
 *	  Datums to values and back.
 */
#include "postgres.h"

#include <math.h>

#include "access/htup_details.h"
#include "access/transam.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_type.h"
#include "funcapi.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/date.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/timestamp.h"
#include "utils/typcache.h"
#include "utils/uuid.h"

#include "change/datum.h"
#include "compat.h"

struct Codec
{
	const ValueType *type;
	Oid declared_type;
	Oid base_type; /* under any domains */
	int32 typmod;
	int16 length;
	bool by_value;
	char alignment;
	bool stores_text;	 /* the datum is the text itself */
	bool heeds_settings; /* its text may depend on DateStyle and the like */
	bool has_limit;		 /* input functions may round or cut it, or some part of it */
	FmgrInfo input;
	FmgrInfo output;
	Oid input_parameter;
	FmgrInfo *fit; /* applies the typmod; NULL if there is none */
	FmgrInfo *equals;
	void *domain_cache;
	MemoryContext context;
	Codec *element;
	TupleDesc row_type;
	Codec **fields;
	Codec *outline; /* the same shape, with text for each element or field */
};

static const struct
{
	Oid type;
	ValueKind kind;
} builtin_kinds[] = {
	{BOOLOID, KIND_BOOL},
	{INT2OID, KIND_INT16},
	{INT4OID, KIND_INT32},
	{INT8OID, KIND_INT64},
	{FLOAT4OID, KIND_FLOAT32},
	{FLOAT8OID, KIND_FLOAT64},
	{NUMERICOID, KIND_NUMERIC},
	{TEXTOID, KIND_TEXT},
	{VARCHAROID, KIND_TEXT},
	{BPCHAROID, KIND_TEXT},
	{NAMEOID, KIND_TEXT},
	{BYTEAOID, KIND_BYTES},
	{UUIDOID, KIND_UUID},
	{DATEOID, KIND_DATE},
	{TIMEOID, KIND_TIME},
	{TIMESTAMPOID, KIND_TIMESTAMP},
	{TIMESTAMPTZOID, KIND_TIMESTAMPTZ},
	{INTERVALOID, KIND_INTERVAL},
	{JSONOID, KIND_JSON},
	{JSONBOID, KIND_JSONB},
};

static const char *const text_settings[][2] = {
	{"DateStyle", "ISO, MDY"},
	{"IntervalStyle", "postgres"},
	{"TimeZone", "UTC"},
	{"extra_float_digits", "3"},
	{"bytea_output", "hex"},
	{"lc_monetary", "C"},
	{"array_nulls", "on"},
	{"xmloption", "content"},
	{"search_path", "pg_catalog, pg_temp"},
};

/* The bytes between a UUID's hyphens. */
static const int uuid_groups[] = {4, 2, 2, 2, 6};

#define UUID_TEXT_LENGTH 36

static bool settings_pinned = false;

static Column *describe_columns(TupleDesc row_type, const Bitmapset *attribute_numbers, int *count,
								Codec ***codecs);

void
datum_pin_settings(void)
{
	for (size_t i = 0; i < lengthof(text_settings); i++)
		SetConfigOption(text_settings[i][0], text_settings[i][1], PGC_SUSET, PGC_S_OVERRIDE);
	settings_pinned = true;
}

/* Returns what restore_settings() needs. */
static int
override_settings(const Codec *codec)
{
	int level;

	if (!codec->heeds_settings || settings_pinned)
		return 0;
	level = NewGUCNestLevel();
	for (size_t i = 0; i < lengthof(text_settings); i++)
	{
		if (strcmp(GetConfigOption(text_settings[i][0], false, false), text_settings[i][1]) != 0)
			(void) set_config_option(text_settings[i][0], text_settings[i][1], PGC_USERSET,
									 PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	}
	return level;
}

static void
restore_settings(int level)
{
	if (level > 0)
		AtEOXact_GUC(true, level);
}

static ValueKind
builtin_kind(Oid type)
{
	for (size_t i = 0; i < lengthof(builtin_kinds); i++)
	{
		if (builtin_kinds[i].type == type)
			return builtin_kinds[i].kind;
	}
	return 0;
}

Oid
builtin_type(ValueKind kind)
{
	for (size_t i = 0; i < lengthof(builtin_kinds); i++)
	{
		if (builtin_kinds[i].kind == kind)
			return builtin_kinds[i].type;
	}
	elog(ERROR, "value kind %d has no type of its own", (int) kind);
}

static void
find_fitting_functions(Codec *codec)
{
	TypeCacheEntry *entry = lookup_type_cache(codec->base_type, TYPECACHE_EQ_OPR_FINFO);
	Oid function;

	if (find_typmod_coercion_function(codec->base_type, &function) != COERCION_PATH_FUNC ||
		!OidIsValid(entry->eq_opr_finfo.fn_oid))
		return;
	codec->fit = palloc(sizeof(FmgrInfo));
	fmgr_info(function, codec->fit);
	codec->equals = &entry->eq_opr_finfo;
}

/* The element type, unless the type's text is not an array literal with commas (box, oidvector). */
static Oid
ordinary_element_type(Oid type)
{
	Oid element = get_element_type(type);
	int16 length;
	bool by_value;
	char alignment;
	char delimiter;
	Oid parameter;
	Oid function;

	if (!OidIsValid(element) || get_array_type(element) != type)
		return InvalidOid;
	get_type_io_data(element, IOFunc_input, &length, &by_value, &alignment, &delimiter, &parameter,
					 &function);
	return delimiter == ',' ? element : InvalidOid;
}

static Codec *
describe_type(Oid declared_type, int32 typmod, ValueType *type)
{
	Codec *codec = palloc0(sizeof(Codec));
	Oid base = getBaseTypeAndTypmod(declared_type, &typmod);
	Oid element = ordinary_element_type(base);
	Oid function;
	bool is_varlena;

	check_stack_depth();
	codec->type = type;
	codec->declared_type = declared_type;
	codec->base_type = base;
	codec->typmod = typmod;
	codec->context = CurrentMemoryContext;
	codec->stores_text =
		base == TEXTOID || base == VARCHAROID || base == BPCHAROID || base == JSONOID;
	get_typlenbyvalalign(base, &codec->length, &codec->by_value, &codec->alignment);
	getTypeInputInfo(base, &function, &codec->input_parameter);
	fmgr_info(function, &codec->input);
	getTypeOutputInfo(base, &function, &is_varlena);
	fmgr_info(function, &codec->output);
	if (typmod >= 0)
		find_fitting_functions(codec);
	codec->has_limit = codec->fit != NULL || base == NAMEOID;

	type->name = format_type_extended(
		base, typmod,
		FORMAT_TYPE_TYPEMOD_GIVEN | (base >= FirstNormalObjectId ? FORMAT_TYPE_FORCE_QUALIFY : 0));
	type->kind = builtin_kind(base);
	if (type->kind == KIND_NUMERIC && typmod >= VARHDRSZ)
	{
		type->precision = (typmod - VARHDRSZ) >> 16;
		type->scale = (((typmod - VARHDRSZ) & 0x7FF) ^ 0x400) - 0x400;
	}
	else if (OidIsValid(element))
	{
		type->kind = KIND_ARRAY;
		type->element = palloc0(sizeof(ValueType));
		codec->element = describe_type(element, typmod, type->element);
		codec->heeds_settings = true;
		codec->has_limit = codec->element->has_limit;
	}
	else if (get_typtype(base) == TYPTYPE_COMPOSITE || (base == RECORDOID && typmod >= 0))
	{
		type->kind = KIND_COMPOSITE;
		codec->row_type = lookup_rowtype_tupdesc_copy(base, typmod);
		type->fields = describe_columns(codec->row_type, NULL, &type->field_count, &codec->fields);
		codec->heeds_settings = true;
		for (int i = 0; i < type->field_count; i++)
			codec->has_limit |= codec->fields[i]->has_limit;
	}
	else if (type->kind == 0)
	{
		type->kind = KIND_TEXT;
		codec->heeds_settings = !type_is_enum(base);
	}
	return codec;
}

static Column *
describe_columns(TupleDesc row_type, const Bitmapset *attribute_numbers, int *count,
				 Codec ***codecs)
{
	Column *columns = palloc0(sizeof(Column) * row_type->natts);

	*codecs = palloc(sizeof(Codec *) * row_type->natts);
	*count = 0;
	for (int i = 0; i < row_type->natts; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(row_type, i);
		Column *column = &columns[*count];

		if (attribute->attisdropped || attribute_is_virtual(attribute) ||
			(attribute_numbers != NULL && !bms_is_member(i + 1, attribute_numbers)))
			continue;
		column->name = pstrdup(NameStr(attribute->attname));
		column->number = (AttrNumber) (i + 1);
		column->not_null = attribute->attnotnull;
		(*codecs)[(*count)++] =
			describe_type(attribute->atttypid, attribute->atttypmod, &column->type);
	}
	return columns;
}

TableDesc *
table_describe(Relation relation, const Bitmapset *attribute_numbers, Codec ***codecs)
{
	TableDesc *table = palloc0(sizeof(TableDesc));

	table->schema = get_namespace_name(RelationGetNamespace(relation));
	table->name = pstrdup(RelationGetRelationName(relation));
	table->columns = describe_columns(RelationGetDescr(relation), attribute_numbers,
									  &table->column_count, codecs);
	return table;
}

TableDesc *
table_describe_row(TupleDesc row_type, Codec ***codecs)
{
	TableDesc *table = palloc0(sizeof(TableDesc));

	table->columns = describe_columns(row_type, NULL, &table->column_count, codecs);
	return table;
}

Codec *
codec_of_type(Oid type)
{
	return describe_type(type, -1, palloc0(sizeof(ValueType)));
}

static Bytes
varlena_bytes(Datum datum)
{
	struct varlena *plain = (struct varlena *) DatumGetPointer(datum);

	if (unlikely(VARATT_IS_COMPRESSED(plain) || VARATT_IS_EXTERNAL(plain)))
		plain = pg_detoast_datum_packed(plain);
	return bytes_make(VARDATA_ANY(plain), VARSIZE_ANY_EXHDR(plain));
}

/* Bad text is passed on rather than raised, since an error would stop decoding for good. */
static inline void
take_server_text(Bytes text, Value *value)
{
	int encoding = GetDatabaseEncoding();
	const char *converted;

	value->form = VALUE_TEXT;
	value->bytes = text;
	if (likely(encoding == PG_UTF8))
		return;
	if (encoding == PG_SQL_ASCII && !pg_verify_mbstr(PG_UTF8, text.data, (int) text.len, true))
		value->form = VALUE_INVALID_TEXT;
	else if ((converted = pg_server_to_any(text.data, (int) text.len, PG_UTF8)) != text.data)
		value->bytes = bytes_of_string(converted);
}

static Value
array_to_value(Codec *codec, Datum datum)
{
	ArrayType *array = DatumGetArrayTypeP(datum);
	Codec *element = codec->element;
	Datum *datums;
	bool *nulls;
	int count;
	Value value;

	deconstruct_array(array, ARR_ELEMTYPE(array), element->length, element->by_value,
					  element->alignment, &datums, &nulls, &count);
	value = value_list(KIND_ARRAY, count);
	for (int i = 0; i < count; i++)
		datum_into_value(element, datums[i], nulls[i], &value.list->items[i]);
	value.list->dimension_count = count > 0 ? ARR_NDIM(array) : 0;
	memcpy(value.list->lengths, ARR_DIMS(array), sizeof(int) * ARR_NDIM(array));
	memcpy(value.list->lower_bounds, ARR_LBOUND(array), sizeof(int) * ARR_NDIM(array));
	return value;
}

static Value
composite_to_value(Codec *codec, Datum datum)
{
	HeapTupleHeader header = DatumGetHeapTupleHeader(datum);
	HeapTupleData tuple = {.t_len = HeapTupleHeaderGetDatumLength(header), .t_data = header};
	Datum *datums = palloc(sizeof(Datum) * codec->row_type->natts);
	bool *nulls = palloc(sizeof(bool) * codec->row_type->natts);
	Value value = value_list(KIND_COMPOSITE, codec->type->field_count);

	check_stack_depth();
	heap_deform_tuple(&tuple, codec->row_type, datums, nulls);
	for (int i = 0; i < codec->type->field_count; i++)
	{
		int index = codec->type->fields[i].number - 1;

		datum_into_value(codec->fields[i], datums[index], nulls[index], &value.list->items[i]);
	}
	return value;
}

/* Before 17, uuid_out() appends a digit at a time, which costs as much as the rest of a row. */
static Bytes
uuid_to_text(const pg_uuid_t *uuid)
{
	const char *from = (const char *) uuid->data;
	char *text = palloc(UUID_TEXT_LENGTH + 1);
	char *to = text;

	for (size_t i = 0; i < lengthof(uuid_groups); from += uuid_groups[i++])
	{
		to += hex_encode(from, uuid_groups[i], to);
		*to++ = '-';
	}
	return bytes_make(text, UUID_TEXT_LENGTH);
}

static Bytes
output_text(Codec *codec, Datum datum)
{
	int level = override_settings(codec);
	char *text = OutputFunctionCall(&codec->output, datum);

	restore_settings(level);
	return bytes_of_string(text);
}

void
datum_into_value(Codec *codec, Datum datum, bool isnull, Value *value)
{
	value->form = isnull ? VALUE_NULL : VALUE_INTEGER;
	if (isnull)
		return;
	switch (codec->type->kind)
	{
		case KIND_BOOL:
			value->integer = DatumGetBool(datum);
			break;
		case KIND_INT16:
			value->integer = DatumGetInt16(datum);
			break;
		case KIND_INT32:
		case KIND_DATE:
			value->integer = DatumGetInt32(datum);
			break;
		case KIND_INT64:
		case KIND_TIME:
		case KIND_TIMESTAMP:
		case KIND_TIMESTAMPTZ:
			value->integer = DatumGetInt64(datum);
			break;
		case KIND_FLOAT32:
			*value = value_real(DatumGetFloat4(datum));
			break;
		case KIND_FLOAT64:
			*value = value_real(DatumGetFloat8(datum));
			break;
		case KIND_BYTES:
			*value = value_bytes(varlena_bytes(datum));
			break;
		case KIND_INTERVAL:
			*value = value_interval(*DatumGetIntervalP(datum));
			break;
		case KIND_UUID:
			*value = value_text(uuid_to_text(DatumGetUUIDP(datum)));
			break;
		case KIND_ARRAY:
			*value = array_to_value(codec, datum);
			break;
		case KIND_COMPOSITE:
			*value = composite_to_value(codec, datum);
			break;
		default:
			take_server_text(codec->stores_text ? varlena_bytes(datum) : output_text(codec, datum),
							 value);
			break;
	}
}

static gcsink_noreturn void
report_unfit(const Codec *codec)
{
	ereport(ERROR, errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
			errmsg("remote value does not fit type %s", codec->type->name),
			errhint("Give the column a wider type."));
}

static Datum
list_to_array(Codec *codec, ValueList *list)
{
	Codec *element = codec->element;
	Datum *datums = palloc(sizeof(Datum) * list->count);
	bool *nulls = palloc(sizeof(bool) * list->count);

	for (int i = 0; i < list->count; i++)
		datums[i] = value_to_datum(element, &list->items[i], &nulls[i]);
	return PointerGetDatum(construct_md_array(
		datums, nulls, list->dimension_count, list->lengths, list->lower_bounds,
		element->declared_type, element->length, element->by_value, element->alignment));
}

/* uuid_in() calls strtoul() for each byte.  NULL unless the text is as uuid_out() gives it. */
static pg_uuid_t *
usual_text_to_uuid(const char *text)
{
	pg_uuid_t *uuid = palloc(sizeof(pg_uuid_t));
	char *to = (char *) uuid->data;

	for (size_t i = 0; i < lengthof(uuid_groups); i++)
	{
		size_t digits = strspn(text, "0123456789abcdef");

		if (digits != (size_t) 2 * uuid_groups[i] ||
			text[digits] != (i + 1 < lengthof(uuid_groups) ? '-' : '\0'))
			return NULL;
		to += hex_decode(text, digits, to);
		text += digits + 1;
	}
	return uuid;
}

/* The typmod is left to apply_typmod() wherever that can check it. */
static Datum
text_to_datum(Codec *codec, Bytes utf8)
{
	char *text = utf8_to_server(utf8);
	pg_uuid_t *uuid;
	int level;
	Datum datum;

	if (codec->type->kind == KIND_UUID && (uuid = usual_text_to_uuid(text)) != NULL)
		return UUIDPGetDatum(uuid);
	if (codec->base_type == NAMEOID && strlen(text) >= NAMEDATALEN)
		report_unfit(codec);
	level = override_settings(codec);
	datum = InputFunctionCall(&codec->input, text, codec->input_parameter,
							  codec->fit != NULL ? -1 : codec->typmod);
	restore_settings(level);
	return datum;
}

static Codec *
describe_outline(const Codec *codec)
{
	TupleDesc row_type;

	if (codec->element != NULL)
		return codec_of_type(TEXTARRAYOID);
	row_type = CreateTemplateTupleDesc(codec->type->field_count);
	for (int i = 0; i < row_type->natts; i++)
		TupleDescInitEntry(row_type, (AttrNumber) (i + 1), NULL, TEXTOID, -1, 0);
	return describe_type(RECORDOID, BlessTupleDesc(row_type)->tdtypmod, palloc0(sizeof(ValueType)));
}

/* The text of an array or composite as a list of texts, which can then be fitted one by one. */
static Value
split_text(Codec *codec, Bytes utf8)
{
	if (codec->outline == NULL)
	{
		MemoryContext previous = MemoryContextSwitchTo(codec->context);

		codec->outline = describe_outline(codec);
		MemoryContextSwitchTo(previous);
	}
	return datum_to_value(codec->outline, text_to_datum(codec->outline, utf8), false);
}

static Datum
list_to_composite(Codec *codec, const ValueList *list)
{
	Datum *datums = palloc0(sizeof(Datum) * codec->row_type->natts);
	bool *nulls = palloc(sizeof(bool) * codec->row_type->natts);

	check_stack_depth();
	Assert(list->count == codec->type->field_count);
	memset(nulls, true, sizeof(bool) * codec->row_type->natts);
	for (int i = 0; i < list->count; i++)
	{
		int index = codec->type->fields[i].number - 1;

		datums[index] = value_to_datum(codec->fields[i], &list->items[i], &nulls[index]);
	}
	return HeapTupleGetDatum(heap_form_tuple(codec->row_type, datums, nulls));
}

/* Remote data may be wider than the column that it is read into. */
static bool
fits_kind(ValueKind kind, const Value *value)
{
	int64 n = value->integer;

	switch (kind)
	{
		case KIND_BOOL:
			return n == 0 || n == 1;
		case KIND_INT16:
			return n == (int16) n;
		case KIND_INT32:
			return n == (int32) n;
		case KIND_FLOAT32:
			return isnan(value->real) || value->real == (float) value->real;
		case KIND_DATE:
			return DATE_NOT_FINITE(n) || IS_VALID_DATE(n);
		case KIND_TIME:
			return n >= 0 && n <= USECS_PER_DAY;
		case KIND_TIMESTAMP:
		case KIND_TIMESTAMPTZ:
			return TIMESTAMP_NOT_FINITE(n) || IS_VALID_TIMESTAMP(n);
		default:
			return true;
	}
}

static Datum
typed_value_to_datum(Codec *codec, const Value *value)
{
	ValueKind kind = codec->type->kind;

	if (value->form != value_kind_form(kind))
		ereport(ERROR, errcode(ERRCODE_FDW_INVALID_DATA_TYPE),
				errmsg("remote value is not of type %s", codec->type->name));
	if (!fits_kind(kind, value))
		report_unfit(codec);

	switch (kind)
	{
		case KIND_BOOL:
			return BoolGetDatum(value->integer != 0);
		case KIND_INT16:
			return Int16GetDatum((int16) value->integer);
		case KIND_INT32:
		case KIND_DATE:
			return Int32GetDatum((int32) value->integer);
		case KIND_FLOAT32:
			return Float4GetDatum((float) value->real);
		case KIND_FLOAT64:
			return Float8GetDatum(value->real);
		case KIND_BYTES:
			return PointerGetDatum(
				cstring_to_text_with_len(value->bytes.data, (int) value->bytes.len));
		case KIND_INTERVAL:
			return PointerGetDatum(bytes_copy(bytes_make(&value->interval, sizeof(Interval))).data);
		case KIND_ARRAY:
			return list_to_array(codec, value->list);
		case KIND_COMPOSITE:
			return list_to_composite(codec, value->list);
		default:
			return Int64GetDatum(value->integer);
	}
}

/* That would round a number or a time, and cut the spaces off a string, without a word. */
static Datum
apply_typmod(Codec *codec, Datum datum)
{
	Datum fitted =
		FunctionCall3(codec->fit, datum, Int32GetDatum(codec->typmod), BoolGetDatum(false));

	if (fitted != datum &&
		!DatumGetBool(FunctionCall2Coll(codec->equals, C_COLLATION_OID, fitted, datum)))
		report_unfit(codec);
	return fitted;
}

Datum
value_to_datum(Codec *codec, const Value *value, bool *isnull)
{
	Datum datum = (Datum) 0;
	Value parts;

	if (value->form == VALUE_TEXT && codec->has_limit &&
		value_kind_form(codec->type->kind) == VALUE_LIST)
	{
		parts = split_text(codec, value->bytes);
		value = &parts;
	}
	*isnull = value->form == VALUE_NULL;
	if (value->form == VALUE_TEXT)
		datum = text_to_datum(codec, value->bytes);
	else if (!*isnull)
		datum = typed_value_to_datum(codec, value);
	if (codec->fit != NULL && !*isnull)
		datum = apply_typmod(codec, datum);

	if (codec->declared_type != codec->base_type)
		domain_check(datum, *isnull, codec->declared_type, &codec->domain_cache, codec->context);
	return datum;
}
