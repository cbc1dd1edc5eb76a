{{- $account := include "gpumond.name" . }}
{{- $name := print $account "-" .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpumond.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "gpumond.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
  {{- range join "," .Values.onFault | splitList "," | compact }}
  {{- $resource := get (dict "condition" "nodes/status" "taint" "nodes") . }}
  - {apiGroups: [""], resources: [{{ required "onFault takes condition and taint" $resource }}], verbs: [patch]}
  {{- end }}
  {{- if .Values.onFault }}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "gpumond.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ quote .Release.Namespace }}}
