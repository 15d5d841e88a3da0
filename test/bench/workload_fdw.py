"""Scans, look-ups, COPY, UPDATE and DELETE on foreign tables, beside postgres_fdw."""

import json
import os
import urllib.request
from contextlib import contextmanager
from functools import partial

from bench.measure import measure, measure_delivery, report
from bench.shapes import CONTENDERS
from bench.workload_insert import create_postgres_server
from bigquery_double import rest_values, schema, values
from bigquery_double.avro import AvroEncoder
from harness.services import BigQuery

FIRST_KEY = 10**8  # as in test/counting/counting.h
KEYED = ["Bigtable", "Datastore", "BigQuery upsert"]
SMALL_STATEMENTS = 500


def call_endpoint(path, body=None):
    url = os.environ["SANDBOX_COUNT_URL"].replace("/count", path)
    with urllib.request.urlopen(url, body and json.dumps(body).encode()) as reply:
        return json.load(reply)


def parse(field, value):
    if field.repeated:
        return [parse(field.element(), item) for item in value]
    return values.parser(field)(value if isinstance(value, str) else json.dumps(value))


def bigquery_sample(db, bigquery):
    """A query's schema and the source's first row, for the Read API and for jobs.query."""
    path = f"/bigquery/v2/{bigquery.table_path('remote')}"
    columns = call_endpoint(path)["schema"]["fields"]
    fields = schema.from_json({"fields": [c | {"name": f"c{i}"} for i, c in enumerate(columns)]})
    encoder = AvroEncoder(schema.Field("", "STRUCT", fields=fields), True)
    row = json.loads(db.value("SELECT to_json(s)::text FROM source s LIMIT 1"), parse_float=str)
    rows = [list(map(parse, fields, (row | {"id": 0}).values()))]
    data, _ = encoder.encode(rows, 1)
    return {
        "avro_schema": json.dumps(encoder.schema),
        "avro_row": list(data[1:]),
        "look_up": rest_values.page(fields, rows, {}, True) | {"schema": schema.to_json(fields)},
    }


@contextmanager
def filled_tables(db, run):
    """Foreign tables named after the contenders, each of which reads as run.rows rows."""
    columns, bigquery = run.shape.definition, BigQuery()
    create_postgres_server(db)
    db.execute(
        f"""CREATE TABLE source ({columns});
            INSERT INTO source {run.shape.select(FIRST_KEY, FIRST_KEY + run.rows - 1)};
            CREATE TABLE remote ({columns}, PRIMARY KEY (id));
            INSERT INTO remote TABLE source;
            CREATE FOREIGN TABLE postgres_fdw ({columns}) SERVER loopback
                OPTIONS (table_name 'remote')"""
    )
    db.execute("VACUUM FREEZE source, remote")
    for name in KEYED:
        contender = CONTENDERS[name]
        is_bigquery = contender.service == "bigquery"
        server = db.create_server(bigquery) if is_bigquery else contender.create_server(db)
        db.execute(
            f"""CREATE FOREIGN TABLE "{name}" ({columns}) SERVER {server}
                    OPTIONS (table_name 'remote', key_columns 'id');
                INSERT INTO "{name}" SELECT * FROM source LIMIT 1"""
        )
    call_endpoint("/stock", {"rows": run.rows, **bigquery_sample(db, bigquery)})
    try:
        yield
    finally:
        call_endpoint("/stock", {"rows": 0})


def compare(db, run, title, rows, action, tables=KEYED, reset=None, target=None):
    """action(table) returns how many rows it dealt with.

    If it writes them, reset readies postgres_fdw's table, and the others' rows must arrive.
    """
    samples = {table: [] for table in ["postgres_fdw", *tables]}

    def checked(table):
        if (count := action(f'"{table}"')) != rows:
            raise AssertionError(f"{title} on {table} gave {count} rows, not {rows}")

    for _ in range(run.repeats):
        if reset:
            db.execute(reset)
        for table, taken in samples.items():
            act = partial(checked, table)
            if reset and table in CONTENDERS:
                taken.append(measure_delivery(db.cluster, CONTENDERS[table].service, rows, act))
            else:
                taken.append(measure(db.cluster, act))
    report(title, rows, target, samples)


def one_by_one(db, statement, table):
    keys = range(FIRST_KEY, FIRST_KEY + SMALL_STATEMENTS)
    connection = db.connection
    return sum(connection.execute(statement.format(table), [key]).rowcount for key in keys)


def scan(db, table):
    return db.value(f"SELECT count(t.*) FROM (TABLE {table} OFFSET 0) t")


def scans(db, run):
    with filled_tables(db, run):
        compare(db, run, "Scan of all columns", run.rows, partial(scan, db), target=1.5)
        # This leaves out the time that BigQuery takes to run a look-up's job.
        look_up = partial(one_by_one, db, "SELECT * FROM {} WHERE id = %s")
        compare(db, run, "Look-ups, one a statement", SMALL_STATEMENTS, look_up)


def updates_and_deletes(db, run):
    column = next(iter(run.shape.columns))
    refill = "TRUNCATE remote; INSERT INTO remote TABLE source; CHECKPOINT"

    def whole(statement, table):
        return db.execute(statement.format(table)).rowcount

    with filled_tables(db, run):
        for name, statement in (
            ("UPDATE", f"UPDATE {{}} SET {column} = NULL"),
            ("DELETE", "DELETE FROM {}"),
        ):
            title = f"{name}, until delivered"
            small = partial(one_by_one, db, statement + " WHERE id = %s")
            compare(
                db, run, f"{title}, one a statement", SMALL_STATEMENTS, small, KEYED[:2], refill
            )
            compare(db, run, title, run.rows, partial(whole, statement), KEYED, refill)


def copy_from(db, run):
    """postgres_fdw batches COPY from PostgreSQL 16 on, so only there is it a fair baseline."""
    path = db.cluster.folder / "rows.copy"

    def copy(table):
        return db.execute(f"COPY {table} FROM '{path}'").rowcount

    with filled_tables(db, run):
        db.execute(f"COPY source TO '{path}'; ALTER TABLE remote DROP CONSTRAINT remote_pkey")
        compare(
            db,
            run,
            "COPY FROM, until delivered",
            run.rows,
            copy,
            reset="TRUNCATE remote",
            target=2.5,
        )
    path.unlink()


WORKLOADS = [scans, updates_and_deletes, copy_from]
