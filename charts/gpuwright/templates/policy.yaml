{{- if and (not .Values.agentOnly) (dig "clusterPolicy" "deployCR" true .Values.AsMap) }}
{{- $sorted := include "gpuwright.sorted" . | fromJson }}
{{- $spec := $sorted.spec }}
{{- /* NVIDIA's CRD requires these sections. */}}
{{- range list "operator" "daemonsets" "driver" "toolkit" "devicePlugin" "dcgm" "dcgmExporter" "gfd" "nodeStatusExporter" }}
{{- $_ := set $spec . (get $spec . | default dict) }}
{{- end }}
{{- $defaults := .Files.Get "files/defaults.yaml" | fromYaml }}
{{- range $section, $image := $defaults.replaced }}
{{- $given := get $spec $section | default dict }}
{{- if or $given.repository $given.version $given.image }}{{ include "gpuwright.completeImage" (list $given $image) }}{{ end }}
{{- end }}
{{- range $section, $image := $defaults.deployed }}
{{- $given := get $spec $section | default dict }}
{{- if $given.enabled }}{{ include "gpuwright.completeImage" (list $given $image) }}{{ end }}
{{- end }}
{{- if $spec.driver.enabled }}
{{- $_ := set $spec.driver "manager" ($spec.driver.manager | default dict) }}
{{- include "gpuwright.completeImage" (list $spec.driver.manager $defaults.driverManager) }}
{{- end }}
{{- with dig "driver" "upgradePolicy" "gpuPodDeletion" nil .Values.AsMap }}
{{- $_ := set $spec.driver "upgradePolicy" (set ($spec.driver.upgradePolicy | default dict) "podDeletion" .) }}
{{- end }}
{{- if dig "driver" "nvidiaDriverCRD" "enabled" false .Values.AsMap }}{{ $_ := set $spec.driver "useNvidiaDriverCRD" true }}{{ end }}
apiVersion: nvidia.com/v1
kind: ClusterPolicy
metadata:
  name: cluster-policy
  labels: {{- include "gpuwright.labels" (list . "policy") | nindent 4 }}
  annotations:
    argocd.argoproj.io/sync-options: SkipDryRunOnMissingResource=true
    {{- with $sorted.unknown }}
    gpuwright.dev/unknown-values: {{ join ", " . | quote }}
    {{- end }}
spec: {{- toYaml $spec | nindent 2 }}
{{- end }}
