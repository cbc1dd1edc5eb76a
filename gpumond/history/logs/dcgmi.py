"""Reads the output of `dcgmi dmon`: a row for each entity, under its fields' short names."""

import re
from collections.abc import Iterator

from gpumond.history.lines import Block
from gpumond.history.logs import records
from gpumond.history.logs.cells import is_cut
from gpumond.history.logs.records import TIME, Record
from gpumond.history.options import Remarks
from gpumond.model.errors import UserError

DEFAULT_DELAY = 1  # seconds, without -d
_HEADER = re.compile(r"# ?(?:Entity ?(?:I[dD])?|GPU)((?:[ \t]+[A-Z][A-Z0-9_#]{2,})+)[ \t]*$", re.M)
# MIG instances are GPU-I and GPU-CI. The first versions wrote a GPU's bare number.
_ROW = re.compile(r"(?:\bGPU[ \t]+|^ *)(\d{1,3})[ \t]+(?=\S)")
_TITLES = {
    "GPUTL": "utilization.gpu",
    "MCUTL": "utilization.memory",
    "POWER": "power.draw",
    "POWINST": "power.draw.instant",
    "PMLMT": "power.limit",
    "EPLMT": "enforced.power.limit",
    "FBUSD": "memory.used",
    "FBTTL": "memory.total",
    "SMCLK": "clocks.sm",
    "MMCLK": "clocks.mem",
    "TMPTR": "temperature.gpu",
    "MMTMP": "temperature.memory",
    "DVNAM": "name",
    "UUID#": "uuid",
    "PCITX": "pcie_tx_bytes_s",
    "PCIRX": "pcie_rx_bytes_s",
    "NVLTX": "nvlink_tx_bytes_s",
    "NVLRX": "nvlink_rx_bytes_s",
}  # GRACT, SMACT, SMOCC, TENSO, DRAMA and XIDER are known to every table


def matches(head: str) -> bool:
    return _HEADER.search(head) is not None


def count(head: str) -> int:
    return head.count("GPU") + 1 if matches(head) else 0


def read(blocks: Iterator[Block], remarks: Remarks) -> Iterator[Record]:
    titles: list[str] = []
    time, above, bare, polled = "", "", False, set[str]()
    for number, text in records.plain_lines(blocks):
        if "#" in text and (header := _HEADER.search(text)):
            titles = [_TITLES.get(name, name) for name in header[1].split()]
            bare = "Entity" not in header[0]
            if {"utilization.gpu", "GRACT"}.isdisjoint(titles):
                raise UserError(
                    f"line {number}: dcgmi dmon logged no utilization (GPUTL) among "
                    f"{', '.join(header[1].split())[:200]}; log with dcgmi dmon -e 203,204,155,252"
                )
        elif titles and (row := _ROW.search(text)) and (bare or "GPU" in row[0]):
            cells = _cells(text[row.end() :], titles)
            if len(cells) != len(titles) or (text[-1] != "\n" and _is_cut(text, above)):
                records.leave_out((number, text), remarks)
                continue
            if not polled or row[1] in polled:  # GPUs come in any order, so a poll has one time
                time, polled = records.time_in(text[: row.start()]) or time, set()
            polled.add(row[1])
            above = text
            yield number, {TIME: time, "index": row[1], **dict(zip(titles, cells, strict=True))}
        else:
            time = records.time_line(text) or time


def _is_cut(text: str, above: str) -> bool:
    words, before = text.split(), above.split() or [""]
    return len(words) < len(before) or is_cut(words[-1], before[-1])


def _cells(text: str, titles: list[str]) -> list[str]:
    cells = text.split()
    if "name" in titles and (extra := len(cells) - len(titles)) > 0:
        place = titles.index("name")
        cells[place : place + extra + 1] = [" ".join(cells[place : place + extra + 1])]
    if "..." in text:  # a value too wide for its column
        return ["" if cell.endswith("...") and " " not in cell else cell for cell in cells]
    return cells
