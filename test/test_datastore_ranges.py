"""Long Datastore scans, which read several ranges of keys at once."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.cloud.datastore import Entity
from psycopg import errors

from harness import wait_until
from secured.front import create_mapping

# A scan is cut before it has read so many rows.
SERIAL_ROWS = 2700
ROWS = 3500
CUTS = [["t", n] for n in range(SERIAL_ROWS, ROWS, 100)]
ALL_IDS = [(n,) for n in range(1, ROWS + 1)]


def create_table(db, datastore, columns="id int, v text", options="key_columns 'id'"):
    server = db.create_server(datastore)
    db.execute(f"CREATE FOREIGN TABLE t ({columns}) SERVER {server} OPTIONS ({options})")


def fill(db, rows=ROWS, values="g"):
    db.execute(f"INSERT INTO t SELECT {values} FROM generate_series(1, {rows}) g")


@pytest.fixture
def faults(datastore):
    with datastore.faults() as control:
        yield control


@pytest.fixture
def table(db, datastore, faults):
    create_table(db, datastore)
    fill(db)


def samples(faults):
    return [call for call in faults.calls("RunQuery") if call["target"].endswith("/sample")]


def ranges(faults):
    """How many different filters the queries have had."""
    return len({call["filter"] for call in faults.calls("RunQuery")} - {""})


def test_keys_of_every_shape_are_read_once(db, datastore, faults):
    identifiers = [-(2**63), -1, 2, 10, 256, 2**63 - 1, "10", "2", "Z", "a", "aa", "é", "～", "😀"]
    paths = [["t", each] for each in identifiers]
    paths += [["t", each, "t", 1] for each in identifiers]
    paths += [[kind, each, "t", "x"] for kind in ("B", "tt", "é") for each in (5, "5")]
    absent = [["t", 3], ["t", "b"], ["t", 2, "a", 1, "t", 1], ["😀", 1, "t", 1]]
    sample = (paths + absent) * 2
    random.Random(0).shuffle(sample)
    paths += [["A", 1, "t", n] for n in range(1, SERIAL_ROWS)]

    client = datastore.new_client(namespace="n")
    entities = [Entity(client.key(*path)) for path in paths]
    for number, entity in enumerate(entities):
        entity["number"] = number
    client.put_multi(entities)
    options = "key_columns 'key', key_type 'urlsafe', namespace 'n'"
    create_table(db, datastore, "key text, number int", options)
    faults.add("sample_keys", paths=sample, batch=len(sample))
    assert db.rows("SELECT number FROM t ORDER BY 1") == [(n,) for n in range(len(paths))]
    assert ranges(faults) == len(sample) / 2 + 1


def test_a_range_is_cut_again_when_the_sample_gets_finer(db, table, faults):
    faults.add("sample_keys", paths=[["t", 3100], ["t", 3000]], batch=1)
    with db.connection.transaction():
        db.execute("DECLARE scan CURSOR FOR SELECT id FROM t")
        rows = db.rows("FETCH 1200 FROM scan")
        wait_until(lambda: len(samples(faults)) == 2)
        rows += db.rows("FETCH ALL FROM scan")
    assert sorted(rows) == ALL_IDS
    assert ranges(faults) == 2 + 2


@pytest.mark.parametrize(
    ("columns", "options", "values", "parent"),
    [("id int", "", "g", []), ("a int, id int", ", ancestor_columns 'A:a'", "7, g", ["A", 7])],
)
def test_a_long_gap_between_ids_is_cut_too(db, datastore, faults, columns, options, values, parent):
    rows = 5500
    create_table(db, datastore, columns, f"key_columns 'id' {options}")
    fill(db, rows, values)
    faults.add("sample_keys", paths=[[*parent, "t", rows - 10]])
    assert db.rows("SELECT id FROM t ORDER BY id") == [(n,) for n in range(1, rows + 1)]
    assert ranges(faults) > 2 + 3


def test_no_cut_between_the_ids_of_wide_rows_is_empty(db, datastore, faults):
    create_table(db, datastore)
    fill(db, 100, "g, repeat('v', 200000)")
    faults.add("sample_keys", paths=[["t", 75], ["t", 98]])
    assert db.rows("SELECT count(DISTINCT id), count(v) FROM t") == [(100, 100)]
    assert max(Counter(call["filter"] for call in faults.calls("RunQuery")).values()) < 10


def test_many_ranges_take_two_connections(db, front, datastore, faults):
    front.create_server(db, datastore)
    create_mapping(db, front.issuer.login())
    db.execute("CREATE FOREIGN TABLE t (id int) SERVER s OPTIONS (key_columns 'id')")
    fill(db)
    faults.add("sample_keys", paths=[["t", n] for n in range(ROWS, ROWS + 300)], batch=300)
    front.calls.clear()
    assert db.rows("SELECT id FROM t ORDER BY id") == ALL_IDS
    assert 192 <= ranges(faults) < 300
    assert len({call.peer for call in front.calls}) == 2


def test_cuts_stay_within_the_ancestor_and_the_conditions(db, datastore, faults):
    create_table(db, datastore, "a int, id int", "key_columns 'id', ancestor_columns 'A:a'")
    fill(db, values="2, g")
    db.execute("INSERT INTO t VALUES (1, 3000), (3, 3000)")
    inside = [["A", 2, "t", n] for n in (2900, 3000, 3300)]
    outside = [["A", 1, "t", 3000], ["A", 2, "t", 3], ["A", 2, "t", 3301], ["A", 3, "t", 3000]]
    faults.add("sample_keys", paths=outside + inside)
    query = "SELECT id FROM t WHERE a = 2 AND id BETWEEN 11 AND 3300 ORDER BY id"
    assert db.rows(query) == ALL_IDS[10:3300]
    assert ranges(faults) == 1 + len(inside) + 1


def test_a_scan_does_without_a_sample(db, table, faults):
    assert db.rows("SELECT id FROM t") == ALL_IDS
    assert len(samples(faults)) == 1
    faults.add("refuse", "RunQuery", target="/sample", code="FAILED_PRECONDITION")
    assert db.rows("SELECT id FROM t") == ALL_IDS
    assert (faults.fired(), ranges(faults)) == (1, 0)


def test_short_and_limited_scans_take_no_sample(db, table, faults):
    assert len(db.rows("SELECT * FROM t WHERE id BETWEEN 1 AND 500")) == 500
    assert len(db.rows("SELECT * FROM (TABLE t OFFSET 0) s LIMIT 500")) == 500
    assert len(db.rows("WITH s AS MATERIALIZED (TABLE t) TABLE s LIMIT 500")) == 500
    assert len(db.rows("SELECT * FROM t LIMIT 3400")) == 3400
    assert samples(faults) == []


def test_ranges_share_a_snapshot_through_broken_calls(db, datastore, table, faults):
    faults.add("sample_keys", paths=CUTS)
    with db.connection.transaction():
        db.execute("DECLARE scan CURSOR FOR SELECT id FROM t")
        rows = db.rows("FETCH 1 FROM scan")
        client = datastore.client
        client.delete_multi([client.key("t", n) for n in range(SERIAL_ROWS, ROWS, 2)])
        client.put(Entity(client.key("t", ROWS + 1)))
        broken = [
            faults.add(kind, "RunQuery", target="/filtered", skip=2, times=2)
            for kind in ("reset", "lose_reply")
        ]
        rows += db.rows("FETCH ALL FROM scan")
    assert sorted(rows) == ALL_IDS
    assert ranges(faults) == len(CUTS) + 1
    assert [faults.fired(rule) for rule in broken] == [2, 2]


def test_a_range_that_fails_or_hangs_ends_the_scan(db, table, faults):
    faults.add("sample_keys", paths=CUTS)
    denial = faults.add("deny", "RunQuery", target="/filtered", skip=3, times=1)
    with pytest.raises(errors.InsufficientPrivilege, match="read Datastore kind"):
        db.rows("SELECT id FROM t")
    faults.clear(denial)

    hang = faults.add("hang", "RunQuery", target="/filtered")
    with ThreadPoolExecutor(1) as pool:
        scan = pool.submit(db.rows, "SELECT id FROM t")
        wait_until(lambda: faults.fired(hang) > 1)
        db.connection.cancel_safe()
        with pytest.raises(errors.QueryCanceled):
            scan.result()
    faults.clear(hang)

    rescanned = "SELECT (SELECT count(*) FROM t WHERE id + n > 3000) FROM generate_series(0, 1) n"
    assert db.rows(rescanned) == [(500,), (501,)]


def cut_finely(faults, answered):
    """Into 90 ranges, of whose calls only so many are answered."""
    cuts = [["t", n] for n in range(SERIAL_ROWS, ROWS, 9)]
    faults.add("sample_keys", paths=cuts, batch=len(cuts))
    faults.add("hang", "RunQuery", target="/filtered", skip=answered)


def test_a_reader_that_stops_has_asked_for_few_rows(db, table, faults):
    cut_finely(faults, answered=0)
    query = "SELECT * FROM (TABLE t OFFSET 0) s LIMIT 1000"
    (plan,) = db.value(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}")
    (scan,) = plan["Plan"]["Plans"]
    # Five pages, the sample, a page of the first range and one entity of each other.
    assert scan["Remote Requests"] == 5 + 1 + 90


def test_no_more_is_read_ahead_than_four_times_what_was_read(db, table, faults):
    cut_finely(faults, answered=90)
    with db.connection.transaction():
        db.execute(f"DECLARE scan CURSOR FOR SELECT id FROM t WHERE id + 0 > {SERIAL_ROWS}")
        assert len(db.rows("FETCH 46 FROM scan")) == 46
        # Its reply shows that the calls before it have arrived.
        db.execute("SELECT FROM t WHERE id = 1")
        limits = [call["limit"] for call in faults.calls("RunQuery") if call["filter"]]
    assert 300 < sum(limits[90:]) <= 4 * (SERIAL_ROWS + 46)


def test_pages_of_wide_rows_keep_within_the_budget(db, datastore, faults):
    width = 100_000
    create_table(db, datastore)
    fill(db, 200, f"g, repeat('v', {width})")
    faults.add("sample_keys", paths=[["t", n] for n in range(140, 200, 15)])
    assert db.rows("SELECT count(DISTINCT id), sum(length(v)) FROM t") == [(200, 200 * width)]
    limits = {call["limit"] for call in faults.calls("RunQuery") if call["filter"]}
    assert max(limits) == 2**19 // width


def test_only_one_range_is_surprised_by_wider_rows(db, datastore, faults):
    width, rows = 100_000, SERIAL_ROWS + 40
    create_table(db, datastore)
    fill(db, rows, f"g, repeat('v', (g > {SERIAL_ROWS})::int * {width})")
    faults.add("sample_keys", paths=[["t", n] for n in range(SERIAL_ROWS, rows, 10)])
    # With a LIMIT the scan is cut late, which leaves just one range before the wide rows.
    query = "SELECT count(DISTINCT id), sum(length(v)) FROM t LIMIT 1"
    assert db.rows(query) == [(rows, 40 * width)]
    greedy = {call["filter"] for call in faults.calls("RunQuery") if call["limit"] * width > 2**20}
    assert (ranges(faults), len(greedy - {""})) == (5, 1)


def test_analyze_takes_rows_from_all_over(db, table, faults):
    faults.add("sample_keys", one_in=128)
    reltuples = "SELECT reltuples FROM pg_class WHERE relname = 't'"
    bounds = """SELECT histogram_bounds::text::int[] FROM pg_stats
                WHERE tablename = 't' AND attname = 'id'"""
    db.execute("SET default_statistics_target = 2; ANALYZE t")
    _, median, highest = db.value(bounds)
    assert ROWS * 0.25 < median < ROWS * 0.75 < highest
    assert db.value(reltuples) == ROWS

    db.execute("SET default_statistics_target = 20; ANALYZE t")
    assert db.value(bounds) == [1 + i * (ROWS - 1) // 20 for i in range(21)]


def test_verify_and_truncate_read_ranges(db, datastore, faults):
    server = db.create_server(datastore)
    db.execute("CREATE TABLE t (id int PRIMARY KEY); CREATE PUBLICATION p FOR TABLE t")
    fill(db)
    db.execute("SELECT gcsink.create_subscription('sub', 'p', %s)", [server])
    assert db.value("SELECT gcsink.wait_for_delivery('sub', '1 min')")
    faults.add("sample_keys", paths=CUTS)
    datastore.client.delete(datastore.client.key(*CUTS[1]))
    assert db.rows("SELECT missing, extra, different FROM gcsink.verify('sub')") == [(1, 0, 0)]
    assert ranges(faults) >= len(CUTS) + 1

    before = len(samples(faults))
    db.execute("TRUNCATE t")
    assert db.value("SELECT gcsink.wait_for_delivery('sub', '1 min')")
    assert datastore.rows("t") == []
    assert len(samples(faults)) > before
