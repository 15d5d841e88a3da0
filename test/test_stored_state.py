"""What any release stored opens in this one. test/fixtures/generate.py writes the fixtures."""

import json
import re

import pytest

from harness import CHECKOUT
from harness.database import Database
from lifecycle import Shop
from mirror import assert_mirrored

FIXTURES = sorted(CHECKOUT.glob("test/fixtures/state-*.sql"))
HEADING = re.compile(r"-- What gcsink (\S+) stored in database (\d+), up to transaction (\d+)\.")


def test_the_packages_have_the_version_of_the_extension():
    version = re.search(r"default_version = '(.*)'", (CHECKOUT / "gcsink.control").read_text())[1]
    meta = json.loads((CHECKOUT / "META.json").read_text())
    assert meta["version"] == meta["provides"]["gcsink"]["version"]
    assert meta["version"].startswith(f"{version}.")
    assert (CHECKOUT / "debian/changelog").read_text().startswith(f"gcsink ({meta['version']})")


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.stem)
def test_pending_writes_and_subscriptions_are_taken_up(fixture, new_cluster, new_db):
    script = fixture.read_text()
    version, oid, last_xid = HEADING.match(script).groups()
    shop = Shop(fixture.stem.replace(".", "-"))

    # The remote tables were there when the writes were stored. A first write makes them.
    scratch = new_db()
    shop.create(scratch)
    with scratch.connection.transaction(force_rollback=True):
        shop.write(scratch, 9)

    cluster = new_cluster(fsync="off")
    db = Database.create(cluster, "old", f"OID {oid}", extension=False)
    db.execute(f"CREATE EXTENSION gcsink VERSION '{version}'")
    while db.value("SELECT txid_current()") <= int(last_xid):
        pass
    shop.create_servers(db)
    db.create_server(shop.datastore, "s")
    db.psql(script)
    db.execute("ALTER EXTENSION gcsink UPDATE")
    assert db.value("SELECT sum(pending_rows) FROM gcsink.destinations") == 12

    shop.deliver(db)
    shop.assert_holds(1, 2, 3)

    assert db.rows("SELECT state, options ->> 'batch_size' FROM gcsink.subscriptions") == [
        ("lost", "7")
    ]
    db.execute("SELECT gcsink.resync('s')")
    assert db.value("SELECT gcsink.wait_for_delivery('s', '2 min')")
    assert assert_mirrored(db, shop.datastore, "orders", table_name="sales") == 2
