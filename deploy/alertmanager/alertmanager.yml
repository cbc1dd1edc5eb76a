route:
  receiver: operators
  group_by: [cluster, node]
  group_wait: 30s
  repeat_interval: 12h
  routes:
    # One notice for each job, however many nodes and GPUs it has.
    - matchers: [audience="job"]
      receiver: job-owners
      group_by: [cluster, job_id, user]
      group_wait: 1m
      group_interval: 30m
      repeat_interval: 4d
      routes:
        # The user is hidden, is only a number, or has a name that makes no address.
        - matchers: ['user!~"[A-Za-z0-9._-]*[A-Za-z][A-Za-z0-9._-]*"', 'namespace=""']
          receiver: owner-unknown
          routes:
            # A hang or a fault is sent at once, and never waits behind the job's other alerts.
            - &urgent
              matchers: [severity="critical"]
              group_by: [cluster, job_id, user, node, alertname]
              group_wait: 0s
              group_interval: 30s
            # With no scheduler, the same id on two nodes is two jobs.
            - &launched
              matchers: ['job_id=~"pid-[0-9]+"']
              group_by: [cluster, job_id, user, node]
        # A group that wants its jobs' alerts in one place:
        # - {matchers: [account="physics"], receiver: physics-chat, routes: [*urgent, *launched]}
        # A Kubernetes workload has no user. Above this, add a route for each team's namespace.
        - {matchers: ['namespace=~".+"'], receiver: namespaces, routes: [*urgent]}
        - *urgent
        - *launched

# Put your pager, chat, mail server and domain here.
receivers:
  - name: operators
    webhook_configs:
      - url: http://127.0.0.1:5001/operators
  - name: job-owners
    email_configs:
      - to: "{{ .GroupLabels.user }}@example.org"
        from: gpumond@example.org
        smarthost: 127.0.0.1:5025
        require_tls: false  # only for a relay on this machine
        headers:
          Subject: "{{ (index .Alerts.Firing 0).Annotations.summary }}"
        html: ""
        text: |
          {{ range .Alerts.Firing -}}
          {{ .Annotations.summary }}
          {{ .Annotations.description }}

          To learn more, run: {{ .Annotations.command }}
          What to do: {{ .Annotations.runbook }}

          {{ end }}
    webhook_configs: &support  # a copy for those who help users
      - url: http://127.0.0.1:5001/job-owners
        send_resolved: false
  - name: namespaces
    webhook_configs: *support
  - name: owner-unknown
    webhook_configs: *support
