# A Prometheus rule file. Its content is also the spec of a PrometheusRule.
groups:
  - name: gpuwright
    rules:
      - alert: GpuwrightNodeFailed
        expr: gpuwright_state{state="failed"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} cannot take its GPU config: {{ $labels.reason }}. Run `gpuwright doctor {{ $labels.node }}`."
      - alert: GpuwrightNodePending
        expr: max by (node) (gpuwright_state{state=~"pending|rebooting", reason!~"WaitingForHolder|WaitingForTurn|Cordoned"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has been changing its GPUs for 30 minutes, and not because of a pod."
      - alert: GpuwrightChangeWaitsForPod
        expr: gpuwright_state{reason="WaitingForHolder"} == 1
        for: 24h
        labels: {severity: info}
        annotations:
          summary: "A change on {{ $labels.node }} has waited a day for a pod. `gpuwright status {{ $labels.node }}` names it."
      - alert: GpuwrightDevicesUnhealthy
        expr: sum by (node) (gpuwright_devices{health="unhealthy"}) > 0 unless on (node) gpuwright_state{state=~"pending|rebooting"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has {{ $value }} faulty or cordoned devices. Its condition GPUsHealthy says why."
      - alert: GpuwrightDown
        expr: up{job="gpuwright"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A gpuwright pod on {{ $labels.node }} does not answer. Without its agent, a node starts no GPU pods."
      - alert: GpuwrightDriverUpgradeFailed
        expr: max(gpu_operator_nodes_upgrades_failed) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The driver upgrade has failed on {{ $value }} nodes. The ClusterPolicy's status names them."
