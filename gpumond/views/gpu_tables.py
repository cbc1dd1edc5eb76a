"""A report's tables of GPUs and of phases."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from gpumond.analysis.figures import ReportedGpuJson, RunFigures, UsageJson
from gpumond.model.shares import shares
from gpumond.model.text import energy, size, span
from gpumond.views.blocks import Row, Table
from gpumond.wording.figures import SplitColumns
from gpumond.wording.terminal import optional

_BUSES = {"nvlink": "NVLink out / in", "pcie": "PCIe out / in"}
_Labelled = Sequence[tuple[str, UsageJson]]


def gpu_tables(run: RunFigures, explained: Container[str]) -> Iterator[Table]:
    """All have the same columns. Notes that are `explained` above them are left out."""
    gpus = run["gpus"]
    columns = SplitColumns([row for gpu in gpus for row in (gpu, *gpu["phases"])])
    buses = {bus: title for bus, title in _BUSES.items() if _traffic(run["total"], bus)}
    header = "GPU time", *columns.header, "Energy", "Peak memory", *buses.values()

    def cells(row: UsageJson) -> Row:
        used = optional(energy, row["energy_joules"]), optional(size, row["peak_memory_bytes"])
        return span(row["seconds"]), *columns.cells(row), *used, *(_traffic(row, b) for b in buses)

    def table(key: str, title: str, first: str, rows: _Labelled) -> Table:
        shown = [(label, *cells(row)) for label, row in rows]
        return Table(key, title, (first, *header), shown, shares=[shares(row) for _, row in rows])

    def of_gpus(title: str, rows: _Labelled, total: UsageJson) -> Table:
        return table("gpus", title, "GPU", [*rows, ("all", total)] if rows[1:] else rows)

    def label(gpu: ReportedGpuJson) -> str:
        return f"{gpu['node']}:{gpu['index']}" if len(run["nodes"]) > 1 else str(gpu["index"])

    if gpus:
        yield of_gpus("GPUs", [(label(gpu), gpu) for gpu in gpus], run["total"])._replace(
            notes=[note for note in columns.notes if note not in explained],
            marked=[n for n, gpu in enumerate(gpus) if gpu["suspect"]],
        )
    if phases := [(phase_label(phase["name"]), phase) for phase in run["phases"]]:
        parts = []
        for name, phase in phases:
            rows = [(label(g), p) for g in gpus for p in g["phases"] if p["name"] == phase["name"]]
            parts.append(of_gpus(f"Each GPU in {name}", rows, phase))
        yield table("phases", "Phases", "Phase", phases)._replace(parts=parts)


def phase_label(name: str | None) -> str:
    return "(no phase)" if name is None else name


def _traffic(figures: Mapping[str, Any], bus: str) -> str | None:
    both = [optional(size, figures[f"{bus}_{way}_bytes"]) for way in ("transmit", "receive")]
    return " / ".join(each or "-" for each in both) if any(both) else None
