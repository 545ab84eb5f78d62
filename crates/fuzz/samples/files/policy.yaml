apiVersion: nvidia.com/v1
kind: ClusterPolicy
spec:
  mig: {strategy: mixed}
  daemonsets: {rollingUpdate: {maxUnavailable: "2"}, tolerations: [{key: a}], labels: {a: b}}
  driver:
    {repository: r, image: d, version: "580.1", env: [{name: A, value: b}], rdma: {enabled: true}, startupProbe: {periodSeconds: 3},
     upgradePolicy: {autoUpgrade: true, maxUnavailable: 25%, drain: {enable: true, timeoutSeconds: 300, podSelector: "a in (b)"}}}
  toolkit: {image: "t:1", env: [{name: CONTAINERD_CONFIG, value: /etc/c.toml}, {name: RUNTIME_CONFIG_SOURCE, value: "command,file=/x"}]}
  dcgmExporter: {image: "e:1", config: {name: m}, serviceMonitor: {enabled: true}}
  devicePlugin: {config: {name: p}, env: [{name: DEVICE_LIST_STRATEGY, value: envvar}]}
  sandboxWorkloads: {enabled: true, defaultWorkload: vm-passthrough}
