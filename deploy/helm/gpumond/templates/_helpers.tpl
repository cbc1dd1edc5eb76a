{{- define "gpumond.name" -}}
{{ contains "gpumond" .Release.Name | ternary .Release.Name (print .Release.Name "-gpumond") }}
{{- end }}

{{- define "gpumond.labels" -}}
app.kubernetes.io/name: gpumond
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "gpumond.metadata" -}}
name: {{ include "gpumond.name" . }}
namespace: {{ quote .Release.Namespace }}
labels: {{- include "gpumond.labels" . | nindent 2 }}
{{- end }}

{{- define "gpumond.secret" -}}
{{ .Values.existingSecret | default (include "gpumond.name" .) }}
{{- end }}

{{/* Takes a prefix and a map. Values become text, since toToml would write 8 as 8.0. */}}
{{- define "gpumond.toml" -}}
{{- range $key, $value := last . }}
{{- if kindIs "map" $value }}
{{- include "gpumond.toml" (list (print (first $) $key ".") $value) }}
{{- else }}
{{ print (first $) $key | toJson }} = {{ join "," $value | toJson }}
{{- end }}
{{- end }}
{{- end }}
