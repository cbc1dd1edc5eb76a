"""A report as one page that needs nothing else, not even a network."""

import base64
import gzip
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from gpumond import __version__
from gpumond.analysis.run.summary import Summary
from gpumond.model import text as words
from gpumond.views import formatting, trace_text
from gpumond.views.chart import chart
from gpumond.views.clock import Clock
from gpumond.views.document import Json
from gpumond.views.formatting import Table
from gpumond.views.prose import Prose

TRACE_ROWS = 50


class _Run(NamedTuple):
    name: str | None
    report: Json
    chart: Json | None
    clock: Clock
    tables: list[Table]


def page(summary: Summary, report: Json) -> str:
    return _render([(None, summary, report)], report["verdict"]["text"], (), ())


def page_of_runs(
    runs: Sequence[tuple[str, Summary, Json]],
    title: str,
    sentences: Sequence[str] = (),
    tables: Iterable[Table] = (),
) -> str:
    """What is said of the runs together, and then each named run's own report."""
    return _render(runs, title, sentences, tables)


def _render(
    runs: Sequence[tuple[str | None, Summary, Json]],
    title: str,
    sentences: Sequence[str],
    tables: Iterable[Table],
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.filters["prose"] = Prose(report for _, _, report in runs)
    environment.globals.update(formatting=formatting, words=words)
    return environment.get_template("report.html").render(
        runs=[
            _Run(name, report, chart(summary), Clock(summary), list(_trace_tables(report)))
            for name, summary, report in runs
        ],
        title=title,
        sentences=sentences,
        tables=tables,
        version=__version__,
        asset=lambda name: Markup(_asset(name)),
        plotly=_plotly,
    )


def _trace_tables(report: Json) -> Iterable[Table]:
    yield from trace_text.tables(report)
    for key, title in formatting.TRACE_TABLES.items():
        if rows := (report["trace"] or {}).get(key):
            cells = [[row["name"], *formatting.trace_cells(row)] for row in rows[:TRACE_ROWS]]
            more = len(rows) - TRACE_ROWS
            note = f"And {more} more, which `--json` lists." if more > 0 else ""
            yield Table(key, title, ["Name", *formatting.TRACE_FIGURES], cells, note)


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
    return words.printable(value) if type(value) is str else value
