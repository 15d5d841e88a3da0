-- The destinations of StreamSets' manual, in SQL. Tables named raw_* show the bytes.
SET client_min_messages = warning;
CREATE EXTENSION IF NOT EXISTS gcsink;
\set SHOW_CONTEXT never
\pset null (null)
\getenv emulator BIGTABLE_EMULATOR_HOST
SELECT 'project-' || md5(random()::text) AS project \gset
CREATE SCHEMA streamsets_test;
SET search_path = streamsets_test;
SET DateStyle = ISO;
SET TimeZone = UTC;
CREATE SERVER streamsets FOREIGN DATA WRAPPER gcsink_bigtable OPTIONS (project_id :'project',
  instance_id 'regress', emulator_host :'emulator', layout 'streamsets');

-- One field as the row key, and both storage types.
CREATE FOREIGN TABLE single (id bigint, price numeric, shown numeric OPTIONS (storage 'text'),
  paid bool, at timestamptz, day text, tags text[]) SERVER streamsets OPTIONS (key_columns 'id');
INSERT INTO single SELECT 42, 12.50, 12.50, true, at, to_char(at, 'DD.MM.YYYY'), '{a,b}'
  FROM (VALUES (timestamptz '2024-01-02 03:04:05')) v (at);
CREATE FOREIGN TABLE raw_single (key bytea, price bytea, shown text, paid bytea, at text, day text)
  SERVER streamsets OPTIONS (table_name 'single', key_columns 'key');
TABLE raw_single;
TABLE single;
INSERT INTO single (id, price) VALUES (1, 'NaN');

-- A last name and a phone number as the row key.
CREATE FOREIGN TABLE customers (last_name text OPTIONS (width '8'), phone_number bigint)
  SERVER streamsets OPTIONS (key_columns 'last_name, phone_number');
INSERT INTO customers VALUES ('Lee', 4155550100);
INSERT INTO customers VALUES ('Patterson', 4155550101);
ALTER FOREIGN TABLE customers ALTER last_name OPTIONS (on_unrepresentable 'clamp');
INSERT INTO customers VALUES ('Patterson', 4155550101);
INSERT INTO customers VALUES (NULL, 4155550102);
CREATE FOREIGN TABLE raw_customers (key bytea)
  SERVER streamsets OPTIONS (table_name 'customers', key_columns 'key');
TABLE raw_customers;
TABLE customers;
INSERT INTO raw_customers VALUES ('short');
TABLE customers;

-- A default family, explicit families, and both.
CREATE FOREIGN TABLE one_family (id text, a text, b text, c text)
  SERVER streamsets OPTIONS (table_name 'families', key_columns 'id', column_family 'cf');
CREATE FOREIGN TABLE explicit (id text, x text OPTIONS (column_name 'cf1:a'),
  y text OPTIONS (column_name 'cf1:b'), z text OPTIONS (column_name 'cf2:a'))
  SERVER streamsets OPTIONS (table_name 'families', key_columns 'id');
CREATE FOREIGN TABLE mixed (id text, a text, b text, z text OPTIONS (column_name 'cf2:a'))
  SERVER streamsets OPTIONS (table_name 'families', key_columns 'id', column_family 'cf1');
INSERT INTO one_family VALUES ('default', 'cf:a', 'cf:b', 'cf:c');
INSERT INTO explicit VALUES ('explicit', 'cf1:a', 'cf1:b', 'cf2:a');
INSERT INTO mixed VALUES ('mixed', 'cf1:a', 'cf1:b', 'cf2:a');
SELECT * FROM one_family JOIN explicit USING (id) ORDER BY id;

-- The time bases. A version column shows a cell's timestamp.
CREATE FOREIGN TABLE timed (id text, v text) SERVER streamsets
  OPTIONS (key_columns 'id', time_basis 'pipeline_start');
INSERT INTO timed VALUES ('pipeline', 'x');
ALTER FOREIGN TABLE timed OPTIONS (SET time_basis 'batch_start');
INSERT INTO timed VALUES ('batch', 'x');
ALTER FOREIGN TABLE timed OPTIONS (SET time_basis 'server');
INSERT INTO timed VALUES ('system', 'x');
CREATE FOREIGN TABLE by_field (id text, v text, millis bigint) SERVER streamsets
  OPTIONS (table_name 'timed', key_columns 'id', version_column 'millis', version_unit 'ms');
INSERT INTO by_field
  VALUES ('field', 'x', extract(epoch FROM timestamptz '2024-01-02 03:04:05.123') * 1000);
SELECT id, millis = 1704164645123 AS is_given,
  to_timestamp(millis / 1000) BETWEEN pg_postmaster_start_time() - interval '1s' AND now() AS is_recent
  FROM by_field ORDER BY id;
ALTER FOREIGN TABLE by_field ALTER millis TYPE int;

-- Keys that cannot be laid out.
CREATE FOREIGN TABLE bad (a text, b interval) SERVER streamsets
  OPTIONS (key_columns 'a, b', rowkey_format 'fixed', rowkey_delimiter '#');
CREATE FOREIGN TABLE bad (a bytea, b interval) SERVER streamsets OPTIONS (key_columns 'a, b');
CREATE FOREIGN TABLE bad (a bytea OPTIONS (width '3'), b interval) SERVER streamsets
  OPTIONS (key_columns 'a, b');
INSERT INTO bad VALUES ('ab', '1s');
ALTER FOREIGN TABLE bad OPTIONS (layout 'gcsink', rowkey_format 'ordered');
ALTER FOREIGN TABLE bad OPTIONS (layout 'gcsink', rowkey_format 'ordered'), ALTER a OPTIONS (DROP width);

DROP SCHEMA streamsets_test CASCADE;
DROP SERVER streamsets;
