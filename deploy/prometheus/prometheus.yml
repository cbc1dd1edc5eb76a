global:
  scrape_interval: 15s
  evaluation_interval: 30s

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
