"""Reads metrics that were saved one a row, as DCGM's come out of Prometheus or dcgm-exporter.

An export often holds one whole series after another, so the rows are gathered and then sorted.
"""

import math
import re
import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from gpumond.history.lines import Block, Line
from gpumond.history.logs import records
from gpumond.history.logs.columns import MAXIMA, XID, meaning_of, recognize
from gpumond.history.logs.header import named_rows, parse_header
from gpumond.history.logs.nodes import NODE_TITLE, UuidNodes, host_of
from gpumond.history.logs.records import TIME, Record
from gpumond.history.logs.table import Table
from gpumond.history.logs.timeline import CLASH
from gpumond.history.logs.times import TimeParser
from gpumond.history.options import LogOptions, Remarks
from gpumond.model.errors import UserError
from gpumond.model.readings import GRAPHICS_ACTIVITY, UTILIZATION
from gpumond.model.xids import explain

MAX_VALUES, MAX_NODE_VALUES, MAX_SERIES = 20_000_000, 5_000_000, 200_000
_MAX_CLASHES = 10  # two exports that overlap may differ in a few values
_MAX_SKEW = 60  # seconds between the samples of one poll, where each metric has its own query
_METRIC_TITLE = r"_*(?:metric|field|name|series)(?:[_ ]?name)?_*"
_VALUE_TITLE = r"_?(?:metric[_ ]?)?val(?:ue)?"
_METRIC, _VALUE = (re.compile(title, re.IGNORECASE) for title in (_METRIC_TITLE, _VALUE_TITLE))
_CELL = r"""(?i)(?<![^,;|\s"']){}(?![^,;|\s"'])"""
_METRIC_NAME = re.compile(r"(?i)DCGM_FI_|[_.](?:util|power)|(?:util|power)\w*[_.]")
_SCRAPED = re.compile(r"(DCGM_(?:FI|EXP)_\w+\{.*\}) ([-+.\w]+)(?: (\d{13}))?\s*$", re.MULTILINE)
_LABEL = re.compile(r"""(\w{1,60})["']? ?[=:] ?["']([^"']*)""")
_TITLES = {"index": "index", "uuid": "uuid", "model": "name", "node": "hostname", "job": "job_id"}
_XID_COUNT = "DCGM_EXP_XID_ERRORS_COUNT"  # a series for each code, which is in the label xid
# Labels that say who uses a GPU. They change over time, on one node.
_USER_LABEL = re.compile(r"(?i)(?:exported_)?(?:pod|namespace|container|job_id)|err_\w+|xid")


class _Series(NamedTuple):
    metric: str
    meaning: str | None
    node: str
    gpu: tuple[tuple[str, str], ...]  # titles and cells
    labels: tuple[tuple[str, str], ...]  # all of them

    def cell(self, title: str) -> str | None:
        return dict(self.gpu).get(title)


class _Values(NamedTuple):
    """One series' samples, as parallel columns."""

    lines: "array[int]"
    times: list[str]
    texts: list[str]


_Poll = dict[tuple[str, object], tuple[_Series, str]]  # by metric and GPU
_Polls = dict[tuple[str, int], tuple[int, _Poll]]  # by time and repeat, with the first line
_Sample = tuple[int, str, _Series | None, str]  # line, time, series and value


def matches(head: str) -> bool:
    lines = head[:8192].splitlines()
    header = next((place for place, text in enumerate(lines[:20]) if _is_header(text)), len(lines))
    return any(map(_METRIC_NAME.search, lines[header + 1 :]))


def count_scraped(head: str) -> int:
    return len(_SCRAPED.findall(head))


def read(blocks: Iterator[Block], options: LogOptions, remarks: Remarks) -> Iterator[Table]:
    rows = named_rows(chain.from_iterable(map(Block.lines, blocks)), _is_header, remarks)
    return records.as_tables(_records(_exported(rows), options, remarks), options)


def read_scraped(blocks: Iterator[Block], options: LogOptions, remarks: Remarks) -> Iterator[Table]:
    samples = _scraped(records.plain_lines(blocks))
    return records.as_tables(_records(samples, options, remarks), options)


def _is_header(text: str) -> bool:
    named = all(re.search(_CELL.format(title), text) for title in (_VALUE_TITLE, _METRIC_TITLE))
    if not named or not re.search(r"(?i)time|date|\bts\b|gpu", text):
        return False
    return (header := parse_header(text)) is None or header.utilization is None


def _exported(rows: Iterable[Record]) -> Iterator[_Sample]:
    titles: tuple[str, ...] = ()
    for number, row in rows:
        if not titles:
            names = [*filter(_METRIC.fullmatch, row)]  # a column called name may be the GPU's
            metric = min(names, key=lambda title: title.lower() == "name", default="")
            value = next(filter(_VALUE.fullmatch, row), "")
            times = [(c.rank, t) for t in row if (c := recognize(t)) and c.meaning == "time"]
            time = min(times, default=(0, ""))[1]
            titles = tuple(t for t in row if t not in (metric, value, time) and t)
        labels = tuple(map(row.__getitem__, titles))
        series = _series(row.get(metric, ""), titles, labels)
        yield number, row.get(time, ""), series, row.get(value, "")


def _scraped(lines: Iterable[Line]) -> Iterator[_Sample]:
    time = ""
    for number, text in lines:
        if not (row := _SCRAPED.search(text)):
            time = records.time_line(text) or time
        elif text[-1] == "\n":
            own = row[3] or records.time_in(text[: row.start()])
            yield number, own or time, _series(row[1], (), ()), row[2]


@lru_cache(MAX_SERIES)
def _series(name: str, titles: tuple[str, ...], cells: tuple[str, ...]) -> _Series | None:
    """Labels have a column each, or stand together in the name or in one cell."""
    labels = dict(zip(titles, cells, strict=True))
    labels |= _LABEL.findall(" ".join((name, *cells)))
    metric = labels.get("__name__") or name.partition("{")[0]
    if labels.get("GPU_I_ID") and re.search("_PROF_|_FB_", metric):
        return None  # of a MIG instance, not of its GPU
    labels.pop("job", None)  # Prometheus's scrape job
    labels["job_id"] = labels.pop("hpc_job", labels.get("job_id", ""))
    gpu: dict[str, str] = {}
    columns = [(c.rank, t != "gpu", c.meaning, t) for t in labels if (c := recognize(t))]
    for *_, meaning, title in sorted(columns):
        if meaning in _TITLES and labels[title]:
            gpu.setdefault(_TITLES[meaning], labels[title])
    named = [cell for title, cell in labels.items() if NODE_TITLE.search(title) and cell]
    node = gpu.pop("hostname", "") or host_of(labels.get("instance") or next(iter(named), ""))
    first_index = sorted(gpu.items(), key=lambda pair: (pair[0] != "index", pair[0] != "uuid"))
    reading = XID if metric == _XID_COUNT else meaning_of(metric)
    return _Series(metric, reading, node, tuple(first_index), tuple(labels.items()))


def _gather(samples: Iterable[_Sample]) -> dict[_Series, _Values]:
    """The series that are readings."""
    found: dict[_Series, _Values] = {}
    names, size = set[str](), 0
    for number, time, series, value in samples:
        if series is None:
            continue
        if (values := found.get(series)) is None:
            if len(names) < MAX_SERIES:
                names.add(series.metric)
            if series.meaning not in MAXIMA:
                continue
            values = found[series] = _Values(array("q"), [], [])
        values.lines.append(number)
        values.times.append(sys.intern(time))
        values.texts.append(sys.intern(value))
        if (size := size + 1) > MAX_VALUES or len(found) > MAX_SERIES:
            raise UserError(
                f"line {number}: the limit is {MAX_VALUES:,} values in {MAX_SERIES:,} series; "
                "export fewer nodes or a shorter time"
            )
    if names and not _has_utilization(found):
        listed = ", ".join(sorted(names))[:200]
        raise UserError(f"there is no utilization among {listed}; export DCGM_FI_DEV_GPU_UTIL too")
    return found


def _has_utilization(found: Iterable[_Series]) -> bool:
    return any(series.meaning in (UTILIZATION, GRAPHICS_ACTIVITY) for series in found)


def _telling_labels(found: dict[_Series, _Values]) -> dict[str, set[str]]:
    """The labels that tell apart nodes which have one name or none, by that name.

    Series of one metric and GPU number are of two nodes if their UUIDs differ. With no UUIDs,
    they are if any label does, but a label of the GPU's user only at one and the same time.
    """
    alike: dict[object, list[_Series]] = {}
    for series in found:
        if series.meaning != XID:
            alike.setdefault((series.metric, series.node, series.gpu[:1]), []).append(series)
    telling: dict[str, set[str]] = {}
    for first, *others in alike.values():
        for other in others:
            uuids = first.cell("uuid"), other.cell("uuid")
            differ = {title for title, _ in {*first.labels} ^ {*other.labels}}
            lasting = {title for title in differ if not _USER_LABEL.fullmatch(title)}
            a, b = found[first].times, found[other].times
            in_turn = (a[-1] < b[0] or b[-1] < a[0]) and len(a[0]) == len(b[0])
            if in_turn or (uuids[0] and uuids[0] == uuids[1]):
                continue
            if lasting or not {*a}.isdisjoint(b):
                telling.setdefault(first.node, set()).update(lasting or differ)
    for node, titles in telling.items():
        if all(map(recognize, titles)):
            titles |= _labels_like_nodes([series for series in found if series.node == node])
    return telling


def _nodes(found: dict[_Series, _Values], remarks: Remarks) -> dict[str, list[_Series]]:
    telling = _telling_labels(found)
    by_uuid = UuidNodes(remarks)
    nodes: dict[str, list[_Series]] = {}
    for series in found:
        node = series.node
        if titles := telling.get(node, set()):
            # The labels that we know, such as the model and the bus, describe one GPU.
            own = [(t, cell) for t, cell in series.labels if t in titles and not recognize(t)]
            cells = [cell for t, cell in own if NODE_TITLE.search(t)] or [c for _, c in own]
            if not cells and (uuid := series.cell("uuid")):
                cells = [by_uuid.node(f"{node} {series.cell('index')}", uuid)]
            node = "/".join([node] * bool(node and not "".join(cells).startswith(node)) + cells)
        nodes.setdefault(node, []).append(series)
    return nodes


def _labels_like_nodes(found: list[_Series]) -> set[str]:
    """Those that sort the UUIDs into whole nodes, as the exporter's own pod does."""
    gpus = {(s.cell("index"), s.cell("uuid")) for s in found}
    nodes = max(Counter(index for index, _ in gpus).values())
    cells: dict[str, set[tuple[str | None, str]]] = {}
    for series in found:
        for title, cell in series.labels:
            cells.setdefault(title, set()).add((series.cell("index"), cell))
    return {
        title
        for title, pairs in cells.items()
        if len(pairs) == len(gpus) and len({cell for _, cell in pairs}) == nodes
    }


def _polls(found: dict[_Series, _Values], node: Iterable[_Series], remarks: Remarks) -> _Polls:
    polls: _Polls = {}
    clashes = 0
    for series in node:
        key = XID if series.meaning == XID else series.metric, series.gpu[:1]
        for count, (number, time, text) in enumerate(zip(*found[series], strict=True)):
            # With no times, a poll ends where a series comes again.
            poll = polls.setdefault((time, 0 if time else count), (number, {}))[1]
            if series.metric == _XID_COUNT:
                code = dict(series.labels).get("xid", "0") if text.strip("0.") else "0"
                poll[key] = max(poll.get(key, (series, "0")), (series, code), key=_xid_order)
            elif series.meaning == XID:
                poll[key] = max(poll.get(key, (series, text)), (series, text), key=_xid_order)
            elif poll.setdefault(key, (series, text))[1] != text:
                if (clashes := clashes + 1) > _MAX_CLASHES:
                    raise UserError(f"line {number}: {CLASH}")
                said = f"line {number} is left out: its GPU has another value for that time"
                remarks.count("clash", said)
    return polls


def _xid_order(sample: tuple[_Series, str]) -> tuple[bool, bool, int]:
    """Of a GPU's XIDs at one time, the gravest is kept."""
    code = int(digits) if (digits := sample[1].partition(".")[0][:9]).isdecimal() else 0
    return explain(code).needs_reset, explain(code).origin == "hardware", code


def _records(samples: Iterable[_Sample], options: LogOptions, remarks: Remarks) -> Iterator[Record]:
    found = _gather(samples)
    nodes = _nodes(found, remarks)
    for node, own in nodes.items():
        if options.node in nodes and node != options.node:
            continue
        if not _has_utilization(own):
            remarks.doubt(f"Node {node or 'unnamed'} is left out, since it has no utilization.")
            continue
        if sum(len(found[series].lines) for series in own) > MAX_NODE_VALUES:
            limit = f"the limit of {MAX_NODE_VALUES:,}"
            raise UserError(f"a node has more values than {limit}; export a shorter time")
        labels = sorted({title for series in own for title, _ in series.gpu})
        metrics = sorted({XID if s.meaning == XID else s.metric for s in own})
        empty = {"hostname": node or "unnamed" * (len(nodes) > 1)}
        empty |= dict.fromkeys((*labels, *metrics), "")
        for number, time, poll in _in_order(_polls(found, own, remarks), options, remarks):
            gpus: dict[object, dict[str, str]] = {}
            for (metric, gpu), (series, value) in poll.items():
                cells = gpus.get(gpu) or gpus.setdefault(gpu, {TIME: time, **empty})
                cells.update(series.gpu, **{metric: value})
            by_index = sorted(gpus.values(), key=lambda cells: cells.get("index", "").zfill(9))
            yield from ((number, cells) for cells in by_index)


def _in_order(polls: _Polls, options: LogOptions, remarks: Remarks) -> list[tuple[int, str, _Poll]]:
    found = [(number, time, poll) for (time, _), (number, poll) in polls.items()]
    texts, lines = [time for _, time, _ in found], [number for number, *_ in found]
    if not any(texts):
        return found
    seconds = TimeParser(texts, None, options.date_order).parse(texts, lines)
    joined: list[tuple[int, str, _Poll]] = []
    start = -math.inf
    for second, number, time in zip(seconds, lines, texts, strict=True):
        if math.isnan(second):
            remarks.count("time", f"line {number} is left out: {time[:60]!r} is no time")
    for second, place in sorted((s, p) for p, s in enumerate(seconds) if not math.isnan(s)):
        poll = found[place][2]
        if second - start < _MAX_SKEW and joined[-1][2].keys().isdisjoint(poll):
            joined[-1][2].update(poll)
        else:
            joined.append(found[place])
            start = second
    return joined
