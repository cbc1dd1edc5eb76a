apiVersion: v1
kind: Service
metadata: {{- include "gpumond.metadata" . | nindent 2 }}
spec:
  clusterIP: None  # each node is scraped by itself
  publishNotReadyAddresses: true  # a pod with no readings still exports why
  selector: {{- include "gpumond.labels" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9466, targetPort: metrics}
