route:
  receiver: operators
  group_by: [cluster, node]
  group_wait: 30s
  repeat_interval: 12h
  routes:
    # One notice for each job, however many nodes and GPUs it has.
    - matchers: [audience="job"]
      receiver: job-owners
      group_by: [cluster, job_id]
      group_wait: 1m
      group_interval: 30m
      repeat_interval: 4d
      routes:
        # With no scheduler, the same id on two nodes is two jobs.
        - matchers: [job_id=~"pid-.*"]
          group_by: [cluster, job_id, node]

# Put your pager, chat or mail here.
receivers:
  - name: operators
    webhook_configs:
      - url: http://127.0.0.1:5001/operators
  - name: job-owners
    webhook_configs:
      - url: http://127.0.0.1:5001/job-owners
        send_resolved: false
