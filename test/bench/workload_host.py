"""What gcsink costs its host: when unused, and when a subscription runs."""

import statistics
import subprocess
import time

from bench.measure import check_arrivals, pgbench, rows_received
from bench.shapes import CONTENDERS
from harness.cluster import Cluster
from harness.database import Database

OPTIONS = ["-c4", "-T2", "-Mprepared"]


def prepare(db):
    connection = [f"--host={db.cluster.folder}", f"--port={db.cluster.port}", db.name]
    subprocess.run(["pgbench", "-i", "-q", "-s4", *connection], check=True, capture_output=True)


def compare(title, run, baseline, contender, *options):
    """The two take turns, and the ratio is the median of the pairs', since the machine drifts."""
    pairs = [(baseline(*options), contender(*options)) for _ in range(2 * run.repeats + 1)]
    rates = [statistics.median(side) for side in zip(*pairs, strict=True)]
    low, ratio, high = statistics.quantiles(ours / theirs for theirs, ours in pairs)
    print(
        f"  {title:<36}{rates[0]:>12,.0f}{rates[1]:>12,.0f}{ratio:>7.2f}x"
        f"  (quartiles {low:.2f} and {high:.2f})",
        flush=True,
    )


def pgbench_cost(db, run):
    clusters = [Cluster.create(shared_preload_libraries=name).start() for name in ("", "gcsink")]
    try:
        plain, preloaded = (Database.create(c, "pgbench", extension=False) for c in clusters)
        for database in plain, preloaded, db:
            prepare(database)

        def on(database):
            return lambda *options: pgbench(database, *options)

        print("\npgbench, in transactions a second; unused, the targets are 0.98x and 0.95x")
        print(f"  {'':<36}{'without':>12}{'with':>12}{'ratio':>8}")
        compare("preloaded and unused", run, on(plain), on(preloaded), *OPTIONS)
        compare("the same, -C", run, on(plain), on(preloaded), *OPTIONS, "-C")

        db.execute(
            "CREATE PUBLICATION bench FOR TABLES IN SCHEMA public WITH (publish = 'insert, update')"
        )
        server = CONTENDERS["BigQuery upsert"].create_server(db)
        db.execute(
            f"SELECT gcsink.create_subscription('bench', 'bench', '{server}', '{{}}', false)"
        )

        def subscribed(*options):
            db.execute("SELECT gcsink.resume_subscription('bench')")
            db.execute("SELECT gcsink.wait_for_delivery('bench')")
            before, start = rows_received("bigquery"), time.perf_counter()
            rate = pgbench(db, *options)
            seconds = time.perf_counter() - start

            # What the subscription has left to do counts against it.
            db.execute("SELECT gcsink.wait_for_delivery('bench')")
            rate *= seconds / (time.perf_counter() - start)
            check_arrivals("bigquery", before, 4 * db.value("SELECT count(*) FROM pgbench_history"))
            db.execute("TRUNCATE pgbench_history")
            db.execute("SELECT gcsink.pause_subscription('bench')")
            return rate

        compare("a running subscription", run, on(plain), subscribed, *OPTIONS)
    finally:
        for cluster in clusters:
            cluster.destroy()


WORKLOADS = [pgbench_cost]
