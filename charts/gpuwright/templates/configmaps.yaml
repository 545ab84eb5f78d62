{{- $maps := dict }}
{{- range $section := list "devicePlugin" "migManager" }}
{{- $config := dig $section "config" dict $.Values.AsMap | default dict }}
{{- if $config.create }}
{{- $_ := set $maps (required (printf "%s.config.create needs %s.config.name" $section $section) $config.name) $config.data }}
{{- end }}
{{- end }}
{{- $metrics := dig "dcgmExporter" "config" dict .Values.AsMap | default dict }}
{{- if $metrics.create }}
{{- $_ := set $maps (required "dcgmExporter.config.create needs dcgmExporter.config.name" $metrics.name) (dict "dcgm-metrics.csv" $metrics.data) }}
{{- end }}
{{- if .Values.agentOnly }}
{{- with (.Values.config | default dict).map }}{{ $_ := set $maps "gpuwright-plugin-configs" . }}{{ end }}
{{- end }}
{{- range $name, $data := $maps }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpuwright.labels" (list $ "config") | nindent 4 }}
data:
  {{- range $key, $text := $data }}
  {{ $key | quote }}: {{ kindIs "string" $text | ternary $text (toYaml $text) | toJson }}
  {{- end }}
{{- end }}
{{- range .Values.extraObjects }}
---
{{ tpl (kindIs "string" . | ternary . (toYaml .)) $ }}
{{- end }}
