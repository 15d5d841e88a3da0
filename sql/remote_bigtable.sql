SET client_min_messages = warning;
CREATE EXTENSION IF NOT EXISTS gcsink;
RESET client_min_messages;
\set SHOW_CONTEXT never
\pset null (null)
\getenv emulator BIGTABLE_EMULATOR_HOST
SELECT 'project-' || md5(random()::text) AS project \gset
CREATE SCHEMA bigtable_test;
SET search_path = bigtable_test;
CREATE SERVER bt FOREIGN DATA WRAPPER gcsink_bigtable
  OPTIONS (project_id :'project', instance_id 'regress', emulator_host :'emulator');

-- For errors that give a table's full name, which holds the random project.
CREATE FUNCTION error_of(statement text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE statement;
  RETURN 'no error';
EXCEPTION WHEN OTHERS THEN
  RETURN SQLSTATE || ' ' || regexp_replace(SQLERRM, 'project-\w+', 'P');
END $$;

--
-- Options
--
ALTER SERVER bt OPTIONS (SET instance_id 'projects/p/instances/regress');
ALTER SERVER bt OPTIONS (ADD app_profile_id 'my profile');
ALTER SERVER bt OPTIONS (ADD admin_endpoint 'https://localhost');
ALTER SERVER bt OPTIONS (ADD instance 'main');
CREATE FOREIGN TABLE bad (id int) SERVER bt OPTIONS (instance_id 'regress');
CREATE FOREIGN TABLE bad (id int) SERVER bt OPTIONS (column_family '-cf');
CREATE FOREIGN TABLE bad (id int OPTIONS (column_family 'a:b')) SERVER bt;
CREATE FOREIGN TABLE bad (id int) SERVER bt OPTIONS (rowkey_delimiter '\');
CREATE FOREIGN TABLE bad (id int) SERVER bt OPTIONS (max_versions '0');

CREATE ROLE regress_bigtable_user;
GRANT USAGE ON FOREIGN DATA WRAPPER gcsink_bigtable TO regress_bigtable_user;
SET ROLE regress_bigtable_user;
CREATE SERVER bad FOREIGN DATA WRAPPER gcsink_bigtable OPTIONS (admin_endpoint 'localhost:1');
RESET ROLE;
DROP OWNED BY regress_bigtable_user;
DROP ROLE regress_bigtable_user;

-- Faults of the table as a whole.
CREATE FOREIGN TABLE bad (id int, a text, b text) SERVER bt;
INSERT INTO bad VALUES (1);
ALTER FOREIGN TABLE bad OPTIONS (ADD key_columns 'id');
ALTER FOREIGN TABLE bad OPTIONS (ADD table_name 'no spaces');
ALTER FOREIGN TABLE bad OPTIONS (ADD rowkey_delimiter '');
ALTER FOREIGN TABLE bad ALTER b OPTIONS (ADD column_name 'cf:a');
ALTER FOREIGN TABLE bad ALTER b OPTIONS (ADD column_name ':b');
ALTER FOREIGN TABLE bad ALTER b OPTIONS (ADD column_name '_gcsink_row');
SELECT repeat('q', 16385) AS long_name \gset
ALTER FOREIGN TABLE bad ALTER b OPTIONS (ADD column_name :'long_name');
ALTER FOREIGN TABLE bad ALTER b OPTIONS (ADD column_name 'one:b', ADD column_family 'two');
ALTER SERVER bt OPTIONS (DROP instance_id);
INSERT INTO bad VALUES (1);
ALTER SERVER bt OPTIONS (ADD instance_id ' regress ');

--
-- Creating tables and families
--
CREATE FOREIGN TABLE events (tenant text, id bigint, kind text, n int)
  SERVER bt OPTIONS (key_columns 'tenant, id', create_table 'false');
SELECT error_of('SELECT * FROM events');
SELECT error_of($$INSERT INTO events VALUES ('acme', 1)$$);
ALTER FOREIGN TABLE events OPTIONS (DROP create_table);
INSERT INTO events VALUES ('acme', 1, 'click', 1), ('acme', 2, 'view', 2), ('zeta', 1, NULL, NULL);

CREATE FOREIGN TABLE notes (tenant text, id bigint, note text) SERVER bt
  OPTIONS (key_columns 'tenant, id', table_name 'events', column_family 'more',
           create_table 'false');
SELECT * FROM notes ORDER BY 1, 2;
SELECT error_of($$INSERT INTO notes VALUES ('acme', 1, 'first')$$);
ALTER FOREIGN TABLE notes OPTIONS (DROP create_table);
INSERT INTO notes VALUES ('acme', 1, 'first');

--
-- INSERT, UPDATE, DELETE and SELECT
--
SELECT * FROM events ORDER BY 1, 2;
INSERT INTO events VALUES ('acme', 2, NULL, 20);
UPDATE events SET n = n + 1, kind = NULL WHERE tenant = 'acme' AND id = 1;
UPDATE events SET id = 3, kind = 'moved' WHERE tenant = 'zeta';
SELECT * FROM events NATURAL JOIN notes ORDER BY 1, 2;

-- Rows that have none of the wanted cells still count.
SELECT count(*), count(kind) FROM events;
SELECT count(*) FROM events;

DELETE FROM events WHERE tenant = 'acme' AND id IN (1, 7);
SELECT * FROM notes ORDER BY 1, 2;

--
-- Keys
--
CREATE FOREIGN TABLE pairs (a text, b text, n int) SERVER bt OPTIONS (key_columns 'a, b');
CREATE FOREIGN TABLE pair_keys (key text, n int)
  SERVER bt OPTIONS (key_columns 'key', table_name 'pairs');
INSERT INTO pairs VALUES
  ('a#b', 'c', 1), ('a', 'b#c', 2), ('a\', 'b', 3), ('a', '\#', 4), ('', '', 5), ('#', '', 6);
SELECT key, a, b FROM pair_keys JOIN pairs USING (n) ORDER BY n;
SELECT n FROM pairs WHERE a = 'a#b' AND b = 'c';
SELECT n FROM pair_keys WHERE key = 'a#b\#c';

INSERT INTO pair_keys VALUES ('', 0);
SELECT n FROM pair_keys WHERE key = '';
INSERT INTO pair_keys VALUES (repeat('k', 4097), 0);
INSERT INTO pairs VALUES (repeat('#', 2048), '', 0);
INSERT INTO pairs VALUES ('a', NULL, 0);
INSERT INTO pair_keys VALUES (repeat('k', 4096), 7);
SELECT n FROM pair_keys WHERE key = repeat('k', 4096);
DELETE FROM pair_keys;

INSERT INTO pair_keys VALUES ('a#b#c', 8);
SELECT * FROM pairs;

CREATE FOREIGN TABLE typed_keys (b bool, i smallint, f float8, n numeric, y bytea, u uuid, d date,
                                 t timestamptz, a int[], v text)
  SERVER bt OPTIONS (key_columns 'b, i, f, n, y, u, d, t, a');
CREATE FOREIGN TABLE typed_key_text (key text)
  SERVER bt OPTIONS (key_columns 'key', table_name 'typed_keys');
INSERT INTO typed_keys VALUES (true, -7, 0.1, 1.50, '\x00ff', 'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11',
                               '2024-01-02', '2024-01-02 03:04:05.5+02', '{1,2}', 'old');
UPDATE typed_keys SET v = 'new';
SELECT * FROM typed_key_text;
SELECT v FROM typed_keys;

--
-- Types: the text of each row must come back as it went in.
--
CREATE TYPE mood AS ENUM ('sad', 'so so');
CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE TYPE pair AS (n int, label text, at timestamptz);
CREATE TABLE samples (
  id int, b bool, i2 smallint, i4 int, i8 bigint, f4 real, f8 float8, n numeric, t text,
  vc varchar(5), c char(3), y bytea, u uuid, d date, tm time, ts timestamp, tz timestamptz,
  iv interval, j json, jb jsonb, ia int[], ta text[], e mood, dom positive, comp pair,
  comps pair[], ip inet, tv tsvector, r tstzrange, ttz timetz, bits varbit);
INSERT INTO samples (id) VALUES (1);
INSERT INTO samples (id, b, i2, i4, i8, f4, f8, n) VALUES
  (10, true, 32767, 2147483647, 9223372036854775807, 3.4028235e38, 1.7976931348623157e308, 1e60),
  (11, false, -32768, -2147483648, -9223372036854775808, 1e-45, 5e-324, 1e-50),
  (12, NULL, -1, 0, 255, 'NaN', 'NaN', 'NaN'),
  (13, NULL, NULL, NULL, NULL, 'Infinity', '-Infinity', '-Infinity'),
  (14, NULL, NULL, NULL, NULL, '-0', '-0', 12.50);
INSERT INTO samples (id, t, vc, c, y, u, j, jb) VALUES
  (20, '', '', '', '', '00000000-0000-0000-0000-000000000000', 'null', 'null'),
  (21, E'O''Neil\\ \n\t', 'a ', 'a', '\x00ff80', 'ffffffff-ffff-ffff-ffff-ffffffffffff',
   '{"a": 1,  "a": 2}', '{"n": 123456789012345678901234}'),
  (22, repeat('x', 100000), NULL, NULL, repeat('y', 128)::bytea, NULL, NULL, NULL);
INSERT INTO samples (id, d, tm, ts, tz, iv) VALUES
  (30, 'infinity', '24:00', 'infinity', '-infinity', '1 year -2 days 00:00:00.000001'),
  (31, '0044-03-15 BC', '00:00', '4713-01-01 BC', '0044-03-15 12:00+00 BC', '-178000000 years'),
  (32, '5874897-12-31', '10:15:30.123456', '294276-12-31 23:59:59.999999',
   '2024-03-31 02:30:00.5+05:45', '0');
INSERT INTO samples (id, ia, ta, e, dom, comp, comps) VALUES
  (40, '{}', '{"", NULL, "NULL", "a,\"b"}', 'so so', 1, '(,,)', '{}'),
  (41, '{1,NULL}', '{{a},{b}}', 'sad', 7, (1, 'a "b"', '2024-01-02 03:04+00'),
   ARRAY[(2, '', NULL), NULL]::pair[]),
  (42, '[0:1]={5,6}', NULL, NULL, NULL, NULL, NULL);
INSERT INTO samples (id, ip, tv, r, ttz, bits) VALUES
  (50, '2001:db8::1/64', 'a:1 fat:2B', '[2024-01-02 03:04+00,)', '10:00+05:30', '00101'),
  (51, '192.0.2.1', '', 'empty', NULL, '');

SELECT string_agg(attname || ' ' || format_type(atttypid, atttypmod), ', ' ORDER BY attnum) AS columns
  FROM pg_attribute WHERE attrelid = 'samples'::regclass AND attnum > 0 \gset
CREATE FOREIGN TABLE typed (:columns) SERVER bt OPTIONS (key_columns 'id');
SET DateStyle = 'SQL, DMY';
SET TimeZone = 'Asia/Kathmandu';
INSERT INTO typed TABLE samples;
RESET DateStyle;
RESET TimeZone;
SELECT count(*) AS rows, count(*) FILTER (WHERE samples::text = typed::text) AS same
  FROM samples FULL JOIN typed USING (id);

--
-- Cells and keys that do not suit their column
--
CREATE FOREIGN TABLE raw (key bytea, v bytea) SERVER bt OPTIONS (key_columns 'key');
CREATE FOREIGN TABLE cooked (key text, v smallint)
  SERVER bt OPTIONS (key_columns 'key', table_name 'raw');
INSERT INTO raw VALUES
  ('2', '\xfffe'), ('4', '\xfffffffd'), ('8', '\x0000000000007fff'),
  ('wide', '\x00008000'), ('odd', '\x010203'), ('empty', ''), ('two', '\x02');
SELECT * FROM cooked WHERE key IN ('2', '4', '8') ORDER BY key;
SELECT * FROM cooked WHERE key = 'wide';
SELECT * FROM cooked WHERE key = 'odd';
SELECT * FROM cooked WHERE key = 'empty';
ALTER FOREIGN TABLE cooked ALTER v TYPE bigint;
SELECT * FROM cooked WHERE key IN ('2', '4', 'wide') ORDER BY key;
ALTER FOREIGN TABLE cooked ALTER v TYPE bool;
SELECT * FROM cooked WHERE key = 'two';
ALTER FOREIGN TABLE cooked ALTER v TYPE real;
SELECT * FROM cooked WHERE key = '8';
ALTER FOREIGN TABLE cooked ALTER v TYPE float8;
SELECT * FROM cooked WHERE key = '4';
ALTER FOREIGN TABLE cooked ALTER v TYPE text;
SELECT * FROM cooked WHERE key = '2';
SELECT * FROM cooked WHERE key = 'wide';

DELETE FROM raw;
INSERT INTO raw VALUES ('\x6bff');
SELECT key FROM cooked;
UPDATE raw SET key = '007';
ALTER FOREIGN TABLE cooked ALTER key TYPE int;
SELECT key FROM cooked;
UPDATE raw SET key = '2147483648';
SELECT key FROM cooked;
UPDATE raw SET key = 'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11';
ALTER FOREIGN TABLE cooked ALTER key TYPE uuid;
SELECT key FROM cooked;

--
-- Sizes
--
CREATE FOREIGN TABLE large (id int, a text, b text, c text) SERVER bt OPTIONS (key_columns 'id');
INSERT INTO large VALUES (1, repeat(repeat('x', 1024), 102400) || 'x');
INSERT INTO large SELECT 1, v, v, v FROM repeat(repeat('x', 1024), 70000) v;
ALTER FOREIGN TABLE large OPTIONS (ADD on_unrepresentable 'null');
INSERT INTO large VALUES (1, repeat(repeat('x', 1024), 102401), 'kept');
SELECT * FROM large;

SET client_min_messages = warning;
DROP SCHEMA bigtable_test CASCADE;
DROP SERVER bt;
