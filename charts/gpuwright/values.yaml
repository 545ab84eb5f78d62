# Besides these, the chart takes the values of NVIDIA's GPU Operator or device plugin chart, with that chart's defaults
# (files/defaults.yaml). A setting that is lost is named in the install notes and in the policy's status.

# Run the agent as a plain DaemonSet, with no operator and no ClusterPolicy. If null, it is true for the device plugin's values.
agentOnly: null

image:
  # Ours, for the operator and the agent.
  repository: localhost/gpuwright
  # The chart's appVersion if empty.
  tag: ""
  # Always, IfNotPresent or Never.
  pullPolicy: IfNotPresent
# The Secrets to pull our image with.
imagePullSecrets: []

agent:
  # Evict the pods that are in the way of any change, at once.
  evict: false
  # Give the agent the right to evict, which it uses only where a GpuLayout's evictAfter or a Node's annotation says so.
  allowEviction: false
  # Reboot a node when only that completes a MIG mode change. WITH_REBOOT in migManager.env does the same.
  reboot: false
  # Repair faulty GPUs: "off", idle (reset one once its pods have ended), evict, or reboot. See docs/reference/health.md.
  heal: "off"
  # Simulate these GPUs on every node that the agent runs on, such as "h100-sxm-80gb:2".
  sim: ""
  # More variables for its container.
  env: []
  # Its container's requests and limits.
  resources: {}
  # Run it only on nodes with these labels.
  nodeSelector: {}

rollout:
  # While this many nodes are disrupted, such as 5 or "25%", no other heals or takes an edit to the MIG or plugin ConfigMap. If empty, 10%.
  maxUnavailable: ""
  # Stop healing when more nodes than this, and more than two, fail within ten minutes. If empty, 20%.
  maxFailing: ""

monitoring:
  # Install PodMonitors and a PrometheusRule, which need the Prometheus Operator's CRDs, and a Grafana dashboard.
  enabled: false
  # Labels for those objects, such as the `release` by which kube-prometheus-stack finds them.
  labels: {}

# dcgmExporter.builtin: true has the agent serve dcgm-exporter's default series, and runs no DCGM. See docs/reference/metrics.md.

# fake-gpu-operator's pools of simulated nodes, under `topology` or `cluster`. See docs/reference/simulator.md.
topology: {}

platform:
  # Make the ResourceQuota that GKE demands of critical pods, even if Helm cannot see that the cluster is GKE.
  gke: false
  # Make SecurityContextConstraints and fix no UID, even if Helm cannot see that the cluster is OpenShift.
  openshift: false

admissionPolicy:
  # Confine each agent and driver pod to its own Node and its pods, and each of our tokens to our keys.
  enabled: true

cleanup:
  # Wait for the pods that use MPS or DRA before an uninstall, and run `gpuwright cleanup` after it.
  enabled: true
  # How long to wait for those pods before the uninstall is refused.
  waitForPods: 2m
  # Remove the driver and the container toolkit too, which takes the GPUs from running pods.
  driver: false
