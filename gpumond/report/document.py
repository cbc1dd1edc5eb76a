"""A report as the JSON of `gpumond report --json`. The text and the page are views of it."""

from collections.abc import Sequence
from typing import Any

from gpumond import __version__
from gpumond.model.readings import POWER, UTILIZATION
from gpumond.report.advice import advise
from gpumond.report.gpu_summary import GpuSummary
from gpumond.report.headline import headline
from gpumond.report.place import Place, name_nodes
from gpumond.report.summary import Summary
from gpumond.report.tally import (
    NVLINK_IN,
    NVLINK_OUT,
    PCIE_IN,
    PCIE_OUT,
    Tally,
    combined,
)
from gpumond.traces.kernels import Kernels, Row
from gpumond.wording.findings import finding_json
from gpumond.wording.unchecked import sentence

Json = dict[str, Any]


def document(summary: Summary, trace: Kernels | None = None) -> Json:
    advice, tracks = advise(summary, trace), summary.tracks
    phases = dict.fromkeys(phase for track in tracks for phase in track.phases)
    marked = any(phase is not None for phase in phases)
    return {
        "schema_version": 1,
        "version": __version__,
        "simulated": any(origin.simulated for origin in summary.origins),
        "nodes": [origin.node for origin in summary.origins],
        "commands": list(dict.fromkeys(filter(None, (o.command for o in summary.origins)))),
        "dated": all(origin.dated for origin in summary.origins),
        "start": summary.start,
        "end": summary.end,
        "verdict": headline(summary, advice)._asdict(),
        "advice": [
            each._asdict() | {"gpus": [_place(place) for place in each.gpus]} for each in advice
        ],
        "findings": [finding_json(finding, node) for node, finding in summary.findings],
        "findings_left_out": summary.findings_left_out,
        "unchecked": _unchecked(summary),
        "total": _figures(combined(track.total for track in tracks)),
        "phases": [
            {"name": phase}
            | _figures(combined(t.phases[phase].total for t in tracks if phase in t.phases))
            for phase in phases
            if marked
        ],
        "gpus": [_gpu(track, marked) for track in tracks],
        "trace": trace and {name: _table(rows) for name, rows in trace.tables.items()},
    }


def _unchecked(summary: Summary) -> list[str]:
    """What holds on many nodes alike is said once."""
    nodes: dict[str, list[str]] = {}
    for node, unchecked in summary.unchecked:
        named = [node] if node and len(summary.origins) > 1 else []
        nodes.setdefault(sentence(unchecked), []).extend(named)
    return [f"On {name_nodes(each)}: {text}" if each else text for text, each in nodes.items()]


def _place(place: Place) -> Json:
    return {"node": place.node, "index": place.card.index, "uuid": place.card.uuid}


def _gpu(track: GpuSummary, marked: bool) -> Json:
    phases = [{"name": name} | _figures(course.total) for name, course in track.phases.items()]
    return (
        _place(track.place)
        | {"model": track.place.card.model, "memory_total_bytes": track.memory_total}
        | _figures(track.total)
        | {"phases": phases if marked else []}
    )


def _figures(tally: Tally) -> Json:
    return {
        "seconds": round(tally.seconds, 3),
        **tally.split.as_json(),
        "utilization_ratio": tally.mean(UTILIZATION),
        "power_watts": tally.mean(POWER),
        "energy_joules": tally.joules,
        "peak_memory_bytes": tally.peak_memory,
        "nvlink_transmit_bytes": tally.total(NVLINK_OUT),
        "nvlink_receive_bytes": tally.total(NVLINK_IN),
        "pcie_transmit_bytes": tally.total(PCIE_OUT),
        "pcie_receive_bytes": tally.total(PCIE_IN),
    }


def _table(rows: Sequence[Row]) -> list[Json]:
    whole = sum(row.seconds for row in rows)
    return [
        {
            "name": row.name,
            "time_ratio": row.seconds / whole if whole else None,
            "seconds": row.seconds,
            "calls": row.calls,
            "mean_seconds": row.seconds / row.calls,
            "min_seconds": row.min_seconds,
            "max_seconds": row.max_seconds,
        }
        for row in rows
    ]
