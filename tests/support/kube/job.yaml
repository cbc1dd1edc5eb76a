# Two pods with a GPU each. The second never comes to the collective.
apiVersion: v1
kind: Namespace
metadata: {name: vision}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: train, namespace: vision}
data:
  train.py: |
    import os, time
    from torch.distributed import distributed_c10d as dist
    def augment():
        time.sleep(3600)  # the late line
    if os.environ["RANK"] == "1":
        augment()
    dist.all_reduce()
---
apiVersion: batch/v1
kind: Job
metadata: {name: train, namespace: vision}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      restartPolicy: Never
      runtimeClassName: nvidia
      terminationGracePeriodSeconds: 1
      securityContext: {runAsUser: 1000, runAsGroup: 1000}
      containers:
        - name: worker
          image: localhost/gpumond:test
          command: [python, /app/train.py]
          env:
            - {name: PATH, value: "/usr/local/bin:/usr/bin:/bin"}  # with neither gpumond nor py-spy
            - {name: PYTHONPATH, value: /opt/site-packages}
            - {name: WORLD_SIZE, value: "2"}
            - name: RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-completion-index']"}
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts:
            - {name: script, mountPath: /app}
            - {name: torch, mountPath: /opt/site-packages/torch, readOnly: true}
      volumes:
        - {name: script, configMap: {name: train}}
        - {name: torch, hostPath: {path: /usr/lib/python3/dist-packages/torch}}
