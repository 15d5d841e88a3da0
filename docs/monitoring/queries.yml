# Queries for postgres_exporter (--extend.query-path). Its role needs gcsink_monitor.
# They return nothing on a standby, which would only repeat its primary's figures.

gcsink_subscription:
  query: |
    SELECT current_database() AS datname, name::text AS subscription,
      (state = 'retrying')::integer AS retrying, (state = 'failed')::integer AS failed,
      (state = 'paused')::integer AS paused, (state = 'lost')::integer AS lost,
      (pid IS NULL AND state IN ('copying', 'streaming'))::integer AS unattended,
      lag_bytes, lag_seconds, wal_retained_bytes, rows_copied, rows_estimated,
      rows_sent AS rows_sent_total, retries AS retries_total, rejected AS rejected_rows
    FROM gcsink.subscriptions WHERE NOT pg_is_in_recovery()
  metrics:
    - datname: {usage: LABEL, description: Database}
    - subscription: {usage: LABEL, description: Subscription}
    - retrying: {usage: GAUGE, description: 1 while requests fail and are repeated}
    - failed: {usage: GAUGE, description: 1 while delivery of a table or of all has stopped}
    - paused: {usage: GAUGE, description: 1 while the subscription is paused}
    - lost: {usage: GAUGE, description: 1 while the subscription has no usable slot}
    - unattended: {usage: GAUGE, description: 1 while it should have a sender and has none}
    - lag_bytes: {usage: GAUGE, description: WAL written since the last delivered position}
    - lag_seconds: {usage: GAUGE, description: Age of the oldest change that is not yet delivered}
    - wal_retained_bytes: {usage: GAUGE, description: WAL that the slot keeps on disk}
    - rows_copied: {usage: GAUGE, description: Rows that the copy has sent}
    - rows_estimated: {usage: GAUGE, description: Rows that the copy is expected to send}
    - rows_sent_total: {usage: COUNTER, description: Rows delivered}
    - retries_total: {usage: COUNTER, description: Requests repeated}
    - rejected_rows: {usage: GAUGE, description: Rows waiting in gcsink.rejected_rows}

# "server" is a label of the exporter's own.
gcsink_destination:
  query: |
    SELECT current_database() AS datname, server::text AS foreign_server, name AS destination,
      (state = 'retrying')::integer AS retrying, (state = 'failed')::integer AS failed,
      pending_rows, pending_bytes, lag_seconds,
      pg_size_bytes(current_setting('gcsink.max_backlog')) AS max_backlog_bytes,
      rows_sent AS rows_sent_total, retries AS retries_total, rejected AS rejected_rows
    FROM gcsink.destinations WHERE NOT pg_is_in_recovery()
  metrics:
    - datname: {usage: LABEL, description: Database}
    - foreign_server: {usage: LABEL, description: Foreign server}
    - destination: {usage: LABEL, description: Remote table}
    - retrying: {usage: GAUGE, description: 1 while requests fail and are repeated}
    - failed: {usage: GAUGE, description: 1 while delivery has stopped}
    - pending_rows: {usage: GAUGE, description: Rows committed and not yet delivered}
    - pending_bytes: {usage: GAUGE, description: Bytes committed and not yet delivered}
    - lag_seconds: {usage: GAUGE, description: Time since the oldest pending write was taken up}
    - max_backlog_bytes: {usage: GAUGE, description: Pending bytes at which writes fail}
    - rows_sent_total: {usage: COUNTER, description: Rows delivered}
    - retries_total: {usage: COUNTER, description: Requests repeated}
    - rejected_rows: {usage: GAUGE, description: Rows waiting in gcsink.rejected_rows}
