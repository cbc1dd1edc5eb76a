"""A one-node Kubernetes cluster with four stand-in GPUs.

The real kubelet, containerd and runc run in the virtual machine of `tests.support.vm`. The control
plane runs on this machine's loopback, and is all that the node can reach. There is no DNS and no
kube-proxy, so a pod is reached by its address, from the node. NVIDIA's device plugin and container
runtime are stand-ins too.

It needs root, qemu-system-x86, mmdebstrap, e2fsprogs, buildah, binutils, gcc, openssl and
micromamba. Downloads and images are kept in the folder GPUMOND_TEST_CACHE, if that is set.
"""
