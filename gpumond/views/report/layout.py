"""Puts a report into the words and tables that the text and the page both show."""

from collections.abc import Container, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from gpumond.analysis.figures import ReportedGpuJson, UsageJson, duration
from gpumond.analysis.run.names import GpuRef, name_gpus
from gpumond.model.finding import HELD_UP
from gpumond.model.gpu import Card
from gpumond.model.shares import shares
from gpumond.model.text import count, energy, moment, size, span
from gpumond.model.workload import is_workload
from gpumond.views.blocks import Row, RowLimits, Table
from gpumond.views.report.schema import AdviceJson, JobJson, PaceChangeJson, ReportJson
from gpumond.wording import figures
from gpumond.wording.figures import SplitColumns, brief_time, percent, step_number, step_time
from gpumond.wording.findings import FindingJson
from gpumond.wording.names import NOT_IN_PROMETHEUS
from gpumond.wording.stack_time import TimeSharesJson, shortened
from gpumond.wording.terminal import optional

BRIEF_ITEMS = 3
TIME_GROUPS = 12
OTHER_RUNS = 5  # the latest; the JSON lists all
DAY = 86400
_BUSES = {"nvlink": "NVLink out / in", "pcie": "PCIe out / in"}
_Labelled = Sequence[tuple[str, UsageJson]]


class Layout(NamedTuple):
    """What is shown beside the report's own verdict and its `unchecked`."""

    scope: str  # which GPUs, and when; empty if there are none
    job: Sequence[str]  # sentences on the job, in a report from Prometheus
    shares: Mapping[str, float]
    facts: Mapping[str, str]  # the other totals, by their labels
    pace: Sequence[str]  # a sentence for each change
    notes: Sequence[str]
    advice: Sequence[tuple[AdviceJson, str]]  # each with the time that was lost
    findings: Sequence[tuple[FindingJson, str]]  # each with when it lasted
    left_out: str = ""  # a sentence on the findings that are not listed
    tables: Sequence[Table] = ()
    time_shares: Sequence[TimeSharesJson] = ()
    more_time_shares: str = ""  # a line on the groups that are not listed


def full(report: ReportJson, limits: RowLimits) -> Layout:
    layout, left_out = _words(report), report["findings_left_out"]
    groups, more = shortened(report["time_shares"], TIME_GROUPS)
    tables = list(_gpu_tables(report, explained=layout.notes))
    if report["trace_ranks"]:
        from gpumond.views.report.traces import trace_tables

        tables += trace_tables(report, limits)
    return layout._replace(
        time_shares=groups,
        more_time_shares=more,
        left_out=f"Left out: {count(left_out, 'shorter finding')}." if left_out else "",
        tables=tables,
    )


def brief(report: ReportJson) -> Layout:
    """The few lines that end a profiled run."""
    # The advice already covers hangs, imbalances and idle GPUs.
    covered = (*HELD_UP, "idle_allocation") if report["advice"] else ()
    findings = {one["kind"]: one for one in report["findings"] if one["kind"] not in covered}
    layout = _words({**report, "findings": list(findings.values())})
    more = ["The pace changed again later: `gpumond report` lists when."]
    pace = [*layout.pace[:BRIEF_ITEMS], *more * (len(layout.pace) > BRIEF_ITEMS)]
    ranks = [one for one in report["time_shares"] if one["margin"] and not one["loaders"]]
    groups, rest = shortened(ranks, BRIEF_ITEMS)
    return layout._replace(
        pace=pace,
        advice=layout.advice[:BRIEF_ITEMS],
        time_shares=[{**one, "lines": one["lines"][:BRIEF_ITEMS]} for one in groups],
        more_time_shares=rest,
    )


def _words(report: ReportJson) -> Layout:
    total, changes = report["total"], report["pace_changes"]
    facts = {
        "step": optional(step_time, total["step_seconds"]),
        "FLOP utilization": optional(percent, total["flops_ratio"]),
        "energy": optional(energy, total["energy_joules"]),
        "peak memory": optional(size, total["peak_memory_bytes"]),
    }
    return Layout(
        scope(report) if report["gpus"] else "",
        list(_job_lines(report["job"])) if "job" in report else [],
        shares(total),
        {label: value for label, value in facts.items() if value},
        [_pace_line(report, change) for change in changes],
        figures.notes("busy" in shares(total), bool(total["step_seconds"] or changes)),
        [(one, _lost(report, one)) for one in report["advice"]],
        [(one, _when(report, one)) for one in report["findings"]],
    )


def scope(report: ReportJson) -> str:
    """8 GPUs (H100) on node7, 12 min from 2025-01-31 09:00"""
    nodes, start = report["nodes"], report["start"]
    models = ", ".join(dict.fromkeys(filter(None, (gpu["model"] for gpu in report["gpus"]))))
    text = count(len(report["gpus"]), "GPU") + (f" ({models})" if models else "")
    if len(nodes) > 1 or any(nodes):
        text += f" on {nodes[0] if len(nodes) == 1 else count(len(nodes), 'node')}"
    if start is not None:
        text += f", {span(duration(report))}"
        text += f" from {moment(start)}" if report["dated"] else ""
    return text


def _job_lines(job: JobJson) -> Iterator[str]:
    """Whose job it is, its CPU and memory, and the id's other runs."""
    workload = is_workload(job["job_id"])
    account = "namespace" if workload else "account"
    facts = {"user": job["user"], account: job["account"], "cluster": job["cluster"]}
    owner = [f"{word} {value}" for word, value in facts.items() if value]
    yield ", ".join([f"Job {job['name']}", *owner, job["state"]]) + "."
    if workload and not job["account"]:
        yield f"Prometheus has no names for this workload. {NOT_IN_PROMETHEUS}"
    elif not (job["user"] or workload):
        yield f"Prometheus has no user's name for this job. {NOT_IN_PROMETHEUS}"
    yield from figures.host_usage(job, where=" on a node")
    for run in job["other_runs"][-OTHER_RUNS:]:
        when = f"{datetime.fromtimestamp(run['first_seen']):%Y-%m-%d %H:%M}"
        whose = f" of {run['user']}" if run["user"] else ""
        choice = f"--cluster {run['cluster']} " * (run["cluster"] != job["cluster"])
        yield f"This id also had a run{whose} at {when}: {choice}--run {run['run']} shows it."


def _pace_line(report: ReportJson, change: PaceChangeJson) -> str:
    """On GPUs 0-3, steps went from 0.24 to 0.31 s at 03:12, 25 min into the run."""
    refs = (GpuRef(gpu["node"], Card(gpu["index"])) for gpu in change["gpus"])
    before, after = map(step_number, (change["before_seconds"], change["after_seconds"]))
    clock = ""
    if report["dated"]:
        form = "%H:%M" if duration(report) < DAY else "%H:%M on %Y-%m-%d"
        clock = f" at {datetime.fromtimestamp(change['time']):{form}}"
    return (
        f"On {name_gpus(refs, len(report['nodes']) > 1)}, steps went from {before} to {after} s"
        f"{clock}, {span(change['time'] - (report['start'] or 0))} into the run."
    )


def _lost(report: ReportJson, advice: AdviceJson) -> str:
    seconds, whole = advice["seconds_at_stake"], report["total"]["seconds"]
    if not report["total"]["utilization_ratio"]:
        return f"{brief_time(seconds)} of the traced GPU time lost"
    return f"{span(seconds)} of GPU time lost, {min(seconds / whole, 1):.0%} of the run"


def _when(report: ReportJson, finding: FindingJson) -> str:
    if finding.get("source") == "flight_recorder":  # which has no place on a recording's timeline
        return "from Flight Recorder dumps"
    start = report["start"] or 0
    end = "the end" if finding["end"] is None else span(finding["end"] - start)
    node = f"on {finding['node']}, " if len(report["nodes"]) > 1 else ""
    return f"{node}from {span(max(finding['start'] - start, 0))} to {end}"


def _gpu_tables(run: ReportJson, explained: Container[str]) -> Iterator[Table]:
    """All have the same columns. Notes that are `explained` above them are left out."""
    gpus = run["gpus"]
    columns = SplitColumns([row for gpu in gpus for row in (gpu, *gpu["phases"])])
    buses = {bus: title for bus, title in _BUSES.items() if _traffic(run["total"], bus)}
    header = "GPU time", *columns.header, "Energy", "Peak memory", *buses.values()

    def cells(row: UsageJson) -> Row:
        used = optional(energy, row["energy_joules"]), optional(size, row["peak_memory_bytes"])
        return span(row["seconds"]), *columns.cells(row), *used, *(_traffic(row, b) for b in buses)

    def table(key: str, title: str, first: str, rows: _Labelled) -> Table:
        shown = [(label, *cells(row)) for label, row in rows]
        return Table(key, title, (first, *header), shown, shares=[shares(row) for _, row in rows])

    def of_gpus(title: str, rows: _Labelled, total: UsageJson) -> Table:
        return table("gpus", title, "GPU", [*rows, ("all", total)] if rows[1:] else rows)

    def label(gpu: ReportedGpuJson) -> str:
        return f"{gpu['node']}:{gpu['index']}" if len(run["nodes"]) > 1 else str(gpu["index"])

    if gpus:
        yield of_gpus("GPUs", [(label(gpu), gpu) for gpu in gpus], run["total"])._replace(
            notes=[note for note in columns.notes if note not in explained],
            marked=[n for n, gpu in enumerate(gpus) if gpu["suspect"]],
        )
    if phases := [(phase_label(phase["name"]), phase) for phase in run["phases"]]:
        parts = []
        for name, phase in phases:
            rows = [(label(g), p) for g in gpus for p in g["phases"] if p["name"] == phase["name"]]
            parts.append(of_gpus(f"Each GPU in {name}", rows, phase))
        yield table("phases", "Phases", "Phase", phases)._replace(parts=parts)


def phase_label(name: str | None) -> str:
    return "(no phase)" if name is None else name


def _traffic(usage: Mapping[str, Any], bus: str) -> str | None:
    both = [optional(size, usage[f"{bus}_{way}_bytes"]) for way in ("transmit", "receive")]
    return " / ".join(each or "-" for each in both) if any(both) else None
