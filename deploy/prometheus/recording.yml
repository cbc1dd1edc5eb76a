# Written by `gpumond rules`. After a change to a detect.* setting, run it again with the nodes'
# configuration, and reload Prometheus.
# A rule may use those above it in its group. docs/detection.md explains the comparison.
groups:
  - name: gpumond-jobs
    interval: 15s  # a hang's mail waits for this group
    rules:
      # Nodes that are not paused. topk, because an upgrade can leave two versions for a while.
      - record: node:gpumond_active:info
        expr: |
          topk by (cluster, instance) (1, gpumond_info)
          unless on (cluster, instance) gpumond_paused == 1

      - record: gpu:gpumond_finding:info
        expr: gpumond_finding * on (cluster, instance) group_left (node) node:gpumond_active:info

      # Unless Prometheus honours labels, `pod` is gpumond's own, and the holder is exported_pod.
      - record: gpu:gpumond_pod:info
        expr: |
          group by (cluster, instance, gpu, uuid, job_id, pod) (
            label_replace(gpumond_gpu_pod_info, "pod", "$1", "exported_pod", "(.+)")
          )

      # A launcher's pid means nothing on another node.
      - record: job_node:gpumond_gpus:count
        expr: |
          count by (cluster, instance, job_id, user, account) (gpumond_gpu_job_info{job_id!~"pid-[0-9]+"})
          and on (cluster, instance) node:gpumond_active:info

      # Where only some of the job's nodes give names, those are taken.
      - record: job:gpumond_owner:info
        expr: |
          topk by (cluster, job_id) (1,
            group by (cluster, job_id, user, account) (
              job_node:gpumond_gpus:count{account!=""}
              or on (cluster, job_id) job_node:gpumond_gpus:count{user!=""}
              or on (cluster, job_id) job_node:gpumond_gpus:count
            )
          )

      - record: job:gpumond_nodes:count
        expr: count by (cluster, job_id) (job_node:gpumond_gpus:count)

      # The faulty ports that each job depends on. The value is how often they went down.
      # A job on one node needs no port, unless that node has seen it use one.
      - record: job_port:gpumond_fault:downs
        expr: |
          (
            gpumond_job_port_downs and on (cluster, job_id) job:gpumond_nodes:count > 1
            or
            gpumond_job_port_downs and on (cluster, instance, job_id) (
              gpumond_finding_start_timestamp_seconds{cause="port"}
              unless gpumond_finding_end_timestamp_seconds{cause="port"}
            )
          )
          * on (cluster, instance) group_left (node) node:gpumond_active:info

      # Of jobs that span nodes. GPUs that cannot be compared count, so that they cause no verdict.
      - record: job:gpumond_gpus:count
        expr: |
          sum by (cluster, job_id) (job_node:gpumond_gpus:count) and job:gpumond_nodes:count > 1

      # The power limit of each busy GPU of those jobs. One with little to do lowers its own clock.
      - record: job_gpu:gpumond_busy_limit:watts
        expr: |
          group without () (
            gpumond_peer_busy_ratio >= 0.85
            and on (cluster, job_id) job:gpumond_gpus:count
          )
          * on (cluster, instance, uuid) group_left ()
          max by (cluster, instance, uuid) (gpumond_gpu_power_limit_watts)

      # The limit acts in bursts, so the mean power of a card that it holds back may be lower.
      - record: job_gpu:gpumond_at_limit:info
        expr: |
          group without () (
            gpumond_peer_power_watts / job_gpu:gpumond_busy_limit:watts >= 0.95
            or
            job_gpu:gpumond_busy_limit:watts
            and on (cluster, instance, uuid)
            avg_over_time(gpumond_gpu_clock_limited{reason="power_cap"}[120s]) >= 1 / 2
          )

      # Slow hardware: a card that is held back where the job's others of its model are not.
      - record: job_gpu:gpumond_slow:info
        expr: |
          group without () (
            # A lower clock, unless the card works at its power limit.
            gpumond_peer_clock_hertz
            / on (cluster, job_id, model) group_left ()
            max by (cluster, job_id, model) (gpumond_peer_clock_hertz) < 0.85
            and gpumond_peer_busy_ratio >= 0.85
            and on (cluster, job_id) job:gpumond_gpus:count
            unless job_gpu:gpumond_at_limit:info
            or
            # It works at a limit that is lower than the others'.
            job_gpu:gpumond_busy_limit:watts
            / on (cluster, job_id, model) group_left ()
            max by (cluster, job_id, model) (job_gpu:gpumond_busy_limit:watts) < 0.9
            and job_gpu:gpumond_at_limit:info
            or
            # Its node finds it throttled. A cap is judged above, since the whole job may share it.
            # A wrong limit and heat at rest are no sign that the GPU is slow now.
            job_gpu:gpumond_busy_limit:watts
            and on (cluster, instance, uuid) gpu:gpumond_finding:info{kind="throttled", severity!="info"}
            unless on (cluster, instance, uuid) (
              gpumond_finding_start_timestamp_seconds{cause=~"lowered_cap|power_limit|hot_idle"}
              unless gpumond_finding_end_timestamp_seconds{cause=~"lowered_cap|power_limit|hot_idle"}
            )
          )

      # What the nodes say of the jobs whose GPUs differ. The later rules read only these few.
      - record: job_gpu:gpumond_peer:value
        expr: |
          label_replace(
            {__name__=~"gpumond_peer_(busy_ratio|power_watts|memory_activity_ratio|clock_hertz|most_waiting_ratio|floor_watts|paused_ratio|waiting_ratio)"}
            and on (cluster, job_id) (
              job:gpumond_gpus:count
              and (
                max by (cluster, job_id) (gpumond_peer_busy_ratio)
                - min by (cluster, job_id) (gpumond_peer_busy_ratio) >= 0.15
                or
                min by (cluster, job_id) (gpumond_peer_power_watts)
                / max by (cluster, job_id) (gpumond_peer_power_watts) < 0.85
                or
                max by (cluster, job_id) (gpumond_peer_waiting_ratio)
                - min by (cluster, job_id) (gpumond_peer_waiting_ratio) >= 0.15
                or
                group by (cluster, job_id) (job_gpu:gpumond_slow:info)
              )
            ),
            "of", "$1", "__name__", "gpumond_peer_(.*)_[a-z]+"
          )

      # First by measurement: each GPU's waiting, less its pauses.
      - record: job_gpu:gpumond_measured:ratio
        expr: |
          clamp_min(
            job_gpu:gpumond_peer:value{of="waiting"}
            - ignoring (of) job_gpu:gpumond_peer:value{of="paused"}, 0
          )
          or max without (of) (job_gpu:gpumond_peer:value{of="waiting"})

      # Each as a share of the usual waiting: the mean of the half that waits more.
      - record: job_gpu:gpumond_measured_of_usual:ratio
        expr: |
          job_gpu:gpumond_measured:ratio
          / on (cluster, job_id) group_left ()
          avg by (cluster, job_id) (
            job_gpu:gpumond_measured:ratio > 0
            >= on (cluster, job_id) group_left ()
            quantile by (cluster, job_id) (1 / 2, job_gpu:gpumond_measured:ratio)
          )

      # The waiters. A suspect must wait clearly more before it counts as one of them again.
      - record: job_gpu:gpumond_measured_waiter:ratio
        expr: |
          job_gpu:gpumond_measured:ratio
          and job_gpu:gpumond_measured_of_usual:ratio >= 1 / 2
          unless (job_gpu:gpumond_measured_of_usual:ratio < 2 / 3 and job_gpu:gpumond_waited_for:ratio)
          unless job_gpu:gpumond_slow:info

      # Their means, only where they are half of the job, so that no suspects outnumber them.
      - record: job:gpumond_measured_waiter:value
        expr: |
          avg by (cluster, job_id, of) (
            label_replace(job_gpu:gpumond_measured_waiter:ratio, "of", "waiting", "", "")
            or
            job_gpu:gpumond_peer:value{of="busy"} and ignoring (of) job_gpu:gpumond_measured_waiter:ratio
          )
          and on (cluster, job_id)
          count by (cluster, job_id) (job_gpu:gpumond_measured_waiter:ratio) >= job:gpumond_gpus:count / 2

      # Then by inference from power, for GPUs that are not measured. A measured one may wait only
      # if it is measured to.
      - record: job_gpu:gpumond_may_wait:watts
        expr: |
          job_gpu:gpumond_peer:value{of="power"}
          and ignoring (of) job_gpu:gpumond_peer:value{of="most_waiting"}
          unless ignoring (of) job_gpu:gpumond_measured:ratio < 0.15
          unless ignoring (of) job_gpu:gpumond_slow:info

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
            0.85 * job_gpu:gpumond_may_wait:watts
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
              and job_gpu:gpumond_peer:value{of="memory_activity"} >= 0.05
            )
            and ignoring (of) job_gpu:gpumond_waiter:ratio{of="power"} < 0.85
          )
          or
          job_gpu:gpumond_waiter:ratio{of="memory_activity"}
          / ignoring (of) job_gpu:gpumond_waiter:ratio{of="clock"}
          and job_gpu:gpumond_slow:info
          or
          group without (of) (job_gpu:gpumond_waiter:ratio{of="power"})

      # The share of its time that the waiter waits, if it waits for this GPU: its busy time less
      # pauses, less the time that its work takes. It is never more than was measured.
      - record: job_gpu:gpumond_inferred_behind:ratio
        expr: |
          min without (of) (
            job:gpumond_waiter:value{of="busy"} - ignoring (of) job:gpumond_waiter:value{of="paused"}
            - on (cluster, job_id, model) group_right ()
            job_gpu:gpumond_peer:value{of="busy"} * ignoring (of) job_gpu:gpumond_waiter_work:ratio
            or
            min without (of) (job:gpumond_waiter:value{of=~"most_waiting|waiting"})
            * on (cluster, job_id, model) group_right ()
            (job_gpu:gpumond_waiter:ratio{of="power"} >= bool 0)
          )
          >= 0.15
          # A lower clock explains a lower power.
          unless ignoring (of) job_gpu:gpumond_waiter:ratio{of="clock"} < 0.85
          # Signs that the two are not in step. Means of a stall are noisy, so they end a verdict
          # only when they are twice as clear. Slow hardware does draw less.
          unless ignoring (of) (
            job_gpu:gpumond_waiter:ratio{of="memory_activity"} > 1.5
            and on (cluster, job_id, model)
            job:gpumond_waiter:value{of="memory_activity"} > 0.01
            unless ignoring (of) job_gpu:gpumond_waited_for:ratio
            or
            job_gpu:gpumond_waiter:ratio{of="power"} > 1.15
            unless ignoring (of) (job_gpu:gpumond_waited_for:ratio or job_gpu:gpumond_slow:info)
            or
            job_gpu:gpumond_waiter:ratio{of="power"} > 1.3
            unless ignoring (of) job_gpu:gpumond_slow:info
          )
          # A measured GPU is left to the measurement if it waits, or if most of its job is measured.
          unless job_gpu:gpumond_measured:ratio >= 0.15
          unless (
            job_gpu:gpumond_measured:ratio
            and on (cluster, job_id)
            count by (cluster, job_id) (job_gpu:gpumond_measured:ratio) > job:gpumond_gpus:count / 2
          )

      # How much less busy than the waiters a GPU is, if that is enough to call it a stall.
      - record: job_gpu:gpumond_stall:ratio
        expr: |
          (
            job:gpumond_measured_waiter:value{of="busy"}
            - on (cluster, job_id) group_right () job_gpu:gpumond_peer:value{of="busy"}
            or
            job:gpumond_waiter:value{of="busy"}
            - on (cluster, job_id, model) group_right () job_gpu:gpumond_peer:value{of="busy"}
          )
          >= 0.2

      # How much more the waiters wait than this GPU does, by either way.
      - record: job_gpu:gpumond_behind:ratio
        expr: |
          (
            job:gpumond_measured_waiter:value{of="waiting"}
            - on (cluster, job_id) group_right () (
              job_gpu:gpumond_measured:ratio unless job_gpu:gpumond_measured_waiter:ratio
              # One that is not measured may wait too, unless it is slow or stalls.
              or 0 * job_gpu:gpumond_slow:info unless job_gpu:gpumond_measured:ratio
              or 0 * max without (of) (job_gpu:gpumond_stall:ratio) unless job_gpu:gpumond_measured:ratio
            )
            or job_gpu:gpumond_inferred_behind:ratio
          )
          # A GPU at rest may have finished, so that only plain spinning is waiting for it.
          unless ignoring (of) (
            job_gpu:gpumond_peer:value{of="busy"} <= 0.02
            unless on (cluster, job_id) (
              job_gpu:gpumond_peer:value{of="busy"}
              and on (cluster, instance, uuid) gpumond_gpu_waiting_ratio >= 0.85
            )
          )

      # A suspect is named at one share and kept on half of it. Slow hardware needs far less.
      - record: job_gpu:gpumond_waited_for:ratio
        expr: |
          (
            job_gpu:gpumond_behind:ratio >= 0.3
            or
            # Measured waiters reach that share, of which this GPU's own collectives take a part.
            job_gpu:gpumond_behind:ratio >= 0.15
            and on (cluster, job_id) (
              job:gpumond_measured_waiter:value{of="waiting"} >= 0.3
              or
              job:gpumond_measured_waiter:value{of="waiting"}
              and on (cluster, job_id) gpu:gpumond_finding:info{kind="waiting"}
            )
            or
            job_gpu:gpumond_behind:ratio >= 0.05
            and job_gpu:gpumond_slow:info
          )
          # One that itself waits for the worst is no suspect.
          unless
          job_gpu:gpumond_behind:ratio + 0.15
          < on (cluster, job_id) group_left () max by (cluster, job_id) (job_gpu:gpumond_behind:ratio)
          or
          job_gpu:gpumond_behind:ratio >= 0.15
          and job_gpu:gpumond_waited_for:ratio
          or
          job_gpu:gpumond_behind:ratio > 0 and job_gpu:gpumond_waited_for:ratio and job_gpu:gpumond_slow:info

      # Pauses recur on half of the job's GPUs, and the rest are what they wait for.
      - record: job:gpumond_recurring_pauses:ratio
        expr: |
          (
            avg by (cluster, job_id) (gpumond_peer_recurring_pauses_ratio) >= 0.3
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

      # Some node finds a hang, and on every other the job's GPUs have been idle for a while.
      # The value counts nodes.
      - record: job:gpumond_hung_nodes:count
        expr: |
          job:gpumond_nodes:count
          and on (cluster, job_id) gpu:gpumond_finding:info{kind="hang"}
          unless on (cluster, job_id) (
            job_gpu:gpumond_troubled:info
            unless on (cluster, instance, job_id) gpu:gpumond_finding:info{kind="hang"}
            unless (
              job_gpu:gpumond_resting:info
              and on (cluster, instance, uuid) min_over_time(gpumond_gpu_state{state="idle"}[120s]) == 1
            )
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
                # A node's own suspects.
                (
                  gpumond_finding_start_timestamp_seconds{
                    kind=~"power_util_mismatch|straggler", role="suspect"
                  }
                  unless gpumond_finding_end_timestamp_seconds
                  and on (cluster, instance, uuid, job_id, kind, role, severity) gpu:gpumond_finding:info
                  or on (cluster, instance, uuid, job_id)
                  gpu:gpumond_finding:info{kind="hang", role="suspect"}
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
                    job_gpu:gpumond_waited_for:ratio and ignoring (of) job_gpu:gpumond_stall:ratio,
                    "cause", "host_stall", "", "")
                  or ignoring (cause) label_replace(
                    job_gpu:gpumond_waited_for:ratio and job_gpu:gpumond_slow:info,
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

      # Each hung job, with its owner. A launcher's job is one node's, so it keeps that label.
      # This comes after the suspects, so that they are there when the alert names them.
      - record: job:gpumond_hung:info
        expr: |
          job:gpumond_hung_nodes:count
          * on (cluster, job_id) group_left (user, account)
          topk by (cluster, job_id) (1,
            last_over_time(gpumond_gpu_job_info{account!=""}[2m])
            or on (cluster, job_id) last_over_time(gpumond_gpu_job_info{account="", user!=""}[2m])
            or on (cluster, job_id) group by (cluster, job_id) (job:gpumond_hung_nodes:count)
          )
          or
          group by (cluster, node, job_id, user, account) (
            gpu:gpumond_finding:info{kind="hang", job_id=~"pid-[0-9]+"}
            * on (cluster, instance, job_id) group_left (user, account)
            topk by (cluster, instance, job_id) (1,
              last_over_time(gpumond_gpu_job_info{job_id=~"pid-[0-9]+"}[2m])
              or on (cluster, instance, job_id) gpumond_finding{kind="hang"}
            )
          )

      # The jobs that a fault has hit, for as long as it stands. The rule reads its own last result,
      # because the job's other series soon end.
      - record: job_gpu:gpumond_fault:info
        expr: |
          group by (cluster, instance, node, gpu, uuid, job_id) (
            gpu:gpumond_finding:info{kind="gpu_fault", job_id!="", severity!~"warning|info"}
            or
            # A contained memory error leaves the GPU usable, but ends the job.
            gpu:gpumond_finding:info{kind="gpu_fault", job_id!=""}
            and on (cluster, instance, uuid, job_id) (
              gpumond_finding_start_timestamp_seconds{cause="ecc", xid!=""}
              unless gpumond_finding_end_timestamp_seconds{cause="ecc"}
            )
            or
            # The fault of a shared GPU names no job. It hit those that held the GPU when it began.
            last_over_time(gpumond_gpu_job_info[1m])
            * on (cluster, instance, uuid) group_left (node)
            group by (cluster, instance, node, uuid) (
              gpu:gpumond_finding:info{kind="gpu_fault", job_id="", severity="critical"}
              unless on (cluster, node, uuid) last_over_time(
                gpu:gpumond_finding:info{kind="gpu_fault", severity="critical"}[1d] offset 1m
              )
            )
            or
            job_gpu:gpumond_fault:info
            and on (cluster, node, uuid)
            gpu:gpumond_finding:info{kind="gpu_fault", job_id="", severity="critical"}
          )
          # By the node's name, since its address changes when the daemon's pod is made again.
          * on (cluster, node, job_id) group_left (user, account)
          topk by (cluster, node, job_id) (1,
            last_over_time(job_gpu:gpumond_fault:info[1h])
            or on (cluster, node, job_id) (
              last_over_time(gpumond_gpu_job_info[2m])
              or on (cluster, instance, job_id) group without () (gpumond_job_gpu_allocated_seconds_total)
              or on (cluster, instance, job_id) gpumond_finding{kind="gpu_fault"}
            )
            * on (cluster, instance) group_left (node) node:gpumond_active:info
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
          # A target that has a new address, as a new pod has, must not count twice.
          and gpumond_gpu_time_seconds_total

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
