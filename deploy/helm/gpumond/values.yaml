# docs/kubernetes.md explains these.

# No image is published: build deploy/container/Dockerfile, and give its name and tag here.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Any of docs/configuration.md, such as {compat: dcgm, detect: {hang-after: 10m}}.
settings: {}

# A Secret with `username`, `password` and a `web.yml` that has their hash. Without it the chart
# makes one, which `helm upgrade` keeps. Tools that use `helm template` need their own.
existingSecret: ""

# These two need the Prometheus Operator, which often selects by a label such as `release`.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  cluster: ""  # the `cluster` label, if one Prometheus holds several
rules:
  enabled: false
  labels: {}
  recording: ""  # with other thresholds: --set-file rules.recording=<(gpumond rules ...)

# A ConfigMap for Grafana's sidecar.
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}

# What a hardware fault sets on its node: condition, taint, or both. It grants the rights too.
onFault: []

# NVIDIA's runtime gives the pod NVML and every GPU. Empty where it is the default runtime.
runtimeClassName: nvidia
# The pod runs on the nodes that have any of these labels with the value "true".
gpuNodeLabels:
  - nvidia.com/gpu.present  # the GPU Operator
  - feature.node.kubernetes.io/pci-10de.present  # Node Feature Discovery
  - feature.node.kubernetes.io/pci-0302_10de.present
nodeSelector: {}
tolerations:
  - operator: Exists  # a tainted node needs watching most
priorityClassName: ""
kubeletDir: /var/lib/kubelet

resources:
  requests: {cpu: 100m, memory: 128Mi}  # on a full node it gets no more, and must start in time
  limits: {cpu: "1", memory: 512Mi}

# For ranks' numbers, or for MIG. Each lets the pod do much more than watch.
capabilities: []
env: {}
