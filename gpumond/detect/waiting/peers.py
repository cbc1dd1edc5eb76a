"""Who waits for whom: the suspect is the GPU that does not wait.

Where waiting is not measured, it is inferred. Ranks in step do the same work, so a peer shows how
long that work takes.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from math import inf, sqrt
from typing import Any, NamedTuple

from gpumond.detect import constants as c
from gpumond.detect.gpu_state import GpuState
from gpumond.detect.history import Window
from gpumond.detect.waiting.baseline import work_ratio
from gpumond.model.evidence import Load
from gpumond.model.readings import CONTEXT_BYTES


class Rank(NamedTuple):
    """A GPU, over the window in which it is compared."""

    gpu: GpuState
    window: Window


Shares = dict[tuple[GpuState, GpuState], float]  # of `share_behind`, by waiter and peer


class Holdup(NamedTuple):
    suspects: tuple[GpuState, ...]  # the one that costs most comes first
    waiters: dict[GpuState, float]  # the share of the time that each waits

    @property
    def typical(self) -> GpuState:
        return sorted(self.waiters, key=self.waiters.__getitem__)[len(self.waiters) // 2]


def ranks_between(gpus: Iterable[GpuState], *span: float) -> list[Rank]:
    """For the arguments of `History.between`."""
    return [Rank(gpu, window) for gpu in gpus if (window := gpu.history.between(*span))]


def taking_part(gpus: Sequence[GpuState]) -> list[GpuState]:
    """Without the idle GPUs that the job has never used, or that had already finished."""
    busy = [gpu for gpu in gpus if gpu.unused_since == inf]
    if len(busy) in (0, len(gpus)):
        return list(gpus)
    stopped = min(g.mode_since if g.mode == "spinning" else g.history.edges[-1] for g in busy)
    least_watts = min(gpu.watts for gpu in busy)
    loaded = min(c.LOADED_BYTES, *((gpu.memory_used or 0) / 2 for gpu in busy))

    def takes_part(gpu: GpuState) -> bool:
        if gpu.has_worked:
            few = gpu.mode_samples < c.RECENT_SAMPLES  # sparse readings of a stall may all be zero
            return few or gpu.unused_since >= stopped - c.STOP_SECONDS
        if gpu.memory_used is not None and gpu.memory_used < CONTEXT_BYTES:
            return False
        return (gpu.memory_used or -1) >= loaded or gpu.watts >= c.AWAKE * least_watts

    return [gpu for gpu in gpus if not gpu.is_unused or takes_part(gpu)]


class Peers(NamedTuple):
    """Compares the GPUs of one job."""

    spread: float  # by how much the power of like cards may differ for the same work
    in_step: bool = True  # False once one has finished and others have worked on

    def find_holdup(
        self, ranks: Sequence[Rank], least: float, sigmas: float, known: Shares | None = None
    ) -> Holdup | None:
        """Looks for GPUs that others wait for, and that those others are not outnumbered by.

        Searches of the same ranks may share `known`, so that no pair is compared twice.
        """
        known = {} if known is None else known

        def behind(waiter: Rank, peer: Rank) -> float:
            if (pair := (waiter.gpu, peer.gpu)) not in known:
                known[pair] = self.share_behind(waiter, peer)
            return known[pair]

        busy = sorted(filter(_may_wait, ranks), key=_load)
        # The typical GPU, and then the lightest, whose group may be a small part of the job.
        for place in dict.fromkeys([(len(busy) - 1) // 2, 0, len(busy) - 1] if busy else []):
            waiter = busy[place]
            found = [
                rank
                for rank in ranks
                if rank is not waiter
                and self._may_lead(rank, waiter, least)
                and behind(waiter, rank) >= least
                and self.beyond_chance(waiter, rank, sigmas)
            ]
            if not found:
                continue
            if len(found) > 1:
                found.sort(key=partial(behind, waiter), reverse=True)
                # One that does the waiter's own work in less time is surely of its group.
                found = [rank for rank in found if self.does_same_work(waiter, rank)] or found
            first = found[0]
            suspects = [first, *(rank for rank in found[1:] if behind(rank, first) < least)]
            shares = {rank.gpu: behind(rank, first) for rank in busy if rank not in suspects}
            waiters = {gpu: share for gpu, share in shares.items() if share >= least / 2}
            if len(suspects) > len(waiters):  # the others may run another program
                suspects = [rank for rank in suspects if _has_footprint_of(rank.gpu, waiter.gpu)]
            if 0 < len(suspects) <= len(waiters):
                return Holdup(tuple(rank.gpu for rank in suspects), waiters)
        return None

    def _may_lead(self, peer: Rank, waiter: Rank, least: float) -> bool:
        """A quick test. Where it fails, `share_behind` is under `least`."""
        ours, theirs = waiter.window, peer.window
        return (
            ours.busy - theirs.busy >= least
            or bool(ours.waiting)
            or ours.watts < (1 - self.spread * c.CONFIRMED_SPREAD) * _comparable_watts(waiter, peer)
            or _is_slower(peer, waiter, c.SLOW_CLOCK)
        )

    def share_behind(self, waiter: Rank, peer: Rank) -> float:
        """The share of its time that one GPU waits, if it waits for the other; else 0."""
        ours, theirs = waiter.window, peer.window
        spun = max(0, min(ours.spinning, ours.busy - theirs.busy)) if ours.spinning else 0
        # A peer at rest may have finished, so that only plain spinning is waiting for it.
        if _rests(peer) or _works_on(waiter.gpu, peer.gpu):
            return spun
        known = max(spun, _measured_lead(ours, theirs))
        if ours.complete or ours.busy < c.BUSY or (worked := self._worked(waiter, peer)) is None:
            return known
        return max(known, ours.busy - max(worked, least_work(waiter)))

    def _worked(self, waiter: Rank, peer: Rank) -> float | None:
        """How long the waiter's work would keep it busy. None if the two are not in step."""
        (gpu, ours), theirs = waiter, peer.window
        if _is_slower(waiter, peer, c.LOWER_CLOCK):
            return None
        change = usual_work_ratio(waiter)
        fallen = change is not None and change < 1 - self.spread
        watts = _comparable_watts(waiter, peer)
        lighter = ours.watts < (1 - self.spread * (c.CONFIRMED_SPREAD if fallen else 1)) * watts
        by_memory = _memory_ratio(ours, theirs)
        if not lighter and theirs.busy >= c.BUSY and _is_slower(peer, waiter, c.SLOW_CLOCK):
            # A slowed GPU does the same work on no more power, and takes longer over it.
            clocks = (theirs.clock or 0) / (ours.clock or 1)
            return change if by_memory is None else theirs.busy * clocks * by_memory
        if self._does_more(waiter, peer) or not (fallen or _are_alike(gpu, peer.gpu)):
            return None
        # In step, one rank's gain is the others' loss. Who works as much as ever has lost nothing.
        as_active = c.OTHER_WORK * (ours.memory or 0) >= gpu.baseline.memory
        unchanged = change is not None and change < 1 + self.spread and as_active
        if not fallen and (unchanged or not (self.in_step or self.does_same_work(waiter, peer))):
            return None
        if not lighter:
            return theirs.busy
        by_power = work_ratio(ours.watts, watts, gpu.floor)
        return theirs.busy * (by_power if by_memory is None else (by_power + by_memory) / 2)

    def does_same_work(self, one: Rank, other: Rank) -> bool:
        return not self._does_more(one, other) and not self._does_more(other, one)

    def _does_more(self, rank: Rank, peer: Rank) -> bool:
        ours, theirs = rank.window, peer.window
        spinning = c.SPIN_WATTS * max(0, ours.busy - theirs.busy)
        most = (1 + self.spread) * _comparable_watts(rank, peer) + spinning
        more = ours.watts - most
        if more > 0 and more > _noise(ours, ours.watts_variance, theirs.watts_variance):
            return True
        if ours.memory is None or theirs.memory is None:
            return False
        more = ours.memory - (c.OTHER_WORK * theirs.memory + c.SILENT_MEMORY)
        return more > 0 and more > _noise(ours, ours.memory_variance, theirs.memory_variance, 1)

    def beyond_chance(self, waiter: Rank, peer: Rank, sigmas: float) -> bool:
        """One reading of a stalling GPU is anything from 0 to 100%, so a few prove nothing."""
        ours, theirs = waiter.window, peer.window
        if _measured_lead(ours, theirs) >= c.HINT_SIGMAS * c.SM_TOLERANCE:
            return True
        noise = _noise(ours, ours.busy_variance, theirs.busy_variance, c.COIN_VARIANCE, sigmas)
        if ours.busy - theirs.busy > noise or _is_slower(peer, waiter, c.SLOW_CLOCK):
            return True
        more = (1 - self.spread * c.CONFIRMED_SPREAD) * _comparable_watts(waiter, peer) - ours.watts
        prior = (self.spread * ours.watts) ** 2
        return more > _noise(ours, ours.watts_variance, theirs.watts_variance, prior, sigmas)


def least_work(rank: Rank) -> float:
    """Its memory moves only while it works, and it cannot have worked above its limit."""
    gpu, window = rank
    most = gpu.limit or gpu.baseline.ceiling
    return max(work_ratio(window.watts, most, gpu.floor + c.SPIN_WATTS), window.memory or 0)


def usual_work_ratio(rank: Rank) -> float | None:
    """By its power, the work that it does while busy, over what it usually does."""
    gpu, window = rank
    usual = gpu.baseline
    if not usual.knows_usual or not window.busy:
        return None
    return work_ratio(window.watts, usual.watts, gpu.floor) * usual.busy / window.busy


def mean_load(ranks: Sequence[Rank]) -> Load:
    def mean(values: Sequence[Any]) -> Any:
        return None if None in values else sum(values) / len(values)

    means = [(window.busy, window.watts, window.memory, window.clock) for _, window in ranks]
    return Load._make(map(mean, zip(*means, strict=True)))


def _may_wait(rank: Rank) -> bool:
    return rank.window.busy >= c.BUSY or bool(rank.window.spinning or rank.window.waiting)


def _measured_lead(ours: Window, theirs: Window) -> float:
    """How much more a GPU waits than a peer, unless the peer too waits for most of that time."""
    if ours.waiting is None:
        return 0
    most = theirs.busy
    if theirs.waiting is not None:
        most = theirs.waiting + theirs.unmeasured * theirs.busy
    return ours.waiting - most if most <= ours.waiting / 2 else 0


def _noise(
    window: Window, one: float, other: float, prior: float = 0, sigmas: float = c.HINT_SIGMAS
) -> float:
    """Of a difference of means. Deviations add up, since ranks may swing against each other."""
    count = window.independent
    return sigmas * sqrt(((sqrt(one) + sqrt(other)) ** 2 + prior / count) / count)


def _load(rank: Rank) -> tuple[float, float]:
    return rank.window.watts / (rank.gpu.rating or 1), rank.window.busy


def _rests(rank: Rank) -> bool:
    gpu, window = rank
    still = window.busy <= c.IDLE and window.has_flat_power
    return still and window.watts <= c.highest_floor(gpu.rating)


def _works_on(gpu: GpuState, peer: GpuState) -> bool:
    """Ranks in step stop together."""
    return peer.is_unused and gpu.make == peer.make and gpu.watts > c.spin_watts(peer.watts)


def _comparable_watts(rank: Rank, peer: Rank) -> float:
    """What the peer would draw if it were this very card."""
    ours, theirs = rank.gpu.baseline, peer.gpu.baseline
    known = ours.knows_usual and theirs.knows_usual and theirs.watts
    return peer.window.watts * (ours.watts / theirs.watts if known else 1)


def _memory_ratio(ours: Window, theirs: Window) -> float | None:
    if ours.memory is None or not theirs.memory or theirs.memory < c.TELLING_MEMORY:
        return None
    return ours.memory / theirs.memory


def _are_alike(one: GpuState, other: GpuState) -> bool:
    ours, theirs = one.memory_used or 0, other.memory_used or 0
    comparable = ours <= c.OTHER_PROGRAM * theirs and theirs <= c.OTHER_PROGRAM * ours
    return comparable and one.make == other.make


def _has_footprint_of(one: GpuState, other: GpuState) -> bool:
    ours, theirs = one.memory_used or 0, other.memory_used or 0
    return abs(ours - theirs) <= c.SAME_FOOTPRINT * theirs


def _is_slower(rank: Rank, peer: Rank, ratio: float) -> bool:
    ours, theirs = rank.window.clock, peer.window.clock
    return bool(ours and theirs and ours < ratio * theirs and rank.gpu.make == peer.gpu.make)
