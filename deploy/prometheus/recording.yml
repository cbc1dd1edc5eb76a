# A rule may use those above it in its group. docs/across-nodes.md explains the comparison.
# Each number in it is the detector's, and is followed by its name there.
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

      # A launcher's pid means nothing on another node, and on gpumond 0.1 only the id shows one.
      - record: job_node:gpumond_gpus:count
        expr: |
          count by (cluster, instance, job_id, user, account) (gpumond_gpu_job_info{job_id!~"pid-.*"})
          and on (cluster, instance) node:gpumond_active:info

      - record: job:gpumond_owner:info
        expr: |
          topk by (cluster, job_id) (
            1, group by (cluster, job_id, user, account) (job_node:gpumond_gpus:count)
          )

      - record: job:gpumond_nodes:count
        expr: count by (cluster, job_id) (job_node:gpumond_gpus:count)

      # Of jobs that span nodes. GPUs that cannot be compared count, so that they cause no verdict.
      - record: job:gpumond_gpus:count
        expr: |
          sum by (cluster, job_id) (job_node:gpumond_gpus:count) and job:gpumond_nodes:count > 1

      # What the nodes say of the jobs whose GPUs differ. The later rules read only these few.
      - record: job_gpu:gpumond_peer:value
        expr: |
          label_replace(
            {__name__=~"gpumond_peer_(busy_ratio|power_watts|memory_activity_ratio|clock_hertz|most_waiting_ratio|floor_watts|paused_ratio)"}
            and on (cluster, job_id) (
              job:gpumond_gpus:count
              and (
                max by (cluster, job_id) (gpumond_peer_busy_ratio)
                - min by (cluster, job_id) (gpumond_peer_busy_ratio) >= 0.15  # waiting_share / 2
                or
                min by (cluster, job_id) (gpumond_peer_power_watts)
                / max by (cluster, job_id) (gpumond_peer_power_watts) < 0.85  # 1 - peer_spread
                or
                min by (cluster, job_id) (gpumond_peer_clock_hertz)
                / max by (cluster, job_id) (gpumond_peer_clock_hertz) < 0.7  # SLOW_CLOCK
              )
            ),
            "of", "$1", "__name__", "gpumond_peer_(.*)_[a-z]+"
          )

      - record: job_gpu:gpumond_may_wait:watts
        expr: |
          job_gpu:gpumond_peer:value{of="power"}
          and ignoring (of) job_gpu:gpumond_peer:value{of="most_waiting"}

      # The typical waiter: the mean of the lighter half of those that may wait.
      - record: job:gpumond_waiter:value
        expr: |
          avg by (cluster, job_id, model, of) (
            job_gpu:gpumond_peer:value
            and ignoring (of)
            job_gpu:gpumond_may_wait:watts
            <= on (cluster, job_id, model) group_left ()
            quantile by (cluster, job_id, model) (1 / 2, job_gpu:gpumond_may_wait:watts)
          )

      # Only where half of the job's GPUs are like that waiter, so that no suspects outnumber them.
      # Each of its values as a multiple of the GPU's own.
      - record: job_gpu:gpumond_waiter:ratio
        expr: |
          job:gpumond_waiter:value{of=~"power|memory_activity|clock"}
          / on (cluster, job_id, model, of) group_right () job_gpu:gpumond_peer:value
          and on (cluster, job_id, model)
          count by (cluster, job_id, model) (
            0.85 * job_gpu:gpumond_may_wait:watts  # 1 - peer_spread
            <= on (cluster, job_id, model) group_left () job:gpumond_waiter:value{of="power"}
          )
          >= on (cluster, job_id) group_left () job:gpumond_gpus:count / 2

      # The waiter's work over this GPU's. It is less if it draws less above the floor, and moves
      # less memory. A slowed GPU takes longer over the same work.
      - record: job_gpu:gpumond_waiter_work:ratio
        expr: |
          avg without (of) (
            (
              clamp_min(
                job:gpumond_waiter:value{of="power"}
                - ignoring (of) job:gpumond_waiter:value{of="floor"}, 0
              )
              / on (cluster, job_id, model) group_right () (
                job_gpu:gpumond_peer:value{of="power"}
                - on (cluster, job_id, model) group_left () job:gpumond_waiter:value{of="floor"} > 0
              )
              or
              job_gpu:gpumond_waiter:ratio{of="memory_activity"}
              and job_gpu:gpumond_peer:value{of="memory_activity"} >= 0.05  # TELLING_MEMORY
            )
            and ignoring (of) job_gpu:gpumond_waiter:ratio{of="power"} < 0.85  # 1 - peer_spread
          )
          or
          job_gpu:gpumond_waiter:ratio{of="memory_activity"}
          / ignoring (of) (
            job_gpu:gpumond_waiter:ratio{of="clock"} > 1 / 0.7  # SLOW_CLOCK
          )
          and ignoring (of) job_gpu:gpumond_peer:value{of="busy"} >= 0.85  # BUSY
          or
          group without (of) (job_gpu:gpumond_waiter:ratio{of="power"})

      # The share of its time that the waiter waits, if it waits for this GPU: its busy time less
      # pauses, less the time that its work takes.
      - record: job_gpu:gpumond_behind:ratio
        expr: |
          min without (of) (
            job:gpumond_waiter:value{of="busy"} - ignoring (of) job:gpumond_waiter:value{of="paused"}
            - on (cluster, job_id, model) group_right ()
            job_gpu:gpumond_peer:value{of="busy"} * ignoring (of) job_gpu:gpumond_waiter_work:ratio
            or
            job:gpumond_waiter:value{of="most_waiting"}
            * on (cluster, job_id, model) group_right ()
            (job_gpu:gpumond_waiter:ratio{of="power"} >= bool 0)
          )
          >= 0.15  # waiting_share / 2
          # A lower clock explains a lower power.
          unless ignoring (of) job_gpu:gpumond_waiter:ratio{of="clock"} < 0.85  # LOWER_CLOCK
          # A GPU at rest may have finished, so that only plain spinning is waiting for it.
          unless ignoring (of) (
            job_gpu:gpumond_peer:value{of="busy"} <= 0.02  # IDLE
            unless on (cluster, job_id) (
              job_gpu:gpumond_may_wait:watts
              and on (cluster, instance, uuid) gpumond_gpu_waiting_ratio >= 0.85  # BUSY
            )
          )

      # A suspect is named at one share and kept on half of it. Means of a stall are noisy, so signs
      # that the two are not in step end a verdict only when they are twice as clear.
      - record: job_gpu:gpumond_waited_for:ratio
        expr: |
          (
            job_gpu:gpumond_behind:ratio >= 0.3  # waiting_share
            unless ignoring (of) job_gpu:gpumond_waiter:ratio{of="power"} > 1.15  # 1 + peer_spread
            unless ignoring (of) (
              job_gpu:gpumond_waiter:ratio{of="memory_activity"} > 1.5  # OTHER_WORK
              and on (cluster, job_id, model)
              job:gpumond_waiter:value{of="memory_activity"} > 0.01  # SILENT_MEMORY
            )
            # One that itself waits for the worst is no suspect.
            unless
            job_gpu:gpumond_behind:ratio + 0.15  # waiting_share / 2
            < on (cluster, job_id) group_left () max by (cluster, job_id) (job_gpu:gpumond_behind:ratio)
          )
          or
          job_gpu:gpumond_behind:ratio and job_gpu:gpumond_waited_for:ratio
          unless ignoring (of) job_gpu:gpumond_waiter:ratio{of="power"} > 1.3  # 1 + 2 * peer_spread

      # Pauses recur on half of the job's GPUs, and the rest are what they wait for.
      - record: job:gpumond_recurring_pauses:ratio
        expr: |
          (
            avg by (cluster, job_id) (gpumond_peer_recurring_pauses_ratio) >= 0.3  # waiting_share
            or
            avg by (cluster, job_id) (gpumond_peer_recurring_pauses_ratio)
            and job:gpumond_recurring_pauses:ratio
          )
          and
          count by (cluster, job_id) (gpumond_peer_recurring_pauses_ratio) >= job:gpumond_gpus:count / 2

      # The GPUs of jobs in which some node finds a hang or a suspect.
      - record: job_gpu:gpumond_troubled:info
        expr: |
          group by (cluster, instance, gpu, uuid, job_id) (
            gpumond_gpu_job_info
            and on (cluster, job_id) (
              job:gpumond_nodes:count
              and on (cluster, job_id)
              gpu:gpumond_finding:info{kind=~"power_util_mismatch|straggler|hang"}
            )
          )
          and on (cluster, instance) node:gpumond_active:info

      - record: job_gpu:gpumond_resting:info
        expr: |
          job_gpu:gpumond_troubled:info
          and on (cluster, instance, uuid) gpumond_gpu_state{state="idle"} == 1

      # Some node finds a hang, and on every other the job's GPUs are idle. The value counts nodes.
      - record: job:gpumond_hung_nodes:count
        expr: |
          job:gpumond_nodes:count
          and on (cluster, job_id) gpu:gpumond_finding:info{kind="hang"}
          unless on (cluster, job_id) (
            job_gpu:gpumond_troubled:info
            unless on (cluster, instance, job_id) gpu:gpumond_finding:info{kind="hang"}
            unless job_gpu:gpumond_resting:info
          )

      # Of a hung job that spans nodes: the GPUs that spin, and those that rest or do not answer.
      - record: job_gpu:gpumond_standstill:info
        expr: |
          label_replace(
            job_gpu:gpumond_troubled:info
            and on (cluster, instance, uuid) gpumond_gpu_state{state="waiting"} == 1,
            "mode", "spinning", "", ""
          )
          and on (cluster, job_id) job:gpumond_hung_nodes:count > 1
          or ignoring (mode)
          label_replace(
            job_gpu:gpumond_troubled:info
            # Without those that their node leaves out of its hang, as never used.
            unless (
              job_gpu:gpumond_troubled:info
              and on (cluster, instance, job_id) gpu:gpumond_finding:info{kind="hang"}
              unless on (cluster, instance, uuid, job_id) gpu:gpumond_finding:info{kind="hang"}
            ),
            "mode", "silent", "", ""
          )
          and on (cluster, job_id) job:gpumond_hung_nodes:count > 1

      # Every suspect with its kind, cause and severity. Of two for one GPU, the first is taken.
      - record: job_gpu:gpumond_verdict:info
        expr: |
          group by (cluster, instance, gpu, uuid, job_id, kind, cause, severity) (
            # In a hang, the odd ones out: the silent, unless they outnumber those that spin.
            label_replace(label_replace(
              job_gpu:gpumond_standstill:info{mode="silent"}
              and on (cluster, job_id)
              count by (cluster, job_id) (job_gpu:gpumond_standstill:info{mode="silent"})
              <= count by (cluster, job_id) (job_gpu:gpumond_standstill:info{mode="spinning"})
              or
              job_gpu:gpumond_standstill:info{mode="spinning"}
              and on (cluster, job_id)
              count by (cluster, job_id) (job_gpu:gpumond_standstill:info{mode="silent"})
              > count by (cluster, job_id) (job_gpu:gpumond_standstill:info{mode="spinning"}),
              "kind", "hang", "", ""), "severity", "critical", "", "")
            or on (cluster, instance, uuid, job_id) (
              (
                # A node's own suspects. gpumond 0.1 gives no cause.
                (
                  gpumond_finding_start_timestamp_seconds{
                    kind=~"power_util_mismatch|straggler", role="suspect"
                  }
                  unless gpumond_finding_end_timestamp_seconds
                  and on (cluster, instance, uuid, job_id, kind, role, severity) gpu:gpumond_finding:info
                  or on (cluster, instance, uuid, job_id)
                  gpu:gpumond_finding:info{kind=~"power_util_mismatch|straggler|hang", role="suspect"}
                )
                # Where most of the job rests, a GPU that rests is not the odd one out.
                unless on (cluster, instance, uuid, job_id) (
                  job_gpu:gpumond_resting:info
                  and on (cluster, job_id)
                  count by (cluster, job_id) (job_gpu:gpumond_resting:info) > job:gpumond_gpus:count / 2
                )
                or on (cluster, instance, uuid, job_id)
                label_replace(label_replace(label_replace(
                  gpumond_peer_busy_ratio
                  and on (cluster, job_id) job:gpumond_recurring_pauses:ratio
                  unless gpumond_peer_recurring_pauses_ratio,
                  "cause", "pauses", "", ""), "kind", "power_util_mismatch", "", ""),
                  "severity", "info", "", "")
                or on (cluster, instance, uuid, job_id)
                label_replace(label_replace(label_replace(
                  label_replace(
                    job_gpu:gpumond_waited_for:ratio
                    and on (cluster, instance, uuid)
                    gpu:gpumond_finding:info{kind="nvlink_degraded", role="suspect", severity!="info"},
                    "cause", "link", "", "")
                  or ignoring (cause) label_replace(
                    job_gpu:gpumond_waited_for:ratio
                    and ignoring (of)
                    job:gpumond_waiter:value{of="busy"}
                    - on (cluster, job_id, model) group_right () job_gpu:gpumond_peer:value{of="busy"}
                    >= 0.2,  # STALL_GAP
                    "cause", "host_stall", "", "")
                  or ignoring (cause) label_replace(
                    job_gpu:gpumond_waited_for:ratio
                    and on (cluster, instance, uuid) (
                      job_gpu:gpumond_waiter:ratio{of="clock"} > 1 / 0.7  # SLOW_CLOCK
                      or gpu:gpumond_finding:info{kind="throttled", severity!="info"}
                    ),
                    "cause", "slowed", "", "")
                  or ignoring (cause)
                  label_replace(job_gpu:gpumond_waited_for:ratio, "cause", "more_work", "", ""),
                  "kind", "straggler", "", ""), "kind", "power_util_mismatch", "cause", "host_stall"),
                  "severity", "warning", "", "")
              )
              unless on (cluster, job_id) job:gpumond_hung_nodes:count > 1
            )
          )

      # The same, with the node's name and the job's owner.
      - record: job_gpu:gpumond_holdup:info
        expr: |
          (
            job_gpu:gpumond_verdict:info
            * on (cluster, job_id) group_left (user, account) job:gpumond_owner:info
            or ignoring (user, account) job_gpu:gpumond_verdict:info
          )
          * on (cluster, instance) group_left (node) node:gpumond_active:info

      # The GPUs that a job waits for. Recurring pauses, such as checkpoints, page nobody.
      - record: job_gpu:gpumond_suspect:info
        expr: |
          group by (cluster, instance, node, gpu, uuid, job_id) (
            job_gpu:gpumond_holdup:info{severity!="info"}
          )

  - name: gpumond-time
    interval: 1m
    rules:
      # The time split, as shares that add up to 1. A sum of them counts GPUs.
      - record: gpu:gpumond_time:ratio_rate5m
        expr: |
          rate(gpumond_gpu_time_seconds_total[5m])
          / ignoring (state) group_left ()
          (sum without (state) (rate(gpumond_gpu_time_seconds_total[5m])) > 0)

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
