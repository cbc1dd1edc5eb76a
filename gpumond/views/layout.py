"""Turns a report into the blocks that the text and the page both show."""

from collections.abc import Iterator
from datetime import datetime

from gpumond.analysis.figures import duration
from gpumond.analysis.run.names import GpuRef, name_gpus
from gpumond.model.finding import HELD_UP
from gpumond.model.gpu import Card
from gpumond.model.shares import shares
from gpumond.model.text import count, energy, size, span
from gpumond.views.blocks import AdviceList, Block, FindingList, Head, NotJudged
from gpumond.views.gpu_tables import gpu_tables
from gpumond.views.schema import AdviceJson, PaceChangeJson, ReportJson
from gpumond.views.trace_tables import RowLimits, trace_tables
from gpumond.wording.figures import brief_time, notes, percent, step_number, step_time
from gpumond.wording.findings import FindingJson
from gpumond.wording.names import NOT_IN_PROMETHEUS
from gpumond.wording.terminal import optional

BRIEF_ITEMS = 3
OTHER_RUNS = 5  # the latest; the JSON lists all
DAY = 86400


def full(report: ReportJson, limits: RowLimits) -> Iterator[Block]:
    yield (head := _head(report))
    yield AdviceList([(one, _stake(report, one)) for one in report["advice"]])
    left_out = report["findings_left_out"]
    note = f"Left out: {count(left_out, 'shorter finding')}." if left_out else ""
    yield FindingList([(one, _when(report, one)) for one in report["findings"]], note)
    yield NotJudged(report["unchecked"])
    yield from gpu_tables(report, explained=head.notes)
    yield from trace_tables(report, limits)


def brief(report: ReportJson) -> Iterator[Block]:
    """The few lines that end a profiled run."""
    head = _head(report)
    more = ["The pace changed again later: `gpumond report` lists when."]
    yield head._replace(pace=[*head.pace[:BRIEF_ITEMS], *more * (len(head.pace) > BRIEF_ITEMS)])
    yield AdviceList([(one, _stake(report, one)) for one in report["advice"][:BRIEF_ITEMS]])
    # The advice already covers hangs, imbalances and idle GPUs.
    covered = (*HELD_UP, "idle_allocation") if report["advice"] else ()
    findings = {one["kind"]: one for one in report["findings"] if one["kind"] not in covered}
    yield FindingList([(one, _when(report, one)) for one in findings.values()])
    yield NotJudged(report["unchecked"])


def _head(report: ReportJson) -> Head:
    total, changes = report["total"], report["pace_changes"]
    facts = {
        "step": optional(step_time, total["step_seconds"]),
        "FLOP utilization": optional(percent, total["flops_ratio"]),
        "energy": optional(energy, total["energy_joules"]),
        "peak memory": optional(size, total["peak_memory_bytes"]),
    }
    return Head(
        report["verdict"],
        report["simulated"],
        report["commands"],
        scope(report) if report["gpus"] else "",
        _job_lines(report),
        shares(total),
        span(total["seconds"]) if total["seconds"] else None,
        {label: value for label, value in facts.items() if value},
        [_pace_line(report, change) for change in changes],
        notes("busy" in shares(total), bool(total["step_seconds"] or changes)),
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
        if report["dated"]:
            text += f" from {datetime.fromtimestamp(start).astimezone():%Y-%m-%d %H:%M %Z}"
    return text


def _job_lines(report: ReportJson) -> list[str]:
    """Of a report from Prometheus: whose job it is, its CPU and memory, and the id's other runs."""
    if not (job := report.get("job")):
        return []
    owner = [f"{key} {job[key]}" for key in ("user", "account", "cluster") if job[key]]
    lines = [", ".join([f"Job {job['name']}", *owner, job["state"]]) + "."]
    if not job["user"]:
        lines.append(f"Prometheus has no user's name for this job. {NOT_IN_PROMETHEUS}")
    if job["cpu_seconds"] is not None:
        allocated = f", with {count(round(job['cpus']), 'CPU')} allocated" if job["cpus"] else ""
        lines.append(f"CPU time: {span(job['cpu_seconds'])}{allocated}.")
    if (peak := job["host_memory_peak_bytes"]) is not None:
        limit = job["host_memory_limit_bytes"]
        lines.append(
            f"Peak host memory on a node: {size(peak)}{f' of {size(limit)}' if limit else ''}."
        )
    for run in job["other_runs"][-OTHER_RUNS:]:
        when = f"{datetime.fromtimestamp(run['first_seen']).astimezone():%Y-%m-%d %H:%M}"
        whose = f" of {run['user']}" if run["user"] else ""
        choice = f"--cluster {run['cluster']} " * (run["cluster"] != job["cluster"])
        lines.append(
            f"This id also had a run{whose} at {when}: {choice}--run {run['run']} shows it."
        )
    return lines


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


def _stake(report: ReportJson, advice: AdviceJson) -> str:
    seconds, whole = advice["seconds_at_stake"], report["total"]["seconds"]
    if not report["total"]["utilization_ratio"]:
        return f"{brief_time(seconds)} of the traced GPU time at stake"
    return f"{span(seconds)} of GPU time at stake, {min(seconds / whole, 1):.0%} of the run"


def _when(report: ReportJson, finding: FindingJson) -> str:
    if finding.get("source") == "flight_recorder":  # which has no place on a recording's timeline
        return "from Flight Recorder dumps"
    start = report["start"] or 0
    end = "the end" if finding["end"] is None else span(finding["end"] - start)
    node = f"on {finding['node']}, " if len(report["nodes"]) > 1 else ""
    return f"{node}from {span(max(finding['start'] - start, 0))} to {end}"
