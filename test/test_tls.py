"""The three services over TLS with access tokens, through foreign tables and subscriptions."""

import json
import os
import time
from pathlib import Path

import psycopg
import pytest
from psycopg import sql

from harness import wait_until
from harness.database import Database, options_clause
from mirror import assert_mirrored
from secured.fixtures import assert_no_secrets, create_table, failure
from secured.front import create_mapping
from secured.issuer import Authority, HttpServer
from secured.network import WatchedRelay

soak = pytest.mark.soak


def connect(db, front, service, **options):
    """Server s with a service account's key, and foreign table t on it."""
    key = front.issuer.key()
    front.create_server(db, service, **options)
    create_mapping(db, key, quota_project_id="payer")
    create_table(db)
    return key


def subscribe(db):
    db.execute("CREATE TABLE source (id int PRIMARY KEY, v text)")
    db.execute("INSERT INTO source SELECT n, 'copied' FROM generate_series(-50, -1) n")
    db.execute("CREATE PUBLICATION p FOR TABLE source")
    db.execute("SELECT gcsink.create_subscription('sub', 'p', 's')")


def check_subscription(db, service):
    assert db.value("SELECT gcsink.wait_for_delivery('sub', '4 min')")
    assert_mirrored(db, service, "source")


def test_foreign_table_and_subscription(db, front, service):
    connect(db, front, service)
    db.execute("INSERT INTO t VALUES (1, 'one'), (2, 'two'), (3, 'three')")
    db.execute("UPDATE t SET v = upper(v) WHERE id = 2")
    db.execute("DELETE FROM t WHERE id = 3")
    assert db.rows("SELECT * FROM t ORDER BY id") == [(1, "one"), (2, "TWO")]
    assert len(service.rows("t")) == 2

    subscribe(db)
    check_subscription(db, service)
    db.execute("UPDATE source SET v = 'changed' WHERE id % 2 = 0")
    db.execute("DELETE FROM source WHERE id % 3 = 0")
    check_subscription(db, service)
    assert {(call.account, call.quota_project) for call in front.calls} == {("robot", "payer")}


def test_appends_and_the_read_api(db, front, bigquery):
    connect(db, front, bigquery)
    db.execute("CREATE FOREIGN TABLE log (n int) SERVER s")
    db.execute("INSERT INTO log VALUES (1), (1)")
    assert db.rows("SELECT * FROM log") == [(1,), (1,)]
    assert bigquery.rows("log") == [{"n": 1}] * 2
    assert {"CreateWriteStream", "AppendRows", "ReadRows"} <= {c.method for c in front.calls}


def test_calls_share_one_connection_for_each_protocol(db, front, service):
    connect(db, front, service)
    db.execute("INSERT INTO t VALUES (1, 'one')")
    front.calls.clear()
    for _ in range(5):
        db.execute("SELECT * FROM t")
    assert len(front.calls) >= 5
    assert len({call.peer for call in front.calls}) == len({type(c.peer) for c in front.calls})
    assert len(front.issuer.tokens) == 2, "one for the session and one for its sender"


def test_old_connections_are_replaced_once_their_calls_end(db, front, bigtable):
    connect(db, front, bigtable)
    db.execute("INSERT INTO t SELECT n, repeat('x', 100000) FROM generate_series(1, 100) n")
    with WatchedRelay(front.address) as relay:
        front.create_server(db, bigtable, "relayed", endpoint=relay.address)
        create_mapping(db, front.issuer.login(), server="relayed")
        db.execute("ALTER SERVER relayed OPTIONS (table_name 't')")
        create_table(db, "far", "relayed")
        db.execute("SET gcsink.connection_lifetime = '1s'")
        db.execute("BEGIN; DECLARE c CURSOR FOR SELECT id FROM far WHERE v > ''; FETCH c")
        (first,) = relay.open
        front.calls.clear()
        wait_until(lambda: db.rows("SELECT FROM far WHERE id = 0") == [] and relay.accepted > 1)
        assert first in relay.open
        front.calls.clear()
        assert len(db.rows("FETCH ALL c")) == 99 and front.calls == []
        db.execute("COMMIT")
        wait_until(lambda: first not in relay.open)


def test_old_http_connections_are_replaced(db, front, bigquery):
    connect(db, front, bigquery)
    db.execute("SET gcsink.connection_lifetime = '1s'")
    describe = "SELECT gcsink.bigquery_schema('s', 'missing', missing_ok => true)"
    wait_until(lambda: db.execute(describe) and len({call.peer for call in front.calls}) > 1)


@soak
def test_keep_alive_finds_a_connection_that_has_gone_silent(db, front, datastore):
    """This takes the 80 seconds of a ping's interval and its time-out."""
    with WatchedRelay(front.address) as relay:
        connect(db, front, datastore, endpoint=relay.address, request_timeout="1h")
        assert db.rows("SELECT * FROM t") == []
        relay.lose_connections()
        db.execute("SET statement_timeout = '3 min'")
        assert db.rows("SELECT * FROM t") == [] and relay.accepted == 2


def test_senders_get_new_tokens_when_theirs_are_refused(db, front, service):
    connect(db, front, service)
    subscribe(db)
    for n in range(3):
        db.execute("INSERT INTO source VALUES (%s, 'v')", [n])
        db.execute("INSERT INTO t VALUES (%s, 'v')", [n])
        check_subscription(db, service)
        front.issuer.tokens.clear()
    assert db.value("SELECT count(*) FROM t") == len(service.rows("t")) == 3


@soak
def test_a_minute_with_tokens_that_last_five_seconds(db, front, service):
    front.issuer.lifetime = 5
    connect(db, front, service)
    subscribe(db)
    db.execute("SET gcsink.commit_timeout = 0")
    end, count = time.monotonic() + 60, 0
    while time.monotonic() < end:
        for table in ("source", "t"):
            db.execute(f"INSERT INTO {table} VALUES (%s, 'v')", [count])
        count += 1
    check_subscription(db, service)
    assert len(service.rows("t")) == count
    assert len(front.issuer.tokens) >= (1 if service.name == "bigquery" else 12)
    print(count, "rows,", len(front.issuer.tokens), "tokens")


def test_a_token_is_renewed_before_it_expires(db, front, datastore):
    front.issuer.lifetime = 1
    connect(db, front, datastore)
    # The front would take the first token for ever, so only the client's clock can replace it.
    front.issuer.holder = lambda header: "robot"
    wait_until(lambda: db.rows("SELECT * FROM t") == [] and len(front.issuer.tokens) > 1)


def test_the_old_token_stays_in_use_while_renewal_fails(db, front, datastore):
    key, start = connect(db, front, datastore), db.cluster.log_position()
    keys = dict(front.issuer.keys)
    front.issuer.lifetime = 3
    front.issuer.holder = lambda header: "robot"

    def outlives_a_failed_renewal():
        """A busy machine can miss the time between a token's renewal and its expiry."""
        front.issuer.keys |= keys
        db.execute("SELECT * FROM t")
        del front.issuer.keys[key["private_key_id"]]
        outlived = False
        with pytest.raises(psycopg.Error, match="invalid_grant"):
            while db.rows("SELECT * FROM t") == []:
                outlived = "so the old one stays in use" in db.cluster.log(start)
        return outlived

    wait_until(outlives_a_failed_renewal)
    assert_no_secrets(front, db.cluster.log(start))


def plain_token_key(front):
    """A key whose token endpoint needs no certificate, to leave only the service's in doubt."""
    return front.issuer.key(token_uri=f"{front.issuer.plain.url}/token")


@pytest.mark.parametrize("fault", ["authority", "system roots", "host name"])
def test_an_untrusted_service_gets_no_token(db, front, service, fault):
    options = front.server_options(service)
    if fault == "host name":
        options = {k: v and str(v).replace("localhost", "127.0.0.1") for k, v in options.items()}
    else:
        other = Authority(Path(os.environ["SANDBOX_DIR"])).ca_file
        options["ca_file"] = other if fault == "authority" else None
    db.create_server(service, "s", **options)
    create_mapping(db, plain_token_key(front))
    create_table(db)
    message = failure(db, "INSERT INTO t VALUES (1, 'v')")
    assert message.startswith("08001") and '"ca_file"' in message
    cause = message.partition("HINT")[0].lower()
    assert any(words in cause for words in ("certificate", "handshake failed")), message
    assert front.calls == []


def test_an_untrusted_token_endpoint_gets_no_assertion(db, front, datastore):
    connect(db, front, datastore, ca_file=None)
    message = failure(db, "SELECT * FROM t")
    assert message.startswith("08001 could not obtain an access token") and "certificate" in message
    assert front.issuer.tokens == {}


def test_an_expired_token_is_replaced_once(db, front, service):
    connect(db, front, service)
    front.issuer.lifetime = 0
    message = failure(db, "INSERT INTO t VALUES (1, 'v')")
    assert message.startswith("28000") and "UNAUTHENTICATED" in message and "clock" in message
    assert len(front.issuer.tokens) == 2
    assert_no_secrets(front, message)


def everything_visible(db):
    """All of gcsink's tables and views, and what EXPLAIN and the activity view show."""
    names = db.rows(
        "SELECT oid::regclass::text FROM pg_class"
        " WHERE relnamespace = 'gcsink'::regnamespace AND relkind IN ('r', 'v')"
    )
    queries = [f"TABLE {name}" for (name,) in names] + [
        "EXPLAIN VERBOSE SELECT * FROM t",
        "EXPLAIN VERBOSE UPDATE t SET v = 'x'",
        "TABLE pg_stat_activity",
    ]
    return repr([db.rows(query) for query in queries])


def test_a_revoked_key_holds_writes_until_it_is_replaced_and_never_shows(db, front, service):
    start, notices = db.cluster.log_position(), []
    db.connection.add_notice_handler(lambda n: notices.append(f"{n.message_detail}"))
    key = connect(db, front, service, retry_wait="20ms")
    subscribe(db)
    check_subscription(db, service)
    db.execute("INSERT INTO t VALUES (1, 'before')")

    del front.issuer.keys[key["private_key_id"]]
    front.issuer.tokens.clear()
    # A BigQuery stream that is open needs no new token.
    workers = "FROM pg_stat_activity WHERE backend_type ~ 'gcsink' AND datname = current_database()"
    pids = db.value(f"SELECT array_agg(pid) {workers}")
    db.execute(f"SELECT pg_terminate_backend(pid) {workers}")
    wait_until(lambda: not db.rows(f"SELECT {workers} AND pid = ANY (%s)", [pids]))
    message = failure(db, "SELECT * FROM t")
    assert message.startswith("28000") and "invalid_grant" in message and "deleted" in message
    db.execute("SET gcsink.commit_timeout = '200ms'")
    db.execute("INSERT INTO t VALUES (2, 'held')")
    db.execute("INSERT INTO source VALUES (2, 'held')")
    for view in ("destinations", "subscriptions"):
        query = f"SELECT 1 FROM gcsink.{view} WHERE last_error ~ 'invalid_grant'"
        wait_until(lambda query=query: db.rows(query))
    assert db.rows("TABLE gcsink.outbox")
    seen = everything_visible(db) + message + repr(notices)

    replacement = sql.Literal(json.dumps(front.issuer.key("successor"))).as_string()
    db.execute(f"ALTER USER MAPPING FOR USER SERVER s OPTIONS (SET credentials_json {replacement})")
    wait_until(lambda: len(service.rows("t")) == 2 and len(service.rows("source")) == 51)
    assert front.accounts(b"held") == {"successor"}
    assert_no_secrets(front, seen + db.cluster.log(start))


@pytest.mark.parametrize("count", [15, pytest.param(1000, marks=soak)])
def test_disconnecting_amid_calls_never_crashes_the_server(db, front, bigtable, count):
    connect(db, front, bigtable)
    db.execute("INSERT INTO t SELECT n, repeat('x', 20000) FROM generate_series(1, 50) n")
    for n in range(count):
        front.calls.clear()
        with db.cluster.connect(db.name) as session:
            pid = session.info.backend_pid
            front.stall_method = "ReadRows" if n % 3 == 0 else None
            if n % 3 == 2:
                session.execute("BEGIN; DECLARE c CURSOR FOR SELECT * FROM t; FETCH c")
            else:
                session.pgconn.send_query(b"SELECT length(v) FROM t")
                if front.stall_method:
                    assert front.stalled.acquire(timeout=60)
                else:
                    wait_until(lambda: front.calls)
                db.execute("SELECT pg_terminate_backend(%s)", [pid])
            session.close()
        wait_until(lambda p=pid: not db.rows("SELECT FROM pg_stat_activity WHERE pid = %s", [p]))
    front.stall_method = None
    assert db.value("SELECT count(*) FROM t") == 50


def test_googles_endpoints_are_the_defaults_and_proxies_are_used(
    new_cluster, front, bigtable, bigquery, datastore
):
    """A proxy that refuses every connection says where each was meant to go."""
    asked = set()
    with HttpServer(lambda request: asked.add(request.path) or (403, b"")) as proxy:
        cluster = new_cluster()
        cluster.environment = dict.fromkeys(["https_proxy", "grpc_proxy"], proxy.url)
        cluster.environment |= dict.fromkeys(["no_proxy", "NO_PROXY", "no_grpc_proxy"], "")
        cluster.restart()
        db = Database.create(cluster, "proxied")
        key = plain_token_key(front)

        def destinations(service, options, key, *statements):
            asked.clear()
            with db.connection.transaction(force_rollback=True):
                db.create_server(service, "s", **options)
                create_mapping(db, key)
                create_table(db)
                for statement in statements or ["SELECT * FROM t"]:
                    with pytest.raises(psycopg.OperationalError), db.connection.transaction():
                        db.execute(statement)
            return asked

        # First with loopback endpoints: no default is tried unless both libraries use the proxy.
        assert destinations(datastore, front.server_options(datastore), key) == {front.address}
        assert destinations(bigquery, front.server_options(bigquery), key) == {front.rest.address}

        defaults = {"emulator_host": None, "emulator_url": None}
        both = ["SELECT * FROM t", "INSERT INTO t VALUES (1, 'v')"]
        assert destinations(bigtable, defaults, key, *both) == {
            "bigtable.googleapis.com:443",
            "bigtableadmin.googleapis.com:443",
        }
        assert destinations(datastore, defaults, key) == {"datastore.googleapis.com:443"}
        assert destinations(bigquery, defaults, key) == {"bigquery.googleapis.com:443"}
        del key["token_uri"]
        assert destinations(datastore, defaults, key) == {"oauth2.googleapis.com:443"}
        db.close()


AWKWARD = "a'b\"c`d\\e\nf/../g?h#i&j=%41 `; DROP TABLE t; --"


def test_awkward_names_and_values_stay_data(db, front, service):
    connect(db, front, service)
    options = {"key_columns": "k"} | ({} if service.name == "bigtable" else {"table_name": AWKWARD})
    column = sql.Identifier(AWKWARD)
    db.execute(
        sql.SQL("CREATE FOREIGN TABLE odd (k text, {} text) SERVER s {}").format(
            column, options_clause(options)
        )
    )
    db.execute("INSERT INTO odd VALUES (%s, %s), ('other', 'row')", [AWKWARD, AWKWARD])
    for condition in (sql.SQL("k = {}"), sql.SQL("{1} = {0}"), sql.SQL("k IN ({}, 'none')")):
        query = sql.SQL("SELECT * FROM odd WHERE ") + condition.format(AWKWARD, column)
        assert db.rows(query) == [(AWKWARD, AWKWARD)]
    assert db.execute("DELETE FROM odd WHERE k = %s", [AWKWARD]).rowcount == 1
    assert db.rows("SELECT * FROM odd") == [("other", "row")]


def test_an_awkward_project_is_refused(db, front, service):
    for project in ("a/instances/b", "a`.b", "a\r\nHeader: b", "a&b=c"):
        with pytest.raises(psycopg.errors.FdwInvalidAttributeValue, match="project_id"):
            front.create_server(db, service, project_id=project)


def test_a_quota_project_cannot_add_a_header(db, front, bigquery):
    front.create_server(db, bigquery)
    create_mapping(db, front.issuer.key(), quota_project_id="a\r\nHeader: b")
    create_table(db)
    assert "invalid quota project" in failure(db, "SELECT * FROM t")
    assert front.calls == []


def test_a_redirect_is_not_followed_and_a_huge_reply_is_cut_off(db, front, bigquery):
    connect(db, front, bigquery)
    front.rest_override = (307, b"", ("Location", f"{front.rest.url}/elsewhere"))
    assert "HTTP status 307" in failure(db, "SELECT * FROM t")
    assert front.accounts(b"elsewhere") == set()
    front.rest_override = (200, bytes(65 << 20))
    assert "the reply is larger than 67108864 bytes" in failure(db, "SELECT * FROM t")
    front.rest_override = (200, b"[" * 1_000_000)
    assert "the reply is not JSON" in failure(db, "SELECT * FROM t")
