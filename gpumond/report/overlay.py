"""Lays the frames of several sources over one another, as if one source had seen all the GPUs."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from operator import itemgetter

from gpumond.model.gpu import Gpu
from gpumond.model.job import Allocation, Job
from gpumond.model.snapshot import Frame
from gpumond.report.track import GAP_INTERVALS, GAP_SECONDS


def overlay(sources: Sequence[Iterable[Frame]]) -> Iterator[Frame]:
    """A frame comes as often as from the fastest source. One with no GPU marks a break."""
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
            yield Frame(now, ())
        latest[source], now = (frame, until), time
        unsent.add(source)
    if unsent:
        yield _union(now, (frame for frame, _ in latest.values()))


def _standing(source: int, frames: Iterable[Frame]) -> Iterator[tuple[float, int, Frame, float]]:
    """A frame stands until the next, but not across a gap or after the end."""
    usual = float("inf")
    for frame, following in pairwise(chain(frames, [None])):
        assert frame is not None
        interval = following.time - frame.time if following else 0
        gap = interval > max(GAP_SECONDS, GAP_INTERVALS * usual)
        usual = interval
        yield frame.time, source, frame, following.time if following and not gap else frame.time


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
    return newer._replace(card=older.card, values={**older.values, **newer.values})
