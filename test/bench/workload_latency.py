"""Many small commits, and the time from a commit to its acknowledgement."""

import statistics
import subprocess
import time

from bench.measure import Sample, check_arrivals, measure_delivery, pgbench, report, rows_received
from bench.shapes import CONTENDERS
from bench.workload_cdc import create_source, deliver, subscribe
from bench.workload_network import LATENCY_MS, other_endpoint

CLIENTS = 32
SECONDS = 4
PROBE_MS = 10


def insert_script(db, table, shape):
    select = shape.select(":id", ":id")
    return db.cluster.file("script", f"\\set id random(1, 1e9)\nINSERT INTO {table} {select};\n")


def small_commits(db, run):
    """No client can commit more often than the service replies, and that is the baseline."""
    limit = CLIENTS * 1000 // LATENCY_MS
    commits = limit * SECONDS
    samples = {"the limit": [Sample(SECONDS, 0, 0)]}
    with other_endpoint(LATENCY_MS) as slowly, slowly():
        for name, contender in CONTENDERS.items():
            db.execute(
                f"CREATE FOREIGN TABLE remote ({run.shape.definition})"
                f" SERVER {contender.create_server(db)} OPTIONS (key_columns 'id')"
            )
            script = insert_script(db, "remote", run.shape)
            options = ["-Mprepared", f"-c{CLIENTS}", f"-t{commits // CLIENTS}", f"-f{script}"]
            pgbench(db, *options)
            samples[name] = []
            for _ in range(run.repeats):
                rates = []
                sample = measure_delivery(
                    db.cluster,
                    contender.service,
                    commits,
                    lambda rates=rates, options=options: rates.append(pgbench(db, *options)),
                )
                # pgbench's rate leaves out the time to connect.
                sample.seconds = commits / rates[0]
                samples[name].append(sample)
            db.execute("DROP FOREIGN TABLE remote")
    report(f"One-row commits, {CLIENTS} clients, {LATENCY_MS} ms replies", commits, 0.8, samples)


def probe(db, service, running):
    """Milliseconds from a commit until the endpoint has counted all that was committed by then."""
    before = rows_received(service)
    waits = []
    while running():
        committed = db.value("SELECT pg_sequence_last_value('numbers')") or 0
        start = time.perf_counter()
        while rows_received(service) - before < committed:
            pass
        wait = 1000 * (time.perf_counter() - start)

        # A long wait also stands for the probes that it has kept from being made.
        waits += [wait - late for late in range(0, int(wait) + 1, PROBE_MS)]
        time.sleep(PROBE_MS / 1000)
    return waits


def cdc_latency(db, run):
    """A row is numbered just before its commit, so this overstates the time a little."""
    create_source(db, run.shape)
    script = db.cluster.file(
        "script",
        f"WITH n AS (SELECT nextval('numbers') AS id) INSERT INTO source"
        f" SELECT r.* FROM n, LATERAL ({run.shape.select('n.id', 'n.id')}) r;\n",
    )
    print("\nCDC at 5,000 transactions a second, commit to arrival; the target is a p99 of 10 ms")
    print(f"  {'':<24}{'tps':>12}{'median ms':>12}{'p99 ms':>10}")
    for name, contender in CONTENDERS.items():
        db.execute("TRUNCATE source; DROP SEQUENCE IF EXISTS numbers; CREATE SEQUENCE numbers")
        subscribe(db, name, contender.create_server(db))
        deliver(db, name)
        options = ["-n", "-Mprepared", "-c4", "-R5000", f"-T{SECONDS * run.repeats}", f"-f{script}"]
        before = rows_received(contender.service)
        with subprocess.Popen(["pgbench", *options, db.name], stdout=subprocess.DEVNULL) as load:
            waits = probe(db, contender.service, lambda load=load: load.poll() is None)
        rows = db.value("SELECT count(*) FROM source")
        db.execute("SELECT gcsink.wait_for_delivery()")
        check_arrivals(contender.service, before, rows)
        rate = rows / (SECONDS * run.repeats)
        p99 = statistics.quantiles(waits, n=100)[-1]
        print(f"  {name:<24}{rate:>12,.0f}{statistics.median(waits):>12.1f}{p99:>10.1f}")
        db.execute("SELECT gcsink.drop_subscription(%s)", [name])


WORKLOADS = [small_commits, cdc_latency]
