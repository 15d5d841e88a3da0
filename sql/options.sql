SET client_min_messages = warning;
CREATE EXTENSION IF NOT EXISTS gcsink;
RESET client_min_messages;
CREATE SCHEMA options_test;
SET search_path = options_test;

-- Nothing here makes a call, so nothing needs to listen at this address.
CREATE SERVER opt_bt FOREIGN DATA WRAPPER gcsink_bigtable
  OPTIONS (project_id 'p', instance_id 'i', emulator_host '127.0.0.1:1');
CREATE SERVER opt_bq FOREIGN DATA WRAPPER gcsink_bigquery OPTIONS (project_id 'p', dataset 'd');
CREATE SERVER opt_ds FOREIGN DATA WRAPPER gcsink_datastore
  OPTIONS (project_id 'p', emulator_host '127.0.0.1:1');

-- An unknown name gets the nearest one, or the place where it belongs.
ALTER SERVER opt_bt OPTIONS (ADD project 'p');
ALTER SERVER opt_bq OPTIONS (ADD locaton 'EU');
ALTER SERVER opt_ds OPTIONS (ADD credentials_path '/key.json');
CREATE USER MAPPING FOR PUBLIC SERVER opt_ds OPTIONS (credential_path '/key.json');
CREATE FOREIGN TABLE bad (id int) SERVER opt_bt OPTIONS (key 'id');
CREATE FOREIGN TABLE bad (id int) SERVER opt_bq OPTIONS (table 't');
CREATE FOREIGN TABLE bad (id int) SERVER opt_ds OPTIONS (project_id 'p');
CREATE FOREIGN TABLE bad (id int) SERVER opt_ds OPTIONS (on_truncate 'ignore');
CREATE FOREIGN TABLE bad (id int OPTIONS (name 'x')) SERVER opt_ds;
ALTER FOREIGN DATA WRAPPER gcsink_bigtable OPTIONS (project_id 'p');

-- Values are checked when they are set.
ALTER SERVER opt_bt OPTIONS (ADD request_timeout 'soon');
ALTER SERVER opt_bt OPTIONS (ADD request_timeout '1ms');
ALTER SERVER opt_bt OPTIONS (ADD max_in_flight '0');
ALTER SERVER opt_bt OPTIONS (SET project_id '  ');
ALTER SERVER opt_bt OPTIONS (SET emulator_host 'http://127.0.0.1:1');
ALTER SERVER opt_bt OPTIONS (ADD endpoint '127.0.0.1:1');
CREATE FOREIGN TABLE bad (id int) SERVER opt_bt OPTIONS (create_table 'maybe');
CREATE FOREIGN TABLE bad (id int) SERVER opt_bt OPTIONS (on_unrepresentable 'round');
CREATE FOREIGN TABLE bad (id int) SERVER opt_bt OPTIONS (key_columns 'a,,b');
CREATE FOREIGN TABLE bad (id int) SERVER opt_bt OPTIONS (batch_size '1', "Batch_Size" '2');

-- Letter case and surrounding spaces mean nothing, and column lists follow the rules of SQL.
ALTER SERVER opt_bt OPTIONS (ADD "Request_Timeout" ' 2 min ');
CREATE FOREIGN TABLE loose (id int, "Part" text, v text) SERVER opt_bt
  OPTIONS ("KEY_COLUMNS" ' ID , "Part" ', "Table_Name" E' Mixed\r\n', updatable ' OFF ',
           on_unrepresentable ' Clamp ');
EXPLAIN (COSTS OFF) SELECT * FROM loose WHERE id = 1 AND "Part" = 'a';
INSERT INTO loose VALUES (1, 'a', 'b');

-- A server gives defaults for its tables.
ALTER SERVER opt_ds OPTIONS (ADD key_columns 'id', ADD namespace 'shared');
CREATE FOREIGN TABLE inherits (id int) SERVER opt_ds;
CREATE FOREIGN TABLE overrides (id int) SERVER opt_ds OPTIONS (namespace 'own');
EXPLAIN (COSTS OFF) SELECT * FROM inherits UNION ALL SELECT * FROM overrides;

-- What depends on the columns, or on several objects, is checked after the statement.
CREATE FOREIGN TABLE late ("Id" int, v int, w int) SERVER opt_bt OPTIONS (key_columns 'Id');
CREATE FOREIGN TABLE late ("Id" int, v int, w int) SERVER opt_bt OPTIONS (key_columns '"Id"');
ALTER FOREIGN TABLE late OPTIONS (SET key_columns '"Id", "Id"');
ALTER FOREIGN TABLE late ALTER v OPTIONS (column_name 'w');

-- A restore skips that, and a key or an option of the server may follow.  The first use tells.
SET check_function_bodies = off;
ALTER FOREIGN TABLE late ALTER v OPTIONS (column_name 'w');
RESET check_function_bodies;
EXPLAIN SELECT * FROM late;
ALTER FOREIGN TABLE late DROP COLUMN w, OPTIONS (DROP key_columns);
EXPLAIN SELECT * FROM late;
ALTER SERVER opt_bt OPTIONS (DROP instance_id);
EXPLAIN SELECT * FROM loose;

-- The host's files, network and identity are a superuser's to give.
CREATE ROLE regress_options_user;
GRANT USAGE ON FOREIGN DATA WRAPPER gcsink_datastore TO regress_options_user;
GRANT USAGE ON FOREIGN SERVER opt_bq TO regress_options_user;
GRANT ALL ON SCHEMA options_test TO regress_options_user;
SET ROLE regress_options_user;
CREATE SERVER bad FOREIGN DATA WRAPPER gcsink_datastore OPTIONS ("Endpoint" '127.0.0.1:1');
CREATE USER MAPPING FOR CURRENT_USER SERVER opt_bq OPTIONS (credentials_path '/key.json');
CREATE USER MAPPING FOR CURRENT_USER SERVER opt_bq;
CREATE FOREIGN TABLE unmapped (id int) SERVER opt_bq;
EXPLAIN SELECT * FROM unmapped;
RESET ROLE;

SET client_min_messages = warning;
DROP SCHEMA options_test CASCADE;
DROP SERVER opt_bt, opt_bq, opt_ds;
DROP OWNED BY regress_options_user;
DROP ROLE regress_options_user;
