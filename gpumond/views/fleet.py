"""The fleet's report for a terminal."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from gpumond.analysis.fleet.suspects import is_the_machine
from gpumond.model.shares import STATES
from gpumond.model.text import count, gpu_names, printable, span
from gpumond.views.blocks import SIMULATED
from gpumond.wording.terminal import paragraph, table

Json = Mapping[str, Any]

_FIGURES = "allocated", *STATES, "wasted"


def full(report: Json, top: int) -> str:
    """`top` is the number of rows in each table."""
    start = datetime.fromtimestamp(report["start"]).astimezone()
    total, clusters = report["total"], ", ".join(report["clusters"])
    head = [
        f"{count(report['nodes'], 'node')}{clusters and f' of {clusters}'}, "
        f"{span(report['end'] - report['start'])} from {start:%Y-%m-%d %H:%M %Z}",
        *([SIMULATED] if report["simulated"] else []),
    ]
    parts = ["\n".join([*map(printable, head), *map(paragraph, report["notes"])])]
    if not total["jobs"]:
        return f"{parts[0]}\n\nNo job's time was recorded, so waste cannot be judged."
    parts += [_groups(report, "user", top), _groups(report, "account", top)]
    return "\n\n".join([*parts, _jobs(report, top), _suspects(report, top)])


def _groups(report: Json, label: str, top: int) -> str:
    groups = report[f"{label}s"]
    named = [(_in_cluster(report, row, row[label] or "(not given)"), row) for row in groups[:top]]
    if label == "user":
        named.append(("all", report["total"]))
    header = [f"GPU-hours by {label}", "Jobs", "Held", *(name.title() for name in _FIGURES[1:])]
    rows = [
        [name, row["jobs"], *(_hours(row, figure) for figure in _FIGURES[:-1]), _waste(row)]
        for name, row in named
    ]
    return table(header, rows) + _more(groups, top, label)


def _jobs(report: Json, top: int) -> str:
    if not report["jobs"]:
        unseen = report["total"]["wasted_seconds"] is None
        return "No job's time was observed." if unseen else "No job was seen idle or waiting."
    rows = [
        [
            _in_cluster(report, job, job["alias"] or job["job_id"])
            + ("" if job["scheduled"] else f" on {job['nodes'][0]}"),
            job["user"],
            _hours(job, "allocated"),
            _waste(job),
            _finding(job["finding"]),
        ]
        for job in report["jobs"][:top]
    ]
    return table(["Jobs that wasted most", "User", "Held", "Wasted", "Main finding"], rows)


def _finding(finding: Json | None) -> str | None:
    if not finding:
        return None
    on_node = defaultdict(list)
    for gpu in finding["suspects"]:
        on_node[gpu["node"]].append(gpu["index"])
    where = [f"{node} {gpu_names(indexes)}" for node, indexes in on_node.items()]
    if len(where) > 1:
        where = [f"GPUs of {len(where)} nodes"]
    cause = finding["host_cause"] or finding["cause"]
    text = ", ".join([finding["kind"] + (f" ({cause})" if cause else ""), *where])
    if finding["kind"] == "waiting":
        return f"{text}: ranks take turns" if finding["cause"] == "turns" else f"{text}: no suspect"
    machine = is_the_machine(finding["kind"], finding["severity"], finding["cause"])
    return f"{text}: the machine" if machine else text


def _suspects(report: Json, top: int) -> str:
    suspects, once = report["suspects"], report["one_time_suspects"]
    lines = ["No GPU was named the suspect in more than one job."]
    if suspects:
        # A card to replace is never cut off.
        shown = suspects[: max(top, sum(gpu["verdict"] == "hardware" for gpu in suspects))]
        rows = [
            [
                _in_cluster(report, gpu, f"{gpu['node']} GPU {gpu['index']}"),
                gpu["serial"] or gpu["uuid"],
                f"{gpu['suspect_jobs']} of {gpu['jobs']}",
                gpu["users"],
                gpu["verdict"],
            ]
            for gpu in shown
        ]
        header = ["Suspect in job after job", "Serial", "Jobs", "Users", "Verdict"]
        first, *rest = table(header, rows).split("\n")
        lines = [first]
        for line, gpu, after in zip(rest, shown, [*shown[1:], None], strict=True):
            lines.append(line)
            if not after or gpu["reason"] != after["reason"]:
                lines.append(paragraph(gpu["reason"]))
        lines[-1] += _more(suspects, len(shown), "GPU")
    if once:
        lines.append(f"Left out: {count(once, 'GPU')} named by one job only.")
    return "\n".join(lines)


def _in_cluster(report: Json, row: Json, name: str) -> str:
    return f"{name} ({row['cluster']})" if len(report["clusters"]) > 1 and row["cluster"] else name


def _hours(row: Json, figure: str) -> str | None:
    seconds = row[f"{figure}_seconds"]
    if seconds is None:
        return None
    hours = seconds / 3600
    return f"{hours:.2g}" if 0.001 <= hours < 1 else f"{hours:.1f}"


def _waste(row: Json) -> str | None:
    hours = _hours(row, "wasted")
    return hours and f"{hours} ({row['wasted_seconds'] / row['allocated_seconds']:.0%})"


def _more(rows: Sequence[Json], shown: int, noun: str) -> str:
    left = len(rows) - shown
    return f"\n{count(left, f'more {noun}')}: see --top or --json" if left > 0 else ""
