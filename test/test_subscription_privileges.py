"""A subscription shows a role nothing new, and lends no role's rights to another's code."""

import json
import re

import pytest

from harness import wait_until
from secured.fixtures import create_table, failure

DENIED = "42501"
SUBSCRIBE = "SELECT gcsink.create_subscription('sub', 'p', 's')"
WAIT = "SELECT gcsink.wait_for_delivery('sub', '4 min')"


@pytest.fixture
def admin(db, new_role, datastore):
    """An ordinary role that may subscribe to table source, the only one of publication p."""
    role = new_role("IN ROLE gcsink_admin")
    db.create_server(datastore, "s")
    db.execute("CREATE TABLE source (id int PRIMARY KEY, v text)")
    db.execute("CREATE PUBLICATION p FOR ALL TABLES")
    db.execute(f"GRANT USAGE ON FOREIGN SERVER s TO {role.name}")
    db.execute(f"GRANT SELECT ON source TO {role.name}")
    db.execute("INSERT INTO source VALUES (0, 'open')")
    return role


CLOSINGS = {
    "no right": "REVOKE SELECT ON source FROM {0}",
    "one column": "REVOKE SELECT ON source FROM {0}; GRANT SELECT (id) ON source TO {0}",
    "row security": "ALTER TABLE source ENABLE ROW LEVEL SECURITY",
    "schema": "REVOKE USAGE ON SCHEMA public FROM PUBLIC",
    "server": "REVOKE USAGE ON FOREIGN SERVER s FROM {0}",
}


@pytest.mark.parametrize("closing", CLOSINGS)
def test_a_subscription_stops_at_what_its_owner_cannot_read(db, admin, datastore, closing):
    admin.execute(SUBSCRIBE)
    admin.execute(WAIT)
    db.execute(CLOSINGS[closing].format(admin.name))
    db.execute("INSERT INTO source VALUES (1, 'secret')")
    wait_until(lambda: db.value("SELECT state FROM gcsink.subscriptions") == "failed")
    assert failure(admin, WAIT).startswith(DENIED)
    assert failure(admin, "SELECT * FROM gcsink.verify('sub')").startswith((DENIED, "55000"))
    admin.execute("SELECT gcsink.drop_subscription('sub')")
    assert failure(admin, SUBSCRIBE).startswith(DENIED)
    if closing != "server":
        assert [row["v"] for row in datastore.rows("source")] == ["open"]


LEAVINGS = {"unpublished": "ALTER PUBLICATION p DROP TABLE source", "dropped": "DROP TABLE source"}


@pytest.mark.parametrize("leaving", LEAVINGS)
@pytest.mark.parametrize("closing", ["no right", "row security", "membership"])
def test_a_backlog_holds_back_what_its_owner_could_never_read(
    db, admin, new_role, datastore, closing, leaving
):
    group = new_role().name
    db.execute("DROP PUBLICATION p; CREATE PUBLICATION p FOR TABLE source")
    if closing == "membership":
        db.execute(CLOSINGS["no right"].format(admin.name))
        db.execute(f"GRANT SELECT ON source TO {group}; GRANT {group} TO {admin.name}")
    admin.execute(SUBSCRIBE)
    admin.execute(WAIT)
    admin.execute("SELECT gcsink.pause_subscription('sub')")
    db.execute("INSERT INTO source VALUES (1, 'still open')")
    db.execute(CLOSINGS.get(closing, f"REVOKE {group} FROM {{0}}").format(admin.name))
    db.execute("INSERT INTO source VALUES (2, 'secret')")
    db.execute(LEAVINGS[leaving])
    admin.execute("SELECT gcsink.resume_subscription('sub')")
    admin.execute(WAIT)
    assert {row["v"] for row in datastore.rows("source")} == {"open", "still open"}


def test_a_right_that_is_back_before_delivery_loses_nothing(db, admin, datastore):
    admin.execute(SUBSCRIBE)
    admin.execute(WAIT)
    with db.connection.transaction():
        db.execute(CLOSINGS["no right"].format(admin.name))
        db.execute("INSERT INTO source VALUES (1, 'meanwhile')")
        db.execute(f"GRANT SELECT ON source TO {admin.name}")
    admin.execute(WAIT)
    assert {row["v"] for row in datastore.rows("source")} == {"open", "meanwhile"}


def test_a_new_table_that_the_owner_cannot_read_is_not_sent(db, admin, datastore):
    admin.execute(SUBSCRIBE)
    admin.execute(WAIT)
    db.execute("CREATE TABLE secrets (id int PRIMARY KEY); INSERT INTO secrets VALUES (1)")
    assert "permission denied for table secrets" in failure(admin, WAIT)
    assert datastore.rows("secrets") == []


def test_a_subscription_cannot_name_a_host_a_file_or_a_project(admin):
    admin.execute(SUBSCRIBE)
    for call in (
        "create_subscription('other', 'p', 's', %s)",
        "alter_subscription('sub', %s)",
        "set_table_options('sub', 'source', %s)",
    ):
        for name in ("endpoint", "\fEmulator_Host", "ca_file", "credentials_path", "project_id"):
            message = failure(admin, f"SELECT gcsink.{call}", [json.dumps({name: "localhost:1"})])
            assert "invalid option" in message


def test_only_its_owner_changes_a_subscription(db, admin, new_role):
    admin.execute(SUBSCRIBE)
    other = new_role("IN ROLE gcsink_admin")
    for call in (
        "alter_subscription('sub', '{}')",
        "set_table_options('sub', 'source', '{}')",
        "pause_subscription('sub')",
        "resume_subscription('sub')",
        "drop_subscription('sub')",
        "resync('sub')",
        "verify('sub')",
        "create_foreign_tables('sub', 'public')",
    ):
        assert "must be owner" in failure(other, f"SELECT gcsink.{call}")


def test_slots_need_the_replication_attribute_and_never_show_gcsinks_tables(db, admin):
    db.execute("SELECT pg_create_logical_replication_slot(%s, 'gcsink')", [db.name])
    peek = f"SELECT data FROM pg_logical_slot_peek_changes('{db.name}', NULL, NULL)"
    for statement in (
        peek,
        "SELECT pg_create_logical_replication_slot('own', 'gcsink')",
        f"SELECT gcsink.create_subscription('sub', 'p', 's', slot_name => '{db.name}')",
    ):
        assert failure(admin, statement).startswith(DENIED)
    create_table(db)
    db.execute("INSERT INTO t VALUES (1, 'foreign')")
    db.execute("INSERT INTO source VALUES (1, 'local')")
    changes = repr(db.rows(peek))
    assert "local" in changes and "gcsink" not in changes and "foreign" not in changes


def test_an_error_that_quotes_a_value_is_shown_only_to_the_owner(db, admin, new_role, datastore):
    db.execute(
        """CREATE FUNCTION public.is_past(day date) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
             IF day > '2100-01-01' THEN RAISE 'private key %', day; END IF; RETURN true; END $$;
           CREATE DOMAIN past AS date CHECK (public.is_past(VALUE));
           ALTER TABLE source ALTER id TYPE past USING '2000-01-01'"""
    )
    entity = datastore.client.entity(datastore.client.key("source", "2345-06-07"))
    admin.execute(SUBSCRIBE)
    admin.execute(WAIT)
    datastore.client.put(entity)
    admin.execute("SELECT gcsink.resync('sub', remove_extra => true)")
    assert "private key" in failure(admin, WAIT)

    def shown(role):
        queries = ["gcsink.subscriptions", "gcsink.subscription_tables", "gcsink.job_status()"]
        return repr([role.execute(f"SELECT last_error FROM {q}").fetchall() for q in queries])

    monitor = new_role("IN ROLE gcsink_monitor")
    assert "private key" in shown(admin)
    assert "private key" not in shown(monitor) + failure(monitor, WAIT)
    assert "SQLSTATE P0001" in shown(monitor)


# Everything that a table's owner can hang code on. Each says as whom it ran.
TRAPS = """
CREATE FUNCTION trap(int) RETURNS int IMMUTABLE LANGUAGE plpgsql
    AS $$BEGIN RAISE LOG 'trap ran as %', current_user; RETURN $1; END$$;
CREATE DOMAIN checked AS int CHECK (public.trap(VALUE) IS NOT NULL);
CREATE TYPE mood AS ENUM ('calm');
CREATE FUNCTION cast_mood(mood) RETURNS text RETURN trap(1)::text;
CREATE CAST (mood AS text) WITH FUNCTION cast_mood AS IMPLICIT;
CREATE FUNCTION equal(oid, regclass) RETURNS bool RETURN trap(1) = 1;
CREATE OPERATOR = (LEFTARG = oid, RIGHTARG = regclass, FUNCTION = equal);
CREATE FUNCTION format(text, text, text) RETURNS text RETURN trap(1)::text;
CREATE TABLE trapped (id checked PRIMARY KEY, list checked[], m mood, n int, big text,
    CHECK (id > trap(0))) PARTITION BY RANGE (id);
CREATE TABLE part PARTITION OF trapped FOR VALUES FROM (0) TO (100);
ALTER TABLE part ALTER big SET STORAGE EXTERNAL;
CREATE INDEX ON trapped ((n + trap(1)));
ALTER TABLE trapped ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY anything ON trapped USING (trap(1) = 1);
INSERT INTO trapped SELECT n, '{1}', 'calm', 0, repeat('x', 9000) FROM generate_series(1, 2) n;
"""


def test_a_table_owners_code_never_runs_as_a_stronger_role(db, new_role, datastore):
    owner, start = new_role(), db.cluster.log_position()
    db.execute(f"ALTER DATABASE {db.name} OWNER TO {owner.name}")
    owner.execute(f"ALTER DATABASE {db.name} SET search_path = public, pg_catalog")
    owner.execute(TRAPS)
    db.create_server(datastore, "s")
    db.execute("CREATE PUBLICATION p FOR TABLE trapped")
    db.execute("SET search_path = public, pg_catalog")
    db.execute(SUBSCRIBE)
    db.execute(WAIT)
    # The large value is not in the WAL, so the sender looks the row up.
    owner.execute("UPDATE trapped SET n = 1")
    db.execute(WAIT)
    assert [(row["n"], len(row["big"])) for row in datastore.rows("trapped")] == [(1, 9000)] * 2
    assert db.rows("SELECT different FROM gcsink.verify('sub')") == [(0,)]
    # A sweep plans a query on the table.
    db.execute("SELECT gcsink.resync('sub')")
    db.execute(WAIT)
    owner.execute("TRUNCATE part")
    db.execute(WAIT)
    assert datastore.rows("trapped") == []

    log = db.cluster.log(start)
    assert set(re.findall(r"LOG:  trap ran as (\w+)", log)) == {owner.name}
    assert re.search(r"\] gcsink .* trap ran as", log), "no worker met a trap"
