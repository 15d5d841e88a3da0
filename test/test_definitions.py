"""A foreign table is checked as a whole by the statement that defines it."""

import os
import subprocess

import psycopg
import pytest
from psycopg import errors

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
    return db.collect_warnings()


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
    db.execute("SET check_function_bodies = off")
    db.execute("ALTER TABLE t OPTIONS (SET key_columns 'c, b', SET version_column 'w')")
    db.execute("RESET check_function_bodies")
    db.execute("ALTER TABLE t OPTIONS (SET key_columns 'a, b')")
    db.execute("ALTER TABLE t OPTIONS (SET version_column 'v')")
    assert warnings == ['version column "w" is not a column of table "t"']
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


@pytest.mark.parametrize("jobs", [0, 2])
def test_a_dump_restores_a_table_whose_widths_come_later(db, new_db, bigtable, tmp_path, jobs):
    db.create_server(bigtable)
    db.execute(
        f"CREATE FOREIGN TABLE t (a text OPTIONS (width '2'), b int) SERVER bigtable {FIXED}"
    )
    db.execute("INSERT INTO t VALUES ('x', 1)")
    restored = new_db(extension=False)

    def run(*command):
        return subprocess.check_output(command, env=os.environ | db.cluster.variables(), text=True)

    if jobs:
        run("pg_dump", "-Fc", "-f", tmp_path / "dump", db.name)
        run("pg_restore", f"-j{jobs}", "-d", restored.name, tmp_path / "dump")
    else:
        restored.psql(run("pg_dump", db.name))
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
    subscription.wait()
    assert bigtable.rows("t") == {b"1": {"cf:n": b"1234"}}
    subscription.set_table_options("t", columns={"n": {"storage": "binary"}})
    subscription.wait()
    assert bigtable.rows("t") == {b"1": {"cf:n": (1234).to_bytes(4)}}


def test_an_import_goes_on_past_a_table_that_a_servers_default_does_not_suit(
    db, bigquery, warnings
):
    bigquery.create_dataset()
    for name, column in [("fit", "id"), ("unfit", "n")]:
        bigquery.query(f"CREATE TABLE `{bigquery.table_id(name)}` ({column} INT64)")
    db.create_server(bigquery, key_columns="id")
    db.execute(f'IMPORT FOREIGN SCHEMA "{bigquery.dataset}" FROM SERVER bigquery INTO public')
    assert warnings == ['key column "id" is not a column of table "unfit"']
    assert db.rows("TABLE fit") == []


def test_other_wrappers_and_databases_are_left_alone(new_db):
    db = new_db(extension=False)
    db.execute("CREATE FOREIGN DATA WRAPPER w; CREATE SERVER s FOREIGN DATA WRAPPER w")
    db.execute("CREATE FOREIGN TABLE t (a int) SERVER s OPTIONS (key_columns 'a')")
    db.execute("ALTER TABLE t RENAME a TO b; ALTER TABLE t ADD c int")
    db.execute("ALTER TABLE IF EXISTS u RENAME a TO b; ALTER TABLE IF EXISTS u ADD c int")
    assert db.value("SELECT ftoptions FROM pg_foreign_table") == ["key_columns=a"]


def test_a_foreign_tables_options_follow_renamed_columns(db, datastore, warnings):
    db.create_server(datastore)
    db.execute("CREATE TABLE whole (shop int, id int, a int, b int) PARTITION BY LIST (shop)")
    db.execute(
        "CREATE FOREIGN TABLE t PARTITION OF whole DEFAULT SERVER datastore OPTIONS ("
        """ "Key_Columns" 'id', ancestor_columns 'Shop:shop', index_strategy 'custom',"""
        " indexed_columns 'a')"
    )
    db.execute("""ALTER TABLE whole RENAME shop TO "Sh,o'p"; ALTER TABLE whole RENAME id TO n""")
    db.execute("ALTER TABLE whole RENAME a TO c; ALTER TABLE whole RENAME b TO a")
    db.execute("INSERT INTO whole VALUES (7, 1, 2, 3)")
    [entity] = datastore.rows("t")
    assert entity.key.flat_path == ("Shop", 7, "t", 1)
    assert (dict(entity), entity.exclude_from_indexes) == ({"c": 2, "a": 3}, {"a"})
    assert warnings == []


def test_renaming_a_column_that_the_server_names_warns(db, bigtable, warnings):
    db.create_server(bigtable, key_columns="id")
    db.execute("CREATE FOREIGN TABLE t (id int) SERVER bigtable")
    db.execute("ALTER FOREIGN TABLE t RENAME id TO n")
    assert warnings == ['key column "id" is not a column of table "t"']


def test_a_subscription_follows_a_renamed_version_column(db, bigtable):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v bigint, n text, lsn text)")
    subscription = Subscription(db, bigtable, "TABLE t", server_options={"version_column": "v"})
    subscription.alter(metadata_columns="lsn")
    subscription.wait()
    db.execute("INSERT INTO t VALUES (1, 1000, 'x')")
    db.execute("ALTER TABLE t RENAME v TO w; ALTER TABLE t RENAME lsn TO other")
    db.execute("INSERT INTO t VALUES (2, 2000, 'y')")
    subscription.wait()
    rows = list(bigtable.table("t").read_rows())
    assert [set(row.cells["cf"]) for row in rows] == [{b"n", b"_gcsink_lsn"}] * 2
    assert [row.cells["cf"][b"n"][0].timestamp_micros for row in rows] == [1000, 2000]


def test_a_subscription_follows_renamed_ancestor_and_indexed_columns(db, datastore):
    db.execute("CREATE TABLE t (shop int, id int, a int, b int, PRIMARY KEY (shop, id))")
    options = {"ancestor_columns": "Shop:shop", "index_strategy": "custom", "indexed_columns": "a"}
    subscription = Subscription(db, datastore, "TABLE t", options).wait()
    db.execute("INSERT INTO t VALUES (7, 1, 2, 3)")
    db.execute("ALTER TABLE t RENAME shop TO store; ALTER TABLE t RENAME a TO c")
    db.execute("INSERT INTO t VALUES (7, 2, 2, 3)")
    subscription.wait()
    assert [(e.key.flat_path, dict(e), e.exclude_from_indexes) for e in datastore.rows("t")] == [
        (("Shop", 7, "t", number), {"c": 2, "b": 3}, {"b"}) for number in (1, 2)
    ]


def test_a_new_destination_is_laid_out_by_renamed_columns(db, bigquery):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, at date, n int)")
    subscription = Subscription(db, bigquery, "TABLE t", {"partition_by": "at", "cluster_by": "n"})
    subscription.wait()
    with db.connection.transaction():
        db.execute("ALTER TABLE t RENAME at TO day; ALTER TABLE t RENAME n TO m")
        subscription.set_table_options("t", table_name="u")
    subscription.wait()
    table = bigquery.client.get_table(bigquery.table_id("u"))
    assert (table.time_partitioning.field, table.clustering_fields) == ("day", ["m"])
