"""Replies of jobs.query. Google's client says what each scalar in them means."""

import base64
import datetime
import decimal
import json
import re
import struct

from google.cloud.bigquery import SchemaField
from google.cloud.bigquery._helpers import CELL_DATA_PARSER

EPOCH = datetime.datetime(1970, 1, 1)
MICROSECOND = datetime.timedelta(microseconds=1)
FIRST, LAST = ((e - EPOCH) // MICROSECOND for e in (datetime.datetime.min, datetime.datetime.max))


def micros(random):
    return random.choice([FIRST, LAST, -1, *(random.randint(FIRST, LAST) for _ in range(5))])


def moment(random):
    return EPOCH + micros(random) * MICROSECOND


def real(random):
    (number,) = struct.unpack("d", random.randbytes(8))
    return random.choice([repr(number).upper(), "NaN", "-Infinity", "-0.0", "4.9E-324"])


def number(random, digits, scale):
    limit = 10 ** random.randint(1, digits)
    return f"{decimal.Decimal(f'{random.randrange(1 - limit, limit)}e-{scale}'):f}"


def interval(random):
    def part(*limits):
        return [
            random.choice(["", "-"]),
            *(random.choice([0, random.randint(0, n)]) for n in limits),
        ]

    parts = part(9999, 11) + part(3660000) + part(87839999, 59, 59, 999999)
    return "{}{}-{} {}{} {}{}:{}:{}.{:06}".format(*parts)


def read_interval(text):
    """Months, days and microseconds, from ISO 8601."""
    pattern = r"P(?:(.+)Y)?(?:([^T]+)M)?(?:(.+)D)?(?:T(?:(.+)H)?(?:(.+)M)?(?:(.+)S)?)?"
    y, mo, d, h, m, s = (decimal.Decimal(n or 0) for n in re.fullmatch(pattern, text).groups())
    return 12 * y + mo, d, ((h * 60 + m) * 60 + s) * 10**6


def interval_parts(text):
    """The same, from BigQuery's form."""
    signs = [-1 if part[0] == "-" else 1 for part in text.split()]
    y, mo, d, h, m, s, fraction = map(int, re.findall(r"\d+", text))
    sizes = 12 * y + mo, d, ((h * 60 + m) * 60 + s) * 10**6 + fraction
    return tuple(sign * size for sign, size in zip(signs, sizes, strict=True))


# How BigQuery writes a value of each type, and how to read gcsink's text for it.
SCALARS = {
    "BOOLEAN": (lambda r: r.choice(["true", "false"]), json.loads),
    "INTEGER": (lambda r: str(r.choice([-(2**63), 2**63 - 1, r.randint(-999, 999)])), int),
    "FLOAT": (real, float),
    "NUMERIC": (lambda r: number(r, 38, 9), decimal.Decimal),
    "BIGNUMERIC": (lambda r: number(r, 76, 38), decimal.Decimal),
    "STRING": (lambda r: "".join(r.choices('a"\\\n é😀', k=r.randrange(5))), str),
    "BYTES": (
        lambda r: base64.b64encode(r.randbytes(r.randrange(9))).decode(),
        lambda text: bytes.fromhex(text[2:]),
    ),
    "DATE": (lambda r: moment(r).date().isoformat(), datetime.date.fromisoformat),
    "TIME": (lambda r: moment(r).time().isoformat(), datetime.time.fromisoformat),
    "DATETIME": (lambda r: moment(r).isoformat(), datetime.datetime.fromisoformat),
    "TIMESTAMP": (lambda r: str(micros(r)), datetime.datetime.fromisoformat),
    "INTERVAL": (interval, read_interval),
}


def is_read_as(kind, cell, text):
    if cell is None or text is None:
        return cell is text
    read = SCALARS[kind][1](text)
    if kind == "INTERVAL":
        return read == interval_parts(cell)
    meant = CELL_DATA_PARSER.to_py(cell, SchemaField("", kind))
    return repr(read) == repr(meant) if kind == "FLOAT" else read == meant


def record(*cells):
    return {"f": [{"v": cell} for cell in cells]}


def random_row(random, kind, is_range):
    """A row, and a check of gcsink's JSON for it."""
    cells = [random.choice([None, *[SCALARS[kind][0](random)] * 5]) for _ in range(1 + is_range)]
    first = "[{}, {})".format(*(cell or "UNBOUNDED" for cell in cells)) if is_range else cells[0]
    at, tags = str(micros(random)), random.choice([None, [], ["a", ""]])
    place = random.choice([None, record(tags and [{"v": tag} for tag in tags], "ignored", at)])
    scale, unscaled = random.randrange(39), random.randrange(-(2**63), 2**63)
    amount = record(str(scale), base64.b64encode(unscaled.to_bytes(8, signed=True)).decode())

    def is_read(row):
        texts = [t or None for t in row["any"][1:-1].split(",")] if is_range else [row["any"]]
        return (
            all(is_read_as(kind, *pair) for pair in zip(cells, texts, strict=True))
            and decimal.Decimal(row["amount"]) == decimal.Decimal(f"{unscaled}e-{scale}")
            and (place is None) == (row["place"] is None)
            and (place is None or row["place"]["tags"] == (tags or []))
            and (place is None or is_read_as("TIMESTAMP", at, row["place"]["at"]))
        )

    return record(first, place, amount), is_read


def pages(random):
    kind = random.choice(list(SCALARS))
    is_range = kind in ("DATE", "DATETIME", "TIMESTAMP") and random.random() < 0.5
    place = [SchemaField("tags", "STRING", "REPEATED"), SchemaField("other", "STRING")]
    amount = [SchemaField("scale", "INTEGER"), SchemaField("value", "BYTES")]
    fields = [
        SchemaField("any", "RANGE", range_element_type=kind)
        if is_range
        else SchemaField("any", kind),
        SchemaField("place", "RECORD", fields=[*place, SchemaField("AT", "TIMESTAMP")]),
        SchemaField("amount", "RECORD", fields=amount),
    ]
    rows = [random_row(random, kind, is_range) for _ in range(random.randint(1, 3))]
    reply = {
        "schema": {"fields": [field.to_api_repr() for field in fields]},
        "totalRows": str(len(rows)),
        "rows": [row for row, _ in rows],
    }

    def is_read(account):
        read = [json.loads(line, parse_float=decimal.Decimal) for line in account.splitlines()]
        return all(check(row) for (_, check), row in zip(rows, read, strict=True))

    return json.dumps(reply).encode(), is_read
