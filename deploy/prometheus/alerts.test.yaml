rule_files: [alerts.yaml]
evaluation_interval: 15s
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="lockkeeper", instance="a"}', values: "1x30 0x30"}
      - {series: 'lockkeeper_has_lease{instance="a"}', values: "1x30 0x30"}
      - {series: 'lockkeeper_audit_uncommitted_bytes{instance="a"}', values: "5000x30 9000000x30"}
      - {series: 'lockkeeper_open_connections{instance="a"}', values: "100x30 900x30"}
      - {series: 'lockkeeper_connection_capacity{instance="a"}', values: "1000x61"}
      - {series: 'lockkeeper_requests_total{instance="a", code=""}', values: "0+100x61"}
      - {series: 'lockkeeper_requests_total{instance="a", code="dns_failed"}', values: "0+1x30 31+100x30"}
      - {series: 'lockkeeper_calls_total{instance="a", status="unknown"}', values: "1x30 1+1x30"}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 29m, exp_samples: []}
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 55m, exp_samples: [{labels: "{}", value: 6}]}
