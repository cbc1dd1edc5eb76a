# Your GPU nodes. Prometheus notices changes to this file by itself.
# Job ids are unique only within a cluster, so give each cluster its own label.
- targets: ["127.0.0.1:9466"]
  labels:
    cluster: main
