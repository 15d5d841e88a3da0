"""BigQuery's options for tables, names and types, and its two functions."""

import sys
from datetime import date
from decimal import Decimal

import psycopg
import pytest
from psycopg import errors

from subscribing import Subscription
from test_bigquery import bq, control, create_remote, create_table, remote, types  # noqa: F401

# ruff: noqa: F811


def modes(bq):
    return {field.name: field.mode for field in remote(bq).schema}


def test_partitioning_and_clustering(db, bq):
    columns = 'id int, "At" timestamptz, d date, f float8'
    create_table(
        db,
        columns,
        key_columns="id",
        partition_by='"At"',
        partition_type="Hour",
        partition_expiration="90d",
        cluster_by="d, ID",
    )
    create_table(db, columns, "u", partition_by="ingestion_time")
    db.execute("INSERT INTO t VALUES (1); INSERT INTO u VALUES (1)")
    assert remote(bq).time_partitioning.to_api_repr() == {
        "type": "HOUR",
        "field": "At",
        "expirationMs": str(90 * 86400 * 1000),
    }
    assert remote(bq).clustering_fields == ["d", "id"]
    assert remote(bq, "u").time_partitioning.to_api_repr() == {"type": "DAY"}
    for unit in ("month", "year"):
        create_table(db, columns, unit, partition_by="d", partition_type=unit)
        db.execute(f'INSERT INTO "{unit}" VALUES (1)')
        assert remote(bq, unit).time_partitioning.type_ == unit.upper()

    for options, words in [
        ({"partition_by": "id"}, "date or timestamp"),
        ({"partition_by": "d", "partition_type": "hour"}, "Hourly"),
        ({"partition_type": "year"}, 'needs option "partition_by"'),
        ({"cluster_by": "f"}, "FLOAT64"),
        ({"cluster_by": "a, b, c, d, e"}, "at most 4"),
        ({"ignore_unknown_columns": "on", "add_columns": "on"}, "together"),
        ({"merge_interval": -1, "merge_threshold": -1}, "together"),
        ({"stream_type": "pending", "write_mode": "upsert"}, "together"),
        ({"stream_type": "default", "write_mode": "load"}, "together"),
        ({"load_interval": "10s"}, "60000ms"),
    ]:
        with pytest.raises(psycopg.Error, match=words), db.connection.transaction():
            create_table(db, columns, "bad", **options)
            db.execute("INSERT INTO bad VALUES (1)")


def test_a_key_and_a_pending_stream_make_a_merge(db, bq):
    create_table(db, "id int, n int", key_columns="id", stream_type="pending")
    db.execute("INSERT INTO t VALUES (1, 1), (2, 2)")
    db.execute("UPDATE t SET n = 3 WHERE id = 1")
    db.execute("SELECT gcsink.wait_for_delivery()")
    assert remote(bq).labels == {"gcsink_write_mode": "merge"}
    assert sorted((row["id"], row["n"]) for row in bq.rows("t")) == [(1, 3), (2, 2)]

    create_table(db, "id int", "u", key_columns="id")
    db.execute("INSERT INTO u VALUES (1)")
    db.execute("ALTER FOREIGN TABLE u OPTIONS (stream_type 'pending')")
    assert db.rows("TABLE u") == [(1,)]
    with pytest.raises(errors.FdwInvalidAttributeValue, match="default stream only"):
        db.execute("INSERT INTO u VALUES (2)")


def test_commit_time_partitions_and_staleness_in_a_subscription(db, bq, control):
    db.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    options = {"partition_by": "commit_time", "metadata_columns": "commit_time"}
    subscription = Subscription(db, bq, "TABLE t", options | {"max_staleness": "15min"}).wait()
    assert remote(bq).time_partitioning.field == "_gcsink_commit_time"
    assert subscription.status("guarantee") == "exactly once, but reads may be stale"

    rule = control.add("stale_reads")
    db.execute("TRUNCATE t")
    subscription.wait()
    control.clear(rule)
    assert not bq.rows("t")
    jobs = [
        call["body"]["configuration"]["query"]["query"] for call in control.calls("jobs.insert")
    ]
    assert {job.partition("OPTIONS ")[2] for job in jobs if job.startswith("ALTER")} == {
        "(max_staleness = INTERVAL 900 SECOND)"
    }


WAYS = {
    "append": {"write_mode": "append"},
    "pending": {"write_mode": "append", "stream_type": "pending"},
    "load": {"write_mode": "load"},
    "upsert": {"write_mode": "upsert", "key_columns": "id"},
    "merge": {"write_mode": "merge", "key_columns": "id"},
}


def deliver(db):
    assert db.value("SELECT gcsink.wait_for_delivery(timeout => '2 min')")


def test_commit_time_partitions_need_no_column(db, bq):
    start = db.value("SELECT now()")
    for way, options in WAYS.items():
        create_table(db, "id int, v text", way, partition_by="commit_time", **options)
        db.execute(f"INSERT INTO {way} VALUES (1, 'a')")
    db.execute("UPDATE upsert SET v = v; UPDATE merge SET v = v")
    db.execute("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a')")
    subscription = Subscription(db, bq, "TABLE t", {"partition_by": "commit_time"})
    deliver(db)
    for name in [*WAYS, "t"]:
        assert remote(bq, name).time_partitioning.field == "_gcsink_commit_time"
        [row] = bq.rows(name)
        assert start <= row.pop("_gcsink_commit_time") <= db.value("SELECT now()")
        assert row == {"id": 1, "v": "a"}
        assert db.rows(f"SELECT * FROM {name}") == [(1, "a")]
    assert [each["different"] for each in subscription.call("verify")] == [0]


def test_an_existing_table_gets_no_commit_time(db, bq):
    create_remote(bq, "id INT64")
    create_table(db, "id int", partition_by="commit_time")
    db.execute("INSERT INTO t VALUES (1)")
    assert bq.rows("t") == [{"id": 1}]


def test_a_scan_is_never_stale(db, bq, control):
    create_table(db, "id int, n int", key_columns="id", max_staleness="15min")
    db.execute("INSERT INTO t VALUES (1, 0), (2, 0)")
    control.add("stale_reads")
    assert not bq.rows("t")
    for _ in range(2):
        db.execute("UPDATE t SET n = n + 1 WHERE id = 1")
    assert db.rows("SELECT * FROM t ORDER BY id") == [(1, 2), (2, 0)]
    assert db.value("SELECT sum(n) FROM t") == 2


def test_required_columns_are_made_and_relaxed(db, bq):
    create_table(db, "a int NOT NULL, b int NOT NULL, c int", all_nullable="false")
    db.execute("INSERT INTO t VALUES (1, 1)")
    assert modes(bq) == {"a": "REQUIRED", "b": "REQUIRED", "c": "NULLABLE"}

    db.execute("ALTER FOREIGN TABLE t ALTER b DROP NOT NULL, OPTIONS (relax_columns 'false')")
    with pytest.raises(errors.NotNullViolation, match="REQUIRED"):
        db.execute("INSERT INTO t VALUES (2)")
    db.execute("ALTER FOREIGN TABLE t ADD d int NOT NULL, OPTIONS (DROP relax_columns)")
    db.execute("INSERT INTO t (a, d) VALUES (2, 2)")
    assert modes(bq) == {"a": "REQUIRED", "b": "NULLABLE", "c": "NULLABLE", "d": "NULLABLE"}


@pytest.mark.parametrize("way", WAYS)
def test_only_a_committed_null_relaxes_a_column(db, bq, control, way):
    create_remote(
        bq, "id INT64 NOT NULL, a INT64 NOT NULL, b INT64 NOT NULL, PRIMARY KEY (id) NOT ENFORCED"
    )
    create_table(db, "id int, a int, b int", create_table="false", **WAYS[way])
    db.execute("INSERT INTO t VALUES (1, 1, 1)")
    db.execute("BEGIN; INSERT INTO t VALUES (2, NULL, NULL); ROLLBACK")
    with pytest.raises(errors.NotNullViolation):
        db.execute("INSERT INTO t VALUES (NULL, 2, 2)")
    if "key_columns" in WAYS[way]:
        db.execute("INSERT INTO t VALUES (2, 2, 2); DELETE FROM t WHERE id = 2")
    deliver(db)
    assert set(modes(bq).values()) == {"REQUIRED"}

    lag = control.add("lag_column", times=2)
    db.execute("INSERT INTO t VALUES (3, 3, NULL)")
    deliver(db)
    assert way not in ("append", "upsert") or control.fired(lag) == 2
    assert modes(bq) == {"id": "REQUIRED", "a": "REQUIRED", "b": "NULLABLE"}
    assert sorted(tuple(row.values()) for row in bq.rows("t")) == [(1, 1, 1), (3, 3, None)]


def test_a_required_column_that_is_not_declared(db, bq):
    create_remote(bq, "id INT64, a INT64 NOT NULL")
    create_table(db, "id int", key_columns="id")
    with pytest.raises(errors.NotNullViolation, match="relax_columns"):
        db.execute("DELETE FROM t")
    db.execute("ALTER FOREIGN TABLE t ADD b int, OPTIONS (relax_columns 'true')")
    db.execute("BEGIN; INSERT INTO t VALUES (1); ROLLBACK")
    assert modes(bq)["a"] == "REQUIRED"
    db.execute("INSERT INTO t VALUES (1, 2)")
    deliver(db)
    assert bq.rows("t") == [{"id": 1, "a": None, "b": 2}]


def test_a_subscription_widens_a_table_that_it_may_not_create(db, bq):
    create_remote(bq, "id INT64 NOT NULL, a INT64 NOT NULL, b INT64 NOT NULL, gone INT64 NOT NULL")
    db.execute("CREATE TABLE t (id int PRIMARY KEY, a int, b int NOT NULL, c int)")
    subscription = Subscription(db, bq, "TABLE t", {"create_table": False}).wait()
    db.execute("ALTER TABLE t ALTER b DROP NOT NULL; INSERT INTO t VALUES (1, 2, NULL, 3)")
    subscription.wait()
    assert bq.rows("t") == [{"id": 1, "a": 2, "b": None, "gone": None, "c": 3}]
    assert modes(bq)["a"] == "REQUIRED"


def test_unknown_columns_are_refused_or_ignored(db, bq):
    create_remote(bq, "b INT64")
    create_table(db, "a text, b int", add_columns="false")
    with pytest.raises(errors.FdwColumnNameNotFound):
        db.execute("INSERT INTO t VALUES ('x', 1)")
    db.execute("ALTER FOREIGN TABLE t OPTIONS (ignore_unknown_columns 'true')")
    db.execute("INSERT INTO t VALUES ('x', 1)")
    assert bq.rows("t") == [{"b": 1}]
    assert db.rows("SELECT * FROM t") == [(None, 1)]


def test_names_are_made_classic_or_refused(db, bq):
    create_table(db, '"1 é" int, "a.b" int', "my-t", sanitize_names="strict")
    db.execute('INSERT INTO "my-t" VALUES (1, 2)')
    assert bq.rows("my_t") == [{"_1__": 1, "a_b": 2}]
    with pytest.raises(errors.InvalidName, match=r"a\.b"):
        create_table(db, '"a.b" int', sanitize_names="false")


@pytest.mark.parametrize(
    ("numeric_as", "stored"),
    [
        ("float", [-1.28, 0.0, 128.0]),
        ("record", [(2, b"\x80"), (0, b"\0"), (0, b"\0\x80")]),
    ],
)
def test_numeric_as(db, bq, numeric_as, stored):
    create_table(db, "id int, n numeric", numeric_as=numeric_as)
    db.execute("INSERT INTO t VALUES (1, -1.28), (2, 0), (3, 128)")
    found = [row["n"] for row in sorted(bq.rows("t"), key=lambda row: row["id"])]
    assert [(n["scale"], n["value"]) if isinstance(n, dict) else n for n in found] == stored
    assert db.value("SELECT array_agg(n ORDER BY id) = '{-1.28,0,128}' FROM t")
    assert db.rows("SELECT id FROM t WHERE n < 0") == [(1,)]
    with pytest.raises(errors.NumericValueOutOfRange):
        db.execute("INSERT INTO t VALUES (4, 1e400)")


def test_special_floats_are_clamped(db, bq):
    create_table(db, "a float8, b float8, c float4, d float8", special_floats="clamp")
    db.execute("INSERT INTO t VALUES ('Infinity', '-Infinity', 'NaN', -1)")
    assert bq.rows("t") == [{"a": sys.float_info.max, "b": 5e-324, "c": 5e-324, "d": -1}]


def test_remote_types(db, bq):
    cases = [
        ("timestamptz", "int64", "1970-01-01 00:00:01+00", "INTEGER"),
        ("jsonb", "STRING", '{"a": 1}', "STRING"),
        ("int[]", "Numeric", "{1,2}", "NUMERIC"),
        ("text", "GEOGRAPHY", "POINT(1 2)", "GEOGRAPHY"),
        ("daterange", "range < date >", "[2024-02-29,)", "RANGE"),
        ("tsrange", "RANGE<DATETIME>", '(,"2024-01-01 01:02:03.04")', "RANGE"),
        ("tstzrange", "RANGE<TIMESTAMP>", '["2024-01-01 00:00:00+00",)', "RANGE"),
    ]
    create_table(
        db, ", ".join(f"c{i} {c[0]} OPTIONS (remote_type '{c[1]}')" for i, c in enumerate(cases))
    )
    db.execute("SET TimeZone = 'UTC'")
    db.execute(f"INSERT INTO t VALUES ({', '.join(['%s'] * len(cases))})", [c[2] for c in cases])
    assert list(types(bq).values()) == [case[3] for case in cases]
    [row] = bq.rows("t")
    assert (row["c0"], row["c4"]) == (10**6, {"start": date(2024, 2, 29), "end": None})
    texts = ", ".join(f"c{i}::text" for i in range(len(cases)))
    assert db.rows(f"SELECT {texts} FROM t") == [tuple(case[2] for case in cases)]

    for bad in ["empty", "[2024-01-01,2024-01-02]", "(2024-01-01,)", "[-infinity,)", "[1-1-1 BC,)"]:
        with pytest.raises(errors.DataException, match="RANGE<DATETIME>"):
            db.execute("INSERT INTO t (c5) VALUES (%s)", [bad])
    with pytest.raises(psycopg.Error, match="invalid value"):
        create_table(db, "a text OPTIONS (remote_type 'RANGE')", "u")
    with pytest.raises(errors.FdwInvalidDataType):
        create_table(db, "a text OPTIONS (remote_type 'INT64')", "u")


def test_remote_types_with_limits(db, bq):
    create_table(
        db,
        """s text OPTIONS (remote_type 'string (2)'), b bytea OPTIONS (remote_type 'BYTES(1)'),
           n numeric OPTIONS (remote_type 'NUMERIC( 4, 2 )'),
           w numeric[] OPTIONS (remote_type 'BIGNUMERIC(38)')""",
    )
    db.execute("INSERT INTO t VALUES ('éé', 'a', 99.99, '{7}')")
    assert [(f.max_length, f.precision, f.scale) for f in remote(bq).schema] == [
        (2, None, None),
        (1, None, None),
        (None, 4, 2),
        (None, 38, None),
    ]
    assert bq.rows("t") == [{"s": "éé", "b": b"a", "n": Decimal("99.99"), "w": [7]}]
    for name, value in [("s", "abc"), ("b", "ab"), ("n", "100"), ("n", "0.001"), ("w", "{0.5}")]:
        with pytest.raises(psycopg.DataError, match=f'column "{name}"'):
            db.execute(f"INSERT INTO t ({name}) VALUES (%s)", [value])
    for bad in ["STRING(0)", "BYTES(1,1)", "BYTES(1)x", "INT64(1)", "NUMERIC(30)", "NUMERIC(1,2)"]:
        with pytest.raises(errors.FdwInvalidAttributeValue):
            create_table(db, f"a text OPTIONS (remote_type '{bad}')", "u")


def test_row_restriction_holds_for_every_kind_of_read(db, bq):
    create_table(db, "id int")
    db.execute("INSERT INTO t SELECT generate_series(1, 5)")
    create_table(db, "id int", "r", table_name="t", row_restriction="id = 2 OR id > 3 -- why")
    assert sorted(db.rows("SELECT id FROM r WHERE id < 5")) == [(2,), (4,)]
    assert db.value("SELECT count(*) FROM r") == 3
    assert db.rows("SELECT id FROM r ORDER BY id LIMIT 1") == [(2,)]
    with pytest.raises(psycopg.Error, match="does not allow inserts"):
        db.execute("INSERT INTO r VALUES (1)")


def test_execute_and_schema(db, bq):
    def execute(*arguments):
        places = ", ".join(["%s"] * len(arguments))
        return db.value(f"SELECT gcsink.bigquery_execute('bigquery', {places})", arguments)

    assert db.value("SELECT gcsink.bigquery_schema('bigquery', 't', missing_ok => true)") is None
    with pytest.raises(errors.FdwTableNotFound):
        db.value("SELECT gcsink.bigquery_schema('bigquery', 't')")
    execute("CREATE TABLE t (id INT64, seen TIMESTAMP, tags ARRAY<STRING>)")
    assert execute("INSERT t VALUES (1, '2024-01-01', ['a']), (2, NULL, [])")["affected_rows"] == 2
    assert execute("SELECT * FROM t ORDER BY id")["rows"] == [
        {"id": 1, "seen": "2024-01-01 00:00:00+00", "tags": ["a"]},
        {"id": 2, "seen": None, "tags": []},
    ]
    schema = db.value("SELECT gcsink.bigquery_schema('bigquery', 't')")
    assert schema["fields"] == [field.to_api_repr() for field in remote(bq).schema]
    assert "Not found" in execute("SELECT * FROM absent", False)["error"]
    with pytest.raises(psycopg.Error, match="Not found"):
        execute("SELECT * FROM absent")

    for grant, words in [("", "schema gcsink"), ("IN ROLE gcsink_admin", "foreign server")]:
        with pytest.raises(errors.InsufficientPrivilege, match=words), db.connection.transaction():
            db.execute(f"CREATE ROLE {db.name} {grant}; SET LOCAL ROLE {db.name}")
            execute("SELECT 1")
