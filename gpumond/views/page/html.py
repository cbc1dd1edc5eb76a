"""Draws reports as one page that needs nothing else, not even a network."""

import base64
import gzip
from collections.abc import Sequence
from functools import cache, partial
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path

import jinja2
from markupsafe import Markup

from gpumond import __version__
from gpumond.analysis.stack_time.groups import TimeGroup
from gpumond.model.text import gpu_names, printable, span
from gpumond.views.blocks import SIMULATED, Overview, RowLimits, Table
from gpumond.views.page.chart import chart
from gpumond.views.page.clock import Clock
from gpumond.views.report import layout
from gpumond.views.report.document import Named
from gpumond.views.report.schema import ReportJson
from gpumond.views.speedscope import speedscope
from gpumond.wording import stack_time
from gpumond.wording.stack_time import TimeSharesJson

LIMITS = RowLimits(calls=50, ranks=1000, launches=1000)


def page(runs: Sequence[Named], overview: Overview | None = None) -> str:
    """One run, or an overview and then each named run's own report."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.filters.update(span=span)
    environment.globals.update(SIMULATED=SIMULATED, gpu_names=gpu_names, numeric=_numeric_columns)
    return environment.get_template("report.html").render(
        runs=[(name, report, layout.full(report, LIMITS), Clock(s)) for name, s, report in runs],
        charts=[chart(summary) for _, summary, _ in runs],
        overview=overview,
        flames=[partial(_flame, s.time_groups(), report) for _, s, report in runs],
        stack_time=stack_time,
        version=__version__,
        asset=lambda name: Markup(_asset(name)),
        plotly=_plotly,
    )


def _flame(groups: Sequence[TimeGroup], report: ReportJson, shown: TimeSharesJson) -> object:
    """Made only for the groups that the page shows."""
    return speedscope([(None, groups[report["time_shares"].index(shown)])])


def _numeric_columns(table: Table) -> set[int]:
    cells = (pair for row in table.rows for pair in enumerate(row))
    return {n for n, cell in cells if cell is None or cell.lstrip("+-(")[:1].isdigit()}


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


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
