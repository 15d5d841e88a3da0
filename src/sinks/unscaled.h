/*
 * unscaled.h
 *	  The integer that Java's BigDecimal keeps beside its scale.
 */
#ifndef GCSINK_UNSCALED_H
#define GCSINK_UNSCALED_H

#include "change/wire.h"

/* The text's digits, whatever its sign and point, in the shortest big-endian two's complement. */
extern void decimal_append_unscaled(StringInfo out, Bytes text, bool is_negative);

#endif
