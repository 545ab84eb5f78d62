kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
  - role: worker
    labels:
      run.ai/simulated-gpu-node-pool: a100
      nvidia.com/mig.config: all-1g.5gb
