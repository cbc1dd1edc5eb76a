"""The interface to a job scheduler, and the one place where schedulers are chosen."""

import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from gpumond.jobs.settings import JobSettings
from gpumond.jobs.slurm import Slurm
from gpumond.model.gpu import Gpu
from gpumond.model.job import Allocation, Ending, Mismatch, PodHold, ScheduledJob
from gpumond.model.workload import is_workload

if TYPE_CHECKING:
    from subprocess import Popen

    from gpumond.host.procfs import Task
    from gpumond.model.checkup import Checkup


class Tracker(Protocol):
    """Follows this node's jobs for the daemon."""

    @property
    def settling(self) -> bool:
        """Whether a new job's GPUs are still being looked up."""

    def update(self, gpus: Sequence[Gpu], now: float, settings: JobSettings) -> Allocation | None:
        """Who holds which GPU, or None if this scheduler does not run here. It must not block."""

    def close(self) -> None: ...


class RunningJob(Protocol):
    id: str
    nodes: list[str]
    node_noun: str  # what messages call one of them
    indexes: Mapping[str, int]  # by node, the rank of a lone process that no launcher has numbered
    at_once: int  # how many nodes run a command at a time; the others wait their turn
    start_seconds: float  # what starting a command may take, beyond the usual few

    def run(self, command: Callable[[str], Sequence[str]]) -> Iterator["Popen[bytes]"]:
        """Runs `command(the job's id there)` on each of `nodes`, from which some may be removed.

        The children's stdout has the output, and every task reads a copy of their stdin.
        The command is `python -c CODE ...`, for which a node's own Python may be used.
        """


class Scheduler(Protocol):
    """Every command makes one, so that must cost next to nothing."""

    name: str  # as messages spell it

    def is_here(self) -> bool:
        """Whether this machine is set up to talk to it."""

    def cluster(self) -> str:
        """This machine's cluster, in lower case. Empty if it is not known."""

    def node(self) -> str:
        """Its name for this node."""

    def tracker(self, pods: Sequence[PodHold]) -> Tracker:
        """`pods` are those of the last Allocation, which may be an earlier daemon's."""

    def hides_jobs(self) -> bool:
        """Whether one user may not see another's jobs."""

    def secret(self) -> bytes:
        """The same for every node's daemon, and unknown to users. Empty if there is none."""

    def own_job(self) -> str | None:
        """The job that this process runs in."""

    def job_of(self, pid: int) -> str | None:
        """By what the kernel says, and never by what the process could forge."""

    def users_jobs(self) -> dict[str, str]:
        """The names of this user's running jobs, by id."""

    def find_job(self, job_id: str, is_own: bool) -> RunningJob:
        """Raises UserError unless this user may look into it. `is_own` if `own_job` gave the id."""

    def job_processes(self, job_id: str) -> Collection["Task"]:
        """For a command that RunningJob.run has started: the job's other processes on this node."""

    def drain(self, reason: str, seconds: float, supersedes: Callable[[str], bool]) -> str:
        """Keeps new jobs off this node, and says how that went.

        It replaces the node's old reason only if `supersedes(old)`.
        """

    def mark(self, fault: str, reason: str) -> bool:
        """Where the site has asked for it, marks the node as having this fault, or with "" none.

        Says whether that changed anything, and raises UserError if it cannot be done.
        """

    def describe(self, job_id: str) -> ScheduledJob | None:
        """Any user's job that this id is a part of, asked for anew. UserError if none answers."""

    def end(self, job: ScheduledJob, how: Ending) -> None:
        """Raises UserError unless this run of the job is over."""

    def examine(self, gpus: Sequence[Gpu], mismatches: Sequence[Mismatch]) -> Iterator["Checkup"]:
        """The lines of `doctor`. `mismatches` are those of the latest Allocation."""


def _kubernetes(settings: JobSettings) -> Scheduler | None:
    if not settings.kubernetes.has_kubelet():
        return None
    from gpumond.jobs.kubernetes import Kubernetes  # which other nodes are spared

    return Kubernetes(settings)


# Where several run, the first wins. One may give None on a machine that has no trace of it.
SCHEDULERS: list[Callable[[JobSettings], Scheduler | None]] = [Slurm, _kubernetes]
_DEFAULTS = JobSettings()


def _schedulers(settings: JobSettings) -> list[Scheduler]:
    return [one for make in SCHEDULERS if (one := make(settings))]


def local_scheduler(settings: JobSettings = _DEFAULTS) -> Scheduler:
    """The first that is here. If none is, the first, whose errors then say what is missing."""
    schedulers = _schedulers(settings)
    return next((one for one in schedulers if one.is_here()), schedulers[0])


def scheduler_for(job_id: str) -> Scheduler:
    """The one to ask for a job that the user names. A cluster can be reached from any machine."""
    local = local_scheduler()
    if is_workload(job_id) or (not local.is_here() and shutil.which("kubectl")):
        from gpumond.jobs.kubernetes import Kubernetes

        return Kubernetes(_DEFAULTS)
    return local


def own_job(settings: JobSettings = _DEFAULTS) -> str | None:
    return next(filter(None, (one.own_job() for one in _schedulers(settings))), None)


def hides_jobs(settings: JobSettings) -> bool:
    return any(one.hides_jobs() for one in _schedulers(settings))


def shared_secret(settings: JobSettings) -> bytes:
    return b"".join(one.secret() for one in _schedulers(settings))


def mark_node(settings: JobSettings, fault: str, reason: str) -> bool:
    return any(one.mark(fault, reason) for one in _schedulers(settings))


class AutoTracker:
    """Uses the first scheduler that runs on this node. One may start after the daemon does."""

    def __init__(
        self, settings: Callable[[], JobSettings], pods: Callable[[], Sequence[PodHold]] = tuple
    ) -> None:
        """`settings` gives those in force, and `pods` is asked as each tracker is made."""
        from gpumond.jobs.launcher import LauncherJobs  # most commands track nothing

        self._settings, self._pods, self._launchers = settings, pods, LauncherJobs()
        self.trackers: dict[int, Tracker] = {}  # by their places in SCHEDULERS

    @property
    def settling(self) -> bool:
        return any(tracker.settling for tracker in self.trackers.values())

    def update(self, gpus: Sequence[Gpu], now: float) -> Allocation:
        settings, trackers = self._settings(), self.trackers
        for place, make in enumerate(SCHEDULERS):
            if place not in trackers and (scheduler := make(settings)):
                trackers[place] = scheduler.tracker(self._pods())
            if place in trackers and (allocation := trackers[place].update(gpus, now, settings)):
                return allocation
        return self._launchers.update(gpus, now, settings.slurm)

    def close(self) -> None:
        for tracker in self.trackers.values():
            tracker.close()
