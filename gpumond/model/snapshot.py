"""A node at one moment: a Frame has its readings, a Snapshot adds verdicts and usage."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, Literal, NamedTuple

from gpumond.model.evidence import XidCount
from gpumond.model.finding import Finding, Kind, Verdict
from gpumond.model.gpu import Gpu, Values
from gpumond.model.job import Allocation, HostUsage, RunKey, Usage
from gpumond.model.poll import DriverFault, XidWatch
from gpumond.model.port import PortStatus
from gpumond.model.rank import RankSample
from gpumond.model.split import TimeSplit
from gpumond.model.stop import Stop

Json = dict[str, Any]  # a snapshot, or a part of one, as /api/v1/status gives it
HARDWARE_KINDS: tuple[Kind, ...] = "gpu_fault", "nvlink_degraded", "throttled", "sensor_fault"


class Batch(NamedTuple):
    """Polls of a log in which only the readings differ. A reader gives a minute of them."""

    times: Sequence[float]
    readings: Sequence[Sequence[Values]]  # of each GPU


class Frame(NamedTuple):
    """What the detector, the accounts and the reports take in, live or from a file."""

    time: float  # Unix seconds that never run backwards
    gpus: tuple[Gpu, ...]
    allocation: Allocation = Allocation()
    phase: str | None = None  # the part of a profiled run
    uptime: float | None = None  # seconds since the node booted; only live frames have it
    ranks: tuple[RankSample, ...] = ()  # only in the frames at which they were sampled
    gpu_phases: Mapping[str, str] = {}  # by Card.key, where its own process marked one
    host_usage: Mapping[RunKey, HostUsage] = {}  # the latest reads; only live frames have them
    sees_processes: bool = False  # so a GPU that lists no process has none
    stops: Mapping[RunKey, Stop] = {}  # of jobs whose GPUs do no work; only live frames have them
    batch: Batch | None = None  # in a log, the polls that it stands for; it is the last of them

    def polls(self) -> Iterator["Frame"]:
        """A frame for each poll that it stands for."""
        if not self.batch:
            yield self
            return
        times, readings = self.batch
        gpus = (_polls_of(gpu, its, times) for gpu, its in zip(self.gpus, readings, strict=True))
        for time, poll in zip(times, zip(*gpus, strict=True), strict=True):
            yield Frame(time, poll, self.allocation, self.phase)


def _polls_of(gpu: Gpu, readings: Iterable[Values], times: Iterable[float]) -> Iterator[Gpu]:
    """As `_replace` would give them, with no call into Python for each."""
    fields = zip(repeat(gpu.card), readings, times, *map(repeat, gpu[3:]), strict=False)
    return map(tuple.__new__, repeat(Gpu), fields)


def each_poll(frames: Iterable[Frame]) -> Iterator[Frame]:
    return chain.from_iterable(map(Frame.polls, frames))


class Origin(NamedTuple):
    """Where a file's frames come from, as far as it says."""

    node: str | None = None
    command: str | None = None
    simulated: bool = False
    dated: bool = True  # False where the log has no date, so that only differences of time count
    thresholds: Mapping[str, float] = {}  # that `profile` judged by, named as under [detect]


class Driver(NamedTuple):
    """How the source of readings is doing."""

    up: bool = False
    problem: str | None = None  # why it is not, in a sentence
    version: str | None = None
    seconds_inside: float = 0
    restarts: int = 0
    errors: Mapping[str, int] = {}  # failed or impossible reads, by reading


class RecentXid(NamedTuple):
    """An XID that still matters."""

    code: int
    times: int
    last: float
    needs_reset: bool = False
    is_fault: bool = False  # by the action that the site has set for it


class Snapshot(NamedTuple):
    frame: Frame
    node: str
    source: Literal["nvml", "demo"]
    driver: Driver = Driver()
    verdict: Verdict = Verdict()
    usage: tuple[Usage, ...] = ()  # of running jobs, and of those that have just ended
    last_minute: Mapping[str, tuple[Values, ...]] = {}  # the cheap readings, by Card.key
    xid_counts: Mapping[str, Mapping[int, int]] = {}  # by Card.key and code
    last_xids: Mapping[str, int] = {}  # by Card.key
    last_reads: Mapping[str, float] = {}  # by Card.key; kept when the readings have gone stale
    intervals: Mapping[str, float] = {}  # by Card.key
    xid_watches: Mapping[str, XidWatch] = {}  # by Card.key
    paused_until: float | None = None
    clock_offset: float = 0  # add it to any time in here for the wall clock, which may have stepped
    reload_problem: str | None = None  # why the last reload was refused
    state_problem: str | None = None  # why the state file cannot be written
    recent_xids: Mapping[str, tuple[RecentXid, ...]] = {}  # by Card.key
    ports: tuple[PortStatus, ...] = ()
    driver_fault: DriverFault | None = None
    expected_gpus: int = 0

    @property
    def state_lost(self) -> bool:
        """Whether a state file could not be read, and no operator has cleared that."""
        return any(one.reason == "state_lost" for one in self.verdict.unchecked)

    @property
    def faults_before_pause(self) -> tuple[Finding, ...]:
        """During a pause, the findings on hardware that it takes readings to check."""
        findings = self.verdict.findings if self.paused_until is not None else ()
        hardware = (one for one in findings if one.kind in HARDWARE_KINDS)
        return tuple(one for one in hardware if not isinstance(one.evidence, XidCount))

    def recent_split(self, gpu: Gpu) -> TimeSplit:
        """Of about the last minute. Nothing is said of a GPU that does not answer."""
        split = self.verdict.recent.get(gpu.card.key, TimeSplit())
        return TimeSplit(unknown=split.total) if gpu.read_at is None else split

    def waiting_ratio(self, gpu: Gpu) -> float | None:
        return None if gpu.read_at is None else self.verdict.waiting_ratio(gpu.card.key)

    def failing_checks(self) -> dict[str, str]:
        """The error of each, by its name."""
        details = (one.detail for one in self.verdict.unchecked if one.reason == "check_failed")
        return dict(detail.partition(": ")[::2] for detail in details)
