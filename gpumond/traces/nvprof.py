"""Reads the summary that nvprof prints, as text or with --csv, among a program's own output."""

import csv
import re
from collections.abc import Iterator

from gpumond.model.text import size
from gpumond.traces.events import CallStats, Events

MAX_TEXT = 64 * 2**20
SIGN = re.compile(r'==\d+== (NVPROF is|Profiling (app|result))|Time\(%\)[\s",]+Time[\s",]+Calls')
SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
_NUMBER = r"\d{1,20}(?:\.\d+)?(?:e[-+]?\d\d?)?"
_TIME = rf"({_NUMBER})(ns|us|ms|s)"
_ROW = re.compile(rf"{_NUMBER}%\s+{_TIME}\s+(\d{{1,18}})\s+{_TIME}\s+{_TIME}\s+{_TIME}\s+(.+)")
_KIND = re.compile(r"(?:==\d+== |=+ )?(GPU activities|API calls|Profiling result|[A-Z][\w ()]+):")
_UNITS = re.compile(r",?%,(\w+),,(\w+),(\w+),(\w+),")
# Other sections, such as NVTX ranges and OpenACC, repeat calls that these have counted.
_TABLES = {"GPU activities": "kernels", "Profiling result": "kernels", "API calls": "api_calls"}
_REPEATS = re.compile(r"NVTX result:|Range \"")


def read_nvprof(chunks: Iterator[str], events: Events) -> None:
    table: str | None = "kernels"
    repeats = False
    for line in _as_text(_lines(chunks)):
        repeats = bool(_REPEATS.search(line)) or (repeats and "Profiling result" not in line)
        if kind := _KIND.match(line):
            line = line[kind.end() :].strip()
            if kind[1] in _TABLES or _ROW.match(line):
                table = _TABLES.get(kind[1])
        if repeats or not table:
            continue
        if row := _ROW.match(line):
            total, _, least, most = (float(row[n]) * SECONDS[row[n + 1]] for n in (1, 4, 6, 8))
            name, calls = row[10], int(row[3])
            if calls:
                stats = CallStats(name, calls, total, least, most)
                events.row("copies" if name.startswith("[CUDA mem") else table, name).merge(stats)
        elif re.match(rf"{_NUMBER}%\s+{_TIME}", line):
            events.skipped += 1
    if not events.rows:
        raise ValueError(
            "nvprof's summary is not in it; run nvprof without --print-gpu-trace or --metrics, "
            "and keep what it writes to standard error (--log-file FILE)"
        )


def _lines(chunks: Iterator[str]) -> list[str]:
    parts, length = [], 0
    for chunk in chunks:
        parts.append(chunk)
        if (length := length + len(chunk)) > MAX_TEXT:
            raise ValueError(f"nvprof's output may hold {size(MAX_TEXT)} at most; use --log-file")
    return [line.strip() for line in "".join(parts).splitlines()]


def _as_text(lines: list[str]) -> Iterator[str]:
    """Rewrites the rows of --csv, which has its units in a row of their own."""
    units: tuple[str, ...] = ()
    for line in lines:
        if found := _UNITS.match(line):
            units = found.groups()
        elif units and len(line) < csv.field_size_limit() and len(row := _cells(line)) in (7, 8):
            *kind, share, total, calls, mean, least, most, name = row
            times = list(map(str.__add__, (total, mean, least, most), units))
            label = f"{kind[0]}: " if kind else ""
            yield label + " ".join([f"{share}%", times[0], calls, *times[1:], name])
        else:
            yield line


def _cells(line: str) -> list[str]:
    return next(csv.reader([line.replace("\0", "")]), [])
