"""The part of a report's JSON that comes from traces."""

from collections.abc import Iterator, Sequence

from gpumond.analysis.figures import CallsJson, TracedRankJson, TracedRanksJson
from gpumond.traces.events import MAX_LAUNCHES, CallStats, Launch
from gpumond.traces.kernels import TraceSummary
from gpumond.traces.split import Rank
from gpumond.views.schema import LaunchJson
from gpumond.wording.stragglers import no_straggler


def ranks_json(trace: TraceSummary) -> TracedRanksJson:
    return {
        "ranks": list(map(_rank, trace.ranks)),
        "stragglers": [rank.rank for rank in trace.stragglers.late],
        "skipped_events": trace.skipped,
        "notes": [*_rank_notes(trace), *_file_notes(trace)],
    }


def _rank_notes(trace: TraceSummary) -> Iterator[str]:
    ranks = trace.ranks
    if not ranks:
        yield "The files give totals and no timeline, so there are no steps and no launches."
    if len(trace.gpus) < len(ranks):
        yield "A trace with no CUDA events shows the host alone: compute is its operators' time."
    if not all(rank.steps for rank in ranks):
        yield "Where no steps are marked, the time is from the first activity to the last."
    if not trace.steady:
        yield "The trace holds start-up or only one phase, so its idle time is not judged."
    if trace.numbered and len(ranks) > 1:
        yield "Ranks that the files do not number are numbered in the order of files and GPUs."
    if ranks and (seen := len({rank.rank for rank in ranks})) < (trace.world_size or 0):
        yield f"The traces cover {seen} of the job's {trace.world_size} ranks."
    if len(ranks) > 1 and trace.stragglers.doubt:
        yield no_straggler(trace.stragglers.doubt)


def _file_notes(trace: TraceSummary) -> Iterator[str]:
    if trace.skipped:
        yield f"Flawed events skipped: {trace.skipped}. Their time may show as idle."
    if any(rank.cut_off for rank in trace.ranks):
        yield "A file is cut off, so its idle time may read too high."
    if len(trace.launches or ()) == MAX_LAUNCHES:
        yield f"Only the first {MAX_LAUNCHES} launches are listed."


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


def launch_json(rank: int | None, launch: Launch) -> LaunchJson:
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


def calls_json(rows: Sequence[CallStats]) -> list[CallsJson]:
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
