"""Calls that wait for each other, which are what a distant service makes slow."""

import pytest

from harness import wait_until
from subscribing import Subscription

LOOKING = {"tables.get", "tables.insert", "jobs.query", "jobs.insert", "CreateReadSession"}
LOOKING |= {"GetTable", "CreateTable", "ReadRows", "RunQuery", "Lookup"}

NEW_TABLE = {
    # The first read cannot tell a missing table from a missing family.
    "bigtable": ["CreateTable", "GetTable", "ReadRows", "ReadRows"],
    "datastore": ["RunQuery"],
    "bigquery": ["tables.get", "tables.insert"],
}
EMPTY_TABLE = {
    "bigtable": ["GetTable", "ReadRows"],
    "datastore": ["RunQuery"],
    "bigquery": ["jobs.query", "tables.get"],
}


def calls_for_copy(db, service, name, options):
    subscription = Subscription(db, service, "TABLE t", options, name=name, enabled=False)
    before = len(service.faults().calls())
    subscription.call("resume_subscription")
    subscription.wait()
    methods = [call["method"] for call in service.faults().calls()[before:]]
    subscription.call("drop_subscription")
    return sorted(method for method in methods if method in LOOKING)


def test_a_copy_looks_at_its_destination_once(db, service):
    if service.name == "bigquery":
        service.create_dataset()
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    assert calls_for_copy(db, service, "first", {}) == NEW_TABLE[service.name]
    db.execute("INSERT INTO t VALUES (1)")
    assert calls_for_copy(db, service, "second", {}) == EMPTY_TABLE[service.name]
    assert len(service.rows("t")) == 1


def test_so_does_a_copy_that_appends(db, bigquery):
    bigquery.create_dataset()
    db.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    assert calls_for_copy(db, bigquery, "s", {"write_mode": "history"}) == NEW_TABLE["bigquery"]
    assert len(bigquery.rows("t")) == 1


def test_bigtable_is_asked_for_rows_and_families_at_once(db, bigtable):
    db.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    subscription = Subscription(
        db, bigtable, "TABLE t", server_options={"request_timeout": "1h"}, enabled=False
    )
    with bigtable.faults() as faults:
        faults.add("hang", "ReadRows")
        before = len(faults.calls("GetTable"))
        subscription.call("resume_subscription")
        wait_until(lambda: len(faults.calls("GetTable")) > before)
        assert faults.calls("CreateTable") == []
    assert subscription.check("t") == 1


@pytest.mark.parametrize(("limit", "method"), [(100, "jobs.query"), (101, "jobs.insert")])
def test_a_few_rows_come_with_the_reply_to_their_query(db, bigquery, limit, method):
    db.execute(
        f"""CREATE FOREIGN TABLE t (id int) SERVER {db.create_server(bigquery)}
                OPTIONS (key_columns 'id');
            INSERT INTO t SELECT generate_series(1, 200)"""
    )
    before = len(bigquery.faults().calls())
    rows = db.rows(f"SELECT id FROM t ORDER BY id DESC LIMIT {limit}")
    assert rows == [(200 - n,) for n in range(limit)]
    methods = [call["method"] for call in bigquery.faults().calls()[before:]]
    assert method in methods and ("ReadRows" in methods) == (limit > 100)
