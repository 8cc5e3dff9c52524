rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - name: a daemon loses its keeper, and one never had any
    interval: 1m
    input_series:
      - {series: 'tensord_keeper_connected{instance="lost"}', values: 1x5 0x20}
      - {series: 'tensord_keeper_connected{instance="never"}', values: 0x26}
    alert_rule_test:
      - alertname: TensordKeeperLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: lost, severity: warning}
            exp_annotations: {summary: "lost has lost its keeper, so a restart would build a second copy."}
  - name: a full cache is no trouble unless it is held
    interval: 1m
    input_series:
      - {series: 'tensord_budget_bytes{instance="held"}', values: 100x30}
      - {series: 'tensord_held_bytes{instance="held"}', values: 95x30}
      - {series: 'tensord_ledger_refusals_total{instance="held"}', values: 0x20 1x10}
      - {series: 'tensord_budget_bytes{instance="cached"}', values: 100x30}
      - {series: 'tensord_held_bytes{instance="cached"}', values: 10x30}
      - {series: 'tensord_ledger_refusals_total{instance="cached"}', values: 7x30}
    alert_rule_test:
      - alertname: TensordNearlyFull
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: held, severity: warning}
            exp_annotations:
              summary: Workers hold over 90% of the budget of held, so a new version may not fit.
      - alertname: TensordRefusing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: held, severity: warning}
            exp_annotations: {summary: held lacks memory or descriptors. Its log says who holds them.}
