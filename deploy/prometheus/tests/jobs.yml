# tests/system/test_rules.py has more cases, from the readings of a real GPU.
rule_files: [../recording.yml, ../alerts.yml]
group_eval_order: [gpumond-jobs, gpumond-waste, gpumond-hardware, gpumond-inefficiency, gpumond-hangs, gpumond-itself]

tests:
  - name: a launcher's job has no account; its cause changes at minute 3, and two jobs scrape b
    interval: 1m
    external_labels: &site {gpumond_docs: "https://example.org/gpumond/"}
    input_series:
      - &a {series: 'gpumond_info{instance="a:9466",node="a"}', values: 1x30}
      - &b {series: 'gpumond_info{instance="b:9466",node="b"}', values: 1x30}
      - &a_held {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="0",uuid="A0",job_id="7"}', values: 1x30}
      - &b_held {series: 'gpumond_gpu_job_info{instance="b:9466",gpu="0",uuid="B0",job_id="7"}', values: 1x30}
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="0",uuid="A0",job_id="pid-9",user="v"}', values: 1x30}
      - {series: 'gpumond_gpu_job_info{instance="b:9466",gpu="0",uuid="B0",job_id="pid-9",user="u"}', values: 1x30}
      - {series: 'gpumond_gpu_job_info{instance="b:9466",gpu="0",uuid="B0",job_id="pid-9",user="u",job="again"}', values: 1x30}
      - {series: 'gpumond_finding{instance="b:9466",gpu="0",uuid="B0",kind="straggler",role="suspect",severity="warning",job_id="pid-9"}', values: 1x30}
      - {series: 'gpumond_finding{instance="b:9466",gpu="0",uuid="B0",kind="straggler",role="suspect",severity="warning",job_id="pid-9",job="again"}', values: 1x30}
      - {series: 'gpumond_finding_start_timestamp_seconds{instance="b:9466",gpu="0",uuid="B0",kind="straggler",role="suspect",severity="warning",job_id="pid-9",cause="more_work"}', values: 0x2 stale}
      - {series: 'gpumond_finding_start_timestamp_seconds{instance="b:9466",gpu="0",uuid="B0",kind="straggler",role="suspect",severity="warning",job_id="pid-9",cause="slowed"}', values: _x3 0x27}
    alert_rule_test:
      - {eval_time: 3m, alertname: GpuHoldsUpJob}
      - eval_time: 4m
        alertname: GpuHoldsUpJob
        exp_alerts:
          - exp_labels: {instance: "b:9466", node: b, gpu: "0", uuid: B0, job_id: pid-9, user: u, severity: warning, audience: job}
            exp_annotations:
              summary: "Job pid-9 waits for GPU 0 of b: slowed"
              description: &holds_up The job's other GPUs read busy, but spend much of their time waiting.
              command: "gpumond why --pid 9  # on b"
              runbook: https://example.org/gpumond/fleet.md#gpuholdsupjob

  - name: a node's own suspects make one alert; checkpoints make none
    interval: 1m
    external_labels: *site
    input_series:
      - *b
      - {series: 'gpumond_finding{instance="b:9466",gpu="0",uuid="B0",kind="straggler",role="suspect",severity="warning",job_id="7"}', values: 1x30}
      - {series: 'gpumond_finding{instance="b:9466",gpu="1",uuid="B1",kind="straggler",role="suspect",severity="warning",job_id="7"}', values: 1x30}
      - {series: 'gpumond_finding_start_timestamp_seconds{instance="b:9466",gpu="0",uuid="B0",kind="straggler",role="suspect",severity="warning",job_id="7",cause="more_work"}', values: 0x30}
      - {series: 'gpumond_finding_start_timestamp_seconds{instance="b:9466",gpu="1",uuid="B1",kind="straggler",role="suspect",severity="warning",job_id="7",cause="more_work"}', values: 0x30}
      - {series: 'gpumond_finding{instance="b:9466",gpu="2",uuid="B2",kind="straggler",role="affected",severity="warning",job_id="7"}', values: 1x30}
      - {series: 'gpumond_finding{instance="b:9466",gpu="3",uuid="B3",kind="power_util_mismatch",role="suspect",severity="info",job_id="8"}', values: 1x30}
    alert_rule_test:
      - eval_time: 5m
        alertname: GpuHoldsUpJob
        exp_alerts:
          - exp_labels: {instance: "b:9466", node: b, job_id: "7", severity: warning, audience: job}
            exp_annotations:
              summary: "Job 7 waits for GPU 0 1 of b: more_work"
              description: *holds_up
              command: gpumond job 7
              runbook: https://example.org/gpumond/fleet.md#gpuholdsupjob

  - name: a hangs while b works, and from minute 10 both hang
    interval: 1m
    external_labels: *site
    input_series:
      - *a
      - *b
      - *a_held
      - {series: 'gpumond_gpu_job_info{instance="b:9466",gpu="0",uuid="B0",job_id="7",user="u",account="x"}', values: 1x30}
      - {series: 'gpumond_finding_start_timestamp_seconds{instance="b:9466",gpu="0",uuid="B0",kind="hang",job_id="7",rank="1",host_cause="stopped"}', values: _x10 0x20}
      - &a_hangs {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",kind="hang",role="affected",severity="critical",job_id="7"}', values: 1x30}
      - {series: 'gpumond_finding{instance="b:9466",gpu="0",uuid="B0",kind="hang",role="affected",severity="critical",job_id="7"}', values: _x10 1x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: GpuJobHung}
      - eval_time: 10m
        alertname: GpuJobHung
        exp_alerts:
          - exp_labels: {job_id: "7", user: u, account: x, severity: critical, audience: job}
            exp_annotations:
              summary: "Job 7 hangs on all its GPUs, on a b: stopped in rank 1"
              description: &hung No GPU of the job has done real work for minutes, though some read busy.
              command: gpumond why 7
              runbook: https://example.org/gpumond/findings.md#hang

  - name: a spins while b sleeps, which is one alert and not three
    interval: 1m
    external_labels: *site
    input_series:
      - *a
      - *b
      - *a_held
      - *b_held
      - *a_hangs
      - {series: 'gpumond_gpu_state{instance="a:9466",gpu="0",uuid="A0",state="waiting"}', values: 1x30}
      - {series: 'gpumond_gpu_state{instance="b:9466",gpu="0",uuid="B0",state="idle"}', values: 1x30}
      - &b_idle {series: 'gpumond_finding{instance="b:9466",gpu="0",uuid="B0",kind="idle_allocation",role="suspect",severity="info",job_id="7"}', values: 1x30}
    alert_rule_test:
      - eval_time: 15m
        alertname: GpuJobHung
        exp_alerts:
          - exp_labels: {job_id: "7", severity: critical, audience: job}
            exp_annotations:
              summary: Job 7 hangs on all its GPUs; look first at GPU 0 of b
              description: *hung
              command: gpumond why 7
              runbook: https://example.org/gpumond/findings.md#hang
      - {eval_time: 15m, alertname: GpuHoldsUpJob}
      - {eval_time: 15m, alertname: GpuAllocationIdle}

  - name: a spins while b works, and is idle at minute 5 only
    interval: 1m
    input_series:
      - *a
      - *b
      - *a_held
      - *b_held
      - *a_hangs
      - {series: 'gpumond_gpu_state{instance="b:9466",gpu="0",uuid="B0",state="idle"}', values: 0x4 1 0x9}
    alert_rule_test:
      - {eval_time: 5m, alertname: GpuJobHung}

  - name: with no scheduler, the same id on two nodes is two jobs
    interval: 1m
    external_labels: *site
    input_series:
      - *a
      - *b
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="0",uuid="A0",job_id="pid-9"}', values: 1x30}
      - {series: 'gpumond_gpu_job_info{instance="b:9466",gpu="0",uuid="B0",job_id="pid-9"}', values: 1x30}
      - {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",kind="hang",role="suspect",severity="critical",job_id="pid-9"}', values: 1x30}
    alert_rule_test:
      - eval_time: 5m
        alertname: GpuJobHung
        exp_alerts:
          - exp_labels: {node: a, job_id: pid-9, severity: critical, audience: job}
            exp_annotations:
              summary: Job pid-9 hangs on all its GPUs; look first at GPU 0 of a
              description: *hung
              command: 'gpumond why --pid 9  # on a'
              runbook: https://example.org/gpumond/findings.md#hang
      - {eval_time: 5m, alertname: GpuHoldsUpJob}

  - name: both nodes wait; from minute 8 their ranks take turns, and from minute 12 one finds a hang
    interval: 1m
    external_labels: *site
    input_series:
      - *a
      - *b
      - *a_held
      - {series: 'gpumond_gpu_job_info{instance="b:9466",gpu="0",uuid="B0",job_id="7",user="u",account="x"}', values: 1x30}
      - &a_waits {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",kind="waiting",role="affected",severity="warning",job_id="7"}', values: 1x30}
      - {series: 'gpumond_finding{instance="b:9466",gpu="0",uuid="B0",kind="waiting",role="affected",severity="warning",job_id="7"}', values: 1x30}
      - {series: 'gpumond_finding_start_timestamp_seconds{instance="b:9466",gpu="0",uuid="B0",kind="waiting",role="affected",severity="warning",job_id="7",cause="turns"}', values: _x8 0x22}
      - {series: 'gpumond_finding{instance="b:9466",gpu="0",uuid="B0",kind="hang",role="affected",severity="critical",job_id="7"}', values: _x12 1x18}
    alert_rule_test:
      - {eval_time: 4m, alertname: GpuJobWaits}
      - eval_time: 5m
        alertname: GpuJobWaits
        exp_alerts:
          - exp_labels: {job_id: "7", user: u, account: x, severity: warning, audience: job}
            exp_annotations:
              summary: The GPUs of job 7 wait on a b, and no GPU is known to be the cause
              description: They read busy, but spend much of their time waiting. While the job runs, `gpumond why 7` shows where its ranks are.
              command: gpumond job 7
              runbook: https://example.org/gpumond/fleet.md#gpujobwaits
      - eval_time: 9m
        alertname: GpuJobWaits
        exp_alerts:
          - exp_labels: {job_id: "7", user: u, account: x, severity: warning, audience: job}
            exp_annotations:
              summary: The GPUs of job 7 wait on a b, and their ranks take turns to be late
              description: They read busy, but spend much of their time waiting. While the job runs, `gpumond why 7` shows where its ranks are.
              command: gpumond job 7
              runbook: https://example.org/gpumond/fleet.md#gpujobwaits
      - {eval_time: 9m, alertname: GpuHoldsUpJob}
      - {eval_time: 12m, alertname: GpuJobWaits}

  - name: a workload whose name is hidden waits, and from minute 10 hangs; `why` cannot take its id
    interval: 1m
    external_labels: *site
    input_series:
      - *a
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="0",uuid="A0",job_id="hidden/5f0c2a9e41d7b683"}', values: 1x30}
      - {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",kind="waiting",role="affected",severity="warning",job_id="hidden/5f0c2a9e41d7b683"}', values: 1x30}
      - {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",kind="hang",role="affected",severity="critical",job_id="hidden/5f0c2a9e41d7b683"}', values: _x10 1x20}
    alert_rule_test:
      - eval_time: 5m
        alertname: GpuJobWaits
        exp_alerts:
          - exp_labels: {job_id: hidden/5f0c2a9e41d7b683, severity: warning, audience: job}
            exp_annotations:
              summary: The GPUs of job hidden/5f0c2a9e41d7b683 wait on a, and no GPU is known to be the cause
              description: They read busy, but spend much of their time waiting. While the job runs, `gpumond why NAMESPACE/NAME` shows where its ranks are.
              command: gpumond job hidden/5f0c2a9e41d7b683
              runbook: https://example.org/gpumond/fleet.md#gpujobwaits
      - eval_time: 15m
        alertname: GpuJobHung
        exp_alerts:
          - exp_labels: {job_id: hidden/5f0c2a9e41d7b683, severity: critical, audience: job}
            exp_annotations:
              summary: Job hidden/5f0c2a9e41d7b683 hangs on all its GPUs, on a
              description: *hung
              command: gpumond why NAMESPACE/NAME
              runbook: https://example.org/gpumond/findings.md#hang

  - name: a launcher's job waits on a, and its namesake on b has a suspect and explains nothing
    interval: 1m
    external_labels: *site
    input_series:
      - *a
      - *b
      - {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",kind="waiting",role="affected",severity="warning",job_id="pid-9"}', values: 1x30}
      - {series: 'gpumond_finding{instance="b:9466",gpu="0",uuid="B0",kind="straggler",role="suspect",severity="warning",job_id="pid-9"}', values: 1x30}
      - {series: 'gpumond_finding_start_timestamp_seconds{instance="b:9466",gpu="0",uuid="B0",kind="straggler",role="suspect",severity="warning",job_id="pid-9",cause="more_work"}', values: 0x30}
    alert_rule_test:
      - eval_time: 5m
        alertname: GpuJobWaits
        exp_alerts:
          - exp_labels: {node: a, job_id: pid-9, severity: warning, audience: job}
            exp_annotations:
              summary: The GPUs of job pid-9 wait on a, and no GPU is known to be the cause
              description: They read busy, but spend much of their time waiting. While the job runs, `gpumond why --pid 9` shows where its ranks are.
              command: 'gpumond why --pid 9  # on a'
              runbook: https://example.org/gpumond/fleet.md#gpujobwaits

  - name: a waits for b, which is capped; from minute 10 b's own warning tells the operators
    interval: 1m
    external_labels: *site
    input_series:
      - *a
      - *b
      - *a_held
      - *b_held
      - *a_waits
      - {series: 'gpumond_peer_busy_ratio{instance="a:9466",gpu="0",uuid="A0",job_id="7"}', values: 1x30}
      - {series: 'gpumond_peer_waiting_ratio{instance="a:9466",gpu="0",uuid="A0",job_id="7"}', values: 0.45x30}
      - {series: 'gpumond_peer_power_watts{instance="a:9466",gpu="0",uuid="A0",job_id="7"}', values: 390x30}
      - {series: 'gpumond_gpu_power_limit_watts{instance="a:9466",gpu="0",uuid="A0"}', values: 700x30}
      - {series: 'gpumond_peer_busy_ratio{instance="b:9466",gpu="0",uuid="B0",job_id="7"}', values: 1x30}
      - {series: 'gpumond_peer_waiting_ratio{instance="b:9466",gpu="0",uuid="B0",job_id="7"}', values: 0x30}
      - {series: 'gpumond_peer_power_watts{instance="b:9466",gpu="0",uuid="B0",job_id="7"}', values: 349x30}
      - {series: 'gpumond_gpu_power_limit_watts{instance="b:9466",gpu="0",uuid="B0"}', values: 350x30}
      - {series: 'gpumond_finding{instance="b:9466",gpu="0",uuid="B0",kind="throttled",role="suspect",severity="info",job_id="7"}', values: 1x9 stale}
      - {series: 'gpumond_finding{instance="b:9466",gpu="0",uuid="B0",kind="throttled",role="suspect",severity="warning",job_id="7"}', values: _x10 1x20}
    alert_rule_test:
      - {eval_time: 3m, alertname: GpuSlowerThanPeers}
      - eval_time: 6m
        alertname: GpuSlowerThanPeers
        exp_alerts:
          - exp_labels: {instance: "b:9466", node: b, severity: warning, audience: operators}
            exp_annotations:
              summary: "Slow hardware: GPU 0 of b, in job 7"
              description: The clock or the power limit is lower than on the job's other GPUs, which wait.
              runbook: https://example.org/gpumond/fleet.md#gpuslowerthanpeers
      - eval_time: 6m
        alertname: GpuHoldsUpJob
        exp_alerts:
          - exp_labels: {instance: "b:9466", node: b, gpu: "0", uuid: B0, job_id: "7", severity: warning, audience: job}
            exp_annotations:
              summary: "Job 7 waits for GPU 0 of b: slowed"
              description: *holds_up
              command: gpumond job 7
              runbook: https://example.org/gpumond/fleet.md#gpuholdsupjob
      - {eval_time: 6m, alertname: GpuJobWaits}
      - {eval_time: 11m, alertname: GpuSlowerThanPeers}

  - name: an idle allocation
    interval: 1m
    external_labels: *site
    input_series: [*b, *b_held, *b_idle]
    alert_rule_test:
      - {eval_time: 9m, alertname: GpuAllocationIdle}
      - eval_time: 10m
        alertname: GpuAllocationIdle
        exp_alerts:
          - exp_labels: {instance: "b:9466", node: b, job_id: "7", severity: info, audience: job}
            exp_annotations:
              summary: Job 7 does not use GPU 0 of b
              description: The job holds GPUs that others could use.
              command: gpumond job 7
              runbook: https://example.org/gpumond/findings.md#idle_allocation

  - name: job 7 wastes 2 of its 8 GPUs over two nodes; job 8 its only one, and has no energy reading
    interval: 1m
    external_labels: *site
    input_series:
      - {series: 'gpumond_job_gpu_allocated_seconds_total{instance="a",job_id="7",user="u",account="x"}', values: 0+240x60}
      - {series: 'gpumond_job_gpu_allocated_seconds_total{instance="b",job_id="7",user="u",account="x"}', values: 0+240x60}
      - {series: 'gpumond_job_gpu_idle_seconds_total{instance="a",job_id="7",user="u",account="x"}', values: 0+30x60}
      - {series: 'gpumond_job_gpu_waiting_seconds_total{instance="a",job_id="7",user="u",account="x"}', values: 0+30x60}
      - {series: 'gpumond_job_gpu_waiting_seconds_total{instance="b",job_id="7",user="u",account="x"}', values: 0+60x60}
      - {series: 'gpumond_job_energy_joules_total{instance="a",job_id="7",user="u",account="x"}', values: 0+60000x60}
      - {series: 'gpumond_job_energy_joules_total{instance="b",job_id="7",user="u",account="x"}', values: 0+60000x60}
      - {series: 'gpumond_job_gpu_idle_seconds_total{instance="a",job_id="8",user="u",account="y"}', values: 0+60x60}
      - {series: 'gpumond_job_gpu_unknown_seconds_total{instance="b",job_id="7",user="u",account="x"}', values: 0+60x60}
    promql_expr_test:
      - expr: sum by (job_id) (job:gpumond_unknown_gpu_hours:increase1h)
        eval_time: 1h
        exp_samples:
          - {labels: '{job_id="7"}', value: 1}
      - expr: user:gpumond_wasted_gpu_hours:increase1h
        eval_time: 1h
        exp_samples:
          - {labels: 'user:gpumond_wasted_gpu_hours:increase1h{user="u"}', value: 3}
      - expr: account:gpumond_wasted_gpu_hours:increase1h
        eval_time: 1h
        exp_samples:
          - {labels: 'account:gpumond_wasted_gpu_hours:increase1h{account="x"}', value: 2}
          - {labels: 'account:gpumond_wasted_gpu_hours:increase1h{account="y"}', value: 1}
      - expr: user:gpumond_wasted_energy_joules:increase1h or account:gpumond_wasted_energy_joules:increase1h
        eval_time: 1h
        exp_samples:
          - {labels: 'user:gpumond_wasted_energy_joules:increase1h{user="u"}', value: 1800000}
          - {labels: 'account:gpumond_wasted_energy_joules:increase1h{account="x"}', value: 1800000}

  - name: only one node of each job gives names, first a and then b
    interval: 1m
    input_series:
      - *a
      - *b
      - *b_held
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="0",uuid="A0",job_id="7",user="u",account="x"}', values: 1x30}
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="1",uuid="A1",job_id="8"}', values: 1x30}
      - {series: 'gpumond_gpu_job_info{instance="b:9466",gpu="1",uuid="B1",job_id="8",user="v"}', values: 1x30}
    promql_expr_test:
      - expr: job:gpumond_owner:info
        eval_time: 1m
        exp_samples:
          - {labels: 'job:gpumond_owner:info{job_id="7",user="u",account="x"}', value: 1}
          - {labels: 'job:gpumond_owner:info{job_id="8",user="v"}', value: 1}

  - name: a hang and a fault have the partition, the fault even after the job has gone
    interval: 1m
    input_series:
      - *a
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="0",uuid="A0",job_id="7"}', values: 1x5 stale}
      - {series: 'gpumond_job_info{instance="a:9466",job_id="7",partition="train"}', values: 1x5 stale}
      - {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",kind="hang",role="affected",severity="critical",job_id="7"}', values: 1x5 stale}
      - {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",kind="gpu_fault",role="suspect",severity="critical",job_id="7"}', values: _x3 1x30}
    promql_expr_test:
      - expr: group by (alertname, partition) (ALERTS{audience="job"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="GpuJobHung",partition="train"}', value: 1}
          - {labels: '{alertname="GpuJobHitByFault",partition="train"}', value: 1}
      - expr: group by (alertname, partition) (ALERTS{audience="job"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="GpuJobHitByFault",partition="train"}', value: 1}
