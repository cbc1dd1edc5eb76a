# It holds a GPU, and never opens it.
apiVersion: v1
kind: Pod
metadata: {name: idle, namespace: default}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: localhost/gpumond:test
      command: [sleep, infinity]
      resources: {limits: {nvidia.com/gpu: 1}}
