{{- if not .Values.existingSecret }}
apiVersion: v1
kind: Secret
metadata: {{- include "gpumond.metadata" . | nindent 2 }}
{{- with lookup "v1" "Secret" .Release.Namespace (include "gpumond.name" .) }}
data: {{- toYaml .data | nindent 2 }}
{{- else }}
{{- $password := randAlphaNum 32 }}
data:
  username: {{ b64enc "prometheus" }}
  password: {{ b64enc $password }}
  web.yml: {{ dict "basic_auth_users" (dict "prometheus" (bcrypt $password)) | toYaml | b64enc }}
{{- end }}
{{- end }}
