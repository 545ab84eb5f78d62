# Try it: gpuwright plan --sim h100-sxm-80gb:2 -f examples/mig-config.yaml -c split
version: v1
mig-configs:
  all-disabled:
    - devices: all
      mig-enabled: false

  # Small models on the first GPU, and training on the second.
  split:
    - devices: [0]
      mig-enabled: true
      mig-devices:
        1g.10gb: 3
        4g.40gb: 1
    - devices: [1]
      mig-enabled: false

  # One name for a fleet of A100 40GB and H100 80GB nodes.
  halves:
    - device-filter: "0x20B010DE"
      devices: all
      mig-enabled: true
      mig-devices:
        3g.20gb: 2
    - device-filter: "0x233010DE"
      devices: all
      mig-enabled: true
      mig-devices:
        3g.40gb: 2

  # Three compute instances that share the memory of one half.
  shared-memory:
    - devices: all
      mig-enabled: true
      mig-devices:
        1c.3g.40gb: 3
        3g.40gb: 1
