"""Splits each rank's steps into compute, communication, data loading and idle."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from gpumond.traces.events import Events, GpuWork, Intervals, TracedProcess, union

PARTS = "compute", "communication", "data_loading", "idle"
STUB = 0.1  # of the usual step: a last step this short is the profiler being stopped
STRAY = 0.01  # of the work on a rank's own GPU: less on another is only a context being set up

Window = tuple[float, float]


class Rank(NamedTuple):
    """One GPU of one process, or a process with no GPU. The four parts add up to `seconds`."""

    rank: int | None
    file: str
    process: str
    device: str | None
    step_lengths: tuple[float, ...]  # in seconds; empty if no steps are marked
    seconds: float
    compute: float
    communication: float  # that no compute overlaps
    data_loading: float
    idle: float
    uploads: float  # the part of data loading in which a copy to the GPU ran
    has_loader: bool
    collectives: int
    collective_seconds: float  # overlapped or not
    waits: tuple[float, ...]  # the same in each step, less the first collective
    cut_off: bool

    @property
    def steps(self) -> int | None:
        return len(self.step_lengths) or None

    def share(self, part: str) -> float:
        return float(getattr(self, part) / self.seconds)


def split(events: Events) -> Iterator[Rank]:
    """In the order of the GPUs. Where any process used one, the others are only its helpers."""
    on_gpus = [
        (name, key, process, device)
        for key, process in events.processes.items()
        for name, device in process.devices.items()
    ]
    if events.rank is not None and len(on_gpus) > 1:
        work = [sum(end - start for g in d.values() for start, end in g) for *_, d in on_gpus]
        on_gpus = [each for each, w in zip(on_gpus, work, strict=True) if w >= STRAY * max(work)]
    on_gpus.sort(key=lambda each: (len(each[0]), each[0]))
    if len({name for name, *_ in on_gpus}) < len(on_gpus):  # several processes see a GPU 0
        on_gpus.sort(key=lambda each: each[1])
    for name, key, process, device in on_gpus:
        yield from _rank(events, key, name, process, device)
    if not on_gpus:
        for key, process in events.processes.items():
            if process.operators:
                operators = union(*(intervals for intervals, _ in process.operators.values()))
                yield from _rank(events, key, None, process, GpuWork(Intervals, compute=operators))


def _rank(
    events: Events, key: str, name: str | None, process: TracedProcess, device: GpuWork
) -> Iterator[Rank]:
    loader = process.ranges["loader"]
    collectives = device["collectives"] or process.ranges["collective"]
    communication = union(device["collectives"], process.ranges["collective"])
    layers = {
        "compute": device["compute"],
        "communication": communication,
        "uploads": device["uploads"],
        "loader": loader,
    }
    if name is None:  # the operators that a loader runs are loading
        layers = {"loader": loader} | layers
    everything = union(*layers.values())
    steps = _steps(process, everything)
    windows = steps or [(everything.starts[0], everything.ends[-1])]
    if not (seconds := sum(end - start for start, end in windows) / 1e6):
        return
    # Each layer gets the time that those before it leave uncovered.
    parts, covered, before = {}, Intervals(), 0.0
    for part, layer in layers.items():
        covered = union(covered, layer)
        now = sum(_within(covered, windows))
        parts[part], before = max(now - before, 0), now
    # Profilers start at different moments, and the first collective absorbs the difference.
    settled = min(collectives)[1] if len(collectives) > 1 and len(windows) == 1 else float("-inf")
    yield Rank(
        events.rank,
        events.path,
        key,
        name,
        tuple((end - start) / 1e6 for start, end in steps),
        seconds,
        parts["compute"],
        parts["communication"],
        parts["uploads"] + parts["loader"],
        max(seconds - before, 0),
        parts["uploads"],
        bool(loader),
        sum(windows[0][0] <= start <= windows[-1][1] for start in collectives.starts),
        sum(_within(communication, windows)),
        tuple(_within(communication, [(max(start, settled), end) for start, end in windows])),
        events.cut_off,
    )


def _steps(process: TracedProcess, work: Intervals) -> list[Window]:
    steps = list(process.ranges["profiler"] or process.ranges["named"])
    if not steps and process.optimizers:
        ends = max(process.optimizers.values(), key=len)
        return list(pairwise(sorted(set(ends))))
    steps = sorted({step for step in steps if step[1] > step[0]})
    if not steps:
        return []
    # A GPU runs behind its host. What it does after the last step was launched in that step.
    lags = 0 < process.last_launch <= steps[-1][1]
    lengths = [end - start for start, end in steps]
    if len(steps) > 1 and lengths[-1] < STUB * median(lengths[:-1]):
        del steps[-1]
    if lags:
        steps[-1] = steps[-1][0], max(steps[-1][1], work.ends[-1])
    return [(start, min(end, after)) for (start, end), (after, _) in pairwise(steps)] + steps[-1:]


def _within(disjoint: Intervals, windows: Sequence[Window]) -> Iterator[float]:
    """The seconds that fall in each window."""
    starts, ends = disjoint.starts, disjoint.ends
    for start, end in windows:
        inside = range(bisect_right(ends, start), bisect_left(starts, end))
        yield sum(max(min(ends[n], end) - max(starts[n], start), 0) for n in inside) / 1e6
