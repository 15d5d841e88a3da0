"""Services that fail for a while, or never answer."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg import errors

from harness import wait_until
from harness.database import Database
from harness.processes import parent_of
from model.episode import WRITES
from model.marks import services
from model.tables import Mode, Table, check

# Only gcsink's own handling of a signal can end a wait in time for a test.
FOREVER = {"request_timeout": "30min"}


def foreign_table(db, service, name="t", **options):
    table = Table(db, service, Mode(service.name, published=False), name, **options)
    table.insert(db, 0, 0, "first")
    return table


def published_table(db, service, name="p", **options):
    table = Table(db, service, Mode(service.name, published=True), name, **options).subscribe()
    table.insert(db, 0, 0, "first")
    table.wait()
    return table


def only(table):
    """The target of a rule that hits this table alone."""
    return f"/{'kinds' if table.service.name == 'datastore' else 'tables'}/{table.name}"


def status(table, column):
    view, name = ("subscriptions", "name") if table.mode.published else ("destinations", "server")
    query = f"SELECT max({column}) FROM gcsink.{view} WHERE {name} = %s"
    return table.db.value(query, [table.job])


def warnings_of(connection):
    found = []
    connection.add_notice_handler(
        lambda notice: found.append(f"{notice.message_primary}: {notice.message_detail}")
    )
    return found


@services(quick="datastore")
def test_commits_go_on_through_an_outage_and_other_tables_flow(db, service):
    sick = foreign_table(db, service, "sick")
    well = foreign_table(db, service, "well", server=sick.server)
    with service.faults() as faults:
        faults.add("refuse", target=only(sick), code="RESOURCE_EXHAUSTED", message="no quota left")
        session = db.connect(options="-c gcsink.commit_timeout=50ms")
        warnings = warnings_of(session)

        def warned_of_the_cause():
            sick.insert(session, len(warnings), len(warnings), "queued")
            assert "the transaction is committed" in warnings[-1]
            return "no quota left" in warnings[-1]

        wait_until(warned_of_the_cause)
        assert status(sick, "last_error").count("no quota left") == 1
        assert db.rows("SELECT state FROM gcsink.destinations WHERE pending_rows > 0") == [
            ("retrying",)
        ]

        # A destination that is known to fail is not waited for.
        session.execute("SET gcsink.commit_timeout = 0")
        warned_of_the_cause()
        well.insert(session, 1, 5, "flowing")
        assert not well.differences()
    check([sick, well])
    assert status(sick, "last_error") is None


@pytest.mark.soak
def test_delivery_resumes_within_ten_seconds_of_a_long_outage(db, service):
    tables = [foreign_table(db, service), published_table(db, service)]
    db.execute("SET gcsink.synchronous_commit = off")
    with service.faults() as faults:
        faults.add("refuse", code="RESOURCE_EXHAUSTED")
        for table in tables:
            table.insert(db, 1, 100, "queued")
        # By then the back-off is at its longest.
        wait_until(lambda: status(tables[0], "lag_seconds") > 15)
    assert db.value("SELECT gcsink.wait_for_delivery(timeout => '10s')")
    check(tables)


def test_a_call_that_hangs_holds_up_no_other_table(db, service):
    stuck = foreign_table(db, service, "stuck", **FOREVER)
    well = foreign_table(db, service, "well", server=stuck.server)
    with service.faults() as faults:
        rule = faults.add("hang", target=only(stuck))
        db.execute("SET gcsink.synchronous_commit = off")
        stuck.truncate(db)
        wait_until(lambda: faults.fired(rule))

        # This one has to be prepared, inside the other's wait.
        fresh = foreign_table(db, service, "fresh", server=stuck.server)
        well.insert(db, 1, 5, "flowing")
        wait_until(lambda: not well.differences() and not fresh.differences())
        assert db.value("SELECT sum(pending_rows) FROM gcsink.destinations") >= 1
        wait_until(
            lambda: db.rows(
                "SELECT FROM pg_stat_activity WHERE backend_type = 'gcsink sender'"
                " AND datname = current_database() AND backend_xmin IS NULL"
            )
        )
    check([stuck, well, fresh])


def test_many_tables_can_begin_inside_the_wait_of_another(db, bigtable):
    """The sender's list of tables grows under its loop, which a server with assertions notices."""
    stuck = foreign_table(db, bigtable, "stuck", **FOREVER)
    with bigtable.faults() as faults:
        rule = faults.add("hang", target=only(stuck))
        db.execute("SET gcsink.synchronous_commit = off")
        stuck.truncate(db)
        wait_until(lambda: faults.fired(rule))
        others = [foreign_table(db, bigtable, f"t{n}", server=stuck.server) for n in range(6)]
        wait_until(lambda: db.value("SELECT sum(pending_rows) FROM gcsink.destinations") == 1)
    check([stuck, *others])


def interrupt(db, faults, rule, statement, how, session=None):
    """Run a statement that gets no answer, and then call a function on its backend."""
    session = session or db.connect()
    pid = session.info.backend_pid
    fired = faults.fired(rule)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(session.execute, statement)
        try:
            wait_until(lambda: faults.fired(rule) > fired)
            db.execute(f"SELECT {how}(%s)", [pid])
            return running.exception(timeout=30)
        finally:
            if not running.done():
                faults.clear()


def test_a_read_that_is_never_answered_can_be_ended(db, service):
    foreign_table(db, service, **FOREVER)
    with service.faults() as faults:
        rule = faults.add("hang")
        cancelled = interrupt(db, faults, rule, "TABLE t", "pg_cancel_backend")
        assert isinstance(cancelled, errors.QueryCanceled)
        terminated = interrupt(db, faults, rule, "TABLE t", "pg_terminate_backend")
        assert isinstance(terminated, errors.AdminShutdown)
        with pytest.raises(errors.QueryCanceled, match="statement timeout"):
            db.connect(options="-c statement_timeout=200ms").execute("TABLE t")


@services(quick="bigquery")
def test_a_wait_for_a_write_that_is_never_answered_can_be_ended(db, service):
    tables = [foreign_table(db, service, name, **FOREVER) for name in ("t", "u")]
    db.execute(f"ALTER DATABASE {db.name} SET gcsink.commit_timeout = 0")
    both = "INSERT INTO {0} VALUES (1, 'x'); INSERT INTO {0}_twin VALUES (1, 'x')"
    faults = service.faults()
    rule = faults.add("hang", WRITES[service.name])

    session = db.connect()
    warnings = warnings_of(session)
    assert interrupt(db, faults, rule, both.format("t"), "pg_cancel_backend", session) is None
    assert "the transaction is committed" in warnings[0]
    terminated = interrupt(db, faults, rule, both.format("u"), "pg_terminate_backend")
    assert isinstance(terminated, psycopg.OperationalError)

    session.execute("SET statement_timeout = '200ms'")
    for statement in ("TABLE t", "SELECT gcsink.wait_for_delivery()"):
        with pytest.raises(errors.QueryCanceled):
            session.execute(statement)

    # Otherwise Bigtable's senders would wait out the whole time-out.
    for table in tables:
        db.execute(f"ALTER SERVER {table.server} OPTIONS (SET request_timeout '1s')")
    wait_until(lambda: faults.fired(rule) > 3)
    faults.clear()
    check(tables)


def test_workers_that_are_never_answered_can_be_ended(db, bigtable, datastore, bigquery):
    workers = (
        "SELECT pid FROM pg_stat_activity"
        " WHERE backend_type LIKE 'gcsink %sender' AND datname = current_database()"
    )
    rules = []
    for service in (bigtable, datastore, bigquery):
        for make in (foreign_table, published_table):
            table = make(db, service, f"{service.name}_{make.__name__}", **FOREVER)
            table.wait()
            faults = service.faults()
            rules.append((faults, faults.add("hang", target=only(table))))
            db.execute("SET gcsink.synchronous_commit = off")
            table.insert(db, 1, 1, "stuck")
    wait_until(lambda: all(faults.fired(rule) for faults, rule in rules))

    pids = db.rows(workers)
    assert len(pids) == len(rules)
    db.execute(f"SELECT pg_terminate_backend(pid) FROM ({workers}) w")
    wait_until(lambda: not set(pids) & set(db.rows(workers)), 30)
    wait_until(lambda: len(db.rows(workers)) == len(rules))

    reader = db.connect()
    reader.pgconn.send_query(b"TABLE bigtable_foreign_table")
    db.cluster.restart("fast")
    for server in db.rows("SELECT srvname FROM pg_foreign_server"):
        db.execute("SELECT gcsink.discard_pending(%s)", server)


def test_a_clean_stop_spares_bigtable_the_wait_after_doubt(db, bigtable):
    table = foreign_table(db, bigtable, **FOREVER)
    faults = bigtable.faults()
    faults.add("throttle", "MutateRows", times=1, retry_after=3600)
    db.execute("SET gcsink.synchronous_commit = off")
    table.insert(db, 1, 1, "held")
    wait_until(lambda: status(table, "retries"))

    # It heeds the service's word on when to try again.
    assert not db.value("SELECT gcsink.wait_for_delivery('t', '300ms')")
    db.cluster.restart("fast")
    assert db.value("SELECT gcsink.wait_for_delivery('t', '1min')")
    table.check()


def test_a_repeated_sigterm_does_not_cut_the_time_to_drain(db, bigtable):
    """At a shutdown the postmaster signals each child, and then the child's process group."""
    table = foreign_table(db, bigtable, **FOREVER)
    faults = bigtable.faults()
    faults.add("hang", "MutateRows")
    db.execute("SET gcsink.synchronous_commit = off")
    table.insert(db, 1, 1, "in flight")
    wait_until(faults.fired)
    pid = db.value("""SELECT pid FROM pg_stat_activity
        WHERE backend_type = 'gcsink sender' AND datname = current_database()""")

    def has_ended():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
        return parent_of(pid) is None

    start = time.monotonic()
    wait_until(has_ended)
    # A busy machine can only lengthen this.
    assert time.monotonic() - start >= 0.25
    db.execute("SELECT gcsink.discard_pending('t')")


@pytest.mark.parametrize("method", ["MutateRows", "GetTable"])
@pytest.mark.parametrize("make", [foreign_table, published_table])
def test_running_out_of_retries_stops_delivery_and_discards_nothing(db, bigtable, make, method):
    table = make(db, bigtable, max_retries=2, retry_wait="1ms")
    restart = (
        f"SELECT gcsink.resume_subscription('{table.job}')"
        if table.mode.published
        else "SELECT gcsink.discard_pending('t')"
    )
    # Only a new sender prepares the table.
    db.execute(restart)
    db.execute("SET gcsink.synchronous_commit = off")
    with bigtable.faults() as faults:
        faults.add("deny", method)
        table.insert(db, 1, 1, "held")
        wait_until(lambda: "max_retries" in (status(table, "last_error") or ""))
        assert faults.fired() == 3
    assert status(table, "state") == "failed"
    with pytest.raises(errors.InsufficientPrivilege, match=r"max_retries.*Permission denied"):
        table.wait()
    assert table.differences()

    db.execute(restart if table.mode.published else "ALTER SERVER t OPTIONS (DROP retry_wait)")
    wait_until(lambda: status(table, "state") != "failed")
    table.check()


def fill_backlog(table):
    table.db.execute("SET gcsink.max_backlog = '64kB'; SET gcsink.synchronous_commit = off")
    keys = iter(range(1, 10**9, 10))

    def refused():
        try:
            key = next(keys)
            with table.db.connection.transaction():
                table.insert(table.db, key, key + 9, os.urandom(1000).hex())
        except errors.ConfigurationLimitExceeded as error:
            return str(error)

    message = wait_until(refused)
    assert "gcsink.max_backlog" in message
    return message


def test_writes_fail_once_the_backlog_is_full_until_it_has_drained(db, bigquery):
    table = foreign_table(db, bigquery)
    other = foreign_table(db, bigquery, "other", server=table.server)
    with bigquery.faults() as faults:
        faults.add("deny", "AppendRows", target=only(table))
        fill_backlog(table)
        other.insert(db, 1, 1, "has a backlog of its own")
    table.wait()
    table.insert(db, -1, -1, "taken again")
    check([table, other])


@pytest.mark.soak
def test_without_worker_slots_writes_queue_up_to_the_limit_and_say_why(new_cluster, bigquery):
    cluster = new_cluster(max_worker_processes=1, max_logical_replication_workers=0)
    db = Database.create(cluster, "starved")
    db.execute("SET gcsink.synchronous_commit = off")
    table = foreign_table(db, bigquery)
    assert "out of background worker slots" in fill_backlog(table)
    assert "max_worker_processes" in status(table, "last_error")
    with pytest.raises(errors.ConfigurationLimitExceeded, match="max_worker_processes"):
        table.wait()

    cluster.configure(max_worker_processes=2)
    cluster.restart()
    table.check()
    db.close()
