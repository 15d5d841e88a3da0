-- The examples in the manual of CDAP's Datastore sink, and the options that they lead to.
SET client_min_messages = warning;
CREATE EXTENSION IF NOT EXISTS gcsink;
CREATE SCHEMA remote_moving_cdap;
SET search_path = remote_moving_cdap;
\getenv host DATASTORE_EMULATOR_HOST
SELECT 'p-' || gen_random_uuid() AS project \gset
CREATE SERVER cdap FOREIGN DATA WRAPPER gcsink_datastore
  OPTIONS (project_id :'project', emulator_host :'host', namespace 'sample-ns', table_name 'User');
CREATE FOREIGN TABLE entities (key text, "lastName" text, company text, "isContractor" boolean)
  SERVER cdap OPTIONS (key_type 'literal', key_columns 'key', unmapped_columns 'delete');

--
-- Example 1: auto-generated keys
--
CREATE FOREIGN TABLE generated ("lastName" text, company text) SERVER cdap OPTIONS (key_type 'auto');
INSERT INTO generated VALUES ('Smith', 'Apple'), ('Jones', 'Google'), ('Miller', 'Microsoft');
SELECT key ~ '^key\(User, \d+\)$' AS has_id, "lastName", company FROM entities ORDER BY 2;
SELECT g FROM generated g ORDER BY 1;
DELETE FROM generated;
TRUNCATE generated;

--
-- Example 2: an ancestor and custom names
--
CREATE FOREIGN TABLE named (key text, "lastName" text, company text)
  SERVER cdap OPTIONS (ancestor $$Key(Country, 'USA')$$, key_type 'name', key_columns 'key');
INSERT INTO named VALUES
  ('user-100', 'Smith', 'Apple'), ('user-101', 'Jones', 'Google'), ('user-102', 'Miller', 'Microsoft');
SELECT * FROM entities ORDER BY 2;

-- The ancestor in the manual's table of properties.
ALTER FOREIGN TABLE named OPTIONS (SET ancestor $$key(kind_1, 'stringId', kind_2, 100)$$);
INSERT INTO named VALUES ('deep');
SELECT key FROM entities WHERE company IS NULL;
TRUNCATE entities;

--
-- Example 3: key literals, and a new property
--
CREATE FOREIGN TABLE numbered (id int, "lastName" text, company text)
  SERVER cdap OPTIONS (ancestor $$Key(Country, 'USA')$$, key_columns 'id');
INSERT INTO numbered VALUES (1, 'Smith', 'Apple'), (2, 'Jones', 'Google');
INSERT INTO entities VALUES
  ($$Key(Country, 'USA', User, 1)$$, 'Smith', 'Netflix', true), ('Key(User, 3)', 'Miller', 'Google', false)
  RETURNING key;
SELECT * FROM entities ORDER BY key COLLATE "C";
SELECT company FROM entities WHERE key = 'key(User, 3)';
SELECT company FROM entities WHERE key = 'Key(User,3)';
TRUNCATE entities;

--
-- Example 4: URL-safe keys
--
INSERT INTO entities VALUES
  ($$key(User, 'user-100')$$, 'Smith', 'Netflix', true),
  ($$key(User, 'user-101')$$, 'Jones', 'Google', NULL),
  ($$key(User, 'user-102')$$, 'Miller', 'Google', false);
CREATE FOREIGN TABLE encoded (key text, "lastName" text, company text, "isContractor" boolean)
  SERVER cdap OPTIONS (key_type 'urlsafe', key_columns 'key', unmapped_columns 'delete');
INSERT INTO encoded
SELECT 'partition_id+%7B%0Aproject_id%3A+%22' || :'project' || '%22%0Anamespace_id%3A+%22sample-ns%22%0A%7D'
       '%0Apath+%7B%0Akind%3A+%22User%22%0Aname%3A+%22' || name || '%22%0A%7D%0A', last, company, contracts
FROM (VALUES ('user-100', 'Smith', 'Netflix', false), ('user-101', 'Jones', 'Google', false),
             ('user-102', 'Miller', 'Apple', true)) AS input (name, last, company, contracts);
SELECT * FROM entities ORDER BY key COLLATE "C";

--
-- Keys that are refused
--
CREATE FUNCTION refusal(statement text, value text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  detail text;
BEGIN
  EXECUTE statement USING value;
  RETURN 'stored';
EXCEPTION WHEN OTHERS THEN
  GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
  RETURN SQLSTATE || ' ' || detail;
END $$;
\pset format unaligned
SELECT left(key, 40) AS key, refusal('INSERT INTO entities VALUES ($1)', key) FROM unnest(ARRAY[
  'key()', 'key(User,)', 'key(A,100,User)', $$(User,'x')$$, 'key(User, "x")', $$key(User, 'a,b')$$,
  $$key(User, 'it''s')$$, $$key(A, 'a,User,c')$$, 'xxkey(User,1)', 'key(User,1) tail', 'key(Us`er, 1)',
  'key(User, 0)', $$key(User, '')$$, $$key(User, '__x__')$$, 'key(User, 9223372036854775808)',
  'key(user, 1)', 'key(' || repeat('A, 1, ', 100) || 'User, 1)',
  'key(' || repeat(format('A, %L, ', repeat('x', 1500)), 5) || 'User, 1)', '', NULL]) AS key;
SELECT key, replace(refusal('INSERT INTO encoded VALUES ($1)', key), :'project', 'ours') AS refusal
FROM unnest(ARRAY['', 'key(User, 1)', 'path+%7B', 'path+%7Bkind%3A%22User%22%7D',
                  'ag5zYW1wbGUtcHJvamVjdHIaCxIHQ291bnRyeSIDVVNBDAsSBFVzZXIYAQw']) AS key;

--
-- Values that are refused
--
CREATE FOREIGN TABLE typed (
  id int,
  owner text OPTIONS (remote_type 'key'),
  place point OPTIONS (remote_type 'geo_point'),
  document jsonb OPTIONS (remote_type 'entity')
) SERVER cdap OPTIONS (table_name 'Typed', key_columns 'id');
SELECT refusal('INSERT INTO typed (id, owner) VALUES (1, $1)', 'Smith');
SELECT place, refusal('INSERT INTO typed (id, place) VALUES (1, $1::point)', place)
FROM unnest('{"(180,-90)", "(0,91)", "(-181,0)", "(NaN,0)"}'::text[]) AS place;
SELECT left(json, 40) AS json, refusal('INSERT INTO typed (id, document) VALUES (1, $1::jsonb)', json)
FROM unnest(ARRAY['[]', 'null', '{"a": [[1]]}', '{"": 1}', '{"a": {"__b__": 1}}',
                  '{"a": 0.12345678901234567890}', '{"a": 9223372036854775809}',
                  repeat('{"a":', 20) || '1' || repeat('}', 20),
                  repeat('{"a":', 21) || '1' || repeat('}', 21),
                  repeat('{"a":', 2100) || '1' || repeat('}', 2100)]) AS json;
\pset format aligned

--
-- Options that are refused
--
ALTER FOREIGN TABLE entities OPTIONS (ADD ancestor 'key(Country, 1)');
ALTER FOREIGN TABLE encoded OPTIONS (ADD ancestor_columns 'Company:company');
ALTER FOREIGN TABLE named OPTIONS (SET ancestor 'key(Country, USA)');
ALTER FOREIGN TABLE named OPTIONS (ADD ancestor_columns 'company');
ALTER FOREIGN TABLE named OPTIONS (ADD index_strategy 'all', ADD indexed_columns 'company');
ALTER FOREIGN TABLE typed ALTER place OPTIONS (ADD key_kind 'Place');
ALTER FOREIGN TABLE typed ALTER owner OPTIONS (ADD key_kind '__Owner__');
ALTER FOREIGN TABLE named OPTIONS (SET key_type 'auto');
ALTER FOREIGN TABLE named OPTIONS (ADD ancestor_columns 'Person:lastName');
ALTER FOREIGN TABLE named OPTIONS (ADD ancestor_columns 'Person:key');
ALTER FOREIGN TABLE numbered OPTIONS (DROP ancestor, ADD key_type 'literal');
ALTER FOREIGN TABLE typed ALTER owner OPTIONS (SET remote_type 'geo_point');
ALTER FOREIGN TABLE typed ALTER id OPTIONS (ADD key_kind 'Other');

DROP SCHEMA remote_moving_cdap CASCADE;
DROP SERVER cdap;
