# For a scrape job named `lockkeeper`. "Failures" in docs/operations.md explains each.
groups:
  - name: lockkeeper
    rules:
      - alert: LockkeeperDown
        expr: up{job="lockkeeper"} == 0 or absent(up{job="lockkeeper"})
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "A replica does not answer"}
      - alert: LockkeeperWithoutDatabase
        expr: lockkeeper_has_lease == 0
        for: 15s
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot use its database, and refuses all traffic after a minute"}
      - alert: LockkeeperTrailBehind
        expr: lockkeeper_audit_uncommitted_bytes > 8 * 1024 * 1024
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} holds records that a crash would lose"}
      - alert: LockkeeperNearlyFull
        expr: lockkeeper_open_connections / lockkeeper_connection_capacity > 0.8
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has used most of its descriptors"}
      - alert: LockkeeperLookUpsFailing
        expr: sum by (instance) (rate(lockkeeper_requests_total{code="dns_failed"}[5m])) / sum by (instance) (rate(lockkeeper_requests_total[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over a quarter of the requests at {{ $labels.instance }} fail in DNS"}
      - alert: LockkeeperSendsInDoubt
        expr: sum(increase(lockkeeper_calls_total{status="unknown"}[15m])) > 2
        labels: {severity: warning}
        annotations: {summary: "Several calls may or may not have been sent"}
