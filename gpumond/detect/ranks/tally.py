"""What a process did over some time, in sums that can be added."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import NamedTuple

from gpumond.detect import constants as c
from gpumond.detect.ranks.places import Activity, Spot, spot_of
from gpumond.model.rank import RankSample, TaskSample

_NO_SPOTS: Mapping[Spot, int] = {}


class Tally(NamedTuple):
    """Of one thread."""

    seconds: float = 0  # that the next two cover
    cpu_seconds: float = 0
    queue_seconds: float = 0
    samples: int = 0  # and of those, how many found it:
    running: int = 0
    stopped: int = 0
    reading: int = 0  # asleep for storage
    polling: int = 0  # asleep for another process or thread
    blocked: int = 0  # asleep for something else
    hidden: int = 0  # asleep, and we may not see what for
    spots: Mapping[Spot, int] = _NO_SPOTS

    @property
    def cpu(self) -> float:
        return self.cpu_seconds / self.seconds if self.seconds else self.share(self.running)

    @property
    def queue(self) -> float:
        return self.queue_seconds / self.seconds if self.seconds else 0

    @property
    def stacks(self) -> int:
        return sum(self.spots.values())

    def share(self, samples: int) -> float:
        return samples / self.samples if self.samples else 0

    def count(self, *activities: Activity) -> int:
        return sum(times for spot, times in self.spots.items() if spot.activity in activities)

    def doing(self, *activities: Activity) -> float:
        return self.count(*activities) / self.stacks if self.spots else 0


class Record(NamedTuple):
    """Of a rank. A loader that replaces another, as at each epoch, continues its tally."""

    start: float
    end: float
    main: Tally = Tally()
    loaders: tuple[Tally, ...] = ()
    throttled_seconds: float = 0


def record_of(start: float, before: RankSample | None, end: float, now: RankSample) -> Record:
    earlier = {task.pid: task for task in (before.main, *before.loaders)} if before else {}
    main, *loaders = (_tally(earlier.get(t.pid), t, end - start) for t in (now.main, *now.loaders))
    throttled = _rise(before.throttled_seconds if before else None, now.throttled_seconds)
    return Record(start, end, main, tuple(loaders), throttled or 0)


def joined(records: list[Record]) -> Record:
    loaders = zip_longest(*(record.loaders for record in records), fillvalue=Tally())
    return Record(
        records[0].start,
        records[-1].end,
        total(record.main for record in records),
        tuple(map(total, loaders)),
        sum(record.throttled_seconds for record in records),
    )


def total(tallies: Iterable[Tally]) -> Tally:
    *columns, seen = zip(*tallies, strict=True)
    spots: Counter[Spot] = Counter()
    for some in seen:
        for spot, times in some.items():
            spots[spot] += times
    # Rare lines lose their place, and still count in the shares.
    for spot, times in spots.most_common()[c.RANK_SPOTS :]:
        del spots[spot]
        spots[Spot(None, None, spot.activity)] += times
    return Tally._make((*map(sum, columns), spots or _NO_SPOTS))


def _rise(before: float | None, now: float | None) -> float | None:
    return None if before is None or now is None or now < before else now - before


def _tally(before: TaskSample | None, now: TaskSample, seconds: float) -> Tally:
    cpu = _rise(before.cpu_seconds if before else None, now.cpu_seconds)
    queue = _rise(before.queue_seconds if before else None, now.queue_seconds)
    times = (0.0, 0.0, 0.0) if cpu is None or queue is None else (seconds, cpu, queue)
    asleep = now.state == "sleeping"
    reading = not now.polling if now.state == "disk" else bool(now.reading)
    return Tally(
        *times,
        1,
        now.state == "running",
        now.state == "stopped",
        reading,
        now.polling is True,
        asleep and now.polling is False and not reading,
        asleep and now.polling is None,
        {spot_of(now.stack): 1} if now.stack else _NO_SPOTS,
    )
