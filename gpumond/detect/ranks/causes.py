"""What holds a rank up. CPU time alone proves nothing: under NCCL, a rank that waits spins."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpumond.detect import constants as c
from gpumond.detect.ranks.places import WAITS
from gpumond.detect.ranks.rank import Rank
from gpumond.detect.ranks.track import Tally
from gpumond.model.rank import HostCause, Shortage


class Cause(NamedTuple):
    name: HostCause | None = None
    in_loader: bool = False
    shortage: Shortage | None = None
    thread: Tally | None = None  # that it waits for


# What a thread can be seen to sleep for, and the share of its time for which it did.
SLEEPS: dict[HostCause, Callable[[Tally], float]] = {
    "storage": lambda thread: thread.share(thread.reading),
    "lock": lambda thread: thread.waiting_for("lock"),
    "network": lambda thread: thread.waiting_for("network"),
}


def cause_of(rank: Rank) -> Cause:
    """Of a rank that is known to be late. It has no name unless the samples show one."""
    if rank.gone or rank.stopped:
        return Cause("gone" if rank.gone else "stopped")
    if rank.main.samples < c.RANK_SAMPLES and not rank.main.spots:
        return Cause()
    if has_ended(rank):
        return Cause("main_ended")
    if loader_is_behind(rank):
        return _loader_cause(rank)
    if shortage := shortage_of(rank):
        return Cause("short_of_cpu", False, shortage)
    return _cause_at_odd_line(rank)


def _cause_at_odd_line(rank: Rank) -> Cause:
    main, activity = rank.main, rank.odd_spot.activity if rank.odd_spot else None
    gaps = {name: _above_usual(rank, share) for name, share in SLEEPS.items()}
    if gaps[longest := max(gaps, key=gaps.__getitem__)] >= c.RANK_GAP:
        return Cause(longest, activity == "loading")
    if activity == "loading":  # a loader with no workers
        return _loading_cause(main, main.doing("loading"))
    if activity not in WAITS and (thread := awaited_thread(rank)):
        return Cause("slow_thread", thread=thread)
    if activity == "idle" and min(main.doing("idle"), _at_work(rank.loader)) >= c.RANK_GAP:
        return _loader_cause(rank)
    is_own = activity not in WAITS and _is_not_waiting(rank) and not _sleeps_for_unknown(rank)
    return Cause("own_code" if is_own else None)


def _above_usual(rank: Rank, share: Callable[[Tally], float]) -> float:
    return rank.above_usual(lambda one: share(one.main))


def has_ended(rank: Rank) -> bool:
    """Every program passes through its exit, so it must have stayed there."""
    main = rank.main
    return main.samples >= c.RANK_SAMPLES and main.waiting_for("exit") >= c.SATURATED


def awaited_thread(rank: Rank) -> Tally | None:
    """The one thread that is at work while the main one waits for a thread.

    A heartbeat is always at its line too. It is told apart by being so in the peers as well, or by
    sleeping while another thread computes.
    """

    def at_work(one: Rank, work: str) -> float:
        thread = one.main.threads.get(work)
        return thread.samples / one.main.stacks if thread else 0

    if (waited := rank.main.waiting_for("thread")) < c.RANK_GAP:
        return None
    threads = [
        thread
        for work, thread in rank.main.threads.items()
        if at_work(rank, work) >= waited / 2
        and rank.above_usual(partial(at_work, work=work)) >= c.RANK_GAP
    ]
    threads = [thread for thread in threads if thread.cpu >= c.RANK_GAP] or threads
    return threads[0] if len(threads) == 1 else None


def loader_is_behind(rank: Rank) -> bool:
    loader, awaited = rank.loader, rank.main.doing("idle")
    if loader.busy < c.SATURATED:
        return False
    if rank.main.stacks >= c.ENOUGH_STACKS and not awaited and loader.count("loading", "idle"):
        return False  # it only just keeps up
    # A child that no peer has is rather a logger or a server than a loader.
    alone = rank.peers and not any(peer.loader.samples for peer in rank.peers)
    if alone and not (awaited or loader.count("loading")):
        return False
    return rank.above_usual(lambda one: one.loader.busy) >= c.RANK_GAP or awaited >= c.RANK_GAP


def _loader_cause(rank: Rank) -> Cause:
    if rank.loader.share(rank.loader.stopped) >= c.RANK_GAP:
        return Cause("stopped", True)
    if shortage := shortage_of(rank, in_loader=True):
        return Cause("short_of_cpu", True, shortage)
    return _loading_cause(rank.loader, _at_work(rank.loader))


def _at_work(loader: Tally) -> float:
    """A few stacks may catch a brief task by chance. They count only for waits that they name."""
    return max(loader.busy, loader.waiting_for("lock"), loader.waiting_for("network"))


def _loading_cause(loader: Tally, share: float) -> Cause:
    """What took most of this share of its time."""
    if loader.runnable >= share / 2 > loader.share(loader.reading + loader.blocked):
        return Cause("busy_loader", True)
    longest = max(SLEEPS, key=lambda name: SLEEPS[name](loader))
    return Cause(longest if SLEEPS[longest](loader) >= share / 2 else None, True)


def shortage_of(rank: Rank, in_loader: bool = False) -> Shortage | None:
    """A crowded machine queues everyone, so a queue counts only where this rank is worse off."""

    def thread(one: Rank) -> Tally:
        return one.loader if in_loader else one.main

    def cpus(one: Rank) -> int:
        return len((in_loader and one.track.last.loader_cpus) or one.track.last.cpus or ())

    def contention(one: Rank) -> float:
        tallies = (one.main, one.loader) if in_loader else (one.main,)
        queue = sum(tally.queue for tally in tallies)
        return queue / sum(tally.runnable for tally in tallies) if queue else 0

    if rank.above_usual(lambda one: one.throttled) >= c.QUEUED:
        return "quota"
    if (ours := thread(rank)).queue < c.QUEUED:
        return None
    queued, fewer_cpus = ours.queue / ours.runnable, 0 < cpus(rank) < rank.usual(cpus)
    worse_off = queued - rank.usual(contention) >= c.CONTENDED
    if ours.cpu <= c.MORE_CPU * rank.usual(lambda one: thread(one).cpu):
        # It has the same work, and takes longer over it.
        is_short = worse_off or rank.above_usual(lambda one: thread(one).queue) >= c.QUEUED
    else:
        is_limited = worse_off or fewer_cpus or rank.throttled >= c.QUEUED
        is_short = is_limited and queued >= c.MOSTLY_QUEUED
    return (cpu_limit(rank) or ("pinned" if fewer_cpus else "run_queue")) if is_short else None


def cpu_limit(rank: Rank) -> Shortage | None:
    """A quota, or more ranks than cores pinned here though the job has other cores."""
    if rank.throttled >= c.QUEUED:
        return "quota"
    last = rank.track.last
    cpus, samples = set(last.cpus or ()), (one.track.last for one in rank.job if one is not rank)
    others = [set(other.cpus) for other in samples if other.cpus and other.node == last.node]
    has_more = len(cpus) < (last.parent_cpus or 0) or any(other - cpus for other in others)
    is_crowded = 0 < len(cpus) < 1 + sum(other <= cpus for other in others)
    return "shared_cores" if has_more and is_crowded else None


def _is_not_waiting(rank: Rank) -> bool:
    """It is elsewhere, sleeps by its own choice, or runs while its GPU or its peers wait."""
    gaps = [
        rank.above_usual(lambda one: one.main.share(one.main.timed)),
        rank.above_usual(lambda one: one.main.cpu),
    ]
    if spot := rank.odd_spot:
        gaps += [rank.excess(spot), -rank.above_usual(lambda one: one.main.doing(*WAITS))]
    return max(gaps) >= c.RANK_GAP or rank.main.runnable >= c.STILL


def _sleeps_for_unknown(rank: Rank) -> bool:
    """Whether its time at its odd line may be a wait for something that we cannot see."""
    main, spot = rank.main, rank.odd_spot
    if spot is None:
        return False
    asleep = main.share(main.polling + main.hidden + main.blocked - main.timed)
    unknown = max(asleep - main.doing(*WAITS), main.waiting_for("thread"))
    return unknown > main.spots[spot] / main.stacks / 2
