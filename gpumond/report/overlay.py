"""Lays the frames of several sources over one another, as if one source had seen all the GPUs."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from operator import itemgetter

from gpumond.model.gpu import Gpu
from gpumond.model.job import Allocation, Job
from gpumond.model.snapshot import Frame

LEND_SECONDS = 30  # for which one file's readings fill in what another lacks


def overlay(sources: Sequence[Iterable[Frame]]) -> Iterator[Frame]:
    """A frame comes as often as from the fastest source.

    Where no source covers a time, a frame with no GPU and no job makes that time nobody's.
    """
    if len(sources) == 1:
        yield from sources[0]
        return
    latest: dict[int, tuple[Frame, float]] = {}  # by source, with the time until which it stands
    unsent: set[int] = set()
    now = 0.0
    events = heapq.merge(*(_standing(n, s) for n, s in enumerate(sources)), key=itemgetter(0))
    for time, source, frame, until in events:
        over = all(end < time for _, end in latest.values())
        if unsent and (over or source in unsent):
            yield _union(now, (frame for frame, _ in latest.values()))
            unsent.clear()
            latest = {n: pair for n, pair in latest.items() if pair[1] >= time}
        if over and now:
            yield Frame(time, ())
        latest[source], now = (frame, until), time
        unsent.add(source)
    if unsent:
        yield _union(now, (frame for frame, _ in latest.values()))


def _standing(source: int, frames: Iterable[Frame]) -> Iterator[tuple[float, int, Frame, float]]:
    """A frame stands until the next. The detector knows by `read_at` that it brings no news."""
    for frame, following in pairwise(chain(frames, [None])):
        assert frame is not None
        yield frame.time, source, frame, (following or frame).time


def _union(time: float, frames: Iterable[Frame]) -> Frame:
    """A GPU that is in several frames has the readings of all, the newest of each."""
    gpus: dict[str, Gpu] = {}
    jobs: dict[tuple[str, str], Job] = {}
    phase = None
    for frame in sorted(frames, key=lambda frame: frame.time):
        for gpu in frame.gpus:
            known = gpus.get(gpu.card.key)
            gpus[gpu.card.key] = _both(known, gpu) if known else gpu
        for job in frame.allocation.jobs:
            holds = (*jobs.get((job.id, job.run), job).holds, *job.holds)
            jobs[job.id, job.run] = job._replace(holds=tuple(dict.fromkeys(holds)))
        phase = phase if frame.phase is None else frame.phase
    return Frame(time, tuple(gpus.values()), Allocation(tuple(jobs.values())), phase)


def _both(older: Gpu, newer: Gpu) -> Gpu:
    fresh = newer.read_at and older.read_at and newer.read_at - older.read_at <= LEND_SECONDS
    values = {**older.values, **newer.values} if fresh else newer.values
    return newer._replace(card=older.card, values=values)
