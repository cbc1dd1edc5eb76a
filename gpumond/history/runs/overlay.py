"""Merges several streams of frames by time, as if one stream had all the GPUs."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from operator import itemgetter

from gpumond.model.errors import UserError
from gpumond.model.gpu import Gpu
from gpumond.model.job import Allocation, Job
from gpumond.model.readings import POWER
from gpumond.model.snapshot import Frame

MAX_AGE_SECONDS = 30  # of a reading from one file that fills in what another lacks
_MAX_CLASHES = 60  # frames in a row in which two files give one GPU very different power


def overlay(streams: Sequence[Iterable[Frame]]) -> Iterator[Frame]:
    """A frame comes as often as from the fastest stream.

    Where no stream covers a time, an empty frame keeps it from being counted.
    """
    latest: dict[int, tuple[Frame, float]] = {}  # by stream, with the time until which it is valid
    unsent: set[int] = set()
    clashes: Counter[str] = Counter()
    now = 0.0
    events = heapq.merge(*(_with_expiry(n, s) for n, s in enumerate(streams)), key=itemgetter(0))
    for time, stream, frame, until in events:
        over = all(end < time for _, end in latest.values())
        if unsent and (over or stream in unsent):
            yield _union(now, latest, unsent, clashes)
            unsent.clear()
            latest = {n: pair for n, pair in latest.items() if pair[1] >= time}
        if over and now:
            yield Frame(time, ())
        latest[stream], now = (frame, until), time
        unsent.add(stream)
    if unsent:
        yield _union(now, latest, unsent, clashes)


def _with_expiry(stream: int, frames: Iterable[Frame]) -> Iterator[tuple[float, int, Frame, float]]:
    """A frame is valid until the next. The detector ignores a repeat by its `read_at`."""
    for frame, following in pairwise(chain(frames, [None])):
        assert frame is not None
        yield frame.time, stream, frame, (following or frame).time


def _union(
    time: float, latest: Mapping[int, tuple[Frame, float]], unsent: set[int], clashes: Counter[str]
) -> Frame:
    """A GPU that is in several frames has the readings of all, the newest of each.

    A frame may be in several unions, but its samples of ranks are only in the first.
    """
    frames = sorted((frame for frame, _ in latest.values()), key=lambda frame: frame.time)
    gpus: dict[str, Gpu] = {}
    jobs: dict[tuple[str, str], Job] = {}
    phase = None
    for frame in frames:
        for gpu in frame.gpus:
            known = gpus.get(gpu.card.key)
            if known:
                _check_alike(known, gpu, clashes)
            gpus[gpu.card.key] = _merged(known, gpu) if known else gpu
        for job in frame.allocation.jobs:
            holds = (*jobs.get((job.id, job.run), job).holds, *job.holds)
            jobs[job.id, job.run] = job._replace(holds=tuple(dict.fromkeys(holds)))
        phase = phase if frame.phase is None else frame.phase
    ranks = {(r.node, r.main.pid): r for n in sorted(unsent) for r in latest[n][0].ranks}
    return Frame(
        time,
        tuple(gpus.values()),
        Allocation(tuple(jobs.values())),
        phase,
        ranks=tuple(ranks.values()),
        gpu_phases=_gpu_phases(frames),
    )


def _gpu_phases(frames: Sequence[Frame]) -> dict[str, str]:
    """The phase of the GPU's own process, or else that of a run which recorded the GPU."""
    if not any(frame.phase or frame.gpu_phases for frame in frames):
        return {}
    names = {gpu.card.key: "" for frame in frames for gpu in frame.gpus}
    names |= {gpu.card.key: frame.phase for frame in frames if frame.phase for gpu in frame.gpus}
    # A task that is on several GPUs may have no more than a stray context on this one.
    for frame in sorted(frames, key=lambda frame: -len(frame.gpu_phases)):
        names |= frame.gpu_phases
    return names


def _check_alike(one: Gpu, other: Gpu, clashes: Counter[str]) -> None:
    """Two nodes may share a name such as localhost, or a UUID that was made anonymous."""
    low, high = sorted(gpu.values.get(POWER, 0) for gpu in (one, other))
    at_once = abs((one.read_at or 0) - (other.read_at or 0)) <= MAX_AGE_SECONDS
    clashes[one.card.key] = clashes[one.card.key] + 1 if at_once and 0 < low < high / 2 else 0
    if clashes[one.card.key] == _MAX_CLASHES:
        raise UserError(
            f"two logs name the same node or UUID, but keep giving GPU {one.card.index} different "
            f"power at one time ({low:.0f} W and {high:.0f} W); if they are of two nodes, give "
            "each its own host name and UUIDs, or report them one by one"
        )


def _merged(older: Gpu, newer: Gpu) -> Gpu:
    fresh = newer.read_at and older.read_at and newer.read_at - older.read_at <= MAX_AGE_SECONDS
    values = {**older.values, **newer.values} if fresh else newer.values
    return newer._replace(card=older.card, values=values)
