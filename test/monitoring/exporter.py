"""docs/monitoring under the real postgres_exporter and promtool. See "make test-monitoring"."""

import os
import re
import subprocess
from pathlib import Path
from urllib.request import urlopen

import pytest

from harness import CHECKOUT, wait_until
from harness.processes import reserve_port
from harness.services import unique_name
from subscribing import Subscription

MONITORING = CHECKOUT / "docs/monitoring"
ALERTS = (MONITORING / "alerts.yml").read_text()


@pytest.fixture
def scrape(db):
    """Runs the exporter as a role with gcsink_monitor alone. Each metric has one series here."""
    role = unique_name("exporter_")
    db.execute(f"CREATE ROLE {role} LOGIN IN ROLE gcsink_monitor")
    source = f"host={db.cluster.folder} port={db.cluster.port} dbname={db.name} user={role}"
    address = f"127.0.0.1:{reserve_port()}"
    command = [
        "prometheus-postgres-exporter",
        "--disable-default-metrics",
        "--disable-settings-metrics",
        f"--web.listen-address={address}",
        f"--extend.query-path={MONITORING / 'queries.yml'}",
    ]

    def scrape():
        try:
            with urlopen(f"http://{address}/metrics") as reply:
                text = reply.read().decode()
        except OSError:
            assert exporter.poll() is None
            return {}
        assert "\npg_exporter_last_scrape_error 0\n" in text
        return {m[1]: float(m[2]) for m in re.finditer(r"^gcsink_(\w+){.*} (\S+)$", text, re.M)}

    with subprocess.Popen(command, env=os.environ | {"DATA_SOURCE_NAME": source}) as exporter:
        yield scrape
        exporter.terminate()


def test_metrics_follow_an_outage(db, datastore, scrape):
    def wait_for(**wanted):
        seen = {}

        def holds():
            seen.update(scrape())
            return all(name in seen and test(seen[name]) for name, test in wanted.items())

        try:
            wait_until(holds)
        except TimeoutError:
            pytest.fail(f"the metrics stayed at {seen}")
        return seen

    def both(**wanted):
        kinds = ("subscription", "destination")
        return {f"{kind}_{name}": test for kind in kinds for name, test in wanted.items()}

    db.execute("CREATE TABLE t (id int PRIMARY KEY, v text)")
    subscription = Subscription(db, datastore, "TABLE t").wait()
    db.execute("CREATE FOREIGN TABLE ft (id int) SERVER s OPTIONS (key_columns 'id')")
    db.execute("INSERT INTO t VALUES (1), (2); INSERT INTO ft VALUES (1), (2)")
    metrics = wait_for(**both(rows_sent_total=lambda n: n == 2, lag_seconds=lambda n: n == 0))
    assert set(re.findall(r"gcsink_(\w+)", ALERTS)) <= set(metrics)
    assert metrics["destination_max_backlog_bytes"] == 2**30
    assert metrics["subscription_unattended"] == 0

    datastore.faults().add("refuse")
    db.execute("SET gcsink.synchronous_commit = off")
    db.execute("INSERT INTO t VALUES (3); INSERT INTO ft VALUES (3)")
    during = wait_for(**both(retrying=bool, lag_seconds=lambda n: n > 0))
    assert during["destination_pending_rows"] == 1
    assert during["subscription_lag_bytes"] > 0
    assert during["subscription_wal_retained_bytes"] > 0

    datastore.faults().clear()
    db.execute("INSERT INTO t VALUES (4, repeat('x', 2000000))")
    recovered = both(
        retrying=lambda n: n == 0, rows_sent_total=lambda n: n == 3, retries_total=bool
    )
    wait_for(**recovered, subscription_rejected_rows=lambda n: n == 1)

    # The counters are cumulative, across a crash too.
    subscription.wait()
    db.cluster.crash()
    assert db.value("SELECT rows_sent FROM gcsink.destinations") == 3
    assert subscription.status("rows_sent") == 3


def test_a_subscription_without_a_sender_shows(db, datastore, scrape, request):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    Subscription(db, datastore, "TABLE t").wait()

    def restart(libraries):
        db.cluster.configure(shared_preload_libraries=libraries)
        db.cluster.restart()

    request.addfinalizer(lambda: restart("gcsink"))
    restart("")
    assert wait_until(scrape)["subscription_unattended"] == 1


def test_alert_rules():
    cases = Path(__file__).with_name("alerts_test.yml")
    subprocess.run(["promtool", "test", "rules", cases], check=True)
    alerts = set(re.findall(r"alert: (\w+)", ALERTS))
    assert alerts == set(re.findall(r"alertname: (\w+)", cases.read_text()))


def test_each_alert_names_a_section_of_the_runbook():
    sections = re.findall(r"^## (.*)", (CHECKOUT / "docs/runbook.md").read_text(), re.M)
    assert set(re.findall(r"runbook: (.*)}", ALERTS)) <= set(sections)
