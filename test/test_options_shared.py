"""Options that all services share, and that one set means the same wherever it is given."""

import time

import psycopg
import pytest

from harness import wait_until
from harness.database import options_clause
from subscribing import Subscription


def create_table(db, service, columns="id int", name="t", **options):
    clause = options_clause({"key_columns": "id"} | options).as_string()
    db.execute(f"CREATE FOREIGN TABLE {name} ({columns}) SERVER {service.name} {clause}")


@pytest.mark.parametrize("limit", [1, 3])
def test_max_in_flight_bounds_the_unanswered_requests(db, bigtable, limit):
    db.create_server(bigtable, max_in_flight=limit, batch_size=1, request_timeout="1min")
    create_table(db, bigtable)
    db.execute("SET gcsink.synchronous_commit = off")
    with bigtable.faults() as faults:
        faults.add("hang", "MutateRows")
        db.execute("INSERT INTO t SELECT generate_series(1, 10)")
        wait_until(lambda: faults.fired() >= limit)
        assert not db.value("SELECT gcsink.wait_for_delivery('bigtable', '200ms')")
        assert faults.fired() == limit


def test_retry_wait_puts_off_the_next_attempt(db, bigtable):
    db.create_server(bigtable, retry_wait="2s")
    create_table(db, bigtable)
    db.execute("INSERT INTO t VALUES (1)")
    bigtable.faults().add("deny", "MutateRows", times=1)
    start = time.monotonic()
    db.execute("INSERT INTO t VALUES (2)")
    wait_until(lambda: len(bigtable.rows("t")) == 2)
    assert time.monotonic() - start >= 1


def test_updatable_and_truncatable_keep_writes_away(db, bigtable):
    db.create_server(bigtable)
    create_table(db, bigtable, truncatable="false")
    db.execute("INSERT INTO t VALUES (1)")
    with pytest.raises(psycopg.Error, match="does not allow truncates"):
        db.execute("TRUNCATE t")
    db.execute("ALTER FOREIGN TABLE t OPTIONS (DROP truncatable, updatable 'false')")
    with pytest.raises(psycopg.Error, match="does not allow deletes"):
        db.execute("DELETE FROM t")
    assert list(bigtable.rows("t")) == [b"1"]


def stored(service, name, options):
    """The rows, and whatever else the options decide, by Google's client."""
    if service.name == "bigtable":
        table = service.table(name)
        rules = {key: each.gc_rule for key, each in table.list_column_families().items()}
        cells = [(row.row_key, row.to_dict()) for row in table.read_rows()]
        return rules, cells if "version_column" in options else service.rows(name)
    if service.name == "datastore":
        return [
            (each.key.parent, each.key.id_or_name, dict(each), each.exclude_from_indexes)
            for each in service.rows(name, namespace=options.get("namespace"))
        ]
    table = service.client.get_table(service.table_id(name)).to_api_repr()
    parts = ["schema", "timePartitioning", "clustering", "tableConstraints", "labels"]
    return [table.get(part) for part in parts], service.rows(name)


ALIKE = {
    "bigtable": [
        {"key_columns": "id, k", "rowkey_delimiter": "|", "column_family": "d", "max_age": "9d"},
        {"storage": "text", "null_mode": "empty", "max_versions": 3},
        {"key_columns": "k, id", "rowkey_format": "ordered"},
        {"layout": "streamsets", "version_column": "id", "version_unit": "ms"},
        {"layout": "seatunnel"},
    ],
    "datastore": [
        {"namespace": "n", "ancestor": "key(A, 1)", "ancestor_columns": "B:k"},
        {"index_strategy": "custom", "indexed_columns": "k"},
        {"index_strategy": "none", "use_transactions": "false"},
    ],
    "bigquery": [
        {"partition_by": "at", "partition_type": "month", "partition_expiration": "9000d"},
        {"write_mode": "merge", "cluster_by": "k", "all_nullable": "false"},
        {"numeric_as": "record", "special_floats": "clamp", "sanitize_names": "strict"},
    ],
}


def test_options_give_a_foreign_table_and_a_subscription_the_same(db, service):
    columns = 'id bigint, k text NOT NULL, "a b" numeric, f float8, at timestamptz, nothing int'
    row = "(7, 'x', 1.50, 'Infinity', date_trunc('day', now()), NULL)"
    sets = [{}, *ALIKE[service.name]]
    db.create_server(service)
    with db.connection.transaction():
        for n, options in enumerate(sets):
            create_table(db, service, columns, f"f{n}", **options)
            db.execute(f"CREATE TABLE s{n} ({columns}, PRIMARY KEY (id))")
            db.execute(f"ALTER TABLE s{n} REPLICA IDENTITY FULL")
            db.execute(f"INSERT INTO f{n} VALUES {row}; INSERT INTO s{n} VALUES {row}")
    Subscription(db, service, table_options={f"s{n}": each for n, each in enumerate(sets)})
    assert db.value("SELECT gcsink.wait_for_delivery(timeout => '2 min')")
    for n, options in enumerate(sets[1:], 1):
        found = stored(service, f"f{n}", options)
        assert found == stored(service, f"s{n}", options), options
        assert found != stored(service, "f0", options), options
