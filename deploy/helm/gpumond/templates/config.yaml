apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpumond.metadata" . | nindent 2 }}
data:
  config.toml: |
    version = 1
    {{- include "gpumond.toml" (list "" .Values.settings) | indent 4 }}
