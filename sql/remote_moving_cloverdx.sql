-- What each component of CloverDX's BigQuery library does.
SET client_min_messages = warning;
CREATE EXTENSION IF NOT EXISTS gcsink;
CREATE SCHEMA remote_moving_cloverdx;
SET search_path = remote_moving_cloverdx;
SET DateStyle = 'ISO';
\getenv host BIGQUERY_STORAGE_EMULATOR_HOST
\getenv url BIGQUERY_EMULATOR_HOST
SELECT 'p-' || gen_random_uuid() AS project \gset
CREATE SERVER clover FOREIGN DATA WRAPPER gcsink_bigquery OPTIONS (
  project_id :'project', dataset 'shop', location 'US', emulator_host :'host', emulator_url :'url');

-- BigQueryWriter: each type, in each kind of stream
CREATE FOREIGN TABLE sales (
  id int, item text, sold_on date, weight float8, serial bigint, total numeric(9, 2), code bytea, paid boolean
) SERVER clover OPTIONS (batch_size '100', stream_type 'default');
INSERT INTO sales VALUES (1, 'tea', '2024-02-29', 0.5, 5000000000, 9.50, '\x00ff', true);
ALTER FOREIGN TABLE sales OPTIONS (SET stream_type 'committed');
INSERT INTO sales (id, item) VALUES (2, 'jam');
ALTER FOREIGN TABLE sales OPTIONS (SET stream_type 'pending');
INSERT INTO sales (id, item) VALUES (3, 'salt');
SELECT * FROM sales ORDER BY id;

-- Unknown fields, and the error port
CREATE FOREIGN TABLE feed (id int, sold_on date, unknown text) SERVER clover
  OPTIONS (table_name 'sales', add_columns 'false', ignore_unknown_columns 'true', on_error 'reject');
INSERT INTO feed VALUES (4, '2024-03-01', 'dropped'), (5, 'infinity', NULL);
SELECT row_number, reason FROM gcsink.rejected_rows WHERE source = 'clover';
DELETE FROM gcsink.rejections WHERE source = 'clover';

-- BigQueryReader: selected fields and a row restriction
CREATE FOREIGN TABLE later (id int, sold_on date) SERVER clover
  OPTIONS (table_name 'sales', row_restriction 'id > 2');
SELECT * FROM later ORDER BY id;

-- BigQueryGetTableSchema
SELECT string_agg(field ->> 'name', ', ') AS fields
FROM jsonb_path_query(gcsink.bigquery_schema('clover', 'sales'), '$.fields[*]') AS field;
SELECT gcsink.bigquery_schema('clover', 'absent', missing_ok => true) IS NULL AS is_missing;

-- BigQueryExecuteCommand, and the writer's mode "truncate"
SELECT gcsink.bigquery_execute('clover', 'SELECT COUNT(*) AS n FROM shop.sales') -> 'rows' AS rows;
SELECT gcsink.bigquery_execute('clover', 'SELECT * FROM shop.absent', fail_on_error => false)
       ->> 'error' IS NOT NULL AS has_failed;
SELECT gcsink.bigquery_execute('clover', 'TRUNCATE TABLE shop.sales') ->> 'query' AS query;
INSERT INTO feed (id) VALUES (6);
SELECT id FROM sales;
BEGIN;
TRUNCATE sales;
INSERT INTO sales (id) VALUES (7);
COMMIT;
SELECT id FROM sales;

DROP SCHEMA remote_moving_cloverdx CASCADE;
DELETE FROM gcsink.rejected_rows WHERE source = 'clover';
DROP SERVER clover;
