"""pg_upgrade from the sandbox's PostgreSQL to that of NEW_PG_CONFIG. See "make test-upgrade"."""

import os
import shutil
from pathlib import Path

import pytest

from harness import installation, wait_until
from harness.cluster import Cluster
from harness.database import Database
from lifecycle import Shop
from subscribing import Subscription


# This includes a build for the new version.
@pytest.mark.timeout(1800)
def test_pending_writes_survive_pg_upgrade(new_cluster, monkeypatch, request):
    old_programs = Path(shutil.which("pg_ctl")).parent
    old = new_cluster(fsync="off")
    db = Database.create(old, "shop")
    old_version = db.connection.info.server_version
    # From 17 on, pg_upgrade refuses a slot with WAL to decode, and recording progress writes some.
    carries_slots = old_version >= 170000
    shop = Shop().create(db)
    db.execute("CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1), (2)")
    subscription = Subscription(db, shop.bigquery, "TABLE orders").wait()
    shop.write(db, 1)
    shop.deliver(db)

    with shop.outage():
        shop.write(db, 2, 3)
        shop.wait_until_retrying(db)
        shop.write(db, 4)
        db.execute("UPDATE orders SET id = 3 WHERE id = 2")
        if carries_slots:
            subscription.call("pause_subscription", release_slot=True)
        old.stop()

    monkeypatch.setenv("PG_CONFIG", os.environ["NEW_PG_CONFIG"])
    programs = installation.stage(Path(os.environ["SANDBOX_DIR"], "new"), "crash-points")
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    new = Cluster.create(fsync="off")
    request.addfinalizer(new.destroy)
    # They are the default from 18 on, and the two clusters must agree.
    new.run("pg_checksums", "--disable", "--no-sync")
    try:
        new.run(
            "pg_upgrade",
            "--no-sync",
            *("--old-bindir", old_programs, "--old-datadir", old.data),
            *("--new-bindir", programs, "--new-datadir", new.data),
        )
    finally:
        for log in new.data.glob("pg_upgrade_output.d/*/log/*.log"):
            print(f"{log.name} ends:\n{log.read_text()[-1500:]}")
    shop.assert_holds(1)

    db.cluster = new.start()
    assert db.connection.info.server_version // 10000 > old_version // 10000
    wait_until(lambda: db.value("SELECT sum(pending_rows) = 0 FROM gcsink.destinations"))
    shop.write(db, 5)
    shop.deliver(db)
    shop.assert_holds(1, 2, 3, 4, 5)

    if carries_slots:
        subscription.call("resume_subscription")
    assert subscription.status() == "lost"
    subscription.call("resync")
    assert subscription.check("orders") == 2
