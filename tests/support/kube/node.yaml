# Made ahead of the kubelet, for its ExternalIP: qemu forwards the kubelet's port from the loopback.
apiVersion: v1
kind: Node
metadata: {name: gpu01}
status:
  addresses:
    - {type: InternalIP, address: 10.0.2.15}
    - {type: ExternalIP, address: 127.0.0.1}
    - {type: Hostname, address: gpu01}
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: nvidia}
handler: nvidia
