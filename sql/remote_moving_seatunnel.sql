-- The jobs of SeaTunnel's manual, in SQL. Tables named raw_* show the bytes.
SET client_min_messages = warning;
CREATE EXTENSION IF NOT EXISTS gcsink;
\set SHOW_CONTEXT never
\pset null (null)
\getenv emulator BIGTABLE_EMULATOR_HOST
SELECT 'project-' || md5(random()::text) AS project \gset
CREATE SCHEMA seatunnel_test;
SET search_path = seatunnel_test;
SET DateStyle = ISO;
CREATE SERVER seatunnel FOREIGN DATA WRAPPER gcsink_bigtable OPTIONS (project_id :'project',
  instance_id 'my-bigtable-instance', emulator_host :'emulator', layout 'seatunnel');

-- Default credentials, one key column and one family.
CREATE USER MAPPING FOR CURRENT_USER SERVER seatunnel;
CREATE FOREIGN TABLE basic (event_id bigint, event_type text, amount int)
  SERVER seatunnel OPTIONS (key_columns 'event_id', column_family 'cf');
INSERT INTO basic VALUES (42, 'click', 258);
CREATE FOREIGN TABLE raw_basic (key text, event_type text, amount bytea)
  SERVER seatunnel OPTIONS (table_name 'basic', key_columns 'key');
TABLE raw_basic;
INSERT INTO raw_basic VALUES ('');

-- A key file, two key columns and a batch size.
ALTER USER MAPPING FOR CURRENT_USER SERVER seatunnel
  OPTIONS (credentials_path '/secrets/sa-key.json');
CREATE FOREIGN TABLE events (tenant_id text, event_id text, payload text)
  SERVER seatunnel OPTIONS (key_columns 'tenant_id, event_id', rowkey_delimiter '#',
    column_family 'data', batch_size '500');
INSERT INTO events VALUES ('acme', '7', 'plain'), ('a\b', '8', 'not escaped');
CREATE FOREIGN TABLE raw_events (key text, payload text OPTIONS (column_name 'data:payload'))
  SERVER seatunnel OPTIONS (table_name 'events', key_columns 'key');
TABLE raw_events;
TABLE events;
INSERT INTO events VALUES (NULL, '9');

-- Several families.
CREATE FOREIGN TABLE user_profile (
  user_id text,
  name text OPTIONS (column_family 'identity'),
  email text OPTIONS (column_family 'identity'),
  age int OPTIONS (column_family 'stats'),
  last_login timestamp OPTIONS (column_family 'stats')
) SERVER seatunnel OPTIONS (key_columns 'user_id', null_mode 'skip');
INSERT INTO user_profile VALUES ('u1', 'Ada', 'ada@example.com', 36, '2024-01-02 03:04');
INSERT INTO user_profile (user_id, age) VALUES ('u1', 37);
INSERT INTO user_profile (user_id, last_login) VALUES ('u1', '2024-01-02 03:04:05.5');
INSERT INTO user_profile (user_id, last_login) VALUES ('u1', 'infinity');
CREATE FOREIGN TABLE raw_profile (
  key text,
  name text OPTIONS (column_name 'identity:name'),
  age bytea OPTIONS (column_name 'stats:age'),
  last_login text OPTIONS (column_name 'stats:last_login')
) SERVER seatunnel OPTIONS (table_name 'user_profile', key_columns 'key');
TABLE raw_profile;

-- A version column, and empty cells for NULLs.
CREATE FOREIGN TABLE versioned (tenant_id text, event_id text, event_ts bigint,
  event_type text OPTIONS (column_family 'meta'), payload text)
  SERVER seatunnel OPTIONS (key_columns 'tenant_id, event_id', rowkey_delimiter '#',
    version_column 'event_ts', null_mode 'empty', column_family 'data');
INSERT INTO versioned VALUES ('acme', '7', 1704164645123000, 'click', NULL),
  ('acme', '7', 1000, 'earlier', 'earlier');
TABLE versioned;
INSERT INTO versioned VALUES ('acme', '8', 1704164645123456);

-- The table of types.
CREATE FOREIGN TABLE types (id text, tiny "char", small smallint, i int, big bigint, f real,
  d float8, b boolean, raw bytea, s text, n numeric, day date, t time, ts timestamp)
  SERVER seatunnel OPTIONS (key_columns 'id');
INSERT INTO types VALUES ('k', '\377', 258, 42, -2, 1.5, 1.5, true, '\x00ff', 'abc', 12.50,
  '2024-01-02', '10:15', '2024-01-02 03:04');
CREATE FOREIGN TABLE raw_types (id text, tiny bytea, small bytea, i bytea, big bytea, f bytea,
  d bytea, b bytea, raw bytea, s text, n text, day text, t text, ts text)
  SERVER seatunnel OPTIONS (table_name 'types', key_columns 'id');
TABLE raw_types \gx

-- A streaming job is a subscription.
CREATE TABLE events_stream (tenant_id text, event_id text, event_ts bigint, event_type text,
  payload text, PRIMARY KEY (tenant_id, event_id));
CREATE PUBLICATION seatunnel FOR TABLE events_stream;
SELECT gcsink.create_subscription('seatunnel_job', 'seatunnel', 'seatunnel', '{
  "table_name": "versioned", "if_not_empty": "append", "rowkey_delimiter": "#",
  "version_column": "event_ts", "column_family": "data", "batch_size": 200,
  "columns": {"event_type": {"column_family": "meta"}}}');
INSERT INTO events_stream SELECT 'stream', n, n * 1000, 'view', 'p' FROM generate_series(1, 1000) n;
SELECT gcsink.wait_for_delivery('seatunnel_job');
SELECT event_type, count(*), max(event_ts) FROM versioned GROUP BY 1 ORDER BY 1;
SELECT gcsink.drop_subscription('seatunnel_job');
DROP PUBLICATION seatunnel;

-- What cannot go together.
ALTER FOREIGN TABLE versioned OPTIONS (time_basis 'server');
ALTER FOREIGN TABLE versioned OPTIONS (SET version_column 'event_ts, payload');
ALTER FOREIGN TABLE user_profile OPTIONS (unmapped_columns 'delete');
ALTER SERVER seatunnel OPTIONS (rowkey_format 'ordered');
ALTER SERVER seatunnel OPTIONS (max_age '0');
ALTER FOREIGN TABLE basic ALTER amount OPTIONS (storage 'text');
ALTER FOREIGN TABLE events ALTER event_id TYPE bytea;
ALTER FOREIGN TABLE versioned OPTIONS (SET version_column 'nothing');
ALTER FOREIGN TABLE raw_events OPTIONS (layout 'gcsink', rowkey_delimiter '');

DROP SCHEMA seatunnel_test CASCADE;
DROP SERVER seatunnel CASCADE;
