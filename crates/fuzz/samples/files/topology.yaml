migStrategy: mixed
nodePoolLabelKey: pool
nodePools:
  old: {gpuProduct: NVIDIA-A100-SXM4-40GB, gpuCount: 2, gpuMemory: 40960, migProfile: 1g.5gb, otherDevices: [{name: a/b, count: 2}]}
  new: {gpu: {backend: fake, profile: h100, overrides: {device_count: 3}}}
