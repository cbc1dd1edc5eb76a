"""What every reader fills: one file's calls, and when each process and GPU did what.

Times are in microseconds, on the file's own clock.
"""

import re
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from gpumond.traces.collectives import is_collective
from gpumond.traces.tensor_cores import TensorCores

MAX_NAMES = 100_000
SQLITE_MAGIC = "SQLite format 3\0"  # how an export of Nsight Systems starts
MAX_LAUNCHES = 200_000  # that are listed: the earliest
MAX_LENGTH = 86400e6  # nothing that a profiler times lasts a day; such an event lost one end
# Ranges on the host, by their names in PyTorch and as people name them with NVTX.
_RANGE = re.compile(
    r"(?P<profiler>ProfilerStep[#*])"
    r"|(?P<named>(train(ing)?[ _](step|iter(ation)?)[ _#:]*\d*|(step|iter(ation)?)[ _#:]*\d+)$)"
    r"|(?P<optimizer>Optimizer\.step#)"
    r"|(?P<loader>enumerate\(DataLoader\)|data[ _]?load(er|ing)?$)"
    r"|(?P<collective>(gloo|mpi):\w)",
    re.I,
)


@dataclass(slots=True)
class CallStats:
    name: str
    calls: int = 0
    seconds: float = 0
    min_seconds: float = float("inf")
    max_seconds: float = 0

    def add(self, seconds: float) -> None:
        self.calls += 1
        self.seconds += seconds
        self.min_seconds = min(self.min_seconds, seconds)
        self.max_seconds = max(self.max_seconds, seconds)

    def merge(self, other: "CallStats") -> None:
        self.calls += other.calls
        self.seconds += other.seconds
        self.min_seconds = min(self.min_seconds, other.min_seconds)
        self.max_seconds = max(self.max_seconds, other.max_seconds)


class Intervals:
    def __init__(self) -> None:
        self.starts, self.ends = array("d"), array("d")

    def add(self, start: float, length: float) -> None:
        self.starts.append(start)
        self.ends.append(start + length)

    def extend(self, other: "Intervals") -> None:
        self.starts += other.starts
        self.ends += other.ends

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[tuple[float, float]]:
        return zip(self.starts, self.ends, strict=True)


def union(*groups: Intervals) -> Intervals:
    """Disjoint and in order. A union is unchanged by sorting its starts and ends separately."""
    starts = array("d", sorted(chain.from_iterable(group.starts for group in groups)))
    ends = sorted(chain.from_iterable(group.ends for group in groups))
    result = Intervals()
    for start, end in zip(starts, ends, strict=True):
        if result.ends and start <= result.ends[-1]:
            result.ends[-1] = end
        else:
            result.starts.append(start)
            result.ends.append(end)
    return result


class Launch(NamedTuple):
    """A kernel, a copy or a memset."""

    start: float
    length: float
    name: str
    process: str
    device: str
    stream: int | None = None
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None
    bytes: int | None = None


GpuWork = defaultdict[str, Intervals]  # by its kind: compute, collectives or uploads


class TracedProcess:
    def __init__(self) -> None:
        self.devices: dict[str, GpuWork] = defaultdict(lambda: GpuWork(Intervals))
        self.ranges: dict[str, Intervals] = defaultdict(Intervals)  # by the groups of _RANGE
        self.optimizers: dict[str, list[float]] = defaultdict(list)  # when each ended a step
        self.last_launch = 0.0
        # By thread, with their names. They are kept only while the file shows no GPU.
        self.operators: dict[str, tuple[Intervals, list[str]]] = {}

    def merge(self, other: "TracedProcess") -> None:
        for kind, intervals in other.ranges.items():
            self.ranges[kind].extend(intervals)
        for name, ends in other.optimizers.items():
            self.optimizers[name] += ends
        self.last_launch = max(self.last_launch, other.last_launch)
        self.operators |= other.operators
        for name, device in other.devices.items():
            for kind, intervals in device.items():
                self.devices[name][kind].extend(intervals)


class Events:
    def __init__(self, path: str, launches: bool) -> None:
        self.path = path
        self.rows: dict[tuple[str, str], CallStats] = {}  # by table and name
        self.processes: dict[str, TracedProcess] = defaultdict(TracedProcess)
        self.launches: list[Launch] | None = [] if launches else None
        self.rank: int | None = None
        self.world_size: int | None = None
        self.epoch = 0  # the clock's zero, in nanoseconds
        self.cards: dict[str, TensorCores | None] = {}  # by the GPU's number
        self.steady = True  # false if the file says that its gaps are not idle time
        self.has_gpu = False
        self.skipped = 0
        self.cut_off = False
        self.notes: list[str] = []

    def row(self, table: str, name: str) -> CallStats:
        if (row := self.rows.get((table, name))) is None:
            if len(self.rows) == MAX_NAMES:
                raise ValueError(f"more than {MAX_NAMES} different kernels and calls")
            row = self.rows[table, name] = CallStats(name)
        return row

    def add_launch(self, table: str, launch: Launch) -> None:
        row, process = self.row(table, launch.name), self.processes[launch.process]
        row.add(launch.length / 1e6)
        if not self.has_gpu:
            self.has_gpu = True
            for each in self.processes.values():
                each.operators.clear()
        kind = "uploads" if table == "copies" and "HtoD" in row.name else "compute"
        if is_collective(row.name) or (table == "copies" and "PtoP" in row.name):
            kind = "collectives"
        process.devices[launch.device][kind].add(launch.start, launch.length)
        if self.launches is not None:
            self.launches.append(launch._replace(name=row.name))  # one string for each name
            if len(self.launches) > 2 * MAX_LAUNCHES:
                self.launches.sort(key=lambda each: each.start)
                del self.launches[MAX_LAUNCHES:]

    def add_call(self, process: str, name: str, start: float, length: float) -> None:
        self.row("api_calls", name).add(length / 1e6)
        if "Launch" in name:
            owner = self.processes[process]
            owner.last_launch = max(owner.last_launch, start)

    def add_range(self, process: str, name: str, start: float, length: float) -> bool:
        """False if the name says nothing of steps, loading or collectives."""
        if not (match := _RANGE.match(name)):
            return False
        if match.lastgroup == "optimizer":
            self.processes[process].optimizers[name.split(",")[0]].append(start + length)
        else:
            self.processes[process].ranges[str(match.lastgroup)].add(start, length)
        return True

    def add_operator(self, key: str, thread: str, name: str, start: float, length: float) -> None:
        if not self.has_gpu:
            process = self.processes[key]
            if thread not in process.operators:
                process.operators[thread] = Intervals(), []
            intervals, names = process.operators[thread]
            intervals.add(start, length)
            names.append(sys.intern(name))
