"""A large load leaves the outbox without dead rows, unless others are using it."""

import pytest

from harness import wait_until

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


def test_a_reader_of_the_outbox_is_not_waited_for(db, bigtable):
    db.connect().execute("BEGIN; TABLE gcsink.destinations")
    db.execute(LOAD)
    assert db.value("SELECT count(*) FROM gcsink.outbox") == 0 < db.value(SIZE)
