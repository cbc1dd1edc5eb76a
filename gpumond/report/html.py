"""A report as one page that needs nothing else, not even a network."""

import base64
import gzip
import math
from collections.abc import Iterator, Sequence
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from statistics import fmean

import jinja2
from markupsafe import Markup

from gpumond.model.readings import LIMIT, POWER, UTILIZATION
from gpumond.report import formatting
from gpumond.report.document import Json
from gpumond.report.gpu_summary import GpuSummary
from gpumond.report.names import GpuRef, name_gpus
from gpumond.report.summary import Summary
from gpumond.wording import text as words

MAX_LINES = 16  # with more GPUs than this, each node has one line and each suspect its own
MAX_POINTS = 200_000  # in one chart
TRACE_ROWS = 50


def page(summary: Summary, report: Json) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    return environment.from_string(_asset("report.html")).render(
        report=report,
        chart=_chart(summary),
        asset=_asset,
        plotly=_plotly,
        formatting=formatting,
        words=words,
        trace_rows=TRACE_ROWS,
    )


def _asset(name: str) -> Markup:
    return Markup((files("gpumond.report") / "page" / name).read_text(encoding="utf-8"))


def _plotly() -> str:
    """plotly.js from plotly's wheel, whose Python is slow to import. The page decompresses it."""
    script = distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
    packed = gzip.compress(Path(str(script)).read_bytes(), compresslevel=6, mtime=0)
    return Markup(base64.b64encode(packed).decode())


def _shown(value: object) -> object:
    if value is None:
        return "\N{EN DASH}"
    return words.printable(value) if type(value) is str else value


def _chart(summary: Summary) -> Json | None:
    gpus, start, end = summary.gpus, summary.start, summary.end
    if start is None or end is None or not any(gpu.total.seconds for gpu in gpus):
        return None
    suspects = {ref for each in (*summary.holdups, *summary.hangs) for ref in each.suspects}
    lines = list(_lines(summary, suspects))
    width = max(timeline.width for gpu in gpus for timeline in gpu.timelines.values())
    while (end - start) / width * len(lines) > MAX_POINTS:
        width *= 2
    buckets = range(math.floor(start / width), math.ceil(end / width))
    return {
        "length": end - start,
        "first": (buckets.start + 0.5) * width - start,
        "step": width,
        "powerLimit": max(gpu.total.mean(LIMIT) or 0 for gpu in gpus),
        "lines": [
            {
                "label": words.printable(label),
                "suspect": all(gpu.ref in suspects for gpu in group),
                "utilization": _points(group, UTILIZATION, 100, width, buckets),
                "power": _points(group, POWER, 1, width, buckets),
            }
            for label, group in lines
        ],
        "phases": [_band(s.phase, s.start - start, s.end - start) for s in summary.spans],
        "findings": [
            _band(label, a - start, (b or end) - start) for label, a, b in _marks(summary)
        ],
    }


def _lines(summary: Summary, suspects: set[GpuRef]) -> Iterator[tuple[str, Sequence[GpuSummary]]]:
    nodes: dict[str | None, list[GpuSummary]] = {}
    for gpu in summary.gpus:
        if len(summary.gpus) <= MAX_LINES or gpu.ref in suspects:
            yield name_gpus([gpu.ref], len(summary.origins) > 1), [gpu]
        else:
            nodes.setdefault(gpu.ref.node, []).append(gpu)
    for node, gpus in nodes.items():
        yield f"{node or 'all'} (mean of {len(gpus)})", gpus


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
    return {"label": words.printable(label), "start": start, "end": end}
