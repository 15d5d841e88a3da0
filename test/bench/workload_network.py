"""Bulk workloads with slow replies and with TLS, each beside the same without."""

import json
import os
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

from bench.measure import measure, measure_delivery, report
from bench.shapes import CONTENDERS
from bench.workload_cdc import create_source, deliver, subscribe_and_pause, write_backlog
from bench.workload_copy import subscribe as subscribe_to_copy
from bench.workload_fdw import KEYED, filled_tables, scan
from harness.daemons import counting_endpoint
from harness.database import Database
from harness.services import SERVICES, unique_name
from secured.issuer import Authority, Issuer

LATENCY_MS = 20


@contextmanager
def other_endpoint(latency_ms=0, certificate=None):
    """Yields a context manager, inside which the services are those of this endpoint."""
    endpoint = counting_endpoint(Path(os.environ["SANDBOX_DIR"]), latency_ms, certificate)
    try:
        endpoint.wait_until_ready()
        yield partial(patch.dict, os.environ, endpoint.variables)
    finally:
        endpoint.stop()


def compare_ways(db, run, ways, target):
    """ways maps a name to an endpoint's context manager and a function that makes a server."""
    create_source(db, run.shape)
    servers = {}
    for name, contender in CONTENDERS.items():
        for way, (environment, create_server) in ways.items():
            with environment():
                server = servers[name, way] = create_server(contender)
            db.execute(
                f'CREATE FOREIGN TABLE "{name} {way}" ({run.shape.definition})'
                f" SERVER {server} OPTIONS (table_name 'remote', key_columns 'id')"
            )
            for repeat in range(run.repeats):
                subscribe_and_pause(db, f"{name} {way} {repeat}", server)
    write_backlog(db, run.shape, run.rows, 1000)

    def by_cdc(name, repeat):
        deliver(db, f"{name} {repeat}")

    def by_insert(name, _repeat):
        db.execute(f'INSERT INTO "{name}" SELECT * FROM source')

    def by_copy(_name, _repeat):
        deliver(db, "copy")

    actions = {"CDC": by_cdc, "INSERT ... SELECT": by_insert, "Initial copy": by_copy}
    for title, action in actions.items():
        for name, contender in CONTENDERS.items():
            samples = {way: [] for way in ways}
            for repeat in range(run.repeats):
                for way, (environment, _) in ways.items():
                    act = partial(action, f"{name} {way}", repeat)
                    if action is by_copy:
                        subscribe_to_copy(db, servers[name, way], copy_data=True, enabled=False)
                    db.execute("CHECKPOINT")
                    with environment():
                        sample = measure_delivery(db.cluster, contender.service, run.rows, act)
                    samples[way].append(sample)
                    db.execute(
                        "SELECT gcsink.drop_subscription(name) FROM gcsink.subscriptions"
                        " WHERE state <> 'paused'"
                    )
            report(f"{title} to {name}", run.rows, target, samples)


def slow_replies(db, run):
    def plain(contender):
        return contender.create_server(db)

    with other_endpoint(LATENCY_MS) as slowly:
        ways = {"at once": (nullcontext, plain), f"after {LATENCY_MS} ms": (slowly, plain)}
        compare_ways(db, run, ways, target=0.8)


def slow_scans(db, run):
    def scan_all(database, name):
        if (count := scan(database, f'"{name}"')) != run.rows:
            raise AssertionError(f"a scan of {name} gave {count} rows, not {run.rows}")

    with ExitStack() as stack:
        slow_db = Database.create(db.cluster, "slow")
        stack.callback(slow_db.drop)
        stack.enter_context(filled_tables(db, run))
        slowly = stack.enter_context(other_endpoint(LATENCY_MS))
        stack.enter_context(slowly())
        stack.enter_context(filled_tables(slow_db, run))
        ways = {"at once": db, f"after {LATENCY_MS} ms": slow_db}
        for name in KEYED:
            samples = {way: [] for way in ways}
            for _ in range(run.repeats):
                for way, database in ways.items():
                    samples[way].append(measure(db.cluster, partial(scan_all, database, name)))
            report(f"Scan of {name}", run.rows, 0.8, samples)


def tls(db, run):
    authority = Authority(Path(os.environ["SANDBOX_DIR"]))
    issuer = Issuer(authority)

    def secured(contender):
        grpc, rest = (
            "localhost:" + os.environ[variable].rpartition(":")[2]
            for variable in ("BIGTABLE_EMULATOR_HOST", "BIGQUERY_EMULATOR_HOST")
        )
        options = {"emulator_host": None, "endpoint": grpc, "ca_file": authority.ca_file}
        options |= {
            "bigtable": {"admin_endpoint": grpc},
            "bigquery": {"emulator_url": None, "rest_endpoint": rest, "storage_endpoint": rest},
        }.get(contender.service, {})
        service = SERVICES[contender.service]()
        server = db.create_server(service, unique_name("server_"), **options, **contender.options)
        key = json.dumps(issuer.key())
        db.execute(
            f"CREATE USER MAPPING FOR CURRENT_USER SERVER {server}"
            f" OPTIONS (credentials_json $key${key}$key$)"
        )
        return server

    with issuer.tls, issuer.plain, other_endpoint(certificate=authority.server_file) as endpoint:
        plain = (endpoint, lambda contender: contender.create_server(db))
        compare_ways(db, run, {"plaintext": plain, "TLS": (endpoint, secured)}, target=None)


WORKLOADS = [slow_replies, slow_scans]
ON_REQUEST = [tls]
