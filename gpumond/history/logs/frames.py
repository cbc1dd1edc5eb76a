"""Groups a log's rows into polls, one reading of each GPU, and those into frames."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise

from gpumond.history.logs.cells import clean
from gpumond.history.logs.faults import FaultTracker
from gpumond.history.logs.numbering import number_gpus
from gpumond.history.logs.rows import NO_ROWS, UNNUMBERED, Identity, RowParser, Rows
from gpumond.history.logs.table import Message, Table
from gpumond.history.logs.timeline import Timeline
from gpumond.history.logs.times import TimeParser
from gpumond.history.options import MAX_GPUS, LogOptions, Remarks
from gpumond.model.errors import UserError
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.snapshot import Batch, Frame, Origin

_SETTLED_POLLS = 20  # alike, after which GPUs that the log no longer covers leave their job
_MAX_HELD_ROWS = 10_000  # a minute of 16 GPUs that are read ten times a second

Polls = tuple[Rows, list[int]]  # the rows, and where each poll starts and the last one ends
TimedPolls = tuple[Rows, list[int], list[float], list[int]]  # with the time and the run of each


def read_frames(
    tables: Iterator[Table], node: str | None, options: LogOptions, remarks: Remarks
) -> tuple[Origin, Iterator[Frame]]:
    parser, messages = RowParser(remarks), deque[Message]()

    def parse(table: Table) -> Rows:
        messages.extend(table.messages)
        return parser.parse(table)

    if (table := next(tables, None)) is None or not (rows := parse(table)).lines:
        raise UserError("; ".join(["no row can be read", *remarks.notes()[:1]]))
    labels = parser.layout(table).labels
    blocks: Iterator[Rows] = chain([rows], map(parse, tables))
    interval = options.interval or (None if "time" in labels else _default_interval(table, remarks))
    unit = labels["time"][1].scale if "time" in labels and labels["time"][1].unit else None
    if rows.identities[0].card.index == UNNUMBERED:
        logged = clean(table.columns[labels["count"][0]][0]) if "count" in labels else ""
        count = int(logged) if logged in map(str, range(1, MAX_GPUS + 1)) else None
        # Only the gaps between rows matter here, so either order of day and month will do.
        gaps = TimeParser(rows.times, unit, options.date_order or ("dmy" if interval else None))
        blocks = number_gpus(blocks, options.gpus or count, gaps, remarks)
    times = TimeParser([] if interval else rows.times, unit, options.date_order)
    if times.note:
        remarks.note(times.note)
    minutes = _minutes(_polls(blocks), Timeline(times, interval, remarks))
    faults = FaultTracker(messages, times, remarks)
    frames = chain(_frames(minutes, options.groups, faults), faults.finish())
    return Origin(node, dated=times.dated and not interval), frames


def allocate(
    jobs: Mapping[Card, str | None], groups: Sequence[frozenset[int]], run: int = 0
) -> Allocation:
    """`jobs` has each GPU's job, as in Identity. The user's groups take their place."""
    holds: dict[tuple[str, int], list[Hold]] = {}
    for card, job in sorted(jobs.items(), key=lambda item: item[0].index):
        for number, group in enumerate(groups):
            if card.index in group:
                holds.setdefault(("", number), []).append(Hold(card.key))
        if job is not None and not groups:
            holds.setdefault((job, 0), []).append(Hold(card.key))
    return Allocation(
        tuple(Job(job, tuple(held), run=f"{run}.{number}") for (job, number), held in holds.items())
    )


def _default_interval(table: Table, remarks: Remarks) -> float:
    if not (seconds := table.default_interval):
        raise UserError(
            f"{f'line {table.header_line}: the header' if table.header_line else '--columns'} has "
            "no column timestamp; say how often the GPUs were read, as in --interval 1s"
        )
    remarks.note(
        f"the log has no times; its default of {seconds} s is assumed (--interval sets it)"
    )
    return seconds


def _polls(blocks: Iterator[Rows]) -> Iterator[Polls]:
    rows = NO_ROWS
    for block in blocks:
        rows = rows.join(block)
        bounds = _poll_starts(rows)
        if len(bounds) > 1:
            yield rows, bounds
        rows = rows.cut(bounds[-1])  # the last poll may go on in the next block
    if rows.lines:
        yield rows, [0, len(rows.lines)]


def _poll_starts(rows: Rows) -> list[int]:
    starts, seen, last, times = [0], set[int](), -1, rows.times
    for row, identity in enumerate(rows.identities):
        index = identity.card.index
        # The second test keeps the polls in step after a lost row.
        if index in seen or (
            index < last and times[row] not in (times[starts[-1]], times[row - 1])
        ):
            ends_first = index in seen and len(starts) == 1
            if ends_first and rows.identities[row:] == rows.identities[:-row]:
                return list(range(0, len(times), row))  # the fast path: all polls are alike
            starts.append(row)
            seen.clear()
        seen.add(last := index)
    return starts


def _minutes(blocks: Iterator[Polls], timeline: Timeline) -> Iterator[TimedPolls]:
    """Cuts after the first poll of each minute, once the times up to it are final."""
    rows, bounds = NO_ROWS, [0]
    times, runs = timeline.times, timeline.runs
    for block in chain(blocks, [None]):
        if block:
            timeline.add(*block)
            rows = rows.join(block[0].cut(0, block[1][-1]))
            bounds += [bounds[-1] + end for end in block[1][1:]]
        else:
            timeline.spread_ties()
        final = len(times) - timeline.pending
        ends = {0, *(n + 1 for n in range(1, final) if times[n] // 60 > times[n - 1] // 60)}
        if not block or (len(ends) == 1 and len(rows.lines) > _MAX_HELD_ROWS):
            ends.add(final)
        for first, last in pairwise(sorted(ends)):
            own = [bound - bounds[first] for bound in bounds[first : last + 1]]
            yield rows.cut(bounds[first], bounds[last]), own, times[first:last], runs[first:last]
        done = max(ends)
        rows, bounds = rows.cut(bounds[done]), [bound - bounds[done] for bound in bounds[done:]]
        del times[:done], runs[:done]


def _frames(
    minutes: Iterator[TimedPolls], groups: Sequence[frozenset[int]], faults: FaultTracker
) -> Iterator[Frame]:
    jobs: dict[int, tuple[Card, str | None]] = {}
    allocation, phase = Allocation(), None
    last: Sequence[Identity] = ()
    last_run = unchanged = section = polls_in_section = 0
    ended: set[int] = set()  # GPUs that a logger which was started anew no longer covers
    for rows, bounds, times, runs in minutes:
        settled = unchanged >= _SETTLED_POLLS and runs[-1] == last_run and sum(times) >= 0
        if settled and faults.can_skip(rows) and rows.identities == [*last] * len(times):
            readings = [rows.values[gpu :: len(last)] for gpu in range(len(last))]
            gpus = _gpus(rows, bounds[-2], bounds[-1], times[-1])
            yield Frame(times[-1], gpus, allocation, phase, batch=Batch(times, readings))
            faults.skip_to(Frame(times[-1], (), allocation, phase))
            polls_in_section = len(times) if rows.sections[bounds[-2]] == section else 1
            section = rows.sections[bounds[-2]]
            continue
        for time, run, start, end in zip(times, runs, bounds, bounds[1:], strict=False):
            if math.isnan(time):
                continue
            identities = rows.identities[start:end]
            unchanged = unchanged + 1 if identities == last and run == last_run else 0
            restarted = rows.sections[start] != section and polls_in_section > 1
            polls_in_section = polls_in_section + 1 if rows.sections[start] == section else 1
            section = rows.sections[start]
            if unchanged in (0, _SETTLED_POLLS):
                own = {one.card.index: (one.card, one.job) for one in identities}
                running = {job for _, job in own.values()}
                ended |= {i for i, (_, job) in jobs.items() if restarted or job not in running}
                ended -= own.keys()
                for index in jobs.keys() - own if run != last_run else ended if unchanged else ():
                    jobs.pop(index, None)
                    faults.forget(index)
                jobs |= own
                allocation = allocate(dict(jobs.values()), groups, run)
                last, last_run, phase = identities, run, identities[0].phase
            frame = Frame(time, _gpus(rows, start, end, time), allocation, phase)
            yield from faults.frames(frame, rows.lines[end - 1])


def _gpus(rows: Rows, start: int, end: int, time: float) -> tuple[Gpu, ...]:
    poll = zip(
        rows.identities[start:end], rows.values[start:end], rows.rejected[start:end], strict=True
    )
    return tuple(Gpu(one.card, values, time, rejected) for one, values, rejected in poll)
