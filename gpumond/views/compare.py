"""A comparison in sentences and tables, for a terminal and for the page."""

import textwrap
from collections.abc import Iterator, Sequence

from gpumond.analysis.run.names import name_nodes, short_names
from gpumond.model.text import count, energy, printable, size, span
from gpumond.views import formatting
from gpumond.views.document import Json
from gpumond.views.formatting import Table
from gpumond.wording import pace
from gpumond.wording.split import BUSY_NOTE, STATES, shares
from gpumond.wording.terminal import WIDTH, paragraph, table

KERNEL_ROWS, NAME_LENGTH = 15, 70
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


def full(result: Json) -> str:
    head = [printable(f"{title(result)}."), *map(paragraph, sentences(result))]
    shown = (
        table(each.header, map(_cut, each.rows) if each.names else each.rows) + _below(each.note)
        for each in tables(result)
    )
    return "\n\n".join(["\n".join(head), *shown])


def title(result: Json) -> str:
    changes = result["changes"]
    figures = {figure["name"]: figure for figure in _shown(changes["figures"])}
    changed = [figure for figure in figures.values() if figure["changed"]]
    if changed:
        figure = min(changed, key=lambda each: each["name"] != "step_seconds")
        old, new, change = _cells(figure)
        return f"{_LABELS[figure['name']]} went from {old} to {new} ({change})"
    phases = [figure for phase in changes["phases"] for figure in phase["figures"]]
    listed = [each for key in ("findings", "advice", "phases", "kernels") for each in changes[key]]
    compared = any(each["changed"] is not None for each in (*figures.values(), *changes["kernels"]))
    if any(
        each.get("changed") or each.get("status") in ("came", "went") for each in listed + phases
    ):
        if compared:
            return "The totals are within noise, but details changed"
    elif compared and _waiting_is_unknown(changes["figures"]):
        return "No figure changed beyond noise, but work could not be told from waiting"
    elif compared:
        return "Nothing changed beyond noise"
    return "The runs have no figure in common"


def _waiting_is_unknown(figures: list[Json]) -> bool:
    changed = {figure["name"]: figure["changed"] for figure in figures}
    return "unsplit_ratio" in changed and changed["waiting_ratio"] is None


def sentences(result: Json) -> list[str]:
    lines = [f"Warning: {warning}" for warning in result["warnings"]]
    short = short_names([*result["before"]["files"], *result["after"]["files"]])
    for side in "before", "after":
        report = result[side]
        files = name_nodes([short[path] for path in report["files"]])
        scope = f", {formatting.scope(report)}" if report["gpus"] else ""
        verdict = report["verdict"]["text"]
        lines.append(f"{side.capitalize()}: {verdict}. From {files}{scope}.")
    return lines


def tables(result: Json) -> list[Table]:
    changes = result["changes"]
    figures = [[_LABELS[figure["name"]], *_cells(figure)] for figure in _shown(changes["figures"])]
    every = [
        Table("changes", "Figures", ["Figure", *_COLUMNS], figures, _notes(changes)),
        Table("kinds", "Findings and advice", ["Status", "What", "Kind"], list(_kinds(result))),
        Table("phase-changes", "Phases", ["Phase", "Figure", *_COLUMNS], list(_phases(changes))),
        _kernels(changes["kernels"]),
    ]
    return [each for each in every if each.rows]


def _shown(figures: list[Json]) -> list[Json]:
    """With unsplit time taken out of the working time, as in a report."""
    named = {figure["name"]: figure for figure in figures}
    if "unsplit_ratio" not in named:
        return figures

    def split(side: str) -> dict[str, float]:
        ratios = {
            state: named.get(f"{state}_ratio", {}).get(side) for state in (*STATES, "unsplit")
        }
        # The figure for unknown time is left out where it is small.
        ratios["unknown"] = 1 - sum(ratios[state] or 0 for state in STATES[:3])
        return shares({f"{state}_seconds": ratio for state, ratio in ratios.items()})

    sides = {side: split(side) for side in ("before", "after")}
    shown = []
    for figure in figures:
        if state := _STATE_OF.get(figure["name"]):
            absent = 0 if figure["changed"] is not None else None
            figure = figure | {side: parts.get(state, absent) for side, parts in sides.items()}
        if figure["before"] is not None or figure["after"] is not None:
            shown.append(figure)
    return shown


def _notes(changes: Json) -> str:
    figures = [figure for part in (changes, *changes["phases"]) for figure in part["figures"]]
    busy = any(figure["name"] == "unsplit_ratio" for figure in changes["figures"])
    measured = any(figure.get("source") == "readings" for figure in figures)
    return " ".join([BUSY_NOTE] * busy + [pace.STEP_NOTE] * measured)


def _kinds(result: Json) -> Iterator[list[str | None]]:
    titles = {a["kind"]: a["title"] for side in ("before", "after") for a in result[side]["advice"]}
    for each in result["changes"]["advice"]:
        yield [each["status"], "advice", f"{each['kind']}: {titles[each['kind']]}"]
    for each in result["changes"]["findings"]:
        yield [each["status"], "finding", each["kind"]]


def _phases(changes: Json) -> Iterator[list[str | None]]:
    """Each phase's duration, and what else changed in it."""
    for phase in changes["phases"]:
        for figure in _shown(phase["figures"]):
            if figure["changed"] or figure["name"] == "duration_seconds":
                old, new, change = _cells(figure)
                label = _LABELS[figure["name"]]
                yield [formatting.phase_label(phase), label, old, new, change or phase["status"]]


def _kernels(kernels: list[Json]) -> Table:
    rows: list[list[str | None]] = []
    for kernel in kernels[:KERNEL_ROWS]:
        old, new, change = _cells(kernel | {"name": "step_seconds"})
        rows.append([old, new, change or kernel["status"], kernel["name"].removeprefix("void ")])
    more = len(kernels) - KERNEL_ROWS
    note = f"And {count(more, 'more kernel')}, which --json lists." if more > 0 else ""
    header = [*_COLUMNS, f"Kernel, by its time in a {kernels[0]['per'] if kernels else 'call'}"]
    return Table("kernel-changes", "Kernels", header, rows, note, names=3)


def _cells(figure: Json) -> tuple[str | None, str | None, str | None]:
    name, old, new = figure["name"], figure["before"], figure["after"]
    if not figure["changed"]:
        change = None if figure["changed"] is None else "within noise"
    elif name.endswith("_ratio"):
        change = f"{100 * (new - old):+.0f} points"
    else:
        change = f"{new / old - 1:+.0%}" if old else "up from 0"
    if figure.get("source") == "readings":
        return pace.cell({name: old}, name), pace.cell({name: new}, name), change
    return _value(name, old), _value(name, new), change


def _value(name: str, value: float | None) -> str | None:
    if value is None:
        return None
    if name.endswith("_ratio"):
        return f"{value:.0%}"
    words = {"duration_seconds": span, "energy_joules": energy, "peak_memory_bytes": size}
    return words.get(name, formatting.brief_time)(value)


def _cut(row: Sequence[str | None]) -> list[str | None]:
    """For a terminal. A kernel's name is in the last column, and the page keeps all of it."""
    *cells, last = row
    return [*cells, f"{last[: NAME_LENGTH - 3]}..." if last and len(last) > NAME_LENGTH else last]


def _below(note: str) -> str:
    return note and f"\n{textwrap.fill(note, WIDTH)}"
