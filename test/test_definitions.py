"""A foreign table is checked as a whole by the statement that defines it."""

import os
import subprocess

import psycopg
import pytest
from psycopg import errors

from harness import wait_until
from subscribing import Subscription

FIXED = "OPTIONS (key_columns 'a, b', rowkey_format 'fixed')"

CONTRADICTIONS = {
    "bigtable": [
        ("", "key_columns 'a', version_column 'b'", "must be of type bigint"),
        ("", "key_columns 'a', version_unit 'ms'", 'needs option "version_column"'),
        ("", "key_columns 'a, b', rowkey_format 'fixed'", '"width"'),
        ("OPTIONS (width '3')", "key_columns 'a'", "only for the key columns of fixed"),
        ("OPTIONS (storage 'text')", "key_columns 'b', layout 'seatunnel'", "used together"),
        ("", "key_columns 'c'", "is not a column"),
    ],
    "bigquery": [
        ("", "partition_by 'b'", "date or timestamp"),
        ("", "partition_expiration '1d'", 'needs option "partition_by"'),
        ("", "cluster_by 'c'", "is not a column"),
        ("", "write_mode 'history'", "only for subscriptions"),
        ("", "write_mode 'load', gcs_folder 'f'", 'needs option "gcs_bucket"'),
        ("OPTIONS (remote_type 'INT64')", "create_table 'true'", "cannot have BigQuery type"),
    ],
    "datastore": [
        ("", "key_columns 'a', key_type 'auto'", "type bigint"),
        ("", "key_columns 'b', key_type 'literal'", "type text"),
        ("", "key_columns 'a', index_strategy 'custom'", '"indexed_columns"'),
        ("", "key_columns 'a', ancestor_columns 'Shop:c'", "which it lacks"),
    ],
}


@pytest.fixture
def warnings(db):
    found = []
    db.connection.add_notice_handler(
        lambda notice: notice.severity == "WARNING" and found.append(notice.message_primary)
    )
    return found


def test_contradictions_fail_the_ddl_without_a_user_mapping_or_a_project(db, service):
    db.create_server(service, project_id=None, emulator_host=None, emulator_url=None, batch_size=1)
    for column, options, words in CONTRADICTIONS[service.name]:
        with pytest.raises(psycopg.Error, match=words):
            db.execute(
                f"CREATE FOREIGN TABLE t (a text {column}, b int)"
                f" SERVER {service.name} OPTIONS ({options})"
            )


def test_an_alter_cannot_break_a_table_but_may_mend_one_in_steps(db, bigtable, warnings):
    db.create_server(bigtable)
    db.execute(
        "CREATE FOREIGN TABLE t (a text, b int, v bigint) SERVER bigtable"
        " OPTIONS (key_columns 'a, b', version_column 'v')"
    )
    for action in ["ALTER v TYPE int", "DROP b", "OPTIONS (rowkey_format 'fixed')"]:
        with pytest.raises(psycopg.Error, match='table "t"'):
            db.execute(f"ALTER TABLE t {action}")
    db.execute("ALTER TABLE t OPTIONS (rowkey_format 'fixed'), ALTER a OPTIONS (width '2')")
    db.execute("ALTER TABLE t RENAME a TO c; ALTER TABLE t RENAME v TO w")
    db.execute("ALTER TABLE t OPTIONS (SET key_columns 'c, b')")
    db.execute("ALTER TABLE t OPTIONS (SET version_column 'w')")
    assert warnings == ['version column "v" is not a column of table "t"']
    db.execute("INSERT INTO t VALUES ('x', 1, 1000)")
    assert list(bigtable.rows("t")) == [b"x\0\0\0\0\1"]


def test_a_key_and_a_partitions_widths_may_follow(db, bigtable, warnings):
    db.create_server(bigtable)
    db.execute("CREATE FOREIGN TABLE t (a text, b int) SERVER bigtable")
    db.execute("ALTER FOREIGN TABLE t OPTIONS (key_columns 'a')")
    db.execute(f"CREATE FOREIGN TABLE IF NOT EXISTS t (a text, b int) SERVER bigtable {FIXED}")
    assert warnings == []
    db.execute("CREATE TABLE whole (a text, b int) PARTITION BY LIST (b)")
    db.execute(f"CREATE FOREIGN TABLE part PARTITION OF whole DEFAULT SERVER bigtable {FIXED}")
    assert len(warnings) == 1
    db.execute("ALTER FOREIGN TABLE part ALTER a OPTIONS (width '2')")
    db.execute("INSERT INTO whole VALUES ('x', 1)")
    assert list(bigtable.rows("part")) == [b"x\0\0\0\0\1"]


def test_a_dump_restores_a_table_whose_widths_come_later(db, new_db, bigtable):
    db.create_server(bigtable)
    db.execute(
        f"CREATE FOREIGN TABLE t (a text OPTIONS (width '2'), b int) SERVER bigtable {FIXED}"
    )
    db.execute("INSERT INTO t VALUES ('x', 1)")
    dump = subprocess.check_output(
        ["pg_dump", db.name], env=os.environ | db.cluster.variables(), text=True
    )
    restored = new_db(extension=False)
    restored.psql(dump)
    assert restored.rows("TABLE t") == [("x", 1)]


def test_a_servers_layout_need_not_suit_every_table(db, bigquery):
    db.create_server(bigquery, partition_by="at")
    db.execute("CREATE FOREIGN TABLE t (id int) SERVER bigquery")
    with pytest.raises(errors.UndefinedColumn):
        db.execute("INSERT INTO t VALUES (1)")


def test_a_subscription_checks_the_layout_of_new_tables(db, bigquery):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    with pytest.raises(errors.InvalidTableDefinition, match="date or timestamp"):
        Subscription(db, bigquery, "TABLE t", {"partition_by": "id"})


def test_a_change_of_storage_warns_on_a_foreign_table(db, bigtable, warnings):
    db.create_server(bigtable, key_columns="id")
    db.execute("CREATE FOREIGN TABLE t (id int, n int) SERVER bigtable")
    db.execute("ALTER FOREIGN TABLE t OPTIONS (storage 'binary')")
    assert warnings == []
    db.execute("ALTER FOREIGN TABLE t OPTIONS (SET storage 'text')")
    db.execute("ALTER FOREIGN TABLE t ALTER n OPTIONS (storage 'binary')")
    assert ["does not convert" in each for each in warnings] == [True, True]


def test_a_change_of_storage_has_a_subscription_copy_again(db, bigtable):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1234)")
    subscription = Subscription(db, bigtable, "TABLE t").wait()
    db.execute("ALTER SERVER s OPTIONS (storage 'text')")
    wait_until(lambda: bigtable.rows("t") == {b"1": {"cf:n": b"1234"}})
    subscription.set_table_options("t", columns={"n": {"storage": "binary"}})
    subscription.wait()
    assert bigtable.rows("t") == {b"1": {"cf:n": (1234).to_bytes(4)}}
