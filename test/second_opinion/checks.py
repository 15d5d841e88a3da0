"""gcsink's GoogleSQL, REST calls and Avro reading against bqemulator. See "make second-opinion".

That emulator has no CDC ingestion, gets exactly-once rules wrong and does not decode hexadecimal
escapes in strings, so those are not tried.
"""

import os
import socket
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from harness import wait_until
from harness.services import BigQuery

COLUMNS = "id bigint, name text, score float8, flag bool, day date, at timestamptz, raw bytea"
REMOTE_COLUMNS = (
    "id INT64, name STRING, score FLOAT64, flag BOOL, day DATE, `at` TIMESTAMP, raw BYTES"
)
ROWS = r"""(1, 'O''Neil', 0.5, true, '2024-02-29', '2024-01-01 00:00:00.000001Z', '\x00ff'),
           (2, 'é\', -1.25, false, '1969-12-31', '1969-12-31 23:59:59Z', '\x27'),
           (3, NULL, NULL, NULL, NULL, NULL, NULL)"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("emulator")


@pytest.fixture(scope="module")
def ports(folder):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = [each.getsockname()[1] for each in (a, b)]
    command = [os.environ["EMULATOR_PYTHON"], Path(__file__).with_name("serve.py")]
    with subprocess.Popen([*command, *map(str, ports), folder], cwd=folder) as emulator:
        try:
            wait_until(lambda: emulator.poll() is not None or all(map(is_listening, ports)))
            assert emulator.poll() is None
            yield ports
        finally:
            emulator.kill()


@pytest.fixture
def bq(db, ports):
    service = BigQuery()
    service.url, service.host = f"http://127.0.0.1:{ports[0]}", f"127.0.0.1:{ports[1]}"
    service.create_dataset()
    db.create_server(service, max_retries=2)
    db.execute("SET gcsink.commit_timeout = '10s'")
    db.execute(f"CREATE TABLE twin ({COLUMNS}); INSERT INTO twin VALUES {ROWS}")
    return service


@pytest.fixture
def filled(db, bq):
    """A table that Google's client made, with the rows of the local twin."""
    bq.query(f"CREATE TABLE `{bq.table_id('t')}` ({REMOTE_COLUMNS})")
    bq.query(
        rf"""INSERT INTO `{bq.table_id("t")}` VALUES
             (1, "O'Neil", 0.5, true, DATE '2024-02-29',
              TIMESTAMP '2024-01-01 00:00:00.000001+00', FROM_HEX('00ff')),
             (2, 'é\\', -1.25, false, DATE '1969-12-31',
              TIMESTAMP '1969-12-31 23:59:59+00', FROM_HEX('27')),
             (3, NULL, NULL, NULL, NULL, NULL, NULL)"""
    )
    db.execute(f"CREATE FOREIGN TABLE t ({COLUMNS}) SERVER bigquery")
    return bq


def remote_rows(service):
    return sorted(tuple(row.values()) for row in service.rows("t"))


def test_table_creation_and_appends(db, bq):
    db.execute(f"CREATE FOREIGN TABLE t ({COLUMNS}) SERVER bigquery")
    db.execute("INSERT INTO t TABLE twin")
    assert remote_rows(bq) == db.rows("TABLE twin ORDER BY id")


def test_adding_a_column(db, filled):
    db.execute("ALTER FOREIGN TABLE t ADD extra int; INSERT INTO t (id) VALUES (4)")
    assert filled.client.get_table(filled.table_id("t")).schema[-1].name == "extra"


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM {}",
        "SELECT raw, id FROM {}",
        "SELECT id FROM {} WHERE id > 1",
        "SELECT id FROM {} WHERE id IN (1, 3) OR score < 0",
        "SELECT id FROM {} WHERE name <> 'é'",
        "SELECT id FROM {} WHERE name LIKE 'O%'",
        "SELECT id FROM {} WHERE name IS NULL",
        "SELECT id FROM {} WHERE day < '2000-01-01' AND NOT flag",
        "SELECT id FROM {} WHERE at > '2024-01-01Z'",
        r"SELECT id FROM {} WHERE raw = '\x27'",
    ],
)
def test_reading(db, filled, query):
    foreign, local = (sorted(db.rows(query.format(name)), key=repr) for name in ("t", "twin"))
    assert foreign == local


@pytest.mark.parametrize(
    "query",
    [
        "SELECT day FROM {} ORDER BY day DESC LIMIT 2",
        "SELECT count(*), count(name), min(day), max(at) FROM {}",
        "SELECT flag, count(DISTINCT name) FROM {} GROUP BY flag",
        "SELECT sum(id) FROM {}",
    ],
)
def test_queries(db, filled, query):
    """The emulator keeps no result table for gcsink to read, so Google's client runs the text."""
    plan = db.value(f"EXPLAIN (VERBOSE, FORMAT JSON) {query.format('t')}")[0]["Plan"]
    while "Remote SQL" not in plan:
        (plan,) = plan["Plans"]
    rows = [tuple(row.values()) for row in filled.query(plan["Remote SQL"])]
    assert Counter(rows) == Counter(db.rows(query.format("twin")))


def test_merge(db, filled):
    db.execute("ALTER FOREIGN TABLE t OPTIONS (key_columns 'id', write_mode 'merge')")
    for table in ("t", "twin"):
        db.execute(f"INSERT INTO {table} (id, name) VALUES (4, 'new')")
    assert db.value("SELECT gcsink.wait_for_delivery('bigquery', '20s')")
    assert remote_rows(filled) == db.rows("TABLE twin ORDER BY id")


def load_twin(db, server, options=""):
    """Without the bytes, since the emulator does not decode their base64."""
    db.execute(f"CREATE FOREIGN TABLE t ({COLUMNS}) SERVER {server}")
    db.execute(f"ALTER FOREIGN TABLE t OPTIONS (write_mode 'load'{options})")
    db.execute("UPDATE twin SET raw = NULL; INSERT INTO t TABLE twin")
    assert db.value("SELECT gcsink.wait_for_delivery(%s, '20s')", [server])


def test_a_load_by_direct_upload(db, bq):
    load_twin(db, "bigquery")
    assert remote_rows(bq) == db.rows("TABLE twin ORDER BY id")


def test_a_load_from_a_bucket(db, bq, folder):
    """The emulator has no Cloud Storage, so it gets the double's object and job."""
    double = BigQuery(bq.project, bq.dataset)
    db.create_server(double, "staged")
    load_twin(db, "staged", f", gcs_bucket '{bq.project}', create_bucket 'true'")
    [upload], [job] = map(double.faults().calls, ["objects.insert", "jobs.insert"])
    path = folder / bq.project / upload["options"]["name"]
    path.parent.mkdir(parents=True)
    path.write_text(upload["body"])
    bq.query(f"CREATE TABLE `{bq.table_id('t')}` ({REMOTE_COLUMNS})")
    bq.client.create_job(job["body"]["configuration"]).result()
    assert remote_rows(bq) == db.rows("TABLE twin ORDER BY id")


def test_import(db, filled):
    db.execute(
        f"CREATE SCHEMA s; IMPORT FOREIGN SCHEMA {filled.dataset} FROM SERVER bigquery INTO s"
    )
    assert db.rows("TABLE s.t ORDER BY id") == db.rows("TABLE twin ORDER BY id")
