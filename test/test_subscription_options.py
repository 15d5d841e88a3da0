"""What the options of a subscription make of its rows."""

import psycopg
import pytest

from mirror import compare
from subscribing import Subscription, each_service

TABLE = """CREATE TABLE t (id int PRIMARY KEY, v text);
           INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')"""
FULL = "; ALTER TABLE t REPLICA IDENTITY FULL"


def read_back(subscription, query):
    """For the columns that gcsink adds.  The others are compared through Google's clients."""
    db = subscription.wait().db
    db.execute("DROP SCHEMA IF EXISTS remote CASCADE")
    subscription.call("create_foreign_tables", "remote")
    return db.rows(query)


def history(bigquery, *columns):
    rows = sorted(
        bigquery.rows("t"), key=lambda r: (r["_gcsink_lsn"], r["_gcsink_ordinal"], r["id"])
    )
    return [tuple(row[name] for name in ("_gcsink_operation", *columns)) for row in rows]


def test_unchanged_toast(db, service):
    db.execute("""CREATE TABLE t (id int PRIMARY KEY, v text, big text);
                  ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
                  INSERT INTO t SELECT g, 'a', repeat(g::text, 100000)
                      FROM generate_series(1, 4) g""")
    subscription = Subscription(db, service).wait()
    db.execute("UPDATE t SET v = 'b'; UPDATE t SET id = 10 WHERE id = 1")
    subscription.check()

    # By the time that these are delivered, the rows have moved on or gone.
    subscription.call("pause_subscription")
    db.execute("UPDATE t SET id = id + 20; UPDATE t SET id = id + 20; DELETE FROM t WHERE id = 42")
    db.execute("UPDATE t SET v = 'c'; UPDATE t SET big = NULL WHERE id = 43")
    subscription.call("resume_subscription")
    assert subscription.check() == 3


@pytest.mark.parametrize(
    ("tables", "options"),
    [
        ("TABLE t", {"write_mode": "history"}),
        ("TABLE t", {"on_delete": "ignore"}),
        ("TABLE t", {"on_delete": "mark"}),
        ("TABLE t WITH (publish = 'insert, update')", {}),
    ],
)
def test_where_the_current_row_will_not_do(db, bigquery, tables, options):
    db.execute(TABLE)
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState) as raised:
        Subscription(db, bigquery, tables, options)
    assert raised.value.diag.message_hint == "Run ALTER TABLE public.t REPLICA IDENTITY FULL."
    Subscription(db, bigquery, tables, options | {"exclude_columns": "v"}).wait()


def test_odd_names_and_the_same_values_by_copy_and_stream(db, service):
    db.execute("""
        CREATE TYPE pair AS (a int, b text);
        CREATE TABLE t ("order" text, "current" int, "a b" bool, "é" float8, r real,
            n numeric(9, 2), y bytea, d date, z timestamptz, s timestamp, u uuid, j jsonb,
            a text[], p pair, i inet,
            g int GENERATED ALWAYS AS ("current" * 2) STORED, PRIMARY KEY ("order", "current"))""")
    insert = """INSERT INTO t VALUES ('a#b\\', %s, true, 0.1, 0.1, 1.5, '\\x00ff', '2024-02-29',
        '2024-01-02 03:04:05.678901+02', '1999-12-31 23:59:59', gen_random_uuid(),
        '{"k": [1, 2.50, null]}', '{"x, y",NULL_,""}', (1, 'q"r'), '10.0.0.0/8')"""
    db.execute(insert, [1])
    subscription = Subscription(db, service).wait()
    db.execute(insert, [2])
    db.execute("INSERT INTO t VALUES ('', 3)")
    assert subscription.check() == 3
    (result,) = subscription.call("verify")
    assert list(result.values()) == ["t", 3, 0, 0, 0, None]


def test_truncate_in_the_middle_of_a_transaction(db, service):
    db.execute(TABLE)
    subscription = Subscription(db, service).wait()
    db.execute("INSERT INTO t VALUES (4); TRUNCATE t; INSERT INTO t VALUES (1, 'again'), (5, 'e')")
    assert subscription.check() == 2
    subscription.alter(on_truncate="ignore")
    db.execute("TRUNCATE t")
    subscription.wait()
    assert len(service.rows("t")) == 2


def test_history(db, bigquery):
    db.execute(TABLE + FULL)
    subscription = Subscription(db, bigquery, options={"write_mode": "history"}).wait()
    start = db.value("SELECT now()")
    db.execute("""INSERT INTO t VALUES (4, 'd'); UPDATE t SET v = 'e' WHERE id = 4;
                  UPDATE t SET id = 5 WHERE id = 4; DELETE FROM t WHERE id = 1""")
    db.execute("ALTER TABLE t RENAME v TO w; TRUNCATE t; INSERT INTO t VALUES (6, 'f')")
    subscription.wait()
    expected = [
        *[("copy", 1, "a"), ("copy", 2, "b"), ("copy", 3, "c")],
        *[("insert", 4, "d"), ("update", 4, "e"), ("delete", 4, "e"), ("insert", 5, "e")],
        *[("delete", 1, "a"), ("truncate", None, None), ("insert", 6, "f")],
    ]
    assert history(bigquery, "id", "w") == expected
    times = [time for _, time in history(bigquery, "_gcsink_commit_time")]
    assert times[2] < start < times[3] == times[7] < times[8]

    # A resync adds the table as it is, and takes nothing away.
    subscription.call("resync", remove_extra=True)
    subscription.wait()
    assert history(bigquery, "id", "w") == [*expected, ("copy", 6, "f")]
    assert list(subscription.call("verify")[0].values()) == ["t", 1, 0, 0, 0, None]
    assert read_back(subscription, "SELECT count(*) FROM remote.t") == [(11,)]


def test_history_of_a_table_without_a_key(db, bigquery):
    db.execute("CREATE TABLE t (id int, v text)" + FULL)
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="history"):
        Subscription(db, bigquery)
    subscription = Subscription(db, bigquery, server_options={"write_mode": "history"}).wait()
    db.execute("INSERT INTO t VALUES (1, 'a'); UPDATE t SET id = 2; DELETE FROM t")
    subscription.wait()
    assert history(bigquery, "id") == [("insert", 1), ("update", 2), ("delete", 2)]


def test_history_never_takes_a_value_that_the_wal_lacks(db, bigquery):
    db.execute(TABLE + FULL + "; ALTER TABLE t ALTER v SET STORAGE EXTERNAL")
    subscription = Subscription(db, bigquery, options={"write_mode": "history"}).wait()
    db.execute("""INSERT INTO t VALUES (4, repeat('x', 9000));
                  ALTER TABLE t REPLICA IDENTITY DEFAULT;
                  UPDATE t SET id = id WHERE id = 4; ALTER TABLE t REPLICA IDENTITY FULL""")
    subscription.wait()
    assert history(bigquery, "id")[3:] == [("insert", 4)]
    assert "REPLICA IDENTITY FULL" in db.value("SELECT reason FROM gcsink.rejected_rows")
    subscription.call("retry_rejected")
    subscription.wait()
    assert history(bigquery, "id", "v")[4:] == [("update", 4, None)]


@each_service("bigquery")
def test_marked_deletes(db, service):
    db.execute(TABLE + FULL + "; CREATE UNLOGGED TABLE ever AS TABLE t")
    subscription = Subscription(db, service, "TABLE t", {"on_delete": "mark"}).wait()
    marked = "SELECT id FROM remote.t WHERE _gcsink_deleted ORDER BY id"
    db.execute("DELETE FROM t WHERE id = 1; UPDATE t SET id = 4 WHERE id = 2")
    db.execute("INSERT INTO ever VALUES (4, 'b')")
    assert read_back(subscription, marked) == [(1,), (2,)]
    assert list(subscription.call("verify")[0].values()) == ["t", 2, 0, 0, 0, None]

    db.execute("TRUNCATE t; INSERT INTO t VALUES (1, 'a')")
    assert read_back(subscription, marked) == [(2,), (3,), (4,)]
    subscription.check("ever", table_name="t", key=["id"], ignore=["_gcsink_deleted"])


@each_service("bigtable")
def test_ignored_deletes_outlast_a_truncate_and_a_resync(db, service):
    db.execute(TABLE + FULL + "; CREATE UNLOGGED TABLE ever AS TABLE t")
    subscription = Subscription(db, service, "TABLE t", {"on_delete": "ignore"}).wait()
    db.execute("DELETE FROM t WHERE id = 1; TRUNCATE t")
    subscription.call("resync")
    assert subscription.call("verify", repair=True)[0]["extra"] == 3
    subscription.check("ever", table_name="t", key=["id"])
    subscription.call("resync", remove_extra=True)
    assert subscription.check("t") == 0


@each_service("bigquery")
def test_metadata_columns(db, service):
    db.execute(TABLE)
    names = ["source_table", "lsn", "commit_time", "operation"]
    subscription = Subscription(db, service, options={"metadata_columns": names}).wait()
    position = "SELECT pg_current_wal_lsn() - '0/0', now()"
    ((lsn, time),) = db.rows(position)
    db.execute("UPDATE t SET id = 4 WHERE id = 2; DELETE FROM t WHERE id = 3")
    ((last_lsn, last_time),) = db.rows(position)
    subscription.check(ignore=[f"_gcsink_{name}" for name in names])
    copied, updated = read_back(subscription, "SELECT * FROM remote.t ORDER BY id")
    assert (copied[2], copied[5], updated[5]) == ("public.t", "copy", "update")
    assert copied[3] < lsn <= updated[3] < last_lsn
    assert copied[4] < time < updated[4] < last_time
    assert subscription.call("verify")[0]["different"] == 0
    with pytest.raises(psycopg.Error, match="source_table, lsn"):
        subscription.alter(metadata_columns="lsn, xid")


def test_choosing_tables_and_columns(db, datastore):
    db.execute(TABLE + "; CREATE TABLE t_log (line text); CREATE TABLE u (LIKE t INCLUDING ALL)")
    db.execute("ALTER TABLE t_log REPLICA IDENTITY FULL")
    warnings = db.collect_warnings()
    options = {"include_tables": ["T.*", "public.u"], "exclude_tables": ".*_log"}
    subscription = Subscription(
        db, datastore, options=options, table_options={"u": {"exclude_columns": ["v"]}}
    )
    db.execute("INSERT INTO u VALUES (1, 'secret'); CREATE TABLE x (id int PRIMARY KEY)")
    subscription.check("t")
    subscription.check("u", exclude=["v"])
    assert set(subscription.table_status()) == {"t", "u"}

    subscription.alter(exclude_tables="t|t_log")
    db.execute("DELETE FROM t WHERE id = 1")
    assert set(subscription.wait().table_status()) == {"u"}
    assert len(compare(db, datastore, "t")[1]) == 1
    subscription.alter(exclude_tables="t_log")
    assert subscription.check("t") == 2

    assert warnings == []
    subscription.alter(exclude_columns="pasword")
    assert warnings == ['the options name column "pasword", which no table has']
    for options, message in [
        ({"exclude_tables": "("}, "regular expression"),
        ({"exclude_columns": "id"}, "key column"),
        ({"columns": {"v": "w"}}, "column_name"),
        ({"columns": {"v": {"colum_name": "w"}}}, "Perhaps"),
        ({"on_error": "error"}, "reject, stop"),
    ]:
        with pytest.raises(psycopg.Error, match=message):
            subscription.alter(**options)
    with pytest.raises(psycopg.Error, match="one table"):
        subscription.set_table_options("t", include_tables="t")


def test_stopping_at_a_row_loses_nothing(db, bigquery):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, d date)")
    subscription = Subscription(db, bigquery, options={"on_error": "stop"}).wait()
    db.execute("INSERT INTO t VALUES (1, 'infinity'), (2, '2024-01-01')")
    assert "years 1 to 9999" in subscription.failure()
    assert subscription.status("rejected") == 0
    subscription.alter(columns={"d": {"on_unrepresentable": "null"}})
    subscription.wait()
    assert {row["id"]: row["d"] and row["d"].year for row in bigquery.rows("t")} == {
        1: None,
        2: 2024,
    }
    assert subscription.call("verify")[0]["different"] == 0


@each_service("bigtable")
def test_a_destination_that_is_not_empty(db, service):
    db.execute(TABLE + "; CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u VALUES (7, 'g')")
    Subscription(db, service, "TABLE t", name="first").wait().call("drop_subscription")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="if_not_empty"):
        Subscription(db, service, "TABLE u", {"table_name": "t"})

    options = {"table_name": "t", "if_not_empty": "append"}
    shared = Subscription(db, service, "TABLE u", options).wait()
    db.execute("TRUNCATE u; INSERT INTO u VALUES (8, 'h')")
    shared.call("resync")
    shared.wait().call("drop_subscription")
    assert len(service.rows("t")) == 5

    options["if_not_empty"] = "truncate"
    assert Subscription(db, service, "TABLE u", options, name="own").check("u", table_name="t") == 1


def test_two_tables_into_one(db, bigtable):
    db.execute(TABLE + "; CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u VALUES (7, 'g')")
    subscription = Subscription(
        db, bigtable, options={"table_name": "both", "if_not_empty": "append"}
    )
    db.execute("CREATE VIEW united AS TABLE t UNION ALL TABLE u; DELETE FROM t WHERE id = 1")
    assert subscription.check("united", table_name="both", key=["id"]) == 3
