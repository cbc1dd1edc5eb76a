"""A comparison of two runs, as JSON and as a block for the text and the page."""

from collections.abc import Iterator, Sequence

from gpumond import __version__
from gpumond.analysis import compare
from gpumond.analysis.compare import ChangesJson, FigureJson, KernelChangeJson
from gpumond.analysis.run.names import name_nodes
from gpumond.history.runs.names import short_names
from gpumond.model.shares import STATES, shares
from gpumond.model.text import count, energy, size, span
from gpumond.views.blocks import Overview, Row, Table
from gpumond.views.report.layout import phase_label, scope
from gpumond.views.report.schema import ReportJson
from gpumond.views.report.several import SCHEMA_VERSION, SeveralReports
from gpumond.wording.figures import brief_time, notes, percent, step_time
from gpumond.wording.terminal import optional
from gpumond.wording.unlike import unlike

KERNEL_ROWS = 15
_LABELS = {"unsplit_ratio": "Busy", "flops_ratio": "FLOP utilization", "step_seconds": "Step time"}
_STATE_OF = {f"{state}_ratio": state for state in STATES[:2]} | {"unsplit_ratio": "busy"}
_COLUMNS = "Before", "After", "Change"
_UNITS = {"duration_seconds": span, "energy_joules": energy, "peak_memory_bytes": size}
_NEWLY_UNCHECKED = (
    "Something could not be judged in the run after, so a finding or advice may be gone "
    "only for want of readings. Its own report says what."
)


class ComparisonJson(SeveralReports):
    """What `gpumond report --compare --json` prints."""

    warnings: list[str]  # why a difference may not come from the change that was made
    changes: ChangesJson
    before: ReportJson
    after: ReportJson


def comparison(before: ReportJson, after: ReportJson) -> ComparisonJson:
    newly_unchecked = bool({*after["unchecked"]} - {*before["unchecked"]})
    return {
        "schema_version": SCHEMA_VERSION,
        "version": __version__,
        "simulated": before["simulated"] or after["simulated"],
        "warnings": [*unlike(before, after), *[_NEWLY_UNCHECKED] * newly_unchecked],
        "changes": {
            "figures": compare.figure_changes(before, after),
            "findings": compare.kind_changes(before["findings"], after["findings"]),
            "advice": compare.kind_changes(before["advice"], after["advice"]),
            "phases": list(compare.phase_changes(before, after)),
            "kernels": list(compare.kernel_changes(before, after)),
        },
        "before": before,
        "after": after,
    }


def overview(result: ComparisonJson) -> Overview:
    changes, runs = result["changes"], {"Before": result["before"], "After": result["after"]}
    lines = [f"Warning: {warning}" for warning in result["warnings"]]
    short = short_names(path for report in runs.values() for path in report["files"])
    for side, report in runs.items():
        files = name_nodes([short[path] for path in report["files"]])
        gpus = f", {scope(report)}" if report["gpus"] else ""
        lines.append(f"{side}: {report['verdict']['text']}. From {files}{gpus}.")
    figures = [[_label(figure), *_cells(figure)] for figure in _shown(changes["figures"])]
    tables = [
        Table("changes", "Figures", ["Figure", *_COLUMNS], figures, _notes(changes)),
        Table("kinds", "Findings and advice", ["Status", "What", "Kind"], list(_kinds(result))),
        Table("phase-changes", "Phases", ["Phase", "Figure", *_COLUMNS], list(_phases(changes))),
        _kernels(changes["kernels"]),
    ]
    return Overview(_title(changes), lines, [table for table in tables if table.rows])


def _title(changes: ChangesJson) -> str:
    figures = _shown(changes["figures"])
    if changed := [figure for figure in figures if figure["changed"]]:
        figure = min(changed, key=lambda each: each["name"] != "step_seconds")
        old, new, change = _cells(figure)
        return f"{_label(figure)} went from {old} to {new} ({change})"
    if all(each["changed"] is None for each in (*figures, *changes["kernels"])):
        return "The runs have no figure in common"
    details = [*changes["kernels"], *(f for phase in changes["phases"] for f in phase["figures"])]
    listed = changes["findings"], changes["advice"], changes["phases"], changes["kernels"]
    statuses = {each["status"] for items in listed for each in items}
    if statuses - {"stayed"} or any(figure["changed"] for figure in details):
        return "The totals are within noise, but details changed"
    compared = {figure["name"]: figure["changed"] is not None for figure in changes["figures"]}
    if "unsplit_ratio" in compared and not compared["waiting_ratio"]:
        return "No figure changed beyond noise, but work could not be told from waiting"
    return "Nothing changed beyond noise"


def _shown(figures: Sequence[FigureJson]) -> Sequence[FigureJson]:
    """With unsplit time taken out of the working time, as in a report."""
    if not any(figure["name"] == "unsplit_ratio" for figure in figures):
        return figures

    def split(values: dict[str, float | None]) -> dict[str, float]:
        ratios = {state: values.get(f"{state}_ratio") for state in (*STATES, "unsplit")}
        # The figure for unknown time is left out where it is small.
        ratios["unknown"] = 1 - sum(ratios[state] or 0 for state in STATES[:3])
        return shares({f"{state}_seconds": ratio for state, ratio in ratios.items()})

    old = split({figure["name"]: figure["before"] for figure in figures})
    new = split({figure["name"]: figure["after"] for figure in figures})
    shown = []
    for figure in figures:
        if state := _STATE_OF.get(figure["name"]):
            absent = 0 if figure["changed"] is not None else None
            figure = {**figure, "before": old.get(state, absent), "after": new.get(state, absent)}
        if figure["before"] is not None or figure["after"] is not None:
            shown.append(figure)
    return shown


def _notes(changes: ChangesJson) -> list[str]:
    figures = changes["figures"] + [one for phase in changes["phases"] for one in phase["figures"]]
    busy = any(figure["name"] == "unsplit_ratio" for figure in changes["figures"])
    return notes(busy, step=any(figure.get("source") == "readings" for figure in figures))


def _kinds(result: ComparisonJson) -> Iterator[Row]:
    titles = {a["kind"]: a["title"] for a in result["before"]["advice"] + result["after"]["advice"]}
    for each in result["changes"]["advice"]:
        yield each["status"], "advice", f"{each['kind']}: {titles[each['kind']]}"
    for each in result["changes"]["findings"]:
        yield each["status"], "finding", each["kind"]


def _phases(changes: ChangesJson) -> Iterator[Row]:
    """Each phase's duration, and what else changed in it."""
    for phase in changes["phases"]:
        name = phase_label(phase["name"])
        for figure in _shown(phase["figures"]):
            if figure["changed"] or figure["name"] == "duration_seconds":
                old, new, change = _cells(figure)
                yield name, _label(figure), old, new, change or phase["status"]


def _kernels(kernels: Sequence[KernelChangeJson]) -> Table:
    rows = []
    for kernel in kernels[:KERNEL_ROWS]:
        old, new, change = _cells(kernel, name="step_seconds")
        rows.append([old, new, change or kernel["status"], kernel["name"].removeprefix("void ")])
    more = len(kernels) - KERNEL_ROWS
    note = [f"And {count(more, 'more kernel')}, which --json lists."] * (more > 0)
    header = [*_COLUMNS, f"Kernel, by its time in a {kernels[0]['per'] if kernels else 'call'}"]
    return Table("kernel-changes", "Kernels", header, rows, note, names=3)


def _label(figure: FigureJson) -> str:
    """Most are the figure's name without its unit."""
    return _LABELS.get(figure["name"]) or " ".join(figure["name"].split("_")[:-1]).capitalize()


def _cells(figure: FigureJson, name: str = "") -> tuple[str | None, str | None, str | None]:
    """Before, after and the change. The figure's name gives the unit, unless `name` does."""
    name, old, new = name or figure["name"], figure["before"], figure["after"]
    ratio = name.endswith("_ratio")
    if not figure["changed"] or old is None or new is None:
        change = None if figure["changed"] is None else "within noise"
    elif ratio:
        change = f"{100 * (new - old):+.0f} points"
    else:
        change = f"{new / old - 1:+.0%}" if old else "up from 0"
    time = step_time if figure.get("source") == "readings" else brief_time
    words = percent if ratio else _UNITS.get(name, time)
    return optional(words, old), optional(words, new), change
