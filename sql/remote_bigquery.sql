SET client_min_messages = warning;
CREATE EXTENSION IF NOT EXISTS gcsink;
CREATE SCHEMA remote_bigquery;
SET search_path = remote_bigquery;
SET DateStyle = 'ISO';
SET IntervalStyle = 'postgres';
SET TimeZone = 'UTC';
\set SHOW_CONTEXT never
\getenv host BIGQUERY_STORAGE_EMULATOR_HOST
\getenv url BIGQUERY_EMULATOR_HOST
SELECT 'p-' || gen_random_uuid() AS project \gset
CREATE SERVER bq FOREIGN DATA WRAPPER gcsink_bigquery
  OPTIONS (project_id :'project', dataset 'shop', emulator_host :'host', emulator_url :'url');

-- Shows an error without the random project that it names.
CREATE FUNCTION error_of(statement text) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
  detail text;
  hint text;
BEGIN
  EXECUTE statement;
EXCEPTION WHEN OTHERS THEN
  GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, hint = PG_EXCEPTION_HINT;
  RETURN QUERY SELECT regexp_replace(line, 'p-[0-9a-f-]{36}', 'p')
    FROM unnest(ARRAY[SQLSTATE || ' ' || SQLERRM, detail, hint]) line WHERE line <> '';
END $$;
\pset format unaligned
\pset tuples_only on
\pset null NULL

--
-- Options
--
ALTER SERVER bq OPTIONS (SET dataset 'project.shop');
ALTER SERVER bq OPTIONS (ADD location 'United States');
ALTER SERVER bq OPTIONS (ADD write_mode 'replace');
ALTER SERVER bq OPTIONS (ADD numeric_as 'decimal');
ALTER SERVER bq OPTIONS (ADD rest_endpoint 'http://');
ALTER SERVER bq OPTIONS (SET emulator_url 'http:///bigquery');
CREATE FOREIGN TABLE bad (id int) SERVER bq OPTIONS (location 'EU');

CREATE ROLE regress_bigquery_user;
GRANT USAGE ON FOREIGN DATA WRAPPER gcsink_bigquery TO regress_bigquery_user;
SET ROLE regress_bigquery_user;
CREATE SERVER mine FOREIGN DATA WRAPPER gcsink_bigquery OPTIONS (rest_endpoint :'host');
CREATE SERVER mine FOREIGN DATA WRAPPER gcsink_bigquery OPTIONS (emulator_url :'url');
RESET ROLE;
DROP OWNED BY regress_bigquery_user;
DROP ROLE regress_bigquery_user;

CREATE FOREIGN TABLE bad (id int) SERVER bq OPTIONS (write_mode 'upsert');
INSERT INTO bad VALUES (1);
ALTER FOREIGN TABLE bad OPTIONS (DROP write_mode, ADD create_table 'false');
SELECT error_of('INSERT INTO bad VALUES (1)');
SELECT error_of('SELECT * FROM bad');
ALTER SERVER bq OPTIONS (DROP dataset);
SELECT * FROM bad;
ALTER SERVER bq OPTIONS (ADD dataset 'shop', ADD rest_endpoint :'host');
SELECT * FROM bad;
ALTER SERVER bq OPTIONS (DROP emulator_url);
SELECT * FROM bad;
ALTER SERVER bq OPTIONS (DROP rest_endpoint, ADD emulator_url :'url');
ALTER SERVER bq OPTIONS (DROP emulator_host, ADD endpoint :'host');
CREATE USER MAPPING FOR CURRENT_USER SERVER bq;
SELECT * FROM bad;
DROP USER MAPPING FOR CURRENT_USER SERVER bq;
ALTER SERVER bq OPTIONS (DROP endpoint, ADD emulator_host :'host');
ALTER FOREIGN TABLE bad ADD "ID" int;
ALTER FOREIGN TABLE bad ADD "a.b" int, ADD a_b int;
CREATE TYPE twins AS (x int, "X" int);
ALTER FOREIGN TABLE bad ADD t twins;

--
-- Upserts
--
CREATE FOREIGN TABLE items (id bigint, name text, n int) SERVER bq OPTIONS (key_columns 'id');
INSERT INTO items VALUES (1, 'one', 1), (2, 'two', 2), (3, NULL, NULL), (0, '', 0);
INSERT INTO items VALUES (2, 'replaced', NULL);
UPDATE items SET n = n + 10 WHERE id IN (1, 0, 99);
UPDATE items SET id = -4 WHERE name = 'one';
SELECT * FROM items ORDER BY id;
DELETE FROM items WHERE id = 3;
BEGIN;
INSERT INTO items VALUES (5, 'rolled back', 5);
ROLLBACK;
SELECT * FROM items ORDER BY id;
SELECT count(*) FROM items;
INSERT INTO items VALUES (NULL, 'no key', 0);

-- A new column is NULL until a write adds it
ALTER FOREIGN TABLE items ADD tags text[];
SELECT id, tags FROM items WHERE id = 2;
UPDATE items SET tags = '{a,b}' WHERE id = 2;
SELECT id, tags FROM items ORDER BY id;

-- The label and the primary key must agree with the options
CREATE FOREIGN TABLE other (id bigint, name text) SERVER bq OPTIONS (table_name 'items');
SELECT * FROM other ORDER BY id;
SELECT error_of($$INSERT INTO other VALUES (1, 'a')$$);
ALTER FOREIGN TABLE other OPTIONS (ADD key_columns 'name');
SELECT error_of($$INSERT INTO other VALUES (1, 'a')$$);

-- Numbers that are equal are one key, in the writing transaction too
CREATE FOREIGN TABLE keyed (n numeric, f float8, a int[], v int) SERVER bq
  OPTIONS (key_columns 'n, f, a');
INSERT INTO keyed VALUES (1.0, 0, '{1,NULL}', 1), (100, 'NaN', '{}', 2), (10, 'NaN', '{}', 3);
BEGIN;
INSERT INTO keyed VALUES (1.00, '-0', '{1,NULL}', 4);
SELECT * FROM keyed ORDER BY v;
COMMIT;
SELECT * FROM keyed ORDER BY v;

-- Keys are looked up as values, whatever they hold
CREATE FOREIGN TABLE quoted (s text, v int) SERVER bq OPTIONS (key_columns 's');
INSERT INTO quoted VALUES ('O''Neil', 1), ($$x' OR TRUE --$$, 2), (E'`\\\n', 3), ('', 4), ('é', 5);
UPDATE quoted SET v = -v WHERE s IN ('O''Neil', E'`\\\n', '', 'É');
DELETE FROM quoted WHERE s = $$x' OR TRUE --$$;
SELECT v FROM quoted ORDER BY v;

CREATE FOREIGN TABLE every_key (b bool, y bytea, u uuid, d date, t time, ts timestamp,
  tz timestamptz, v int) SERVER bq OPTIONS (key_columns 'b, y, u, d, t, ts, tz');
INSERT INTO every_key VALUES (true, '\x00ff', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '0001-01-01',
  '24:00', '2024-02-29 12:34:56.5', '2024-02-29 12:34:56.5+09', 1);
UPDATE every_key SET v = 2 WHERE b IN (true, false) AND y = '\x00ff'
  AND u = 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11' AND d IN ('0001-01-01', 'infinity') AND t = '24:00'
  AND ts = '2024-02-29 12:34:56.5' AND tz = '2024-02-29 03:34:56.5+00';
SELECT * FROM every_key;

--
-- Appends
--
CREATE FOREIGN TABLE events (n int, body text) SERVER bq OPTIONS (batch_size '500');
INSERT INTO events VALUES (1, 'same'), (1, 'same');
INSERT INTO events SELECT g, 'row' FROM generate_series(1, 1200) g;
SELECT body, count(*), sum(n) FROM events GROUP BY body ORDER BY body;
SELECT count(*) FROM events;
UPDATE events SET n = 0;
DELETE FROM events;
ALTER FOREIGN TABLE events OPTIONS (ADD key_columns 'n');
SELECT * FROM events WHERE n = 7;
SELECT error_of($$INSERT INTO events VALUES (1, 'a')$$);

--
-- Types
--
CREATE TYPE mood AS ENUM ('sad', 'happy');
CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE DOMAIN row_of_ints AS int[];
CREATE TYPE nothing AS ();
CREATE TYPE point3 AS (x float8, "y axis" numeric(5, 2), at timestamptz);
CREATE TYPE shape AS (name text, corners point3[], center point3, took interval);
CREATE TABLE source (id int, b bool, i2 int2, i4 int4, i8 int8, f4 float4, f8 float8, n numeric,
  n38 numeric(38, 9), n76 numeric(76, 38), n99 numeric(99, 50), hundreds numeric(3, -2), t text,
  vc varchar(3), ch char(3), y bytea, u uuid, d date, tm time, ts timestamp, tz timestamptz,
  iv interval, j json, jb jsonb, ia int[], ta text[], ja jsonb[], aa row_of_ints[], m mood,
  p positive, s shape, e nothing, ip inet, tv tsvector, r int4range, ttz timetz);
INSERT INTO source VALUES
  (1, true, 32767, 2147483647, 9223372036854775807, 3.4028235e38, 1.7976931348623157e308,
   578960446186580977117854925043439539266.34992332820282019728792003956564819967,
   99999999999999999999999999999.999999999, 1e37 + 1e-38, 1e48 + 1e-50, 99900, E'é😀\n"\\', 'abc', 'a',
   '\x00ff', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '9999-12-31', '23:59:59.999999',
   '9999-12-31 23:59:59.999999', '9999-12-31 23:59:59.999999+00',
   '10000 years 3660000 days 87840000 hours', '{"a": 1,  "a": 1e400}',
   '{"n": [18446744073709551615, -9223372036854775808, 0.30000000000000004], "é": "\u0001"}',
   '{1,-2}', '{"",NULL_,"a b"}', '{"null","{}"}', '{"{1,2}","{NULL}"}', 'happy', 1,
   ('n', ARRAY[(1, 2.5, '2024-01-01')::point3, (NULL, NULL, NULL)::point3], NULL, '1 day'), '()',
   '10.0.0.0/8', 'a:1 b:2', '[1,5)', '12:00+05:30'),
  (2, false, -32768, -2147483648, -9223372036854775808, '-0', 5e-324,
   -578960446186580977117854925043439539266.34992332820282019728792003956564819968,
   -0.000000001, -1, 'NaN', -100, '', '', '', '', '00000000-0000-0000-0000-000000000000',
   '0001-01-01', '00:00', '0001-01-01', '0001-01-01 00:00+00', '-1 month +2 days -00:00:00.000001',
   'null', 'null', '{}', '{}', '{}', '{}', 'sad', 2, (NULL, '{}', (0, 0, NULL), NULL), NULL,
   '::1', '', 'empty', '00:00+00');
INSERT INTO source (id, f4, f8, n, ia, ta, ja, aa) VALUES
  (3, 'NaN', '-0', 0, '{}', '{}', '{}', '{}'),
  (4, 'Infinity', 'NaN', 1e-38, '{0}', '{}', '{}', '{}'),
  (5, 0.1, '-Infinity', -1000000000, '{}', '{}', '{}', '{}');
SELECT string_agg(format('%I %s', attname, format_type(atttypid, atttypmod)), ', ' ORDER BY attnum)
  AS columns FROM pg_attribute WHERE attrelid = 'source'::regclass AND attnum > 0 \gset
CREATE FOREIGN TABLE appended (:columns) SERVER bq;
CREATE FOREIGN TABLE upserted (:columns) SERVER bq OPTIONS (key_columns 'id');
INSERT INTO appended SELECT * FROM source;
INSERT INTO upserted SELECT * FROM source;
SELECT id, a::text = s0::text, u0::text = s0::text
  FROM source s0 FULL JOIN appended a USING (id) FULL JOIN upserted u0 USING (id) ORDER BY id;

-- What BigQuery does not keep: a NULL array, and the spelling of numbers
INSERT INTO upserted (id, n, jb) VALUES (6, 1.50, '[1.50, 1e30]');
SELECT n, jb, ia FROM upserted WHERE id = 6;

--
-- Refusals
--
INSERT INTO upserted (id, n) VALUES (7, 1e-39);
INSERT INTO upserted (id, n) VALUES (7, 1e39);
INSERT INTO upserted (id, n)
  VALUES (7, 578960446186580977117854925043439539266.34992332820282019728792003956564819968);
INSERT INTO upserted (id, n) VALUES (7, '-Infinity');
INSERT INTO upserted (id, n38) VALUES (7, 'NaN');
INSERT INTO upserted (id, d) VALUES (7, 'infinity');
INSERT INTO upserted (id, ts) VALUES (7, '0044-03-15 BC');
INSERT INTO upserted (id, tz) VALUES (7, '10000-01-01');
INSERT INTO upserted (id, tm) VALUES (7, '24:00');
INSERT INTO upserted (id, iv) VALUES (7, '10000 years 1 month');
INSERT INTO upserted (id, jb) VALUES (7, '{"n": 123456789012345678901234}');
INSERT INTO upserted (id, jb) VALUES (7, '[0.12345678901234567890]');
INSERT INTO upserted (id, jb) VALUES (7, '1e400');
INSERT INTO upserted (id, jb) VALUES (7, '1e-400');
INSERT INTO upserted (id, jb) VALUES (7, (repeat('[', 501) || repeat(']', 501))::jsonb);
INSERT INTO upserted (id, ia) VALUES (7, '{1,NULL}');
INSERT INTO upserted (id, ia) VALUES (7, '{{1},{2}}');
INSERT INTO upserted (id, ia) VALUES (7, '[0:1]={1,2}');
INSERT INTO upserted (id, s.center.at) VALUES (7, 'infinity');
INSERT INTO upserted (id, t) VALUES (7, repeat('x', 17000000));
INSERT INTO upserted (id, t, y) VALUES (7, repeat('x', 9000000), repeat('x', 9000000)::bytea);

ALTER FOREIGN TABLE upserted OPTIONS (ADD on_unrepresentable 'clamp');
INSERT INTO upserted (id, n, d, tm, iv) VALUES (7, 1.5e-38, 'infinity', '24:00', '-20000 years 1 day'),
  (8, 'Infinity', '0044-03-15 BC', NULL, NULL);
INSERT INTO upserted (id, s.center.at) VALUES (9, 'infinity');
ALTER FOREIGN TABLE upserted OPTIONS (SET on_unrepresentable 'null');
INSERT INTO upserted (id, n, d) VALUES (9, 'NaN', '2024-02-29');
SELECT id, n, d, tm, iv FROM upserted WHERE id > 6 ORDER BY id;

--
-- Reading and writing with other types than the table was created for
--
CREATE FOREIGN TABLE misread (id int, i8 int4, f8 float4, n38 numeric(38, 2), n int8, d timestamp,
  t text[], ia int, b text, tz text, y text, i2 numeric, hundreds int) SERVER bq
  OPTIONS (table_name 'upserted', key_columns 'id');
SELECT b, tz, y, i2, hundreds FROM misread WHERE id = 1;
SELECT error_of(format('SELECT %I FROM misread WHERE id = 1', name))
  FROM unnest('{i8,f8,n38,n,d,t,ia}'::text[]) name;
SELECT error_of('INSERT INTO misread (id) VALUES (1)');

DROP SERVER bq CASCADE;
DROP SCHEMA remote_bigquery CASCADE;
