"""A piece of advice and what it rests on, as data. `gpumond.wording.advice` words it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from gpumond.analysis.advice.slow_hardware import SlowGpus
from gpumond.analysis.run.findings import Holdup
from gpumond.analysis.run.names import GpuRef
from gpumond.model.finding import IMBALANCES, Finding
from gpumond.model.rank import Diagnosis

AdviceKind = Literal[
    "hang",
    "slow_rank",
    "outside_wait",
    "slow_hardware",
    "fewer_gpus",
    "long_idle",
    "host_bound",
    "input_pipeline",
    "communication",
    "host_copies",
    "tensor_cores",
    "larger_batch",
    "small_kernels",
]
_STANDS_FOR = {"hang": ("hang",), "slow_rank": IMBALANCES, "outside_wait": ("waiting",)}


class Fact(NamedTuple):
    """One figure behind a bottleneck. `wording.advice` has a clause for each name."""

    name: str
    value: float = 0
    of: float = 0


class Bottleneck(NamedTuple):
    kind: AdviceKind
    share: float  # of the steady or the traced time, that is lost
    facts: tuple[Fact, ...]
    cause: str | None = None
    gpu: GpuRef | None = None  # whose figures these are; None for a trace's
    phase: str | None = None


class PhasesApart(NamedTuple):
    """The phases that some GPUs were in, and those of the GPUs that waited for them."""

    gpus: Sequence[GpuRef] = ()
    own: Sequence[str | None] = ()
    others: Sequence[str | None] = ()


class Waited(NamedTuple):
    waiters: Sequence[GpuRef]
    share: float
    seconds: float | None  # that the share is of; None for the whole run


class Advice(NamedTuple):
    kind: AdviceKind
    evidence: Holdup | Waited | SlowGpus | Bottleneck | None  # a Holdup is the longest hang
    seconds_lost: float  # GPU-seconds
    gpus: tuple[GpuRef, ...] = ()
    cause: str | None = None
    processes: tuple[Diagnosis, ...] = ()
    holdups: tuple[Holdup, ...] = ()  # the stalls or hangs that it is about
    phases: tuple[str, ...] = ()
    where: PhasesApart = PhasesApart()

    def in_phases(self, where: PhasesApart) -> "Advice":
        return self._replace(where=where, phases=tuple(dict.fromkeys(filter(None, where.own))))

    def stands_for(self, node: str | None, finding: Finding) -> bool:
        """Whether the finding is of the same problem, which a report then tells once."""
        if (self.kind, finding.kind) == ("fewer_gpus", "idle_allocation"):
            return all(GpuRef(node, card) in self.gpus for card in finding.gpus)
        if finding.kind not in _STANDS_FOR.get(self.kind, ()):
            return False
        # On several nodes, a job may be held up for different suspects at one time.
        cards = finding.suspects if self.kind == "slow_rank" else finding.gpus
        gpus = {GpuRef(node, card) for card in cards}
        return any(
            gpus.intersection(one.suspects if self.kind == "slow_rank" else one.refs)
            and one.overlap(finding.start, finding.end or one.end)
            for one in self.holdups
        )
