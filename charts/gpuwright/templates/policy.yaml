{{- if and (not .Values.agentOnly) (dig "clusterPolicy" "deployCR" true .Values.AsMap) }}
{{- $sorted := include "gpuwright.sorted" . | fromJson }}
{{- $spec := $sorted.spec }}
{{- /* NVIDIA's CRD requires these sections. */}}
{{- range list "operator" "daemonsets" "driver" "toolkit" "devicePlugin" "dcgm" "dcgmExporter" "gfd" "nodeStatusExporter" }}
{{- $_ := set $spec . (get $spec . | default dict) }}
{{- end }}
{{- range $section, $image := (.Files.Get "files/defaults.yaml" | fromYaml).images }}
{{- $given := get $spec $section | default dict }}
{{- if or $given.repository $given.version (and $given.image (not (contains "/" $given.image))) }}{{ $_ := merge $given $image }}{{ end }}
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
