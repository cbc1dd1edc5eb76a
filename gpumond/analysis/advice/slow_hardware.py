"""The GPUs that the machine holds back, and what that costs their job."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from gpumond.analysis.run.findings import Holdup
from gpumond.analysis.run.gpu_summary import GpuSummary
from gpumond.analysis.run.names import GpuRef
from gpumond.analysis.run.summary import Summary
from gpumond.model.evidence import Slowdown
from gpumond.model.finding import LATENT_CAUSES, Finding
from gpumond.model.readings import LIMIT

LASTING_SHARE = 0.1  # of a GPU's time; a shorter slowdown is only listed as a finding
LEAST_COST = 0.05  # less waiting than this cannot be told from none
_OTHER_CAUSES = "host_stall", "pauses", "link"  # a slow card explains none of these holdups


class SlowGpus(NamedTuple):
    """GPUs of one job that are slow for one reason."""

    gpus: tuple[GpuSummary, ...]
    peers: tuple[GpuSummary, ...]  # the job's other GPUs that worked
    cause: str | None
    seconds: float
    readings: Slowdown | None  # Prometheus keeps none
    holdups: tuple[Holdup, ...]  # that have these GPUs as their suspects
    waited: float | None  # the share of those seconds in which the peers waited, if it is known

    @property
    def refs(self) -> tuple[GpuRef, ...]:
        return tuple(gpu.ref for gpu in self.gpus)

    @property
    def most_lost(self) -> float | None:
        """Speed falls at most as much as the clock, and by less than the power limit."""
        match self.readings:
            case Slowdown(clock, peers) if clock and peers:
                return 1 - clock / peers
            case Slowdown(limit_watts=limit, full_limit_watts=full) if limit and limit < full:
                return 1 - limit / full
        return None

    @property
    def seconds_lost(self) -> float:
        if self.waited:
            return self.waited * self.seconds * len(self.peers)
        return (self.most_lost or 0) * self.seconds * len(self.peers or self.gpus)


def is_site_policy(finding: Finding, job: Sequence[GpuSummary]) -> bool:
    """Whether it is about a lowered power limit that all of the job's GPUs have."""
    limits = {round(limit) for gpu in job if (limit := gpu.total.mean(LIMIT))}
    return finding.cause == "lowered_cap" and len(limits) == 1


def slow_gpus(summary: Summary) -> Iterator[SlowGpus]:
    for job in dict.fromkeys(gpu.job for gpu in summary.gpus):
        gpus = [gpu for gpu in summary.gpus if gpu.job == job and gpu.steady.busy]
        by_cause: dict[str | None, dict[GpuSummary, list[Finding]]] = defaultdict(dict)
        for gpu, findings in _lasting(summary, gpus).items():
            by_cause[findings[0].cause][gpu] = findings
        slow = {gpu for each in by_cause.values() for gpu in each}
        peers = tuple(gpu for gpu in gpus if gpu not in slow)
        for cause, each in by_cause.items():
            seconds = fmean(_seconds(summary, findings) for findings in each.values())
            evidence = next(iter(each.values()))[0].evidence
            readings = evidence if isinstance(evidence, Slowdown) else None
            found = SlowGpus(tuple(each), peers, cause, seconds, readings, (), None)
            yield _with_cost(found, summary.holdups)


def _lasting(summary: Summary, job: Sequence[GpuSummary]) -> dict[GpuSummary, list[Finding]]:
    """The findings of each GPU that was slow for long enough, the longest first."""
    found: dict[GpuRef, list[Finding]] = defaultdict(list)
    for node, one in summary.findings:
        slows = one.kind == "throttled" and one.cause not in LATENT_CAUSES
        if slows and one.severity != "info" and not is_site_policy(one, job):
            for card in one.gpus:
                found[GpuRef(node, card)].append(one)
    return {
        gpu: sorted(found[gpu.ref], key=lambda one: -_seconds(summary, [one]))
        for gpu in job
        if _seconds(summary, found[gpu.ref]) >= LASTING_SHARE * gpu.total.seconds > 0
    }


def _seconds(summary: Summary, findings: Sequence[Finding]) -> float:
    return sum((one.end or summary.end or one.start) - one.start for one in findings)


def _with_cost(slow: SlowGpus, holdups: Sequence[Holdup]) -> SlowGpus:
    refs = set(slow.refs)
    blamed = (one for one in holdups if one.suspects and refs.issuperset(one.suspects))
    own = tuple(one for one in blamed if one.cause not in _OTHER_CAUSES)
    if own and slow.peers:
        waited = sum(one.waited for one in own) / max(sum(o.seconds for o in own), slow.seconds)
        return slow._replace(holdups=own, waited=waited)
    job = refs | {gpu.ref for gpu in slow.peers}
    if not slow.peers or any(job.intersection(one.refs) for one in holdups):
        return slow  # nobody waited, or the waiting has another cause
    theirs, ours = (fmean(gpu.total.waiting for gpu in each) for each in (slow.peers, slow.gpus))
    waited = min((theirs - ours) / slow.seconds, slow.most_lost or 1)
    return slow._replace(waited=waited) if waited >= LEAST_COST else slow
