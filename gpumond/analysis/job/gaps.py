"""What Prometheus lacks of a job, so that the report does not pass that off as all being well."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import Literal, NamedTuple

from gpumond.analysis.run.findings import BRIEF_SECONDS, UNREAD_SHARE
from gpumond.analysis.run.gpu_summary import GpuSummary
from gpumond.history.prometheus.counters import counted_split, unaccounted
from gpumond.history.prometheus.job_history import BREAK_SECONDS, JobHistory, NodeHistory
from gpumond.model.readings import UTILIZATION

GapKind = Literal[
    "lost_counters",
    "computed_counter",
    "scrapes_stopped",
    "unknown_time",
    "unscraped",
    "no_counters",
    "no_utilization",
]


class HistoryGap(NamedTuple):
    kind: GapKind
    seconds: float = 0  # that are unknown
    counters: tuple[str, ...] = ()  # that are missing, as in counters.TIMES


def gaps(
    history: JobHistory, gpus: Sequence[GpuSummary], end: float
) -> dict[HistoryGap, list[str]]:
    """Each with the nodes that have it."""
    unknown: dict[str | None, float] = defaultdict(float)  # the most of any GPU, by node
    for gpu in gpus:
        if gpu.total.split.unknown > max(BRIEF_SECONDS, UNREAD_SHARE / 10 * gpu.total.seconds):
            unknown[gpu.ref.node] = max(unknown[gpu.ref.node], gpu.total.split.unknown)
    found, unexplained = defaultdict(list), []
    for node in history.nodes:
        own = list(_of_node(node, history.step, end))
        for gap in own:
            found[gap].append(node.name)
        explained = "working" in node.unmeasured or any(
            gap.kind not in ("unscraped", "no_utilization") for gap in own
        )
        if node.name in unknown and not explained:
            unexplained.append(node.name)
    if unexplained:
        found[HistoryGap("unknown_time", max(unknown[name] for name in unexplained))] = unexplained
    return found


def scrapes_stopped(node: NodeHistory, step: float, end: float) -> bool:
    return max(node.scrapes[-1], node.served_until) < end - max(BREAK_SECONDS, 2 * step)


def _of_node(node: NodeHistory, step: float, end: float) -> Iterator[HistoryGap]:
    allocated = node.figures.get("allocated")
    if scrapes_stopped(node, step, end):
        yield HistoryGap("scrapes_stopped")
    if allocated is None:
        yield HistoryGap("no_counters")
    elif rest := unaccounted(allocated, counted_split(node.figures)):
        yield HistoryGap("lost_counters", rest, tuple(node.absent))
    elif len(node.absent) == 1:
        yield HistoryGap("computed_counter", counters=tuple(node.absent))
    if allocated is not None and _unscraped(node) > max(BREAK_SECONDS, 2 * step):
        yield HistoryGap("unscraped")
    if not any(gpu.curves.get(UTILIZATION) for gpu in node.gpus.values()):
        yield HistoryGap("no_utilization")


def _unscraped(node: NodeHistory) -> float:
    """The longest time with no scrape, beyond the usual interval."""
    intervals = [b - a for a, b in pairwise([node.start, *node.scrapes])]
    return max(intervals) - median(intervals[1:] or [0])
