"""The data that page/timeline.js draws."""

import math
from collections.abc import Collection, Iterator, Sequence
from statistics import fmean

from gpumond.analysis.run.gpu_summary import GpuSummary
from gpumond.analysis.run.names import GpuRef, name_gpus
from gpumond.analysis.run.summary import Summary
from gpumond.model.grouping import grouped
from gpumond.model.readings import LIMIT, POWER, UTILIZATION
from gpumond.model.snapshot import Json
from gpumond.model.text import printable
from gpumond.views.page.clock import Clock

MAX_DRAWN = 16  # with more GPUs than this, each node's mean and each suspect are drawn at first
MAX_LISTED = 256  # with more, the other GPUs are not in the legend either
MAX_POINTS = 200_000  # in one chart
_Line = tuple[Sequence[GpuSummary], bool]  # its GPUs, and whether it is drawn at first


def chart(summary: Summary) -> Json | None:
    gpus, start, end = summary.gpus, summary.start, summary.end
    if start is None or end is None or not any(gpu.total.seconds for gpu in gpus):
        return None
    suspects = {ref for each in (*summary.holdups, *summary.hangs) for ref in each.suspects}
    lines = list(_lines(gpus, suspects))
    width = max(timeline.width for gpu in gpus for timeline in gpu.timelines.values())
    while (end - start) / width * len(lines) > MAX_POINTS:
        width *= 2
    buckets = range(math.floor(start / width), math.ceil(end / width))
    clock = Clock(summary)
    return {
        "length": end - start,
        "first": (buckets.start + 0.5) * width - start,
        "step": width,
        "clock": [
            {"since": since} | ({"zero": start + its.offset, "zone": its.zone} if its else {})
            for since, its in clock.settings()
        ],
        "powerLimit": max(gpu.total.mean(LIMIT) or 0 for gpu in gpus),
        "lines": [
            {
                "label": _label(group, len(summary.origins) > 1),
                "mean": len(group) > 1,
                "drawn": drawn,
                "suspect": all(gpu.ref in suspects for gpu in group),
                "utilization": _points(group, UTILIZATION, 100, width, buckets),
                "power": _points(group, POWER, 1, width, buckets),
            }
            for group, drawn in lines
        ],
        "phases": [_band(s.phase, s.start - start, s.end - start) for s in summary.spans],
        "findings": [
            _band(label, a - start, (b or end) - start) for label, a, b in _marks(summary)
        ],
    }


def _lines(gpus: Sequence[GpuSummary], suspects: Collection[GpuRef]) -> Iterator[_Line]:
    has_line = {gpu: len(gpus) <= MAX_DRAWN or gpu.ref in suspects for gpu in gpus}
    yield from (([gpu], True) for gpu in gpus if has_line[gpu])
    for group in grouped((gpu.ref.node, gpu) for gpu in gpus if not has_line[gpu]).values():
        yield group, True
        if len(group) > 1 and len(gpus) <= MAX_LISTED:
            yield from (([gpu], False) for gpu in group)


def _label(gpus: Sequence[GpuSummary], with_nodes: bool) -> str:
    names = printable(name_gpus([gpu.ref for gpu in gpus], with_nodes))
    return f"Mean of {names}" if len(gpus) > 1 else names


def _points(
    gpus: Sequence[GpuSummary], reading: str, scale: float, width: float, buckets: range
) -> list[int | None]:
    columns = zip(*(g.timelines[reading].means(width, buckets) for g in gpus), strict=True)
    known = ([value for value in column if value is not None] for column in columns)
    return [round(fmean(values) * scale) if values else None for values in known]


def _marks(summary: Summary) -> Iterator[tuple[str, float, float | None]]:
    """Findings, and the holdups that only show across nodes."""
    local = {(finding.start, finding.cause) for _, finding in summary.findings}
    yield from ((finding.kind, finding.start, finding.end) for _, finding in summary.findings)
    for holdup in summary.holdups:
        if (holdup.start, holdup.cause) not in local:
            yield f"waiting for {name_gpus(holdup.suspects, True)}", holdup.start, holdup.end
    if not any(finding.kind == "hang" for _, finding in summary.findings):
        yield from (("hang", hang.start, hang.end) for hang in summary.hangs)


def _band(label: str, start: float, end: float) -> Json:
    return {"label": printable(label), "start": start, "end": end}
