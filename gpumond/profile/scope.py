"""Filters a node's frames to the GPUs and processes of a profiled program."""

from gpumond.host.procfs import Procfs
from gpumond.model.gpu import Gpu, Link
from gpumond.model.job import Allocation, Hold, Job, launcher_id
from gpumond.model.readings import CONTEXT_BYTES
from gpumond.model.snapshot import Frame

_UNEXPLAINED_SECONDS = 3.0  # longer than a process takes to appear in NVML's list


class Scope:
    """Inside a Slurm job, the job's GPUs. Elsewhere, all that are visible and not someone else's.

    There the program's job holds those that `visible` (CUDA_VISIBLE_DEVICES) names or it has used.
    """

    def __init__(self, launcher: int, visible: str | None, procfs: Procfs) -> None:
        self._launcher, self._procfs = launcher, procfs
        self._visible = None if visible is None else [w.strip() for w in visible.split(",")]
        self._ours: dict[int, bool | None] = {}  # by pid; None where /proc does not show it
        self._held: dict[str, Hold] = {}
        self._foreign: set[str] = set()
        self._unexplained_since: dict[str, float] = {}
        self._links: dict[str, tuple[tuple[Link, ...], tuple[Link, ...]]] = {}

    def filter(self, frame: Frame) -> Frame:
        gpus, allocation = frame.gpus, frame.allocation
        if allocation.own_job is None:
            self._look_up({process.pid for gpu in gpus for process in gpu.processes or ()})
            gpus = tuple(gpu for gpu in gpus if self._is_recorded(gpu, allocation, frame.time))
            allocation = self._as_job(allocation)
        pids = {process.pid for gpu in gpus for process in gpu.processes or ()}
        owners = {pid: owner for pid, owner in allocation.owners.items() if pid in pids}
        return Frame(
            frame.time,
            tuple(map(self._without_link_counters, gpus)),
            allocation._replace(owners=owners),
        )

    def _look_up(self, pids: set[int]) -> None:
        known, self._ours = self._ours, {}
        for pid in pids:
            if pid not in known:
                lineage = [task.pid for task in self._procfs.lineage(pid)]
                known[pid] = self._launcher in lineage if lineage else None
            self._ours[pid] = known[pid]

    def _is_recorded(self, gpu: Gpu, allocation: Allocation, now: float) -> bool:
        key, processes = gpu.card.key, gpu.processes or ()
        if hold := self._visible_hold(gpu):
            self._held[key] = hold
        elif ours := [process for process in processes if self._ours[process.pid]]:
            instance = gpu.instance_of(ours[0])
            self._held[key] = Hold(key, instance.uuid if instance else None)
        elif self._visible is not None:
            return key in self._held
        elif others := [process for process in processes if self._ours[process.pid] is False]:
            self._unexplained_since.pop(key, None)
            owners = (allocation.owners.get(p.pid) for p in others if p.kind != "graphics")
            if any(not (owner and owner.infrastructure) for owner in owners):
                self._foreign.add(key)
        elif in_use(gpu) and key not in self._foreign:
            # In a container NVML gives the host's pids, or none.
            since = self._unexplained_since.setdefault(key, now)
            if now - since >= _UNEXPLAINED_SECONDS:
                self._held.setdefault(key, Hold(key))
        return key in self._held or key not in self._foreign

    def _visible_hold(self, gpu: Gpu) -> Hold | None:
        key = gpu.card.key
        for word in self._visible or ():
            if word == str(gpu.card.index) or (word.startswith("GPU-") and key.startswith(word)):
                return Hold(key)
            for instance in gpu.instances if word.startswith("MIG-") else ():
                if instance.uuid.startswith(word):
                    return Hold(key, instance.uuid)
        return None

    def _as_job(self, allocation: Allocation) -> Allocation:
        job = Job(launcher_id(self._launcher), tuple(self._held.values()), source="launcher")
        owners = {
            pid: owner._replace(job_id=job.id if self._ours.get(pid) else None)
            for pid, owner in allocation.owners.items()
        }
        return Allocation((job,), owners)

    def _without_link_counters(self, gpu: Gpu) -> Gpu:
        """Each link's counters would be most of the recording. The GPU's values have their sum."""
        full, lean = self._links.get(gpu.card.key, ((), ()))
        if gpu.links is not full:
            lean = tuple(link._replace(traffic={}, capabilities={}) for link in gpu.links)
            self._links[gpu.card.key] = gpu.links, lean
        return gpu._replace(links=lean) if lean else gpu


def in_use(gpu: Gpu) -> bool:
    values = gpu.values
    loaded = values.get("memory_used_bytes", 0) >= CONTEXT_BYTES
    return bool(gpu.processes or values.get("utilization_ratio") or loaded)
