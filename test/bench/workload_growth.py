"""Jobs ten times as large as others, which should take no more than ten times as long."""

from collections import defaultdict
from functools import partial

from bench.measure import measure, measure_delivery, report
from bench.shapes import CONTENDERS
from bench.workload_cdc import create_source, deliver, read_slot, subscribe, write_backlog
from harness import wait_until

# Eleven times the time for ten times the rows.
TARGET = 0.91


def report_growth(title, rows, small, large):
    """The large job's samples are scaled down, so that the rates compare."""
    for sample in large:
        sample.seconds /= 10
        sample.cpu_seconds /= 10
    report(title, rows, TARGET, {"so many": small, "ten times as many": large})


def create_foreign_tables(db, shape):
    for name, contender in CONTENDERS.items():
        db.execute(
            f'CREATE FOREIGN TABLE "{name}" ({shape.definition})'
            f" SERVER {contender.create_server(db)} OPTIONS (table_name 'remote', key_columns 'id')"
        )


def decode_transaction(db, run, rows):
    """Yields each contender's name and sample, once for each repeat."""
    db.execute("TRUNCATE source")
    for repeat in range(run.repeats):
        db.execute(f"SELECT pg_create_logical_replication_slot('baseline{repeat}', 'pgoutput')")
        for name, contender in CONTENDERS.items():
            subscribe(db, f"{name} {repeat}", contender.create_server(db))
    end = write_backlog(db, run.shape, rows, rows)
    for repeat in range(run.repeats):
        for name, contender in CONTENDERS.items():
            action = partial(deliver, db, f"{name} {repeat}")
            yield name, measure_delivery(db.cluster, contender.service, rows, action)
            db.execute("SELECT gcsink.drop_subscription(%s)", [f"{name} {repeat}"])
        yield "pg_recvlogical", read_slot(db, f"baseline{repeat}", rows, end)
    wait_until(lambda: not db.value("SELECT bool_or(active) FROM pg_replication_slots"))
    db.execute("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")


def huge_cdc(db, run):
    """pg_recvlogical shows how PostgreSQL itself takes the larger job."""
    samples = defaultdict(lambda: ([], []))
    create_source(db, run.shape)
    for size, rows in enumerate([run.rows, 10 * run.rows]):
        for name, sample in decode_transaction(db, run, rows):
            samples[name][size].append(sample)
    for name, (small, large) in samples.items():
        report_growth(f"One transaction by CDC to {name}", run.rows, small, large)


def huge_inserts(db, run):
    """A local table shows the same."""
    sources = {"small": run.rows, "large": 10 * run.rows}
    for source, rows in sources.items():
        db.execute(f"CREATE TABLE {source} ({run.shape.definition})")
        db.execute(f"INSERT INTO {source} {run.shape.select(1, rows)}")
        db.execute(f"VACUUM FREEZE {source}")
    create_foreign_tables(db, run.shape)
    db.execute('CREATE TABLE "a local table" (LIKE small)')

    def measure_insert(name, source):
        # The sender may have gone, and its start would weigh more on the small job.
        db.execute(f'INSERT INTO "{name}" TABLE small LIMIT 1')

        # Else the small job alone would find room in pages that an earlier one has left.
        db.execute('TRUNCATE "a local table"')
        db.execute("VACUUM gcsink.outbox")
        db.execute("CHECKPOINT")
        insert = partial(db.execute, f'INSERT INTO "{name}" TABLE {source}')
        if name not in CONTENDERS:
            return measure(db.cluster, insert)
        return measure_delivery(db.cluster, CONTENDERS[name].service, sources[source], insert)

    for name in [*CONTENDERS, "a local table"]:
        pairs = [[measure_insert(name, source) for source in sources] for _ in range(run.repeats)]
        report_growth(f"One INSERT ... SELECT to {name}", run.rows, *zip(*pairs, strict=True))


def outbox_backlog(db, run):
    """One-row transactions pile up while the sender is held, and an old snapshot keeps them all."""
    db.execute(
        f"""CREATE FOREIGN TABLE remote ({run.shape.definition})
            SERVER {CONTENDERS["Bigtable"].create_server(db)} OPTIONS (key_columns 'id');
            INSERT INTO remote {run.shape.select(0, 0)}"""
    )
    db.connect().execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM pg_class")
    db.execute("SET synchronous_commit = off; SET gcsink.synchronous_commit = off")
    holder = db.connect()

    def write(rows):
        db.execute(
            f"""DO $$ BEGIN FOR n IN 1 .. {rows} LOOP
                    INSERT INTO remote {run.shape.select("n", "n")};
                    COMMIT;
                END LOOP; END $$"""
        )

    def drain():
        holder.execute("ROLLBACK")
        db.execute("SELECT gcsink.wait_for_delivery()")

    written, drained = [], []
    for rows in run.rows // 10, run.rows:
        holder.execute("BEGIN; LOCK gcsink.rounds")
        written.append([measure_delivery(db.cluster, "bigtable", 0, partial(write, rows))])
        drained.append([measure_delivery(db.cluster, "bigtable", rows, drain)])
    report_growth("Writing one-row transactions under an old snapshot", run.rows // 10, *written)
    report_growth("Delivering them", run.rows // 10, *drained)


ON_REQUEST = [huge_cdc, huge_inserts, outbox_backlog]
