"""Version 1 of the recording format, and its conversion from and to the model.

These field names and defaults are stored in users' files: add fields, but never change one.
Names of kinds are plain strings here, because a later gpumond may write new ones.
"""

from collections.abc import Mapping
from sys import intern
from typing import Annotated, Any, get_args, get_type_hints

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import astuple

from gpumond.model import gpu, job

Number = Annotated[float, Meta(ge=-(2.0**64), le=2.0**64)]
Time = Annotated[float, Meta(ge=0, lt=1e10)]  # until the year 2286
Count = Annotated[int, Meta(ge=0, lt=2**32)]

_PROCESS_KINDS = get_args(get_type_hints(gpu.Process)["kind"])


def known(name: str | None, names: tuple[str, ...], otherwise: str | None) -> Any:
    """Interned, because msgspec omits a default only if it is the same object."""
    return None if name is None else intern(name) if name in names else otherwise


class _Record(Struct, omit_defaults=True, gc=False):
    """Unknown fields are skipped."""


class Header(_Record):
    format: str
    version: int
    gpumond: str = ""
    node: str | None = None
    command: str | None = None
    simulated: bool = False
    dated: bool = True
    # By their keys in the configuration's [detect], which never change. Durations are in seconds.
    thresholds: Mapping[str, Any] = {}


class Card(_Record):
    index: int
    uuid: str | None = None
    model: str | None = None
    minor: int | None = None
    pci_bus_id: str | None = None
    serial: str | None = None


class Process(_Record):
    pid: int
    kind: str = "compute"
    memory_bytes: int | None = None
    gpu_instance: int | None = None
    compute_instance: int | None = None

    def __post_init__(self) -> None:
        self.kind = known(self.kind, _PROCESS_KINDS, "compute")


class Link(_Record):
    number: int
    state: str | None = None
    speed_bytes_per_second: Number | None = None
    version: str | None = None
    remote_type: str | None = None
    remote_bus_id: str | None = None
    remote_link: int | None = None
    capabilities: Mapping[str, bool] = {}
    traffic: Mapping[str, Number] = {}
    errors: Mapping[str, Number] = {}
    bit_error_rates: Mapping[str, Number] = {}

    def __post_init__(self) -> None:
        self.state = known(self.state, ("up", "asleep", "down"), None)


class MigInstance(_Record):
    gpu_instance: int
    uuid: str
    profile: str | None = None
    values: Mapping[str, Number] = {}
    compute_instance: int | None = None


class Xid(_Record):
    code: int
    time: Number


class Hold(_Record):
    gpu: str
    mig_uuid: str | None = None


class Job(_Record):
    id: str
    holds: tuple[Hold, ...] = ()
    user: str = ""
    account: str = ""
    partition: str = ""
    uid: int | None = None
    source: str = "log"
    suspended: bool = False
    run: str = ""

    def __post_init__(self) -> None:
        self.source = intern(self.source)

    def to_model(self) -> job.Job:
        holds = tuple(job.Hold(*astuple(hold)) for hold in self.holds)
        return job.Job(self.id, holds, *astuple(self)[2:])


class Owner(_Record):
    name: str
    user: str
    job_id: str | None = None
    infrastructure: bool = False


class Allocation(_Record):
    jobs: tuple[Job, ...] = ()
    owners: dict[int, Owner] = {}  # by pid
    scheduler: str = "none"
    complete: bool = False
    own_job: str | None = None
    scope: list[str] | None = None

    @classmethod
    def of(cls, a: job.Allocation) -> "Allocation":
        # Without the last two fields, which only a live node needs.
        jobs = tuple(Job(j.id, tuple(Hold(*hold) for hold in j.holds), *j[2:-2]) for j in a.jobs)
        owners = {pid: Owner(*owner) for pid, owner in a.owners.items()}
        scope = None if a.scope is None else sorted(a.scope)
        return cls(jobs or (), owners, intern(a.scheduler), a.complete, a.own_job, scope)

    def to_model(self) -> job.Allocation:
        return job.Allocation(
            jobs=tuple(map(Job.to_model, self.jobs)),
            owners={pid: job.Owner(*astuple(owner)) for pid, owner in self.owners.items()},
            scheduler=self.scheduler,
            complete=self.complete,
            own_job=self.own_job,
            scope=None if self.scope is None else frozenset(self.scope),
        )


class GpuChange(_Record):
    """An unset field is as it was in the line before. A `card` starts from an empty GPU."""

    card: Card | UnsetType = UNSET
    values: dict[str, int | float | None] = {}  # null removes a reading
    read_at: Time | UnsetType | None = UNSET
    rejected: tuple[str, ...] | UnsetType = UNSET
    processes: tuple[Process, ...] | UnsetType | None = UNSET
    links: tuple[Link, ...] | UnsetType = UNSET
    instances: tuple[MigInstance, ...] | UnsetType = UNSET
    xids: tuple[Xid, ...] | UnsetType = UNSET
    fault: str | UnsetType | None = UNSET
    fault_since: Number | UnsetType | None = UNSET
    link_totals: Mapping[str, Number] | UnsetType = UNSET


class Thread(_Record):
    name: str
    stack: list[Count]
    running: bool = False


class Task(_Record):
    pid: Count
    state: str
    cpu_seconds: Number | None = None
    queue_seconds: Number | None = None
    polling: bool | None = None
    stack: list[Count] | None = None  # the numbers of its calls, innermost first
    refusal: str | None = None
    reading: bool | None = None
    threads: tuple[Thread, ...] = ()
    asleep_for: str | None = None
    at_lock: bool = False


class Rank(_Record):
    main: Task
    loaders: tuple[Task, ...] = ()
    rank: int | None = None
    gpus: tuple[str, ...] = ()
    cpus: tuple[Count, ...] | None = None
    throttled_seconds: Number | None = None
    loader_cpus: tuple[Count, ...] | None = None
    parent: Count | None = None
    parent_cpus: Count | None = None


class Ranks(_Record):
    """Calls are numbered from 0: those kept from the lines before, and then the new ones."""

    samples: list[Rank]
    kept_calls: Count = 0
    new_calls: list[tuple[str, str, int]] = []  # function, file and line


class FrameChange(_Record):
    """Each line after the header."""

    time: Time
    gpus: list[GpuChange]
    allocation: Allocation | UnsetType = UNSET
    phase: str | UnsetType | None = UNSET
    gpu_phases: dict[str, str] | UnsetType = UNSET  # by UUID, or by index where there is none
    ranks: Ranks | None = None  # of this line alone
    outage: str | UnsetType | None = UNSET  # why the GPUs cannot be read, though they may be in use
