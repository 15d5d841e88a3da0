/*
 * double.c
 *	  Whether a double can stand for a decimal number.
 */
#include "postgres.h"

#include <float.h>
#include <math.h>

#include "common/shortest_dec.h"

#include "bytes.h"
#include "sinks/double.h"

/* The digits before any exponent, without zeros at either end. */
static Bytes
significant_digits(const char *number)
{
	char *digits = palloc(strlen(number));
	size_t count = 0;

	for (; *number != '\0' && *number != 'e' && *number != 'E'; number++)
	{
		if (*number >= (count == 0 ? '1' : '0') && *number <= '9')
			digits[count++] = *number;
	}
	while (count > 0 && digits[count - 1] == '0')
		count--;
	return bytes_make(digits, count);
}

/* PostgreSQL's shortest form leaves out ties, and so prints 2e23 as 1.9999999999999998e+23. */
char *
double_to_decimal(double value)
{
	char *text = psprintf("%.*g", DBL_DIG, value);

	return isnormal(value) && strtod(text, NULL) == value ? text
														  : double_to_shortest_decimal(value);
}

bool
decimal_survives_as_double(const char *number)
{
	double value = strtod(number, NULL);
	Bytes digits = significant_digits(number);

	if (!isfinite(value))
		return false;
	if (isnormal(value) && digits.len <= DBL_DIG)
		return true;
	return bytes_equal(digits, significant_digits(double_to_decimal(value)));
}
