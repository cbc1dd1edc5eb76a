"""A report as the JSON of `gpumond report --json`. The text and the page are views of it."""

from collections.abc import Sequence
from typing import Any

from gpumond import __version__
from gpumond.report.advice import advise
from gpumond.report.headline import headline
from gpumond.report.kernels import Kernels, Row
from gpumond.report.place import Place
from gpumond.report.summary import Summary
from gpumond.report.tally import (
    NVLINK_IN,
    NVLINK_OUT,
    PCIE_IN,
    PCIE_OUT,
    POWER,
    UTILIZATION,
    WAITING,
    Tally,
    combined,
)
from gpumond.report.track import Track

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
        "findings": [finding.as_json(node) for node, finding in summary.findings],
        "findings_left_out": summary.findings_left_out,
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


def _place(place: Place) -> Json:
    return {"node": place.node, "index": place.card.index, "uuid": place.card.uuid}


def _gpu(track: Track, marked: bool) -> Json:
    phases = [{"name": name} | _figures(course.total) for name, course in track.phases.items()]
    return (
        _place(track.place)
        | {"model": track.place.card.model, "memory_total_bytes": track.memory_total}
        | _figures(track.total)
        | {"phases": phases if marked else []}
    )


def _figures(tally: Tally) -> Json:
    judged = tally.known and tally.total(WAITING) is not None
    return {
        "seconds": tally.seconds,
        "working_seconds": tally.busy - tally.waiting if tally.known else None,
        "waiting_seconds": tally.waiting if judged else None,
        "idle_seconds": tally.idle if tally.known else None,
        "unknown_seconds": max(round(tally.seconds - tally.known, 6), 0),
        "utilization_ratio": tally.mean(UTILIZATION),
        "power_watts": tally.mean(POWER),
        "energy_joules": tally.total(POWER),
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
