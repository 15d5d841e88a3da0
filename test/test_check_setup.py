"""gcsink.check_setup() names each thing that is wrong, with its fix."""

import pytest

from harness.database import Database
from harness.services import BigQuery, unique_name
from secured.fixtures import assert_no_secrets, create_table, failure
from secured.front import create_mapping


def failures(db):
    rows = db.execute("SELECT check_name, ok, detail, fix FROM gcsink.check_setup()").fetchall()
    assert all(detail and ok == (fix is None) for _, ok, detail, fix in rows), rows
    return {name: f"{detail} {fix}" for name, ok, detail, fix in rows if not ok}


def test_an_emulator_passes_and_nothing_is_written(db, service):
    db.create_server(service, "s")
    assert failures(db) == {}
    query = "SELECT check_name FROM gcsink.check_setup('s') WHERE server = 's'"
    assert {("credentials",), ("reachability",)} <= set(db.rows(query))
    if service.name == "datastore":
        assert service.rows("gcsink_check_setup") == []


def test_settings(new_cluster):
    cluster = new_cluster(
        shared_preload_libraries="",
        wal_level="replica",
        max_worker_processes=3,
        max_replication_slots=0,
    )
    db = Database.create(cluster, "unready")
    found = failures(db)
    assert set(found) == {"shared_preload_libraries", "wal_level", "workers", "replication slots"}
    assert found["workers"].startswith("2 of 3")
    db.close()


def test_a_subscription_wants_a_limit_on_wal(db, datastore):
    db.create_server(datastore, "s")
    db.execute("CREATE PUBLICATION p; SELECT gcsink.create_subscription('sub', 'p', 's')")
    assert "max_slot_wal_keep_size" in failures(db)["WAL limit"]


def test_credentials_and_reachability(db, front, service):
    front.create_server(db, service)
    assert "CREATE USER MAPPING" in failures(db)["credentials"]
    create_mapping(db, front.issuer.login() | {"refresh_token": "revoked"})
    found = failures(db)
    assert "invalid_grant" in found["credentials"]
    assert_no_secrets(front, repr(found))
    db.execute("DROP USER MAPPING FOR CURRENT_USER SERVER s")
    create_mapping(db, front.issuer.login())
    assert failures(db) == {}
    db.execute("ALTER SERVER s OPTIONS (SET endpoint '127.0.0.1:1')")
    assert "127.0.0.1:1" in failures(db)["reachability"]
    db.execute("ALTER SERVER s OPTIONS (DROP project_id)")
    assert "project_id" in failures(db)["options"]


@pytest.mark.parametrize(
    ("name", "denied", "check", "role"),
    [
        ("bigtable", "bigtable.tables.mutateRows", "rights", "bigtable.user"),
        ("bigtable", "bigtable.tables.create", "rights to create", "bigtable.admin"),
        ("bigquery", "bigquery.tables.updateData", "rights", "bigquery.dataEditor"),
        ("bigquery", "bigquery.jobs.create", "rights to query", "bigquery.jobUser"),
        ("bigquery", "bigquery.readsessions.create", "rights to read", "bigquery.readSessionUser"),
        ("datastore", "Commit", "rights", "datastore.user"),
    ],
)
def test_missing_rights(request, db, front, name, denied, check, role):
    front.create_server(db, request.getfixturevalue(name))
    create_mapping(db, front.issuer.login())
    create_table(db)
    db.execute("INSERT INTO t VALUES (1, 'v')")
    front.denied.add(denied)
    found = failures(db)
    assert list(found) == [check] and f"roles/{role}" in found[check]


def test_the_buckets_of_tables_and_subscriptions(db, front, bigquery):
    own, subscribed = unique_name("own-"), unique_name("subscribed-")
    front.create_server(db, bigquery, write_mode="load")
    create_mapping(db, front.issuer.login())
    db.execute(f"CREATE FOREIGN TABLE t (n int) SERVER s OPTIONS (gcs_bucket '{own}')")
    db.execute("CREATE PUBLICATION p; SELECT gcsink.create_subscription('sub', 'p', 's')")
    db.execute(f"""SELECT gcsink.alter_subscription('sub', '{{"gcs_bucket": "{subscribed}"}}')""")
    assert "create_bucket" in failures(db)[f"bucket {subscribed}"]
    db.execute("SELECT gcsink.drop_subscription('sub')")
    assert list(failures(db)) == [f"bucket {own}"]

    db.execute("ALTER FOREIGN TABLE t OPTIONS (create_bucket 'true')")
    assert failures(db) == {}
    db.execute("INSERT INTO t VALUES (1)")
    assert db.rows("SELECT * FROM t") == [(1,)] and bigquery.rows("t") == [{"n": 1}]
    assert failures(db) == {}
    front.denied.add("storage.objects.delete")
    assert "lacks storage.objects.delete. Grant" in failures(db)[f"bucket {own}"]


def test_defaults_for_tables_do_not_fail_the_check(db, service):
    defaults = {
        "bigtable": {"version_column": "at"},
        "bigquery": {"write_mode": "history", "cluster_by": "at"},
        "datastore": {"ancestor_columns": "Account:account", "indexed_columns": "at"}
        | {"index_strategy": "custom"},
    }
    db.create_server(service, "s", **defaults[service.name])
    assert failures(db) == {}


def test_multi_cluster_routing(db, front, bigtable):
    front.create_server(db, bigtable, app_profile_id="multi")
    create_mapping(db, front.issuer.login())
    assert "single-cluster" in failures(db)["routing"]


def test_only_servers_that_the_caller_may_use_are_checked(db, new_role):
    db.create_server(BigQuery(unique_name("strict-")), "s", location=None)
    assert "Create the dataset" in failures(db)["dataset"]
    monitor = new_role("IN ROLE gcsink_monitor")
    assert failures(monitor) == {}
    assert failure(monitor, "SELECT gcsink.check_setup('s')").startswith("42501")
    assert failure(db, "SELECT gcsink.check_setup('missing')").startswith("42704")
