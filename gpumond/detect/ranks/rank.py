"""A rank over the time that is judged, and how it differs from its peers."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import log
from statistics import median

from gpumond.detect import constants as c
from gpumond.detect.ranks.parting import parted
from gpumond.detect.ranks.places import Spot
from gpumond.detect.ranks.track import NOTHING, Tally, Track, joined


@dataclass(eq=False)
class Rank:
    track: Track
    job: Sequence["Rank"]  # all its ranks, this one among them
    gone: bool
    main: Tally = NOTHING
    loader: Tally = NOTHING  # the busiest: batches come in turn, so the slowest sets the pace
    throttled: float = 0
    stopped: bool = False
    gpu_busy: float | None = None  # its GPU's utilization, where that is known

    @cached_property
    def peers(self) -> list["Rank"]:
        spread = self.job[:: 1 + len(self.job) // c.MOST_PEERS]
        return [other for other in spread if other is not self and other.main.samples]

    def usual(self, measure: Callable[["Rank"], float]) -> float:
        return median(map(measure, self.peers)) if self.peers else 0

    def above_usual(self, measure: Callable[["Rank"], float]) -> float:
        return measure(self) - self.usual(measure)

    def exceeds(self, counted: Callable[["Rank"], tuple[float, int]]) -> bool:
        """Whether a share of its samples is above its peers' by more than chance explains."""
        hits, samples = counted(self)
        theirs = [pair for pair in map(counted, self.peers) if pair[1]]
        if samples < c.RANK_SAMPLES or not theirs:
            return False
        share, usual = hits / samples, median(hit / of for hit, of in theirs)
        if share - usual < c.RANK_GAP:
            return False
        # A likelihood ratio, against the peers that do not stand out themselves.
        ordinary = [(hit, of) for hit, of in theirs if hit / of - usual < c.RANK_GAP]
        their_hits, of = map(sum, zip(*ordinary, strict=True))
        return contrast((hits, samples), (their_hits, of)) >= log(len(self.job) / c.RANK_CHANCE)

    def excess(self, spot: Spot) -> float:
        """The share of its stacks at a line, beyond its peers'."""
        main, others = self.main, [peer.main for peer in self.peers if peer.main.spots]
        usual = median([other.spots.get(spot, 0) / other.stacks for other in others] or [0])
        return main.spots[spot] / main.stacks - usual

    @cached_property
    def odd_spot(self) -> Spot | None:
        """The line at which it spends the most time that its peers do not."""
        spots = self.main.spots
        named = (spot for spot in spots if spot.own or spot.callee)
        return max(named, key=lambda spot: (self.excess(spot), spots[spot]), default=None)


def contrast(one: tuple[float, float], other: tuple[float, float]) -> float:
    """The log of how much likelier these hits among samples are with two rates than with one."""
    alike = _log_likelihood(one[0] + other[0], one[1] + other[1])
    return _log_likelihood(*one) + _log_likelihood(*other) - alike


def _log_likelihood(hits: float, samples: float) -> float:
    return sum(part * log(part / samples) for part in (hits, samples - hits) if part > 0)


def ranks_between(
    tracks: Iterable[Track], start: float, end: float, gone: Container[Track] = ()
) -> list[Rank]:
    job: list[Rank] = []
    for track in tracks:
        job.append(rank := Rank(track, job, track in gone))
        if rank.gone or not (records := track.between(start, end)):
            continue
        whole, lately = joined(records), joined(records[-2:]).main
        rank.main = main = whole.main
        rank.loader = max(whole.loaders, key=lambda one: one.busy * one.samples, default=NOTHING)
        seconds = whole.end - whole.start
        rank.throttled = whole.throttled_seconds / seconds if seconds else 0
        # A debugger or a profiler stops a process for an instant, so one sample is not enough.
        often = main.stopped > 1 and main.share(main.stopped) >= c.RANK_GAP
        rank.stopped = often or lately.stopped == lately.samples
    for rank, spots in zip(job, parted([one.main.spots for one in job]), strict=True):
        rank.main = rank.main._replace(spots=spots)
        rank.loader = rank.loader._replace(spots=parted([rank.loader.spots])[0])
    return job
