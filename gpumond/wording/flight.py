"""What Flight Recorder dumps show, in sentences that stay short for any number of ranks."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from gpumond.model.grouping import grouped
from gpumond.model.text import agree, count, ranges
from gpumond.traces.flight.blame import Cause, Root
from gpumond.traces.flight.dump import Dump, Entry
from gpumond.traces.flight.folder import Run
from gpumond.traces.flight.groups import Group
from gpumond.traces.flight.stalls import Stall, Survey
from gpumond.wording.catalogue import CAUSES
from gpumond.wording.ranks import capital

SHOWN = 3  # calls, places or files
SHOWN_RANGES = 12
IN_DOUBT = "No verdict: the dumps leave questions open"
_NO_SUSPECT: dict[Cause, str] = {
    "mismatched": "the ranks disagree at {call}",
    "deadlock": "the ranks are deadlocked",
}


def advice(roots: Sequence[Root]) -> str:
    """Dumps do not pair sends with receives, so one on a failed GPU looks unmatched."""
    cause = roots[0].cause
    if cause == "deadlock" and any(root.stall.entry.peer is not None for root in roots):
        return CAUSES["unmatched_send"].step
    return CAUSES[cause].step


def title(roots: Sequence[Root]) -> str:
    root = roots[0]
    alike = {rank for each in roots if each.cause == root.cause for rank in each.suspects}
    call = _call(root.stall) if alike == set(root.suspects) else "calls that others wait in"
    text = CAUSES[root.cause].text
    if not alike:
        text = _NO_SUSPECT.get(root.cause, text)
    has_line = alike == set(root.suspects) and root.cause not in (*_NO_SUSPECT, "stuck")
    return capital(text.format(who=_ranks(alike), call=call)) + _at(root.stall.entry) * has_line


def nothing_missed(run: Run) -> str:
    if not run.dumps:
        return "No verdict: the dumps' names do not tell their ranks"
    return f"No missed collective is seen in the dumps of {count(len(run.dumps), 'rank')}"


def evidence(roots: Sequence[Root], stalls: Iterable[Stall], dumps: Mapping[int, Dump]) -> str:
    sentences = [sentence for root in roots[:SHOWN] for sentence in _root(root, dumps)]
    suspects = {rank for root in roots for rank in root.suspects}
    if len(roots) > SHOWN:
        in_all = f" The suspects in all are {_ranks(suspects)}." * bool(suspects)
        sentences.append(f"--json lists {len(roots) - SHOWN} more such calls.{in_all}")
    told = suspects.union(*(root.stall.waiting for root in roots))
    if rest := {rank for stall in stalls for rank in stall.waiting} - told:
        sentences.append(f"{_ranks(rest)} only {agree(rest, 'wait')} for others, in other calls.")
    if not any(entry.call for root in roots for entry in root.stall.waiting.values()):
        sentences.append("The dumps hold no Python stacks, so the line is not known.")
    return " ".join(map(capital, sentences))


def _root(root: Root, dumps: Mapping[int, Dump]) -> Iterator[str]:
    cause, stall, suspects = root
    if cause == "mismatched":
        calls = _alike({r: f"{_with_tensor(e)}{_at(e)}" for r, e in stall.waiting.items()})
        yield f"At call {stall.entry.number} of {_group(stall.group)}, the ranks differ: {calls}."
        return
    waiting = stall.waiting
    verb = "gave up" if stall.entry.done or stall.entry.failed else agree(waiting, "wait")
    places = {rank: _place(entry) for rank, entry in waiting.items() if entry.call}
    where = f" ({_alike(places)})" if len(set(places.values())) > 1 else _at(stall.entry)
    yield f"{_ranks(waiting)} {verb} in {_call(stall)}{where}."
    if cause == "missed":
        lasts = {r: f"{e.operation}{_at(e)}" for r in suspects if (e := dumps[r].last)}
        yield f"{_ranks(suspects)} never entered it, and {agree(suspects, 'wait')} in no other."
        if lasts:
            yield f"The last call of {_alike(lasts, ' was ', '; that of ')}."
    elif cause == "deadlock":
        late = stall.missing or stall.queued
        yield f"{_ranks(late)} cannot come to it before another call ends."
    elif cause == "no_dump":
        yield f"Every member with a dump has entered it; {_ranks(suspects)} left none."
    elif cause == "not_started":
        yield f"It started on all but {_ranks(suspects)}."
    elif cause == "unfinished":
        yield f"{_ranks(stall.finished)} finished it."
    else:
        yield "All of its known members entered it, and none finished."


def gaps(run: Run, world: range) -> Iterator[str]:
    """What the files lack."""
    yield from (f"Left out {problem}." for problem in run.unread[:SHOWN])
    if len(run.unread) > SHOWN:
        yield f"Left out {count(len(run.unread) - SHOWN, 'more dump')} that cannot be read."
    if run.unnamed:
        yield (
            f"Left out {count(len(run.unnamed), 'dump')}, such as {run.unnamed[0]}: the number in "
            "the name is no rank of the job, or two ranks share it. End each name in the global "
            "rank, as in trace_7."
        )
    if not run.dumps:
        return
    if run.superseded:
        yield f"There are several dumps of {_ranks(run.superseded)}. Only the latest was used."
    if run.foreign:
        yield f"Left out the dumps of {_ranks(run.foreign)}: by their times, of another run."
    if absent := [rank for rank in world if rank not in run.dumps]:
        yield (
            f"There is no dump of {_ranks(absent)}. A rank that crashed writes none, so the cause "
            "may be there. Gather the dumps of all nodes."
        )
    if not any(dump.last or dump.counters for dump in run.dumps.values()):
        yield "The dumps hold no calls. Set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 to record them."
    elif not any(ranks for dump in run.dumps.values() for ranks in dump.members.values()):
        yield f"The dumps do not list the job's ranks, so any past {world[-1]} would go unnoticed."
    if any(name.startswith("#") for dump in run.dumps.values() for name in dump.progress):
        yield "These dumps do not name their process groups, so only the default one was compared."


def doubts(found: Survey, roots: Sequence[Root]) -> Iterator[str]:
    """What the files leave open."""
    if found.outdated:
        yield (
            f"The job went on after the dumps of {_ranks(found.outdated)} were written, so they "
            "do not show where it stopped, if it did. Dump all ranks while the job hangs."
        )
    if roots:
        yield from _stopped_short(roots, found.stalls)
    elif open_calls := [*found.stalls, *found.brief]:
        stall = max(open_calls, key=lambda stall: len(stall.missing))
        late = f", which {_ranks(stall.missing)} had not entered" * bool(stall.missing)
        yield (
            f"{capital(_ranks(stall.waiting))} had come to {_call(stall)}{_at(stall.entry)}{late}. "
            "The dumps may be of a job that was running. If it hangs, dump again."
        )


def _stopped_short(roots: Sequence[Root], stalls: Sequence[Stall]) -> Iterator[str]:
    """Ranks that run the same code queue the same calls behind one that hangs."""
    short = {
        rank
        for root in roots[:SHOWN]
        for later in stalls
        if later.group is root.stall.group and len(later.missing) < len(later.waiting)
        for rank in later.missing
        if rank in root.stall.waiting and rank not in root.stall.queued
    }.difference(*(root.suspects for root in roots))
    if short and roots[0].cause == "missed":
        yield f"{capital(_ranks(short))} queued fewer calls than most, and may have stopped too."


def _ranks(ranks: Collection[int]) -> str:
    parts = ranges(ranks).split(", ")
    more = f", ... ({len(ranks)} in all)" * (len(parts) > SHOWN_RANGES)
    return f"rank{'s' * (len(ranks) != 1)} {', '.join(parts[:SHOWN_RANGES])}{more}"


def _alike(texts: Mapping[int, str], link: str = ": ", separator: str = "; ") -> str:
    """Ranks that have the same text share it, the fewest first."""
    groups = grouped((text, rank) for rank, text in texts.items())
    parts = [f"{_ranks(groups[t])}{link}{t}" for t in sorted(groups, key=lambda t: len(groups[t]))]
    more = f"; and {len(parts) - SHOWN} more" * (len(parts) > SHOWN)
    return separator.join(parts[:SHOWN]) + more


def _call(stall: Stall) -> str:
    return f"{stall.entry.operation} #{stall.entry.number} of {_group(stall.group)}"


def _group(group: Group) -> str:
    named = group.title not in ("", "undefined")
    return f"group {group.name[:40]}" + f" ({group.title[:60]})" * named


def _with_tensor(entry: Entry) -> str:
    return entry.operation + f" of {entry.tensor}" * bool(entry.tensor)


def _at(entry: Entry) -> str:
    return f" at {_place(entry)}" if entry.call else ""


def _place(entry: Entry) -> str:
    call = entry.call
    return f"{call.file.rpartition('/')[2]}:{call.line}" if call else ""
