"""Sums up a job's run, from what Prometheus holds of it."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from gpumond.analysis.job.findings import raised, with_pods
from gpumond.analysis.job.gaps import HistoryGap, gaps, scrapes_stopped
from gpumond.analysis.job.gpus import gpu_summaries
from gpumond.analysis.job.holdups import with_holdups
from gpumond.analysis.job.ports import with_ports
from gpumond.analysis.run.findings import apart_from_hangs
from gpumond.analysis.run.joined_findings import without_explained_waiting
from gpumond.analysis.run.names import GpuRef
from gpumond.analysis.run.summary import MAX_FINDINGS, Summary
from gpumond.detect.constants import LAPSE_SECONDS
from gpumond.detect.thresholds import Thresholds
from gpumond.history.prometheus.job_history import BREAK_SECONDS, JobHistory, NodeHistory
from gpumond.model.finding import UNSPLIT_SHARE, Unchecked
from gpumond.model.grouping import grouped
from gpumond.model.snapshot import Origin

State = Literal["ended", "silent", "running"]


class JobReport(NamedTuple):
    history: JobHistory
    summary: Summary
    gaps: dict[HistoryGap, list[str]]  # each with its nodes
    joules: float | None
    state: State


def job_report(history: JobHistory, limits: Thresholds, now: float) -> JobReport:
    nodes, step = history.nodes, history.step
    start, end = min(node.start for node in nodes), max(map(_end, nodes))
    found = [(node.name, one) for node in nodes for one in raised(node, step, start, end)]
    hung = [one for _, one in found if one.kind == "hang"]
    apart = ((node, apart_from_hangs(one, hung, end)) for node, one in found)
    by_node = [gpu_summaries(node, step, _seconds(node, step, end)) for node in nodes]
    summary = Summary(
        tuple(Origin(node.name, simulated=node.simulated) for node in nodes),
        start,
        end,
        tuple(gpu for gpus in by_node for gpu in gpus),
        findings=tuple((node, one) for node, one in apart if one),
        all_nodes=True,
        readings={GpuRef(n.name, g.card): g.means.keys() for n in nodes for g in n.gpus.values()},
    )
    summary = without_explained_waiting(with_holdups(summary, history, end, limits.waiting_share))
    summary = with_ports(summary, history, end)
    by_name: dict[str | None, NodeHistory] = {node.name: node for node in nodes}
    named = ((node, with_pods(one, by_name[node], step, end)) for node, one in summary.findings)
    longest = sorted(named, key=lambda pair: pair[1].start - (pair[1].end or end))
    summary = summary._replace(
        findings=tuple(sorted(longest[:MAX_FINDINGS], key=lambda pair: pair[1].start)),
        findings_left_out=len(longest[MAX_FINDINGS:]),
        unchecked=tuple(_unsplit(summary)),
    )
    joules = _whole_sum(
        # The job's own counter also has the time that no scrape saw.
        node.figures.get("energy", _whole_sum(gpu.total.joules for gpu in gpus))
        for node, gpus in zip(nodes, by_node, strict=True)
    )
    ended = any(
        "end_timestamp_seconds" in n.figures or n.served_until > n.scrapes[-1] + 1 for n in nodes
    )
    silent = now - end > max(BREAK_SECONDS, step)
    state: State = "ended" if ended else "silent" if silent else "running"
    return JobReport(history, summary, gaps(history, summary.gpus, end), joules, state)


def _whole_sum(parts: Iterable[float | None]) -> float | None:
    each = list(parts)
    return None if None in each else sum(filter(None, each))


def _end(node: NodeHistory) -> float:
    return node.figures.get("end_timestamp_seconds", node.scrapes[-1])


def _seconds(node: NodeHistory, step: float, end: float) -> float:
    """Each GPU's time in the job; 0 where the node's counters cover that, give or take a scrape."""
    seconds = (end if scrapes_stopped(node, step, end) else _end(node)) - node.start
    if "allocated" not in node.figures:
        return max(seconds, step)
    counted = node.figures["allocated"] / len(node.gpus)
    if node.mig:  # an instance counts by its size, which the rate of the counter gives
        seconds *= min(counted / max(_end(node) - node.start, step), 1)
    return seconds if seconds - counted > max(LAPSE_SECONDS, step / 2) else 0


def _unsplit(summary: Summary) -> Iterator[tuple[str | None, Unchecked]]:
    unsplit = (gpu for gpu in summary.gpus if gpu.steady.unsplit > UNSPLIT_SHARE * gpu.steady.busy)
    cards = grouped((gpu.ref.node, gpu.ref.card) for gpu in unsplit)
    return ((node, Unchecked("unsplit", tuple(each))) for node, each in cards.items())
