"""The pods that hold GPUs: when each begins and ends, and the job that it belongs to for life."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gpumond.host import cgroups
from gpumond.jobs.kubernetes.devices import Device, holds_of
from gpumond.jobs.kubernetes.kubelet import Listing, PodName
from gpumond.jobs.kubernetes.pods import Pod, Pods
from gpumond.model.gpu import Gpu
from gpumond.model.job import Hold, PodHold

# A kubelet that has restarted lists no pods for some 7 s, and then only some of them.
UNLISTED_SECONDS = 30.0
WORKLOAD_SECONDS = 60.0  # after so long without its workload, a pod is a job of its own


@dataclass
class Holder:
    first_seen: float
    devices: frozenset[Device] = frozenset()
    holds: dict[str, set[Hold]] = field(default_factory=dict)  # by container
    uid: str = ""  # from the API server
    job_id: str | None = None
    run: str = ""
    folder: str = ""  # its cgroup
    confirmed: bool = True  # false while only an earlier daemon says that it runs
    runs_slurm: bool = False
    unlisted_since: float | None = None

    def all_holds(self) -> set[Hold]:
        return {hold for holds in self.holds.values() for hold in holds}

    def resolve(
        self, gpus: Sequence[Gpu], uuids: dict[str, str], used: dict[str, set[Hold]]
    ) -> list[str]:
        """Works out what the pod holds, and returns the ids that match nothing."""
        found = {device: holds_of(device, gpus, uuids) for device in self.devices}
        unknown = [device for device, holds in found.items() if not holds]
        if found and not unknown:  # otherwise it keeps what it had, as a GPU may be out of reach
            self.holds = {}
        for device, holds in found.items():
            # A MIG instance that DRA makes on demand has no UUID in its ResourceSlice.
            opened = used.get(self.uid, ()) if device.claimed else ()
            self.holds.setdefault(device.container, set()).update(holds or opened)
        return [device.id for device in unknown]


class Holders:
    def __init__(self, pods: Iterable[PodHold]) -> None:
        """`pods` are those that an earlier daemon knew."""
        self.by_name: dict[PodName, Holder] = {}
        for one in pods:
            new = Holder(0, uid=one.uid, job_id=one.job_id, run=one.run, confirmed=False)
            holder = self.by_name.setdefault(PodName(one.namespace, one.pod), new)
            holder.holds.setdefault(one.container, set()).add(one.hold)

    def update(
        self, listing: Listing | None, pods: Pods, current: bool, cgroupfs: str, now: float
    ) -> None:
        """`listing` is None while the kubelet fails. `pods` may be old, unless `current`."""
        for name, holder in list(self.by_name.items()):
            if (pod := pods.get(name)) and (pod.finished or holder.uid not in ("", pod.uid)):
                del self.by_name[name]
        listed = {name: devices for name, devices in (listing or {}).items() if devices}
        for name, devices in listed.items():
            if not (pod := pods.get(name)) or not pod.finished:  # before 1.34, those are listed
                holder = self.by_name.setdefault(name, Holder(now))
                holder.devices, holder.confirmed, holder.unlisted_since = devices, True, None
        taken = {one.id for devices in listed.values() for one in devices if not one.claimed}
        for name, holder in list(self.by_name.items()):
            if pod := pods.get(name):
                holder.uid = pod.uid
                holder.runs_slurm |= pod.runs_slurm
            if holder.uid and not holder.folder:
                holder.folder = cgroups.pod_folder(cgroupfs, holder.uid) or ""
            if name not in listed:
                replaced = any(one.id in taken for one in holder.devices)
                # The API server cannot end a job whose pod it has never listed.
                exists = bool(pod) if current and (holder.uid or not holder.job_id) else None
                if replaced or not _lives(holder, exists, listing is not None, now):
                    del self.by_name[name]

    def name_jobs(self, pods: Pods, has_api: bool, now: float) -> None:
        for name, holder in self.by_name.items():
            if holder.confirmed and not holder.job_id and not holder.runs_slurm:
                holder.first_seen = holder.first_seen or now
                waits = has_api and now - holder.first_seen < WORKLOAD_SECONDS
                if job := self._job(name, pods.get(name), pods, waits, now):
                    holder.job_id, holder.run = job

    def _job(
        self, name: PodName, pod: Pod | None, pods: Pods, waits: bool, now: float
    ) -> tuple[str, str] | None:
        """The id and run, or None while the pod must wait for them."""
        if pod:
            job_id = pod.job_id(name)
            others = {n: one for n, one in self.by_name.items() if one.job_id == job_id}
            run = next((one.run for one in others.values()), pod.run or pod.uid)
            leaving = others and all(n not in pods or pods[n].deleted for n in others)
            if run == pod.run or not (leaving or (others and pod.run)):
                return job_id, run
            if leaving:  # the id's last run is still being stopped
                return None
        if waits:
            return None
        job_id = f"{name.namespace}/{name.name}"
        if any(one.job_id == job_id for one in self.by_name.values()):
            job_id += ".pod"  # a workload of the same name has the id
        return job_id, pod.uid if pod else f"{now:.0f}"


def _lives(holder: Holder, exists: bool | None, answers: bool, now: float) -> bool:
    """Whether a pod that the kubelet does not list still runs.

    The API server decides (`exists`), or else the pod's cgroup. Failing both, the pod ends once a
    kubelet that `answers` has left it out for UNLISTED_SECONDS.
    """
    if exists is None and holder.folder:
        exists = cgroups.exists(holder.folder)
    if exists is not None:
        holder.confirmed |= exists
        return exists
    if not answers or holder.unlisted_since is None:
        holder.unlisted_since = now if answers else None
        return True
    return now - holder.unlisted_since < UNLISTED_SECONDS
