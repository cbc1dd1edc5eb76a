"""The reports of separate runs, as one JSON object and as one text."""

from collections.abc import Sequence
from typing import TypedDict

from gpumond import __version__
from gpumond.analysis.run.names import name_nodes
from gpumond.history.runs.names import short_names
from gpumond.model.text import printable
from gpumond.views.blocks import Overview, Table, draw
from gpumond.views.report import text
from gpumond.views.report.document import Reported
from gpumond.views.report.schema import ReportJson, VerdictJson

SCHEMA_VERSION = 2  # of what holds several reports; each of them is of version 1
HINT = "Add --compare to see what changed between two runs, or --merge if these are parts of one."
_WORST_FIRST = "problem", "unused", "unknown", "fine"


class SeveralReports(TypedDict):
    schema_version: int  # 2; each report inside is of version 1
    version: str  # gpumond's
    simulated: bool  # whether any run is


class SeveralRunsJson(SeveralReports):
    """What `gpumond report --json` prints for files that hold several runs.

    It has no figures of its own, so a script that expects one run fails and is not misled.
    """

    verdict: VerdictJson  # with the worst state: `problem`, then `unused`, `unknown` and `fine`
    runs: list[ReportJson]


def document(runs: Sequence[Reported]) -> SeveralRunsJson:
    state = min((run.report["verdict"]["state"] for run in runs), key=_WORST_FIRST.index)
    return {
        "schema_version": SCHEMA_VERSION,
        "version": __version__,
        "simulated": any(run.report["simulated"] for run in runs),
        "verdict": {"state": state, "text": overview(runs).title, "reasons": []},
        "runs": [run.json() for run in runs],
    }


def overview(runs: Sequence[Reported]) -> Overview:
    short = short_names(path for run in runs for path in run.files)
    rows = [
        [
            str(number),
            run.job,
            run.report["verdict"]["text"] + " (simulated)" * run.report["simulated"],
            name_nodes([short[path] for path in run.files]),
        ]
        for number, run in enumerate(runs, 1)
    ]
    title = f"These files hold {len(runs)} separate runs, each with its own report"
    table = Table("runs", "Runs", ["Run", "Job", "Verdict", "Files"], rows)
    return Overview(title, [HINT], [table])


def full(runs: Sequence[Reported]) -> str:
    sections = [draw(overview(runs))]
    for number, run in enumerate(runs, 1):
        heading = printable(f"== Run {number} of {len(runs)}: {name_nodes(run.files)} ==")
        sections.append(f"{heading}\n{text.full(run.report)}")
    return "\n\n".join(sections)
