"""Situations that have broken other pipelines: losses, the copy's handoff, and partial failures."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import wait_until
from harness.services import SERVICES
from model.episode import WRITES
from model.marks import services
from model.tables import MODES, Mode, Table, check
from subscribing import Subscription


def published(db, service, name="t", **options):
    mode = Mode(service.name, published=True)
    return Table(db, service, mode, name, **({"request_timeout": "2s"} | options))


def stall(table, after):
    """Let so many writes through, and refuse the rest."""
    faults = table.service.faults()
    return faults, faults.add("deny", WRITES[table.service.name], skip=after)


def crash_once_stalled(db, stalls):
    wait_until(lambda: all(faults.fired(rule) for faults, rule in stalls))
    db.cluster.stop("immediate")
    for faults, _ in stalls:
        faults.clear()
    db.cluster.start()


@pytest.mark.soak
def test_a_crash_in_the_middle_of_one_copy_statement(db):
    """Its rows share their position in the WAL."""
    tables = [
        Table(db, SERVICES[mode.service](), mode, str(mode), request_timeout="2s", batch_size=100)
        for mode in MODES
        if not mode.loads
    ]
    for table in tables:
        table.subscribe().insert(db, 0, 0, "first")
    assert db.value("SELECT gcsink.wait_for_delivery()")
    stalls = [stall(table, after=1) for table in tables]

    db.execute("SET gcsink.synchronous_commit = off")
    for table in tables:
        for name in {table.name, table.model}:
            with db.connection.cursor().copy(f"COPY {name} FROM STDIN") as copy:
                copy.write("".join(f"{key}\tcopied\n" for key in range(1, 10_001)))
    crash_once_stalled(db, stalls)
    check(tables)


def test_a_change_of_key_leaves_no_old_row(db, service):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v text)")
    db.execute("CREATE TABLE pair (a int, b text, v text, PRIMARY KEY (a, b))")
    db.execute(
        "INSERT INTO t VALUES (1, 'x'); INSERT INTO pair VALUES (1, 'a', 'x'), (1, 'b', 'y')"
    )
    subscription = Subscription(db, service).wait()
    db.execute("UPDATE t SET id = 2; UPDATE pair SET b = 'c' WHERE b = 'a'")
    assert subscription.check() == 3


@pytest.mark.soak
def test_a_replayed_truncate_erases_no_later_row(db):
    """The crash matrix does this for subscriptions, which record progress around a truncate."""
    keyed = [mode for mode in MODES if mode.keyed and not mode.published]
    prompt = {False: {}, True: {"merge_interval": 0}}
    tables = [
        Table(db, SERVICES[m.service](), m, str(m), request_timeout="2s", **prompt[m.stages])
        for m in keyed
    ]
    for table in tables:
        table.insert(db, 0, 0, "first")
    check(tables)

    # With its progress unrecorded, a sender that has delivered everything must do it all again.
    db.execute("SET gcsink.synchronous_commit = off")
    blocker = db.connect(autocommit=False)
    blocker.execute("SELECT FROM gcsink.outbox_destinations FOR SHARE")
    for table in tables:
        with db.connection.transaction():
            table.insert(db, 1, 1, "before")
            table.truncate(db)
            table.insert(db, 2, 2, "after")
    wait_until(lambda: not any(table.differences() for table in tables))
    db.cluster.crash()
    check(tables)


@services(quick="datastore")
def test_a_huge_value_is_stored_or_rejected_and_holds_up_no_other_row(db, service):
    table = published(db, service, request_timeout="1min").subscribe()
    table.wait()
    db.execute("INSERT INTO t VALUES (1, repeat('x', 26000000)), (2, 'ok')")
    table.wait()
    rejected = db.rows("SELECT \"row\"->>'id', reason FROM gcsink.rejected_rows")
    if service.name == "bigtable":
        assert rejected == []
        assert not table.differences()
    else:
        ((key, reason),) = rejected
        assert key == "1"
        assert "bytes" in reason
        assert [(kind, len(rows)) for kind, rows in table.differences().items()] == [("lost", 1)]


def change_at_random(session, rows, stop):
    choices = random.Random(1)
    for number in itertools.count():
        key = choices.randint(1, rows)
        session.execute(
            choices.choice(
                [
                    f"DELETE FROM t WHERE id BETWEEN {key} AND {key + 3}",
                    f"UPDATE t SET v = 'update {number}' WHERE id BETWEEN {key} AND {key + 3}",
                    f"INSERT INTO t VALUES ({key}, 'insert {number}') ON CONFLICT DO NOTHING",
                ]
            )
        )
        if stop.wait(0.005):
            return number


@pytest.mark.parametrize("share", [0.002, pytest.param(1, marks=pytest.mark.soak)])
def test_a_copy_under_concurrent_changes_ends_equal(db, service, share):
    # Datastore's emulator would need most of an hour for a million.
    rows = int(1_000_000 * min(share, 0.05 if service.name == "datastore" else 1))
    table = published(db, service, request_timeout="1min", batch_size=max(20, rows // 2500))
    table.insert(db, 1, rows, "old")
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        changes = pool.submit(change_at_random, db.connect(), rows, stop)
        try:
            table.subscribe()
            assert db.value("SELECT gcsink.wait_for_delivery()")
        finally:
            stop.set()
    assert changes.result() > 0
    table.check()


def test_a_restart_in_mid_copy_keeps_the_finished_ranges(db, bigquery):
    table = published(db, bigquery, batch_size=100, max_in_flight=1)
    table.insert(db, 1, 4000, "old")
    faults = bigquery.faults()
    # Slow enough for some progress to be recorded before the end.
    faults.add("throttle", "AppendRows", probability=0.5, retry_after=0.1)
    table.subscribe()
    copied = "SELECT rows_copied FROM gcsink.subscriptions"
    wait_until(lambda: db.value(copied) > 0)
    faults.add("deny", "AppendRows")
    db.cluster.stop("fast")
    before = len(faults.rows("AppendRows"))
    faults.clear()
    db.cluster.start()
    for key in (1, 3999):
        table.update(db, key, "changed")
        table.delete(db, key + 1)
    table.check()
    assert 0 < len(faults.rows("AppendRows")) - before < 4000


def test_the_copy_and_the_stream_give_the_same_values(db, service):
    db.execute("CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE pair AS (a int, b text)")
    values = (
        "true a, 1::int2 b, 2 c, 3::int8 d, 0.1::float4 e, 0.1::float8 f, 1.50::numeric(9, 2) g,"
        " 'é'::text h, '\\x00ff'::bytea i, 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid j,"
        " date '2024-01-02' k, time '03:04:05.5' l, timestamp '2024-01-02 03:04:05.5' m,"
        " timestamptz '2024-01-02 03:04:05+02' n, interval '1 day 2 hours' o, '[1]'::json p,"
        " '{\"a\": 1}'::jsonb q, ARRAY[1, 2] r, 'ok'::mood s, (1, 'x')::pair u, inet '::1' w"
    )
    db.execute(f"CREATE TABLE t AS SELECT 1 id, {values}; ALTER TABLE t ADD PRIMARY KEY (id)")
    subscription = Subscription(db, service).wait()
    db.execute(f"INSERT INTO t SELECT 2, {values}")
    subscription.wait()
    rows = service.rows("t")
    copied, streamed = (
        {name: value for name, value in row.items() if name != "id"}
        for row in (rows.values() if service.name == "bigtable" else rows)
    )
    assert len(copied) == 21
    assert copied == streamed


@pytest.mark.parametrize("updates", [20, pytest.param(5000, marks=pytest.mark.soak)])
def test_a_replay_of_many_updates_of_one_bigtable_row_adds_no_version(db, bigtable, updates):
    bigtable.table("t").create(column_families={"cf": None})
    table = published(db, bigtable, batch_size=1).subscribe()
    table.insert(db, 1, 1, "first")
    table.wait()

    def versions():
        cells = bigtable.table("t").read_row(b"1").cells["cf"][b"v"]
        return [(cell.timestamp, cell.value) for cell in cells]

    db.execute("SELECT gcsink.pause_subscription('t_sub')")
    db.execute(
        f"DO $$ BEGIN FOR i IN 1..{updates} LOOP UPDATE t SET v = i; COMMIT; END LOOP; END $$"
    )
    db.execute("CREATE TABLE saved AS TABLE gcsink.subscription_progress")
    slot = db.value("SELECT slot_name FROM gcsink.subscriptions")
    db.execute("SELECT pg_copy_logical_replication_slot(%s, 'saved')", [slot])
    db.execute("SELECT gcsink.resume_subscription('t_sub')")
    table.check()
    first_time = versions()

    # Put the slot and the record back, as if the sender had crashed before it recorded anything.
    db.execute("SELECT gcsink.pause_subscription('t_sub')")
    db.execute("SELECT pg_drop_replication_slot(%s)", [slot])
    db.execute("SELECT pg_copy_logical_replication_slot('saved', %s)", [slot])
    db.execute("SELECT pg_drop_replication_slot('saved')")
    db.execute("DELETE FROM gcsink.subscription_progress")
    db.execute("INSERT INTO gcsink.subscription_progress TABLE saved")
    sent = len(bigtable.faults().calls("MutateRows"))
    db.execute("SELECT gcsink.resume_subscription('t_sub')")
    table.check()
    assert len(bigtable.faults().calls("MutateRows")) > sent
    assert versions() == first_time
    assert db.rows("TABLE gcsink.rejected_rows") == []


def test_the_slot_waits_for_entries_that_bigtable_fails_or_omits(db, bigtable):
    table = published(db, bigtable, request_timeout="1s").subscribe()
    table.wait()
    with bigtable.faults() as faults:
        faults.add("omit_entries", times=1, share=0.3)
        faults.add("fail_entries", times=1, share=0.34)
        held = faults.add("deny", "MutateRows", skip=2)
        table.insert(db, 1, 100, "x")
        written = db.value("SELECT pg_current_wal_lsn()")
        wait_until(lambda: faults.fired(held))
        assert len(table.differences()["lost"]) == 10
        assert db.value("SELECT confirmed_flush_lsn < %s FROM pg_replication_slots", [written])
    table.check()
    assert [call["row_count"] for call in faults.calls("MutateRows")][:3] == [100, 30, 10]


def test_progress_is_never_ahead_of_a_datastore_commit_that_failed(db, datastore):
    table = published(db, datastore, batch_size=500).subscribe()
    table.insert(db, 0, 0, "first")
    table.wait()
    faults, rule = stall(table, after=1)
    table.insert(db, 1, 600, "x")
    written = db.value("SELECT pg_current_wal_lsn()")
    wait_until(lambda: faults.fired(rule))
    assert table.differences()
    assert db.value("SELECT delivered_lsn < %s FROM gcsink.subscriptions", [written])
    crash_once_stalled(db, [(faults, rule)])
    table.check()


@pytest.mark.parametrize("keyed", [True, False])
def test_a_connection_that_bigquery_ends_is_quietly_replaced(db, bigquery, keyed):
    table = Table(db, bigquery, Mode("bigquery", published=False, keyed=keyed))
    notices = []
    table.insert(db, 1, 1, "first")
    db.connection.add_notice_handler(notices.append)
    faults = bigquery.faults()
    faults.add("reset", "AppendRows", times=1, code="ABORTED")
    table.insert(db, 2, 2, "second")
    assert not table.differences()
    assert faults.fired() == 1
    assert notices == []
