# For "promtool test rules": each alert is quiet at one time, and fires at the next.
rule_files: [../../docs/monitoring/alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'gcsink_subscription_failed{subscription="x"}', values: 0 1 0 1x30}
      - {series: 'gcsink_destination_failed{destination="x"}', values: 0 1 0 1x30}
    alert_rule_test:
      - {alertname: GcsinkDeliveryStopped, eval_time: 4m}
      - alertname: GcsinkDeliveryStopped
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, subscription: x}
            exp_annotations: {runbook: Delivery has stopped}
          - exp_labels: {severity: critical, destination: x}
            exp_annotations: {runbook: Delivery has stopped}

  - interval: 1m
    input_series:
      - {series: 'gcsink_subscription_lost{subscription="x"}', values: 0 1x30}
    alert_rule_test:
      - {alertname: GcsinkSlotLost, eval_time: 2m}
      - alertname: GcsinkSlotLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, subscription: x}
            exp_annotations: {runbook: A slot is lost}

  - interval: 1m
    input_series:
      - {series: 'gcsink_subscription_retrying{subscription="x"}', values: 1 1 0 1x30}
      - {series: 'gcsink_destination_retrying{destination="x"}', values: 1 1 0 1x30}
    alert_rule_test:
      - {alertname: GcsinkOutage, eval_time: 7m}
      - alertname: GcsinkOutage
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, subscription: x}
            exp_annotations: {runbook: A destination is down}
          - exp_labels: {severity: warning, destination: x}
            exp_annotations: {runbook: A destination is down}

  - interval: 1m
    input_series:
      - {series: 'gcsink_subscription_lag_seconds{subscription="x"}', values: 0+60x30}
      - {series: 'gcsink_destination_lag_seconds{destination="x"}', values: 0+60x30}
    alert_rule_test:
      - {alertname: GcsinkLagging, eval_time: 10m}
      - alertname: GcsinkLagging
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, subscription: x}
            exp_annotations: {runbook: Delivery is slow}
          - exp_labels: {severity: warning, destination: x}
            exp_annotations: {runbook: Delivery is slow}

  - interval: 1m
    input_series:
      - {series: 'gcsink_destination_pending_rows{destination="x"}', values: 5x60}
      - {series: 'gcsink_destination_rows_sent_total{destination="x"}', values: 0+9x20 180x40}
    alert_rule_test:
      - {alertname: GcsinkWritesStuck, eval_time: 38m}
      - alertname: GcsinkWritesStuck
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, destination: x}
            exp_annotations: {runbook: Nothing is being sent}

  - interval: 1m
    input_series:
      - {series: 'gcsink_subscription_unattended{subscription="x"}', values: 1 0 1x30}
    alert_rule_test:
      - {alertname: GcsinkNoSender, eval_time: 6m}
      - alertname: GcsinkNoSender
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, subscription: x}
            exp_annotations: {runbook: Nothing is being sent}

  - interval: 1m
    input_series:
      - {series: 'gcsink_destination_pending_bytes{destination="x"}', values: 0+10x30}
      - {series: 'gcsink_destination_max_backlog_bytes{destination="x"}', values: 100x30}
    alert_rule_test:
      - {alertname: GcsinkBacklogNearLimit, eval_time: 7m}
      - alertname: GcsinkBacklogNearLimit
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, destination: x}
            exp_annotations: {runbook: The disk is filling}

  - interval: 1m
    input_series:
      - {series: 'gcsink_subscription_wal_retained_bytes{subscription="x"}', values: 0+1073741824x30}
    alert_rule_test:
      - {alertname: GcsinkWalRetained, eval_time: 12m}
      - alertname: GcsinkWalRetained
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, subscription: x}
            exp_annotations: {runbook: The disk is filling}

  - interval: 1m
    input_series:
      - {series: 'gcsink_subscription_rejected_rows{subscription="x"}', values: 0 0 1x9}
      - {series: 'gcsink_destination_rejected_rows{destination="x"}', values: 0 0 1x9}
    alert_rule_test:
      - {alertname: GcsinkRowsRejected, eval_time: 1m}
      - alertname: GcsinkRowsRejected
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, subscription: x}
            exp_annotations: {runbook: Rows were rejected}
          - exp_labels: {severity: warning, destination: x}
            exp_annotations: {runbook: Rows were rejected}
