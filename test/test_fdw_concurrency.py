"""Foreign tables under several sessions, and in transactions out of the ordinary."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from psycopg import errors

from bench.measure import measure
from harness import wait_until
from harness.database import Database


def create_table(db, service, name="ft"):
    db.execute(
        f"""CREATE FOREIGN TABLE {name} (id int, n int) SERVER {db.create_server(service)}
                OPTIONS (key_columns 'id');
            INSERT INTO {name} VALUES (1, 0)"""
    )


def test_lock_modes(db, bigtable, tmp_path):
    pgxs = Path(subprocess.check_output(["pg_config", "--pgxs"], text=True).strip())
    tester = pgxs.parents[1] / "test/isolation/pg_isolation_regress"
    if not tester.exists():
        pytest.skip("this PostgreSQL has no pg_isolation_regress")
    create_table(db, bigtable)
    folders = [f"--inputdir={Path(__file__).parent / 'isolation'}", f"--outputdir={tmp_path}"]
    done = subprocess.run([tester, "--use-existing", f"--dbname={db.name}", *folders, "locks"])
    assert done.returncode == 0, (tmp_path / "regression.diffs").read_text()


@pytest.mark.parametrize("waits", ["on", "off"])
@pytest.mark.parametrize("rounds", [3, pytest.param(100, marks=pytest.mark.soak)])
def test_eight_clients_lose_no_update(db, service, waits, rounds):
    create_table(db, service)

    def increment(connection):
        connection.execute(f"SET gcsink.synchronous_commit = {waits}")
        update = "UPDATE ft SET n = n + 1 WHERE id = 1 RETURNING n"
        return [connection.execute(update).fetchone()[0] for _ in range(rounds)]

    with ThreadPoolExecutor(8) as pool:
        seen = [n for each in pool.map(increment, [db.connect() for _ in range(8)]) for n in each]
    assert sorted(seen) == list(range(1, 8 * rounds + 1))
    assert db.value("SELECT n FROM ft") == 8 * rounds


def test_prepared_transaction_across_services(db, bigtable, datastore, bigquery):
    services = (bigtable, datastore, bigquery)
    db.execute("CREATE TABLE local (id int, n int)")
    for service in services:
        create_table(db, service, service.name)
    tables = ["local", *(service.name for service in services)]
    for key, gid in ((2, f"{db.name}_kept"), (3, f"{db.name}_undone")):
        inserts = "".join(f"INSERT INTO {table} VALUES ({key}, 0);" for table in tables)
        db.execute(f"BEGIN; {inserts} PREPARE TRANSACTION '{gid}'")
    everything = " UNION ALL ".join(f"SELECT id FROM {table} WHERE id > 1" for table in tables)
    assert db.rows(everything) == []
    with pytest.raises(errors.LockNotAvailable):
        db.execute("SET LOCAL lock_timeout = '10ms'; DELETE FROM bigtable WHERE id = 2")

    db.execute(f"ROLLBACK PREPARED '{db.name}_undone'")
    db.execute(f"COMMIT PREPARED '{db.name}_kept'")
    assert db.rows(everything) == [(2,)] * 4
    assert [len(service.rows(service.name)) for service in services] == [2, 2, 2]


def test_a_standby_reads_and_waits_for_delivery(new_cluster, bigtable):
    primary, standby = new_cluster(), new_cluster()
    db = Database.create(primary, "shop")
    create_table(db, bigtable)
    standby.stop()
    shutil.rmtree(standby.data)
    primary.run("pg_basebackup", "--checkpoint=fast", "--no-sync", "-R", f"--pgdata={standby.data}")
    standby.configure(port=standby.port, unix_socket_directories=standby.folder)
    reader = Database(standby.start(), "shop")
    assert reader.rows("SELECT * FROM ft") == [(1, 0)]

    with bigtable.faults() as faults:
        faults.add("refuse", "MutateRows")
        db.execute("SET gcsink.synchronous_commit = off; UPDATE ft SET n = 1")
        written = db.value("SELECT pg_current_wal_lsn()")
        wait_until(lambda: reader.value("SELECT pg_last_wal_replay_lsn() >= %s", [written]))
        with pytest.raises(errors.ObjectNotInPrerequisiteState, match="have not been delivered"):
            reader.execute("SET LOCAL gcsink.commit_timeout = '50ms'; SELECT * FROM ft")
    assert reader.rows("SELECT * FROM ft") == [(1, 1)]
    db.close()
    reader.close()


@pytest.mark.soak
def test_ten_million_rows_are_read_back_in_bounded_memory(db, bigtable):
    create_table(db, bigtable)

    def transact():
        db.execute("BEGIN; INSERT INTO ft SELECT g, g FROM generate_series(1, 10000000) g")
        assert db.rows("SELECT count(*), sum(n) FROM ft") == [(10**7, 10**7 * (10**7 + 1) // 2)]
        assert db.value("SELECT n FROM ft WHERE id = 7654321") == 7654321
        joined = "DELETE FROM ft USING (VALUES (0), (0)) v (x) WHERE id % 2 = x"
        assert db.execute(joined).rowcount == 10**7 // 2
        db.execute("ROLLBACK")

    assert measure(db.cluster, transact).peak_bytes < 100 << 20
    assert bigtable.rows("ft") == {b"1": {"cf:n": bytes(4)}}


@pytest.mark.parametrize(
    ("method", "event"), [("MutateRows", "GcsinkEarlierWrites"), ("ReadRows", "GcsinkService")]
)
def test_a_waiting_read_says_what_for(db, bigtable, method, event):
    create_table(db, bigtable)
    is_named = db.connection.info.server_version >= 170000
    waiting = "SELECT wait_event_type, wait_event FROM pg_stat_activity WHERE pid = %s"
    expected = [("Extension", event if is_named else "Extension")]
    with db.connect() as reader, ThreadPoolExecutor() as pool:
        pid = reader.info.backend_pid
        with bigtable.faults() as faults:
            faults.add("hang" if method == "ReadRows" else "refuse", method)
            db.execute("SET gcsink.synchronous_commit = off; INSERT INTO ft VALUES (1, 7)")
            read = pool.submit(reader.execute, "SELECT n FROM ft")
            wait_until(lambda: db.rows(waiting, [pid]) == expected)
        assert read.result().fetchall() == [(7,)]
