"""The user and job of each process on a GPU, and the GPUs that each job has open."""

import pwd
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from gpumond.host.cgroups import by_controller
from gpumond.host.procfs import Procfs, Task
from gpumond.host.timeout import call_with_timeout
from gpumond.jobs.settings import SlurmSettings
from gpumond.model.gpu import Gpu, Process
from gpumond.model.job import Hold, Job, Owner

MAX_CACHED_NAMES = 1024
REFRESH_SECONDS = 60.0
FIRST_USER_UID = 1000
NAME_LENGTH = 15  # the kernel keeps no more of a process's name
MPS = "nvidia-cuda-mps"  # the server and its control daemon, cut to that length
DISPLAYS = {"X", "Xorg", "Xwayland", "gnome-shell"}
MONITORS = {"nv-hostengine", "dcgm-exporter", "nvidia-smi", "nvidia-persiste", "nv-fabricmanage"}
PLUGINS = {"nvidia-device-p", "nvidia-gpu-devi", "gpu-kubelet-plu", "gpu-feature-dis"}  # Kubernetes
SERVICES = {MPS, *DISPLAYS, *MONITORS, *PLUGINS}

# Takes a process with its ancestors, and the pids that compute on a GPU. Gives the job id.
JobFinder = Callable[[list[Task], set[int]], str | None]


class Owners:
    def __init__(self, find_job: JobFinder, source: str = "process") -> None:
        self._find_job, self._source, self.procfs = find_job, source, Procfs()
        self._last_listed: dict[str, Gpu] = {}  # each GPU when its processes were last read
        self._last_inputs: object = None
        self._due = 0.0
        self.user_names = UserNames()
        self.by_pid: dict[int, Owner] = {}
        self.jobs: dict[str, Job] = {}  # by id, each holding the GPUs that it has open

    def update(
        self, gpus: Sequence[Gpu], now: float, settings: SlurmSettings, known: object = None
    ) -> None:
        """Reads /proc once a minute, or when the processes, settings or `known` jobs change."""
        self.procfs.root = settings.procfs
        # A failed read must not end a job, so the last known processes stand in.
        self._last_listed |= {gpu.card.key: gpu for gpu in gpus if gpu.processes is not None}
        placed = [
            (hold_of(gpu, process), process.pid, process.kind)
            for gpu in (self._last_listed.get(gpu.card.key, gpu) for gpu in gpus)
            for process in gpu.processes or ()
            if self.procfs.exists(process.pid)
        ]
        if (inputs := (placed, settings, known)) != self._last_inputs or now >= self._due:
            self._last_inputs, self._due = inputs, now + REFRESH_SECONDS
            self._read(placed, settings)
        for job in self.jobs.values():  # each time, since a name may come late
            self.jobs[job.id] = job._replace(user=self.user_names.get(job.uid))

    def _read(self, placed: Sequence[tuple[Hold, int, str]], settings: SlurmSettings) -> None:
        compute_pids = {pid for _, pid, kind in placed if kind != "graphics"}
        lineages = {pid: self.procfs.lineage(pid) for _, pid, _ in placed}
        found = ((pid, lineage) for pid, lineage in lineages.items() if lineage)
        self.by_pid = {pid: self._owner(lineage, compute_pids, settings) for pid, lineage in found}
        self.jobs = {}
        for hold, pid, _ in placed:
            if (owner := self.by_pid.get(pid)) and owner.job_id and not owner.infrastructure:
                job = self.jobs.get(owner.job_id, Job(owner.job_id, source=self._source))
                holds = tuple(dict.fromkeys([*job.holds, hold]))
                self.jobs[job.id] = job._replace(holds=holds, uid=lineages[pid][0].uid)

    def _owner(self, lineage: list[Task], compute_pids: set[int], settings: SlurmSettings) -> Owner:
        task, job_id = lineage[0], self._find_job(lineage, compute_pids)
        user = self.user_names.get(task.uid)
        excused = not job_id and (task.pid not in compute_pids or _is_allowed(settings, task, user))
        return Owner(task.name, user, job_id, excused or is_service(lineage))


def is_service(lineage: list[Task]) -> bool:
    """The MPS server, a display or a monitor. A name alone is not enough: users can fake it."""
    is_mps_server = [task.name for task in lineage[:2]] == [MPS, MPS]
    return lineage[0].name in SERVICES and (lineage[0].uid < FIRST_USER_UID or is_mps_server)


def _is_allowed(settings: SlurmSettings, task: Task, user: str) -> bool:
    """Whether the site lets this process use its GPUs outside a job."""
    if any(_is_named(task, user, entry) for entry in settings.allowed_processes):
        return True
    if not settings.allowed_cgroups:
        return False
    paths = by_controller(Procfs(settings.procfs).cgroups(task.pid)).values()
    return any(_is_under(path, top) for path in paths for top in settings.allowed_cgroups)


def _is_named(task: Task, user: str, entry: str) -> bool:
    """Anyone can give a process any name, so the name counts only with its user."""
    owner, name = entry.split(":", 1) if ":" in entry else (None, entry)
    is_its_user = task.uid < FIRST_USER_UID if owner is None else owner in (user, str(task.uid))
    return is_its_user and (fnmatchcase(task.name, name) or task.name == name[:NAME_LENGTH])


def _is_under(path: str, top: str) -> bool:
    """From the root, and a star never spans a slash: users name their own subtree's cgroups."""
    parts, wanted = PurePosixPath(path).parts, PurePosixPath(top).parts
    return len(parts) >= len(wanted) and all(map(fnmatchcase, parts, wanted))


def hold_of(gpu: Gpu, process: Process) -> Hold:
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
