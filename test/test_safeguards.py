"""For each safeguard of exactly-once delivery, the fault that it is there for.

In the soak each is switched off in a copy of the source, to show that its test then fails.
"""

import os
import shutil
import signal
import subprocess

import pytest

from harness import CHECKOUT, wait_until
from harness.services import SERVICES
from model.episode import WRITES
from model.marks import foreign, modes
from model.tables import Mode, Table, read_rows


def delivering(db, mode, **server_options):
    """A table whose first row has arrived, and its service's faults."""
    db.execute("SET gcsink.synchronous_commit = off")
    options = {"request_timeout": "2s", "retry_wait": "5ms"} | server_options
    table = Table(db, SERVICES[mode.service](), mode, **options).subscribe()
    table.insert(db, 1000, 1000, "first")
    table.wait()
    return table, table.service.faults()


def await_firing(faults, rule):
    wait_until(lambda: faults.fired(rule), what="the fault")


@modes(appends=True, loads=False)
def test_an_append_whose_reply_is_lost_is_not_doubled(db, mode):
    table, faults = delivering(db, mode, batch_size=100)
    rule = faults.add("lose_reply", "AppendRows", skip=3, times=1)
    table.insert(db, 1, 1000, "once")
    table.check()
    assert faults.fired(rule)


@modes(appends=True, loads=False)
def test_appends_that_landed_before_a_crash_are_not_doubled(db, mode):
    table, faults = delivering(db, mode, batch_size=100, request_timeout="10min")
    rule = faults.add("lose_reply", "AppendRows", skip=3, times=1, silent=True)
    table.insert(db, 1, 1000, "once")
    await_firing(faults, rule)
    db.cluster.crash()
    table.check()


@pytest.mark.parametrize("code", ["FAILED_PRECONDITION", "INVALID_ARGUMENT"])
def test_a_stream_that_cannot_be_finalized_again_holds_its_rows(db, code):
    """Google does not say that a second finalization gives the length again."""
    mode = Mode("bigquery", published=False, keyed=False)
    table, faults = delivering(db, mode, batch_size=100, request_timeout="10min")
    rule = faults.add("lose_reply", "AppendRows", skip=3, times=1, silent=True)
    table.insert(db, 1, 1000, "once")
    await_firing(faults, rule)
    faults.add("refuse", "FinalizeWriteStream", code=code)
    db.cluster.crash()
    wait_until(lambda: db.value("SELECT state FROM gcsink.destinations") == "failed")
    assert "doubled" not in table.differences()
    assert db.value("SELECT pending_rows FROM gcsink.destinations") == 1000
    faults.clear()
    wait_until(lambda: db.value("SELECT pending_rows FROM gcsink.destinations") == 0)
    table.check()


@modes(foreign, appends=True, loads=False)
def test_an_append_that_lands_after_recovery_is_shut_out(db, mode):
    table, faults = delivering(db, mode, batch_size=100, request_timeout="10min")
    rule = faults.add("apply_late", "AppendRows", skip=3, times=1, hold=True)
    table.insert(db, 1, 1000, "once")
    await_firing(faults, rule)
    db.cluster.crash()
    table.wait()
    faults.clear()
    table.check()


def land_behind_a_delete(db, table, faults, rule, meanwhile=lambda: None):
    table.insert(db, 1, 1, "late")
    await_firing(faults, rule)
    meanwhile()
    table.delete(db, 1)
    table.wait()
    faults.clear()
    assert faults.applied_late(rule) == 1
    table.check()


@modes(service="bigquery", appends=False)
def test_a_late_upsert_loses_to_a_newer_change(db, mode):
    table, faults = delivering(db, mode)
    rule = faults.add("apply_late", "AppendRows", times=1, code="UNAVAILABLE", hold=True)
    land_behind_a_delete(db, table, faults, rule)


@modes(service="datastore")
def test_a_late_commit_is_fenced_out(db, mode):
    table, faults = delivering(db, mode)
    land_behind_a_delete(db, table, faults, faults.add("straggle", times=1, delay=600))


@modes(foreign, service="bigtable")
def test_a_newer_write_waits_out_a_request_in_doubt(db, mode):
    table, faults = delivering(db, mode)

    def await_repeat():
        wait_until(lambda: len(read_rows(table.service, "t")) == 2)

    land_behind_a_delete(db, table, faults, faults.add("straggle", times=1, margin=1), await_repeat)


@modes(lambda mode: mode.published, service="bigtable")
def test_a_newer_write_waits_out_a_request_from_before_a_crash(db, mode):
    table, faults = delivering(db, mode, request_timeout="3s")
    rule = faults.add("straggle", times=1, margin=1)
    land_behind_a_delete(db, table, faults, rule, db.cluster.crash)


def test_a_write_after_a_discard_waits_out_the_discarded_request(db):
    table, faults = delivering(db, Mode("bigtable", published=False), retry_wait="1h")
    rule = faults.add("straggle", times=1, margin=0.5)
    db.execute("INSERT INTO t VALUES (1, 'discarded')")
    await_firing(faults, rule)
    assert db.value("SELECT gcsink.discard_pending('t')") == 1

    with db.connection.transaction():
        table.insert(db, 1, 1, "newer")
        table.delete(db, 1)
    table.wait()
    faults.clear()
    table.check()


@modes(appends=False)
def test_changes_of_one_key_keep_their_order_when_the_first_is_retried(db, mode):
    table, faults = delivering(db, mode, batch_size=1)
    rule = faults.add("deny", WRITES[mode.service], times=1)
    with db.connection.transaction():
        for key in range(1, 4):
            table.insert(db, key, key, "deleted")
            table.delete(db, key)
    table.check()
    assert faults.fired(rule)


@pytest.fixture
def lose_unflushed_commits(db):
    """Nothing flushes an asynchronous commit by itself, until the returned function crashes."""
    writer = db.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")

    def suspend():
        os.kill(writer, signal.SIGSTOP)
        db.execute("SET synchronous_commit = off")

    suspend.crash = lambda: db.cluster.kill(writer)
    yield suspend
    if db.rows("SELECT FROM pg_stat_activity WHERE pid = %s", [writer]):
        os.kill(writer, signal.SIGCONT)


def test_an_asynchronous_commit_is_flushed_before_it_is_sent(db, lose_unflushed_commits):
    table, faults = delivering(db, Mode("bigquery", published=False), request_timeout="10min")
    faults.add("lose_reply", "AppendRows", times=1, silent=True)
    lose_unflushed_commits()
    table.insert(db, 1, 1, "asynchronous")
    wait_until(lambda: len(read_rows(table.service, "t")) == 2)
    lose_unflushed_commits.crash()
    table.check()


def test_a_row_read_from_its_table_is_flushed_before_it_is_sent(db, lose_unflushed_commits):
    table, faults = delivering(db, Mode("bigquery", published=True), request_timeout="10min")
    db.execute("ALTER TABLE t ALTER v SET STORAGE EXTERNAL")
    db.execute("UPDATE t SET v = repeat('x', 10000)")
    table.wait()

    # The WAL lacks the unchanged value, which the sender looks up once it has seen the table.
    db.execute("SELECT gcsink.pause_subscription('t_sub')")
    db.execute("UPDATE t SET v = v")
    pause = faults.add("hang", "tables.get")
    faults.add("lose_reply", "AppendRows", times=1, silent=True)
    db.execute("SELECT gcsink.resume_subscription('t_sub')")
    await_firing(faults, pause)
    lose_unflushed_commits()
    db.execute("UPDATE t SET v = 'asynchronous'")
    faults.clear(pause)
    wait_until(lambda: read_rows(table.service, "t") == [(1000, "asynchronous")])

    lose_unflushed_commits.crash()
    assert db.value("SELECT left(v, 20) FROM t") == "asynchronous", "wrong rows were sent"
    table.check()


# Safeguard -> (file, its text, what replaces that, the tests that must then fail).
SABOTAGE = {
    "offsets": (
        "src/sinks/bigquery/append.c",
        "if (own_stream)\n\t{\n\t\tint start",
        "if (false)\n\t{\n\t\tint start",
        "reply_is_lost",
    ),
    "journal": (
        "src/delivery/append.c",
        "\tif (count <= 1)\n",
        "\tstream_set(writer, NULL);\n\tif (true)\n",
        "landed_before_a_crash",
    ),
    "sequence numbers": (
        "src/sinks/bigquery/encode.c",
        "wire_write_bytes(out, number + 1, bytes_make(text, to - text));",
        "",
        "late_upsert",
    ),
    "fences": ("src/sinks/datastore/fence.c", "if (!lease->advancing)", "if (false)", "fenced_out"),
    "per-key order": (
        "src/delivery/pump.c",
        " || batch->follows >= oldest->number",
        "",
        "keep_their_order and not bigquery",
    ),
    "wait after doubt": (
        "src/delivery/pump.c",
        "(int64) timeout + Max(timeout / 10, 250)",
        "0 * timeout",
        "waits_out",
    ),
    "durable rounds": (
        "src/fdw/rounds.c",
        'CRASH_POINT("before_round");\n\tworker_commit(true);',
        "worker_commit(false);",
        "asynchronous_commit_is_flushed",
    ),
    "flushed reads": (
        "src/delivery/worker.c",
        "XLogFlush(read_up_to);",
        "",
        "read_from_its_table",
    ),
}


@pytest.mark.soak
@pytest.mark.parametrize("safeguard", SABOTAGE)
def test_switching_a_safeguard_off_shows(safeguard, tmp_path):
    path, text, replacement, tests = SABOTAGE[safeguard]
    copy = tmp_path / "checkout"
    shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".git", "sanitizers", "lint"))
    source = (copy / path).read_text()
    assert source.count(text) == 1
    (copy / path).write_text(source.replace(text, replacement))

    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "PYTHONPATH"))}
    command = [copy / "test/sandbox", "--variant", "crash-points", "pytest", "--show-capture=no"]
    run = subprocess.run(
        [*command, "test/test_safeguards.py", "-k", tests],
        cwd=copy,
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
    )
    print(run.stdout)
    shutil.rmtree(copy)
    assert run.returncode == pytest.ExitCode.TESTS_FAILED
    assert "AssertionError: wrong rows" in run.stdout
