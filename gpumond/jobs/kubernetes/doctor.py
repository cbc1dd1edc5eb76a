"""The lines of `doctor` on a Kubernetes node. It asks for itself, with the daemon's settings."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from gpumond.host import cgroups
from gpumond.jobs.kubernetes import kubelet
from gpumond.jobs.kubernetes.api import Api, ApiError
from gpumond.jobs.kubernetes.devices import claimable
from gpumond.jobs.kubernetes.pods import watch_pods
from gpumond.jobs.settings import KUBELET_SOCKET, JobSettings
from gpumond.model.checkup import Checkup
from gpumond.model.job import Mismatch


def examine(settings: JobSettings, node: str, mismatches: Sequence[Mismatch]) -> Iterator[Checkup]:
    listing: kubelet.Listing = {}
    try:
        listing = kubelet.list_pods(settings.kubernetes.socket or Path(KUBELET_SOCKET))
        count = sum(map(bool, listing.values()))
        yield Checkup("ok", "kubelet", f"pods with GPUs: {count} of {len(listing)}")
    except kubelet.KubeletError as error:
        fix = "Run as root with the socket's folder mounted, or set kubernetes.socket."
        yield Checkup("FAIL", "kubelet", str(error), fix)
    yield from _workloads(Api(settings.kubernetes), node, listing, settings.slurm.cgroupfs)
    for mismatch in mismatches:
        fix = "Let gpumond see every GPU, and restart the device plugin after a change to MIG."
        yield Checkup("FAIL", "attribution", mismatch.text, fix)


def _workloads(api: Api, node: str, listing: kubelet.Listing, cgroupfs: str) -> Iterator[Checkup]:
    if not api.url:
        fix = "Run gpumond in a pod, or set kubernetes.api-server and kubernetes.service-account."
        yield Checkup("limit", "API server", "none is known, so each pod is a job of its own", fix)
        return
    try:
        pods = next(watch_pods(api, node), {})
        if any(device.claimed for devices in listing.values() for device in devices):
            claimable(api, node)
    except ApiError as error:
        fix = "Let the service account list and watch pods, and for DRA list resourceslices."
        yield Checkup("FAIL", "API server", str(error), fix)
        return
    if listing and not pods:
        fix = "Set GPUMOND_NODE_NAME from the pod's spec.nodeName."
        yield Checkup("FAIL", "API server", f"it has no pod on a node {node!a}", fix)
        return
    yield Checkup("ok", "API server", f"pods on {node}: {len(pods)}")
    running = [pod.uid for pod in pods.values() if pod.phase == "Running"]
    if running and not any(cgroups.pod_folder(cgroupfs, uid) for uid in running):
        text = f"no pod's is under {cgroupfs}, so CPU time, memory and throttling are not read"
        yield Checkup("limit", "cgroups", text, "Mount the host's, and set slurm.cgroupfs.")
