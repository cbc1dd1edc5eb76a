"""What findings rest on, as data. `gpumond.wording` puts it into sentences."""

from typing import Literal, NamedTuple

from gpumond.model.gpu import Card, Fault
from gpumond.model.port import PortFault, PortsMissing


class Load(NamedTuple):
    """Mean readings of some GPUs."""

    utilization: float
    watts: float
    memory_activity: float | None = None
    clock_hertz: float | None = None


class Imbalance(NamedTuple):
    seconds: float
    waiters: Load
    suspects: Load


class SharedWait(NamedTuple):
    """All of a job's GPUs on a node wait."""

    seconds: float
    load: Load
    working_watts: float | None = None  # what they draw between the waits


class WaitOnNodes(NamedTuple):
    """All of a job's GPUs on several nodes wait."""

    seconds: float
    gpus: tuple[tuple[str | None, Card], ...]  # each with its node


class Standstill(NamedTuple):
    seconds: float
    spinning: tuple[Card, ...]
    resting: tuple[Card, ...]
    unreadable: tuple[Card, ...]
    load: Load  # of those that spin
    work_watts: float  # the mean of their earlier work
    blind_seconds: float | None  # between readings, if work could hide there


class Unused(NamedTuple):
    seconds: float
    gpus_held: int
    memory_bytes: float | None  # where a program is loaded
    mig: bool


class StrayProcess(NamedTuple):
    pid: int
    name: str = ""
    user: str = ""


class Strays(NamedTuple):
    processes: tuple[StrayProcess, ...]


class Slowdown(NamedTuple):
    clock_hertz: float | None
    peer_clock_hertz: float | None
    celsius: float | None
    watts: float | None
    limit_watts: float | None
    full_limit_watts: float
    earlier_clock_hertz: float | None = None  # where no peer, but its own past, shows it slow


class PowerLimit(NamedTuple):
    watts: float
    expected_watts: float
    declared: bool  # by the site; otherwise it is what like cards have


class AtRest(NamedTuple):
    value: float  # degrees Celsius or bytes, as the cause says


class LinkEnd(NamedTuple):
    card: Card
    links: tuple[int, ...]  # those at fault
    up: int = 0
    expected: int = 0
    errors: float = 0
    seconds: float = 0  # in which the errors were counted
    were_up: bool = False
    declared: bool = False  # `expected` is the site's
    recoveries: float = 0  # since the driver was loaded
    bit_error_rate: float = 0  # the worst that is too high
    fails: bool = False  # DCGM's health check would fail these errors


class LinkFault(NamedTuple):
    ends: tuple[LinkEnd, ...]


class FabricDown(NamedTuple):
    status: int | None  # NVML's error code; None while registration has not completed


FabricFlaw = Literal[
    "degraded_bandwidth",
    "route_recovery",
    "route_unhealthy",
    "access_timeout",
    "misconfigured",
    "no_partition",
    "manager_disconnected",
]


class FabricHealth(NamedTuple):
    flaws: tuple[FabricFlaw, ...]


class PcieLink(NamedTuple):
    generation: float  # 0 where it was not read
    lanes: float


class SlowLink(NamedTuple):
    link: PcieLink
    expected: PcieLink
    declared: bool = False  # the expected lanes are the site's


class ErrorRate(NamedTuple):
    errors: float
    seconds: float


XidProof = Literal["users", "driver"]  # it recurred under another user, or the driver wants a reset


class XidCount(NamedTuple):
    code: int
    times: int
    proof: XidProof | None = None


class FaultReading(NamedTuple):
    name: str
    value: float


class Unreadable(NamedTuple):
    fault: Fault


class BadReadings(NamedTuple):
    names: tuple[str, ...]


class Scraped(NamedTuple):
    """Of a finding rebuilt from Prometheus, which has its labels and none of its readings."""

    xid: int | None = None
    # Each with its node, where the recording rules compared several.
    suspects: tuple[tuple[str | None, Card], ...] = ()
    waiters: tuple[tuple[str | None, Card], ...] = ()


class Recalled(NamedTuple):
    """Of a finding that is already in words: one from before a restart, or from dumps."""

    evidence: str
    advice: str
    anonymous: tuple[str, str] | None = None  # the two again, if they name processes


GpuEvidence = (
    Imbalance
    | SharedWait
    | WaitOnNodes
    | Standstill
    | Unused
    | Strays
    | Slowdown
    | PowerLimit
    | AtRest
    | LinkFault
    | FabricDown
    | FabricHealth
    | SlowLink
    | ErrorRate
    | XidCount
    | FaultReading
    | Unreadable
    | BadReadings
    | Scraped
    | Recalled
)
Evidence = GpuEvidence | PortFault | PortsMissing
