"""The host side of a rank: samples of its processes, and what they show."""

from typing import Literal, NamedTuple

from gpumond.model.gpu import Card

HostCause = Literal[
    "storage",
    "short_of_cpu",
    "busy_loader",
    "own_code",
    "other_collective",
    "stopped",
    "gone",
]
Shortage = Literal["run_queue", "quota", "pinned", "shared_cores"]
Refusal = Literal["yama", "permission", "not_python", "no_py_spy", "failed"]


class Call(NamedTuple):
    """A frame of a Python stack."""

    function: str
    file: str
    line: int


Stack = tuple[Call, ...]  # innermost first


class TaskSample(NamedTuple):
    """A process's main thread at one moment. What was not read is None."""

    pid: int
    state: Literal["running", "sleeping", "disk", "stopped", "gone"]
    cpu_seconds: float | None = None  # since it started
    queue_seconds: float | None = None  # ready to run, with no CPU for it
    polling: bool | None = None  # asleep until another process or thread has something for it
    stack: Stack | None = None
    refusal: Refusal | None = None  # why a stack that was asked for is missing
    reading: bool | None = None  # asleep for a file, a FIFO or a socket

    def with_stack(self, taken: Stack | Refusal | None) -> "TaskSample":
        if isinstance(taken, str):
            return self._replace(stack=None, refusal=taken)
        return self._replace(stack=taken, refusal=None)


class RankSample(NamedTuple):
    main: TaskSample
    loaders: tuple[TaskSample, ...] = ()
    rank: int | None = None
    gpus: tuple[str, ...] = ()  # by Card.key
    cpus: tuple[int, ...] | None = None  # its affinity
    throttled_seconds: float | None = None  # of its cgroup, by a CPU quota
    loader_cpus: tuple[int, ...] | None = None  # its loaders' affinity, where that differs
    parent: int | None = None  # the pid that started it
    node: str | None = None  # where samples of several nodes meet
    parent_cpus: int | None = None  # how many its parent may run on


class Place(NamedTuple):
    """Where most samples of a stack were."""

    own: Call | None  # the innermost frame of the user's own code
    callee: str | None  # the library function that it called, such as all_reduce
    share: float  # of the samples
    in_loader: bool = False
    collective: bool = False  # the callee is one


class Diagnosis(NamedTuple):
    """What a rank's samples show."""

    pid: int  # 0 if it is not known, as in Prometheus
    rank: int | None = None
    gpu: Card | None = None
    suspect: bool = False
    cause: HostCause | None = None
    place: Place | None = None
    refusal: Refusal | None = None
    in_loader: bool = False  # the cause is in its data loader
    shortage: Shortage | None = None  # why it is short of CPU
    restricted: bool = False  # only what any user may read was read
    exited: bool = False
    node: str | None = None
