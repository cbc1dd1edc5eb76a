"""The user and job of each process on a GPU, and the GPUs that each job has open."""

import pwd
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from gpumond.host.procfs import Procfs, Task
from gpumond.host.timeout import call_with_timeout
from gpumond.model.gpu import Gpu, Process
from gpumond.model.job import Hold, Owner

MAX_CACHED_NAMES = 1024
REFRESH_SECONDS = 60.0
FIRST_USER_UID = 1000
MPS = "nvidia-cuda-mps"  # the server and its control daemon, cut to the kernel's 15 characters
DISPLAYS = {"X", "Xorg", "Xwayland", "gnome-shell"}
MONITORS = {"nv-hostengine", "dcgm-exporter", "nvidia-smi", "nvidia-persiste", "nv-fabricmanage"}
SERVICES = {MPS, *DISPLAYS, *MONITORS}

# Takes a process with its ancestors, and the pids that compute on a GPU. Gives the job id.
JobFinder = Callable[[list[Task], set[int]], str | None]


class OpenGpus(NamedTuple):
    """The GPUs that a job's processes have open."""

    holds: tuple[Hold, ...] = ()
    uid: int | None = None


class Owners:
    def __init__(
        self,
        procfs: Procfs,
        find_job: JobFinder,
        is_allowed: Callable[[Task, str], bool] = lambda task, user: False,
    ) -> None:
        self._procfs, self._find_job, self._is_allowed = procfs, find_job, is_allowed
        self._last_listed: dict[str, Gpu] = {}  # each GPU when its processes were last read
        self._last_inputs: object = None
        self._due = 0.0
        self.user_names = UserNames()
        self.by_pid: dict[int, Owner] = {}
        self.open_gpus: dict[str, OpenGpus] = {}  # by job id

    def update(self, gpus: Sequence[Gpu], now: float, jobs: Hashable = None) -> None:
        """Reads /proc only if the processes or `jobs` have changed, and once a minute."""
        # A failed read must not end a job, so the last known processes stand in.
        self._last_listed |= {gpu.card.key: gpu for gpu in gpus if gpu.processes is not None}
        placed = [
            (_hold(gpu, process), process.pid, process.kind)
            for gpu in (self._last_listed.get(gpu.card.key, gpu) for gpu in gpus)
            for process in gpu.processes or ()
            if self._procfs.exists(process.pid)
        ]
        if (inputs := (placed, jobs)) == self._last_inputs and now < self._due:
            return
        self._last_inputs, self._due = inputs, now + REFRESH_SECONDS

        compute_pids = {pid for _, pid, kind in placed if kind != "graphics"}
        lineages = {pid: self._procfs.lineage(pid) for _, pid, _ in placed}
        self.by_pid = {
            pid: self._owner(lineage, compute_pids) for pid, lineage in lineages.items() if lineage
        }
        self.open_gpus = {}
        for hold, pid, _ in placed:
            if (owner := self.by_pid.get(pid)) and owner.job_id and not owner.infrastructure:
                holds = dict.fromkeys([*self.open_gpus.get(owner.job_id, OpenGpus()).holds, hold])
                self.open_gpus[owner.job_id] = OpenGpus(tuple(holds), lineages[pid][0].uid)

    def _owner(self, lineage: list[Task], compute_pids: set[int]) -> Owner:
        task, job_id = lineage[0], self._find_job(lineage, compute_pids)
        user = self.user_names.get(task.uid)
        excused = not job_id and (task.pid not in compute_pids or self._is_allowed(task, user))
        return Owner(task.name, user, job_id, excused or is_service(lineage))


def is_service(lineage: list[Task]) -> bool:
    """The MPS server, a display or a monitor. A name alone is not enough: users can fake it."""
    is_mps_server = [task.name for task in lineage[:2]] == [MPS, MPS]
    return lineage[0].name in SERVICES and (lineage[0].uid < FIRST_USER_UID or is_mps_server)


def _hold(gpu: Gpu, process: Process) -> Hold:
    instance = gpu.instance_of(process)
    return Hold(gpu.card.key, instance.uuid if instance else None)


class UserNames:
    """Cached, because a lookup in LDAP can block."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def get(self, uid: int | None) -> str:
        """The uid as text, until a lookup has returned the name."""
        if uid is None:
            return ""
        if uid not in self._names:
            if len(self._names) >= MAX_CACHED_NAMES:
                self._names.clear()

            def look_up() -> None:  # a late result still reaches the cache
                self._names[uid] = str(uid)  # only here: a lookup that found no thread is still due
                self._names[uid] = pwd.getpwuid(uid).pw_name

            call_with_timeout(0.1, look_up)
        return self._names.get(uid, str(uid))
