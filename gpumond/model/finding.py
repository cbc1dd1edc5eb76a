"""What the detector concludes: a finding, none, or that it could not judge."""

from collections.abc import Container, Iterable, Mapping
from typing import Literal, NamedTuple

from gpumond.model.evidence import Evidence, Recalled, StrayProcess, Strays
from gpumond.model.gpu import Card
from gpumond.model.port import PortFault
from gpumond.model.rank import Diagnosis
from gpumond.model.split import Bucket, TimeSplit
from gpumond.model.standing import Standing
from gpumond.model.workload import HIDDEN, is_workload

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
    "network_fault",
]
IMBALANCES: tuple[Kind, ...] = "power_util_mismatch", "straggler"
HELD_UP: tuple[Kind, ...] = *IMBALANCES, "waiting", "hang"
JOB_KINDS: tuple[Kind, ...] = *HELD_UP, "idle_allocation"  # these end with their job
# These causes of `throttled` would slow a heavy job, but are no sign that one is slowed now.
LATENT_CAUSES = "power_limit", "hot_idle"
# What a site may add to the faults that drain a node: causes, and then kinds.
OPTIONAL_DRAINS = (
    *("all_links_down", "reset_needed", "ecc", "remap_pending", "xid", "ecc_rate", "pcie_link"),
    *("hot_idle", "power_limit", "held_memory"),
    *("gpu_fault", "nvlink_degraded", "network_fault", "throttled", "sensor_fault"),
)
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
    "held_memory",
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
    "ports_training",
    "port_counters",
    "kubelet",
    "api_server",
]
SPINS: tuple[Reason, ...] = "spinning", "sparse_spin", "unsteady_spin"  # a hang is not yet proven
UNSPLIT: tuple[Reason, ...] = "light_work", "unsplit"  # for these, working only means busy
UNSPLIT_SHARE = 0.1  # of the busy time; with more that may be waiting, it is not called work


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
    ports: tuple[PortFault, ...] = ()  # the faulty ones that its job depends on
    pods: tuple[str, ...] = ()  # that hold its suspects, as NAMESPACE/POD

    def with_ports(self, faults: Iterable[PortFault]) -> "Finding":
        """Names its job's faulty ports, if it is about being held up. A slow link hangs no job."""
        ports = tuple(f for f in faults if self.kind != "hang" or f.downs or f.cause == "port_down")
        if not ports or self.kind not in HELD_UP:
            return self
        return self._replace(ports=ports, cause="port" if self.kind == "waiting" else self.cause)

    def anonymous(self) -> "Finding":
        """With nothing on users' processes but the pids of stray ones, which are its evidence."""
        evidence = self.evidence
        if isinstance(evidence, Strays):
            evidence = Strays(tuple(StrayProcess(process.pid) for process in evidence.processes))
        elif isinstance(evidence, Recalled) and evidence.anonymous:
            evidence = Recalled(*evidence.anonymous)
        job_id = f"{HIDDEN}job" if is_workload(self.job_id) else self.job_id
        return self._replace(evidence=evidence, processes=(), job_id=job_id, pods=())


class Unchecked(NamedTuple):
    """Something that could not be judged."""

    reason: Reason
    gpus: tuple[Card, ...] = ()
    seconds: float = 0  # for which it has been so
    detail: str = ""

    @classmethod
    def of_failed_check(cls, name: str, error: Exception) -> "Unchecked":
        return cls("check_failed", detail=f"{name}: {error!r}"[:200])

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
