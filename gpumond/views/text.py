"""Draws a report's blocks for a terminal."""

import textwrap
from collections.abc import Iterable, Iterator

from gpumond.analysis.run.summary import Summary
from gpumond.model.text import printable
from gpumond.traces.kernels import TraceSummary
from gpumond.views import layout
from gpumond.views.blocks import (
    SIMULATED,
    AdviceList,
    Block,
    FindingList,
    Head,
    NotJudged,
    Overview,
    Row,
    Table,
)
from gpumond.views.document import document
from gpumond.views.schema import ReportJson
from gpumond.views.trace_tables import RowLimits
from gpumond.wording.terminal import WIDTH, describe_finding, not_judged, paragraph, table

LIMITS = RowLimits(calls=15, ranks=16, launches=None)  # more would push the verdict off a screen
NAME_LENGTH = 70


def brief(summary: Summary, trace: TraceSummary | None = None) -> str:
    return draw(layout.brief(document(summary, trace)), between="\n")


def full(report: ReportJson) -> str:
    return draw(layout.full(report, LIMITS))


def draw(blocks: Iterable[Block], between: str = "\n\n") -> str:
    return between.join(section for block in blocks for section in _sections(block) if section)


def _sections(block: Block) -> Iterator[str]:
    match block:
        case Head():
            yield "\n".join(_head(block))
        case AdviceList(items):
            for rank, (advice, lost) in enumerate(items, 1):
                title = printable(f"{rank}. {advice['title']} ({lost})")
                action = paragraph(f"Next: {advice['action']}")
                yield "\n".join([title, paragraph(advice["evidence"]), action])
        case FindingList(items, note):
            yield from (*(describe_finding(*item) for item in items), note)
        case NotJudged(sentences):
            yield from not_judged(sentences)
        case Table():
            yield "\n".join(_table(block))
        case Overview(title, sentences, tables):
            yield "\n".join([printable(f"{title}."), *map(paragraph, sentences)])
            yield draw(tables)


def _head(head: Head) -> list[str]:
    facts = [f"{state} {share:.0%}" for state, share in head.shares.items()]
    facts += (f"{label} {value}" for label, value in head.facts.items())
    reasons = (f"- {reason}" for reason in head.verdict["reasons"])
    lines = *reasons, head.scope, ", ".join(facts), *head.pace, *head.notes, *head.job
    title = printable(f"{head.verdict['text']}.")
    return [*[f"{SIMULATED}."] * head.simulated, title, *map(paragraph, filter(None, lines))]


def _table(block: Table) -> Iterator[str]:
    if block.parts:
        header = [block.header[0], *block.parts[0].header]
        pairs = zip(block.rows, block.parts, strict=True)
        yield table(header, ([name, *row] for (name, *_), part in pairs for row in part.rows))
    elif block.rows:
        rows = (
            [*_cut(row, block.names), "<- suspect" * (n in block.marked)]
            for n, row in enumerate(block.rows)
        )
        yield table([*block.header, ""], rows)
    for note in block.notes:
        yield paragraph(note) if block.key == "ranks" else textwrap.fill(note, WIDTH)


def _cut(row: Row, column: int) -> Row:
    if not column or not (name := row[column]):
        return row
    name = name.removeprefix("void ").replace("at::native::", "")
    name = name if len(name) <= NAME_LENGTH else name[: NAME_LENGTH - 3] + "..."
    return [*row[:column], name, *row[column + 1 :]]
