# Where NVIDIA's charts differ from what an absent field means.
operator:
  mig: {strategy: single}
  driver: {enabled: true}
  toolkit: {enabled: true}
  dcgm: {enabled: false}
  dcgmExporter: {enabled: true}
  devicePlugin: {enabled: true}
  gfd: {enabled: true}
  migManager: {enabled: true, config: {default: all-disabled}}
  vfioManager: {enabled: true}
  sandboxDevicePlugin: {enabled: true}
  kataSandboxDevicePlugin: {enabled: true}
agentOnly:
  config: {fallbackStrategies: [named, single]}
  devicePlugin: {enabled: true}
  gfd: {enabled: false}
  migManager: {enabled: true}
  mps: {root: /run/nvidia/mps}
  priorityClassName: system-node-critical
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  updateStrategy: {type: RollingUpdate}
