"""Runs the SQL of README.md and docs/, each page in a database of its own.

A page can count on the objects in PRELUDE. A block that needs more has the line
"<!-- run apart: reason -->" before it, and a test of its own.
"""

import re

import pytest

from harness import CHECKOUT, wait_until
from harness.database import Database
from harness.services import BigQuery, Bigtable, Datastore, unique_name
from mirror import assert_mirrored

BLOCK = re.compile(r"^( *<!-- run apart: [^\n]+ -->\n+)?( *)```sql\n(.*?)^\2```", re.M | re.S)

# Whatever could leave the page's database, where REDIRECT is in force.
ESCAPES = re.compile(
    r"^\s*\\|\\(c|connect|gexec|i|!)\s|\bCONNECTION\s+'|dblink|postgres_fdw|\bPROGRAM\b"
    r"|EVENT\s+TRIGGER|event_triggers",
    re.M | re.I,
)

# Each is left out if the page has what its pattern matches.
PRELUDE = {
    r"CREATE EXTENSION (IF NOT EXISTS )?gcsink": "CREATE EXTENSION gcsink",
    r"CREATE (FOREIGN )?TABLE orders\b": """
        CREATE TABLE orders (id bigint PRIMARY KEY, customer_id bigint, status text,
            total numeric(12, 2), created_at timestamptz DEFAULT now());
        INSERT INTO orders VALUES (1, 1, 'paid', 9.5), (2, 1, 'open', 20)""",
    r"CREATE (FOREIGN )?TABLE customers\b": """
        CREATE TABLE customers (id bigint PRIMARY KEY, name text, email text);
        INSERT INTO customers VALUES (1, 'Acme', 'mail@example.com')""",
    r"CREATE PUBLICATION shop\b|CREATE (FOREIGN )?TABLE (orders|customers)\b": """
        CREATE PUBLICATION shop FOR TABLE orders, customers""",
    r"CREATE (EXTENSION gcsink|SERVER bt\b)": """
        CREATE SERVER bt FOREIGN DATA WRAPPER gcsink_bigtable OPTIONS (instance_id 'main')""",
    r"CREATE (EXTENSION gcsink|SERVER bq\b)": """
        CREATE SERVER bq FOREIGN DATA WRAPPER gcsink_bigquery OPTIONS (dataset 'shop')""",
    r"CREATE (EXTENSION gcsink|SERVER ds\b)": """
        CREATE SERVER ds FOREIGN DATA WRAPPER gcsink_datastore""",
}
SUBSCRIPTION = """
    SELECT gcsink.create_subscription('shop_bq', 'shop', 'bq');
    SELECT gcsink.wait_for_delivery('shop_bq');"""

# In the statement that makes or alters them, points servers at the sandbox and empties mappings.
REDIRECT = """
CREATE SCHEMA sandbox;
CREATE TABLE sandbox.options (wrapper text, name text, value text);
CREATE FUNCTION sandbox.redirect() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE
    command text;
BEGIN
    LOOP
        SELECT format('ALTER SERVER %I OPTIONS (%s)', srvname, string_agg(concat_ws(' ',
            CASE WHEN o.value IS NULL THEN 'DROP' WHEN option_value IS NOT NULL THEN 'SET' END,
            o.name, quote_literal(o.value)), ', '))
        INTO command
        FROM pg_foreign_server s
            JOIN pg_foreign_data_wrapper w ON w.oid = srvfdw
            JOIN sandbox.options o ON o.wrapper = fdwname
            LEFT JOIN pg_options_to_table(srvoptions) ON lower(btrim(option_name)) = o.name
        WHERE option_value IS DISTINCT FROM o.value
        GROUP BY srvname
        UNION ALL
        SELECT format('ALTER USER MAPPING FOR %I SERVER %I OPTIONS (DROP %I)',
            usename, srvname, option_name)
        FROM pg_user_mappings, pg_options_to_table(umoptions);
        EXIT WHEN command IS NULL;
        EXECUTE command;
    END LOOP;
END
$$;
CREATE EVENT TRIGGER redirect ON ddl_command_end EXECUTE FUNCTION sandbox.redirect();
ALTER EVENT TRIGGER redirect ENABLE ALWAYS;
"""
ADDRESS_OPTIONS = ("endpoint", "admin_endpoint", "rest_endpoint", "storage_endpoint", "ca_file")


def script_of(text):
    return "\n".join(block[3] for block in BLOCK.finditer(text) if not block[1])


SCRIPTS = {
    page.name: script
    for page in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
    if (script := script_of(page.read_text()))
}


@pytest.fixture(scope="module")
def manual_cluster(module_cluster):
    """Not the shared one, since pages make roles and change settings."""
    return module_cluster(fsync="off")


@pytest.fixture
def page_db(manual_cluster):
    db = Database.create(manual_cluster, unique_name("page_"), extension=False)
    db.project = unique_name("project-")
    db.execute(REDIRECT)
    for service in (Bigtable(db.project), BigQuery(db.project), Datastore(db.project)):
        options = dict.fromkeys(ADDRESS_OPTIONS) | service.server_options()
        for name in options.keys() - {"instance_id", "dataset", "location"}:
            row = [f"gcsink_{service.name}", name, options[name]]
            db.execute("INSERT INTO sandbox.options VALUES (%s, %s, %s)", row)
    yield db
    db.drop()
    with manual_cluster.connect() as admin:
        roles = "SELECT oid::regrole::text FROM pg_roles WHERE rolname !~ '^(pg_|postgres$)'"
        for (role,) in admin.execute(roles).fetchall():
            admin.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.mark.parametrize("page", SCRIPTS)
def test_the_sql_of_a_page_runs(page, page_db):
    script = SCRIPTS[page]
    assert not ESCAPES.search(script), "run that block apart"
    for dataset in {"shop", *re.findall(r"""dataset"?:? ['"](\w+)""", script)}:
        BigQuery(page_db.project, dataset).create_dataset()

    prelude = "".join(f"{sql};" for made, sql in PRELUDE.items() if not re.search(made, script))
    if "'shop_bq'" in script and not re.search(r"create_subscription\(\s*'shop_bq'", script):
        prelude += SUBSCRIPTION
    page_db.psql(f"SET statement_timeout = '2min';\n{prelude}\n{script}")


def test_a_relay_delivers_its_share_of_a_source_without_gcsink(db, new_cluster, bigquery, request):
    page = (CHECKOUT / "docs/relays.md").read_text()
    on_source, on_relay = (block[3] for block in BLOCK.finditer(page))
    managed = new_cluster(fsync="off", shared_preload_libraries="")
    source = Database.create(managed, "shop", extension=False)
    for table in ("customers", "products", "orders"):
        for side in (source, db):
            side.execute(f"CREATE TABLE {table} (id int PRIMARY KEY)")
        source.execute(f"INSERT INTO {table} VALUES (1), (2)")
    source.execute("CREATE ROLE relay LOGIN REPLICATION IN ROLE pg_read_all_data")
    source.psql(on_source)

    db.create_server(bigquery, "bq")
    assert "host=source " in on_relay
    request.addfinalizer(lambda: db.execute("DROP SUBSCRIPTION IF EXISTS source"))
    db.psql(on_relay.replace("host=source ", f"host={managed.folder} port={managed.port} "))
    source.execute("INSERT INTO orders VALUES (3), (4); DELETE FROM orders WHERE id = 2")

    wait_until(lambda: db.rows("TABLE orders") == [(4,)] and db.rows("TABLE customers"))
    assert db.value("SELECT gcsink.wait_for_delivery('shop_bq', '2 min')")
    assert assert_mirrored(db, bigquery, "orders") == 1
    assert assert_mirrored(db, bigquery, "customers") == 2


def test_servers_and_mappings_are_redirected(page_db):
    page_db.execute("""
        CREATE EXTENSION gcsink;
        CREATE SERVER bq FOREIGN DATA WRAPPER gcsink_bigquery OPTIONS (endpoint '127.0.0.1:1');
        CREATE USER MAPPING FOR PUBLIC SERVER bq OPTIONS (credentials_path '/nowhere');
        ALTER SERVER bq OPTIONS (DROP emulator_host)""")
    local = BigQuery()
    assert set(page_db.value("SELECT srvoptions FROM pg_foreign_server")) == {
        f"project_id={page_db.project}",
        f"emulator_host={local.host}",
        f"emulator_url={local.url}",
    }
    assert page_db.value("SELECT umoptions FROM pg_user_mapping") is None
