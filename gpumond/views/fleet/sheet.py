"""The fleet's report for a spreadsheet: one sheet, whose first column says what each row is."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from gpumond.model.text import printable
from gpumond.views.blocks import SIMULATED

Json = Mapping[str, Any]

_HOURS = "capacity", "unseen", "allocated", "working", "waiting", "idle", "unknown", "wasted"
_UNITS = {  # a JSON field's column, and what it is divided by
    **{f"{name}_seconds": (f"{name}_gpu_hours", 3600) for name in _HOURS},
    "previous_allocated_seconds": ("previous_allocated_gpu_hours", 3600),
    "energy_joules": ("job_energy_kwh", 3.6e6),
    "gpu_energy_joules": ("gpu_energy_kwh", 3.6e6),
}
COLUMNS = (
    "row", "from", "to", "cluster", "partition", "account", "user", "job_id", "alias", "jobs",
    "gpus", *(column for column, _ in _UNITS.values()), "allocated_ratio", "flops_ratio",
    "serial", "uuid", "model", "node", "index", "present", "fault_nodes", "last_fault", "xids",
    "ecc_uncorrected_errors", "ecc_corrected_errors", "remapped_rows", "lifetime_remapped_rows",
    "findings", "suspect_jobs", "verdict", "note",
)  # fmt: skip
_MONTHS = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    "|nov(ember)?|dec(ember)?"
)
_NOT_TEXT = re.compile(rf"(?i)true|false|({_MONTHS})[-/., ]*\d[-/., \d]*")


def sheet(report: Json) -> str:
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(COLUMNS)
    for kind, period, row in _rows(report):
        cells = {name: _cell(value) for name, value in row.items() if name in COLUMNS}
        for name, (column, unit) in _UNITS.items():
            cells[column] = None if row.get(name) is None else round(row[name] / unit, 4)
        cells |= {"row": kind, "from": _time(period["start"]), "to": _time(period["end"])}
        cells["last_fault"] = row.get("last_fault") and _time(row["last_fault"])
        writer.writerow(map(cells.get, COLUMNS))
    text = output.getvalue()
    return text if text.isascii() else f"\N{BYTE ORDER MARK}{text}"  # or Excel reads no UTF-8


def _rows(report: Json) -> Iterator[tuple[str, Json, Json]]:
    for kind, period in ("total", report), ("previous", report["previous"]):
        if period:
            yield kind, period, period["capacity"] | period["total"]
    for kind in "partition", "account", "user":
        yield from ((kind, report, row) for row in report[f"{kind}s"])
    for job in report["jobs"]:
        yield "job", report, job | {"findings": job["finding"] and job["finding"]["kind"]}
    for card in report["cards"]:
        xids = [f"XID {one['xid']} x{one['count']}" for one in card["xids"]]
        yield "card", report, card | {"xids": xids}
    yield from (("suspect", report, gpu | {"note": gpu["reason"]}) for gpu in report["suspects"])
    for note in [SIMULATED] * report["simulated"] + report["notes"]:
        yield "note", report, {"note": note}


def _cell(value: object) -> object:
    """An apostrophe goes before any text that might be read as a formula, a number or a date."""
    if isinstance(value, list):
        value = ", ".join(value)
    if not isinstance(value, str) or not value:
        return value
    # Where the decimal mark is a comma, a spreadsheet starts a new cell at each semicolon.
    text = re.sub(r';(?=[ "]*[-=+@])', ";'", printable(value))
    return text if text[0].isalpha() and not _NOT_TEXT.fullmatch(text) else f"'{text}"


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")
