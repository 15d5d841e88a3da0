"""Writes to foreign tables that depend on what is there already, or on what the service refuses."""

import pytest
from psycopg import errors

LOOK_UPS = {"bigtable": "ReadRows", "datastore": "Lookup", "bigquery": "jobs.query"}


def create_table(db, service, columns="id int, v text", options=""):
    db.execute(
        f"""CREATE FOREIGN TABLE ft ({columns}) SERVER {db.create_server(service)}
            OPTIONS (key_columns 'id' {options})"""
    )


def create_alias(db, service, name, columns, key="id"):
    db.execute(
        f"""CREATE FOREIGN TABLE {name} ({columns}) SERVER {service.name}
            OPTIONS (table_name 'ft', key_columns '{key}')"""
    )


def test_a_join_changes_a_row_once_past_work_mem(db, bigtable):
    create_table(db, bigtable, "id int, n int")
    db.execute("BEGIN; SET LOCAL work_mem = '64kB'")
    db.execute("INSERT INTO ft SELECT g, 0 FROM generate_series(1, 20000) g")
    thrice = "(SELECT g % 20000 + 1 AS id FROM generate_series(1, 60000) g) s WHERE ft.id = s.id"
    assert db.execute(f"UPDATE ft SET n = n + 1, id = -ft.id FROM {thrice}").rowcount == 20000
    assert db.rows("SELECT count(*), max(id), sum(n) FROM ft") == [(20000, -1, 20000)]
    assert db.execute(f"DELETE FROM ft USING {thrice} * -1").rowcount == 20000
    db.execute("ROLLBACK")


def test_two_parts_of_a_statement_change_a_row_once(db, bigtable):
    create_table(db, bigtable)
    db.execute("INSERT INTO ft VALUES (1, 'a'), (2, 'b')")
    statement = "WITH late AS (UPDATE ft SET v = 'late') DELETE FROM ft WHERE id = 1"
    assert db.execute(statement).rowcount == 1
    assert db.rows("SELECT * FROM ft") == [(2, "late")]


def test_new_keys_are_looked_up_together(db, service):
    create_table(db, service)
    db.execute("INSERT INTO ft SELECT g * 2, 'old' FROM generate_series(1, 100) g")
    faults = service.faults()
    before = len(faults.calls(LOOK_UPS[service.name]))
    insert = "INSERT INTO ft SELECT g % 300, 'new' FROM generate_series(1, 400) g"
    assert db.execute(insert + " ON CONFLICT DO NOTHING").rowcount == 200
    assert db.execute("UPDATE ft SET id = id + 1000").rowcount == 300
    # Datastore defers some keys, and is asked for those again.
    assert len(faults.calls(LOOK_UPS[service.name])) - before < 100

    with pytest.raises(errors.UniqueViolation, match=r"Key \(1299\) already exists"):
        db.execute("UPDATE ft SET id = id + 299 WHERE id < 1100")
    assert db.rows("SELECT count(*), min(id) FROM ft WHERE v = 'old'") == [(100, 1002)]
    assert len(service.rows("ft")) == 300


def test_copy_sends_its_rows_together(db, service):
    create_table(db, service)
    with db.connection.transaction():
        with db.connection.cursor().copy("COPY ft FROM STDIN") as copy:
            copy.write("".join(f"{n}\tv\n" for n in range(400)))
        assert db.rows("SELECT row_count FROM gcsink.outbox") == [(400,)]
    method = {"bigtable": "MutateRows", "datastore": "Commit", "bigquery": "AppendRows"}
    assert (
        len([call for call in service.faults().calls(method[service.name]) if call["row_count"]])
        < 20
    )
    assert len(service.rows("ft")) == 400


def test_a_moved_row_meets_the_keys_that_triggers_write(db, bigtable):
    create_table(db, bigtable)
    db.execute(
        """INSERT INTO ft VALUES (1, 'a'), (2, 'b'), (3, 'c');
           CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$
           BEGIN EXECUTE TG_ARGV[0] USING NEW.id; RETURN NEW; END $$;
           CREATE TRIGGER t AFTER UPDATE OF id ON ft FOR EACH ROW
               EXECUTE FUNCTION meddle('UPDATE ft SET v = upper(v) WHERE id = $1');
           UPDATE ft SET id = 4 WHERE id = 1;
           CREATE OR REPLACE TRIGGER t BEFORE UPDATE OF id ON ft FOR EACH ROW
               EXECUTE FUNCTION meddle('DELETE FROM ft WHERE id = $1');
           UPDATE ft SET id = 3 WHERE id = 2;
           CREATE OR REPLACE TRIGGER t BEFORE UPDATE OF id ON ft FOR EACH ROW
               EXECUTE FUNCTION meddle('INSERT INTO ft VALUES ($1)')"""
    )
    with pytest.raises(errors.UniqueViolation):
        db.execute("UPDATE ft SET id = 5 WHERE id = 4")
    assert db.rows("SELECT * FROM ft ORDER BY id") == [(3, "b"), (4, "A")]


@pytest.mark.parametrize("service", ["datastore", "bigquery"], indirect=True)
def test_on_error_reject(db, service):
    create_table(db, service, "id int, day date", ", on_error 'reject'")
    warnings = []
    db.connection.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    rejected = """SELECT operation, row_number, "row" FROM gcsink.rejected_rows ORDER BY 1, 2"""
    insert = "INSERT INTO ft VALUES (1, '2024-01-01'), (2, 'infinity'), (NULL, NULL), (4, NULL)"
    db.execute(f"BEGIN; {insert}; ROLLBACK")
    assert db.rows(rejected) == []

    assert db.rows(insert + " RETURNING id") == [(1,), (4,)]
    assert warnings[-1] == '2 rows were not written to foreign table "ft"'
    assert db.execute("UPDATE ft SET day = '-infinity' WHERE id = 4").rowcount == 0
    with pytest.raises(errors.DatetimeFieldOverflow):
        db.execute("UPDATE ft SET id = 5, day = 'infinity' WHERE id = 4")
    assert db.rows(rejected) == [
        ("insert", 2, {"id": 2, "day": "infinity"}),
        ("insert", 3, {"id": None, "day": None}),
        ("update", 1, {"id": 4, "day": "-infinity"}),
    ]
    assert len(service.rows("ft")) == 2

    # A retry never overwrites a newer write.
    db.execute("UPDATE ft SET day = '2000-01-01' WHERE id = 4")
    db.execute(f"ALTER SERVER {service.name} OPTIONS (ADD on_unrepresentable 'clamp')")
    db.execute("SELECT gcsink.retry_rejected()")
    assert db.rows("SELECT id, day::text FROM ft WHERE id = 4") == [(4, "2000-01-01")]
    assert db.rows("SELECT day::text FROM ft WHERE id = 2") == [("9999-12-31",)]
    assert [row["id"] for _, _, row in db.rows(rejected)] == [None]


def test_only_a_later_write_supersedes_a_rejected_row(db, datastore):
    create_table(db, datastore, "id int, day date", ", on_error 'reject'")
    good, bad = "'2024-01-01'", "'infinity'"
    db.execute(f"INSERT INTO ft VALUES (1, {good}), (1, {bad}), (2, {bad}), (2, {good})")
    db.execute(f"INSERT INTO ft VALUES (3, {good}); UPDATE ft SET day = {bad} WHERE id = 3")
    db.execute("SET gcsink.synchronous_commit = off")
    with datastore.faults() as faults:
        faults.add("deny")
        db.execute(f"INSERT INTO ft VALUES (4, {good})")
        db.execute(f"INSERT INTO ft VALUES (4, {bad})")
    db.execute("ALTER FOREIGN TABLE ft ALTER day OPTIONS (on_unrepresentable 'null')")
    assert db.value("SELECT gcsink.retry_rejected()") == 3
    retried = [(1, None), (2, "2024-01-01"), (3, None), (4, None)]
    assert db.rows("SELECT id, day::text FROM ft ORDER BY id") == retried


@pytest.mark.parametrize("service", ["bigtable", "datastore"], indirect=True)
def test_own_writes_show_through_other_columns(db, service):
    create_table(db, service, "id int, a text, b text")
    create_alias(db, service, "narrow", "renamed text OPTIONS (column_name 'b'), k int", "k")
    db.execute("INSERT INTO ft SELECT g, 'a', 'b' FROM generate_series(1, 3) g")
    db.execute(
        """BEGIN;
           UPDATE ft SET a = 'A' WHERE id = 2;
           DELETE FROM ft WHERE id = 3;
           INSERT INTO narrow SELECT 'B', generate_series(1, 4);
           ALTER FOREIGN TABLE ft ADD COLUMN c int"""
    )
    expected = [
        (1, "a", "B", None),
        (2, "A", "B", None),
        (3, None, "B", None),
        (4, None, "B", None),
    ]
    assert db.rows("SELECT * FROM ft WHERE b = 'B' ORDER BY id") == expected
    db.execute("COMMIT")
    assert db.rows("SELECT * FROM ft ORDER BY id") == expected

    create_alias(db, service, "retyped", "id int, a bytea")
    with pytest.raises(errors.FeatureNotSupported, match='Column "a" had another type'):
        db.execute("INSERT INTO ft VALUES (5); SELECT * FROM retyped")


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE parent SET part = 0",
        "INSERT INTO ft VALUES (2, 0)",
        "INSERT INTO ft VALUES (2, 0) ON CONFLICT DO NOTHING",
    ],
)
def test_a_partition_takes_no_row_that_pruning_would_hide(db, bigtable, statement):
    create_table(db, bigtable, "id int, part int")
    db.execute(
        """CREATE TABLE parent (part int, id int) PARTITION BY LIST (part);
           CREATE TABLE other PARTITION OF parent FOR VALUES IN (0);
           ALTER TABLE parent ATTACH PARTITION ft FOR VALUES IN (1, 2);
           INSERT INTO parent VALUES (1, 1);
           UPDATE parent SET part = 2"""
    )
    with pytest.raises(errors.CheckViolation, match='"ft" violates partition constraint'):
        db.execute(statement)
    assert db.rows("SELECT * FROM parent") == [(2, 1)]


def test_one_qualifier_in_two_families(db, bigtable):
    cell = "int OPTIONS (column_name 'n', column_family '{}')"
    create_table(db, bigtable, f"id int, a {cell.format('x')}, b {cell.format('y')}")
    db.execute("INSERT INTO ft VALUES (1, 2, 3)")
    assert bigtable.rows("ft") == {b"1": {"x:n": b"\0\0\0\2", "y:n": b"\0\0\0\3"}}


def test_bigquery_refuses_an_update_that_would_clear_a_column(db, bigquery):
    create_table(db, bigquery, "id int, v text, kept text")
    create_alias(db, bigquery, "narrow", "id int, v text")
    db.execute("INSERT INTO ft VALUES (1, 'a', 'kept'), (2, 'b', 'gone')")
    with pytest.raises(errors.FeatureNotSupported, match='nothing for field "kept"'):
        db.execute("UPDATE narrow SET v = 'b' WHERE id = 1")
    db.execute("DELETE FROM narrow WHERE id = 2")
    assert bigquery.rows("ft") == [{"id": 1, "v": "a", "kept": "kept"}]


@pytest.mark.parametrize(
    ("kind", "key"),
    [("date", "20240102"), ("uuid", "A" * 32), ("numeric(4, 1)", "1"), ("char(3)", "ab")],
)
def test_a_key_that_an_update_would_miss_is_an_error(db, datastore, kind, key):
    create_table(db, datastore, "id text, v text")
    create_alias(db, datastore, "typed", f"id {kind}, v text")
    db.execute("INSERT INTO ft VALUES (%s, 'theirs')", [key])
    with pytest.raises(errors.FdwInvalidDataType, match=f'remote key "{key}" is not spelled'):
        db.execute("UPDATE typed SET v = 'ours'")
    assert [dict(entity) for entity in datastore.rows("ft")] == [{"v": "theirs"}]


def test_a_statement_that_deletes_and_inserts_fills_one_chunk(db, bigtable):
    create_table(db, bigtable)
    db.execute("INSERT INTO ft SELECT g, 'old' FROM generate_series(1, 100) g")
    with db.connection.transaction():
        db.execute(
            """WITH gone AS (DELETE FROM ft RETURNING id)
               INSERT INTO ft SELECT id, 'new' FROM gone WHERE id % 2 = 0"""
        )
        assert db.rows("SELECT row_count FROM gcsink.outbox") == [(150,)]
    assert db.rows("SELECT v, count(*) FROM ft GROUP BY v") == [("new", 50)]
    assert len(bigtable.rows("ft")) == 50


def test_a_statement_does_not_delete_the_row_that_it_inserts(db, bigtable):
    create_table(db, bigtable)
    db.execute("INSERT INTO ft VALUES (1, 'a'), (2, 'b')")
    db.execute("WITH late AS (DELETE FROM ft) INSERT INTO ft VALUES (1, 'new')")
    assert db.rows("SELECT * FROM ft") == [(1, "new")]


def test_a_statement_that_moves_rows_onto_keys_that_it_deletes_loses_none(db, service):
    create_table(db, service)
    db.execute("INSERT INTO ft SELECT g, g FROM generate_series(1, 6) g")
    statement = """WITH gone AS (DELETE FROM ft RETURNING *)
                   INSERT INTO ft SELECT 7 - id, v FROM gone"""
    assert db.execute(statement).rowcount == 6
    assert db.rows("SELECT * FROM ft ORDER BY id") == [(n, str(7 - n)) for n in range(1, 7)]

    # An update leaves alone a row that the statement has replaced.
    db.execute("WITH late AS (UPDATE ft SET v = 'late') INSERT INTO ft VALUES (1, 'new')")
    assert db.rows("SELECT v FROM ft WHERE id < 3 ORDER BY id") == [("new",), ("late",)]


NEW_ROWS = """INSERT INTO {0} (id, v) SELECT g % 1500, 'new' || g FROM generate_series(1, 2500) g
              ON CONFLICT DO NOTHING"""
TRIGGER = """CREATE FUNCTION {{0}}() RETURNS trigger LANGUAGE plpgsql
             AS $$ BEGIN {}; RETURN NEW; END $$;
             CREATE TRIGGER t {} INSERT ON {{0}} FOR EACH ROW EXECUTE FUNCTION {{0}}()"""


@pytest.mark.parametrize(
    ("setup", "statement"),
    [
        ("SET work_mem = '64kB'", f"{NEW_ROWS} RETURNING *"),
        ("", f"WITH added AS ({NEW_ROWS} RETURNING *) SELECT * FROM added"),
        ("", f"WITH gone AS (DELETE FROM {{0}} RETURNING id), n AS (SELECT count(*) FROM gone),"
             f" added AS ({NEW_ROWS} RETURNING *) SELECT * FROM n LEFT JOIN added ON true"),
        (TRIGGER.format("NULL", "AFTER"), NEW_ROWS),
        (TRIGGER.format("IF NEW.id % 3 = 0 THEN RETURN NULL; END IF", "BEFORE"), NEW_ROWS),
        (TRIGGER.format("IF NEW.id = 7 THEN NEW.id = 2000; END IF", "BEFORE"), NEW_ROWS),
        (TRIGGER.format("IF NEW.id = 7 THEN DELETE FROM {0} WHERE id = 20;"
                        " INSERT INTO {0} (id) VALUES (21) ON CONFLICT DO NOTHING; END IF",
                        "BEFORE"), NEW_ROWS),
    ],
    ids=["returning", "with", "deleting", "after", "skipping", "rekeying", "writing"],
)  # fmt: skip
def test_rows_that_come_one_by_one_are_looked_up_together(db, bigtable, setup, statement):
    create_table(db, bigtable, "dropped int, v text, id int")
    db.execute("ALTER TABLE ft DROP dropped; CREATE TABLE twin (LIKE ft, PRIMARY KEY (id))")
    answers = []
    for table in ("twin", "ft"):
        db.execute(f"INSERT INTO {table} SELECT 'old', g * 20 FROM generate_series(1, 100) g")
        db.execute(setup.format(table))
        cursor = db.execute(statement.format(table))
        returned = cursor.fetchall() if cursor.description else cursor.rowcount
        answers.append((returned, db.rows(f"SELECT * FROM {table} ORDER BY id")))
    assert answers[0] == answers[1]
    assert len(bigtable.faults().calls("ReadRows")) < 10


def test_a_volatile_function_sees_what_a_trigger_did_for_the_row_before(db, bigtable):
    create_table(db, bigtable)
    db.execute("CREATE SEQUENCE s")
    db.execute(TRIGGER.format("NEW.v = currval('s')", "BEFORE").format("ft"))
    db.execute(
        "INSERT INTO ft SELECT nextval('s') FROM generate_series(1, 3) ON CONFLICT DO NOTHING"
    )
    assert db.rows("SELECT * FROM ft ORDER BY id") == [(1, "1"), (2, "2"), (3, "3")]


def test_a_key_that_is_rejected_twice_ends_with_the_newer_row(db, datastore):
    create_table(db, datastore, "id int, v text, day date", ", on_error 'reject'")
    with datastore.faults() as faults:
        faults.add("refuse_rows", "Commit", marker="older")
        db.execute("INSERT INTO ft VALUES (1, 'older', NULL)")
    db.execute("INSERT INTO ft VALUES (1, 'newer', 'infinity')")

    # Nor does the order in which transactions began count.
    with db.connect() as early, early.transaction():
        early.execute("SELECT pg_current_xact_id()")
        db.execute("INSERT INTO ft VALUES (2, 'older', 'infinity')")
        early.execute("INSERT INTO ft VALUES (2, 'newer', 'infinity')")
    assert db.value("SELECT count(*) FROM gcsink.rejected_rows") == 4
    db.execute("ALTER FOREIGN TABLE ft OPTIONS (on_unrepresentable 'null')")
    db.execute("SELECT gcsink.retry_rejected()")
    assert db.rows("SELECT id, v FROM ft ORDER BY id") == [(1, "newer"), (2, "newer")]
