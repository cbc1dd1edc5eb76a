# These need recording.yml. `audience` is what Alertmanager routes by.
# A finding has already lasted before a node reports it, so most wait only briefly here.
# Causes are in the annotations: as labels, each change of cause would start a new alert.
# Runbooks are under the external label gpumond_docs, or else Prometheus's own --web.user-assets.
groups:
  - name: gpumond-hardware
    rules:
      # No job_id label: a fault is the same alert whichever jobs come and go.
      # The summary names the jobs that it hit, even if they have ended, or else the GPU's holders.
      - alert: GpuFault
        expr: |
          group by (cluster, instance, node, gpu, uuid, kind) (
            gpu:gpumond_finding:info{kind="gpu_fault", severity!~"warning|info"}
          )
        labels: {severity: critical, audience: operators}
        annotations:
          summary: &on_gpu >-
            {{ $labels.kind }} on GPU {{ $labels.gpu }} of {{ $labels.node }},
            {{- $gpu := printf "cluster=%q,instance=%q,uuid=%q" $labels.cluster $labels.instance $labels.uuid }}
            {{- $jobs := printf "gpumond_gpu_job_info{%s}" $gpu }}
            {{- if eq $labels.kind "gpu_fault" }}
            {{- $jobs = printf `gpumond_finding{%s,kind='gpu_fault',job_id!=''}
              or job_gpu:gpumond_fault:info{%s} or on () %s` $gpu $gpu $jobs }}
            {{- end }}
            {{- with printf "group by (job_id) (%s)" $jobs | query }} in job
            {{- range sortByLabel "job_id" . }} {{ .Labels.job_id }}{{ end }}
            {{- else }} in no job{{ end }}
            {{- $of := printf "{cluster=%q,instance=%q,uuid=%q,kind=%q}"
              $labels.cluster $labels.instance $labels.uuid $labels.kind }}
            {{- range $n, $why := printf `group by (cause, xid) (gpumond_finding_start_timestamp_seconds%s
              unless gpumond_finding_end_timestamp_seconds%s)` $of $of
              | query | sortByLabel "cause" | sortByLabel "xid" }}
            {{- if $n }},{{ else }}:{{ end }}
            {{- with .Labels.xid }} XID {{ . }} ({{ $why.Labels.cause }})
            {{- else }} {{ .Labels.cause }}{{ end }}
            {{- end }}
          description: >-
            The GPU is lost, does not answer, needs a reset or has no fabric. Drain the node.
            {{- $of := printf "cluster=%q,instance=%q,uuid=%q" $labels.cluster $labels.instance $labels.uuid }}
            {{- with printf "last_over_time(gpumond_gpu_serial_info{%s}[1d])" $of
              | query }} Serial number: {{ first . | label "serial" }}.{{ end }}
            {{- with printf "last_over_time(gpumond_gpu_info{%s,pci_bus_id!=''}[1d])" $of
              | query }} PCI address: {{ first . | label "pci_bus_id" }}.{{ end }}
          runbook: &of_kind >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}findings.md#{{ $labels.kind }}

      - alert: GpuErrors
        expr: |
          group by (cluster, instance, node, gpu, uuid, kind) (
            gpu:gpumond_finding:info{kind="gpu_fault", severity="warning"}
          )
        labels: {severity: warning, audience: operators}
        annotations:
          summary: *on_gpu
          description: >-
            The GPU still works, but has reported a hardware error.
            {{- $of := printf "cluster=%q,instance=%q,uuid=%q" $labels.cluster $labels.instance $labels.uuid }}
            {{- with printf "last_over_time(gpumond_gpu_serial_info{%s}[1d])" $of
              | query }} Serial number: {{ first . | label "serial" }}.{{ end }}
            {{- with printf "last_over_time(gpumond_gpu_info{%s,pci_bus_id!=''}[1d])" $of
              | query }} PCI address: {{ first . | label "pci_bus_id" }}.{{ end }}
          runbook: *of_kind

      - alert: GpuNvlinkDegraded
        expr: |
          group by (cluster, instance, node, gpu, uuid, kind) (
            gpu:gpumond_finding:info{kind="nvlink_degraded", role="suspect", severity!="info"}
          )
        for: 1m
        labels: {severity: warning, audience: operators}
        annotations:
          summary: *on_gpu
          description: >-
            A link is down or missing, or its errors climb.
            {{- $of := printf "cluster=%q,instance=%q,uuid=%q" $labels.cluster $labels.instance $labels.uuid }}
            {{- with printf "last_over_time(gpumond_gpu_serial_info{%s}[1d])" $of
              | query }} Serial number: {{ first . | label "serial" }}.{{ end }}
            {{- with printf "last_over_time(gpumond_gpu_info{%s,pci_bus_id!=''}[1d])" $of
              | query }} PCI address: {{ first . | label "pci_bus_id" }}.{{ end }}
          runbook: *of_kind

      # One alert for each port, whatever its cause becomes. Missing ports have no port label.
      - alert: GpuNetworkFault
        expr: |
          group by (cluster, instance, port) (gpumond_port_fault{severity!="info"})
          * on (cluster, instance) group_left (node) topk by (cluster, instance) (1, gpumond_info)
        for: 1m
        labels: {severity: warning, audience: operators}
        annotations:
          summary: >-
            {{ $port := printf "cluster=%q,instance=%q,port=%q" $labels.cluster $labels.instance $labels.port -}}
            network_fault on {{ with $labels.port }}{{ . }} of {{ end }}{{ $labels.node }}
            {{- range printf "gpumond_port_fault{%s}" $port | query }}: {{ .Labels.cause }}{{ end }}
            {{- range printf "gpumond_port_recent_downs{%s} > 1" $port | query }}, went down
            {{- printf " %.0f" .Value }} times{{ end }}
            {{- with printf "job_port:gpumond_fault:downs{%s}" $port | query }}, in job
            {{- range sortByLabel "job_id" . }} {{ .Labels.job_id }}{{ end }}{{ end }}
          description: >-
            An InfiniBand or RoCE port is down, flaps, runs slowly or makes errors, which holds up
            jobs that span nodes. `gpumond check` on the node has the details.
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}findings.md#network_fault

      - alert: GpuThrottled
        expr: |
          group by (cluster, instance, node, gpu, uuid, kind) (
            gpu:gpumond_finding:info{kind="throttled", role="suspect", severity!="info"}
          )
        for: 5m
        labels: {severity: warning, audience: operators}
        annotations:
          summary: *on_gpu
          description: Heat, a power brake or a wrong power limit slows the GPU, or will under load.
          runbook: *of_kind

      # One alert for each node, of cards that only a comparison with other nodes shows to be slow.
      - alert: GpuSlowerThanPeers
        expr: |
          group by (cluster, instance, node) (
            job_gpu:gpumond_holdup:info{cause="slowed"}
            unless on (cluster, instance, uuid) gpu:gpumond_finding:info{kind="throttled", severity!="info"}
          )
        for: 4m
        labels: {severity: warning, audience: operators}
        annotations:
          summary: >-
            {{ $slow := printf "job_gpu:gpumond_holdup:info{cluster=%q,instance=%q,cause='slowed'}"
              $labels.cluster $labels.instance -}}
            Slow hardware: GPU
            {{- range printf "group by (gpu) (%s)" $slow | query | sortByLabel "gpu" }} {{ .Labels.gpu }}
            {{- end }} of {{ $labels.node }}, in job
            {{- range printf "group by (job_id) (%s)" $slow | query | sortByLabel "job_id" }} {{ .Labels.job_id }}
            {{- end }}
          description: The clock or the power limit is lower than on the job's other GPUs, which wait.
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}fleet.md#gpuslowerthanpeers

      - alert: GpuSensorFault
        expr: |
          group by (cluster, instance, node, gpu, uuid, kind) (
            gpu:gpumond_finding:info{kind="sensor_fault", role="suspect"}
          )
        for: 5m
        labels: {severity: warning, audience: operators}
        annotations:
          summary: *on_gpu
          description: The GPU keeps giving a reading that cannot be true.
          runbook: *of_kind

      - alert: GpuStrayProcess
        expr: |
          group by (cluster, instance, node, gpu, uuid, kind) (
            gpu:gpumond_finding:info{kind="stray_process", role="suspect"}
          )
        for: 5m
        labels: {severity: warning, audience: operators}
        annotations:
          summary: *on_gpu
          description: A process uses a GPU that its job does not hold, or memory is held by none.
          runbook: *of_kind

  - name: gpumond-inefficiency
    rules:
      # Each of these takes user, account and partition from one of the job's series, even if a
      # scrape failed. What follows `or` there has none, and lets it fire where no owner is known.
      # A Kubernetes workload's account is its namespace, which it also gets under that name.

      # One alert for each node. It has a gpu label where that node has a single suspect.
      - alert: GpuHoldsUpJob
        expr: |
          (
            job_gpu:gpumond_suspect:info
            and on (cluster, instance, job_id)
            count by (cluster, instance, job_id) (job_gpu:gpumond_suspect:info) == 1
            or on (cluster, instance, job_id)
            count by (cluster, instance, node, job_id) (job_gpu:gpumond_suspect:info)
          )
          * on (cluster, instance, job_id) group_left (user, account, partition)
          topk by (cluster, instance, job_id) (1,
            last_over_time(gpumond_gpu_job_info[2m]) or on (cluster, instance, job_id) gpumond_finding
          )
          unless on (cluster, job_id) job:gpumond_hung_nodes:count
          unless on (cluster, instance, job_id) gpu:gpumond_finding:info{kind="hang", job_id=~"pid-[0-9]+"}
        for: 4m  # a single pause of 2 minutes colours the averages for less than this
        labels:
          severity: warning
          audience: job
          namespace: &namespace '{{ if match "/" $labels.job_id }}{{ $labels.account }}{{ end }}'
        annotations:
          summary: >-
            {{ $job := printf "cluster=%q,instance=%q,job_id=%q"
              $labels.cluster $labels.instance $labels.job_id -}}
            Job {{ $labels.job_id }} waits for GPU
            {{- range printf "job_gpu:gpumond_suspect:info{%s}" $job
              | query | sortByLabel "gpu" }} {{ .Labels.gpu }}
            {{- end }} of {{ $labels.node }}
            {{- with printf `group by (pod) (gpu:gpumond_pod:info{%s}
              and on (uuid) job_gpu:gpumond_suspect:info{%s})` $job $job | query }}, in pod
            {{- range sortByLabel "pod" . }} {{ .Labels.pod }}{{ end }}{{ end }}
            {{- $of := printf "{%s,kind=~'power_util_mismatch|straggler',role='suspect',cause!=''}" $job }}
            {{- range $n, $why := printf `group by (cause, rank, host_cause) (
              gpumond_finding_start_timestamp_seconds%s unless gpumond_finding_end_timestamp_seconds%s
              or on (uuid) job_gpu:gpumond_holdup:info{%s,cause!='',severity!='info'})` $of $of $job
              | query | sortByLabel "cause" | sortByLabel "rank" }}
            {{- if $n }},{{ else }}:{{ end }} {{ .Labels.cause }}
            {{- with .Labels.rank }} in rank {{ . }}{{ end }}
            {{- with .Labels.host_cause }} ({{ . }}){{ end }}
            {{- end }}
            {{- range $n, $port := printf "job_port:gpumond_fault:downs{cluster=%q,job_id=%q,job_id!~'pid-[0-9]+'}"
              $labels.cluster $labels.job_id | query | sortByLabel "port" | sortByLabel "node" }}
            {{- if lt $n 3 }}; {{ .Labels.port }} on {{ .Labels.node }} is faulty{{ end }}
            {{- end }}
          description: The job's other GPUs read busy, but spend much of their time waiting.
          command: &report >-
            {{ if match "^pid-[0-9]+$" $labels.job_id -}}
            gpumond why --pid {{ reReplaceAll "^pid-" "" $labels.job_id }}  # on {{ $labels.node }}
            {{- else -}}
            gpumond job {{ $labels.job_id }}{{ with $labels.cluster }} --cluster {{ . }}{{ end }}
            {{- end }}
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}fleet.md#gpuholdsupjob

      # One alert for each job. A launcher's job is one node's, so it keeps that node's labels.
      - alert: GpuJobWaits
        expr: |
          group by (cluster, job_id) (gpu:gpumond_finding:info{kind="waiting", job_id!~"pid-[0-9]+|"})
          * on (cluster, job_id) group_left (user, account, partition)
          topk by (cluster, job_id) (1,
            last_over_time(gpumond_gpu_job_info{account!=""}[2m])
            or on (cluster, job_id) last_over_time(gpumond_gpu_job_info{account="", user!=""}[2m])
            or on (cluster, job_id) group by (cluster, job_id) (gpumond_finding{kind="waiting"})
          )
          unless on (cluster, job_id) (job_gpu:gpumond_holdup:info or gpumond_finding{kind="hang"})
          or
          group by (cluster, node, job_id, user, account) (
            gpu:gpumond_finding:info{kind="waiting", job_id=~"pid-[0-9]+"}
            * on (cluster, instance, job_id) group_left (user, account)
            topk by (cluster, instance, job_id) (1,
              last_over_time(gpumond_gpu_job_info{job_id=~"pid-[0-9]+"}[2m])
              or on (cluster, instance, job_id) gpumond_finding{kind="waiting"}
            )
            unless on (cluster, instance, job_id) (job_gpu:gpumond_holdup:info or gpumond_finding{kind="hang"})
          )
        for: 5m  # by then a hang has been found, at the default detect.hang-after
        labels: {severity: warning, audience: job, namespace: *namespace}
        annotations:
          summary: >-
            {{ $job := printf "cluster=%q,job_id=%q,kind='waiting'" $labels.cluster $labels.job_id -}}
            {{ $here := $job }}{{ with $labels.node }}{{ $here = printf "%s,node=%q" $job . }}{{ end -}}
            {{ $ports := printf "cluster=%q,job_id=%q" $labels.cluster $labels.job_id -}}
            {{ with $labels.node }}{{ $ports = printf "%s,node=%q" $ports . }}{{ end -}}
            {{ with printf "job_port:gpumond_fault:downs{%s}" $ports | query -}}
            Job {{ $labels.job_id }} waits
            {{- range printf `round(100 * avg((gpumond_finding_waiting_ratio{%s}
              unless gpumond_finding_end_timestamp_seconds{%s})
              and on (instance) gpu:gpumond_finding:info{%s}), 5)` $job $job $here | query }}
            {{- printf " %.0f" .Value }}% of the time{{ end }}
            {{- range $n, $port := sortByLabel "port" . | sortByLabel "node" }}{{ if lt $n 3 }}
            {{- if $n }},{{ else }};{{ end }} {{ .Labels.port }} on {{ .Labels.node }}
            {{- if gt .Value 1.0 }} went down {{ printf "%.0f" .Value }} times
            {{- else if eq .Labels.cause "port_down" }} is down
            {{- else if eq .Labels.cause "port_slow" }} runs below its speed
            {{- else }} makes errors{{ end }}
            {{- else if eq $n 3 }} and more{{ end }}{{ end }}
            {{- else -}}
            The GPUs of job {{ $labels.job_id }} wait on
            {{- range $n, $node := printf "group by (node) (gpu:gpumond_finding:info{%s})" $here
              | query | sortByLabel "node" }}
            {{- if lt $n 8 }} {{ .Labels.node }}{{ else if eq $n 8 }} and more{{ end }}
            {{- end }}, and
            {{- if printf `(gpumond_finding_start_timestamp_seconds{%s,cause='turns'}
              unless gpumond_finding_end_timestamp_seconds{%s})
              and on (instance) gpu:gpumond_finding:info{%s}` $job $job $here | query }} their ranks take turns to be late
            {{- else }} no GPU is known to be the cause{{ end }}{{ end }}
          description: >-
            They read busy, but spend much of their time waiting. While the job runs,
            `gpumond why {{ reReplaceAll "^pid-([0-9]+)$" "--pid $1" $labels.job_id
              | reReplaceAll "^hidden/[0-9a-f]{16}$" "NAMESPACE/NAME" }}` shows where its ranks are.
          command: *report
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}fleet.md#gpujobwaits

      # One alert for each job, for an hour. The fault itself may stand for weeks.
      - alert: GpuJobHitByFault
        expr: |
          group by (cluster, job_id, user, account) (
            job_gpu:gpumond_fault:info{job_id!~"pid-[0-9]+"}
            unless on (cluster, uuid, job_id) last_over_time(job_gpu:gpumond_fault:info[1d] offset 1h)
          )
          * on (cluster, job_id) group_left (partition)
          topk by (cluster, job_id) (1,
            last_over_time(gpumond_job_info{partition!=""}[65m])
            or on (cluster, job_id) job_gpu:gpumond_fault:info
          )
          or
          group by (cluster, node, job_id, user, account) (
            job_gpu:gpumond_fault:info{job_id=~"pid-[0-9]+"}
            unless on (cluster, uuid, job_id) last_over_time(job_gpu:gpumond_fault:info[1d] offset 1h)
          )
        labels: {severity: critical, audience: job, namespace: *namespace}
        annotations:
          summary: >-
            {{ $job := printf "cluster=%q,job_id=%q" $labels.cluster $labels.job_id -}}
            {{ with $labels.node }}{{ $job = printf "%s,node=%q" $job . }}{{ end -}}
            Job {{ $labels.job_id }} was hit by a hardware fault on
            {{- range $n, $hit := printf "job_gpu:gpumond_fault:info{%s}" $job
              | query | sortByLabel "gpu" | sortByLabel "node" }}
            {{- if lt $n 8 }}{{ if $n }},{{ end }} GPU {{ .Labels.gpu }} of {{ .Labels.node }}
            {{- else if eq $n 8 }} and more{{ end }}
            {{- end }}
          description: >-
            This is not the fault of your program, and the operators have their own alert.
            Unless the job still makes progress, resubmit it from its last good checkpoint.
          command: >-
            {{ if match "^pid-[0-9]+$" $labels.job_id -}}
            gpumond status --job {{ $labels.job_id }}  # on {{ $labels.node }}
            {{- else -}}
            gpumond job {{ $labels.job_id }}{{ with $labels.cluster }} --cluster {{ . }}{{ end }}
            {{- end }}
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}fleet.md#gpujobhitbyfault

      - alert: GpuAllocationIdle
        expr: |
          count by (cluster, instance, node, job_id) (
            gpu:gpumond_finding:info{kind="idle_allocation", role="suspect"}
          )
          * on (cluster, instance, job_id) group_left (user, account, partition)
          topk by (cluster, instance, job_id) (1,
            last_over_time(gpumond_gpu_job_info[2m]) or on (cluster, instance, job_id) gpumond_finding
          )
          unless on (cluster, job_id) job:gpumond_hung_nodes:count
        for: 10m
        labels: {severity: info, audience: job, namespace: *namespace}
        annotations:
          summary: >-
            Job {{ $labels.job_id }} does not use GPU
            {{- range printf `group by (gpu) (
              gpumond_finding{kind='idle_allocation',role='suspect',instance=%q,job_id=%q})`
              $labels.instance $labels.job_id | query | sortByLabel "gpu" }} {{ .Labels.gpu }}
            {{- end }} of {{ $labels.node }}
          description: The job holds GPUs that others could use.
          command: *report
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}findings.md#idle_allocation

  # PyTorch ends a hung job after 10 minutes, so this has no `for`, and is evaluated often.
  # docs/fleet.md adds up the delays.
  - name: gpumond-hangs
    interval: 5s
    rules:
      - alert: GpuJobHung
        expr: |
          job:gpumond_hung:info
          * on (cluster, job_id) group_left (partition)
          topk by (cluster, job_id) (1,
            last_over_time(gpumond_job_info{partition!=""}[2m])
            or on (cluster, job_id) group by (cluster, job_id) (job:gpumond_hung:info)
          )
        labels: {severity: critical, audience: job, namespace: *namespace}
        annotations:
          summary: >-
            {{ $job := printf "cluster=%q,job_id=%q" $labels.cluster $labels.job_id -}}
            {{ with $labels.node }}{{ $job = printf "%s,node=%q" $job . }}{{ end -}}
            Job {{ $labels.job_id }} hangs on all its GPUs
            {{- with printf "job_gpu:gpumond_suspect:info{%s}" $job | query }}; look first at
            {{- range $n, $suspect := sortByLabel "gpu" . | sortByLabel "node" }}
            {{- if lt $n 8 }}{{ if $n }},{{ end }} GPU {{ .Labels.gpu }} of {{ .Labels.node }}{{ end }}
            {{- end }}
            {{- with printf `group by (pod) (gpu:gpumond_pod:info{%s}
              and on (instance, uuid) job_gpu:gpumond_suspect:info{%s})` $job $job | query }}, in pod
            {{- range $n, $pod := sortByLabel "pod" . }}{{ if lt $n 8 }} {{ .Labels.pod }}{{ end }}{{ end }}
            {{- end }}
            {{- else }}, on
            {{- range $n, $node := printf "group by (node) (gpu:gpumond_finding:info{kind='hang',%s})" $job
              | query | sortByLabel "node" }}
            {{- if lt $n 8 }} {{ .Labels.node }}{{ else if eq $n 8 }} and more{{ end }}
            {{- end }}
            {{- end }}
            {{- $of := printf "{cluster=%q,job_id=%q,kind='hang',host_cause!=''}"
              $labels.cluster $labels.job_id }}
            {{- range $n, $why := printf `group by (rank, host_cause) (
              (gpumond_finding_start_timestamp_seconds%s unless gpumond_finding_end_timestamp_seconds%s)
              and on (instance) gpu:gpumond_finding:info{kind='hang',%s})` $of $of $job
              | query | sortByLabel "host_cause" | sortByLabel "rank" }}
            {{- if lt $n 8 }}{{ if $n }},{{ else }}:{{ end }} {{ .Labels.host_cause }}
            {{- with .Labels.rank }} in rank {{ . }}{{ end }}{{ end }}
            {{- end }}
            {{- range $n, $port := printf `job_port:gpumond_fault:downs{%s} > 0
              or job_port:gpumond_fault:downs{%s,cause='port_down'}` $job $job
              | query | sortByLabel "port" | sortByLabel "node" }}
            {{- if lt $n 3 }}; {{ .Labels.port }} on {{ .Labels.node }} went down{{ end }}
            {{- end }}
          description: No GPU of the job has done real work for minutes, though some read busy.
          command: >-
            gpumond why {{ reReplaceAll "^pid-([0-9]+)$" "--pid $1" $labels.job_id
              | reReplaceAll "^hidden/[0-9a-f]{16}$" "NAMESPACE/NAME" }}
            {{- with $labels.node }}  # on {{ . }}{{ end }}
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}findings.md#hang

  - name: gpumond-itself
    rules:
      - alert: GpumondMissing
        expr: absent(up{job="gpumond"})
        for: 5m
        labels: {severity: warning, audience: operators}
        annotations:
          summary: No node, GPU or job is watched, because Prometheus has no gpumond target
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}fleet.md#gpumondmissing

      - alert: GpumondDown
        expr: label_replace(up{job="gpumond"} == 0, "node", "$1", "instance", "(.*?)(:[0-9]+)?")
        for: 5m
        labels: {severity: warning, audience: operators}
        annotations:
          summary: No GPU or job on {{ $labels.node }} is watched, because gpumond does not answer
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}fleet.md#gpumonddown

      - alert: GpumondDriverDown
        expr: |
          (gpumond_nvml_up == 0) * on (cluster, instance) group_left (node) node:gpumond_active:info
        for: 5m
        labels: {severity: critical, audience: operators}
        annotations:
          summary: No GPU or job on {{ $labels.node }} is watched, because the driver does not answer
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}fleet.md#gpumonddriverdown

      - alert: GpumondSchedulerDown
        expr: |
          (max by (cluster, instance, part) (gpumond_scheduler_up) == 0)
          * on (cluster, instance) group_left (node) node:gpumond_active:info
        for: 5m
        labels: {severity: warning, audience: operators}
        annotations:
          summary: >-
            Workloads on {{ $labels.node }} may go unseen, because the
            {{ if eq $labels.part "api_server" }}API server{{ else }}{{ $labels.part }}{{ end }} does not answer gpumond
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}fleet.md#gpumondschedulerdown

      # By Prometheus's clock too, which catches a daemon that serves the same page for ever.
      - alert: GpumondReadingsStale
        expr: |
          (
            gpumond_gpu_up == 0
            or
            time() - gpumond_gpu_last_read_timestamp_seconds > 180
            unless time() - gpumond_gpu_last_read_timestamp_seconds <= 3 * gpumond_gpu_interval_seconds
          )
          * on (cluster, instance) group_left (node) node:gpumond_active:info
          unless on (cluster, instance) gpumond_nvml_up == 0
          unless on (cluster, instance, uuid) gpumond_finding{kind="gpu_fault", severity!~"warning|info"}
        for: 5m
        labels: {severity: warning, audience: operators}
        annotations:
          summary: >-
            No fresh readings from GPU {{ $labels.gpu }} of {{ $labels.node }},
            {{- with printf "group by (job_id) (gpumond_gpu_job_info{instance=%q,uuid=%q})"
              $labels.instance $labels.uuid | query }} in job
            {{- range sortByLabel "job_id" . }} {{ .Labels.job_id }}{{ end }}
            {{- else }} in no job{{ end }}
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}fleet.md#gpumondreadingsstale

      # A GPU that does not answer has its own alert.
      - alert: GpumondXidsUnwatched
        expr: |
          (
            gpumond_gpu_xids_watched == 0
            and on (cluster, instance, uuid) gpumond_gpu_xids_supported == 1
            and on (cluster, instance, uuid) gpumond_gpu_up == 1
          )
          * on (cluster, instance) group_left (node) node:gpumond_active:info
        for: 5m
        labels: {severity: warning, audience: operators}
        annotations:
          summary: XIDs of GPU {{ $labels.gpu }} of {{ $labels.node }} are not watched
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}fleet.md#gpumondxidsunwatched

      - alert: GpumondReloadRefused
        expr: |
          (gpumond_config_last_reload_successful == 0)
          * on (cluster, instance) group_left (node) node:gpumond_active:info
        for: 5m
        labels: {severity: warning, audience: operators}
        annotations:
          summary: gpumond on {{ $labels.node }} refused its new configuration, and keeps the old one
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}fleet.md#gpumondreloadrefused

      - alert: GpumondStateLost
        expr: |
          (gpumond_state_lost == 1)
          * on (cluster, instance) group_left (node) node:gpumond_active:info
        labels: {severity: warning, audience: operators}
        annotations:
          summary: gpumond on {{ $labels.node }} could not read its state file, so earlier GPU faults are not known
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}fleet.md#gpumondstatelost

      - alert: GpumondCheckFailing
        expr: |
          (increase(gpumond_check_failures_total[10m]) > 0)
          * on (cluster, instance) group_left (node) node:gpumond_active:info
        for: 2m
        labels: {severity: warning, audience: operators}
        annotations:
          summary: The check {{ $labels.check }} fails on {{ $labels.node }}, so its findings are missing
          runbook: >-
            {{ or $externalLabels.gpumond_docs (print $externalURL "/user")
              | reReplaceAll "/*$" "/" }}fleet.md#gpumondcheckfailing
