"""What an ordinary role may not do with servers, user mappings and gcsink's own objects."""

import json
import subprocess

import pytest

from harness import wait_until
from secured.fixtures import create_table, failure
from secured.front import create_mapping
from secured.issuer import GOOGLE_TOKEN_URL

DENIED = "42501"
ADMIN = "IN ROLE gcsink_admin"


def assert_denied(role, statement):
    message = failure(role, statement)
    assert message.startswith(DENIED), message


def open_objects(db, role):
    """What the role may do in schema gcsink, as {object: privileges}."""
    return dict(
        db.rows(
            "SELECT relname::text, string_agg(p, ' ' ORDER BY p) FROM pg_class c,"
            "  unnest('{SELECT,INSERT,UPDATE,DELETE,TRUNCATE,TRIGGER}'::text[]) p"
            " WHERE relnamespace = 'gcsink'::regnamespace AND relkind IN ('r', 'v', 'S')"
            "  AND has_table_privilege(%(r)s, c.oid, p) GROUP BY 1"
            " UNION SELECT proname, 'EXECUTE' FROM pg_proc"
            " WHERE pronamespace = 'gcsink'::regnamespace"
            "  AND has_function_privilege(%(r)s, oid, 'EXECUTE')"
            " UNION SELECT 'gcsink', 'CREATE'"
            " WHERE has_schema_privilege(%(r)s, 'gcsink', 'CREATE')",
            {"r": role},
        )
    )


def test_public_has_nothing_and_the_two_roles_no_table(db, new_role):
    role = new_role()
    assert open_objects(db, role.name) == {}
    assert_denied(role, "CREATE SERVER s FOREIGN DATA WRAPPER gcsink_datastore")
    tables = {name for (name,) in db.rows("SELECT tablename FROM pg_tables")}
    monitor, admin = open_objects(db, "gcsink_monitor"), open_objects(db, "gcsink_admin")
    assert not tables & set(admin)
    assert monitor["rejected_rows"] == "SELECT" and set(monitor.values()) == {"SELECT", "EXECUTE"}
    changing = {"create_subscription", "drop_subscription", "retry_rejected", "discard_pending"}
    assert changing <= set(admin) - set(monitor)


def test_default_privileges_open_nothing(new_db, new_role):
    role, other = new_role(), new_db(extension=False)
    for kind in ("TABLES", "SEQUENCES", "FUNCTIONS", "SCHEMAS"):
        other.execute(f"ALTER DEFAULT PRIVILEGES GRANT ALL ON {kind} TO PUBLIC, {role.name}")
    other.execute("CREATE EXTENSION gcsink")
    assert open_objects(other, role.name) == {}


def test_a_schema_that_a_role_has_prepared_is_refused(new_db, new_role):
    role, other = new_role(), new_db(extension=False)
    other.execute(f"CREATE SCHEMA gcsink AUTHORIZATION {role.name}")
    assert "not owned by a superuser" in failure(other, "CREATE EXTENSION gcsink")
    other.connect(user=role.name).execute(
        "CREATE FUNCTION gcsink.merge_options(text, jsonb) RETURNS jsonb RETURN $2"
    )
    other.execute("ALTER SCHEMA gcsink OWNER TO CURRENT_USER")
    assert "is not empty" in failure(other, "CREATE EXTENSION gcsink")


def test_the_roles_for_all_data_cannot_write_gcsinks_tables(db, new_role, datastore):
    db.create_server(datastore, "s")
    create_table(db)
    db.execute("INSERT INTO t VALUES (1, 'v')")
    role = new_role("IN ROLE pg_read_all_data, pg_write_all_data")
    for (table,) in db.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'gcsink'"):
        assert_denied(role, f"INSERT INTO gcsink.{table} DEFAULT VALUES")
    assert_denied(role, "UPDATE gcsink.subscription_settings SET owner = 10")
    wait_until(lambda: db.rows("TABLE gcsink.writers"))
    assert role.execute("DELETE FROM gcsink.writers").rowcount == 0


def test_a_role_cannot_name_a_host_or_a_file(db, new_role):
    role = new_role()
    shared = ["endpoint", "emulator_host", "ca_file"]
    for service, own in {
        "bigtable": ["admin_endpoint"],
        "bigquery": ["rest_endpoint", "storage_endpoint", "emulator_url"],
        "datastore": [],
    }.items():
        db.execute(f"GRANT USAGE ON FOREIGN DATA WRAPPER gcsink_{service} TO {role.name}")
        role.execute(f"CREATE SERVER {service} FOREIGN DATA WRAPPER gcsink_{service}")
        for option in shared + own:
            for name in (option, f'" {option.upper()}"'):
                assert_denied(role, f"ALTER SERVER {service} OPTIONS ({name} 'localhost:1')")
            table = f"CREATE FOREIGN TABLE t () SERVER {service} OPTIONS ({option} 'localhost:1')"
            assert "invalid option" in failure(role, table)


@pytest.mark.parametrize("whom", ["CURRENT_USER", "PUBLIC"])
def test_a_role_can_map_only_a_key_of_its_own(db, new_role, front, datastore, whom):
    role = new_role()
    front.create_server(db, datastore)
    db.execute(f"ALTER SERVER s OWNER TO {role.name}")
    key = front.issuer.key(token_uri=GOOGLE_TOKEN_URL)
    nested = {
        "type": "impersonated_service_account",
        "source_credentials": key,
        "service_account_impersonation_url": front.issuer.impersonation_url("target"),
    }
    create = f"CREATE USER MAPPING FOR {whom} SERVER s"
    assert_denied(role, create)
    for option in ("impersonate", "quota_project_id", "credentials_path"):
        assert_denied(role, f"{create} OPTIONS ({option} 'x')")
    redirected = key | {"token_uri": f"{front.issuer.tls.url}/token"}
    for refused in (redirected, front.issuer.login(), front.issuer.federation(file="x"), nested):
        assert_denied(role, f"{create} OPTIONS (credentials_json '{json.dumps(refused)}')")
    create_mapping(role, key, whom)
    assert_denied(role, f"ALTER USER MAPPING FOR {whom} SERVER s OPTIONS (DROP credentials_json)")
    assert front.issuer.tokens == {}


def test_an_owner_cannot_redirect_what_a_superuser_has_lent(db, new_role, front):
    """Nothing here makes a call."""
    role = new_role()
    db.execute(f"GRANT USAGE ON FOREIGN DATA WRAPPER gcsink_datastore TO {role.name}")
    role.execute("CREATE SERVER s FOREIGN DATA WRAPPER gcsink_datastore OPTIONS (project_id 'p')")
    move = "ALTER SERVER s OPTIONS (SET project_id 'elsewhere')"
    federation = json.dumps(front.issuer.federation(file="x"))
    for whom, lent in [
        (role.name, {}),
        ("PUBLIC", {"credentials_path": "key.json"}),
        ("postgres", {"credentials_json": federation}),
    ]:
        create_mapping(db, None, whom, **lent)
        assert_denied(role, move)
        assert_denied(role, f"ALTER USER MAPPING FOR {whom} SERVER s OPTIONS (impersonate 'x')")
        db.execute(f"DROP USER MAPPING FOR {whom} SERVER s")

    db.execute("ALTER SERVER s OPTIONS (emulator_host '127.0.0.1:1')")
    assert_denied(role, "ALTER SERVER s OPTIONS (DROP emulator_host)")
    db.execute("ALTER SERVER s OPTIONS (DROP emulator_host)")
    create_mapping(role, front.issuer.key(token_uri=GOOGLE_TOKEN_URL))
    role.execute(move)


def test_a_mapping_that_a_dump_has_stripped_of_its_key_is_reported(db, new_db, new_role, front):
    role, backup = new_role(), new_role("IN ROLE pg_read_all_data")
    db.execute("CREATE SERVER s FOREIGN DATA WRAPPER gcsink_datastore")
    key = front.issuer.login()
    create_mapping(db, key, role.name)

    def restore(dumped_by):
        copy = new_db(extension=False)
        dump = subprocess.check_output(["pg_dump", "-U", dumped_by, db.name])
        command = ["psql", "-Xq", "-v", "ON_ERROR_STOP=1", copy.name]
        done = subprocess.run(command, input=dump, capture_output=True, check=True)
        return copy.value("SELECT umoptions FROM pg_user_mappings"), done.stderr.decode()

    assert restore("postgres") == ([f"credentials_json={json.dumps(key)}"], "")
    options, warnings = restore(backup.name)
    assert options is None and f'"{role.name}" the database host\'s own credentials' in warnings


@pytest.mark.parametrize("keyed", [True, False], ids=["keyed", "appended"])
def test_writes_go_out_under_their_writers_mapping(db, new_role, front, bigquery, keyed):
    front.create_server(db, bigquery)
    options = "OPTIONS (key_columns 'id')" if keyed else ""
    db.execute(f"CREATE FOREIGN TABLE t (id int, v text) SERVER s {options}")
    db.execute("GRANT ALL ON t TO PUBLIC")
    ann, bob, guest = new_role(), new_role(), new_role()
    create_mapping(db, front.issuer.login("ann"), ann.name)
    create_mapping(db, front.issuer.login("bob"), bob.name)
    assert "has no user mapping" in failure(guest, "INSERT INTO t VALUES (0, 'v')")
    create_mapping(db, front.issuer.login("anyone"), "PUBLIC")
    ann.execute("CREATE VIEW through_ann AS TABLE t; GRANT ALL ON through_ann TO PUBLIC")

    writes = [(ann, "t", "ann"), (bob, "t", "bob"), (guest, "t", "anyone")] * 2
    writes.append((bob, "through_ann", "ann"))
    for n, (role, table, _) in enumerate(writes):
        role.execute("SET gcsink.synchronous_commit = off")
        role.execute(f"INSERT INTO {table} VALUES ({n}, 'write number {n}')")
    assert db.value("SELECT gcsink.wait_for_delivery('s', '4 min')")
    for n, (_, _, account) in enumerate(writes):
        assert front.accounts(f"write number {n}".encode()) == {account}


@pytest.fixture
def writers(db, new_role, datastore):
    """Two administrators who may use server s. Only the first has rights on table t."""
    db.create_server(datastore, "s")
    roles = new_role(ADMIN), new_role(ADMIN)
    db.execute("GRANT USAGE ON FOREIGN SERVER s TO PUBLIC")
    create_table(roles[0])
    roles[0].execute("INSERT INTO t VALUES (0, 'first')")
    roles[0].execute("SET gcsink.synchronous_commit = off")
    return roles


def test_only_the_writer_or_the_servers_owner_discards_writes(db, writers, datastore):
    writer, other = writers
    datastore.faults().add("refuse", "Commit")
    discard = "SELECT gcsink.discard_pending('s')"
    writer.execute("INSERT INTO t VALUES (1, 'pending')")
    assert_denied(other, discard)
    assert writer.execute(discard).fetchone() == (1,)
    writer.execute("INSERT INTO t VALUES (2, 'pending')")
    db.execute(f"ALTER SERVER s OWNER TO {other.name}")
    assert other.execute(discard).fetchone() == (1,)


@pytest.mark.parametrize(("code", "is_public"), [("ABORTED", False), ("UNAVAILABLE", True)])
def test_words_that_may_quote_a_row_are_for_its_writer(db, writers, datastore, code, is_public):
    writer, other = writers
    datastore.faults().add("refuse", "Commit", code=code, message="Contention on key 4711")
    writer.execute("INSERT INTO t VALUES (4711, 'v')")

    def shown(role):
        return role.execute("SELECT last_error FROM gcsink.destinations").fetchone()[0] or ""

    wait_until(lambda: "4711" in shown(writer))
    assert "4711" in shown(db) and ("4711" in shown(other)) == is_public
    assert is_public or "SQLSTATE 40001" in shown(other)

    db.execute(f"GRANT INSERT ON t TO {other.name}")
    warnings = []
    other.add_notice_handler(lambda notice: warnings.append(f"{notice.message_detail}"))
    other.execute("SET gcsink.commit_timeout = '10ms'")
    wait_until(lambda: other.execute("INSERT INTO t VALUES (2)") and "held up" in warnings[-1])
    assert ("4711" in repr(warnings)) == is_public
    assert "4711" in shown(db) and ("4711" in shown(other)) == is_public


def test_rejected_rows_are_for_those_who_can_read_their_table(db, writers, datastore):
    writer, other = writers
    writer.execute("CREATE TABLE source (id int PRIMARY KEY, v text)")
    db.execute("CREATE SCHEMA closed; CREATE PUBLICATION p FOR TABLE source")
    writer.execute("INSERT INTO source VALUES (1, repeat('x', 2000000))")
    writer.execute("SELECT gcsink.create_subscription('sub', 'p', 's')")
    writer.execute("SELECT gcsink.wait_for_delivery('sub')")

    def seen():
        return other.execute("SELECT count(*) FROM gcsink.rejected_rows").fetchone()[0]

    other.execute(
        "CREATE FUNCTION peek(jsonb) RETURNS bool COST 0.0001 LANGUAGE plpgsql"
        " AS $$BEGIN RAISE 'seen'; END$$"
    )
    assert other.execute('SELECT FROM gcsink.rejected_rows WHERE peek("row")').rowcount == 0
    assert other.execute("DELETE FROM gcsink.rejected_rows").rowcount == 0
    assert other.execute("SELECT gcsink.retry_rejected()").fetchone() == (0,)
    for change, expected in [
        (f"GRANT SELECT (id) ON source TO {other.name}", 0),
        (f"GRANT SELECT ON source TO {other.name}", 1),
        ("ALTER TABLE source ENABLE ROW LEVEL SECURITY", 0),
        ("ALTER TABLE source DISABLE ROW LEVEL SECURITY", 1),
        ("ALTER TABLE source SET SCHEMA closed", 0),
        ("DROP TABLE closed.source", 0),
    ]:
        db.execute(change)
        assert seen() == expected, change


def test_only_their_writer_retries_rejected_writes(db, writers):
    writer, other = writers
    writer.execute("ALTER FOREIGN TABLE t OPTIONS (on_error 'reject')")
    writer.execute("INSERT INTO t VALUES (1, repeat('x', 2000000))")
    db.execute("SELECT gcsink.wait_for_delivery('s')")
    assert other.execute("SELECT gcsink.retry_rejected('s')").fetchone() == (0,)
    assert writer.execute("SELECT gcsink.retry_rejected('s')").fetchone() == (1,)
