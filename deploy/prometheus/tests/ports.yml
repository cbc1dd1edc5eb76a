rule_files: [../recording.yml, ../alerts.yml]
group_eval_order: [gpumond-jobs, gpumond-hardware, gpumond-inefficiency]

tests:
  - name: a port of b flaps under job 13, which spans nodes, and under job 14, which does not
    interval: 1m
    external_labels: {gpumond_docs: "https://example.org/gpumond"}
    input_series:
      - {series: 'gpumond_info{instance="a:9466",node="a"}', values: 1x20}
      - {series: 'gpumond_info{instance="b:9466",node="b"}', values: 1x20}
      - {series: 'gpumond_gpu_job_info{instance="a:9466",gpu="0",uuid="A0",job_id="13",user="u"}', values: 1x20}
      - {series: 'gpumond_gpu_job_info{instance="b:9466",gpu="0",uuid="B0",job_id="13",user="u"}', values: 1x20}
      - {series: 'gpumond_gpu_job_info{instance="b:9466",gpu="1",uuid="B1",job_id="14",user="v"}', values: 1x20}
      - {series: 'gpumond_finding{instance="a:9466",gpu="0",uuid="A0",job_id="13",kind="waiting",role="affected",severity="warning"}', values: 1x20}
      - {series: 'gpumond_finding_waiting_ratio{instance="a:9466",gpu="0",uuid="A0",job_id="13",kind="waiting",role="affected",severity="warning"}', values: 0.61x20}
      - {series: 'gpumond_finding{instance="b:9466",gpu="1",uuid="B1",job_id="14",kind="waiting",role="affected",severity="warning"}', values: 1x20}
      - {series: 'gpumond_port_fault{instance="a:9466",port="mlx5_0",cause="port_bounced",severity="info"}', values: 1x20}
      - {series: 'gpumond_port_fault{instance="b:9466",port="mlx5_3",cause="port_flapping",severity="warning"}', values: _x3 1x17}
      - {series: 'gpumond_port_recent_downs{instance="b:9466",port="mlx5_3"}', values: 0x2 4x17}
      - {series: 'gpumond_job_port_downs{instance="b:9466",port="mlx5_3",cause="port_flapping",job_id="13"}', values: _x3 4x17}
      - {series: 'gpumond_job_port_downs{instance="b:9466",port="mlx5_3",cause="port_flapping",job_id="14"}', values: _x3 4x17}
    alert_rule_test:
      - {eval_time: 2m, alertname: GpuNetworkFault}
      - eval_time: 10m
        alertname: GpuNetworkFault
        exp_alerts:
          - exp_labels: {instance: "b:9466", node: b, port: mlx5_3, severity: warning, audience: operators}
            exp_annotations:
              summary: "network_fault on mlx5_3 of b: port_flapping, went down 4 times, in job 13"
              description: An InfiniBand or RoCE port is down, flaps, runs slowly or makes errors, which holds up jobs that span nodes. `gpumond check` on the node has the details.
              runbook: https://example.org/gpumond/findings.md#network_fault
      - eval_time: 10m
        alertname: GpuJobWaits
        exp_alerts:
          - exp_labels: {job_id: "13", user: u, severity: warning, audience: job}
            exp_annotations:
              summary: Job 13 waits 60% of the time; mlx5_3 on b went down 4 times
              description: They read busy, but spend much of their time waiting. While the job runs, `gpumond why 13` shows where its ranks are.
              command: gpumond job 13
              runbook: &runbook https://example.org/gpumond/fleet.md#gpujobwaits
          - exp_labels: {job_id: "14", user: v, severity: warning, audience: job}
            exp_annotations:
              summary: The GPUs of job 14 wait on b, and no GPU is known to be the cause
              description: They read busy, but spend much of their time waiting. While the job runs, `gpumond why 14` shows where its ranks are.
              command: gpumond job 14
              runbook: *runbook
