{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "gpumond.metadata" . | nindent 2 }}
  {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "gpumond.labels" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ quote .Values.serviceMonitor.interval }}
      basicAuth:
        username: {name: {{ include "gpumond.secret" . | quote }}, key: username}
        password: {name: {{ include "gpumond.secret" . | quote }}, key: password}
      honorLabels: true
      relabelings:
        # The alerts look for this job, and a node's series must outlast its pod.
        - {action: replace, targetLabel: job, replacement: gpumond}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        {{- with .Values.serviceMonitor.cluster }}
        - {action: replace, targetLabel: cluster, replacement: {{ quote . }}}
        {{- end }}
        # Otherwise every free GPU would seem to belong to the monitor's own pod.
        - {action: labeldrop, regex: namespace|pod|container|service|endpoint}
{{- end }}
