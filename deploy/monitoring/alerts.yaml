# Prometheus alert rules for tensord. They expect the daemons to be scraped as the job "tensord".
groups:
  - name: tensord
    rules:
      - alert: TensordDown
        expr: up{job="tensord"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Running workers go on, but new ones cannot load."
      - alert: TensordRefusing
        expr: increase(tensord_ledger_refusals_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lacks memory or descriptors. Its log says who holds them."
      - alert: TensordNearlyFull
        expr: tensord_held_bytes / tensord_budget_bytes > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Workers hold over 90% of the budget of {{ $labels.instance }}, so a new version may not fit."
      - alert: TensordShortOfDescriptors
        expr: tensord_ledger_total_descriptors / tensord_descriptor_limit > 0.7
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses over 70% of its descriptors. Raise its ulimit -n."
      - alert: TensordKeeperLost
        expr: tensord_keeper_connected == 0 and max_over_time(tensord_keeper_connected[1d]) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost its keeper, so a restart would build a second copy."
      - alert: TensordReadErrors
        expr: sum by (instance) (increase(tensord_errors_total{code=~"io|internal"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Calls to {{ $labels.instance }} fail on its storage, or on a fault. See its log."
      - alert: TensordRolloutStalled
        expr: tensord_checkpoint_holders{outdated="true"} > 0
        for: 2h
        labels: {severity: info}
        annotations:
          summary: "Workers on {{ $labels.instance }} still hold an outdated version of {{ $labels.checkpoint }}."
