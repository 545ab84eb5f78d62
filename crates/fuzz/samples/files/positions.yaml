version: v1
mig-configs:
  selected:
    - devices: [0]
      mig-enabled: true
      mig-devices: [{name: 1g.5gb, position: 0, size: 1}, {name: 2g.10gb, position: 2, size: 2}]
