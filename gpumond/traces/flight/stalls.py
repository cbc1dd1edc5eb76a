"""The calls that some ranks are in, and where each of their peers stands."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpumond.traces.flight.dump import Dump, Entry
from gpumond.traces.flight.groups import Group, counters_of

MIN_WAIT = 0.2  # seconds. Healthy ranks reach a collective this far apart
USUAL_PAUSES = 2  # a wait of up to this many of the job's usual pauses is no sign of a hang
FILE_TIME_STEP = 1  # some file systems and archives keep whole seconds
MAX_LEAD = 8  # one-way collectives by which a rank can be ahead: the slots of NCCL's buffer


class Stall(NamedTuple):
    group: Group
    waiting: dict[int, Entry]  # by rank
    missing: tuple[int, ...] = ()  # have not entered it
    queued: tuple[int, ...] = ()  # have it behind an earlier unfinished call
    finished: tuple[int, ...] = ()
    undumped: tuple[int, ...] = ()
    odd: tuple[int, ...] = ()  # entered another operation, or with another tensor, than most did
    mismatched: bool = False

    @property
    def entry(self) -> Entry:
        """As most ranks called it."""
        return next(each for rank, each in self.waiting.items() if rank not in self.odd)


class Survey(NamedTuple):
    stalls: list[Stall]
    outdated: set[int]  # ranks whose dumps the job went on from
    brief: list[Stall]  # had only just begun


def survey(dumps: Mapping[int, Dump], groups: list[Group]) -> Survey:
    entered = [_entered(dumps, group) for group in groups]
    outdated = {
        rank for each in zip(groups, entered, strict=True) for rank in _outdated(*each, dumps)
    }
    heads = _heads(groups)
    result = Survey([], outdated, [])
    for group, reached in zip(groups, entered, strict=True):
        for stall in *_collectives(group, reached, dumps), *_transfers(group, dumps):
            if outdated.intersection([*stall.waiting, *stall.missing]) and not stall.mismatched:
                continue
            queued = tuple(
                r for r, each in stall.waiting.items() if heads.get(r, each.order) < each.order
            )
            brief = not stall.mismatched and _is_brief(stall, dumps)
            (result.brief if brief else result.stalls).append(stall._replace(queued=queued))
    return result


def _entered(dumps: Mapping[int, Dump], group: Group) -> dict[int, int]:
    """The number of each dumped member's last collective."""
    entered = {rank: each.entered for rank, each in group.progress.items()}
    collectives = max(entered.values())
    transfers = max(each.transferred for each in group.progress.values())
    for rank in group.members:
        if rank in dumps and rank not in entered:
            counters = counters_of(dumps[rank], group)
            last = max(counters.enqueued, 0) if counters else 0
            # The counter holds the number of the last call, which may be a send or receive.
            of_transfer = transfers and abs(last - transfers) < abs(last - collectives)
            unknown = of_transfer or (not counters and dumps[rank].began is None)
            entered[rank] = -1 if unknown else last
    return entered


def _outdated(group: Group, entered: dict[int, int], dumps: Mapping[int, Dump]) -> Iterator[int]:
    """Ranks that must have entered a collective which their dumps do not have."""
    met = max(each.met for each in group.progress.values())
    for rank, each in group.progress.items():
        counters = dumps[rank].counters.get(each.local_id)
        if counters and not each.transferred and not each.gloo:
            failed = (n - 1 for n, entry in each.collectives.items() if entry.failed)
            met = max(met, min(counters.completed, each.entered, *failed) - MAX_LEAD)
    return (rank for rank, number in entered.items() if 0 <= number < met)


def _heads(groups: list[Group]) -> dict[int, int]:
    """Where each rank's first unfinished call is in its buffer."""
    heads: dict[int, int] = {}
    for group in groups:
        for rank, progress in group.progress.items():
            for entry in *progress.collectives.values(), *progress.transfers:
                if not entry.done:
                    heads[rank] = min(heads.get(rank, entry.order), entry.order)
    return heads


def _collectives(
    group: Group, entered: dict[int, int], dumps: Mapping[int, Dump]
) -> Iterator[Stall]:
    by_number: dict[int, dict[int, Entry]] = {}
    for rank, progress in group.progress.items():
        for number, entry in progress.collectives.items():
            by_number.setdefault(number, {})[rank] = entry
    undumped = tuple(rank for rank in group.members if rank not in dumps)
    gloo = any(each.gloo for each in group.progress.values())
    for number, entries in sorted(by_number.items()):
        waiting = {rank: entry for rank, entry in entries.items() if not entry.done}
        missing = tuple(rank for rank, last in entered.items() if last < number)
        # Gloo marks a call that timed out as done, but the ranks in it get no further.
        ends_here = gloo and all(entered[rank] == number for rank in entries)
        calls = Counter((entry.operation, entry.tensor) for entry in entries.values())
        if len(calls) > 1 and (waiting or ends_here):
            (usual, most), (_, second) = calls.most_common(2)
            odd = tuple(r for r, e in entries.items() if (e.operation, e.tensor) != usual)
            yield Stall(group, entries, missing, odd=odd if most > second else (), mismatched=True)
            return  # all that follows is out of step
        if ends_here and missing:
            waiting = {r: e for r, e in entries.items() if not e.done or _gave_up(dumps[r], e)}
        if waiting:
            finished = tuple(
                r for r, last in entered.items() if last >= number and r not in waiting
            )
            yield Stall(group, waiting, missing, finished=finished, undumped=undumped)


def _gave_up(dump: Dump, entry: Entry) -> bool:
    """A rank that went on to other calls waits here no longer."""
    return dump.last is not None and dump.last.order == entry.order


def _transfers(group: Group, dumps: Mapping[int, Dump]) -> Iterator[Stall]:
    if not group.listed:
        return
    first: dict[tuple[int, int, str], Entry] = {}
    for rank, progress in group.progress.items():
        for entry in progress.transfers:
            if entry.peer is not None and entry.peer < len(group.members):
                first.setdefault((rank, group.members[entry.peer], entry.operation), entry)
    for (rank, peer, operation), entry in first.items():
        other = first.get((peer, rank, "recv" if operation == "send" else "send"))
        if peer not in dumps:
            yield Stall(group, {rank: entry}, undumped=(peer,))
        elif not other:
            yield Stall(group, {rank: entry}, missing=(peer,))
        elif operation == "send":
            yield Stall(group, {rank: entry, peer: other}, mismatched=entry.tensor != other.tensor)


def _is_brief(stall: Stall, dumps: Mapping[int, Dump]) -> bool:
    """By the files' times, which are all there is. A copy's later time never hides a hang."""
    for rank, entry in stall.waiting.items():
        waited = dumps[rank].written - entry.time
        usual = min(max(MIN_WAIT, USUAL_PAUSES * dumps[rank].pause), entry.timeout)
        brief = -FILE_TIME_STEP <= waited < usual
        if entry.done:  # it failed, unless the missing ranks came after their dumps were written
            written = [dumps[each].written - entry.time for each in stall.missing]
            brief = waited < entry.timeout and max(written) < MIN_WAIT
        if entry.failed or not brief:
            return False
    return True
