"""What the detector concludes: a finding, none, or that it could not judge."""

from collections.abc import Container, Mapping
from typing import Literal, NamedTuple

from gpumond.model.evidence import Evidence, Recalled, StrayProcess, Strays
from gpumond.model.gpu import Card
from gpumond.model.rank import Diagnosis
from gpumond.model.split import Bucket, TimeSplit
from gpumond.model.standing import Standing

Kind = Literal[
    "power_util_mismatch",
    "straggler",
    "waiting",
    "hang",
    "idle_allocation",
    "stray_process",
    "throttled",
    "nvlink_degraded",
    "gpu_fault",
    "sensor_fault",
]
IMBALANCES: tuple[Kind, ...] = "power_util_mismatch", "straggler"
HELD_UP: tuple[Kind, ...] = *IMBALANCES, "waiting", "hang"
JOB_KINDS: tuple[Kind, ...] = *HELD_UP, "idle_allocation"  # these end with their job
Severity = Literal["info", "warning", "critical"]
State = Literal["idle", "working", "waiting", "unknown"]
Reason = Literal[
    "no_daemon",
    "job_unknown",
    "loop_stuck",
    "paused",
    "no_driver",
    "unread",
    "training",
    "gaps",
    "few_readings",
    "no_utilization",
    "no_power",
    "shared",
    "spinning",
    "sparse_spin",
    "unsteady_spin",
    "spin_or_work",
    "light_work",
    "unsplit",
    "partly_measured",
    "no_suspect",
    "stall_or_cap",
    "xids_unwatched",
    "no_xid_events",
    "xid_gap",
    "check_failed",
    "state_lost",
]
SPINS: tuple[Reason, ...] = "spinning", "sparse_spin", "unsteady_spin"  # a hang is not yet proven
UNSPLIT: tuple[Reason, ...] = "light_work", "unsplit"  # for these, working only means busy


class Finding(NamedTuple):
    kind: Kind
    severity: Severity
    gpus: tuple[Card, ...]  # all that are concerned, the suspects among them
    suspects: tuple[Card, ...]
    start: float
    raised: float
    evidence: Evidence
    cause: str | None = None
    job_id: str | None = None
    waiting_ratio: float | None = None
    end: float | None = None
    processes: tuple[Diagnosis, ...] = ()
    launcher: int | None = None  # as Job.launcher

    def anonymous(self) -> "Finding":
        """With nothing on users' processes but the pids of stray ones, which are its evidence."""
        evidence = self.evidence
        if isinstance(evidence, Strays):
            evidence = Strays(tuple(StrayProcess(process.pid) for process in evidence.processes))
        elif isinstance(evidence, Recalled) and evidence.anonymous:
            evidence = Recalled(*evidence.anonymous)
        return self._replace(evidence=evidence, processes=())


class Unchecked(NamedTuple):
    """Something that could not be judged."""

    reason: Reason
    gpus: tuple[Card, ...] = ()
    seconds: float = 0  # for which it has been so
    detail: str = ""

    def concerns(self, keys: Container[str]) -> bool:
        """Whether it is about the whole node, or one of these GPUs."""
        return not self.gpus or any(card.key in keys for card in self.gpus)


class Suspicion(NamedTuple):
    """A holdup that the recent readings suggest, and that has not lasted long enough to prove."""

    suspects: tuple[Card, ...]
    waiters: tuple[Card, ...]
    cause: str | None


class Verdict(NamedTuple):
    """The mappings are by Card.key."""

    states: Mapping[str, State] = {}  # absent is unknown
    recent: Mapping[str, TimeSplit] = {}  # of about the last minute
    totals: Mapping[str, TimeSplit] = {}  # since the GPU was first seen
    findings: tuple[Finding, ...] = ()  # those that last
    unchecked: tuple[Unchecked, ...] = ()
    failures: Mapping[str, int] = {}  # how often each check has raised, by its name
    standings: Mapping[str, Standing] = {}
    unsplit: frozenset[str] = frozenset()  # GPUs whose recent work cannot be told from waiting
    # These are given once, with the frame that brought them.
    ended: tuple[Finding, ...] = ()
    buckets: tuple[Bucket, ...] = ()
    unproven: tuple[Suspicion, ...] = ()

    def waiting_ratio(self, key: str) -> float | None:
        split = self.recent.get(key)
        if not split or not split.observed or (key in self.unsplit and not split.waiting):
            return None
        return round(split.waiting / split.observed, 4)
