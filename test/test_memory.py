"""Huge transactions and long runs, against the counting endpoint, which stores nothing."""

import json
import os
import urllib.request
from pathlib import Path

import pytest

from harness import daemons, wait_until
from harness.relay import CuttingRelay
from harness.services import SERVICES
from model.episode import FAULTS, SERVER_OPTIONS, WRITES
from model.tables import MODES, Mode, Table, check

pytestmark = pytest.mark.soak

MEGABYTE = 1024 * 1024
ROWS = 10_000_000
FILL = f"INSERT INTO {{}} SELECT g, md5(g::text) FROM generate_series(1, {ROWS}) g"


def private_memory(pid):
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon:"))


def title(pid):
    """The last word of a process's title, which for a worker is its subscription or server."""
    return Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ").split()[-1]


def workers(db):
    query = "SELECT pid, backend_type FROM pg_stat_activity WHERE backend_type LIKE 'gcsink%'"
    return dict(db.rows(query))


class Counter:
    def __init__(self, variables):
        self.variables = variables

    def create_server(self, db, service, **options):
        options.setdefault("emulator_host", self.variables["BIGTABLE_EMULATOR_HOST"])
        if service.name == "bigquery":
            options["emulator_url"] = self.variables["BIGQUERY_EMULATOR_HOST"]
        return db.create_server(service, **options)

    def rows(self, service):
        with urllib.request.urlopen(self.variables["SANDBOX_COUNT_URL"]) as reply:
            return json.load(reply)[service.name]


@pytest.fixture
def counter():
    daemon = daemons.counting_endpoint(Path(os.environ["SANDBOX_DIR"]), latency_ms=20)
    daemon.wait_until_ready()
    yield Counter(daemon.variables)
    daemon.stop()


def peak_memory_of(db, script):
    """Run a script and wait for delivery. Returns the most that any process took meanwhile."""
    peak = 0
    for statement in (script, "SELECT gcsink.wait_for_delivery()"):
        session = db.connect()
        session.pgconn.send_query(statement.encode())

        def finished(session=session):
            nonlocal peak
            peak = max(peak, *map(private_memory, [session.info.backend_pid, *workers(db)]))
            session.pgconn.consume_input()
            while not session.pgconn.is_busy():
                if (result := session.pgconn.get_result()) is None:
                    return True
                assert not result.error_message
            return False

        wait_until(finished, 3600)
    return peak


@pytest.mark.parametrize(
    "mode",
    [Mode("bigtable", False), Mode("bigquery", False, keyed=False), Mode("bigtable", True)],
    ids=str,
)
def test_a_huge_transaction_takes_bounded_memory(db, counter, mode, capsys):
    service = SERVICES[mode.service]()
    Table(db, service, mode, server=counter.create_server(db, service)).subscribe().wait()
    peak = peak_memory_of(db, f"BEGIN; {FILL.format('t')}; ROLLBACK")
    assert counter.rows(service) == 0
    peak = max(peak, peak_memory_of(db, FILL.format("t")))
    assert counter.rows(service) == ROWS
    with capsys.disabled():
        print(f"\n{mode}: at most {peak // MEGABYTE} MB in one process", end="")
    assert peak < 200 * MEGABYTE


def delete_everything(db, counter, bigquery, **options):
    server = counter.create_server(db, bigquery, max_in_flight=2, **options)
    Table(db, bigquery, Mode("bigquery", published=True), server=server)
    db.execute(FILL.format("t"))
    db.execute("SELECT gcsink.create_subscription('s', 't', %s, copy_data => false)", [server])
    assert db.value("SELECT gcsink.wait_for_delivery()")
    db.execute("DELETE FROM t")


def test_a_huge_delete_survives_cut_connections_and_shows_progress(db, counter, bigquery, capsys):
    with CuttingRelay(counter.variables["BIGTABLE_EMULATOR_HOST"], 32 * MEGABYTE) as relay:
        delete_everything(db, counter, bigquery, emulator_host=relay.address)
        sent = "SELECT rows_sent FROM gcsink.subscriptions"
        assert wait_until(lambda: db.value(sent), 1800) < ROWS
        assert db.value("SELECT gcsink.wait_for_delivery()")
    with capsys.disabled():
        print(f"\n{relay.cuts} cuts, {counter.rows(bigquery)} deletes received", end="")
    assert relay.cuts >= 5
    assert ROWS <= counter.rows(bigquery) < 1.2 * ROWS


def test_a_huge_delete_survives_crashes_without_starting_over(db, counter, bigquery):
    delete_everything(db, counter, bigquery)
    for fifth in range(1, 5):
        passed = f"SELECT rows_sent > {ROWS * fifth // 5} FROM gcsink.subscriptions"
        wait_until(lambda passed=passed: db.value(passed), 1800)
        db.cluster.kill(wait_until(lambda: db.value("SELECT pid FROM gcsink.subscriptions")))
    assert db.value("SELECT gcsink.wait_for_delivery()")
    assert ROWS <= counter.rows(bigquery) < 1.2 * ROWS


def test_no_process_grows_over_a_long_run_under_faults(db, capsys):
    services = {name: make() for name, make in SERVICES.items()}
    for service in services.values():
        db.create_server(service, **SERVER_OPTIONS)
    tables = [Table(db, services[m.service], m, str(m), m.service).subscribe() for m in MODES]
    for table in tables:
        table.insert(db, 0, 0, "first")
    check(tables)
    for name, service in services.items():
        for kind, _, probability, options in FAULTS[name]:
            if probability >= 0.02:
                service.faults().add(kind, WRITES[name], probability=probability, **options)

    # Many small transactions, since a leak is most often one for each.
    def work(transactions):
        for number in range(transactions):
            for table in tables:
                table.insert(db, number % 50, number % 50 + 1, f"round {number}")
        assert db.value("SELECT gcsink.wait_for_delivery()")
        processes = {pid: title(pid) for pid in workers(db)} | {
            db.connection.info.backend_pid: "session"
        }
        return {(pid, processes[pid]): private_memory(pid) for pid in processes}

    db.execute("SET gcsink.synchronous_commit = off")
    before = work(500)
    after = work(2000)

    # A stage that fails is abandoned, and a subscription does that by starting its workers again.
    staging = [f"{mode}_sub" for mode in MODES if mode.stages]
    assert [name for _, name in before.keys() - after.keys() if name not in staging] == []
    growth = {process: after[process] - before[process] for process in before.keys() & after.keys()}
    with capsys.disabled():
        print(f"\ngrowth in kB: {[(kind, size // 1024) for (_, kind), size in growth.items()]}")
    assert max(growth.values()) < 2 * MEGABYTE

    # Senders report what they delete, or autovacuum would never clear the outbox.
    assert db.value(
        "SELECT n_tup_del FROM pg_stat_all_tables WHERE relid = 'gcsink.outbox'::regclass"
    )
    for service in services.values():
        service.faults().clear()
    check(tables)


def test_rows_that_linger_in_many_stages_keep_within_the_senders_memory(db, counter, bigquery):
    """Each table gets a little more than a request, and the rest waits for its stage to end."""
    server = counter.create_server(db, bigquery, write_mode="merge")
    tables, rows = 200, 1060
    for n in range(tables):
        sent = counter.rows(bigquery)
        db.execute(
            f"CREATE FOREIGN TABLE t{n} (id int, v text) SERVER {server}"
            " OPTIONS (key_columns 'id');"
            f"INSERT INTO t{n} SELECT g, repeat('x', 1000) FROM generate_series(1, {rows}) g"
        )
        wait_until(lambda sent=sent: counter.rows(bigquery) > sent)
    assert max(map(private_memory, workers(db))) < 128 * MEGABYTE
    assert db.value("SELECT gcsink.wait_for_delivery()")
    assert counter.rows(bigquery) == tables * rows
