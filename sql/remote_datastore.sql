SET client_min_messages = warning;
CREATE EXTENSION IF NOT EXISTS gcsink;
CREATE SCHEMA remote_datastore;
SET search_path = remote_datastore;
SET DateStyle = 'ISO';
SET IntervalStyle = 'postgres';
SET TimeZone = 'UTC';
\getenv host DATASTORE_EMULATOR_HOST
SELECT 'p-' || gen_random_uuid() AS project \gset
CREATE SERVER ds FOREIGN DATA WRAPPER gcsink_datastore
  OPTIONS (project_id :'project', emulator_host :'host', key_columns 'id');

--
-- Options
--
ALTER SERVER ds OPTIONS (ADD database_id 'My DB');
ALTER SERVER ds OPTIONS (ADD database 'shop');
ALTER SERVER ds OPTIONS (ADD namespace 'a b');
ALTER SERVER ds OPTIONS (ADD namespace '__reserved__');
ALTER SERVER ds OPTIONS (ADD index_strategy 'some');
CREATE FOREIGN TABLE bad (id int, v text) SERVER ds OPTIONS (database_id 'shop');

CREATE FOREIGN TABLE bad (id int, v text) SERVER ds OPTIONS (index_strategy 'custom');
CREATE FOREIGN TABLE bad (id int, v text) SERVER ds;
ALTER FOREIGN TABLE bad OPTIONS (ADD index_strategy 'custom', ADD indexed_columns 'v, w');
ALTER FOREIGN TABLE bad OPTIONS (ADD indexed_columns 'v');
ALTER FOREIGN TABLE bad OPTIONS (ADD table_name '__kind__');
ALTER FOREIGN TABLE bad ALTER v OPTIONS (ADD column_name '__key__');
CREATE TYPE reserved AS (__x__ int);
ALTER FOREIGN TABLE bad ADD r reserved[];
ALTER SERVER ds OPTIONS (DROP key_columns);
INSERT INTO bad VALUES (1);
ALTER SERVER ds OPTIONS (ADD key_columns 'id');

--
-- Statements
--
CREATE FOREIGN TABLE items (id bigint, name text, n int) SERVER ds;
SELECT * FROM items;
INSERT INTO items VALUES (1, 'one', 1), (2, 'two', 2), (3, NULL, NULL), (0, 'zero', 0), (-1, 'minus', -1);
INSERT INTO items VALUES (2, 'replaced', NULL);
UPDATE items SET n = n + 10 WHERE id IN (1, 0, 99);
UPDATE items SET id = -4 WHERE name = 'minus';
SELECT * FROM items ORDER BY id;
DELETE FROM items WHERE id IN (0, 3);
BEGIN;
INSERT INTO items VALUES (5, 'rolled back', 5);
ROLLBACK;
SELECT * FROM items ORDER BY id;

-- Several requests, and several pages
INSERT INTO items SELECT g, 'row', g FROM generate_series(1001, 2200) g;
SELECT count(*), count(DISTINCT id), sum(n) FROM items WHERE name = 'row';

--
-- Keys
--
CREATE FOREIGN TABLE numbers (id bigint) SERVER ds;
INSERT INTO numbers VALUES (-9223372036854775808), (-1), (0), (1), (9223372036854775807);
SELECT * FROM numbers ORDER BY id;

CREATE FOREIGN TABLE names (id text) SERVER ds;
INSERT INTO names VALUES (''), ('\'), ('\\'), ('__x__'), ('\__x__'), ('\x'), ('____'), ('___'), ('a#b'), ('1');
SELECT quote_ident(id) FROM names ORDER BY id COLLATE "C";
SELECT quote_ident(id) FROM names WHERE id IN ('', '__x__') ORDER BY id COLLATE "C";
INSERT INTO names VALUES (repeat('k', 1500));
SELECT max(length(id)) FROM names;
INSERT INTO names VALUES (repeat('k', 1501));
INSERT INTO names VALUES (NULL);

CREATE FOREIGN TABLE pairs (a text, b text, day date, n int) SERVER ds OPTIONS (key_columns 'day, a, b');
INSERT INTO pairs VALUES ('a#', 'b', '2024-02-29', 1), ('a', '#b', '2024-02-29', 2), ('a\', '', 'infinity', 3);
UPDATE pairs SET n = 20 WHERE a = 'a' AND b = '#b' AND day = '2024-02-29';
SELECT * FROM pairs ORDER BY n;
INSERT INTO pairs VALUES (repeat('a', 800), repeat('b', 800), '2024-02-29', 4);

--
-- Types: what goes in comes back
--
CREATE TYPE mood AS ENUM ('sad', 'glad');
CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE TYPE place AS (city text, "post code" int, seen timestamptz[]);
CREATE TYPE person AS (name text, homes place[]);
CREATE TABLE local_types (
  id int, b bool, i2 int2, i4 int4, i8 int8, f4 float4, f8 float8, n numeric, t text, vc varchar(5),
  c char(3), by bytea, u uuid, d date, tm time, ts timestamp, tz timestamptz, iv interval, j json,
  jb jsonb, e mood, dom positive, ia int[], ta text[], ba bytea[], pl place, pe person, ip inet,
  tv tsvector, r int4range);
CREATE FOREIGN TABLE types () INHERITS (local_types) SERVER ds;
ALTER FOREIGN TABLE types NO INHERIT local_types;
INSERT INTO local_types VALUES
  (1, true, 32767, 2147483647, 9223372036854775807, 3.4028235e38, 1.7976931348623157e308, 1 / 7.0,
   E'two\nlines', 'abc', 'a', '\x00ff', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '9999-12-31',
   '24:00', '9999-12-31 23:59:59.999999', '9999-12-31 23:59:59.999999+00', '1 year -2 days 3.000004 s',
   '{"a":  1, "a": 2}', '{"n": 123456789012345678901234}', 'glad', 7, '{1,NULL,1}', '{"","NULL",NULL}',
   '{"\\x",NULL}', ('Oslo', 150, '{2020-01-01,NULL}'), ('Ada', ARRAY[('Rome', NULL, '{}')::place, NULL]),
   '10.0.0.1/8', 'a:1 fat:2', '[1,5)'),
  (2, false, -32768, -2147483648, -9223372036854775808, '-0', '-0', -1e-50, '', '', '', '', NULL,
   '0001-01-01', '00:00:00.000001', '0001-01-01', '1969-12-31 23:59:59.999999+00', '0', 'null', 'null',
   'sad', 1, '{}', '{}', '{}', (NULL, NULL, NULL), (NULL, '{}'), '::1', '', 'empty');
INSERT INTO local_types (id, f4, f8, n) VALUES
  (3, 'NaN', 'NaN', 'NaN'), (4, 'Infinity', 'Infinity', 'Infinity'),
  (5, '-Infinity', '-Infinity', '-Infinity'), (6, 1e-45, 5e-324, 1e60), (7, NULL, NULL, NULL);
INSERT INTO local_types (id, t, by, ta, pl) VALUES
  (8, repeat('t', 1501), repeat('b', 1501)::bytea, ARRAY['z', repeat('t', 1501), NULL, 'a'],
   (repeat('t', 1501), 1, NULL));
INSERT INTO types SELECT * FROM local_types;
SELECT id, here::text = there::text AS same
  FROM local_types here FULL JOIN types there USING (id) ORDER BY id;

--
-- Refusals
--
INSERT INTO types (id, d) VALUES (9, '0044-03-15 BC');
INSERT INTO types (id, ts) VALUES (9, '10000-01-01');
INSERT INTO types (id, tz) VALUES (9, 'infinity');
INSERT INTO types (id, pl) VALUES (9, (NULL, NULL, '{-infinity}'));
INSERT INTO types (id, ia) VALUES (9, '{{1},{2}}');
INSERT INTO types (id, ia) VALUES (9, '[0:1]={1,2}');
INSERT INTO types (id, t) VALUES (9, repeat('x', 1000001));
INSERT INTO types (id, by) VALUES (9, repeat('x', 1000001)::bytea);
INSERT INTO types (id, ia) VALUES (9, array_fill(1, '{140000}'));
INSERT INTO types (id, t, by) VALUES (9, repeat('x', 600000), repeat('x', 600000)::bytea);

CREATE DOMAIN ints AS int[];
CREATE FOREIGN TABLE nested (id int, v ints[]) SERVER ds;
INSERT INTO nested VALUES (1, ARRAY['{1}'::ints]);

CREATE TYPE level0 AS (v int);
DO $$ BEGIN
  FOR g IN 1..20 LOOP EXECUTE format('CREATE TYPE level%s AS (v level%s)', g, g - 1); END LOOP;
END $$;
CREATE FOREIGN TABLE deep (id int, fits level19, excess level20) SERVER ds;
SELECT repeat('ROW(', 20) || 1 || repeat(')', 20) AS twenty \gset
INSERT INTO deep (id, fits) VALUES (1, :twenty);
SELECT to_jsonb(fits) #>> array_fill('v'::text, '{20}') AS innermost FROM deep;
INSERT INTO deep (id, excess) VALUES (1, ROW(:twenty));

-- A column that is indexed by name must fit the index
ALTER FOREIGN TABLE types OPTIONS (ADD index_strategy 'custom', ADD indexed_columns 't, ta, ia');
INSERT INTO types (id, t) VALUES (9, repeat('x', 1501));
INSERT INTO types (id, ta) VALUES (9, ARRAY[repeat('x', 1501)]);
INSERT INTO types (id, ia) VALUES (9, array_fill(1, '{5000}'));

ALTER FOREIGN TABLE types OPTIONS (ADD on_unrepresentable 'clamp'),
  ALTER ia OPTIONS (ADD on_unrepresentable 'null');
INSERT INTO types (id, d, tz, ia) VALUES (9, '-infinity', 'infinity', '{{1}}');
SELECT id, d, tz, ia FROM types WHERE id > 8;

--
-- Entities that the table does not match
--
CREATE FOREIGN TABLE misread (id int, t int, i8 int, ts date, ia text[], pl text) SERVER ds
  OPTIONS (table_name 'types');
SELECT t FROM misread WHERE id = 1;
SELECT i8 FROM misread WHERE id = 1;
SELECT ts FROM misread WHERE id = 1;
SELECT ia FROM misread WHERE id = 1;
SELECT pl FROM misread WHERE id = 1;
ALTER FOREIGN TABLE misread ALTER id TYPE text;
SELECT id FROM misread;

DROP SERVER ds CASCADE;
DROP SCHEMA remote_datastore CASCADE;
