apiVersion: 1
providers:
  - name: gpumond
    folder: GPUs
    type: file
    options:
      path: /etc/grafana/dashboards/gpumond
