"""Labels and table cells that the text and the HTML report share."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from gpumond.analysis.run.names import GpuRef, name_gpus
from gpumond.model.gpu import Card
from gpumond.model.readings import FLOPS, STEP
from gpumond.model.text import count, energy, size, span
from gpumond.wording import pace
from gpumond.wording.names import NOT_IN_PROMETHEUS
from gpumond.wording.split import BUSY_NOTE, columns, shares

Json = Mapping[str, Any]

TRAFFIC = {"nvlink": "NVLink out / in", "pcie": "PCIe out / in"}
TRACE_TABLES = {"kernels": "Kernels", "copies": "Copies", "api_calls": "CUDA API calls"}
TRACE_FIGURES = ("Share", "Total", "Calls", "Mean", "Min", "Max")
OTHER_RUNS = 5  # the latest; the JSON lists all
DAY = 86400
UNMARKED = "(no phase)"
SIMULATED = "Simulated readings, not from a real GPU"


class Table(NamedTuple):
    """Cells as people read them. None is a figure that is not known."""

    key: str  # its id on the page
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | None]]
    note: str = ""  # goes below it; may hold `commands`
    names: int = 0  # the column that names each row; the page puts it first
    shares: Sequence[Mapping[str, float]] = ()  # for a bar in each row of the page
    marked: Sequence[int] = ()  # the rows of suspects


def figure_columns(table: Table) -> set[int]:
    """Those that hold numbers, and not words alone."""
    cells = (pair for row in table.rows for pair in enumerate(row))
    return {n for n, cell in cells if cell is None or cell.lstrip("+-(")[:1].isdigit()}


def scope(report: Json) -> str:
    """8 GPUs (H100) on node7, 12 min from 2025-01-31 09:00"""
    nodes, start = report["nodes"], report["start"]
    models = ", ".join(dict.fromkeys(filter(None, (gpu["model"] for gpu in report["gpus"]))))
    text = count(len(report["gpus"]), "GPU") + (f" ({models})" if models else "")
    if len(nodes) > 1 or any(nodes):
        text += f" on {nodes[0] if len(nodes) == 1 else count(len(nodes), 'node')}"
    if start is not None:
        text += f", {span(report['end'] - start)}"
        if report["dated"]:
            text += f" from {datetime.fromtimestamp(start).astimezone():%Y-%m-%d %H:%M %Z}"
    return text


def job_lines(report: Json) -> list[str]:
    """Of a report from Prometheus: whose job it is, its CPU and memory, and the id's other runs."""
    if not (job := report.get("job")):
        return []
    owner = [f"{key} {job[key]}" for key in ("user", "account", "cluster") if job[key]]
    lines = [", ".join([f"Job {job['name']}", *owner, job["state"]]) + "."]
    if not job["user"]:
        lines.append(f"Prometheus has no user's name for this job. {NOT_IN_PROMETHEUS}")
    if job["cpu_seconds"] is not None:
        allocated = f", with {count(round(job['cpus']), 'CPU')} allocated" if job["cpus"] else ""
        lines.append(f"CPU time: {span(job['cpu_seconds'])}{allocated}.")
    if (peak := job["host_memory_peak_bytes"]) is not None:
        limit = job["host_memory_limit_bytes"]
        lines.append(
            f"Peak host memory on a node: {size(peak)}{f' of {size(limit)}' if limit else ''}."
        )
    for run in job["other_runs"][-OTHER_RUNS:]:
        when = f"{datetime.fromtimestamp(run['first_seen']).astimezone():%Y-%m-%d %H:%M}"
        whose = f" of {run['user']}" if run["user"] else ""
        choice = f"--cluster {run['cluster']} " * (run["cluster"] != job["cluster"])
        lines.append(
            f"This id also had a run{whose} at {when}: {choice}--run {run['run']} shows it."
        )
    return lines


def gpu_label(report: Json, gpu: Json) -> str:
    return f"{gpu['node']}:{gpu['index']}" if len(report["nodes"]) > 1 else str(gpu["index"])


def gpu_rows(report: Json) -> list[tuple[str, Json]]:
    """Each GPU's figures, and then their sum."""
    rows = [(gpu_label(report, gpu), gpu) for gpu in report["gpus"]]
    return [*rows, ("all", report["total"])] if len(rows) > 1 else rows


def phase_sums(report: Json) -> list[tuple[str, Json]]:
    return [(phase_label(phase), phase) for phase in report["phases"]]


def phase_label(phase: Json) -> str:
    return UNMARKED if phase["name"] is None else str(phase["name"])


def phase_rows(report: Json, phase: Json) -> list[tuple[str, Json]]:
    """Each GPU's figures in a phase, and then their sum."""
    rows = [
        (gpu_label(report, gpu), figures)
        for gpu in report["gpus"]
        for figures in gpu["phases"]
        if figures["name"] == phase["name"]
    ]
    return [*rows, ("all", phase)] if len(rows) > 1 else rows


class FigureColumns:
    """Those of a report's tables of GPUs and phases. A column that no row has is left out."""

    def __init__(self, report: Json) -> None:
        rows = [row for gpu in report["gpus"] for row in (gpu, *gpu["phases"])]
        self._states, self._paces = columns(rows), pace.columns(rows)
        self._buses = [bus for bus in TRAFFIC if _traffic(report["total"], bus)]
        self.header = [
            "GPU time",
            *map(str.title, self._states),
            *(pace.TITLES[name] for name in self._paces),
            "Energy",
            "Peak memory",
            *(TRAFFIC[bus] for bus in self._buses),
        ]
        self.notes = _notes("busy" in self._states, STEP in self._paces)

    def cells(self, figures: Json) -> list[str | None]:
        if split := shares(figures):
            split.setdefault("unknown", 0)
        return [
            span(figures["seconds"]),
            *(_optional("{:.0%}".format, split.get(state)) for state in self._states),
            *(pace.cell(figures, name) for name in self._paces),
            _optional(energy, figures["energy_joules"]),
            _optional(size, figures["peak_memory_bytes"]),
            *(_traffic(figures, bus) for bus in self._buses),
        ]


def _notes(busy: bool, step: bool) -> list[str]:
    return [BUSY_NOTE] * busy + [pace.STEP_NOTE] * step


def total_notes(report: Json) -> list[str]:
    """On the words that the totals and the changes of pace use."""
    total = report["total"]
    return _notes("busy" in shares(total), bool(total[STEP] or report["pace_changes"]))


def total_pace(report: Json) -> dict[str, str]:
    names = {STEP: "step", FLOPS: "FLOP utilization"}
    cells = {words: pace.cell(report["total"], name) for name, words in names.items()}
    return {words: cell for words, cell in cells.items() if cell}


def pace_line(report: Json, change: Json) -> str:
    """On GPUs 0-3, steps went from 0.24 to 0.31 s at 03:12, 25 min into the run."""
    refs = (GpuRef(gpu["node"], Card(gpu["index"])) for gpu in change["gpus"])
    before, after = (pace.step_number(change[f"{side}_seconds"]) for side in ("before", "after"))
    clock = ""
    if report["dated"]:
        form = "%H:%M" if report["end"] - report["start"] < DAY else "%H:%M on %Y-%m-%d"
        clock = f" at {datetime.fromtimestamp(change['time']):{form}}"
    return (
        f"On {name_gpus(refs, len(report['nodes']) > 1)}, steps went from {before} to {after} s"
        f"{clock}, {span(change['time'] - report['start'])} into the run."
    )


def stake(report: Json, advice: Json) -> str:
    seconds, whole = advice["seconds_at_stake"], report["total"]["seconds"]
    if not report["total"]["utilization_ratio"]:
        return f"{brief_time(seconds)} of the traced GPU time at stake"
    return f"{span(seconds)} of GPU time at stake, {min(seconds / whole, 1):.0%} of the run"


def when(report: Json, finding: Json) -> str:
    if finding.get("source") == "flight_recorder":  # which has no place on a recording's timeline
        return "from Flight Recorder dumps"
    end = "the end" if finding["end"] is None else span(finding["end"] - report["start"])
    node = f"on {finding['node']}, " if len(report["nodes"]) > 1 else ""
    return f"{node}from {span(max(finding['start'] - report['start'], 0))} to {end}"


def trace_cells(row: Json) -> list[str | None]:
    return [
        _optional("{:.1%}".format, row["time_ratio"]),
        brief_time(row["seconds"]),
        str(row["calls"]),
        *(brief_time(row[f"{which}_seconds"]) for which in ("mean", "min", "max")),
    ]


def brief_time(seconds: float) -> str:
    for unit, length in ("s", 1), ("ms", 1e-3):
        if seconds >= length:
            return f"{seconds / length:.3f} {unit}"
    return f"{seconds * 1e6:.3f} us"


def _traffic(figures: Json, bus: str) -> str | None:
    both = [_optional(size, figures[f"{bus}_{way}_bytes"]) for way in ("transmit", "receive")]
    return " / ".join(each or "-" for each in both) if any(both) else None


def _optional(words: Callable[[float], str], value: float | None) -> str | None:
    return None if value is None else words(value)
