"""Seeded property tests of the parsers. test/fuzz/parsers.c checks further properties itself."""

import json
from random import Random

import psycopg
import pytest

from fuzz.inputs import TARGETS, field, matches
from harness import CHECKOUT, installation
from harness.cluster import Cluster

CASES = 300
REFUSALS = ("08P01", "0A000", "22021", "22P02", "54000", "HV004")

# A page's scalars go to PostgreSQL's input functions, and it describes its own columns.
PAGE_REFUSALS = (*REFUSALS, "22003", "22007", "22008", "22009", "22015", "HV005")


@pytest.fixture(scope="module")
def parse():
    installation.make("build/parsers.so")
    cluster = Cluster.of_sandbox()
    library = cluster.file("parsers.so", (CHECKOUT / "build/parsers.so").read_bytes())
    with cluster.connect() as connection:
        connection.execute("SET log_min_messages = panic")
        connection.execute(
            f"CREATE FUNCTION pg_temp.parse(text, bytea) RETURNS bytea AS '{library}' LANGUAGE C"
        )
        yield lambda *given: connection.execute("SELECT pg_temp.parse(%s, %s)", given).fetchone()[0]
    library.unlink()


@pytest.mark.parametrize("target", TARGETS)
def test_valid_input_is_read_exactly(parse, target):
    for seed in range(CASES):
        data, expected = TARGETS[target](Random(seed))
        account = parse(target, data)
        assert matches(account, expected), (seed, account, expected)


def damage(random, data):
    start = random.randint(0, len(data))
    end = random.choice([start, start + 1, start + 1, len(data)])
    return data[:start] + random.choice([b"", b"\xff" * 9, random.randbytes(1)]) + data[end:]


@pytest.mark.parametrize("target", TARGETS)
def test_damaged_input_is_read_or_refused_with_a_sqlstate(parse, target):
    refused, refusals = 0, PAGE_REFUSALS if target == "pages" else REFUSALS
    for seed in range(CASES):
        random = Random(seed)
        try:
            refused += not parse(target, damage(random, TARGETS[target](random)[0]))
        except psycopg.Error as error:
            assert error.sqlstate in refusals, (seed, error)
            refused += 1
    assert 0 < refused < CASES


def test_a_type_nested_without_end_is_refused(parse):
    column_type = field(1, 8)
    for _ in range(80_000):
        column_type = field(1, 18) + field(5, column_type)
    table = field(3, field(3, column_type))
    with pytest.raises(psycopg.errors.StatementTooComplex):
        parse("records", field(2, field(1, 6) + field(2, 1) + field(5, table)))


def test_of_an_id_and_a_name_in_one_key_the_last_counts(parse):
    def entity(*identifiers):
        return b"\1" + field(1, field(2, field(1, "t") + b"".join(identifiers)))

    assert json.loads(parse("entities", entity(field(3, "-7"), field(2, 5))))["n"] == 5
    assert json.loads(parse("entities", entity(field(2, 5), field(3, "-7"))))["n"] == -7
