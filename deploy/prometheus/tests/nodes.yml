# promtool test rules deploy/prometheus/tests/*.yml
rule_files: [../recording.yml, ../alerts.yml]
group_eval_order: [gpumond-jobs, gpumond-waste, gpumond-hardware, gpumond-inefficiency, gpumond-hangs, gpumond-itself]

tests:
  - name: findings on a GPU that two jobs share, from minute 5 until a pause at minute 20
    interval: 1m
    external_labels: &site {gpumond_docs: "https://example.org/gpumond"}
    input_series:
      - {series: 'gpumond_info{instance="a:9466",node="a",version="1"}', values: 1x30}
      - {series: 'gpumond_info{instance="a:9466",node="a",version="2"}', values: 1x30}
      - {series: 'gpumond_paused{instance="a:9466"}', values: 0x19 1x10}
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="0",uuid="A0",job_id="7"}', values: 1x30}
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="0",uuid="A0",job_id="8",gpu_instance="1"}', values: 1x30}
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="0",uuid="A0",job_id="8",gpu_instance="2"}', values: 1x30}
      - {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",kind="gpu_fault",role="suspect",severity="critical",job_id="7"}', values: _x5 1x25}
      - {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",kind="gpu_fault",role="suspect",severity="critical",job_id="8"}', values: _x5 1x25}
      - {series: 'gpumond_finding{instance="a:9466",gpu="1",uuid="A1",kind="gpu_fault",role="suspect",severity="warning"}', values: _x5 1x25}
      - {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",kind="nvlink_degraded",role="suspect",severity="warning"}', values: _x5 1x25}
      - {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",kind="throttled",role="suspect",severity="warning"}', values: _x5 1x25}
      - {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",kind="sensor_fault",role="suspect",severity="warning"}', values: _x5 1x25}
      - {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",kind="stray_process",role="suspect",severity="warning"}', values: _x5 1x25}
    alert_rule_test:
      - {eval_time: 4m, alertname: GpuFault}
      - {eval_time: 4m, alertname: GpuErrors}
      - {eval_time: 5m, alertname: GpuNvlinkDegraded}
      - {eval_time: 9m, alertname: GpuThrottled}
      - {eval_time: 9m, alertname: GpuSensorFault}
      - {eval_time: 9m, alertname: GpuStrayProcess}
      - eval_time: 5m
        alertname: GpuFault
        exp_alerts:
          - exp_labels: {instance: "a:9466", node: a, gpu: "0", uuid: A0, kind: gpu_fault, severity: critical, audience: operators}
            exp_annotations:
              summary: gpu_fault on GPU 0 of a, in job 7 8
              description: The GPU is lost, does not answer, needs a reset or has no fabric. Drain the node.
              runbook: https://example.org/gpumond/findings.md#gpu_fault
      - eval_time: 5m
        alertname: GpuErrors
        exp_alerts:
          - exp_labels: {instance: "a:9466", node: a, gpu: "1", uuid: A1, kind: gpu_fault, severity: warning, audience: operators}
            exp_annotations:
              summary: gpu_fault on GPU 1 of a, in no job
              description: The GPU still works, but has reported a hardware error.
              runbook: https://example.org/gpumond/findings.md#gpu_fault
      - eval_time: 6m
        alertname: GpuNvlinkDegraded
        exp_alerts:
          - exp_labels: {instance: "a:9466", node: a, gpu: "0", uuid: A0, kind: nvlink_degraded, severity: warning, audience: operators}
            exp_annotations:
              summary: nvlink_degraded on GPU 0 of a, in job 7 8
              description: A link is down or missing, or its errors climb.
              runbook: https://example.org/gpumond/findings.md#nvlink_degraded
      - eval_time: 10m
        alertname: GpuThrottled
        exp_alerts:
          - exp_labels: {instance: "a:9466", node: a, gpu: "0", uuid: A0, kind: throttled, severity: warning, audience: operators}
            exp_annotations:
              summary: throttled on GPU 0 of a, in job 7 8
              description: Heat, a power brake or a wrong power limit slows the GPU, or will under load.
              runbook: https://example.org/gpumond/findings.md#throttled
      - eval_time: 10m
        alertname: GpuSensorFault
        exp_alerts:
          - exp_labels: {instance: "a:9466", node: a, gpu: "0", uuid: A0, kind: sensor_fault, severity: warning, audience: operators}
            exp_annotations:
              summary: sensor_fault on GPU 0 of a, in job 7 8
              description: The GPU keeps giving a reading that cannot be true.
              runbook: https://example.org/gpumond/findings.md#sensor_fault
      - eval_time: 10m
        alertname: GpuStrayProcess
        exp_alerts:
          - exp_labels: {instance: "a:9466", node: a, gpu: "0", uuid: A0, kind: stray_process, severity: warning, audience: operators}
            exp_annotations:
              summary: stray_process on GPU 0 of a, in job 7 8
              description: A process uses a GPU that its job does not hold, or memory is held by none.
              runbook: https://example.org/gpumond/findings.md#stray_process
      - {eval_time: 20m, alertname: GpuFault}
      - {eval_time: 20m, alertname: GpuErrors}
      - {eval_time: 20m, alertname: GpuThrottled}

  - name: the one target appears at minute 10 and stops answering at minute 20
    interval: 1m
    external_labels: *site
    input_series:
      - {series: 'up{job="gpumond",instance="a:9466"}', values: _x10 1x9 0x10}
      - {series: 'up{job="node",instance="a:9100"}', values: 0x30}
    alert_rule_test:
      - eval_time: 9m
        alertname: GpumondMissing
        exp_alerts:
          - exp_labels: {job: gpumond, severity: warning, audience: operators}
            exp_annotations:
              summary: No node, GPU or job is watched, because Prometheus has no gpumond target
              runbook: https://example.org/gpumond/fleet.md#gpumondmissing
      - {eval_time: 10m, alertname: GpumondMissing}
      - {eval_time: 24m, alertname: GpumondDown}
      - eval_time: 25m
        alertname: GpumondDown
        exp_alerts:
          - exp_labels: {job: gpumond, instance: "a:9466", node: a, severity: warning, audience: operators}
            exp_annotations:
              summary: No GPU or job on a is watched, because gpumond does not answer
              runbook: https://example.org/gpumond/fleet.md#gpumonddown

  - name: no driver, which is no news during the first 10 minutes' pause
    interval: 1m
    external_labels: *site
    input_series:
      - {series: 'gpumond_info{instance="a:9466",node="a"}', values: 1x30}
      - {series: 'gpumond_paused{instance="a:9466"}', values: 1x9 0x20}
      - {series: 'gpumond_nvml_up{instance="a:9466"}', values: 0x30}
      - {series: 'gpumond_gpu_up{instance="a:9466",gpu="0",uuid="A0"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: GpumondDriverDown}
      - {eval_time: 9m, alertname: GpumondReadingsStale}
      - eval_time: 15m
        alertname: GpumondDriverDown
        exp_alerts:
          - exp_labels: {instance: "a:9466", node: a, severity: critical, audience: operators}
            exp_annotations:
              summary: No GPU or job on a is watched, because the driver does not answer
              runbook: https://example.org/gpumond/fleet.md#gpumonddriverdown
      - {eval_time: 20m, alertname: GpumondReadingsStale}

  - name: The kubelet restarts, and the API server stays away
    interval: 1m
    external_labels: *site
    input_series:
      - {series: 'gpumond_info{instance="a:9466",node="a"}', values: 1x30}
      - {series: 'gpumond_scheduler_up{instance="a:9466",part="kubelet"}', values: 1 0x2 1x26}
      - {series: 'gpumond_scheduler_up{instance="a:9466",part="api_server"}', values: 1x9 0x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: GpumondSchedulerDown}
      - eval_time: 16m
        alertname: GpumondSchedulerDown
        exp_alerts:
          - exp_labels: {instance: "a:9466", node: a, part: api_server, severity: warning, audience: operators}
            exp_annotations:
              summary: Workloads on a may go unseen, because the API server does not answer gpumond
              runbook: https://example.org/gpumond/fleet.md#gpumondschedulerdown

  - name: The daemon's pod is made again, after a fault has ended a workload
    interval: 1m
    input_series:
      - {series: 'gpumond_info{instance="old",node="a"}', values: 1x9 stale}
      - {series: 'gpumond_info{instance="new",node="a"}', values: _x10 1x9}
      - {series: 'gpumond_gpu_job_info{instance="old",uuid="A0",job_id="lab/train",account="lab"}', values: 1x3 stale}
      - {series: 'gpumond_finding{instance="old",uuid="A0",job_id="lab/train",kind="gpu_fault",severity="critical"}', values: _x2 1x7 stale}
      - {series: 'gpumond_finding{instance="new",uuid="A0",job_id="lab/train",kind="gpu_fault",severity="critical"}', values: _x10 1x9}
      - {series: 'gpumond_gpu_time_seconds_total{instance="old",uuid="A0",state="idle"}', values: 0+60x9 stale}
      - {series: 'gpumond_gpu_time_seconds_total{instance="new",uuid="A0",state="idle"}', values: _x10 0+60x9}
    promql_expr_test:
      - {eval_time: 12m, expr: "sum(gpu:gpumond_time:ratio_rate5m)", exp_samples: [{labels: "{}", value: 1}]}
      - eval_time: 15m
        expr: count by (namespace) (ALERTS{alertname="GpuJobHitByFault"})
        exp_samples: [{labels: '{namespace="lab"}', value: 1}]

  - name: GPU 0's readings stand still; GPU 1 is read only hourly; GPU 2 has its own alert
    interval: 1m
    external_labels: *site
    input_series:
      - {series: 'gpumond_info{instance="a:9466",node="a"}', values: 1x30}
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="0",uuid="A0",job_id="7"}', values: 1x30}
      - {series: 'gpumond_gpu_last_read_timestamp_seconds{instance="a:9466",gpu="0",uuid="A0"}', values: 0+60x10 600x19}
      - {series: 'gpumond_gpu_interval_seconds{instance="a:9466",gpu="0",uuid="A0"}', values: 2x30}
      - {series: 'gpumond_gpu_last_read_timestamp_seconds{instance="a:9466",gpu="1",uuid="A1"}', values: 0x30}
      - {series: 'gpumond_gpu_interval_seconds{instance="a:9466",gpu="1",uuid="A1"}', values: 3600x30}
      - {series: 'gpumond_gpu_up{instance="a:9466",gpu="2",uuid="A2"}', values: 0x30}
      - {series: 'gpumond_finding{instance="a:9466",gpu="2",uuid="A2",kind="gpu_fault",role="suspect",severity="critical"}', values: 1x30}
    alert_rule_test:
      - {eval_time: 15m, alertname: GpumondReadingsStale}
      - eval_time: 20m
        alertname: GpumondReadingsStale
        exp_alerts:
          - exp_labels: {instance: "a:9466", node: a, gpu: "0", uuid: A0, severity: warning, audience: operators}
            exp_annotations:
              summary: No fresh readings from GPU 0 of a, in job 7
              runbook: https://example.org/gpumond/fleet.md#gpumondreadingsstale

  - name: a reload is refused at minute 5, and another succeeds at minute 15
    interval: 1m
    external_labels: *site
    input_series:
      - {series: 'gpumond_info{instance="a:9466",node="a"}', values: 1x30}
      - {series: 'gpumond_config_last_reload_successful{instance="a:9466"}', values: 1x4 0x9 1x15}
      - {series: 'gpumond_state_lost{instance="a:9466"}', values: 0x4 1x25}
    alert_rule_test:
      - {eval_time: 9m, alertname: GpumondReloadRefused}
      - eval_time: 11m
        alertname: GpumondReloadRefused
        exp_alerts:
          - exp_labels: {instance: "a:9466", node: a, severity: warning, audience: operators}
            exp_annotations:
              summary: gpumond on a refused its new configuration, and keeps the old one
              runbook: https://example.org/gpumond/fleet.md#gpumondreloadrefused
      - {eval_time: 16m, alertname: GpumondReloadRefused}
      - {eval_time: 3m, alertname: GpumondStateLost}
      - eval_time: 11m
        alertname: GpumondStateLost
        exp_alerts:
          - exp_labels: {instance: "a:9466", node: a, severity: warning, audience: operators}
            exp_annotations:
              summary: gpumond on a could not read its state file, so earlier GPU faults are not known
              runbook: https://example.org/gpumond/fleet.md#gpumondstatelost

  - name: GPU 0 refuses XIDs from minute 5 to a pause at 20; 1 has no events, 2 is down, 3 is well
    interval: 1m
    external_labels: *site
    input_series:
      - {series: 'gpumond_info{instance="a:9466",node="a"}', values: 1x30}
      - {series: 'gpumond_paused{instance="a:9466"}', values: 0x19 1x10}
      - {series: 'gpumond_gpu_xids_watched{instance="a:9466",gpu="0",uuid="A0"}', values: 1x4 0x25}
      - {series: 'gpumond_gpu_xids_supported{instance="a:9466",gpu="0",uuid="A0"}', values: 1x30}
      - {series: 'gpumond_gpu_up{instance="a:9466",gpu="0",uuid="A0"}', values: 1x30}
      - {series: 'gpumond_gpu_xids_watched{instance="a:9466",gpu="1",uuid="A1"}', values: 0x30}
      - {series: 'gpumond_gpu_xids_supported{instance="a:9466",gpu="1",uuid="A1"}', values: 0x30}
      - {series: 'gpumond_gpu_up{instance="a:9466",gpu="1",uuid="A1"}', values: 1x30}
      - {series: 'gpumond_gpu_xids_watched{instance="a:9466",gpu="2",uuid="A2"}', values: 0x30}
      - {series: 'gpumond_gpu_xids_supported{instance="a:9466",gpu="2",uuid="A2"}', values: 1x30}
      - {series: 'gpumond_gpu_up{instance="a:9466",gpu="2",uuid="A2"}', values: 0x30}
      - {series: 'gpumond_gpu_xids_watched{instance="a:9466",gpu="3",uuid="A3"}', values: 1x30}
      - {series: 'gpumond_gpu_xids_supported{instance="a:9466",gpu="3",uuid="A3"}', values: 1x30}
      - {series: 'gpumond_gpu_up{instance="a:9466",gpu="3",uuid="A3"}', values: 1x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: GpumondXidsUnwatched}
      - eval_time: 11m
        alertname: GpumondXidsUnwatched
        exp_alerts:
          - exp_labels: {instance: "a:9466", node: a, gpu: "0", uuid: A0, severity: warning, audience: operators}
            exp_annotations:
              summary: XIDs of GPU 0 of a are not watched
              runbook: https://example.org/gpumond/fleet.md#gpumondxidsunwatched
      - {eval_time: 22m, alertname: GpumondXidsUnwatched}

  - name: one check fails from minute 5 to minute 10
    interval: 1m
    external_labels: *site
    input_series:
      - {series: 'gpumond_info{instance="a:9466",node="a"}', values: 1x30}
      - {series: 'gpumond_check_failures_total{instance="a:9466",check="hang"}', values: 0x4 6+6x5 36x20}
      - {series: 'gpumond_check_failures_total{instance="a:9466",check="xid"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 4m, alertname: GpumondCheckFailing}
      - eval_time: 8m
        alertname: GpumondCheckFailing
        exp_alerts:
          - exp_labels: {instance: "a:9466", node: a, check: hang, severity: warning, audience: operators}
            exp_annotations:
              summary: The check hang fails on a, so its findings are missing
              runbook: https://example.org/gpumond/fleet.md#gpumondcheckfailing
      - {eval_time: 25m, alertname: GpumondCheckFailing}

  - name: GPU 0 is busy half of the time; GPU 1's counters stand still
    interval: 1m
    external_labels: *site
    input_series:
      - {series: 'gpumond_gpu_time_seconds_total{instance="a",uuid="A0",state="working"}', values: 0+30x10}
      - {series: 'gpumond_gpu_time_seconds_total{instance="a",uuid="A0",state="idle"}', values: 0+30x10}
      - {series: 'gpumond_gpu_time_seconds_total{instance="a",uuid="A0",state="waiting"}', values: 0x10}
      - {series: 'gpumond_gpu_time_seconds_total{instance="a",uuid="A1",state="idle"}', values: 7x10}
    promql_expr_test:
      - expr: sum by (uuid, state) (gpu:gpumond_time:ratio_rate5m)
        eval_time: 10m
        exp_samples:
          - {labels: '{uuid="A0",state="working"}', value: 0.5}
          - {labels: '{uuid="A0",state="idle"}', value: 0.5}
          - {labels: '{uuid="A0",state="waiting"}', value: 0}
