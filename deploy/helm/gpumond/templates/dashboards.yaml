{{- if .Values.dashboards.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpumond.name" . }}-dashboards
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpumond.labels" . | nindent 4 }}
    {{- range $key, $value := .Values.dashboards.labels }}
    {{ $key }}: {{ quote $value }}
    {{- end }}
data:
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  gpumond-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}
