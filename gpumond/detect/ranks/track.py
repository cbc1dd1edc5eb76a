"""One process's past, in bounded memory."""

from typing import NamedTuple

from gpumond.detect import constants as c
from gpumond.detect.ranks.tally import Record, Tally, joined, record_of
from gpumond.model.rank import RankSample, Refusal


class Rank(NamedTuple):
    """A process over the time that is judged."""

    last: RankSample
    main: Tally
    loader: Tally  # the busiest: batches come in turn, so the slowest worker sets the pace
    throttled: float
    stopped: bool
    gone: bool

    @property
    def restricted(self) -> bool:
        tallies = self.main, self.loader
        hidden = sum(t.hidden for t in tallies)  # the owner too misses a thread that just woke
        return hidden > sum(t.polling + t.blocked for t in tallies)


def busy(loader: Tally) -> float:
    """The share of its time for which a loader is known to have had work."""
    by_state = loader.cpu + loader.queue + loader.share(loader.reading + loader.blocked)
    if loader.stacks >= min(c.ENOUGH_STACKS, loader.samples) and loader.count("loading", "idle"):
        return 1 - loader.doing("idle")  # this also sees a wait for the network, which polls
    return min(1, by_state + loader.share(loader.stopped))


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
        records.append(record_of(self.seen, self.last if records else None, time, sample))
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

    def between(self, start: float, end: float, gone: bool = False) -> Rank:
        records = [one for one in self._records if start <= (one.start + one.end) / 2 <= end]
        records = records or [one for one in self._records if start <= one.end <= end]
        if gone or not records:
            return Rank(self.last, Tally(), Tally(), 0, False, gone)
        whole, main = joined(records), joined(records[-2:]).main
        # A debugger or a profiler stops a process for an instant, so one sample is not enough.
        stopped = main.stopped == main.samples or (
            whole.main.stopped > 1 and whole.main.share(whole.main.stopped) >= c.RANK_GAP
        )
        seconds = whole.end - whole.start
        throttled = whole.throttled_seconds / seconds if seconds else 0
        loader = max(whole.loaders, key=lambda t: busy(t) * t.samples, default=Tally())
        return Rank(self.last, whole.main, loader, throttled, stopped, False)
