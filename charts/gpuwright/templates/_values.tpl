{{/* The values over the defaults of NVIDIA's chart for this mode, as JSON. */}}
{{- define "gpuwright.values" -}}
{{- $defaults := get (.Files.Get "files/defaults.yaml" | fromYaml) (ternary "agentOnly" "operator" .Values.agentOnly) }}
{{- mergeOverwrite $defaults (toJson .Values | fromJson) | toJson }}
{{- end }}

{{/* Sorts the values by files/fields.yaml. Gives JSON: `spec` for the policy, and the `unknown` paths. */}}
{{- define "gpuwright.sorted" -}}
{{- $fields := .Files.Get "files/fields.yaml" | fromYaml }}
{{- $chart := list $fields.both (ternary $fields.agentOnly $fields.operator .Values.agentOnly) }}
{{- $result := dict "spec" dict "unknown" list }}
{{- $walk := dict "policy" (ternary dict $fields.policy .Values.agentOnly) "chart" $chart "result" $result }}
{{- include "gpuwright.sort" (list $walk "_" (include "gpuwright.values" . | fromJson) $result.spec) }}
{{- range $name, $pool := (include "gpuwright.topology" . | fromJson).nodePools }}
{{- range $key, $_ := kindIs "map" $pool | ternary $pool dict }}
{{- if not (has $key (splitList " " "gpu gpuCount gpuMemory gpuProduct migProfile otherDevices resources")) }}
{{- $_ := set $result "unknown" (append $result.unknown (printf "%s.nodePools.%s.%s" (empty $.Values.cluster | ternary "topology" "cluster") $name $key)) }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $result }}
{{- end }}

{{- define "gpuwright.sort" -}}
{{- $walk := index . 0 }}{{ $path := index . 1 }}{{ $spec := index . 3 }}
{{- $ofPolicy := get $walk.policy $path | replace "IMAGE" "image imagePullPolicy imagePullSecrets repository version" | replace "POD" "args enabled env hostNetwork resources" | splitList " " }}
{{- $ofChart := printf "%s %s" (get (first $walk.chart) $path) (get (last $walk.chart) $path) | splitList " " }}
{{- range $key, $value := index . 2 }}
  {{- $below := printf "%s.%s" $path $key | trimPrefix "_." }}
  {{- $isSorted := and (kindIs "map" $value) (or (hasKey $walk.policy $below) (hasKey (first $walk.chart) $below) (hasKey (last $walk.chart) $below)) }}
  {{- /* fake-gpu-operator has a map under devicePlugin.image. */}}
  {{- $isField := and (has $key $ofPolicy) (not (has $key $ofChart)) (not (and (eq $key "image") (kindIs "map" $value))) }}
  {{- if kindIs "invalid" $value }}
  {{- else if not (or $isField (has $key $ofChart)) }}
    {{- $_ := set $walk.result "unknown" (append $walk.result.unknown $below) }}
  {{- else if $isSorted }}
    {{- $inner := dict }}
    {{- include "gpuwright.sort" (list $walk $below $value $inner) }}
    {{- if and $isField $inner }}{{ $_ := set $spec $key $inner }}{{ end }}
  {{- else if not $isField }}
  {{- /* YAML and --set make numbers and booleans of what the CRD wants as text. */}}
  {{- else if or (eq $key "version") (eq $below "daemonsets.rollingUpdate.maxUnavailable") }}
    {{- $_ := set $spec $key (toString $value) }}
  {{- else if and (eq $key "env") (kindIs "slice" $value) }}
    {{- range $value }}{{ if hasKey . "value" }}{{ $_ := set . "value" (toString .value) }}{{ end }}{{ end }}
    {{- $_ := set $spec $key $value }}
  {{- else }}
    {{- $_ := set $spec $key $value }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes a section and the parts of its usual image, and fills in those that it lacks unless it has a whole reference. */}}
{{- define "gpuwright.completeImage" -}}
{{- $given := first . }}
{{- if or $given.repository $given.version (not (contains "/" ($given.image | default ""))) }}{{ $_ := merge $given (last .) }}{{ end }}
{{- end }}
