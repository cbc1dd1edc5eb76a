global:
  scrape_interval: 15s
  evaluation_interval: 30s
  # Where your copy of gpumond's docs/ is on the web. Alerts link to their runbooks under it.
  # Without it they link to this Prometheus, which serves the folder given as --web.user-assets.
  # external_labels:
  #   gpumond_docs: https://git.example.org/hpc/gpumond/blob/main/docs

rule_files:
  - recording.yml
  - alerts.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: gpumond  # the alerts on a silent node look for this name
    file_sd_configs:
      - files: [targets.yml]
    # With a web config on the nodes:
    # scheme: https
    # tls_config: {ca_file: ca.crt, cert_file: prometheus.crt, key_file: prometheus.key}
    # basic_auth: {username: prometheus, password_file: gpumond.password}
