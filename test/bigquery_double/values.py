"""Stored values: their ranges, their text forms, and the changes the service makes silently.

A row is a tuple, as are a STRUCT, a RANGE and an array. Decimals are Decimal, a TIMESTAMP is a
naive datetime in UTC, JSON is normalized text, and an INTERVAL is (months, days, microseconds).
A value that the service would refuse raises one of BAD_VALUE.
"""

import base64
import datetime
import decimal
import json
import math
import re

from .schema import DECIMALS

BAD_VALUE = (ValueError, ArithmeticError)
EPOCH = datetime.datetime(1970, 1, 1)
MICROSECOND = datetime.timedelta(microseconds=1)
EXACT = decimal.Context(prec=200, rounding=decimal.ROUND_HALF_UP)
MAX_JSON_DEPTH = 500

DECIMAL_TEXT = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
DATE_PATTERN = r"(\d{4})-(\d\d?)-(\d\d?)"
TIME_PATTERN = r"(\d\d?):(\d\d?):(\d\d?)(?:\.(\d{1,6}))?"
DATETIME_PATTERN = f"{DATE_PATTERN}(?:[ Tt]{TIME_PATTERN})?"
ZONE_PATTERN = r" ?(?:[Zz]|UTC|([+-])(\d\d?)(?::(\d\d))?)?"
INTERVAL_PATTERN = r"([+-]?)(\d+)-(\d+) ([+-]?\d+) ([+-]?)(\d+):(\d\d?):(\d\d?)(?:\.(\d{1,6}))?"
GEOGRAPHY_TEXT = re.compile(
    r"\s*(\{.*\}|((MULTI)?(POINT|LINESTRING|POLYGON)|GEOMETRYCOLLECTION)\s*(\(.*\)|EMPTY))\s*",
    re.IGNORECASE | re.DOTALL,
)


def _groups(pattern, text, type_name):
    match = re.fullmatch(pattern, text, re.ASCII)
    if not match:
        raise ValueError(f"Invalid {type_name} string: {text!r}")
    return match.groups()


def _clock(hour, minute, second, fraction):
    return int(hour or 0), int(minute or 0), int(second or 0), int((fraction or "").ljust(6, "0"))


def _datetime(parts):
    return datetime.datetime(*map(int, parts[:3]), *_clock(*parts[3:7]))


def parse_date(text):
    return datetime.date(*map(int, _groups(DATE_PATTERN, text, "DATE")))


def parse_time(text):
    return datetime.time(*_clock(*_groups(TIME_PATTERN, text, "TIME")))


def parse_datetime(text):
    return _datetime(_groups(DATETIME_PATTERN, text, "DATETIME"))


def parse_timestamp(text):
    *parts, sign, hours, minutes = _groups(DATETIME_PATTERN + ZONE_PATTERN, text, "TIMESTAMP")
    offset = datetime.timedelta(hours=int(hours or 0), minutes=int(minutes or 0))
    return _datetime(parts) - (-offset if sign == "-" else offset)


def timestamp_from_micros(micros):
    return EPOCH + MICROSECOND * micros


def timestamp_micros(value):
    return (value - EPOCH) // MICROSECOND


def signed_micros(sign, *clock):
    hours, minutes, seconds, micros = _clock(*clock)
    total = ((hours * 60 + minutes) * 60 + seconds) * 1_000_000 + micros
    return -total if sign == "-" else total


def interval(months, days, micros):
    if abs(months) > 120_000 or abs(days) > 3_660_000 or abs(micros) > 87_840_000 * 3_600_000_000:
        raise ValueError("INTERVAL value is out of range")
    return months, days, micros


def parse_interval(text):
    sign, years, months, days, *clock = _groups(INTERVAL_PATTERN, text, "INTERVAL")
    if int(months) > 11 or int(clock[2]) > 59 or int(clock[3]) > 59:
        raise ValueError(f"Invalid INTERVAL string: {text!r}")
    total = int(years) * 12 + int(months)
    return interval(-total if sign == "-" else total, int(days), signed_micros(*clock))


def interval_text(value):
    months, days, micros = value
    seconds, fraction = divmod(abs(micros), 1_000_000)
    year_month = f"{'-' * (months < 0)}{abs(months) // 12}-{abs(months) % 12}"
    clock = f"{'-' * (micros < 0)}{seconds // 3600}:{seconds // 60 % 60}:{seconds % 60}"
    fraction_text = f".{fraction:06}".removesuffix("000") if fraction else ""
    return f"{year_month} {days} {clock}{fraction_text}"


def parse_int(text):
    value = int(_groups(r"([+-]?\d+)", text, "INT64")[0])
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"INT64 value is out of range: {text}")
    return value


def parse_bool(text):
    return _groups("(?i)(true|false)", text, "BOOL")[0].lower() == "true"


def parse_decimal(text):
    if not DECIMAL_TEXT.fullmatch(text):
        raise ValueError(f"Invalid decimal string: {text!r}")
    return decimal.Decimal(text)


def decimal_scale(field):
    return DECIMALS[field.type][1] if field.precision is None else field.scale or 0


def decimal_fitter(field):
    """Return a function that rounds away extra places and refuses an overflow."""
    scale = decimal_scale(field)
    step = decimal.Decimal(1).scaleb(-scale)
    if field.type == "BIGNUMERIC" and field.precision is None:
        bounds = -(2**255), 2**255 - 1
    else:
        largest = 10 ** (field.precision or 38) - 1
        bounds = -largest, largest
    low, high = (EXACT.scaleb(bound, -scale) for bound in bounds)

    def fit(value):
        rounded = EXACT.quantize(value, step) if value.adjusted() < 100 else value
        if not rounded.is_finite() or not low <= rounded <= high:
            raise ValueError(f"{field.type} value is out of range: {value}")
        return rounded

    return fit


def decimal_text(value):
    return format(EXACT.normalize(value), "f") if value else "0"


def float_text(value):
    text = repr(value)
    return {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}.get(text, text)


def _json_double(text):
    value = float(text)
    if not math.isfinite(value):
        raise ValueError(f"Invalid JSON number: {text}")
    return value


def _json_integer(text):
    fits = len(text) <= 20 and -(2**63) <= int(text) < 2**64
    return int(text) if fits else _json_double(text)


JSON_DECODER = json.JSONDecoder(
    parse_int=_json_integer,
    parse_float=_json_double,
    parse_constant=_json_double,
    object_pairs_hook=lambda pairs: dict(reversed(pairs)),  # the first of two equal keys wins
)
JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True)


def _json_depth(value):
    depth = 0
    level = [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for c in level for child in (c.values() if isinstance(c, dict) else c)]
    return depth


def parse_json(text):
    try:
        value = JSON_DECODER.decode(text)
        too_deep = len(text) > 2 * MAX_JSON_DEPTH and _json_depth(value) > MAX_JSON_DEPTH
    except RecursionError:
        too_deep = True
    if too_deep:
        raise ValueError(f"JSON is nested more than {MAX_JSON_DEPTH} levels deep")
    normal = JSON_ENCODER.encode(value)
    normal.encode()  # refuses an escaped lone surrogate
    return normal


def parse_geography(text):
    """Only the outline is checked, and the text is kept as it came."""
    if not GEOGRAPHY_TEXT.fullmatch(text):
        raise ValueError(f"Invalid GEOGRAPHY string: {text!r}")
    return text


def check_range(bounds):
    if None not in bounds and bounds[0] >= bounds[1]:
        raise ValueError("RANGE start element must be smaller than range end element")
    return bounds


def length_checker(field):
    def check(value):
        if len(value) > field.max_length:
            raise ValueError(f"{field.type}({field.max_length}) got a value of length {len(value)}")
        return value

    return check


PARSERS = {
    "BOOL": parse_bool,
    "INT64": parse_int,
    "FLOAT64": float,
    "STRING": str,
    "BYTES": lambda text: base64.b64decode(text, validate=True),
    "DATE": parse_date,
    "TIME": parse_time,
    "DATETIME": parse_datetime,
    "TIMESTAMP": parse_timestamp,
    "INTERVAL": parse_interval,
    "JSON": parse_json,
    "GEOGRAPHY": parse_geography,
}
FORMATTERS = {
    "BOOL": lambda value: "true" if value else "false",
    "FLOAT64": float_text,
    "BYTES": lambda value: base64.b64encode(value).decode(),
    "NUMERIC": decimal_text,
    "BIGNUMERIC": decimal_text,
    "DATETIME": datetime.datetime.isoformat,
    "INTERVAL": interval_text,
}


def parser(field):
    """Return a function from a scalar's text to its value."""
    if field.type in DECIMALS:
        fit = decimal_fitter(field)
        return lambda text: fit(parse_decimal(text))
    return PARSERS[field.type]


def formatter(field):
    return FORMATTERS.get(field.type, str)


def converter(field, scalar, record):
    """Return a function that converts a value of any shape and leaves NULL alone.

    scalar(field) gives the function for a scalar. record(field, members) builds a STRUCT or a
    RANGE from its converted members.
    """
    if field.repeated:
        element = converter(field.element(), scalar, record)
        return lambda value: None if value is None else [element(item) for item in value]
    if field.fields:
        members = [converter(member, scalar, record) for member in field.fields]

        def convert(value):
            return record(field, [each(v) for each, v in zip(members, value, strict=True)])
    else:
        convert = scalar(field)
    return lambda value: None if value is None else convert(value)


def storer(field):
    """Return a function that makes a value computed by SQL fit its column, or refuses it."""
    if field.repeated:
        element = storer(field.but(mode="REQUIRED"))
        return lambda value: tuple(map(element, value or ()))
    if field.fields:
        members = [storer(member) for member in field.fields]

        def fit(value):
            return tuple([each(v) for each, v in zip(members, value, strict=True)])
    elif field.type in DECIMALS:
        fit = decimal_fitter(field)
    else:
        fit = length_checker(field) if field.max_length else None

    def store(value):
        if value is None and field.mode == "REQUIRED":
            raise ValueError(f"Field {field.name} cannot be null or have a null element")
        return value if value is None or fit is None else fit(value)

    return store
