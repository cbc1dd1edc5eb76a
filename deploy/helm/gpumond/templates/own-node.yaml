{{- if .Values.onFault }}
{{- $account := include "gpumond.name" . }}
{{- $name := print $account "-" .Release.Namespace }}
# A role cannot say "the pod's own node", so this refuses the rest of what it allows.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "gpumond.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: gpumond
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $account }}"
  validations:
    - expression: >-
        request.userInfo.?extra["authentication.kubernetes.io/node-name"].orValue([])
        == [object.metadata.name]
      message: gpumond may change only its own node
    - expression: object.metadata.?labels.orValue({}) == oldObject.metadata.?labels.orValue({})
      message: gpumond may not change a node's labels
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "gpumond.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
