# Prometheus rules over queries.yml. Each "runbook" names a section of docs/runbook.md.
groups:
  - name: gcsink
    rules:
      - alert: GcsinkDeliveryStopped
        expr: gcsink_subscription_failed == 1 or gcsink_destination_failed == 1
        for: 2m
        labels: {severity: critical}
        annotations: {runbook: Delivery has stopped}

      - alert: GcsinkSlotLost
        expr: gcsink_subscription_lost == 1
        for: 2m
        labels: {severity: critical}
        annotations: {runbook: A slot is lost}

      - alert: GcsinkOutage
        expr: gcsink_subscription_retrying == 1 or gcsink_destination_retrying == 1
        for: 5m
        labels: {severity: warning}
        annotations: {runbook: A destination is down}

      - alert: GcsinkLagging
        expr: gcsink_subscription_lag_seconds > 300 or gcsink_destination_lag_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations: {runbook: Delivery is slow}

      # Lag is the sender's to measure, so this also covers a sender that does not run.
      - alert: GcsinkWritesStuck
        expr: gcsink_destination_pending_rows > 0 and changes(gcsink_destination_rows_sent_total[10m]) == 0
        for: 10m
        labels: {severity: warning}
        annotations: {runbook: Nothing is being sent}

      - alert: GcsinkNoSender
        expr: gcsink_subscription_unattended == 1
        for: 5m
        labels: {severity: critical}
        annotations: {runbook: Nothing is being sent}

      - alert: GcsinkBacklogNearLimit
        expr: gcsink_destination_pending_bytes / gcsink_destination_max_backlog_bytes > 0.5
        for: 2m
        labels: {severity: critical}
        annotations: {runbook: The disk is filling}

      # Set this well below max_slot_wal_keep_size.
      - alert: GcsinkWalRetained
        expr: gcsink_subscription_wal_retained_bytes > 10 * 2^30
        for: 2m
        labels: {severity: critical}
        annotations: {runbook: The disk is filling}

      - alert: GcsinkRowsRejected
        expr: gcsink_subscription_rejected_rows > 0 or gcsink_destination_rejected_rows > 0
        labels: {severity: warning}
        annotations: {runbook: Rows were rejected}
