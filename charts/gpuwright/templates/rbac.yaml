{{- /* docs/reference/security.md says which feature needs each verb. */}}
{{- define "gpuwright.rules.agent" }}
cluster:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  - {apiGroups: [gpuwright.dev], resources: [gpulayouts], verbs: [list, watch]}
  - {apiGroups: [gpuwright.dev], resources: [gpunodes], verbs: [get, list, watch, create, update]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  {{- if include "gpuwright.evicts" . }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
  {{- if include "gpuwright.topology" . | fromJson }}
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  {{- end }}
namespaced:
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
  {{- if not (include "gpuwright.values" . | fromJson).agentOnly }}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  {{- end }}
  {{- if include "gpuwright.reboots" . }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
  {{- end }}
{{- end }}

{{- define "gpuwright.rules.namespace" }}
  {{- if (include "gpuwright.values" . | fromJson).psa.enabled }}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [{{ .Release.Namespace | quote }}], verbs: [get, patch]}
  {{- end }}
{{- end }}

{{- define "gpuwright.rules.operator" }}
cluster:
  - {apiGroups: [nvidia.com], resources: [clusterpolicies, nvidiadrivers], verbs: [list, watch]}
  - {apiGroups: [nvidia.com], resources: [clusterpolicies/status, nvidiadrivers/status], verbs: [patch]}
  - {apiGroups: [gpuwright.dev], resources: [gpulayouts], verbs: [list, watch]}
  - {apiGroups: [gpuwright.dev], resources: [gpulayouts/status], verbs: [patch]}
  - {apiGroups: [gpuwright.dev], resources: [gpunodes], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [53822513.nvidia.com], verbs: [list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- if (include "gpuwright.values" . | fromJson).driver.enabled }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
  {{- include "gpuwright.rules.namespace" . }}
namespaced:
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [monitoring.coreos.com], resources: [servicemonitors], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch, create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuwright-policy], verbs: [update]}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpuwright-operator], verbs: [get, list, watch, patch]}
{{- end }}

{{- /* What NVIDIA's driver manager and exporter ask of the API server. */}}
{{- define "gpuwright.rules.driver" }}
annotations: {helm.sh/resource-policy: keep, argocd.argoproj.io/sync-options: Delete=false}
cluster:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch, update]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list]}
{{- end }}

{{- define "gpuwright.rules.exporter" }}
cluster:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
namespaced:
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list]}
{{- end }}

{{- include "gpuwright.account" (merge (dict "root" . "name" "agent") (include "gpuwright.rules.agent" . | fromYaml)) }}
{{- $values := include "gpuwright.values" . | fromJson }}
{{- if not $values.agentOnly }}
{{ include "gpuwright.account" (merge (dict "root" . "name" "operator") (include "gpuwright.rules.operator" . | fromYaml)) }}
{{- if $values.driver.enabled }}
{{ include "gpuwright.account" (merge (dict "root" . "name" "driver") (include "gpuwright.rules.driver" . | fromYaml)) }}
{{- end }}
{{- if and $values.dcgmExporter.enabled (not $values.dcgmExporter.builtin) }}
{{ include "gpuwright.account" (merge (dict "root" . "name" "dcgm-exporter") (include "gpuwright.rules.exporter" . | fromYaml)) }}
{{- end }}
{{- end }}
