/*
 * double.h
 *	  Whether a double can stand for a decimal number.
 */
#ifndef GCSINK_DOUBLE_H
#define GCSINK_DOUBLE_H

/* The number that a finite double stands for. */
extern char *double_to_decimal(double value);

/* Does the nearest double print as the same number? */
extern bool decimal_survives_as_double(const char *number);

#endif
