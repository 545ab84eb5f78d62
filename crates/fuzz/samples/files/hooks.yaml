version: v1
hooks:
  apply-exit:
    - {command: systemctl, args: [start, nvidia-dcgm], envs: {LANG: C}, workdir: /}
---
version: v1
systemd-services: [nvsm, dcgm.service]
