# A rule may use those above it in its group. docs/fleet.md explains the thresholds.
groups:
  - name: gpumond-jobs
    rules:
      # Nodes that are not paused. topk, because an upgrade can leave two versions for a while.
      - record: node:gpumond_active:info
        expr: |
          topk by (cluster, instance) (1, gpumond_info)
          unless on (cluster, instance) gpumond_paused == 1

      - record: gpu:gpumond_finding:info
        expr: gpumond_finding * on (cluster, instance) group_left (node) node:gpumond_active:info

      # The time split, as shares that add up to 1. A sum of them counts GPUs.
      - record: gpu:gpumond_time:ratio_rate5m
        expr: |
          rate(gpumond_gpu_time_seconds_total[5m])
          / ignoring (state) group_left ()
          (sum without (state) (rate(gpumond_gpu_time_seconds_total[5m])) > 0)

      # One series for each job on each GPU. A launcher's pid means nothing on another node.
      - record: job_gpu:gpumond_held:info
        expr: |
          group by (cluster, instance, gpu, uuid, job_id, user, account) (
            gpumond_gpu_job_info{job_id!~"pid-.*"}
          )
          * on (cluster, instance) group_left (node) node:gpumond_active:info

      - record: job:gpumond_nodes:count
        expr: |
          count by (cluster, job_id) (
            group by (cluster, job_id, instance) (job_gpu:gpumond_held:info)
          )

      # No node can see that all of its GPUs wait for another node, or that a lone GPU does.
      # So for jobs that span nodes, the readings themselves are compared here.
      - record: job_gpu:gpumond_utilization:avg2m
        expr: |
          (job_gpu:gpumond_held:info and on (cluster, job_id) job:gpumond_nodes:count > 1)
          * on (cluster, instance, uuid) group_left ()
          max by (cluster, instance, uuid) (
            # One sample of a stalling GPU lies anywhere from 0 to 1, so the node's mean is better.
            avg_over_time(gpumond_gpu_utilization_window_ratio{stat="mean"}[1m])
            or ignoring (stat) avg_over_time(gpumond_gpu_utilization_ratio[2m])
          )

      - record: job_gpu:gpumond_power_share:avg2m
        expr: |
          (job_gpu:gpumond_held:info and job_gpu:gpumond_utilization:avg2m)
          * on (cluster, instance, uuid) group_left ()
          max by (cluster, instance, uuid) (
            avg_over_time(gpumond_gpu_power_watts[2m]) / (gpumond_gpu_power_limit_watts > 0)
          )

      - record: job_gpu:gpumond_memory_activity:avg2m
        expr: |
          (job_gpu:gpumond_held:info and job_gpu:gpumond_utilization:avg2m)
          * on (cluster, instance, uuid) group_left ()
          max by (cluster, instance, uuid) (avg_over_time(gpumond_gpu_memory_activity_ratio[2m]))

      # Reads busy, well below its limit, on far less power than the job's hardest worker or on
      # about the same as a peer that reads far less busy.
      - record: job_gpu:gpumond_waiting_power_share:avg2m
        expr: |
          (job_gpu:gpumond_power_share:avg2m < 0.7 and job_gpu:gpumond_utilization:avg2m >= 0.85)
          <= on (cluster, job_id) group_left ()
          max by (cluster, job_id) (
            1.2 * (job_gpu:gpumond_power_share:avg2m and job_gpu:gpumond_utilization:avg2m <= 0.65)
            or 0.75 * job_gpu:gpumond_power_share:avg2m
          )

      # Only where at least half of the job's GPUs wait.
      - record: job:gpumond_waiting_power_share:avg2m
        expr: |
          avg by (cluster, job_id) (job_gpu:gpumond_waiting_power_share:avg2m)
          and
          count by (cluster, job_id) (job_gpu:gpumond_waiting_power_share:avg2m)
          >= count by (cluster, job_id) (job_gpu:gpumond_held:info) / 2

      # The GPUs that a job waits for: those that their own node suspects, those that stall on
      # as much power as the waiting ones, and those that draw more and move more memory too.
      - record: job_gpu:gpumond_suspect:info
        expr: |
          group by (cluster, instance, node, gpu, uuid, job_id) (
            gpu:gpumond_finding:info{
              kind=~"power_util_mismatch|straggler|hang", role="suspect", severity!="info"
            }
            or
            (
              1.2 * (job_gpu:gpumond_power_share:avg2m and job_gpu:gpumond_utilization:avg2m <= 0.65)
              >= on (cluster, job_id) group_left () job:gpumond_waiting_power_share:avg2m
              or
              0.75 * job_gpu:gpumond_power_share:avg2m
              >= on (cluster, job_id) group_left () job:gpumond_waiting_power_share:avg2m
              unless
              job_gpu:gpumond_memory_activity:avg2m
              < on (cluster, job_id) group_left ()
              1.25 * avg by (cluster, job_id) (
                job_gpu:gpumond_memory_activity:avg2m and job_gpu:gpumond_waiting_power_share:avg2m
              )
            )
            # Its node has seen recurring pauses there, such as checkpoints. Those page nobody.
            unless on (cluster, instance, uuid, job_id)
            gpu:gpumond_finding:info{
              kind=~"power_util_mismatch|straggler", role="suspect", severity="info"
            }
          )

      # Some node finds a hang, and on every other the job's GPUs are idle. The value counts nodes.
      - record: job:gpumond_hung_nodes:count
        expr: |
          job:gpumond_nodes:count
          and on (cluster, job_id) gpu:gpumond_finding:info{kind="hang"}
          unless on (cluster, job_id) (
            job_gpu:gpumond_held:info
            unless on (cluster, instance, job_id) gpu:gpumond_finding:info{kind="hang"}
            unless on (cluster, instance, uuid) gpumond_gpu_state{state="idle"} == 1
          )

  # Each covers the last hour. For a week: sum_over_time(RULE[7d:1h]).
  - name: gpumond-waste
    interval: 1m
    rules:
      - record: job:gpumond_allocated_gpu_hours:increase1h
        expr: |
          sum by (cluster, job_id, user, account) (
            increase(gpumond_job_gpu_allocated_seconds_total[1h])
          ) / 3600

      # Not observed, and so counted neither as work nor as waste.
      - record: job:gpumond_unknown_gpu_hours:increase1h
        expr: |
          sum by (cluster, job_id, user, account) (
            increase(gpumond_job_gpu_unknown_seconds_total[1h])
          ) / 3600

      # Idle or waiting. Not a plain +, since either may be absent.
      - record: job:gpumond_wasted_gpu_hours:increase1h
        expr: |
          sum by (cluster, job_id, user, account) (
            increase(gpumond_job_gpu_idle_seconds_total[1h])
            or label_replace(increase(gpumond_job_gpu_waiting_seconds_total[1h]), "as", "waiting", "", "")
          ) / 3600

      - record: job:gpumond_energy_joules:increase1h
        expr: sum by (cluster, job_id, user, account) (increase(gpumond_job_energy_joules_total[1h]))

      # The energy in proportion to the wasted time: too high, as far as waste draws less than work.
      - record: job:gpumond_wasted_energy_joules:increase1h
        expr: |
          job:gpumond_energy_joules:increase1h
          * job:gpumond_wasted_gpu_hours:increase1h
          / (job:gpumond_allocated_gpu_hours:increase1h > 0)

      - record: user:gpumond_wasted_gpu_hours:increase1h
        expr: sum by (cluster, user) (job:gpumond_wasted_gpu_hours:increase1h)

      - record: user:gpumond_wasted_energy_joules:increase1h
        expr: sum by (cluster, user) (job:gpumond_wasted_energy_joules:increase1h)

      - record: account:gpumond_wasted_gpu_hours:increase1h
        expr: sum by (cluster, account) (job:gpumond_wasted_gpu_hours:increase1h)

      - record: account:gpumond_wasted_energy_joules:increase1h
        expr: sum by (cluster, account) (job:gpumond_wasted_energy_joules:increase1h)
