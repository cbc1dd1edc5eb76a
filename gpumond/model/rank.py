"""The host side of a rank: samples of its processes, and what they show."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from gpumond.model.gpu import Card

HostCause = Literal[
    "storage",
    "lock",
    "network",
    "short_of_cpu",
    "busy_loader",
    "slow_thread",
    "own_code",
    "other_collective",
    "main_ended",
    "stopped",
    "gone",
]
Sleep = Literal["lock", "network", "other"]  # `other` is a pipe, a terminal or a child, say
Shortage = Literal["run_queue", "quota", "pinned", "shared_cores"]
Refusal = Literal["yama", "permission", "not_python", "no_py_spy", "failed"]


class Call(NamedTuple):
    """A frame of a Python stack."""

    function: str
    file: str
    line: int


Stack = tuple[Call, ...]  # innermost first


class Thread(NamedTuple):
    """A Python thread other than the main one."""

    name: str
    stack: Stack
    running: bool = False


class Dump(NamedTuple):
    """The stacks of a process's threads, from one read."""

    main: Stack
    threads: tuple[Thread, ...] = ()
    at_lock: bool = False


class TaskSample(NamedTuple):
    """A process at one moment, by its main thread. What was not read is None."""

    pid: int
    state: Literal["running", "sleeping", "disk", "stopped", "gone"]
    cpu_seconds: float | None = None  # since it started
    queue_seconds: float | None = None  # ready to run, with no CPU for it
    polling: bool | None = None  # asleep until another process or thread has something for it
    stack: Stack | None = None
    refusal: Refusal | None = None  # why a stack that was asked for is missing
    reading: bool | None = None  # asleep for a file, a FIFO or a socket
    threads: tuple[Thread, ...] = ()  # read with `stack`; threads that are alike are given once
    asleep_for: Sleep | None = None  # where that is not storage, a poll or a timer
    at_lock: bool = False  # the innermost line of `stack` takes a lock

    def with_stack(self, taken: Dump | Refusal | None) -> "TaskSample":
        main, threads, at_lock = taken if isinstance(taken, Dump) else Dump(())
        refusal = taken if isinstance(taken, str) else None
        return self._replace(stack=main or None, threads=threads, at_lock=at_lock, refusal=refusal)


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

    def with_tasks(self, change: Callable[[TaskSample], TaskSample]) -> "RankSample":
        return self._replace(main=change(self.main), loaders=tuple(map(change, self.loaders)))


class Round(NamedTuple):
    time: float  # since the sampling began
    samples: tuple[RankSample, ...]


class NodeSamples(NamedTuple):
    """What one node saw. stacks/wire.py sends it, and has a version for its layout."""

    node: str
    rounds: tuple[Round, ...] = ()
    cards: Mapping[int, Card] = {}  # by pid
    steps: Mapping[int, str] = {}  # by pid, the job step that it runs in
    sizes: Mapping[int, int | None] = {}  # by pid, the number of ranks that it was started with
    nccl: tuple[str, ...] = ()  # what its RAS port says
    unchecked: tuple[str, ...] = ()
    gpu_busy: Mapping[int, float] = {}  # by pid, its GPU's mean utilization during the look
    unmatched_busy: tuple[float, ...] = ()  # the same of GPUs in use that match no process

    def changed(self, change: Callable[[RankSample], RankSample]) -> "NodeSamples":
        rounds = (Round(time, tuple(map(change, samples))) for time, samples in self.rounds)
        return self._replace(rounds=tuple(rounds))


class Place(NamedTuple):
    """Where most samples of a stack were."""

    own: Call | None  # the innermost frame of the user's own code
    callee: str | None  # the library function that it called, such as all_reduce
    share: float  # of the samples
    in_loader: bool = False
    collective: bool = False  # the callee is one
    in_thread: bool = False  # it is the line of a thread that the main one waits for
    further: str | None = None  # what the callee calls, where that tells ranks at one line apart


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
    in_turns: bool = False  # the ranks take turns to be late, and `place` is where they are then
    waited: float = 0  # the share of the time that its stacks show others to wait for it
