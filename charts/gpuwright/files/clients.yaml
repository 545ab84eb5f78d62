# The host services that are stopped while the driver needs them gone.
version: v1
systemd-services:
  [dcgm.service, dcgm-exporter.service, nvidia-dcgm.service, nv_peer_mem.service, nvsm.service,
   nvsm-api-gateway.service, nvsm-core.service, nvsm-mqtt.service, nvsm-notifier.service]
