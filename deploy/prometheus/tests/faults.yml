rule_files: [../recording.yml, ../alerts.yml]
group_eval_order: [gpumond-jobs, gpumond-hardware, gpumond-inefficiency]

tests:
  - name: a fault at minute 5 ends job 7 and hides the serial number, and job 8 then gets the GPU
    interval: 1m
    external_labels: &site {gpumond_docs: "https://example.org/gpumond"}
    input_series:
      - {series: 'gpumond_info{instance="a:9466",node="a"}', values: 1x70}
      - {series: 'gpumond_gpu_info{instance="a:9466",gpu="3",uuid="A3",pci_bus_id="00000000:3B:00.0"}', values: 1x70}
      - {series: 'gpumond_gpu_serial_info{instance="a:9466",gpu="3",uuid="A3",serial="165"}', values: 1x4 stale}
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="3",uuid="A3",job_id="7",user="u",account="x"}', values: 1x4 stale}
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="3",uuid="A3",job_id="8",user="v"}', values: _x6 1x64}
      - {series: 'gpumond_finding{instance="a:9466",gpu="3",uuid="A3",kind="gpu_fault",role="suspect",severity="critical",job_id="7"}', values: _x5 1x65}
    alert_rule_test:
      - {eval_time: 4m, alertname: GpuJobHitByFault}
      - eval_time: 5m
        alertname: GpuJobHitByFault
        exp_alerts: &job_7
          - exp_labels: {job_id: "7", user: u, account: x, severity: critical, audience: job}
            exp_annotations:
              description: &resubmit This is not the fault of your program, and the operators have their own alert. Unless the job still makes progress, resubmit it from its last good checkpoint.
              runbook: &runbook https://example.org/gpumond/fleet.md#gpujobhitbyfault
              summary: Job 7 was hit by a hardware fault on GPU 3 of a
              command: "gpumond job 7"
      - {eval_time: 64m, alertname: GpuJobHitByFault, exp_alerts: *job_7}
      - {eval_time: 66m, alertname: GpuJobHitByFault}
      - eval_time: 66m
        alertname: GpuFault
        exp_alerts:
          - exp_labels: {instance: "a:9466", node: a, gpu: "3", uuid: A3, kind: gpu_fault, severity: critical, audience: operators}
            exp_annotations:
              summary: gpu_fault on GPU 3 of a, in job 7
              description: "The GPU is lost, does not answer, needs a reset or has no fabric. Drain the node. Serial number: 165. PCI address: 00000000:3B:00.0."
              runbook: https://example.org/gpumond/findings.md#gpu_fault

  - name: with no names, a shared GPU fails under 1 and 2 before 3 comes; XID 94 ends pid-4, and XID 92 spares 5
    interval: 1m
    external_labels: *site
    input_series:
      - {series: 'gpumond_info{instance="a:9466",node="a"}', values: 1x30}
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="0",uuid="A0",job_id="1"}', values: 1x5 stale}
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="0",uuid="A0",job_id="2"}', values: 1x30}
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="0",uuid="A0",job_id="3"}', values: _x9 1x21}
      - {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",kind="gpu_fault",role="suspect",severity="critical"}', values: _x5 1x25}
      - {series: 'gpumond_finding{instance="a:9466",gpu="1",uuid="A1",kind="gpu_fault",role="suspect",severity="warning",job_id="pid-4"}', values: _x5 1x25}
      - {series: 'gpumond_finding_start_timestamp_seconds{instance="a:9466",gpu="1",uuid="A1",kind="gpu_fault",role="suspect",severity="warning",job_id="pid-4",cause="ecc",xid="94"}', values: _x5 1x25}
      - {series: 'gpumond_finding{instance="a:9466",gpu="2",uuid="A2",kind="gpu_fault",role="suspect",severity="warning",job_id="5"}', values: _x5 1x25}
      - {series: 'gpumond_finding_start_timestamp_seconds{instance="a:9466",gpu="2",uuid="A2",kind="gpu_fault",role="suspect",severity="warning",job_id="5",cause="xid",xid="92"}', values: _x5 1x25}
    alert_rule_test:
      - eval_time: 15m
        alertname: GpuJobHitByFault
        exp_alerts:
          - exp_labels: {job_id: "1", severity: critical, audience: job}
            exp_annotations:
              description: *resubmit
              runbook: *runbook
              summary: Job 1 was hit by a hardware fault on GPU 0 of a
              command: "gpumond job 1"
          - exp_labels: {job_id: "2", severity: critical, audience: job}
            exp_annotations:
              description: *resubmit
              runbook: *runbook
              summary: Job 2 was hit by a hardware fault on GPU 0 of a
              command: "gpumond job 2"
          - exp_labels: {job_id: pid-4, node: a, severity: critical, audience: job}
            exp_annotations:
              description: *resubmit
              runbook: *runbook
              summary: Job pid-4 was hit by a hardware fault on GPU 1 of a
              command: "gpumond status --job pid-4  # on a"
