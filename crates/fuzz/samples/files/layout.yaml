apiVersion: gpuwright.dev/v1alpha1
kind: GpuLayout
metadata: {name: research}
spec:
  maxUnavailable: 10%
  gpus:
    - {select: {index: [0], pci: ["0000:1a:00.0"]}, mig: {1g.5gb: 3}, share: {timeSlicing: 2}}
    - {select: {product: "*L4"}, share: {mps: 4}, resource: nvidia.com/gpu.small}
    - {select: {uuid: [GPU-1]}, passthrough: true}
    - {migOnDemand: true, dra: true, hidden: false}
