version: v1
mig-configs:
  team:
    - &first
      device-filter: ["0x20B010DE"]
      devices: [0]
      mig-enabled: true
      mig-devices: {1g.5gb: 2, 1c.3g.20gb: 3}
    - {<<: *first, device-filter: "0x233010DE", devices: all, mig-devices: {1g.10gb+me: 1}}
