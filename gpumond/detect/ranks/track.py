"""What a process has done, in sums that can be added, and so in bounded memory."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

from gpumond.detect import constants as c
from gpumond.detect.ranks.places import (
    Activity,
    Spot,
    Wait,
    spot_of,
    spot_with_path,
    target_of,
    wait_of,
)
from gpumond.model.grouping import grouped
from gpumond.model.rank import RankSample, Refusal, TaskSample

_EMPTY: Mapping[Any, Any] = {}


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
    timed: int = 0  # blocked by its own choice, as in time.sleep
    locked: int = 0  # blocked for a file's lock
    remote: int = 0  # blocked for the network
    spots: Mapping[Spot, int] = _EMPTY
    waits: Mapping[Wait, int] = _EMPTY  # of its stacks
    threads: Mapping[str, "Tally"] = _EMPTY  # its process's others at work, by their function

    @property
    def cpu(self) -> float:
        return self.cpu_seconds / self.seconds if self.seconds else self.share(self.running)

    @property
    def queue(self) -> float:
        return self.queue_seconds / self.seconds if self.seconds else 0

    @property
    def runnable(self) -> float:
        return self.cpu + self.queue

    @property
    def busy(self) -> float:
        """The share of its time for which a loader is known to have had work."""
        is_sure = self.stacks >= min(c.ENOUGH_STACKS, self.samples) or self.is_asleep
        if is_sure and self.count("loading", "idle"):
            return 1 - self.doing("idle")  # this also sees a wait for the network, which polls
        return min(1, self.runnable + self.share(self.reading + self.blocked + self.stopped))

    @property
    def is_asleep(self) -> bool:
        """All the time, so that it cannot have moved between its stacks."""
        return self.seconds > 0 and self.cpu < c.ASLEEP

    @property
    def stacks(self) -> int:
        return sum(self.spots.values())

    def share(self, samples: int) -> float:
        return samples / self.samples if self.samples else 0

    def count(self, *activities: Activity) -> int:
        return sum(times for spot, times in self.spots.items() if spot.activity in activities)

    def doing(self, *activities: Activity) -> float:
        return self.count(*activities) / self.stacks if self.spots else 0

    def waiting_for(self, wait: Wait) -> float:
        """The share of its time, by the kernel or by its stacks: either may be all that we have."""
        by_kernel = {"lock": self.locked, "network": self.remote}.get(wait, 0)
        by_stacks = self.waits.get(wait, 0) / self.stacks if self.spots else 0
        return max(self.share(by_kernel), min(by_stacks, 1 - self.runnable))


NOTHING = Tally()


class Record(NamedTuple):
    """Of a rank. A loader that replaces another, as at each epoch, continues its tally."""

    start: float
    end: float
    main: Tally
    loaders: tuple[Tally, ...]
    throttled_seconds: float


def _record(start: float, before: RankSample | None, end: float, now: RankSample) -> Record:
    earlier = {task.pid: task for task in (before.main, *before.loaders)} if before else {}
    main, *loaders = (_tally(earlier.get(t.pid), t, end - start) for t in (now.main, *now.loaders))
    throttled = _rise(before.throttled_seconds if before else None, now.throttled_seconds)
    return Record(start, end, main, tuple(loaders), throttled or 0)


def joined(records: list[Record]) -> Record:
    loaders = zip_longest(*(record.loaders for record in records), fillvalue=NOTHING)
    return Record(
        records[0].start,
        records[-1].end,
        _total(record.main for record in records),
        tuple(map(_total, loaders)),
        sum(record.throttled_seconds for record in records),
    )


def _total(tallies: Iterable[Tally]) -> Tally:
    *columns, seen, waited, threads = zip(*tallies, strict=True)
    spots: Counter[Spot] = Counter()
    for some in filter(None, seen):
        spots.update(some)
    while rare := [spot for spot, _ in spots.most_common()[c.RANK_SPOTS :] if spot.path]:
        for spot in rare:  # rare paths are cut short, until they join others
            times = spots.pop(spot)
            spots[spot._replace(path=spot.path[: len(spot.path) * 3 // 4])] += times
    # Rare lines lose their place, and still count in the shares.
    for spot, times in spots.most_common()[c.RANK_SPOTS :]:
        del spots[spot]
        spots[Spot(None, None, spot.activity)] += times
    waits = sum(map(Counter, filter(None, waited)), Counter[Wait]())
    by_work = grouped(pair for some in threads for pair in some.items())
    commonest = sorted(by_work.items(), key=lambda pair: -sum(one.samples for one in pair[1]))
    others = {work: _total(its) for work, its in commonest[: c.RANK_THREADS]}
    return Tally._make((*map(sum, columns), spots or _EMPTY, waits or _EMPTY, others or _EMPTY))


def _rise(before: float | None, now: float | None) -> float | None:
    return None if before is None or now is None or now < before else now - before


def _tally(before: TaskSample | None, now: TaskSample, seconds: float) -> Tally:
    cpu = _rise(before.cpu_seconds if before else None, now.cpu_seconds)
    queue = _rise(before.queue_seconds if before else None, now.queue_seconds)
    times = (0.0, 0.0, 0.0) if cpu is None or queue is None else (seconds, cpu, queue)
    asleep = now.state == "sleeping"
    reading = not now.asleep_for and (not now.polling if now.state == "disk" else bool(now.reading))
    blocked = now.polling is False and not reading and now.state in ("sleeping", "disk")
    wait = _wait(now)
    return Tally(
        *times,
        1,
        now.state == "running",
        now.state == "stopped",
        reading,
        now.polling is True,
        blocked,
        asleep and now.polling is None,
        blocked and not now.asleep_for,
        now.asleep_for == "lock",
        now.asleep_for == "network",
        {spot_with_path(now.stack): 1} if now.stack else _EMPTY,
        {wait: 1} if wait else _EMPTY,
        _threads(now) or _EMPTY,
    )


def _wait(task: TaskSample) -> Wait | None:
    if not task.stack:
        return None
    # Workers with nothing to do wait at their queue's lock.
    is_locked_out = task.at_lock and spot_of(task.stack).activity != "idle"
    return "lock" if is_locked_out else wait_of(task.stack)


def _threads(task: TaskSample) -> Mapping[str, Tally]:
    """Of the threads of a pool, the first counts."""
    return {
        work: Tally(samples=1, running=thread.running, spots={spot_of(thread.stack): 1})
        for thread in reversed(task.threads)
        if (work := target_of(thread.stack))
    }


class Track:
    def __init__(self, time: float, sample: RankSample) -> None:
        self.first_seen = self.seen = time
        self.last = sample
        self.exited: float | None = None
        self.refusal: Refusal | None = None
        self._records: list[Record] = []

    @property
    def until(self) -> float:
        return self.seen if self.exited is None else self.exited

    def is_outlived(self, time: float) -> bool:
        return self.exited is not None and time - self.exited >= c.OUTLIVED_SECONDS

    def add(self, time: float, sample: RankSample) -> None:
        if sample.main.state == "gone":
            self.exited = time if self.exited is None else self.exited
            return
        records = self._records
        records.append(_record(self.seen, self.last if records else None, time, sample))
        self.seen, self.last = time, sample
        if sample.main.stack or sample.main.refusal:
            self.refusal = sample.main.refusal
        if len(records) > c.RANK_RECORDS:
            # Join the two that are shortest for their age, so that the recent past stays sharp.
            at = min(
                range(len(records) - 1),
                key=lambda i: (records[i + 1].end - records[i].start) / (1 + time - records[i].end),
            )
            records[at : at + 2] = [joined(records[at : at + 2])]

    def between(self, start: float, end: float) -> list[Record]:
        records = [one for one in self._records if start <= (one.start + one.end) / 2 <= end]
        return records or [one for one in self._records if start <= one.end <= end]
