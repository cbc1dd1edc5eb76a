{{- if .Values.rules.enabled }}
{{- $recording := .Values.rules.recording | default (.Files.Get "files/recording.yml") | fromYaml }}
{{- $alerts := .Files.Get "files/alerts.yml" | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "gpumond.metadata" . | nindent 2 }}
  {{- with .Values.rules.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  groups:
    {{- required "rules.recording must be the output of `gpumond rules`" $recording.groups | toYaml | nindent 4 }}
    {{- required "files/alerts.yml must link to deploy/prometheus" $alerts.groups | toYaml | nindent 4 }}
{{- end }}
