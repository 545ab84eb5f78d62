# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 5m
tests:
  - interval: 5m
    input_series:
      - {series: 'gpuwright_state{node="sound", state="success", reason="Configured"}', values: 1x300}
      - {series: 'gpuwright_devices{node="sound", health="unhealthy"}', values: 0x300}
      - {series: 'gpuwright_state{node="faulty", state="success", reason="Configured"}', values: 1x300}
      - {series: 'gpuwright_devices{node="faulty", health="unhealthy"}', values: 2x300}
      - {series: 'gpuwright_state{node="busy", state="pending", reason="WaitingForHolder"}', values: 1x300}
      - {series: 'gpuwright_devices{node="busy", health="unhealthy"}', values: 6x300}
      - {series: 'gpuwright_state{node="slow", state="pending", reason="WaitingForKubelet"}', values: 1x300}
      - {series: 'gpuwright_state{node="wrong", state="failed", reason="InvalidLayout"}', values: 1x300}
      - {series: 'up{node="dead", job="gpuwright"}', values: 0x300}
      - {series: gpu_operator_nodes_upgrades_failed, values: 1x300}
    promql_expr_test:
      - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="GpuwrightNodeFailed", node="wrong"}', value: 1}
          - {labels: '{alertname="GpuwrightNodePending", node="slow"}', value: 1}
          - {labels: '{alertname="GpuwrightDevicesUnhealthy", node="faulty"}', value: 1}
          - {labels: '{alertname="GpuwrightDown", node="dead"}', value: 1}
          - {labels: '{alertname="GpuwrightDriverUpgradeFailed"}', value: 1}
      - expr: count by (node) (ALERTS{alertstate="firing", alertname="GpuwrightChangeWaitsForPod"})
        eval_time: 25h
        exp_samples: [{labels: '{node="busy"}', value: 1}]
