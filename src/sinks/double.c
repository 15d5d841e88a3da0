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

bool
decimal_survives_as_double(const char *number)
{
	char shortest[DOUBLE_SHORTEST_DECIMAL_LEN];
	double value = strtod(number, NULL);
	Bytes digits = significant_digits(number);

	if (!isfinite(value))
		return false;
	if (isnormal(value) && digits.len <= DBL_DIG)
		return true;
	double_to_shortest_decimal_buf(value, shortest);
	return bytes_equal(digits, significant_digits(shortest));
}
