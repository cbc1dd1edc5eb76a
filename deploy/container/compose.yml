# One machine with everything on its loopback: docker compose -f deploy/container/compose.yml up
# Grafana is on port 3000, Prometheus on 9090 and the live page on 9466.
name: gpumond

x-service: &service
  network_mode: host
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  gpumond:
    <<: *service
    build: {context: ../.., dockerfile: deploy/container/Dockerfile}
    # The Prometheus below sees users' names because it scrapes over loopback. For one on another
    # host, listen on :9466 and add --web.trusted-clients=ITS_ADDRESS.
    command: [run, --web.listen-address=127.0.0.1:9466]
    pid: host  # NVML speaks of the host's processes
    cgroup: host
    read_only: true
    tmpfs: ["/run/gpumond:uid=9466,mode=0755"]
    mem_limit: 512m
    volumes:
      - /etc/passwd:/etc/passwd:ro  # for users' names
    # Through CDI, since a container that got its GPUs from the toolkit's hook can lose them at
    # `systemctl daemon-reload`. With no GPU, remove this and add --demo to the command.
    devices: [nvidia.com/gpu=all]
    environment:
      NVIDIA_VISIBLE_DEVICES: void  # keeps the hook out, where nvidia is the default runtime

  prometheus:
    <<: *service
    image: prom/prometheus:v2.53.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
      - --web.external-url=http://127.0.0.1:9090
      - --web.user-assets=/usr/share/doc/gpumond  # the alerts' runbooks
      - --storage.tsdb.retention.time=90d
    volumes:
      - ../../docs:/usr/share/doc/gpumond:ro
      - ../prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.27.0
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.listen-address=127.0.0.1:9093
      - --cluster.listen-address=
    volumes:
      - ../alertmanager:/etc/alertmanager:ro

  grafana:
    <<: *service
    image: grafana/grafana:11.1.0
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's admin}
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards/gpumond:ro
      - grafana:/var/lib/grafana

volumes:
  prometheus:
  grafana:
