"""Whose each process on a GPU is. Nothing that a user can set decides its job."""

import pwd
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from gpumond.host.procfs import Procfs, Task
from gpumond.host.timeout import call_with_timeout
from gpumond.jobs.launcher import launcher_of
from gpumond.model.gpu import Gpu, Process
from gpumond.model.job import Hold, Owner

REFRESH_SECONDS = 60.0
FIRST_USER_UID = 1000
MAX_NAMES = 1024
MPS = "nvidia-cuda-mps"  # the server and its control daemon, cut to the kernel's 15 characters
DISPLAYS = {"X", "Xorg", "Xwayland", "gnome-shell"}
MONITORS = {"nv-hostengine", "dcgm-exporter", "nvidia-smi", "nvidia-persiste", "nv-fabricmanage"}
SERVICES = {MPS, *DISPLAYS, *MONITORS}

# From a process and its ancestors to its Slurm job; None where there is no Slurm.
JobFinder = Callable[[list[Task]], str | None] | None


class Use(NamedTuple):
    """What a job's processes have open."""

    holds: tuple[Hold, ...] = ()
    uid: int | None = None


class Owners:
    def __init__(self, procfs: Procfs) -> None:
        self._procfs = procfs
        self._names: dict[int, str] = {}
        self._processes: dict[str, Sequence[Process]] = {}
        self._seen: object = None
        self._due = 0.0
        self.by_pid: dict[int, Owner] = {}
        self.uses: dict[str, Use] = {}  # by job id

    def update(self, gpus: Sequence[Gpu], find_job: JobFinder, jobs: Hashable, now: float) -> None:
        """Reads /proc only if the processes or `jobs` have changed, and once a minute."""
        for gpu in gpus:
            if gpu.processes is not None:  # else a job would end whenever its GPU is not read
                self._processes[gpu.card.key] = gpu.processes
        placed = [
            (_hold(gpu, process), process.pid, process.kind)
            for gpu in gpus
            for process in self._processes.get(gpu.card.key, ())
            if self._procfs.exists(process.pid)
        ]
        if (seen := (placed, jobs, find_job is None)) == self._seen and now < self._due:
            return
        self._seen, self._due = seen, now + REFRESH_SECONDS

        computes = {pid for _, pid, kind in placed if kind != "graphics"}
        lineages = {pid: self._procfs.lineage(pid) for _, pid, _ in placed}
        self.by_pid = {
            pid: self._owner(lineage, computes, find_job)
            for pid, lineage in lineages.items()
            if lineage
        }
        self.uses = {}
        for hold, pid, _ in placed:
            if (owner := self.by_pid.get(pid)) and owner.job_id and not owner.infrastructure:
                holds = dict.fromkeys([*self.uses.get(owner.job_id, Use()).holds, hold])
                self.uses[owner.job_id] = Use(tuple(holds), lineages[pid][0].uid)

    def name_of(self, uid: int | None) -> str:
        if uid is None:
            return ""
        if uid not in self._names:
            if len(self._names) >= MAX_NAMES:
                self._names.clear()
            self._names[uid] = str(uid)

            def look_up() -> None:  # a late answer still serves the next call
                self._names[uid] = pwd.getpwuid(uid).pw_name

            call_with_timeout(0.1, look_up)
        return self._names[uid]

    def _owner(self, lineage: list[Task], computes: set[int], find_job: JobFinder) -> Owner:
        task = lineage[0]
        job_id = find_job(lineage) if find_job else None
        serves_mps = [each.name for each in lineage[:2]] == [MPS, MPS]
        service = task.name in SERVICES and (task.uid < FIRST_USER_UID or serves_mps)
        infrastructure = service or (task.pid not in computes and not job_id)
        if not find_job and not infrastructure:
            job_id = f"pid-{launcher_of(lineage, computes, self._procfs).pid}"
        return Owner(task.name, self.name_of(task.uid), job_id, infrastructure)


def _hold(gpu: Gpu, process: Process) -> Hold:
    instance = (mig.uuid for mig in gpu.instances if mig.gpu_instance == process.gpu_instance)
    return Hold(gpu.card.key, next(instance, None))
