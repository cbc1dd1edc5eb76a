"""Draws rows as a table that fits the window. Every state can be told without colour."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from gpumond.model import readings as r
from gpumond.model.shares import SHOWN
from gpumond.model.text import printable
from gpumond.top.board import HISTORY, Shares
from gpumond.top.rows import Row, mean_history, mean_shares
from gpumond.wording.figures import percent, step_number

Line = list[tuple[str, str]]  # pieces of text, each with the name of its style
LEAST_CHART, LONGEST_BAR, LONGEST_CELL = 8, 30, 20
GIB = 2**30


class Glyphs(NamedTuple):
    states: dict[str, str]
    levels: str  # of work, from a little to all of the time


UNICODE = Glyphs(dict(zip(SHOWN, "█▓░·?", strict=True)), "▁▂▃▄▅▆▇█")
ASCII = Glyphs(dict(zip(SHOWN, "#+~.?", strict=True)), "1234567#")


def _mean(values: Iterable[float | None], form: Callable[[float], str]) -> str | None:
    known = [value for value in values if value is not None]
    return form(fmean(known)) if known else None


def _reading(row: Row, name: str, form: Callable[[float], str]) -> str | None:
    return _mean((gpu.status["readings"].get(name) for gpu in row.gpus), form)


def _memory(row: Row) -> str | None:
    used = _reading(row, r.MEMORY_USED, lambda size: f"{size / GIB:.0f}")
    total = _reading(row, "memory_total_bytes", lambda size: f"/{size / GIB:.0f}")
    return used and f"{used}{total or ''}G"


def _rank(row: Row) -> str | None:
    numbers = [one.sample.rank for one in row.ranks if one.sample.rank is not None]
    if row.is_mean:
        ends = dict.fromkeys(map(str, (min(numbers), max(numbers)))) if numbers else ()
        return "-".join(ends) if numbers and max(numbers) - min(numbers) + 1 == len(numbers) else ""
    name = numbers[0] if numbers else row.ranks and f"p{row.ranks[0].sample.main.pid}"
    return f"{'late ' * row.is_late}{name}" if row.ranks else None


def _cells(row: Row, split: Shares) -> dict[str, str | None]:
    """None is a figure that is not known, and a column that does not apply is left out."""
    cells = {
        "Rank": _rank(row),
        "CPU": _mean((one.cpu_ratio for one in row.ranks), percent),
        "RAM": _mean((one.memory_bytes for one in row.ranks), lambda size: f"{size / GIB:.1f}G"),
    }
    if row.ranks and not row.is_mean:
        cells |= {"PID": str(row.ranks[0].sample.main.pid), "Process": row.ranks[0].name}
    if row.gpus:
        cells |= {title: _mean([split.get(state)], percent) for title, state in _STATES.items()}
        cells |= {
            "Power": _reading(row, r.POWER, "{:.0f}W".format),
            "Memory": _memory(row),
            "Step": _reading(row, r.STEP, lambda seconds: f"{step_number(seconds)}s"),
            "FLOP": _reading(row, r.FLOPS, percent),
            "Util": _reading(row, r.UTILIZATION, percent),
            "Temp": _reading(row, "temperature_celsius", "{:.0f}C".format),
        }
    return cells


_STATES = {"Work": "working", "Busy": "busy", "Wait": "waiting", "Idle": "idle"}
_OF_GPU = *_STATES, "Util", "Power", "Temp", "Memory", "Step", "FLOP"
_OF_RANK = "Rank", "CPU", "RAM", "PID", "Process"
# What a narrow window does without, in this order. The bar shows what the states' figures say.
_SPARE = "Util", "Process", "PID", "Temp", "Idle", "Busy", "Work", "Wait", "RAM", "FLOP", "Step"
_ONLY_IF_KNOWN = "Work", "Busy", "Wait", "PID", "Process"


def draw(rows: Sequence[Row], width: int, glyphs: Glyphs, selected: object) -> list[Line]:
    """A header, and a line for each row."""
    splits = [mean_shares(gpu.shares for gpu in row.gpus) for row in rows]
    cells = [
        {title: text and printable(text) for title, text in _cells(row, split).items()}
        for row, split in zip(rows, splits, strict=True)
    ]
    widths = {
        title: min(LONGEST_CELL, max(map(len, [title, *known])))
        for title in _OF_GPU + _OF_RANK
        if (known := [text for its in cells if (text := its.get(title))])
        or title not in _ONLY_IF_KNOWN
    }
    first = min(width // 7 + 1, max([3, *(len(row.label) for row in rows)]))

    def free() -> int:
        return width - first - 4 - sum(widths.values()) - len(widths)

    for title in _SPARE:
        if free() < 2 * LEAST_CHART + (8 if title in _SPARE[:5] else -2):
            widths.pop(title, None)
    gap = " " * (1 + (free() - len(widths) >= 2 * LONGEST_BAR))
    charts = max(2, free() - (len(gap) - 1) * len(widths))
    bar = min(LONGEST_BAR, charts // 2)
    past = min(HISTORY, charts - bar)

    def figures(texts: dict[str, str | None]) -> str:
        each = ((texts.get(title, ""), size) for title, size in widths.items())
        return "".join(f"{gap}{'-' if text is None else text:>{n}.{n}}" for text, n in each)

    minute = "Last minute" if bar > 10 else "1 min"
    titles = f"  {'GPU':{first}} {minute:{bar}.{bar}} {'History':{past}.{past}}"
    lines = [[(f"{titles}{figures({title: title for title in widths})}", "title")]]
    for row, split, its in zip(rows, splits, cells, strict=True):
        is_selected, style = bool(row.key) and row.key == selected, "bold" * row.is_mean
        style = "warning" if row.is_odd or row.is_late else style
        mark = f"{'>' if is_selected else ' '}{'!' if style == 'warning' else ' '}"
        line = [(f"{mark}{row.label[-first:]:{first}}", "title" if is_selected else style)]
        if row.text:
            line = [*line, (f" {row.text}", style)] if row.label else [(f"  {row.text}", "bold")]
        else:
            line += [(" ", ""), *_bar(split, bar, glyphs), (" ", "")]
            line += [*_history(mean_history(row.gpus, past), past, glyphs), (figures(its), style)]
        lines.append(line)
    return lines


def legend(glyphs: Glyphs, states: Iterable[str]) -> Line:
    return [piece for one in states for piece in ((glyphs.states[one], one), (f" {one} ", ""))]


def _bar(split: Shares, width: int, glyphs: Glyphs) -> Line:
    line, drawn, total = [], 0, 0.0
    for state in SHOWN:
        total += split.get(state, 0)
        line.append((glyphs.states[state] * (round(total * width) - drawn), state))
        drawn = round(total * width)
    return [*line, (" " * (width - drawn), "")]


def _history(history: Sequence[Shares], width: int, glyphs: Glyphs) -> Line:
    """A column's height is the share of work. With next to none, it shows what there was."""

    def column(split: Shares) -> tuple[str, str]:
        state = max(split, key=lambda state: split[state], default="unknown")
        if not (level := round(split.get("working", 0) * len(glyphs.levels))) or state == "busy":
            return glyphs.states[state], state
        return glyphs.levels[level - 1], "waiting" if state == "waiting" else "working"

    runs = groupby(map(column, history), key=lambda pair: pair[1])
    pieces = [("".join(glyph for glyph, _ in run), style) for style, run in runs]
    return [(" " * (width - len(history)), ""), *pieces]
