apiVersion: v1
kind: ConfigMap
data:
  default: |
    version: v1
    flags: {migStrategy: mixed, plugin: {deviceListStrategy: [envvar, cdi-cri], deviceIDStrategy: uuid}, gfd: {sleepInterval: 60s}}
    sharing:
      timeSlicing: {renameByDefault: true, resources: [{name: nvidia.com/gpu, replicas: 4, devices: all}]}
  mps: "{sharing: {mps: {resources: [{name: gpu, replicas: 2}]}}, imex: {channelIDs: [0]}}"
