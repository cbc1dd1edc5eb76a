"""The interface to a job scheduler, and the one place where schedulers are chosen."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from gpumond.jobs.settings import JobSettings
from gpumond.jobs.slurm import Slurm
from gpumond.model.gpu import Gpu
from gpumond.model.job import Allocation

if TYPE_CHECKING:
    from subprocess import Popen

    from gpumond.host.procfs import Task
    from gpumond.model.checkup import Checkup


class Tracker(Protocol):
    """Follows this node's jobs for the daemon."""

    @property
    def settling(self) -> bool:
        """Whether a new job's GPUs are still being looked up."""

    def update(self, gpus: Sequence[Gpu], now: float) -> Allocation | None:
        """Who holds which GPU, or None if this scheduler does not run here. It must not block."""

    def close(self) -> None: ...


class RunningJob(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def nodes(self) -> Sequence[str]: ...

    def run(self, command: Callable[[str], Sequence[str]]) -> Iterator["Popen[bytes]"]:
        """Runs `command(the job's id there)` on each node. The children's stdout has the output."""


class Scheduler(Protocol):
    """Every command makes one, so that must cost next to nothing."""

    @property
    def name(self) -> str:
        """As messages spell it."""

    def is_here(self) -> bool:
        """Whether this machine is set up to talk to it."""

    def cluster(self) -> str:
        """This machine's cluster, in lower case. Empty if it is not known."""

    def node(self) -> str:
        """Its name for this node."""

    def tracker(self, settings: Callable[[], JobSettings]) -> Tracker:
        """The settings come from a function, so that a reload takes effect at the next update."""

    def hides_jobs(self) -> bool:
        """Whether one user may not see another's jobs."""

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

    def drain(self, reason: str, seconds: float) -> str:
        """Keeps new jobs off this node, and says how that went. It never replaces a reason."""

    def examine(self, gpus: Sequence[Gpu], mismatches: Sequence[str]) -> Iterator["Checkup"]:
        """The lines of `doctor`. `mismatches` are those of the latest Allocation."""


SCHEDULERS: list[Callable[[JobSettings], Scheduler]] = [Slurm]  # where several run, the first wins
_DEFAULTS = JobSettings()


def local_scheduler(settings: JobSettings = _DEFAULTS) -> Scheduler:
    """The first that is here. If none is, the first, whose errors then say what is missing."""
    schedulers = [make(settings) for make in SCHEDULERS]
    return next((one for one in schedulers if one.is_here()), schedulers[0])


def own_job(settings: JobSettings = _DEFAULTS) -> str | None:
    return next(filter(None, (make(settings).own_job() for make in SCHEDULERS)), None)


def hides_jobs(settings: JobSettings) -> bool:
    return any(make(settings).hides_jobs() for make in SCHEDULERS)


class AutoTracker:
    """Uses the first scheduler that runs on this node. One may start after the daemon does."""

    def __init__(self, settings: Callable[[], JobSettings]) -> None:
        from gpumond.jobs.launcher import LauncherTracker  # most commands track nothing

        self.trackers = [make(settings()).tracker(settings) for make in SCHEDULERS]
        self.trackers.append(LauncherTracker(lambda: settings().slurm.procfs))

    @property
    def settling(self) -> bool:
        return any(tracker.settling for tracker in self.trackers)

    def update(self, gpus: Sequence[Gpu], now: float) -> Allocation | None:
        return next(filter(None, (each.update(gpus, now) for each in self.trackers)), None)

    def close(self) -> None:
        for tracker in self.trackers:
            tracker.close()
