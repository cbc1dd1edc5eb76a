"""Draws a report's blocks as one page that needs nothing else, not even a network."""

import base64
import gzip
from collections.abc import Sequence
from functools import cache
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from gpumond import __version__
from gpumond.analysis.run.summary import Summary
from gpumond.model.text import gpu_names, printable
from gpumond.views import layout
from gpumond.views.blocks import SIMULATED, Block, Overview, Table
from gpumond.views.chart import chart
from gpumond.views.clock import Clock
from gpumond.views.prose import Prose
from gpumond.views.schema import ReportJson
from gpumond.views.trace_tables import RowLimits

LIMITS = RowLimits(calls=50, ranks=1000, launches=1000)


class _RunOnPage(NamedTuple):
    name: str | None
    blocks: list[Block]
    chart: object
    clock: Clock
    several_nodes: bool


def page(summary: Summary, report: ReportJson) -> str:
    return page_of_runs([(None, summary, report)], Overview(report["verdict"]["text"], (), ()))


def page_of_runs(runs: Sequence[tuple[str | None, Summary, ReportJson]], overview: Overview) -> str:
    """The overview, and then each named run's own report."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.filters["prose"] = Prose(report for _, _, report in runs)
    environment.globals.update(SIMULATED=SIMULATED, gpu_names=gpu_names, numeric=_numeric_columns)
    return environment.get_template("report.html").render(
        runs=[
            _RunOnPage(
                name,
                [*layout.full(report, LIMITS)],
                chart(summary),
                Clock(summary),
                len(report["nodes"]) > 1,
            )
            for name, summary, report in runs
        ],
        overview=overview,
        version=__version__,
        asset=lambda name: Markup(_asset(name)),
        plotly=_plotly,
    )


def _numeric_columns(table: Table) -> set[int]:
    cells = (pair for row in table.rows for pair in enumerate(row))
    return {n for n, cell in cells if cell is None or cell.lstrip("+-(")[:1].isdigit()}


def _asset(name: str) -> str:
    return (files("gpumond.views") / "page" / name).read_text(encoding="utf-8")


@cache
def _plotly() -> str:
    """plotly.js from plotly's wheel, whose Python is slow to import. The page decompresses it."""
    script = distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
    packed = gzip.compress(Path(str(script)).read_bytes(), compresslevel=6, mtime=0)
    return Markup(base64.b64encode(packed).decode())


def _shown(value: object) -> object:
    if value is None:
        return "\N{EN DASH}"
    return printable(value) if type(value) is str else value
