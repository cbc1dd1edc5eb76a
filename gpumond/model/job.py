"""Jobs, the GPUs that they hold, and their usage."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from gpumond.model.finding import Finding, Unchecked
from gpumond.model.gpu import Gpu
from gpumond.model.split import TimeSplit

LINGER_SECONDS = 120.0  # a finished job stays for a last scrape

RunKey = tuple[str, str]  # Job.id and Job.run
Ending = Literal["cancel", "requeue"]
NO_SCHEDULER = "none"
KUBELET = "kubelet"  # the source of a job that is made of pods
_LAUNCHER_ID = re.compile(r"pid-([0-9]{1,10})")


def launcher_id(pid: int) -> str:
    """The id of the job that a launcher stands for where there is no scheduler."""
    return f"pid-{pid}"


def parse_launcher_id(text: str) -> int | None:
    """The launcher's pid, for input that has only an id: a command line or stored history."""
    return int(found[1]) if (found := _LAUNCHER_ID.fullmatch(text)) else None


# Starts a line of RunningJob.run that names a node, and then says why it will not answer.
NODE_FAILED = "gpumond-failed"


class Hold(NamedTuple):
    """A GPU, or a MIG instance of it, that is allocated to a job."""

    gpu: str  # Card.key
    mig_uuid: str | None = None


class Job(NamedTuple):
    id: str  # opaque outside jobs/
    holds: tuple[Hold, ...] = ()
    user: str = ""
    account: str = ""
    partition: str = ""
    uid: int | None = None
    # Where the holds come from: `process`, `launcher`, `log`, or a scheduler's own word.
    source: str = "log"
    suspended: bool = False
    run: str = ""  # tells apart the runs of a requeued job
    alias: str = ""  # as users type an array's task, 4_0, or a heterogeneous job's part, 4+1
    spans_nodes: bool | None = None  # None where the scheduler has not said

    @property
    def scheduled(self) -> bool:
        """Whether a scheduler gave the id, which is then the same on all the job's nodes."""
        return self.source != "launcher"

    @property
    def launcher(self) -> int | None:
        """The pid of the launcher, if no scheduler gave the job."""
        return None if self.scheduled else parse_launcher_id(self.id)

    @property
    def listed(self) -> bool:
        """Whether a scheduler listed the holds. If not, they are only what was seen in use."""
        return self.source not in ("process", "launcher", "log")


class JobPart(NamedTuple):
    """Most jobs have one. Each part of a heterogeneous job has its own id."""

    id: str
    nodes: tuple[str, ...]
    partition: str = ""
    qos: str = ""
    account: str = ""


class ScheduledJob(NamedTuple):
    """A whole job, as its scheduler has it now."""

    name: str  # as users type it; it means this job and no other
    user: str
    uid: int
    state: str  # `running`, or the scheduler's own word
    start: float
    restarts: int
    requeueable: bool
    parts: tuple[JobPart, ...]

    @property
    def run(self) -> str:
        """Differs after a requeue, and for a later job with the same id."""
        return f"{self.name} {self.uid} {self.start:.0f} {self.restarts}"


class Owner(NamedTuple):
    """The name, user and job of a process on a GPU."""

    name: str
    user: str
    job_id: str | None = None
    infrastructure: bool = False  # the MPS server, a display, a monitor, or what the site allows


class Mismatch(NamedTuple):
    """A point on which the scheduler's lists and the node disagree."""

    text: str
    kind: Literal["job", "file"] = "job"  # a job on a GPU not listed for it, or a file for no GPU


class PodHold(NamedTuple):
    """A container of a pod, and one GPU or MIG instance that it holds."""

    hold: Hold
    job_id: str | None  # None until the pod's workload is known
    namespace: str
    pod: str
    container: str
    uid: str = ""  # the pod's, if it is known
    run: str = ""  # its job's

    @property
    def name(self) -> str:
        return f"{self.namespace}/{self.pod}"


class Allocation(NamedTuple):
    jobs: tuple[Job, ...] = ()
    owners: Mapping[int, Owner] = {}  # by pid
    scheduler: str = NO_SCHEDULER
    complete: bool = False  # all allocated GPUs are listed, so the rest are unallocated
    own_job: str | None = None  # the job that gpumond was started in
    scope: frozenset[str] | None = None  # inside a job, the only GPUs that may be read
    mismatches: tuple[Mismatch, ...] = ()
    cgroups: Mapping[str, tuple[str, ...]] = {}  # by job id: its folder, or one for each pod
    cpus: Mapping[str, int] = {}  # how many the scheduler lists for each job here
    private: bool | None = None  # the scheduler hides one user's jobs from another, if it says
    pods: tuple[PodHold, ...] = ()  # sorted, and each one once
    # Each service that is asked, `kubelet` or `api_server`: why it fails, or "" while it answers.
    services: Mapping[str, str] = {}
    pending: bool = False  # jobs that ran before we started may not have been found again yet

    def holders(self, key: str) -> list[Job]:
        return [job for job in self.jobs if any(hold.gpu == key for hold in job.holds)]

    def holders_by_gpu(self) -> dict[str, list[Job]]:
        """For a pass over all GPUs. One that no job holds is absent."""
        holders: dict[str, list[Job]] = {}
        for job in self.jobs:
            for key in {hold.gpu for hold in job.holds}:
                holders.setdefault(key, []).append(job)
        return holders

    def is_free(self, gpu: Gpu) -> bool:
        """False wherever the allocation or the processes are unknown."""
        if not self.complete or gpu.processes is None or self.holders(gpu.card.key):
            return False
        owners = (self.owners.get(process.pid) for process in gpu.processes)
        return all(owner and owner.infrastructure for owner in owners)


class HostUsage(NamedTuple):
    """A job's CPU time and host memory on this node. What could not be read is None."""

    cpu_seconds: float | None = None
    cpus: int | None = None  # allocated
    memory_bytes: int | None = None  # now, without the page cache
    limit_bytes: int | None = None
    memory_source: Literal["cgroup", "processes"] | None = None  # the latter errs low
    peak_bytes: int | None = None  # the most of memory_bytes that was read


class Usage(NamedTuple):
    """A job's usage on this node, in GPU-seconds. What could not be read is None."""

    job: Job
    start: float
    end: float | None = None
    split: TimeSplit = TimeSplit()  # its total is the time allocated
    energy_joules: float | None = None
    peak_memory_bytes: float | None = None  # on any one GPU
    findings: tuple[Finding, ...] = ()  # the latest of each kind
    unchecked: tuple[Unchecked, ...] = ()  # now, or as the job ended
    partial: bool = False  # the job began or ended unseen, so some of its time is left out
    host: HostUsage = HostUsage()
    has_activity: bool = False  # its MIG instances have reported theirs

    def figures(self) -> dict[str, float | None]:
        """By the names that JSON, metrics and the log share."""
        return {
            "allocated_seconds": round(self.split.total, 3),
            **self.split.as_json(),
            **dict.fromkeys(self._unmeasured()),
            "energy_joules": self.energy_joules,
            "peak_memory_bytes": self.peak_memory_bytes,
            "cpu_seconds": self.host.cpu_seconds and round(self.host.cpu_seconds, 3),
            "cpus": self.host.cpus,
            "host_memory_used_bytes": self.host.memory_bytes if self.end is None else None,
            "host_memory_peak_bytes": self.host.peak_bytes,
            "host_memory_limit_bytes": self.host.limit_bytes,
        }

    def _unmeasured(self) -> list[str]:
        """A MIG instance shows no waiting, and before Hopper no work either."""
        if not self.job.holds or not all(hold.mig_uuid for hold in self.job.holds):
            return []
        known = self.has_activity or self.split.working
        return ["waiting_seconds"] if known else ["working_seconds", "waiting_seconds"]
