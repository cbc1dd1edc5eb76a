"""Reads metrics that were saved one a row, as DCGM's come out of Prometheus or dcgm-exporter.

An export often holds one whole series after another, so the rows are gathered and then sorted.
"""

import math
import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from gpumond.history.lines import Block, Line
from gpumond.history.logs import records
from gpumond.history.logs.columns import GRAPHICS, MAXIMA, recognize
from gpumond.history.logs.header import named_rows, parse_header
from gpumond.history.logs.records import TIME, Record
from gpumond.history.logs.table import Table
from gpumond.history.logs.times import TimeParser
from gpumond.history.options import LogOptions, Remarks
from gpumond.model.errors import UserError
from gpumond.model.readings import UTILIZATION

MAX_VALUES = 5_000_000
_MAX_SKEW = 60  # seconds between the samples of one poll, where each metric has its own query
_METRIC_TITLE = r"_*(?:metric|field|name|series)(?:[_ ]?name)?_*"
_VALUE_TITLE = r"_?(?:metric[_ ]?)?val(?:ue)?"
_METRIC, _VALUE = (re.compile(title, re.IGNORECASE) for title in (_METRIC_TITLE, _VALUE_TITLE))
_CELL = r"""(?i)(?<![^,;|\s"']){}(?![^,;|\s"'])"""
_METRIC_NAME = re.compile(r"(?i)DCGM_FI_|[_.](?:util|power)|(?:util|power)\w*[_.]")
_SCRAPED = re.compile(r"(DCGM_FI_\w+\{.*\}) ([-+.\w]+)(?: (\d{13}))?\s*$", re.MULTILINE)
_LABEL = re.compile(r"""(\w{1,60})["']? ?[=:] ?["']([^"']*)""")
_TITLES = {"index": "index", "uuid": "uuid", "model": "name", "node": "hostname", "job": "job_id"}


class _Series(NamedTuple):
    metric: str
    node: str
    gpu: tuple[tuple[str, str], ...]  # titles and cells


_Poll = dict[_Series, str]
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


@lru_cache(4096)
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
    node = gpu.pop("hostname", "") or labels.get("instance", "").partition(":")[0]
    return _Series(metric, node, tuple(sorted(gpu.items(), key=lambda pair: pair[0] != "index")))


def _gather(samples: Iterable[_Sample], options: LogOptions) -> tuple[_Polls, dict[_Series, bool]]:
    """The values at each time, and every series with whether it is a reading."""
    polls: _Polls = {}
    known: dict[_Series, bool] = {}
    size = repeats = 0
    for number, time, series, value in samples:
        if series is None:
            continue
        if series not in known:
            column = recognize(series.metric)
            known[series] = column is not None and column.meaning in MAXIMA
        if not known[series] or (options.node and series.node not in (options.node, "")):
            continue
        if not time and series in polls.get(("", repeats), (0, {}))[1]:
            repeats += 1  # with no times, a poll ends where a series comes again
        polls.setdefault((time, repeats), (number, {}))[1][series] = sys.intern(value)
        if (size := size + 1) > MAX_VALUES:
            raise UserError(
                f"line {number}: there are more values than the limit of {MAX_VALUES:,}; "
                "choose a node with --node, or export a shorter time"
            )
    return polls, known


def _records(samples: Iterable[_Sample], options: LogOptions, remarks: Remarks) -> Iterator[Record]:
    polls, known = _gather(samples, options)
    if not known:
        return
    node = records.choose({one.node for one in known if known[one]} or {""}, "node", options)
    if not polls and node and options.node not in (None, node):
        raise UserError(f"no row is of node {options.node}; there are rows of {node}")
    metrics = sorted({series.metric for series in known if known[series]})
    if {UTILIZATION, GRAPHICS}.isdisjoint(c.meaning for c in map(recognize, metrics) if c):
        names = ", ".join(sorted({series.metric for series in known}))[:200]
        raise UserError(f"there is no utilization among {names}; export DCGM_FI_DEV_GPU_UTIL too")
    labels = sorted({title for series in known for title, _ in series.gpu})
    empty = dict.fromkeys((*labels, *metrics), "")
    for number, time, poll in _in_order(polls, options, remarks):
        gpus: dict[object, dict[str, str]] = {}
        for series, value in poll.items():
            cells = gpus.setdefault(series.gpu[:1], {TIME: time, "hostname": node, **empty})
            cells.update(series.gpu, **{series.metric: value})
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
