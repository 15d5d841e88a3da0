"""Random valid inputs for each target of parsers.c, each with what it should be read as.

Google's own message classes write the Bigtable and Datastore inputs.
"""

import datetime
import decimal
import json
import struct

from google.cloud.bigtable_v2.types import ReadRowsResponse
from google.cloud.datastore.helpers import entity_from_protobuf
from google.cloud.datastore_v1.types import Entity

from fuzz.bigquery_pages import pages
from fuzz.bigtable_layouts import laid_out_keys
from fuzz.datastore_keys import key_texts, typed_entities

# Columns and Bigtable's delimiter, as in parsers.c.
KEYS = [("a", "#"), ("n", "#"), ("ab", "#"), ("anb", "::")]
JSON_WORDS = [None, True, False, "-1.5", 1e-300, 0.0]
NULL_ROW = dict.fromkeys(["a", "b", "n", "flag", "real", "blob", "at", "day", "place"])


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 1) + struct.pack("<d", value)
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


def zigzag(number):
    return 2 * number if number >= 0 else -2 * number - 1


def integer(random, bits=64):
    """Signed, of any length, and often at an end of its range."""
    limit = 1 << random.choice([bits - 1, random.randrange(bits)])
    return random.choice([-limit, limit - 1, random.randrange(-limit, limit)])


def text(random):
    return "".join(random.choices("ab_#:\\\"'\n 0é😀", k=random.choice([0, 1, 2, 4, 6, 150])))


def blob(random):
    return random.randbytes(random.choice([0, 1, 5, 127, 128, 300]))


def wire(random):
    data, lines = b"", ""
    for _ in range(random.randrange(8)):
        number, kind = random.randrange(1, 1 << random.randint(1, 29)), random.choice([0, 1, 2, 5])
        value = 0 if kind == 2 else integer(random) % (1 << (32 if kind == 5 else 64))
        content = blob(random) if kind == 2 else b""
        if kind in (0, 2):
            data += field(number, content if kind == 2 else value)
        else:
            data += varint(number << 3 | kind) + value.to_bytes(8 if kind == 1 else 4, "little")
        lines += f"{number} {kind} {value} {content.hex()}\n"
    return data, lines.encode()


def record_type(random, depth):
    """An encoded Type of proto/gcsink/change.proto, and a function that makes a Value of it."""
    scalars = {
        4: lambda: field(1, zigzag(integer(random))),
        6: lambda: field(2, random.uniform(-1e9, 1e9)),
        8: lambda: field(3, text(random)),
        9: lambda: field(4, blob(random)),
        15: lambda: field(5, b"".join(field(i, zigzag(integer(random, 32))) for i in (1, 2, 3))),
    }
    kind = random.choice([*scalars, 18, 19] if depth < 3 else [*scalars])
    encoded, make = field(1, kind) + field(2, text(random)), scalars.get(kind)
    if kind == 18:
        element, make_element = record_type(random, depth + 1)
        encoded += field(5, element)

        def make():
            rows, columns = random.randint(1, 2), random.randint(1, 3)
            items = b"".join(field(1, make_element()) for _ in range(rows * columns))
            bounds = [field(1, n) + field(2, zigzag(integer(random, 16))) for n in (rows, columns)]
            return field(6, random.choice([b"", items + field(2, bounds[0]) + field(2, bounds[1])]))

    elif kind == 19:
        fields, make_fields = record_columns(random, 6, depth + 1)
        encoded += fields

        def make():
            return field(6, make_fields(1))

    return encoded, lambda: random.choice([b"", field(7, 1), make(), make(), make()])


def record_columns(random, number, depth):
    types = [record_type(random, depth) for _ in range(random.randint(1, 4))]
    encoded = b"".join(
        field(number, field(1, text(random)) + field(2, i + 1) + field(3, column_type))
        for i, (column_type, _) in enumerate(types)
    )
    return encoded, lambda number: b"".join(field(number, make()) for _, make in types)


def records(random):
    def record(operation, table_id, body):
        return field(2, field(1, operation) + field(2, table_id) + body)

    columns, make_row = record_columns(random, 3, 0)
    option = field(5, field(1, "name") + field(2, text(random)))
    table = field(1, "public") + field(2, text(random)) + columns + field(4, 0) + option
    transaction = field(6, b"".join(field(i, random.getrandbits(32)) for i in (1, 2, 3, 4)))
    frame = field(1, 1) + record(7, 0, transaction) + record(6, 99, field(5, table))
    for operation, rows in random.choices([(1, [3]), (2, [3]), (2, [3, 4]), (3, [4])], k=3):
        frame += record(operation, 99, b"".join(map(make_row, rows)))
    frame += record(8, 0, transaction)
    return frame, frame


def row_chunks(random, key):
    """A row's chunks, not yet committed, and its lines."""
    chunks, lines, last = [], "", (None, None)
    for _ in range(random.choice([1, 2, 3, 20])):
        family, qualifier = random.choice(["f", "g"]), random.choice([b"", b"q", b"\0\xff"])
        timestamp, value = random.choice([0, random.getrandbits(62)]), blob(random)
        chunk = {"timestamp_micros": timestamp}
        if family != last[0]:
            chunk["family_name"] = {"value": family}
        if (family, qualifier) != last:
            chunk["qualifier"] = {"value": qualifier}
        last, rest = (family, qualifier), value
        while rest and random.random() < 0.4:
            cut = random.randrange(len(rest))
            chunks.append(chunk | {"value": rest[:cut], "value_size": len(value)})
            chunk, rest = {}, rest[cut:]
        chunks.append(chunk | {"value": rest})
        lines += (
            f"{key.hex()} {family.encode().hex()} {qualifier.hex()} {timestamp} {value.hex()}\n"
        )
    chunks[0]["row_key"] = key
    return chunks, lines


def chunks(random):
    stream, expected = [], ""
    for key in sorted({random.randbytes(random.randint(1, 3)) for _ in range(random.randrange(4))}):
        if random.random() < 0.3:
            abandoned, _ = row_chunks(random, key)
            stream += [*abandoned[: random.randint(1, len(abandoned))], {"reset_row": True}]
        row, lines = row_chunks(random, key)
        row[-1]["commit_row"] = True
        stream += row
        expected += lines
    data = b""
    while stream:
        cut = random.randint(1, len(stream))
        data += field(1, ReadRowsResponse.pb()(chunks=stream[:cut]).SerializeToString())
        del stream[:cut]
    return data, expected.encode()


def joined(key, delimiter):
    if len(key) == 1:
        return str(*key.values())
    first = delimiter[0]
    parts = (str(part).replace("\\", "\\\\").replace(first, "\\" + first) for part in key.values())
    return delimiter.join(parts)


def random_key(random):
    layout = random.randrange(len(KEYS))
    return layout, {c: integer(random) if c == "n" else text(random) for c in KEYS[layout][0]}


def row_keys(random):
    layout, key = random_key(random)
    return bytes([layout]) + joined(key, KEYS[layout][1]).encode(), NULL_ROW | key


def entities(random):
    layout, key = random_key(random)
    name = joined(key, "#")
    bare = name.lstrip("\\")
    if not bare or (len(bare) >= 4 and bare[:2] == bare[-2:] == "__"):
        name = "\\" + name
    identifier = {"id": key["n"]} if layout == 1 and key["n"] > 0 else {"name": name}

    days, content, tags = random.randrange(-300_000, 2_000_000), blob(random), [text(random), None]
    day = datetime.date(1970, 1, 1) + datetime.timedelta(days)
    items = [{"string_value": tags[0]}, {"null_value": 0}]
    place = {"properties": {"tags": {"array_value": {"values": items}}}}
    candidates = {
        "b": (word := text(random), {"string_value": word}),
        "n": (number := integer(random), {"integer_value": number}),
        "flag": (flag := random.random() < 0.5, {"boolean_value": flag}),
        "real": (real := random.uniform(-1e9, 1e9), {"double_value": real}),
        "blob": ("\\x" + content.hex(), {"blob_value": content}),
        "day": (day.isoformat(), {"timestamp_value": {"seconds": days * 86400}}),
        "place": ({"city": None, "tags": tags}, {"entity_value": place}),
    }
    chosen = {k: v for k, v in candidates.items() if k not in key and random.random() < 0.7}
    entity = Entity.pb()(
        key={"partition_id": {"project_id": "p"}, "path": [{"kind": "t", **identifier}]},
        properties={k: v[1] for k, v in chosen.items()} | {"undeclared": {"integer_value": 1}},
    )
    row = NULL_ROW | key | {k: v[0] for k, v in chosen.items()}
    return bytes([layout]) + entity.SerializeToString(deterministic=True), row


def json_object(random, depth=0):
    def member(in_array):
        makers = [text, integer, lambda r: r.uniform(-1e9, 1e9), lambda r: r.choice(JSON_WORDS)]
        if depth < 3:
            makers.append(lambda r: json_object(r, depth + 1))
        if not in_array:
            makers.append(lambda r: [member(True) for _ in range(r.randrange(4))])
        return random.choice(makers)(random)

    return {f"n{text(random)}": member(False) for _ in range(random.randrange(5))}


def json_entities(random):
    """JSON text, and a check that Google's client reads the same from its entity."""
    value = json_object(random)

    def is_read_back(account):
        return entity_from_protobuf(Entity.deserialize(account))["j"] == value

    return json.dumps(value, ensure_ascii=random.random() < 0.5).encode(), is_read_back


def decimals(random):
    size, scale = random.choice([random.randint(1, 32), 32]), random.choice([*range(39), 9, 38])
    unscaled = integer(random, 8 * size)
    with decimal.localcontext(prec=200):
        number = decimal.Decimal(unscaled).scaleb(-scale)
        numeric = abs(number) < 10**29 and number.scaleb(9) % 1 == 0
        bignumeric = -(2**255) <= number.scaleb(38) < 2**255
        expected = f"{number.normalize():f} {numeric:d} {bignumeric:d}"
    return bytes([scale]) + unscaled.to_bytes(size, "big", signed=True), expected.encode()


def ranges(random):
    """A range of dates or timestamps, and its bounds as counted from the year 2000."""
    kind = random.randrange(3)
    epoch, unit = datetime.datetime(2000, 1, 1), datetime.timedelta(microseconds=1)
    unit = unit if kind else datetime.timedelta(days=1)
    first, last = ((end - epoch) // unit for end in (datetime.datetime.min, datetime.datetime.max))
    bounds = [random.choice([n, n, None]) for n in sorted(random.sample(range(first, last), 2))]
    moments = [None if n is None else epoch + n * unit for n in bounds]
    texts = [[str(m.date()), f'"{m}"', f'"{m}+00"'][kind] if m else "" for m in moments]
    expected = "".join("-;" if n is None else f"{n};" for n in bounds)
    return bytes([kind]) + "[{},{})".format(*texts).encode(), expected.encode()


TARGETS = {
    make.__name__: make
    for make in (
        wire,
        records,
        chunks,
        row_keys,
        laid_out_keys,
        entities,
        typed_entities,
        json_entities,
        key_texts,
        decimals,
        ranges,
        pages,
    )
}


def matches(account, expected):
    if callable(expected):
        return expected(account)
    return (json.loads(account) if isinstance(expected, dict) else account) == expected
