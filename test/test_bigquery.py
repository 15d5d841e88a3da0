"""The BigQuery sink against Google's client, and against a service that misbehaves."""

import http.server
import os
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest
from dateutil.relativedelta import relativedelta
from google.cloud.bigquery import SchemaField, Table
from google.cloud.bigquery_storage_v1.types import AppendRowsRequest
from google.protobuf import descriptor_pb2
from psycopg import errors, sql

from faults import Control
from harness import wait_until
from harness.database import options_clause
from harness.services import BigQuery, unique_name
from test_bigtable import credentials_json, loopback_certificate  # noqa: F401


def create_table(db, columns, name="t", server="bigquery", **options):
    db.execute(
        sql.SQL("CREATE FOREIGN TABLE {} ({}) SERVER {} {}").format(
            sql.Identifier(name),
            sql.SQL(columns),
            sql.Identifier(server),
            options_clause(options) if options else sql.SQL(""),
        )
    )


def create_remote(bq, columns, name="t"):
    bq.query(f"CREATE TABLE `{bq.table_id(name)}` ({columns})")


def remote(bq, name="t"):
    return bq.client.get_table(bq.table_id(name))


def types(bq, name="t"):
    return {field.name: field.field_type for field in remote(bq, name).schema}


def column(bq, name="id"):
    return sorted(row[name] for row in bq.rows("t"))


def notices_of(db):
    notices = []
    db.connection.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    return notices


@pytest.fixture
def bq(db, bigquery):
    db.create_server(bigquery, retry_wait="1ms")
    bigquery.create_dataset()
    return bigquery


@pytest.fixture
def control(bq):
    with Control(bq.url, bq.project) as control:
        yield control


@pytest.fixture(params=["append", "upsert"])
def mode(request, db, bq):
    create_table(db, "id int, v text", key_columns="id", write_mode=request.param, batch_size=10)
    return request.param


def test_values_have_native_types(db, bq):
    db.execute("CREATE TYPE place AS (city text, zips int[])")
    db.execute("SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'German'")
    moment = datetime(2024, 2, 29, 12, 34, 56, 789012)
    uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
    cases = [
        ("bool", "false", "BOOLEAN", False),
        ("int2", "0", "INTEGER", 0),
        ("int8", str(-(2**63)), "INTEGER", -(2**63)),
        ("float4", "0.5", "FLOAT", 0.5),
        ("float8", "0.1", "FLOAT", 0.1),
        ("numeric(38,9)", "-1.25", "NUMERIC", Decimal("-1.25")),
        ("numeric(11,10)", "1e-10", "BIGNUMERIC", Decimal("1e-10")),
        ("numeric(30)", "1e29", "BIGNUMERIC", Decimal("1e29")),
        ("numeric", "1e-38", "BIGNUMERIC", Decimal("1e-38")),
        ("numeric(40,1)", "1.5", "STRING", "1.5"),
        ("text", "", "STRING", ""),
        ("bytea", r"\x00ff", "BYTES", b"\0\xff"),
        ("uuid", uuid.upper(), "STRING", uuid),
        ("date", "1969-12-31", "DATE", date(1969, 12, 31)),
        ("time", "12:34:56.5", "TIME", time(12, 34, 56, 500000)),
        ("timestamp", str(moment), "DATETIME", moment),
        ("timestamptz", str(moment), "TIMESTAMP", moment.replace(hour=3, tzinfo=UTC)),
        (
            "interval",
            "-14 months +3 days -04:05:06",
            "INTERVAL",
            relativedelta(months=-14, days=3, hours=-4, minutes=-5, seconds=-6),
        ),
        ("json", '{"a":  1}', "STRING", '{"a":  1}'),
        ("jsonb", '{"a": [1, null]}', "JSON", {"a": [1, None]}),
        ("inet", "10.0.0.1", "STRING", "10.0.0.1"),
        ("text[]", "{a,b}", "STRING", ["a", "b"]),
        ("place", '(Oslo,"{1,2}")', "RECORD", {"city": "Oslo", "zips": [1, 2]}),
    ]
    create_table(db, ", ".join(f"c{i} {case[0]}" for i, case in enumerate(cases)))
    db.execute(f"INSERT INTO t VALUES ({', '.join(['%s'] * len(cases))})", [c[1] for c in cases])

    assert list(types(bq).values()) == [case[2] for case in cases]
    assert [list(row.values()) for row in bq.rows("t")] == [[case[3] for case in cases]]
    assert remote(bq).labels == {"gcsink_write_mode": "append"}
    assert remote(bq).table_constraints is None


def test_keyed_table_layout(db, bq, control):
    columns = "y bytea, f float8, a int, b int, c int, d int, v jsonb"
    create_table(db, columns, key_columns="y, f, a, b, c, d")
    db.execute("INSERT INTO t VALUES ('k', 1.5, 1, 2, 3, 4, 'null'), ('k', 2, 1, 2, 3, 4, NULL)")

    table = remote(bq)
    assert table.labels == {"gcsink_write_mode": "upsert"}
    assert table.table_constraints.primary_key.columns == list("yfabcd")
    assert table.clustering_fields == list("fabc")
    assert [field.mode for field in table.schema] == ["REQUIRED"] * 6 + ["NULLABLE"]
    nulls = bq.query(f"SELECT f, v IS NULL AS missing FROM `{bq.table_id('t')}` ORDER BY f")
    assert nulls == [{"f": "1.5", "missing": False}, {"f": "2", "missing": True}]

    db.execute("DELETE FROM t WHERE f = 1.5")
    assert column(bq, "f") == ["2"]
    sent = control.rows("AppendRows")
    assert [row["_CHANGE_TYPE"] for row in sent] == ["UPSERT", "UPSERT", "DELETE"]
    assert "v" not in sent[2]
    stamps = [[int(n, 16) for n in row["_CHANGE_SEQUENCE_NUMBER"].split("/")] for row in sent]
    assert stamps[0] < stamps[1] < stamps[2]
    assert {len(stamp) for stamp in stamps} == {3}


def test_names(db, bq):
    columns = ["order", "a b", "é", "1st", "price ($)", "€", "_TABLE_x", "column_2", "t", "a`b"]
    create_table(db, ", ".join(f'"{name}" int' for name in columns), table_name="my.table-1 é")
    db.execute(f"INSERT INTO t VALUES {tuple(range(10))}")
    stored = ["order", "a b", "é", "1st", "price ___", "_", "__TABLE_x", "column_2", "t", "a_b"]
    assert bq.rows("my_table-1 é") == [dict(zip(stored, range(10), strict=True))]
    assert db.rows("SELECT * FROM t") == [tuple(range(10))]

    db.execute("""ALTER FOREIGN TABLE t OPTIONS (ADD key_columns '"a b"')""")
    assert db.rows('SELECT * FROM t WHERE "a b" = 1') == [tuple(range(10))]
    with pytest.raises(errors.NameTooLong, match="limit is 300"):
        db.execute(f"ALTER FOREIGN TABLE t ALTER t OPTIONS (ADD column_name '{'x' * 301}')")


def test_key_has_at_most_16_columns(db, bq):
    names = [f"c{n}" for n in range(17)]
    with pytest.raises(errors.TooManyColumns, match="the limit is 16"):
        create_table(db, ", ".join(f"{name} int" for name in names), key_columns=",".join(names))


def test_numeric_as(db, bq):
    for choice, stored in [
        ("numeric", Decimal("1.5")),
        ("bignumeric", Decimal("1.5")),
        ("string", "1.50"),
    ]:
        create_table(db, "a numeric, b numeric(4,2)", choice, numeric_as=choice)
        db.execute(f'INSERT INTO "{choice}" VALUES (1.50, 1.50)')
        assert types(bq, choice) == {"a": choice.upper(), "b": choice.upper()}
        assert bq.rows(choice) == [{"a": stored, "b": stored}]
    with pytest.raises(errors.NumericValueOutOfRange, match="keeps 9 decimal places"):
        db.execute('INSERT INTO "numeric" VALUES (1e-10)')


def test_dataset_is_created_only_in_a_given_location(db):
    bq = BigQuery(unique_name("strict-"))
    bq.location = "europe-west1"
    db.create_server(bq, location=None, emulator_url=f" {bq.url.upper()}/ ")
    create_table(db, "id int", dataset="other", key_columns="id")
    with pytest.raises(errors.FdwSchemaNotFound, match='set option "location"'):
        db.execute("INSERT INTO t VALUES (1)")

    db.execute("ALTER SERVER bigquery OPTIONS (ADD location 'europe-west1')")
    notices = notices_of(db)
    db.execute("INSERT INTO t VALUES (1)")
    assert notices == [
        'created BigQuery dataset "other" in location "europe-west1"',
        f'created BigQuery table "{bq.project}.other.t"',
    ]
    assert bq.client.get_dataset("other").location == "europe-west1"
    with Control(bq.url, bq.project) as control:
        control.add("delay_job", times=3)
        assert db.rows("SELECT * FROM t") == [(1,)]
        assert control.fired() == 3


def test_rest_and_storage_endpoints(db, bigquery, credentials_json):  # noqa: F811
    seen = []

    class OneTable(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"]))
            if not self.path.endswith("/loaded"):
                self.send_error(404)
                return
            body = b'{"schema": {"fields": [{"name": "id", "type": "INTEGER"}]}}'
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

    pem = Path(os.environ["SANDBOX_DIR"], f"{db.name}.pem")
    pem.write_bytes(b"".join(loopback_certificate()))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with http.server.HTTPServer(("127.0.0.1", 0), OneTable) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        address = f"127.0.0.1:{server.server_port}"
        options = {"endpoint": address, "rest_endpoint": address, "ca_file": pem}
        options["storage_endpoint"] = address
        db.create_server(bigquery, emulator_host=None, emulator_url=None, **options)
        mapping = options_clause({"credentials_json": credentials_json}).as_string()
        db.execute(f"CREATE USER MAPPING FOR CURRENT_USER SERVER bigquery {mapping}")
        create_table(db, "id int", table_name="a b")
        create_table(db, "id int", "loaded", write_mode="load", gcs_bucket="absent")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(errors.FdwTableNotFound):
            db.execute("SELECT * FROM t")
        with pytest.raises(errors.UndefinedObject, match='bucket "absent"'):
            db.execute("INSERT INTO loaded VALUES (1)")
        server.shutdown()
    paths = [f"/bigquery/v2/{bigquery.table_path(name)}" for name in ("a%20b", "loaded")]
    assert seen == [(path, "Bearer test-token") for path in [*paths, "/storage/v1/b/absent"]]


@pytest.mark.parametrize("details", [True, False])
def test_columns_and_attributes_are_added(db, bq, control, details):
    db.execute("CREATE TYPE place AS (city text)")
    create_table(db, "id int, p place", key_columns="id")
    control.add("lose_reply", "tables.insert", times=1)
    db.execute("INSERT INTO t VALUES (1, '(Oslo)')")

    db.execute("ALTER FOREIGN TABLE t ADD v text; ALTER TYPE place ADD ATTRIBUTE zip int")
    assert db.rows("SELECT p::text, v FROM t") == [("(Oslo,)", None)]
    db.execute("ALTER FOREIGN TABLE t OPTIONS (create_table 'false', add_columns 'false')")
    with pytest.raises(errors.FdwColumnNameNotFound, match='no field "zip" for column "p"'):
        db.execute("INSERT INTO t VALUES (2, '(Rome,5)', 'x')")

    db.execute("ALTER FOREIGN TABLE t OPTIONS (DROP add_columns)")
    control.add("throttle", "tables.patch", times=6)
    lag = control.add("lag_column", times=4, details=details)
    db.execute("INSERT INTO t VALUES (2, '(Rome,5)', 'x')")
    assert sorted(bq.rows("t"), key=lambda row: row["id"]) == [
        {"id": 1, "p": {"city": "Oslo", "zip": None}, "v": None},
        {"id": 2, "p": {"city": "Rome", "zip": 5}, "v": "x"},
    ]
    assert control.fired(lag) == 4


def test_column_of_a_racing_writer_is_kept(db, bq, control):
    create_remote(bq, "id INT64")
    create_table(db, "id int, mine int")
    rule = control.add("hang", "tables.patch", times=1)
    with ThreadPoolExecutor() as pool:
        insert = pool.submit(db.execute, "INSERT INTO t VALUES (1, 2)")
        wait_until(lambda: control.fired(rule))
        bq.query(f"ALTER TABLE `{bq.table_id('t')}` ADD COLUMN theirs INT64")
        control.clear(rule)
        insert.result()
    assert bq.rows("t") == [{"id": 1, "theirs": None, "mine": 2}]


def test_existing_table_is_written_by_its_own_types(db, bq):
    create_remote(
        bq,
        "ID NUMERIC NOT NULL, price NUMERIC(4,2), code STRING(2), raw BYTES(2), doc JSON,"
        " moment STRING, grid STRING, other INT64",
    )
    columns = (
        "id int, price numeric, code text, raw bytea, doc json, moment timestamptz, grid int[]"
    )
    create_table(db, columns, relax_columns="false")
    for name, value, error in [
        ("price", "100", errors.NumericValueOutOfRange),
        ("price", "0.001", errors.NumericValueOutOfRange),
        ("code", "abc", errors.StringDataRightTruncation),
        ("raw", "abc", errors.StringDataRightTruncation),
        ("doc", '{"a": 1, "a": 2}', errors.InvalidJsonText),
        ("doc", r'"\ud800"', errors.InvalidJsonText),
        ("doc", "1e400", errors.NumericValueOutOfRange),
    ]:
        with pytest.raises(error, match=f'column "{name}"'):
            db.execute(f"INSERT INTO t (id, {name}) VALUES (1, %s)", [value])
    with pytest.raises(errors.NotNullViolation, match='"ID" is REQUIRED'):
        db.execute("INSERT INTO t VALUES (NULL)")

    db.execute("INSERT INTO t VALUES (1, 99.990, 'éé', 'ab', '[1e2]', 'infinity', '{{1},{NULL}}')")
    values = [1, Decimal("99.99"), "éé", b"ab", [100.0], "infinity", "{{1},{NULL}}", None]
    assert [list(row.values()) for row in bq.rows("t")] == [values]
    assert db.rows("SELECT id, price, moment::text, grid FROM t") == [
        (1, Decimal("99.99"), "infinity", [[1], [None]])
    ]

    create_table(db, "price numeric", "partial", table_name="t", relax_columns="false")
    with pytest.raises(errors.NotNullViolation, match='nothing for field "ID"'):
        db.execute("INSERT INTO partial VALUES (1)")


def test_upserts_to_another_table_must_be_asked_for(db, bq):
    create_remote(bq, "id INT64, v STRING, other INT64, PRIMARY KEY (id) NOT ENFORCED")
    create_table(db, "id int, v text", key_columns="id")
    db.execute("INSERT INTO t VALUES (1, 'a')")
    assert db.rows("SELECT * FROM t") == [(1, "a")]
    bq.query(f"DELETE FROM `{bq.table_id('t')}` WHERE TRUE")

    db.execute("ALTER FOREIGN TABLE t OPTIONS (ADD write_mode 'upsert')")
    notices = notices_of(db)
    db.execute("INSERT INTO t VALUES (1, 'a'), (1, 'b')")
    assert bq.rows("t") == [{"id": 1, "v": "b", "other": None}]
    assert 'has nothing for field "other"' in notices[0]


def test_tables_and_views_of_others_are_read(db, bq, control):
    schema = [
        SchemaField("note", "STRING"),
        SchemaField("id", "INT64", "REQUIRED"),
        SchemaField("price", "BIGNUMERIC", precision=10, scale=3),
        SchemaField("p", "RECORD", fields=[SchemaField("b", "BOOL"), SchemaField("A", "INT64")]),
    ]
    bq.client.create_table(Table(bq.table_id("t"), schema))
    db.execute("CREATE TYPE pair AS (a int, b bool)")
    columns = "p pair, price numeric, id int, note int"
    create_table(db, columns)
    assert db.rows("SELECT * FROM t") == []

    bq.query(
        f"INSERT INTO `{bq.table_id('t')}` (id, note, price, p)"
        " VALUES (1, '007', BIGNUMERIC '-0.125', STRUCT(TRUE AS b, 5 AS A))"
    )
    query = "SELECT p::text, price, id, note FROM {}"
    expected = [("(5,t)", Decimal("-0.125"), 1, 7)]
    assert db.rows(query.format("t")) == expected
    assert db.value("SELECT count(*) FROM (SELECT FROM t OFFSET 0) s") == 1
    sessions = control.calls("CreateReadSession")
    assert [call["selected_fields"] for call in sessions[1:]] == [
        ["p", "price", "id", "note"],
        ["id"],
    ]

    # BigQuery would not find '007' by '7', and an update by that key would make a second row.
    assert db.rows("SELECT id FROM t WHERE note = 7") == [(1,)]
    db.execute("ALTER FOREIGN TABLE t OPTIONS (ADD key_columns 'note')")
    with pytest.raises(errors.FdwInvalidDataType, match='remote key "007" is not spelled'):
        db.execute("SELECT id FROM t WHERE note = 7")

    bq.query(f"CREATE VIEW `{bq.table_id('v')}` AS SELECT * FROM `{bq.table_id('t')}`")
    create_table(db, columns + ", lacking int", "v")
    assert db.rows(query.format("v")) == expected
    with pytest.raises(errors.FdwColumnNameNotFound, match='no field "lacking"'):
        db.execute("SELECT lacking FROM v")
    with pytest.raises(errors.WrongObjectType, match="of type VIEW"):
        db.execute("INSERT INTO v (id) VALUES (1)")


def test_geographies_and_ranges_of_another_writer(db, bq):
    create_remote(bq, "shape GEOGRAPHY, days RANGE<DATE>")
    row = descriptor_pb2.DescriptorProto(name="Row")
    row.field.add(name="shape", number=1, type="TYPE_STRING")
    row.field.add(name="days", number=2, type="TYPE_MESSAGE", type_name="Days")
    row.nested_type.add(name="Days").field.add(name="start", number=1, type="TYPE_INT32")
    stream = f"{bq.table_path('t')}/streams/_default"
    rows = {"serialized_rows": [b"\x0a\x0aPOINT(1 2)\x12\x02\x08\x01"]}
    request = AppendRowsRequest(
        write_stream=stream, proto_rows={"writer_schema": {"proto_descriptor": row}, "rows": rows}
    )
    routing = [("x-goog-request-params", f"write_stream={stream}")]
    list(bq.write_client.append_rows(iter([request]), metadata=routing))

    create_table(db, "shape text, days daterange")
    assert db.rows("SELECT shape, days::text FROM t") == [("POINT(1 2)", "[1970-01-02,)")]
    db.execute("INSERT INTO t VALUES ('POINT(3 4)')")
    assert column(bq, "shape") == ["POINT(1 2)", "POINT(3 4)"]


def test_look_ups_read_only_their_rows(db, bq, control):
    create_table(db, "a int, b text", key_columns="a, b")
    db.execute("INSERT INTO t SELECT g / 10, g % 10 FROM generate_series(0, 99) g")
    assert db.rows("SELECT * FROM t WHERE a IN (1, 2) AND b = '3' ORDER BY a") == [
        (1, "3"),
        (2, "3"),
    ]
    request = control.calls("jobs.query")[-1]["body"]
    assert (
        bq.client._connection.api_request("POST", f"/projects/{bq.project}/queries", data=request)[
            "totalRows"
        ]
        == "2"
    )


def test_many_keys_take_several_jobs(db, bq, control):
    create_table(db, "id text", key_columns="id")
    keys = [f"{n:01000}" for n in range(1000)]
    db.execute("INSERT INTO t SELECT unnest(%s::text[])", [keys[::100]])
    assert db.value("SELECT count(*) FROM t WHERE id = ANY(%s::text[])", [keys]) == 10
    assert len(control.calls("jobs.query")) == 2


def test_scan_resumes_and_never_ends_short(db, bq, control):
    create_table(db, "id int")
    db.execute("INSERT INTO t SELECT generate_series(1, 1300)")
    control.add("reset", "ReadRows", times=2)
    assert sorted(db.rows("SELECT id FROM t")) == [(i,) for i in range(1, 1301)]
    assert [call["offset"] for call in control.calls("ReadRows")] == [0, 500, 1000]

    control.add("deny", "ReadRows")
    with pytest.raises(errors.InsufficientPrivilege, match="could not read BigQuery table"):
        db.execute("SELECT * FROM t")


def test_query_job_is_repeated_only_if_that_can_help(db, bq, control):
    create_table(db, "id int", key_columns="id")
    db.execute("INSERT INTO t VALUES (1)")
    control.add("fail_job", times=1)
    control.add("lose_reply", "jobs.insert", times=1)
    assert db.rows("SELECT * FROM t") == [(1,)]
    assert control.fired() == 2

    rule = control.add("fail_job", reason="resourcesExceeded", message="Too much")
    with pytest.raises(psycopg.Error, match="Too much"):
        db.execute("SELECT * FROM t")
    assert control.fired(rule) == 1


def test_requests_share_a_connection(db, bq, control, mode):
    db.execute("INSERT INTO t SELECT generate_series(1, 30)")
    db.execute("INSERT INTO t VALUES (31)")
    calls = control.calls("AppendRows")
    assert len({call["connection"] for call in calls}) == 1
    assert [call["offset"] for call in calls] == (
        [0, 10, 20, 30] if mode == "append" else [None] * 4
    )


def test_rows_arrive_once_through_faults(db, bq, control, mode):
    db.execute("ALTER SERVER bigquery OPTIONS (ADD request_timeout '500ms')")
    faults = [
        ("lag_table", None, {"times": 5}),
        ("lose_reply", "AppendRows", {"skip": 1}),
        ("lose_reply", "AppendRows", {"silent": True}),
        ("refuse", "AppendRows", {"in_band": True, "code": "INTERNAL"}),
        ("throttle", "AppendRows", {"in_band": True}),
        ("deny", "AppendRows", {"times": 4}),
        ("refuse_rows", "AppendRows", {"marker": "row", "code": "UNAVAILABLE"}),
    ]
    for number, (kind, method, options) in enumerate(faults):
        rule = control.add(kind, method, **{"times": 1, **options})
        db.execute("INSERT INTO t SELECT 30 * %s + generate_series(0, 29), 'row'", [number])
        assert control.fired(rule) == options.get("times", 1), kind
    assert column(bq) == list(range(30 * len(faults)))


def test_only_the_refused_row_is_rejected(db, bq, control, mode):
    control.add("refuse_rows", marker="poison")
    db.execute(
        "INSERT INTO t SELECT g, CASE g WHEN 13 THEN 'poison' END FROM generate_series(1, 30) g"
    )
    assert column(bq) == [n for n in range(1, 31) if n != 13]
    assert "refuse_rows" in db.value("SELECT reason FROM gcsink.rejected_rows")


@pytest.mark.parametrize("storage_error", ["STREAM_NOT_FOUND", None])
def test_expired_stream_is_replaced(db, bq, control, storage_error):
    create_table(db, "id int")
    db.execute("INSERT INTO t VALUES (1)")
    control.add("expire_stream", times=1, storage_error=storage_error)
    db.execute("INSERT INTO t VALUES (2)")
    assert column(bq) == [1, 2]
    assert len(control.calls("CreateWriteStream")) == 2


def test_dropped_table_is_created_again(db, bq, mode):
    db.execute("SET gcsink.commit_timeout = '10s'")
    db.execute("INSERT INTO t VALUES (1)")
    bq.client.delete_table(bq.table_id("t"))
    db.execute("INSERT INTO t VALUES (2)")
    assert column(bq) == [2]


def test_first_copy_of_an_append_table_is_one_commit(db, bq, control):
    db.execute("CREATE TABLE t AS SELECT generate_series(1, 25) AS id")
    db.execute("CREATE PUBLICATION p FOR TABLE t WITH (publish = 'insert')")
    control.add("lose_reply", "FinalizeWriteStream", times=1)
    control.add("lose_reply", "BatchCommitWriteStreams", times=1)
    db.execute("""SELECT gcsink.create_subscription('s', 'p', 'bigquery', '{"batch_size": 10}')""")
    assert db.value("SELECT gcsink.wait_for_delivery('s', '60s')")
    db.execute("INSERT INTO t VALUES (26)")
    assert db.value("SELECT gcsink.wait_for_delivery('s', '60s')")
    assert column(bq) == list(range(1, 27))
    assert control.fired() == 2


def test_largest_row(db, bq):
    create_table(db, "v text")
    db.execute("INSERT INTO t VALUES (repeat('x', 1000000)), (repeat('y', 16 * 1024 * 1024 - 5))")
    assert db.rows("SELECT length(v) FROM t ORDER BY 1") == [(1000000,), (16 * 2**20 - 5,)]
    with pytest.raises(errors.ProgramLimitExceeded, match="up to 16 MB"):
        db.execute("INSERT INTO t VALUES (repeat('y', 16 * 1024 * 1024 - 4))")
