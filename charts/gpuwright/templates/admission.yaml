{{- /* RBAC cannot say "your own Node". The token of a pod names the pod's node, so these policies can. */}}
{{- define "gpuwright.admission.opening" }}
{{- $account := .account | default "agent" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwright-{{ $account }}-{{ .name }}
  labels: {{- include "gpuwright.labels" (list .root "admission") | nindent 4 }}
  {{- if eq $account "driver" }}
  annotations: {helm.sh/resource-policy: keep, argocd.argoproj.io/sync-options: Delete=false}
  {{- end }}
spec:
  policyName: gpuwright-{{ $account }}-{{ .name }}
  validationActions: [Deny]
  {{- if eq .name "evictions" }}
  paramRef: {selector: {}, parameterNotFoundAction: Deny}
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwright-{{ $account }}-{{ .name }}
  labels: {{- include "gpuwright.labels" (list .root "admission") | nindent 4 }}
  {{- if eq $account "driver" }}
  annotations: {helm.sh/resource-policy: keep, argocd.argoproj.io/sync-options: Delete=false}
  {{- end }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [{{ .group | quote }}], apiVersions: ["*"], operations: {{ toJson .operations }}, resources: {{ toJson .resources }}, scope: "*"}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .root.Release.Namespace }}:gpuwright-{{ $account }}'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
{{- end }}

{{- define "gpuwright.admission.changedLabels" }}
    - {name: old, expression: "oldObject.metadata.?labels.orValue({})"}
    - {name: now, expression: "object.metadata.?labels.orValue({})"}
    - name: changed
      expression: variables.now.filter(key, variables.old[?key] != variables.now[?key]) + variables.old.filter(key, !(key in variables.now))
{{- end }}

{{- /* Allows a cordon, and changes to the labels and annotations that the expressions `label` and `annotation` accept. */}}
{{- define "gpuwright.admission.ownKeys" }}
    - expression: variables.changed.all(key, {{ .label }})
      message: {{ .who }} may change only its own labels
    - expression: >-
        [object, oldObject].all(it, it.metadata.?annotations.orValue({}).all(key,
          {{ .annotation }} || object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])) &&
        ['finalizers', 'ownerReferences'].all(key, dyn(object.metadata)[?key] == dyn(oldObject.metadata)[?key]) &&
        [dyn(object.spec), dyn(oldObject.spec)].all(spec, spec.all(key, key == 'unschedulable' || dyn(object.spec)[?key] == dyn(oldObject.spec)[?key]))
      message: {{ .who }} may change only its own labels and annotations, and cordon
{{- end }}

{{- define "gpuwright.admission.ownPods" }}
  # An Eviction does not say where its pod is, so the namespace's pods are the parameters.
  paramKind: {apiVersion: v1, kind: Pod}
  validations:
    - expression: params.metadata.name != request.name || params.spec.?nodeName.orValue('-') == variables.node
      message: {{ . }} may evict only the pods of its own node
{{- end }}

{{- $values := include "gpuwright.values" . | fromJson }}
{{- if $values.admissionPolicy.enabled }}
{{- $simulates := include "gpuwright.topology" . | fromJson }}
{{- include "gpuwright.admission.opening" (dict "root" . "name" "nodes" "group" "" "operations" (list "UPDATE") "resources" (list "nodes" "nodes/status")) }}
    {{- include "gpuwright.admission.changedLabels" . }}
    {{- /* The agent may put a user's choices back on a Node that registered again, but not change or remove them. */}}
    - name: foreign
      expression: >-
        variables.changed.filter(key, key != 'run.ai/fake.gpu' &&
          !(!(key in variables.old) &&
            key in ['gpuwright.dev/layout', 'nvidia.com/mig.config', 'nvidia.com/device-plugin.config', 'nvidia.com/gpu.workload.config']) &&
          !key.matches('^gpuwright[.]dev/(simulated|layout[.](state|revision|selected|unmatched)|heal|rollout|rollout[.]wait|no-gpu|dra[.].*|dynamic-mig([.].*)?|mixed-models|mig-instances|mps|pci-10de[.]present|kernel-version[.]full|system-os_release[.](ID|VERSION_ID))$') &&
          !key.matches('^nvidia[.]com/(cuda[.].*|mig-.*|gfd[.]timestamp|mps[.]capable|mig[.](capable|strategy|config[.]state)|vgpu[.](present|host-driver-.*))$') &&
          !key.matches('^nvidia[.]com/gpu[.]((compute|engines|slices)[.].*|machine|product|count|memory|replicas|sharing-strategy|family|mode|clique|multiprocessors)$') &&
          !(key.matches('^nvidia[.]com/gpu[.]deploy[.](dcgm|dcgm-exporter|nvsm|client)$') &&
            [variables.old, variables.now].all(labels, labels[?key].orValue('') in ['true', 'paused-for-mig-change'])) &&
          !(key.matches('^nvidia[.]com/gpu[.]deploy[.](device-plugin|gpu-feature-discovery)$') &&
            variables.old[?key].orValue('') == 'paused-for-mig-change' && variables.now[?key].orValue('') == 'true'))
    - {name: before, expression: "oldObject.spec.?taints.orValue([])"}
    - {name: after, expression: "object.spec.?taints.orValue([])"}
  validations:
    - expression: object.metadata.name == variables.node
      message: an agent may change only the Node that its pod runs on
    - expression: size(variables.foreign) == 0
      messageExpression: "'an agent may not change the label ' + variables.foreign[0]"
    {{- /* An upgrade applies this policy before it stops an agent of 0.1.0, which needs its taint to lose no pod. */}}
    - expression: >-
        variables.after.all(taint, taint in variables.before || (taint.key == 'gpuwright.dev/changing' && taint.effect == 'NoSchedule')) &&
        variables.before.all(taint, taint in variables.after ||
          taint.key in ['gpuwright.dev/changing', 'gpuwright.dev/not-ready', 'startup-taint.cluster-autoscaler.kubernetes.io/gpuwright'])
      message: an agent may change only its own taints
    - expression: size(variables.now.filter(key, key.startsWith('gpuwright.dev/dra.'))) <= 48
      message: an agent may ask for at most 48 DeviceClasses
    - expression: >-
        [object, oldObject].all(it, it.metadata.?annotations.orValue({}).all(key,
          key == 'run.ai/mig-mapping' ||
          (key.startsWith('gpuwright.dev/reset.') && !object.metadata.?annotations[?key].hasValue()) ||
          (key in ['gpuwright.dev/cordon', 'gpuwright.dev/evict'] && !oldObject.metadata.?annotations[?key].hasValue()) ||
          object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])) &&
        ['finalizers', 'ownerReferences'].all(key, dyn(object.metadata)[?key] == dyn(oldObject.metadata)[?key]) &&
        [dyn(object.spec), dyn(oldObject.spec)].all(spec, spec.all(key, key == 'taints' || dyn(object.spec)[?key] == dyn(oldObject.spec)[?key]))
      message: an agent may change only labels, taints and the status
    - expression: >-
        [dyn(object.status), dyn(oldObject.status)].all(status, status.all(field,
          field == 'conditions' ?
            object.status.?conditions.orValue([]).filter(it, !(it.type in ['GPUsConfigured', 'GPUsHealthy', 'GPURepairNeeded'])) ==
            oldObject.status.?conditions.orValue([]).filter(it, !(it.type in ['GPUsConfigured', 'GPUsHealthy', 'GPURepairNeeded'])) :
          field in ['capacity', 'allocatable'] ?
            status[field].all(name, {{ empty $simulates | ternary "name.startsWith('nvidia.com/')" "name.contains('/')" }} || dyn(object.status)[?field][?name] == dyn(oldObject.status)[?field][?name]) :
            dyn(object.status)[?field] == dyn(oldObject.status)[?field]))
      message: an agent may change only its own conditions and resources in the status

{{- include "gpuwright.admission.opening" (dict "root" . "name" "events" "group" "events.k8s.io" "operations" (list "CREATE") "resources" (list "events")) }}
  validations:
    - expression: >-
        object.regarding.kind == 'Pod' ?
          object.reason in ['GpuApplicationError', 'EvictedForGpuChange'] && object.?related.?name.orValue('') == variables.node :
          object.regarding.kind == 'Node' && object.regarding.name == variables.node
      message: an agent may report only on the Node that its pod runs on, and tell pods there of GPU errors and evictions

{{- include "gpuwright.admission.opening" (dict "root" . "name" "gpunodes" "group" "gpuwright.dev" "operations" (list "CREATE" "UPDATE") "resources" (list "gpunodes")) }}
  validations:
    - expression: object.metadata.name == variables.node
      message: an agent may describe only the Node that its pod runs on

{{- include "gpuwright.admission.opening" (dict "root" . "name" "slices" "group" "resource.k8s.io" "operations" (list "CREATE" "UPDATE" "DELETE") "resources" (list "resourceslices")) }}
  validations:
    - expression: >-
        [object, oldObject].all(it, it == null || (it.spec.driver == 'gpu.nvidia.com' && it.spec.?nodeName.orValue('-') == variables.node))
      message: an agent may publish only the GPUs of the Node that its pod runs on
    {{- /* A long node name is cut to 200 characters, and followed by the Node's UID. */}}
    - expression: >-
        object == null || (object.spec.pool.name == variables.node && (size(variables.node) < 200 ?
          object.metadata.name.startsWith(variables.node + '-gpuwright-') &&
            object.metadata.name.substring(size(variables.node)).matches('^-gpuwright-[0-9]{3}$') :
          object.metadata.name.startsWith(variables.node.substring(0, 200))))
      message: an agent may use only its own node's pool and ResourceSlice names

{{- if not $values.agentOnly }}
{{- include "gpuwright.admission.opening" (dict "root" . "name" "restarts" "group" "" "operations" (list "DELETE") "resources" (list "pods")) }}
  validations:
    - expression: >-
        oldObject.spec.?nodeName.orValue('-') == variables.node &&
        oldObject.metadata.?labels.?app.orValue('') in ['nvidia-dcgm', 'nvidia-dcgm-exporter']
      message: an agent may restart only DCGM's pods on its own node
{{- end }}

{{- if include "gpuwright.evicts" . }}
{{- include "gpuwright.admission.opening" (dict "root" . "name" "evictions" "group" "" "operations" (list "CREATE") "resources" (list "pods/eviction")) }}
{{- include "gpuwright.admission.ownPods" "an agent" }}
{{- end }}

{{- if not $values.agentOnly }}
{{- include "gpuwright.admission.opening" (dict "root" . "account" "operator" "name" "nodes" "group" "" "operations" (list "UPDATE") "resources" (list "nodes" "nodes/status")) }}
    {{- include "gpuwright.admission.changedLabels" . }}
  validations:
    {{- $ours := "key.matches('^(gpuwright[.]dev/|nvidia[.]com/(gpu[.]present$|gpu[.]deploy[.]|gpu-driver-upgrade|gpu-operator[.]driver[.]owner$|mig[.]config$))')" }}
    {{- include "gpuwright.admission.ownKeys" (dict "who" "the operator" "label" $ours "annotation" $ours) }}
    - expression: >-
        request.?subResource.orValue('') != 'status' || [dyn(object.status), dyn(oldObject.status)].all(status, status.all(field,
          field == 'conditions' ?
            object.status.?conditions.orValue([]).filter(it, !(it.type in ['GPUsConfigured', 'GPUsHealthy'])) ==
            oldObject.status.?conditions.orValue([]).filter(it, !(it.type in ['GPUsConfigured', 'GPUsHealthy'])) :
            dyn(object.status)[?field] == dyn(oldObject.status)[?field]))
      message: the operator may change only gpuwright's two conditions in the status

{{- $driver := $values.driver }}
{{- if $driver.enabled }}
{{- $paused := "key.startsWith('nvidia.com/gpu.deploy.')" }}
{{- range dig "manager" "env" list $driver }}
{{- if eq .name "NODE_LABEL_FOR_GPU_POD_EVICTION" }}{{ $paused = printf "%s || key == %s" $paused (toString .value | toJson) }}{{ end }}
{{- end }}
{{- include "gpuwright.admission.opening" (dict "root" . "account" "driver" "name" "nodes" "group" "" "operations" (list "UPDATE") "resources" (list "nodes")) }}
    {{- include "gpuwright.admission.changedLabels" . }}
  validations:
    - expression: object.metadata.name == variables.node
      message: a driver pod may change only the Node that it runs on
    {{- include "gpuwright.admission.ownKeys" (dict "who" "a driver pod" "label" $paused "annotation" "key.startsWith('nvidia.com/')") }}
{{- include "gpuwright.admission.opening" (dict "root" . "account" "driver" "name" "evictions" "group" "" "operations" (list "CREATE") "resources" (list "pods/eviction")) }}
{{- include "gpuwright.admission.ownPods" "a driver pod" }}
{{- end }}
{{- end }}

{{- if $simulates }}
{{- range $account := list "agent" "fleet" }}
{{- include "gpuwright.admission.opening" (dict "root" $ "account" $account "name" "pods" "group" "" "operations" (list "UPDATE") "resources" (list "pods")) }}
  validations:
    - expression: >-
        request.namespace == 'runai-reservation' && object.spec == oldObject.spec &&
        {{- if eq $account "agent" }}
        object.spec.?nodeName.orValue('-') == variables.node &&
        {{- end }}
        ['labels', 'finalizers', 'ownerReferences'].all(key, dyn(object.metadata)[?key] == dyn(oldObject.metadata)[?key]) &&
        [object, oldObject].all(it, it.metadata.?annotations.orValue({}).all(key,
          key == 'run.ai/reserve_for_gpu_index' || object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
      message: gpuwright may only tell a reservation pod its GPU
{{- end }}
{{- include "gpuwright.admission.opening" (dict "root" . "account" "fleet" "name" "nodes" "group" "" "operations" (list "UPDATE") "resources" (list "nodes" "nodes/status")) }}
  validations:
    - expression: oldObject.metadata.?annotations[?'kwok.x-k8s.io/node'].orValue('') == 'fake'
      message: the fleet may change only KWOK's nodes
{{- end }}

{{- if include "gpuwright.reboots" . }}
{{- include "gpuwright.admission.opening" (dict "root" . "name" "leases" "group" "coordination.k8s.io" "operations" (list "CREATE" "UPDATE") "resources" (list "leases")) }}
  validations:
    - expression: object.metadata.name.startsWith('gpuwright-reboot-') && object.spec.?holderIdentity.orValue(variables.node) == variables.node
      message: an agent may take only a reboot slot, and only for its own node
{{- end }}
{{- end }}
