"""Subscriptions under load, and at the sizes that are promised."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from harness import wait_until
from subscribing import Subscription, each_service

SOAK = pytest.mark.soak
# AddressSanitizer holds back 256 MB of freed memory, and has its shadow besides.
SANITIZER_MB = 300 if os.getenv("SANDBOX_VARIANT") == "sanitizers" else 0
MEMORY_LIMIT_MB = 150
MIGRATIONS = [
    "ALTER TABLE pgbench_accounts ADD note text DEFAULT 'none'",
    "VACUUM FULL pgbench_accounts",
    "ALTER TABLE pgbench_tellers RENAME filler TO padding",
    "ALTER TABLE pgbench_branches ALTER bbalance TYPE bigint",
    "ALTER TABLE pgbench_accounts DROP filler",
]


def peak_megabytes(pid):
    """Of memory that is the process's own."""
    status = Path(f"/proc/{pid}/status").read_text()
    sizes = {name: int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", status)}
    return (sizes["VmHWM"] - sizes["RssShmem"] - sizes["RssFile"]) / 1024 - SANITIZER_MB


def differences(subscription):
    return [row for row in subscription.call("verify") if row["sample_keys"]]


class Pgbench:
    """Runs until it is stopped or the server goes."""

    def __init__(self, db, accounts):
        script = f"""\\set aid random(1, {accounts})
            \\set tid random(1, 10)
            \\set delta random(-5000, 5000)
            BEGIN;
            UPDATE pgbench_accounts SET abalance = abalance + :delta WHERE aid = :aid;
            UPDATE pgbench_tellers SET tbalance = tbalance + :delta WHERE tid = :tid;
            UPDATE pgbench_branches SET bbalance = bbalance + :delta;
            INSERT INTO pgbench_history (tid, bid, aid, delta, mtime)
                VALUES (:tid, 1, :aid, :delta, now());
            END;
            DELETE FROM pgbench_accounts WHERE aid = :aid + 1 AND :delta > 4000;"""
        self.db = db
        self.command = ["pgbench", "-n", "-c2", "-R50", "-T3600", db.name]
        self.command += ["-f", str(db.cluster.file(db.name + ".sql", script))]
        self.process = None

    def start(self):
        self.stop()
        self.process = subprocess.Popen(
            self.command, env=os.environ, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    def await_transactions(self, count):
        query = "SELECT count(*) FROM pgbench_history"
        goal = self.db.value(query) + count
        wait_until(lambda: self.db.value(query) >= goal)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()


@pytest.mark.parametrize("accounts", [1000, pytest.param(50_000, marks=SOAK)])
@each_service("bigquery")
def test_pgbench_through_the_copy_a_crash_and_migrations(db, service, accounts):
    subprocess.run(["pgbench", "-iq", "-Idtp", db.name], check=True, stderr=subprocess.DEVNULL)
    db.execute(f"""INSERT INTO pgbench_accounts SELECT g, 1, 0, ''
                       FROM generate_series(1, {accounts}) g;
                   INSERT INTO pgbench_tellers SELECT g, 1, 0, 'x' FROM generate_series(1, 10) g;
                   INSERT INTO pgbench_branches VALUES (1, 0)""")
    # BigQuery gets the history as an appended table.
    if service.name != "bigquery":
        db.execute("ALTER TABLE pgbench_history ADD id bigserial PRIMARY KEY")
    pgbench = Pgbench(db, accounts)
    try:
        pgbench.start()
        pgbench.await_transactions(10)
        subscription = Subscription(
            db, service, options={"on_drop_column": "drop"}, server_options={"max_in_flight": 2}
        )
        wait_until(lambda: subscription.status("rows_sent") > 0)
        db.cluster.crash()
        pgbench.start()
        for migration in MIGRATIONS:
            pgbench.await_transactions(accounts // 100)
            db.execute(migration)
        assert differences(subscription) == []
        assert pgbench.process.poll() is None
    finally:
        pgbench.stop()
    wait_until(
        lambda: not db.rows("SELECT FROM pg_stat_activity WHERE application_name = 'pgbench'")
    )
    assert differences(subscription) == []
    assert subscription.check() > accounts


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("bigquery", 100),
        *(pytest.param(n, 1000, marks=SOAK) for n in ("bigquery", "bigtable", "datastore")),
    ],
)
def test_many_tables(db, name, count, request):
    service = request.getfixturevalue(name)
    db.execute(
        ";".join(
            f"CREATE TABLE t{i} (id int PRIMARY KEY, v text); INSERT INTO t{i} VALUES (1)"
            for i in range(count)
        )
    )
    subscription = Subscription(db, service).wait()
    for _ in range(2):
        db.execute(";".join(f"UPDATE t{i} SET id = id + 1, v = 'table {i}'" for i in range(count)))
    assert subscription.check() == count
    assert peak_megabytes(subscription.status("pid")) < MEMORY_LIMIT_MB
    if name == "bigquery":
        # 32 that are sending and 32 idle ones, and some whose end the service has yet to see.
        calls = service.faults().calls("AppendRows")
        assert max(call["open_connections"] for call in calls) < 90
        assert len({call["connection"] for call in calls}) < 100


@pytest.mark.parametrize("rows", [10, pytest.param(2000, marks=SOAK)])
@each_service("bigtable")
def test_a_thousand_columns(db, service, rows):
    columns = ", ".join(f"c{i} int DEFAULT {i}" for i in range(999))
    db.execute(
        f"CREATE TABLE t (id int PRIMARY KEY, {columns});"
        f"INSERT INTO t SELECT generate_series(1, {rows})"
    )
    subscription = Subscription(db, service).wait()
    db.execute("UPDATE t SET c998 = id WHERE id % 2 = 0")
    assert subscription.check() == rows
    assert differences(subscription) == []
    assert peak_megabytes(subscription.status("pid")) < MEMORY_LIMIT_MB


@SOAK
def test_a_copy_resumes_at_its_last_range(db, bigtable):
    rows = 300_000
    db.execute(
        f"CREATE TABLE t (id int PRIMARY KEY, v text);"
        f"INSERT INTO t SELECT g, md5(g::text) FROM generate_series(1, {rows}) g"
    )
    db.execute("ANALYZE t")
    subscription = Subscription(db, bigtable)
    wait_until(lambda: subscription.status("rows_copied") > rows / 3, 240)
    assert subscription.status("rows_estimated") == rows
    db.execute("UPDATE t SET v = 'changed' WHERE id % 1000 = 1; DELETE FROM t WHERE id % 1000 = 2")
    db.cluster.crash()
    assert rows / 3 < subscription.status("rows_copied") < rows
    assert subscription.check() == rows - 300
    assert subscription.status("rows_sent") < rows * 1.2
