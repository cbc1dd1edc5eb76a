"""Reads what gpustat prints: a line for each GPU under a line with the host and time, or JSON."""

import re
from collections.abc import Iterator

from gpumond.history.lines import Block
from gpumond.history.logs import records
from gpumond.history.logs.records import TIME, Record
from gpumond.history.options import Remarks

_N = r"(\d+|\?\??|None)"
# The name, fan (-F), codecs (-e), power and limit (-P) depend on gpustat's options.
_ROW = re.compile(
    rf"\[(\d+)\] (?:([^|\n]{{0,100}})\|)? *{_N} ?\S{{0,4}}C, +(?:(?:\d+|\?\??) %, +)?{_N} %"
    rf"(?: \([^)\n]{{0,40}}\))?(?:, +{_N}(?: ?W)?(?: / +{_N})?(?: ?W)?)? +\| +{_N} / +{_N} MB"
)
_DAMAGED = re.compile(r"\[\d+\] [^|]{0,100}\| *\d+\S{0,4}C,")
_DRIVER = re.compile(r" +(\d+\.\d[\d.]*|None|N/A)\s*")
_TITLES = (
    "index", "name", "temperature.gpu", "utilization.gpu", "power.draw", "enforced.power.limit",
    "memory.used", "memory.total",
)  # fmt: skip
# In JSON a GPU has those keys, and memory.total is the last of them.
_KEYS = "|".join(map(re.escape, (*_TITLES, "uuid", "hostname", "query_time")))
_PAIR = re.compile(rf'"({_KEYS})": *("[^"]*"|[\w.]+)(?=[,}}\s])')


def count(head: str) -> int:
    return len(_ROW.findall(head))


def count_json(head: str) -> int:
    return head.count('"utilization.gpu":') if '"query_time":' in head else 0


def read(blocks: Iterator[Block], remarks: Remarks) -> Iterator[Record]:
    time = host = ""
    for number, text in records.plain_lines(blocks):
        if row := _ROW.search(text):
            cells = dict(zip(_TITLES, row.groups(""), strict=True))
            if cells["name"].startswith("(("):  # NVML's error, in place of the name and readings
                cells |= {"name": "", "utilization.gpu": f"[{cells['name'].strip('() ')}]"}
            cells[TIME], cells["hostname"] = records.time_in(text[: row.start()]) or time, host
            yield number, cells
        elif _DAMAGED.search(text):
            records.leave_out((number, text), remarks)
        elif stamp := records.find_time(text):
            before, after = text[: stamp.start()], text[stamp.end() :]
            if before.strip() and _DRIVER.fullmatch(after):
                time, host = stamp[0], before.split()[-1]
            elif before.endswith("  ") and not after.strip():  # old versions name no driver
                time = stamp[0]
            else:
                time = records.time_line(text) or time


def read_json(blocks: Iterator[Block], remarks: Remarks) -> Iterator[Record]:
    """Goes by keys alone, since a log is many documents, and the last may be cut off."""
    empty = dict.fromkeys((*_TITLES, "uuid"), "")
    poll, cells = {TIME: "", "hostname": ""}, empty.copy()
    for block in blocks:
        for number, text in block.lines():
            for key, value in _PAIR.findall(text):
                if key in empty:
                    cells[key] = value
                else:
                    poll[TIME if key == "query_time" else key] = value
                if key == "memory.total":
                    yield number, cells | poll
                    cells = empty.copy()
