"""Follows who waits for whom, to the ranks that wait for nobody."""

from typing import Literal, NamedTuple

from gpumond.traces.flight.stalls import Stall

Cause = Literal["mismatched", "missed", "no_dump", "not_started", "unfinished", "deadlock", "stuck"]


class Root(NamedTuple):
    """A call that holds the job up for a reason of its own."""

    cause: Cause
    stall: Stall
    suspects: tuple[int, ...]


def roots(stalls: list[Stall]) -> list[Root]:
    """The most telling first. Each suspect is named once."""
    blocked = {rank for stall in stalls for rank in stall.waiting}
    queued = {rank for stall in stalls if _waiting_now(stall) for rank in stall.queued}
    awaited = queued.union(*(stall.missing for stall in stalls))
    stalls = sorted(stalls, key=_weight)
    found = [Root("mismatched", stall, stall.odd) for stall in stalls if stall.mismatched]
    for stall in stalls:
        if idle := tuple(rank for rank in stall.missing if rank not in blocked):
            found.append(Root("missed", stall, idle))
    unexplained = [s for s in stalls if not (s.missing or s.queued or s.mismatched)]
    for stall in unexplained:
        root = _all_entered(stall, awaited, queued)
        # A lone peer with no dump may well be waiting for a suspect that we have.
        if root and not (found and (stall.entry.peer is not None or not root.suspects)):
            found.append(root)
    return _once(found or _deadlock(stalls))


def _waiting_now(stall: Stall) -> set[int]:
    """The ranks for which this call is next in line."""
    return stall.waiting.keys() - stall.queued


def _weight(stall: Stall) -> tuple[bool, bool, int, int]:
    """First the collectives that are next in line on some rank, by how many wait in them."""
    behind = len(stall.queued) == len(stall.waiting)
    return behind, stall.entry.peer is not None, -len(stall.waiting), stall.entry.order


def _all_entered(stall: Stall, awaited: set[int], queued: set[int]) -> Root | None:
    waiting = stall.waiting
    if stall.undumped:
        is_few = len(stall.undumped) <= len(waiting)  # or else the dumps were not all gathered
        return Root("no_dump", stall, stall.undumped) if is_few else None
    if stall.finished:
        # A failed GPU ends no call, while its host may go on queuing more. Dumps of a healthy job
        # that are a moment apart look alike, so most ranks are named only if they did queue more.
        # Gloo has no GPU that could stop in mid-call.
        most = len(waiting) > len(stall.finished)
        gloo = any(each.gloo for each in stall.group.progress.values())
        if gloo or not (queued if most else awaited).issuperset(waiting):
            return None
        return Root("unfinished", stall, tuple(waiting))
    unstarted = tuple(rank for rank, entry in waiting.items() if not entry.started)
    if 0 < len(unstarted) < len(waiting):  # known only with TORCH_NCCL_ENABLE_TIMING
        return Root("not_started", stall, unstarted)
    return Root("stuck", stall, ())


def _deadlock(stalls: list[Stall]) -> list[Root]:
    """Ranks that wait for each other in a circle. The suspects are those that left the majority."""
    circle = [stall for stall in stalls if (stall.missing or stall.queued) and _waiting_now(stall)]
    while True:  # drop the calls that only lead into a circle, or out to nobody
        awaited = {rank for stall in circle for rank in (*stall.missing, *stall.queued)}
        waiting = {rank for stall in circle for rank in _waiting_now(stall)}
        reached = [stall for stall in circle if awaited & _waiting_now(stall)]
        kept = [stall for stall in reached if waiting & {*stall.missing, *stall.queued}]
        if len(kept) == len(circle):
            break
        circle = kept
    roots: list[Root] = []
    for stall in circle:
        late = stall.missing or stall.queued
        few = len(late) < len(stall.waiting.keys() - late) and not any(r.suspects for r in roots)
        roots.append(Root("deadlock", stall, late if few else ()))
    return roots


def _once(found: list[Root]) -> list[Root]:
    named: set[int] = set()
    result = []
    for root in found:
        if not root.suspects or not named.issuperset(root.suspects):
            result.append(root)
        named.update(root.suspects)
    return result
