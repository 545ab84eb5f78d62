# kubectl apply -f layout.yaml && kubectl label node NAME gpuwright.dev/layout=research
# To try it with no cluster: gpuwright plan -f layout.yaml --sim h100-sxm-80gb:7,l4
apiVersion: gpuwright.dev/v1alpha1
kind: GpuLayout
metadata: {name: research}
spec:
  maxUnavailable: 10%
  gpus:
    - select: {index: [0, 1]}
      mig: {1g.10gb: 3, 4g.40gb: 1}
    - select: {product: "*L4"}
      share: {timeSlicing: 4}
      resource: nvidia.com/gpu.small
    - {select: {index: [5]}, passthrough: true}
    - {select: {index: [6]}, hidden: true}
