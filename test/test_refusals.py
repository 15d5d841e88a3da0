"""Requests that gcsink turns down: each has its SQLSTATE, names its cause, and loses nothing."""

import pytest
from psycopg import errors

from harness import wait_until
from harness.database import Database
from subscribing import Subscription

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a')"


def notices_of(db):
    notices = []
    db.connection.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    return notices


def test_options_that_an_appended_table_cannot_follow(db, bigquery):
    db.execute(TABLE)
    inserts = "TABLE t WITH (publish = 'insert')"
    for tables, options, error, cause in (
        ("TABLE t", {}, errors.ObjectNotInPrerequisiteState, "the updates and deletes of"),
        (inserts, {"on_truncate": "apply"}, errors.FeatureNotSupported, "cannot truncate the"),
        (inserts, {"on_delete": "ignore"}, errors.FeatureNotSupported, '"on_delete" does not'),
    ):
        with pytest.raises(error, match=cause):
            Subscription(db, bigquery, tables, {"write_mode": "append"} | options)
    assert db.rows("SELECT FROM gcsink.subscriptions") == []


def test_partitions_must_agree_on_their_key(db, bigtable):
    db.execute("""
        CREATE TABLE t (id int, n int) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF t (PRIMARY KEY (id)) FOR VALUES FROM (0) TO (9);
        CREATE TABLE high PARTITION OF t (PRIMARY KEY (id, n)) DEFAULT""")
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="have different keys"):
        Subscription(db, bigtable, "TABLE t")


def test_mistaken_calls_leave_a_subscription_running(db, bigtable):
    db.execute(TABLE)
    subscription = Subscription(db, bigtable, "TABLE t").wait()
    invalid, null = errors.InvalidName, errors.NullValueNotAllowed
    for call, error, cause in (
        ("create_subscription('', 's', 's')", invalid, "1 to 63 bytes"),
        ("create_subscription(repeat('x', 64), 's', 's')", invalid, "1 to 63 bytes"),
        ("pause_subscription(NULL)", null, "must not be null"),
        ("discard_pending(NULL)", null, "server name must not be null"),
        ("verify('s', remove_extra => true)", errors.InvalidParameterValue, "only with repair"),
        ("bigquery_execute('s', 'SELECT 1')", errors.WrongObjectType, "does not use foreign-data"),
        (
            """set_table_options('s', 't', '{"exclude_tables": "t"}')""",
            errors.FdwInvalidOptionName,
            "cannot be set for one table",
        ),
    ):
        with pytest.raises(error, match=cause):
            db.execute(f"SELECT gcsink.{call}")

    with pytest.raises(errors.FeatureNotSupported, match="cannot PREPARE"):
        db.execute("BEGIN; SELECT gcsink.pause_subscription('s'); PREPARE TRANSACTION 'p'")

    notices = notices_of(db)
    subscription.alter(exclude_tables="t_")
    assert notices == ['option "exclude_tables" matches no table']

    db.execute("INSERT INTO t VALUES (2, 'b')")
    assert subscription.check("t") == 2


def test_a_subscription_needs_a_free_slot(new_cluster, bigtable):
    db = Database.create(new_cluster(fsync="off", max_replication_slots=1), "shop")
    db.execute(TABLE)
    db.execute("SELECT pg_create_physical_replication_slot('standby')")
    with pytest.raises(errors.ConfigurationLimitExceeded, match="max_replication_slots"):
        Subscription(db, bigtable)
    db.execute("SELECT pg_drop_replication_slot('standby')")
    assert Subscription(db, bigtable).check("t") == 1


def test_own_writes_under_another_key_cannot_be_read(db, bigtable):
    db.create_server(bigtable)
    for name, kind, key in (
        ("ids", "int", "id"),
        ("words", "text", "id"),
        ("pairs", "int", "id, v"),
    ):
        db.execute(f"""CREATE FOREIGN TABLE {name} (id {kind}, v text) SERVER bigtable
            OPTIONS (table_name 't', key_columns '{key}')""")
    with db.connection.transaction():
        db.execute("INSERT INTO ids VALUES (1, 'a')")
        for name, cause in (("words", "had another type"), ("pairs", "have different keys")):
            with (
                pytest.raises(errors.FeatureNotSupported, match=cause),
                db.connection.transaction(),
            ):
                db.execute(f"TABLE {name}")
    assert db.rows("TABLE words") == [("1", "a")]


def test_a_write_that_waited_for_a_rename_of_its_server_is_refused(db, bigtable):
    db.create_server(bigtable)
    db.execute("CREATE FOREIGN TABLE ft (id int) SERVER bigtable OPTIONS (key_columns 'id')")
    db.execute("INSERT INTO ft VALUES (1)")

    renamer, writer = db.connect(), db.connect()
    with renamer.transaction():
        renamer.execute("ALTER SERVER bigtable RENAME TO renamed")
        writer.pgconn.send_query(b"INSERT INTO ft VALUES (2)")
        wait_until(lambda: db.value("SELECT pg_blocking_pids(%s)", [writer.info.backend_pid]))
    refusal = writer.pgconn.get_result()
    assert b'server "bigtable" was changed concurrently' in refusal.error_message

    db.execute("INSERT INTO ft VALUES (3)")
    assert db.rows("SELECT id FROM ft ORDER BY id") == [(1,), (3,)]
