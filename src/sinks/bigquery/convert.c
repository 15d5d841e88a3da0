/*
 * convert.c
 *	  Values that BigQuery holds as a pair: ranges, and decimals as a scale and an integer.
 */
#include "postgres.h"

#include "utils/datetime.h"

#include "sinks/bigquery/bigquery.h"
#include "sinks/bigquery/decimal.h"
#include "sinks/unscaled.h"

/* Steps over the separator and so many digits.  -1 if they are not there. */
static int
take_digits(const char **text, char separator, int count)
{
	const char *digits = *text + (separator != '\0');
	int value = 0;

	if ((separator != '\0' && **text != separator) || (int) strspn(digits, "0123456789") < count)
		return -1;
	for (*text = digits; *text < digits + count; ++*text)
		value = value * 10 + (**text - '0');
	return value;
}

static bool
take_text(const char **text, const char *expected)
{
	bool matches = strncmp(*text, expected, strlen(expected)) == 0;

	*text += matches ? strlen(expected) : 0;
	return matches;
}

static bool
take_clock(const char **text, int64 *micros)
{
	int hour = take_digits(text, ' ', 2);
	int minute = take_digits(text, ':', 2);
	int second = take_digits(text, ':', 2);

	*micros = hour * USECS_PER_HOUR + minute * USECS_PER_MINUTE + second * USECS_PER_SEC;
	if (take_text(text, "."))
	{
		for (int64 unit = USECS_PER_SEC / 10; unit > 0 && isdigit((unsigned char) **text);
			 unit /= 10)
			*micros += unit * take_digits(text, '\0', 1);
	}
	return hour >= 0 && hour < HOURS_PER_DAY && minute >= 0 && minute < MINS_PER_HOUR &&
		   second >= 0 && second < SECS_PER_MINUTE;
}

/* In the ISO style and in UTC, as change records have it.  An absent bound is NULL. */
static bool
take_bound(const char **text, FieldType type, Value *bound)
{
	bool quoted = take_text(text, "\"");
	int year = take_digits(text, '\0', 4);
	int month = take_digits(text, '-', 2);
	int day = take_digits(text, '-', 2);
	int64 micros;

	if (!quoted && year < 0 && month < 0)
		return true;
	if (year < 1 || month < 1 || month > MONTHS_PER_YEAR || day < 1 ||
		day > day_tab[isleap(year)][month - 1])
		return false;
	*bound = value_integer(date2j(year, month, day) - POSTGRES_EPOCH_JDATE);
	if (type != FIELD_DATE)
	{
		if (!take_clock(text, &micros) || (type == FIELD_TIMESTAMP && !take_text(text, "+00")))
			return false;
		bound->integer = bound->integer * USECS_PER_DAY + micros;
	}
	return !quoted || take_text(text, "\"");
}

bool
bq_split_range(FieldType element, Bytes range, Value *bounds, Refusal *refusal)
{
	const char *text = bytes_copy(range).data;
	bool includes_start = take_text(&text, "[");

	bounds[0] = bounds[1] = value_null();
	if ((includes_start || take_text(&text, "(")) && take_bound(&text, element, &bounds[0]) &&
		take_text(&text, ",") && take_bound(&text, element, &bounds[1]) && strcmp(text, ")") == 0 &&
		(bounds[0].form == VALUE_NULL ||
		 (includes_start &&
		  (bounds[1].form == VALUE_NULL || bounds[0].integer < bounds[1].integer))))
		return true;
	return refuse(
		refusal, -1, ERRCODE_DATA_EXCEPTION, "Change the range, or keep it in a STRING column.",
		"A RANGE<%s> is not empty, includes its start, excludes its end, and has bounds of that type in the years 1 to 9999 or none.",
		bq_type_name(element));
}

bool
bq_split_decimal(Bytes text, Value *parts, Refusal *refusal)
{
	static const Field limits = {.type = FIELD_BIGNUMERIC,
								 .integer_digits = BIGNUMERIC_INTEGER_DIGITS,
								 .scale = BIGNUMERIC_SCALE};
	const char *point = memchr(text.data, '.', text.len);
	StringInfoData integer;

	if (!bq_decimal_check(&limits, bq_decimal_trim(text), refusal))
		return false;
	if (point != NULL)
		text.len = Min(text.len, (size_t) (point - text.data) + 1 + BIGNUMERIC_SCALE);
	initStringInfo(&integer);
	decimal_append_unscaled(&integer, text, text.data[0] == '-');
	parts[0] = value_integer(point != NULL ? text.data + text.len - point - 1 : 0);
	parts[1] = value_bytes(bytes_of_buffer(&integer));
	return true;
}
