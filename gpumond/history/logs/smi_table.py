"""Reads the boxes that plain `nvidia-smi` prints, with -l or in a loop: two lines for a GPU."""

import re
from collections.abc import Iterator

from gpumond.history.lines import Block
from gpumond.history.logs import records
from gpumond.history.logs.records import TIME, Record
from gpumond.history.options import Remarks

# No row of the MIG or process tables has a bus id, or a fan and a performance state.
_CARD = re.compile(
    r"\| *(\d+) +([^| ][^|]{0,60}?)(?: +(?:On|Off|N/A|ERR!|TCC|WDDM|MCDM))? *"
    r"\| *([0-9A-Fa-f]{4,8}:\w\w:\w\w\.\d|N/A|ERR!)[^|]*\|"
)
_START = r"\| *(?:\d+ ?%|N/A|ERR!) +(\d+ ?C|N/A|ERR!) +(?:P\d+|N/A|ERR!) "
_READINGS = re.compile(_START + r"([^|]*)\|([^|]*)\| *(?:(\d+ ?%|ERR!) |[A-Z][^|]*\|)")
# nvidia-smi's own, which may follow a rank's prefix or an unfinished progress bar.
_DATE = re.compile(r"([A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]?\d \d\d:\d\d:\d\d \d{4})\s*$")
_DAMAGED = re.compile(_START)
_POWER = re.compile(r"(?:(\d+ ?W|ERR!)|N/A) +/ *(\d+ ?W)?")
_MEMORY = re.compile(r"(\d+ ?Mi?B) */ *(\d+ ?Mi?B)")


def count(head: str) -> int:
    return len(_READINGS.findall(head))


def read(blocks: Iterator[Block], remarks: Remarks) -> Iterator[Record]:
    time, card, numbered = "", None, False
    for number, text in records.plain_lines(blocks):
        if ":" in text and (own := _DATE.search(text)):
            time = own[1]
        elif "|" not in text:
            time = records.time_line(text) or time
        elif row := _READINGS.search(text):
            if numbered and not card:
                records.leave_out((number, text), remarks)
                continue
            power, memory = _POWER.search(row[2]), _MEMORY.search(row[3])
            cells = {
                TIME: records.time_in(text[: row.start()]) or time,
                "temperature.gpu": row[1],
                "utilization.gpu": row[4] or "",
                "power.draw": (power and power[1]) or "",
                "power.limit": (power and power[2]) or "",
                "memory.used": memory[1] if memory else "",
                "memory.total": memory[2] if memory else "",
            }
            if card:  # grep may have kept only the readings
                cells |= {"index": card[1], "name": card[2], "pci.bus_id": card[3]}
            yield number, cells
            card = None
        elif found := _CARD.search(text):
            card, numbered = found, True
        elif _DAMAGED.search(text):
            records.leave_out((number, text), remarks)
            card = None
        elif "NVIDIA-SMI" in text:
            card, numbered = None, True
