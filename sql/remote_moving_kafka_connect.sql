-- The ways in which the Kafka Connect BigQuery sink is set up, as subscriptions.
SET client_min_messages = warning;
CREATE EXTENSION IF NOT EXISTS gcsink;
CREATE SCHEMA kafka;
SET search_path = kafka;
\getenv host BIGQUERY_STORAGE_EMULATOR_HOST
\getenv url BIGQUERY_EMULATOR_HOST
SELECT 'p-' || gen_random_uuid() AS project \gset
CREATE SERVER kafka FOREIGN DATA WRAPPER gcsink_bigquery OPTIONS (project_id :'project',
  dataset 'topics', gcs_bucket :'project', emulator_host :'host', emulator_url :'url');
\pset format unaligned
\pset tuples_only on

CREATE TABLE upserted (id int PRIMARY KEY, "unit price" numeric, ratio float8);
CREATE TABLE batched (id int PRIMARY KEY, seen timestamptz);
CREATE TABLE loaded (LIKE batched INCLUDING ALL);
CREATE PUBLICATION kafka_changes FOR TABLE upserted;
CREATE PUBLICATION kafka_events FOR TABLE batched, loaded WITH (publish = 'insert');

-- upsertEnabled, deleteEnabled, sanitizeFieldNames, decimalHandlingMode, convertDoubleSpecialValues
SELECT gcsink.create_subscription('kafka_changes', 'kafka_changes', 'kafka', '{
  "write_mode": "merge", "merge_interval": -1, "merge_threshold": 1000, "sanitize_names": "strict",
  "numeric_as": "record", "special_floats": "clamp"}');

-- enableBatchMode, and enableBatchLoad for one topic
BEGIN;
SELECT gcsink.create_subscription('kafka_events', 'kafka_events', 'kafka', '{
  "write_mode": "append", "stream_type": "pending", "partition_by": "ingestion_time",
  "columns": {"seen": {"remote_type": "INT64"}}}');
SELECT gcsink.set_table_options('kafka_events', 'loaded', '{
  "write_mode": "load", "gcs_folder": "staged", "create_bucket": true}');
COMMIT;
SELECT gcsink.wait_for_delivery('kafka_changes'), gcsink.wait_for_delivery('kafka_events');

INSERT INTO upserted VALUES (1, 1, 1), (2, 2, 2);
UPDATE upserted SET "unit price" = 1.50, ratio = 'Infinity' WHERE id = 1;
DELETE FROM upserted WHERE id = 2;
INSERT INTO batched VALUES (1, '1970-01-01 00:00:01+00');
INSERT INTO loaded VALUES (2, '1970-01-01 00:00:02+00');
SELECT gcsink.wait_for_delivery('kafka_changes'), gcsink.wait_for_delivery('kafka_events');

SELECT gcsink.bigquery_execute('kafka',
  'SELECT id, unit_price, ratio > 1e308 AND NOT IS_INF(ratio) AS clamped FROM kafka_upserted') -> 'rows';
SELECT gcsink.bigquery_execute('kafka', 'SELECT * FROM kafka_batched') -> 'rows';
SELECT gcsink.bigquery_execute('kafka', 'SELECT * FROM kafka_loaded') -> 'rows';

-- topics.regex, topic2TableMap, a field name that starts with a digit, and names that collide
CREATE TABLE "topic-1" (id int PRIMARY KEY, "1st" int);
CREATE TABLE "topic-2" (LIKE "topic-1" INCLUDING ALL);
CREATE TABLE colliding (id int PRIMARY KEY, "a.b" int, a_b int);
INSERT INTO "topic-1" VALUES (1, 1);
INSERT INTO "topic-2" VALUES (2, 2);
CREATE PUBLICATION kafka_topics FOR TABLE "topic-1", "topic-2", colliding;
SELECT gcsink.create_subscription('kafka_topics', 'kafka_topics', 'kafka', '{"sanitize_names": "strict"}');
BEGIN;
SELECT gcsink.create_subscription('kafka_topics', 'kafka_topics', 'kafka', '{
  "sanitize_names": "strict", "include_tables": "topic-.*"}');
SELECT gcsink.set_table_options('kafka_topics', '"topic-1"', '{"table_name": "table_1"}');
COMMIT;
SELECT gcsink.wait_for_delivery('kafka_topics');
SELECT gcsink.bigquery_execute('kafka',
  'SELECT * FROM table_1 UNION ALL SELECT * FROM kafka_topic_2 ORDER BY id') -> 'rows';
SELECT gcsink.drop_subscription('kafka_topics');
DROP PUBLICATION kafka_topics;

SELECT gcsink.drop_subscription('kafka_changes'), gcsink.drop_subscription('kafka_events');
DROP PUBLICATION kafka_changes, kafka_events;
DROP SERVER kafka;
DROP SCHEMA kafka CASCADE;
