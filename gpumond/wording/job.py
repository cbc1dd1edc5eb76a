"""What `job` says of the history that it lacks."""

from collections.abc import Iterable, Iterator

from gpumond.analysis.job.gaps import GapKind
from gpumond.analysis.job.report import JobReport
from gpumond.analysis.run.names import name_nodes
from gpumond.history.prometheus.counters import metric
from gpumond.model.text import span
from gpumond.wording.unchecked import IMPOSSIBLE_VALUES

STATES = {"ended": "ended", "silent": "no longer seen", "running": "running when last scraped"}
_GAPS: dict[GapKind, str] = {
    "lost_counters": "Prometheus lacks {counters}, so {time} of GPU time is unknown: look for a "
    "relabeling rule that drops it.",
    "computed_counter": "Prometheus lacks {counters}, so it was computed from the job's other "
    "counters: look for a relabeling rule that drops it.",
    "scrapes_stopped": "the scrapes stopped before the job's end, so the rest of the time is "
    "unknown: see whether the node or its daemon went down.",
    "unknown_time": "up to {time} of a GPU's time is unknown: look for a daemon that was stopped "
    "or paused, or a suspended job.",
    "unscraped": "part of the run was never scraped. The totals include what the node counted "
    "then, but the charts do not, and findings of that time may be missing.",
    "no_counters": "the job's counters are missing, so its totals are estimated from readings, "
    "time with no scrape is unknown, and it has no CPU or memory: take `accounting` out of "
    "metrics.drop.",
    "no_utilization": "Prometheus has no utilization, as under MIG, so work cannot be told from "
    "waiting.",
}
_NOT_COMPARED = (
    "Could not compare the job's nodes, so one may have held the others up unseen: load gpumond's "
    "recording rules, which `gpumond rules` prints."
)


def unseen(report: JobReport, warnings: Iterable[str]) -> Iterator[str]:
    """`warnings` are the server's."""
    yield from (f"The server's answer may be partial ({w}): ask again later." for w in warnings)
    if report.history.impossible:
        yield IMPOSSIBLE_VALUES
    for gap, nodes in report.gaps.items():
        counters = ", ".join(map(metric, gap.counters)) or "some samples of the job's counters"
        text = _GAPS[gap.kind].format(counters=counters, time=span(gap.seconds))
        yield f"On {name_nodes(nodes)}: {text}"
    if len(report.history.nodes) > 1 and not report.history.compared:
        yield _NOT_COMPARED
