/*
 * datum.h
 *	  Datums to values and back.
 */
#ifndef GCSINK_DATUM_H
#define GCSINK_DATUM_H

#include "nodes/bitmapset.h"
#include "utils/relcache.h"

#include "change/value.h"

/* Converts one column.  It is made once, so that converting needs no catalog look-up. */
typedef struct Codec Codec;

/*
 * Describes the given columns of a relation (NULL: all that store something), with no key and no
 * options, and makes a codec for each.  Everything goes in the current memory context.
 */
extern TableDesc *table_describe(Relation relation, const Bitmapset *attribute_numbers,
								 Codec ***codecs);

/* The same for rows that are no relation's.  The description has no name. */
extern TableDesc *table_describe_row(TupleDesc row_type, Codec ***codecs);

/* The usual type for a kind that is neither an array nor a composite. */
extern Oid builtin_type(ValueKind kind);

/* As numeric.c packs them: the scale is 11 bits, and signed. */
#define numeric_typmod(precision, scale) (((precision) << 16 | ((scale) &0x7FF)) + VARHDRSZ)

/* A codec for a type that is not a column's. */
extern Codec *codec_of_type(Oid type);

/* The value may point into the datum and into the current memory context. */
extern void datum_into_value(Codec *codec, Datum datum, bool isnull, Value *value);

/* Copying the result stalls the CPU for as long as most conversions take, so not for whole rows. */
static inline Value
datum_to_value(Codec *codec, Datum datum, bool isnull)
{
	Value value;

	datum_into_value(codec, datum, isnull, &value);
	return value;
}

/* Raises if the value is not a valid one of the codec's type, or if that would round it. */
extern Datum value_to_datum(Codec *codec, const Value *value, bool *isnull);

/* Fixes the settings that shape a type's text for the whole process, to save doing so per value. */
extern void datum_pin_settings(void);

#endif
