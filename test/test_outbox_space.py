"""A large load leaves the outbox without dead rows, unless others are using it."""

import pytest

from harness import wait_until
from harness.database import Database

ROWS = 36
LOAD = f"INSERT INTO t SELECT g, repeat('v', 1 << 20) FROM generate_series(1, {ROWS}) g"
SIZE = "SELECT pg_relation_size('gcsink.outbox')"


@pytest.fixture(autouse=True)
def tables(db, bigtable):
    db.execute("ALTER TABLE gcsink.outbox SET (autovacuum_enabled = false)")
    server = db.create_server(bigtable)
    for name in "t", "other":
        db.execute(
            f"CREATE FOREIGN TABLE {name} (id int, v text) SERVER {server}"
            " OPTIONS (key_columns 'id')"
        )


def test_it_is_emptied_unseen_by_logical_replication(db, bigtable):
    db.execute("SELECT pg_create_logical_replication_slot('watch', 'test_decoding', true)")
    db.execute(LOAD)
    assert db.value(SIZE) == 0
    changes = "SELECT data FROM pg_logical_slot_get_changes('watch', NULL, NULL)"
    assert [data for (data,) in db.rows(changes) if "gcsink.outbox:" in data] == []

    db.execute("INSERT INTO t VALUES (0, 'later')")
    assert db.value(SIZE) > 0
    assert len(bigtable.rows("t")) == ROWS + 1


@pytest.mark.parametrize("table", ["t", "other"])
def test_an_open_transaction_keeps_its_writes(db, bigtable, table):
    other = db.connect()
    other.execute(f"BEGIN; INSERT INTO {table} VALUES (0, 'v')")
    db.execute(LOAD)
    other.execute("COMMIT")
    assert b"0" in bigtable.rows(table)


def test_undelivered_writes_to_another_table_stay(db, bigtable):
    db.execute("INSERT INTO other VALUES (0, 'v')")
    with bigtable.faults() as faults:
        faults.add("throttle", "MutateRows", target="/other")
        db.execute("SET gcsink.synchronous_commit = off; INSERT INTO other VALUES (1, 'v')")
        db.execute(f"RESET gcsink.synchronous_commit; {LOAD}")
        assert db.value("SELECT sum(pending_rows) FROM gcsink.destinations") == 1
    wait_until(lambda: len(bigtable.rows("other")) == 2)


@pytest.mark.parametrize(
    "statement",
    [
        "BEGIN; TABLE gcsink.destinations",
        "BEGIN; GRANT SELECT ON gcsink.outbox TO pg_monitor",
        "ALTER TABLE gcsink.outbox SET (vacuum_truncate = false)",
    ],
)
def test_chunks_are_deleted_if_something_is_in_the_way(db, statement):
    db.connect().execute(statement)
    db.execute(LOAD)
    assert db.value("SELECT count(*) FROM gcsink.outbox") == 0 < db.value(SIZE)
    assert db.rows("SELECT rows_sent, last_error FROM gcsink.destinations") == [(ROWS, None)]


def test_a_prepared_transaction_keeps_its_writes(db, bigtable):
    db.execute("BEGIN; INSERT INTO t VALUES (0, 'v'); PREPARE TRANSACTION 'in_outbox'")
    db.execute(LOAD)
    db.execute("COMMIT PREPARED 'in_outbox'")
    db.execute("SELECT gcsink.wait_for_delivery()")
    assert len(bigtable.rows("t")) == ROWS + 1


@pytest.mark.parametrize("point", ["before_round_end", "after_round_end"])
def test_a_crash_beside_the_truncation(new_cluster, bigquery, point):
    cluster = new_cluster()
    db = Database.create(cluster, "crashed")
    db.execute(
        f"CREATE FOREIGN TABLE t (id int, v text) SERVER {db.create_server(bigquery, 's')}"
        " OPTIONS (write_mode 'append')"
    )
    halt = cluster.halt_at(point, "s")
    db.execute(f"SET gcsink.synchronous_commit = off; {LOAD}")
    wait_until(lambda: not halt.exists())
    cluster.crash()
    with cluster.connect("crashed") as session:
        session.execute("SELECT gcsink.wait_for_delivery()")
    rows = bigquery.query(f"SELECT id FROM `{bigquery.table_id('t')}` ORDER BY id")
    assert [row["id"] for row in rows] == list(range(1, ROWS + 1))
