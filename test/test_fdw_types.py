"""A value of any type comes back from a service as it went, or is refused by name."""

import random
import struct
import uuid

import psycopg
import pytest
from psycopg import errors

SETTINGS = """SET DateStyle = 'German, DMY'; SET TimeZone = 'Asia/Kathmandu';
    SET IntervalStyle = sql_standard; SET bytea_output = escape; SET extra_float_digits = -3"""
FLOATS = ["NaN", "Infinity", "-Infinity", "-0"]
TIMES = ["infinity", "-infinity", "0044-03-15 BC", "12000-01-01", "0001-01-02", "9999-12-30"]


def make_values(choices, letters):
    """By type: its hard cases, and a function that makes a random value."""

    def text():
        return "".join(choices.choices(letters + "ab \\'\"{},()#\n\t", k=choices.randrange(12)))

    def integer(bits):
        return [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1], lambda: choices.getrandbits(bits - 1)

    def real(code):
        return lambda: struct.unpack(code, choices.randbytes(struct.calcsize(code)))[0]

    def number():
        return f"{choices.randrange(-(10**9), 10**9)}e{choices.randrange(-20, 20)}"

    def day():
        return f"{choices.randint(1, 9999):04}-{choices.randint(1, 12)}-{choices.randint(1, 28)}"

    def time():
        return f"{choices.randrange(24)}:{choices.randrange(60)}:{choices.uniform(0, 59):.6f}"

    def quoted():
        return '"' + text().replace("\\", "\\\\").replace('"', '\\"') + '"'

    def amount():
        return choices.randint(-9999, 9999)

    return {
        "bool": ([True, False], lambda: choices.random() < 0.5),
        "int2": integer(16),
        "int4": integer(32),
        "int8": integer(64),
        "float4": ([*FLOATS, "1e-45"], real("f")),
        "float8": ([*FLOATS, "5e-324"], real("d")),
        "numeric": (["0.14285714285714285714", "1e-50", "1e60", "NaN", "Infinity"], number),
        "numeric(12, 2)": (["NaN", "1.50", "-9999999999.99"], lambda: amount() / 100),
        "text": ([""], text),
        "varchar(40)": (["a  "], text),
        "char(40)": ([""], text),
        "name": (["n" * 63], text),
        "bytea": (["\\x", "\\x00"], lambda: "\\x" + choices.randbytes(9).hex()),
        "uuid": ([], lambda: uuid.UUID(bytes=choices.randbytes(16))),
        "date": (TIMES, day),
        "time": (["24:00:00", "00:00:00"], time),
        "timetz": (["24:00:00-15:59"], lambda: time() + "+05:30"),
        "timestamp": ([*TIMES, "294276-12-31"], lambda: f"{day()} {time()}"),
        "timestamp(1)": ([], lambda: f"{day()} {time()}"),
        "timestamptz": (TIMES, lambda: f"{day()} {time()}-03"),
        "interval": (["170000000 years"], lambda: f"{amount()} mons {amount()} days -{time()}"),
        "json": (['{"a": 1,  "a": 2}', "null"], lambda: f"[{number()}]"),
        "jsonb": (['{"n": 123456789012345678901234}', "null"], lambda: f'{{"a": [{amount()}]}}'),
        "int[]": (["{1,NULL}", "{}", "{{1},{2}}", "[0:0]={1}"], lambda: f"{{{amount()},1}}"),
        "text[]": (['{"NULL"}'], lambda: f"{{{quoted()},{quoted()}}}"),
        "numeric(6, 1)[]": (["{1}"], lambda: f"{{{amount()}.5}}"),
        "mood": (["a b"], lambda: "fine"),
        "positive": ([], lambda: choices.randint(1, 99)),
        "pair": (["(,)"], lambda: f"({quoted()},{day()})"),
        "inet": (["::1/64"], lambda: f"10.0.0.{choices.randrange(256)}"),
        "varbit(9)": ([""], lambda: f"{choices.getrandbits(9):b}"),
        "tstzrange": (["empty"], lambda: f"[{day()},)"),
        "point": ([], lambda: f"({choices.random()},{choices.random()})"),
    }


def comparable(kind, column):
    """BigQuery keeps neither trailing zeros nor a NULL array."""
    if kind == "numeric":
        return f"trim_scale({column})::text"
    return f"coalesce({column}, '{{}}')::text" if kind.endswith("[]") else f"{column}::text"


@pytest.mark.parametrize(
    ("encoding", "letters"), [("UTF8", "é€😀"), ("LATIN1", "éÿ"), ("SQL_ASCII", "é€")]
)
@pytest.mark.parametrize("count", [5, pytest.param(300, marks=pytest.mark.soak)])
def test_round_trips(new_db, service, encoding, letters, count):
    db = new_db(f"ENCODING {encoding} LOCALE 'C'")
    session = db.connect(client_encoding="UTF8", prepare_threshold=None)
    values = make_values(random.Random(count), letters)
    columns = ", ".join(f"c{i} {kind}" for i, kind in enumerate(values))
    session.execute(
        f"""CREATE TYPE mood AS ENUM ('fine', 'a b');
            CREATE DOMAIN positive AS int CHECK (VALUE > 0);
            CREATE TYPE pair AS ("é" text, day date);
            CREATE TABLE twin (id serial, {columns});
            CREATE FOREIGN TABLE ft (id int, {columns}) SERVER {db.create_server(service)}
                OPTIONS (key_columns 'id');
            {SETTINGS}"""
    )
    copy = "WITH new AS (INSERT INTO twin ({}) VALUES ({}) RETURNING *) INSERT INTO ft TABLE new"
    session.execute("BEGIN")
    for _ in range(count):
        names = ", ".join(f"c{i}" for i in range(len(values)))
        row = [str(make()) for _, make in values.values()]
        session.execute(copy.format(names, ", ".join(["%s"] * len(row))), row)
    refused = set()
    for i, (kind, (cases, _)) in enumerate(values.items()):
        for value in cases:
            try:
                with session.transaction():
                    session.execute(copy.format(f"c{i}", "%s"), [str(value)])
            except psycopg.Error as error:
                assert f'cannot store column "c{i}" of table "ft"' in str(error)
                refused.add(kind)
    session.execute("COMMIT; RESET ALL")

    times = {"date", "timestamp", "timestamptz", "int[]"}
    also = {"numeric", "numeric(12, 2)", "time", "interval", "jsonb"}
    assert (
        refused == {"bigtable": set(), "datastore": times, "bigquery": times | also}[service.name]
    )
    outputs = ", ".join(
        comparable(kind, f"c{i}") if service.name == "bigquery" else f"c{i}::text"
        for i, kind in enumerate(values)
    )
    session.execute(f"{SETTINGS}; CREATE TABLE back AS TABLE ft; RESET ALL")
    back, sent = (
        session.execute(f"SELECT id, {outputs} FROM {table} ORDER BY id").fetchall()
        for table in ("back", "twin")
    )
    assert back == sent

    # BigQuery sends the rows of a look-up in another form than those of a scan.
    keys = [row[0] for row in sent]
    session.execute(
        f"""DROP TABLE back; {SETTINGS};
            CREATE TABLE back AS SELECT * FROM ft WHERE id = ANY (ARRAY{keys}); RESET ALL"""
    )
    assert session.execute(f"SELECT id, {outputs} FROM back ORDER BY id").fetchall() == sent


def create_pair(db, service, written, read):
    """Two views of one remote table."""
    server = db.create_server(service)
    for name, kind in (("written", written), ("ft", read)):
        db.execute(
            f"""CREATE FOREIGN TABLE {name} (id int, v {kind}) SERVER {server}
                OPTIONS (table_name 'ft', key_columns 'id')"""
        )


@pytest.mark.parametrize(
    ("written", "fitting", "unfit", "read"),
    [
        ("numeric", "1.50", "1.55", "numeric(4, 1)"),
        ("numeric[]", "{1.5}", "{1.55}", "numeric(4, 1)[]"),
        ("timestamptz", "2024-01-01 00:00:01Z", "2024-01-01 00:00:00.5Z", "timestamptz(0)"),
        ("interval", "1 day", "1 day 1 hour", "interval day"),
        ("text", "ab", "ab  ", "varchar(2)"),
        ("int8", "1", "2147483648", "int4"),
    ],
)
def test_a_value_that_would_be_rounded_is_an_error(db, service, written, fitting, unfit, read):
    create_pair(db, service, written, read)
    db.execute("INSERT INTO written VALUES (1, %s), (42, %s)", [fitting, unfit])
    assert db.value(f"SELECT v = %s::{read} FROM ft WHERE id = 1", [fitting])
    with pytest.raises(psycopg.Error) as caught:
        db.execute("SELECT v FROM ft")
    assert 'column "v"' in str(caught.value)
    assert "key (42)" in str(caught.value) or 'row "42"' in str(caught.value)


@pytest.mark.parametrize(
    ("fitting", "unfit", "read"),
    [
        ('(1.50,"a b")', "(1.55,a)", "measure"),
        ("(,)", f"(1,{'n' * 64})", "measure"),
        ('[0:1]={"(1.5,)",NULL}', '{"(1.55,)"}', "measure[]"),
        ("{{1.5},{2}}", "{1.55}", "tenths[]"),
    ],
)
def test_a_part_of_a_text_form_is_not_rounded(db, bigtable, fitting, unfit, read):
    db.execute(
        """CREATE DOMAIN tenths AS numeric(4, 1);
           CREATE TYPE measure AS (amount numeric(4, 1), gone int, unit name);
           ALTER TYPE measure DROP ATTRIBUTE gone"""
    )
    create_pair(db, bigtable, "text", read)
    db.execute("INSERT INTO written VALUES (1, %s), (42, %s)", [fitting, unfit])
    assert db.value(f"SELECT v::text = %s::{read}::text FROM ft WHERE id = 1", [fitting])
    with pytest.raises(errors.NumericValueOutOfRange, match=r'column "v" .* key \(42\)'):
        db.execute("SELECT v FROM ft")


def test_text_without_an_equivalent_names_its_row(db, new_db, service):
    create_pair(db, service, "text", "text")
    db.execute("INSERT INTO written VALUES (42, '€')")
    latin = new_db("ENCODING LATIN1 LOCALE 'C'")
    create_pair(latin, service, "text", "text")
    with pytest.raises(errors.UntranslatableCharacter, match=r'column "v" .* key \(42\)'):
        latin.execute("SELECT v FROM ft")


def test_bytes_that_are_not_utf8_are_refused(new_db, service):
    db = new_db("ENCODING SQL_ASCII LOCALE 'C'")
    create_pair(db, service, "text", "text")
    with pytest.raises(errors.CharacterNotInRepertoire, match='column "v"'):
        db.execute(r"INSERT INTO ft VALUES (1, E'\xe9')")
    assert db.rows(r"SELECT FROM ft WHERE v = E'\xe9'") == []


def test_awkward_column_names(db, service):
    names = '"current", "order", "a b", "é"'
    db.execute(
        f"""CREATE FOREIGN TABLE ft ({names.replace(",", " int,")} int)
                SERVER {db.create_server(service)} OPTIONS (key_columns '"order"');
            INSERT INTO ft ({names}) VALUES (1, 2, 3, 4), (5, 6, 7, 8)"""
    )
    db.execute('UPDATE ft SET "é" = 9 WHERE "a b" = 3')
    assert db.rows('SELECT * FROM ft WHERE "current" < 5') == [(1, 2, 3, 9)]
    assert db.value('SELECT sum("é") FROM ft') == 17
