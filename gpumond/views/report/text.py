"""Draws a report for a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpumond.analysis.run.summary import Summary
from gpumond.model.text import printable
from gpumond.views.blocks import SIMULATED, RowLimits, draw_table
from gpumond.views.report import layout
from gpumond.views.report.document import document
from gpumond.views.report.schema import ReportJson
from gpumond.wording import stack_time
from gpumond.wording.terminal import describe_finding, not_judged, paragraph

if TYPE_CHECKING:
    from gpumond.traces.kernels import TraceSummary

LIMITS = RowLimits(calls=15, ranks=16, launches=None)  # more would push the verdict off a screen
TOP_LINES = 5


def brief(summary: Summary, trace: TraceSummary | None = None) -> str:
    report = document(summary, trace)
    return "\n".join(filter(None, _sections(report, layout.brief(report))))


def full(report: ReportJson) -> str:
    return "\n\n".join(filter(None, _sections(report, layout.full(report, LIMITS))))


def _sections(report: ReportJson, shown: layout.Layout) -> Iterator[str]:
    facts = [f"{state} {share:.0%}" for state, share in shown.shares.items()]
    facts += (f"{label} {value}" for label, value in shown.facts.items())
    reasons = (f"- {reason}" for reason in report["verdict"]["reasons"])
    lines = *reasons, shown.scope, ", ".join(facts), *shown.pace, *shown.notes, *shown.job
    titles = [*[f"{SIMULATED}."] * report["simulated"], printable(f"{report['verdict']['text']}.")]
    yield "\n".join([*titles, *map(paragraph, filter(None, lines))])
    for rank, (advice, lost) in enumerate(shown.advice, 1):
        title = printable(f"{rank}. {advice['title']} ({lost})")
        action = paragraph(f"Next: {advice['action']}")
        yield "\n".join([title, paragraph(advice["evidence"]), action])
    yield from (describe_finding(finding, when) for finding, when in shown.findings)
    yield shown.left_out
    yield from not_judged(report["unchecked"])
    yield "\n".join(_time_shares(shown))
    yield from map(draw_table, shown.tables)


def _time_shares(shown: layout.Layout) -> Iterator[str]:
    if shown.time_shares:
        yield f"{stack_time.TITLE}:"
    for group in shown.time_shares:
        yield paragraph(stack_time.summary_line(group))
        for line in stack_time.top_lines(group, TOP_LINES):
            yield f"    {line['share']:4.0%}  {line['work']:<11}  {line['where']}"
    if shown.more_time_shares:
        yield paragraph(shown.more_time_shares)
