"""A comparison of two runs, as JSON and as a block for the text and the page."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpumond import __version__
from gpumond.analysis.compare import (
    ChangesJson,
    FigureJson,
    KernelChangeJson,
    figure_changes,
    kernel_changes,
    kind_changes,
    phase_changes,
)
from gpumond.analysis.run.names import name_nodes
from gpumond.analysis.unlike import Unlike, unlike
from gpumond.history.runs.names import short_names
from gpumond.model.shares import STATES, shares
from gpumond.model.text import count, energy, size, span
from gpumond.views.blocks import Overview, Row, Table
from gpumond.views.gpu_tables import phase_label
from gpumond.views.layout import scope
from gpumond.views.schema import ComparisonJson, ReportJson
from gpumond.views.several import SCHEMA_VERSION
from gpumond.wording.figures import brief_time, notes, percent, step_time
from gpumond.wording.terminal import optional

KERNEL_ROWS = 15
_LABELS = {
    "duration_seconds": "Duration",
    "working_ratio": "Working",
    "unsplit_ratio": "Busy",
    "waiting_ratio": "Waiting",
    "idle_ratio": "Idle",
    "unknown_ratio": "Unknown",
    "flops_ratio": "FLOP utilization",
    "energy_joules": "Energy",
    "peak_memory_bytes": "Peak memory",
    "step_seconds": "Step time",
    "traced_compute_ratio": "Traced compute",
    "traced_communication_ratio": "Traced communication",
    "traced_data_loading_ratio": "Traced data loading",
    "traced_idle_ratio": "Traced idle",
}
_STATE_OF = {f"{state}_ratio": state for state in STATES[:2]} | {"unsplit_ratio": "busy"}
_COLUMNS = "Before", "After", "Change"
_UNITS = {"duration_seconds": span, "energy_joules": energy, "peak_memory_bytes": size}
_NEWLY_UNCHECKED = (
    "Something could not be judged in the run after, so a finding or advice may be gone "
    "only for want of readings. Its own report says what."
)


def comparison(before: ReportJson, after: ReportJson) -> ComparisonJson:
    newly_unchecked = bool({*after["unchecked"]} - {*before["unchecked"]})
    return {
        "schema_version": SCHEMA_VERSION,
        "version": __version__,
        "simulated": before["simulated"] or after["simulated"],
        "warnings": [*_warnings(unlike(before, after)), *[_NEWLY_UNCHECKED] * newly_unchecked],
        "changes": {
            "figures": figure_changes(before, after),
            "findings": kind_changes(before["findings"], after["findings"]),
            "advice": kind_changes(before["advice"], after["advice"]),
            "phases": list(phase_changes(before, after)),
            "kernels": list(kernel_changes(before, after)),
        },
        "before": before,
        "after": after,
    }


def _warnings(found: Unlike) -> Iterator[str]:
    def gpus(models: Counter[str | None]) -> str:
        return " and ".join(count(n, "GPU") + f" ({m})" * bool(m) for m, n in models.items())

    def differ(old: object, new: object) -> str:
        return f"The runs are not alike: {old} before, and {new} after."

    if found.simulated:
        which = "Both runs are" if found.simulated[1:] else f"The run {found.simulated[0]} is"
        yield f"{which} simulated, not read from real GPUs."
    if found.models:
        yield differ(*map(gpus, found.models))
    if found.nodes:
        yield differ(count(found.nodes[0], "node"), found.nodes[1])
    for sides, lacking in (found.without_readings, "GPU readings"), (found.without_trace, "trace"):
        if len(sides) == 1:
            yield f"The run {sides[0]} has no {lacking}, so what needs that is not compared."
    if found.ranks:
        yield differ(f"traces of {count(found.ranks[0], 'rank')}", f"of {found.ranks[1]}")
    for side, share in found.unobserved.items():
        yield f"{share:.0%} of the run {side} was not observed."


def overview(result: ComparisonJson) -> Overview:
    changes, runs = result["changes"], {"Before": result["before"], "After": result["after"]}
    lines = [f"Warning: {warning}" for warning in result["warnings"]]
    short = short_names(path for report in runs.values() for path in report["files"])
    for side, report in runs.items():
        files = name_nodes([short[path] for path in report["files"]])
        gpus = f", {scope(report)}" if report["gpus"] else ""
        lines.append(f"{side}: {report['verdict']['text']}. From {files}{gpus}.")
    figures = [[_LABELS[figure["name"]], *_cells(figure)] for figure in _shown(changes["figures"])]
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
        return f"{_LABELS[figure['name']]} went from {old} to {new} ({change})"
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
        for figure in _shown(phase["figures"]):
            if figure["changed"] or figure["name"] == "duration_seconds":
                old, new, change = _cells(figure)
                label = _LABELS[figure["name"]]
                yield phase_label(phase["name"]), label, old, new, change or phase["status"]


def _kernels(kernels: Sequence[KernelChangeJson]) -> Table:
    rows = []
    for kernel in kernels[:KERNEL_ROWS]:
        old, new, change = _cells(kernel, name="step_seconds")
        rows.append([old, new, change or kernel["status"], kernel["name"].removeprefix("void ")])
    more = len(kernels) - KERNEL_ROWS
    note = [f"And {count(more, 'more kernel')}, which --json lists."] * (more > 0)
    header = [*_COLUMNS, f"Kernel, by its time in a {kernels[0]['per'] if kernels else 'call'}"]
    return Table("kernel-changes", "Kernels", header, rows, note, names=3)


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
