"""The part of a report that comes from traces, as JSON and as tables."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from gpumond.analysis.figures import CallsJson, TracedRankJson, TracedRanksJson
from gpumond.model.text import size
from gpumond.traces.events import CallStats, Launch
from gpumond.traces.kernels import TraceSummary
from gpumond.traces.split import PARTS, Rank
from gpumond.views.blocks import Row, RowLimits, Table
from gpumond.views.report.schema import LaunchJson, ReportJson
from gpumond.wording import traces
from gpumond.wording.figures import brief_time
from gpumond.wording.terminal import optional

EXTREMES = 4  # ranks shown from each end, of more than fit on a screen
_TITLES = {
    "kernels": "Kernels",
    "copies": "Copies",
    "api_calls": "CUDA API calls",
    "operators": "Host operators (own time)",
}
_CALLS_HEADER = "Share", "Total", "Calls", "Mean", "Min", "Max"
_RANK_HEADER = "Compute", "Communication", "Data loading", "Idle", "In collectives"
_LAUNCH_HEADER = "Start", "Duration", "Grid", "Block", "Stream", "Bytes", "Rank", "Launch"


def add_trace(report: ReportJson, trace: TraceSummary) -> None:
    report["trace"] = {key: _calls(rows) for key, rows in trace.tables.items()}
    report["trace_ranks"] = {
        "ranks": list(map(_rank, trace.ranks)),
        "stragglers": [rank.rank for rank in trace.stragglers.late],
        "skipped_events": trace.skipped,
        "notes": list(traces.notes(trace)),
    }
    report["operators"] = _calls(trace.operators)
    if trace.launches is not None:
        report["launches"] = [_launch(*each) for each in trace.launches]


def _rank(rank: Rank) -> TracedRankJson:
    return {
        "rank": rank.rank,
        "file": rank.file,
        "device": int(rank.device) if rank.device and rank.device.isdecimal() else None,
        "steps": rank.steps,
        "step_seconds": rank.steps and rank.seconds / rank.steps,
        "step_min_seconds": min(rank.step_lengths, default=None),
        "step_max_seconds": max(rank.step_lengths, default=None),
        "seconds": rank.seconds,
        "compute_seconds": rank.compute,
        "communication_seconds": rank.communication,
        "data_loading_seconds": rank.data_loading,
        "idle_seconds": rank.idle,
        "collective_seconds": rank.collective_seconds,
    }


def _launch(rank: int | None, launch: Launch) -> LaunchJson:
    return {
        "rank": rank,
        "start_seconds": round(launch.start / 1e6, 9),
        "seconds": round(launch.length / 1e6, 9),
        "name": launch.name,
        "grid": launch.grid,
        "block": launch.block,
        "stream": launch.stream,
        "bytes": launch.bytes,
    }


def _calls(rows: Sequence[CallStats]) -> list[CallsJson]:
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


def trace_tables(report: ReportJson, limits: RowLimits) -> Iterator[Table]:
    if report["trace_ranks"]:
        yield _rank_table(report["trace_ranks"], limits.ranks)
    for key, calls in {**(report["trace"] or {}), "operators": report["operators"]}.items():
        if calls:
            rows, title = [_call_cells(row) for row in calls[: limits.calls]], _TITLES[key]
            header = *_CALLS_HEADER, title
            yield Table(key, title, header, rows, _more(calls, rows), len(_CALLS_HEADER))
    if (launches := report["launches"]) is not None:
        rows = [_launch_cells(row) for row in launches[: limits.launches]]
        none = ["No launches to list: that takes a trace with CUDA events."]
        notes, last = _more(launches, rows) if rows else none, len(_LAUNCH_HEADER) - 1
        yield Table("launches", "Launches in order", _LAUNCH_HEADER, rows, notes, last)


def _more(every: Sequence[object], shown: Sequence[Row]) -> list[str]:
    more = len(every) - len(shown)
    return [f"and {more} more, which --json lists"] if more else []


def _call_cells(row: CallsJson) -> Row:
    times = map(brief_time, (row["mean_seconds"], row["min_seconds"], row["max_seconds"]))
    share = optional("{:.1%}".format, row["time_ratio"])
    return share, brief_time(row["seconds"]), str(row["calls"]), *times, row["name"]


def _rank_table(traced: TracedRanksJson, limit: int) -> Table:
    """Past the limit: the ranks with least and most time in collectives, and the rest's mean."""
    ranks, late = traced["ranks"], traced["stragglers"]
    notes, rest = list(traced["notes"]), []
    if len(ranks) > limit:
        order = sorted(ranks, key=_waiting_order)
        rest = order[EXTREMES:-EXTREMES]
        ranks = sorted(order[:EXTREMES] + order[-EXTREMES:], key=lambda rank: rank["rank"] or 0)
        notes.insert(0, "These ranks spend least and most time in collectives; --json lists all.")
    repeated = len({rank["rank"] for rank in ranks}) < len(ranks)
    rows = [[_label(rank, repeated), *_rank_cells([rank])] for rank in ranks]
    if rest:
        rows.append([f"mean of {len(rest)} more", *_rank_cells(rest)])
    if any(rank["collective_seconds"] for rank in ranks):
        notes.insert(0, "Communication is the time in collectives that no compute overlaps.")
    stepped = any(rank["steps"] for rank in ranks)
    return Table(
        "ranks",
        "Steps of each rank",
        ("Rank", "Steps", "Step time" if stepped else "Time", *_RANK_HEADER),
        rows,
        [" ".join(notes)] if notes else [],
        shares=[] if rest else [_shares(rank) for rank in ranks],
        marked=[n for n, rank in enumerate(ranks) if rank["rank"] in late],
    )


def _launch_cells(launch: LaunchJson) -> Row:
    shapes = launch["grid"], launch["block"]
    return [
        f"{launch['start_seconds'] * 1e3:.3f} ms",
        brief_time(launch["seconds"]),
        *(f"({' '.join(map(str, dims))})" if dims else None for dims in shapes),
        optional(str, launch["stream"]),
        optional(size, launch["bytes"]),
        optional(str, launch["rank"]),
        launch["name"],
    ]


def _label(rank: TracedRankJson, repeated: bool) -> str:
    gpu = "" if rank["device"] is None else f", GPU {rank['device']}"
    return str(rank["rank"]) + (f" ({Path(rank['file']).name}{gpu})" if repeated else "")


def _waiting_order(rank: TracedRankJson) -> tuple[float, float]:
    return rank["collective_seconds"] / rank["seconds"], -rank["idle_seconds"] / rank["seconds"]


def _shares(rank: Mapping[str, Any]) -> dict[str, float]:
    return {part: rank[f"{part}_seconds"] / rank["seconds"] for part in PARTS}


def _rank_cells(ranks: Sequence[Mapping[str, Any]]) -> Row:
    """For one step, on average."""
    whole, *parts = (
        fmean(rank[key] / (rank["steps"] or 1) for rank in ranks)
        for key in ("seconds", *(f"{part}_seconds" for part in PARTS), "collective_seconds")
    )
    steps = {rank["steps"] for rank in ranks}
    return [
        str(ranks[0]["steps"]) if len(steps) == 1 and None not in steps else None,
        brief_time(whole),
        *(f"{part / whole:<4.0%} {part * 1e3:.{1 if whole >= 0.01 else 3}f} ms" for part in parts),
    ]
