"""The first copy of a table, and verify(), each beside COPY TO."""

from functools import partial

from bench.measure import measure, measure_delivery, report
from bench.shapes import CONTENDERS
from bench.workload_cdc import create_source, deliver


def fill_source(db, run):
    create_source(db, run.shape)
    db.execute(f"INSERT INTO source {run.shape.select(1, run.rows)}")
    db.execute("VACUUM FREEZE source")
    db.execute("CHECKPOINT")


def measure_baseline(db):
    return measure(db.cluster, partial(db.execute, "COPY source TO '/dev/null' (FORMAT binary)"))


def subscribe(db, server, **arguments):
    db.execute(
        "SELECT gcsink.create_subscription('copy', 'bench', %(server)s,"
        " copy_data => %(copy_data)s, enabled => %(enabled)s)",
        {"server": server, **arguments},
    )


def initial_copy(db, run):
    fill_source(db, run)
    samples = {name: [] for name in ["COPY TO /dev/null", *CONTENDERS]}
    for _ in range(run.repeats):
        samples["COPY TO /dev/null"].append(measure_baseline(db))
        for name, contender in CONTENDERS.items():
            subscribe(db, contender.create_server(db), copy_data=True, enabled=False)
            action = partial(deliver, db, "copy")
            samples[name].append(measure_delivery(db.cluster, contender.service, run.rows, action))
            db.execute("SELECT gcsink.drop_subscription('copy')")
    report("Initial copy", run.rows, 0.4, samples)


def verify(db, run):
    """The counting endpoint stores nothing, so this leaves out reading the destination."""

    def find_all_missing():
        if (missing := db.value("SELECT missing FROM gcsink.verify('copy')")) != run.rows:
            raise AssertionError(f"verify found {missing} rows missing, not {run.rows}")

    fill_source(db, run)
    samples = {name: [] for name in ["COPY TO /dev/null", *CONTENDERS]}
    for _ in range(run.repeats):
        samples["COPY TO /dev/null"].append(measure_baseline(db))
        for name, contender in CONTENDERS.items():
            subscribe(db, contender.create_server(db), copy_data=False, enabled=True)
            samples[name].append(measure(db.cluster, find_all_missing))
            db.execute("SELECT gcsink.drop_subscription('copy')")
    report("verify against an empty destination", run.rows, None, samples)


WORKLOADS = [initial_copy, verify]
