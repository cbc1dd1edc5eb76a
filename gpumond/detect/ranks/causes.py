"""What holds a rank up. CPU time alone proves nothing: under NCCL, a rank that waits spins."""

from typing import NamedTuple

from gpumond.detect import constants as c
from gpumond.detect.ranks.peers import Peers
from gpumond.detect.ranks.places import WAITS
from gpumond.detect.ranks.tally import Tally
from gpumond.detect.ranks.track import Rank, busy
from gpumond.model.rank import HostCause, Shortage


class Cause(NamedTuple):
    name: HostCause | None = None
    in_loader: bool = False
    shortage: Shortage | None = None


def cause_of(rank: Rank, peers: Peers) -> Cause:
    """Of a rank that is known to be late."""
    if rank.gone or rank.stopped:
        return Cause("gone" if rank.gone else "stopped")
    if rank.main.samples < c.RANK_SAMPLES and not rank.main.spots:
        return Cause()
    if loader_is_behind(rank, peers):
        return _loader_cause(rank, peers)
    main, spot = rank.main, peers.odd_spot
    activity = spot.activity if spot else None
    if shortage := shortage_of(rank, peers):
        return Cause("short_of_cpu", False, shortage)
    if main.share(main.reading) - peers.usual(lambda r: r.main.share(r.main.reading)) >= c.RANK_GAP:
        return Cause("storage", activity == "loading")
    if activity == "loading":  # a loader with no workers
        return Cause("busy_loader" if _computes(main, main.doing("loading")) else "storage", True)
    if activity == "idle" and rank.loader.samples and main.doing("idle") >= c.RANK_GAP:
        has_work = max(busy(rank.loader), rank.loader.doing("loading")) >= c.RANK_GAP
        return _loader_cause(rank, peers) if has_work else Cause()
    if activity in WAITS:
        return Cause()
    waits_less = peers.usual(lambda r: r.main.doing(*WAITS)) - main.doing(*WAITS) >= c.RANK_GAP
    is_elsewhere = spot and (peers.excess(spot) >= c.RANK_GAP or waits_less)
    return Cause("own_code" if is_elsewhere or _is_not_waiting(rank, peers) else None)


def loader_is_behind(rank: Rank, peers: Peers) -> bool:
    loader, awaited = rank.loader, rank.main.doing("idle")
    if busy(loader) < c.SATURATED:
        return False
    if rank.main.stacks >= c.ENOUGH_STACKS and not awaited and loader.count("loading", "idle"):
        return False  # it only just keeps up
    # A child that no peer has is rather a logger or a server than a loader.
    alone = peers.ranks and not any(peer.loader.samples for peer in peers.ranks)
    if alone and not (awaited or loader.count("loading")):
        return False
    usual = peers.usual(lambda peer: busy(peer.loader))
    return busy(loader) - usual >= c.RANK_GAP or awaited >= c.RANK_GAP


def _loader_cause(rank: Rank, peers: Peers) -> Cause:
    loader = rank.loader
    if loader.share(loader.stopped) >= c.RANK_GAP:
        return Cause("stopped", True)
    if shortage := shortage_of(rank, peers, in_loader=True):
        return Cause("short_of_cpu", True, shortage)
    return Cause("busy_loader" if _computes(loader, busy(loader)) else "storage", True)


def _computes(tally: Tally, share: float) -> bool:
    """Whether most of this share of its time was not sleep."""
    return tally.cpu + tally.queue >= share / 2 > tally.share(tally.reading + tally.blocked)


def shortage_of(rank: Rank, peers: Peers, in_loader: bool = False) -> Shortage | None:
    """A crowded machine queues everyone, so a queue counts only where this rank is worse off."""

    def thread(one: Rank) -> Tally:
        return one.loader if in_loader else one.main

    def cpus(one: Rank) -> set[int]:
        return set((one.last.loader_cpus if in_loader else None) or one.last.cpus or ())

    def contention(one: Rank) -> float:
        tallies = (one.main, one.loader) if in_loader else (one.main,)
        queue, cpu = sum(t.queue for t in tallies), sum(t.cpu for t in tallies)
        return queue / (queue + cpu) if queue else 0

    ours = thread(rank)
    if rank.throttled - peers.usual(lambda peer: peer.throttled) >= c.QUEUED:
        return "quota"
    if ours.queue < c.QUEUED:
        return None
    fewer_cpus = 0 < len(cpus(rank)) < peers.usual(lambda peer: len(cpus(peer)))
    queued = ours.queue / (ours.queue + ours.cpu)
    worse_off = queued - peers.usual(contention) >= c.CONTENDED
    later = ours.queue - peers.usual(lambda peer: thread(peer).queue) >= c.QUEUED
    if ours.cpu <= c.MORE_CPU * peers.usual(lambda peer: thread(peer).cpu):
        is_short = later or worse_off  # it has the same work, and takes longer over it
    else:
        is_short = queued >= c.MOSTLY_QUEUED and (
            worse_off or fewer_cpus or rank.throttled >= c.QUEUED
        )
    if not is_short:
        return None
    if rank.throttled >= c.QUEUED:
        return "quota"
    if _shares_cores(rank, peers):
        return "shared_cores"
    return "pinned" if fewer_cpus else "run_queue"


def common_shortage(rank: Rank, peers: Peers) -> Shortage | None:
    """One that its peers may have too. A limit that was set is a cause; a full machine is not."""
    if rank.main.queue < c.MOSTLY_QUEUED:
        return None
    if rank.throttled >= c.QUEUED:
        return "quota"
    return "shared_cores" if _shares_cores(rank, peers) else None


def _shares_cores(rank: Rank, peers: Peers) -> bool:
    """More ranks than cores are pinned here, though the job has other cores."""
    cpus = set(rank.last.cpus or ())
    others = [set(other.last.cpus) for other in peers.neighbours() if other.last.cpus]
    has_more = len(cpus) < (rank.last.parent_cpus or 0) or any(other - cpus for other in others)
    return has_more and 0 < len(cpus) < 1 + sum(other <= cpus for other in others)


def _is_not_waiting(rank: Rank, peers: Peers) -> bool:
    """It sleeps by its own choice, or runs while its GPU or its peers wait."""
    main = rank.main
    if main.share(main.blocked) - peers.usual(lambda r: r.main.share(r.main.blocked)) >= c.RANK_GAP:
        return True
    more_cpu = main.cpu - peers.usual(lambda peer: peer.main.cpu) >= c.RANK_GAP
    return more_cpu or main.cpu + main.queue >= c.STILL
