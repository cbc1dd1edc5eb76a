"""Tables and findings for a terminal."""

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gpumond.model.text import abridged, gpu_names, printable

WIDTH = 100


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns, with a dash for None."""
    cells = [["-" if c is None else printable(str(c)) for c in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def optional(words: Callable[[float], str], value: float | None) -> str | None:
    """A cell for a figure that may not be known."""
    return None if value is None else words(value)


def paragraph(text: str) -> str:
    return textwrap.fill(printable(text), WIDTH, initial_indent="  ", subsequent_indent="  ")


def describe_finding(finding: Mapping[str, Any], when: str = "") -> str:
    """A finding, from its JSON."""
    return describe_symptoms([finding], lambda _: when)


def describe_symptoms(
    findings: Sequence[Mapping[str, Any]], when: Callable[[Mapping[str, Any]], str] = lambda _: ""
) -> str:
    """Findings about the same GPU, with the next step of the first."""
    lines: list[str] = []
    for finding in findings:
        facts = [
            f"{'and ' if lines else ''}{finding['severity'].upper()} {finding['kind']}",
            finding["job_id"] and f"job {finding['job_id']}",
            finding["suspects"] and f"suspect {gpu_names(finding['suspects'])}",
            finding.get("pods") and f"pod {abridged(finding['pods'])}",
            when(finding),
        ]
        lines.append(printable(", ".join(filter(None, facts))))
        if number := finding.get("advice_number"):
            return f"{lines[-1]}: see {number} above."
        lines.append(paragraph(finding["evidence"]))
    return "\n".join([*lines, paragraph(f"Next: {findings[0]['advice']}")])


def conclusions(findings: Sequence[str], unchecked: Sequence[str]) -> list[str]:
    """Only what was looked at and found well gets "No findings"."""
    return [*findings, *not_judged(unchecked)] or ["No findings."]


def not_judged(unchecked: Sequence[str]) -> list[str]:
    return ["\n".join(["Could not judge:", *map(paragraph, unchecked)])] if unchecked else []


def wrapped_lines(text: str, most: int | None, indent: str = "", width: int = WIDTH) -> list[str]:
    """At most `most` lines, the last of which says if more was cut."""
    return textwrap.wrap(
        printable(text),
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
        max_lines=most,
        placeholder=" ...",
    )
