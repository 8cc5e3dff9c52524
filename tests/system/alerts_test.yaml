rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - name: a daemon loses its keeper, and one never had any
    input_series:
      - {series: 'tensord_keeper_connected{instance="lost"}', values: 1x5 0x20}
      - {series: 'tensord_keeper_connected{instance="never"}', values: 0x26}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="TensordKeeperLost", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="lost"}', value: 1}]
  - name: a full cache is no trouble unless it is held
    input_series:
      - {series: 'tensord_budget_bytes{instance="held"}', values: 100x30}
      - {series: 'tensord_held_bytes{instance="held"}', values: 95x30}
      - {series: 'tensord_ledger_refusals_total{instance="held"}', values: 0x20 1x10}
      - {series: 'tensord_budget_bytes{instance="cached"}', values: 100x30}
      - {series: 'tensord_held_bytes{instance="cached"}', values: 10x30}
      - {series: 'tensord_ledger_refusals_total{instance="cached"}', values: 7x30}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{instance="held"}', value: 2}]
