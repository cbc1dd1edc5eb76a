"""The state as JSON.

The file's types are declared apart from the model, so that a rename there cannot drop data.
"""

from typing import Annotated, Any, Literal, TypeVar, get_args

from msgspec import Meta, Struct, convert, structs, to_builtins

from gpumond.daemon.kept import State
from gpumond.detect.carryover import Sighting
from gpumond.detect.hardware.xids import ACTION, ENERGY, REMAP, SeenXid
from gpumond.jobs.ledger import Account
from gpumond.model.evidence import Evidence, Recalled, Strays, XidProof
from gpumond.model.finding import JOB_KINDS, Finding, Kind, Severity
from gpumond.model.gpu import Card, MigInstance
from gpumond.model.job import KUBELET, Hold, HostUsage, Job, PodHold, Usage
from gpumond.model.port import KnownPort, PciPlace, Port, PortEvent
from gpumond.model.rank import Diagnosis, HostCause, Shortage
from gpumond.model.snapshot import Json
from gpumond.model.split import TimeSplit
from gpumond.wording.evidence import describe
from gpumond.wording.next_steps import next_step

Saved = TypeVar("Saved", bound=Struct)
Model = TypeVar("Model")

VERSION = 1
_EVIDENCE = {kind.__name__: kind for kind in get_args(Evidence)}
_MARKS = {"energy_joules": ENERGY, "remap_pending": REMAP, "recovery_action": ACTION}

_Number = Annotated[float, Meta(ge=-1e18, le=1e18)]  # which also refuses NaN


def _saved(kind: type[Saved], model: object, /, **given: object) -> Saved:
    """Each field that is not given is the model's of that name. It raises if there is none."""
    names = (name for name in kind.__struct_fields__ if name not in given)
    return kind(**{name: getattr(model, name) for name in names}, **given)


def _loaded(kind: type[Model], saved: Struct, /, **given: object) -> Model:
    """The reverse: a field that is neither given nor saved has its default."""
    same = {name: value for name, value in structs.asdict(saved).items() if hasattr(kind, name)}
    return kind(**same | given)


class _Card(Struct):
    index: int
    uuid: str | None = None
    model: str | None = None
    minor: int | None = None
    pci_bus_id: str | None = None
    serial: str | None = None


class _Instance(Struct):
    gpu_instance: int
    uuid: str
    profile: str | None
    compute_instance: int | None


class _Xid(Struct):
    gpu: _Card
    code: int
    times: int
    first: _Number
    last: _Number
    job_id: str | None = None
    energy_joules: _Number | None = None
    remap_pending: _Number | None = None
    recovery_action: _Number | None = None
    uids: frozenset[int] = frozenset()
    proof: XidProof | None = None

    @classmethod
    def of(cls, xid: SeenXid) -> "_Xid":
        marks = {field: xid.marks.get(reading) for field, reading in _MARKS.items()}
        return _saved(cls, xid, gpu=_saved(_Card, xid.card), **marks)

    def load(self, shift: float) -> SeenXid:
        read = {reading: getattr(self, field) for field, reading in _MARKS.items()}
        marks = {reading: value for reading, value in read.items() if value is not None}
        card, first, last = _loaded(Card, self.gpu), self.first + shift, self.last + shift
        return _loaded(SeenXid, self, card=card, first=first, last=last, marks=marks)


class _Port(Struct):
    name: str
    layer: str
    model: str
    pci_path: tuple[str, ...]
    numa: int | None
    in_use: bool
    best_gbps: _Number
    events: list[tuple[_Number, int, int, int, int]]  # time, downs, errors, retrains, seen down
    faulty_since: _Number | None

    @classmethod
    def of(cls, known: KnownPort) -> "_Port":
        port = known.port
        events = [(e.time, e.downs, e.errors, e.retrains, e.seen_down) for e in known.events]
        own = port.name, port.layer, port.model, port.place.path, port.place.numa
        return cls(*own, known.in_use, known.best_gbps, events, known.faulty_since)

    def load(self, shift: float) -> KnownPort:
        port = Port(self.name, self.layer, self.model, PciPlace(self.pci_path, self.numa))
        events = tuple(PortEvent(time + shift, *counts) for time, *counts in self.events)
        since = None if self.faulty_since is None else self.faulty_since + shift
        return KnownPort(port, self.in_use, self.best_gbps, events, since)


class _Process(Struct):
    pid: int
    suspect: bool
    rank: int | None = None
    gpu: _Card | None = None
    cause: HostCause | None = None
    shortage: Shortage | None = None
    in_loader: bool = False
    exited: bool = False

    @classmethod
    def of(cls, one: Diagnosis) -> "_Process":
        return _saved(cls, one, gpu=one.gpu and _saved(_Card, one.gpu))

    def load(self) -> Diagnosis:
        return _loaded(Diagnosis, self, gpu=self.gpu and _loaded(Card, self.gpu))


class _Finding(Struct, kw_only=True):
    kind: str  # a later release may know more kinds
    severity: Severity
    cause: str | None = None
    job_id: str | None = None
    gpus: list[_Card]
    suspects: list[_Card]
    start: _Number
    raised: _Number
    end: _Number  # of one that lasts, when it was last known to hold
    waiting_ratio: _Number | None = None
    processes: list[_Process] = []
    pods: tuple[str, ...] = ()
    # The name and fields of its evidence. The sentences stand in if that type has changed.
    facts: tuple[str, Any] | None = None
    evidence: str
    advice: str
    evidence_with_processes: str | None = None  # `hide-users` needs the pair without them
    advice_with_processes: str | None = None

    @classmethod
    def of(cls, finding: Finding, until: float) -> "_Finding":
        end = finding.end or max(until, finding.raised)
        anonymous = (finding := finding._replace(end=end)).anonymous()
        named = anonymous if isinstance(finding.evidence, Strays) else finding
        return _saved(
            cls,
            finding,
            gpus=[_saved(_Card, card) for card in finding.gpus],
            suspects=[_saved(_Card, card) for card in finding.suspects],
            processes=list(map(_Process.of, finding.processes)),
            facts=(type(named.evidence).__name__, named.evidence),
            evidence=describe(anonymous),
            advice=next_step(anonymous),
            evidence_with_processes=describe(named),
            advice_with_processes=next_step(named),
        )

    def load(self, shift: float, job_id: str | None) -> Finding:
        evidence = self.evidence_with_processes or self.evidence
        advice = self.advice_with_processes or self.advice
        finding = _loaded(
            Finding,
            self,
            gpus=tuple(_loaded(Card, card) for card in self.gpus),
            suspects=tuple(_loaded(Card, card) for card in self.suspects),
            start=self.start + shift,
            raised=self.raised + shift,
            end=self.end + shift,
            evidence=Recalled(evidence, advice, (self.evidence, self.advice)),
            job_id=job_id,
            processes=tuple(process.load() for process in self.processes),
        )
        if not self.facts:
            return finding
        try:
            typed = finding._replace(evidence=convert(self.facts[1], _EVIDENCE[self.facts[0]]))
            describe(typed), next_step(typed)  # each raises on evidence that it cannot word
        except (ValueError, LookupError, ArithmeticError):
            return finding
        return typed


class _Hold(Struct):
    gpu: str
    mig_uuid: str | None = None


class _Pod(Struct):
    hold: _Hold
    job_id: str | None
    namespace: str
    pod: str
    container: str
    uid: str
    run: str


class _Job(Struct, kw_only=True):
    job_id: str
    holds: list[_Hold]
    user: str
    uid: int | None = None
    account: str
    partition: str
    attributed_by: str
    run: str = ""  # only of pods, since each daemon numbers Slurm's runs anew
    start: _Number
    end: _Number | None = None
    counted_until: _Number
    partial: bool
    working_seconds: _Number
    waiting_seconds: _Number
    idle_seconds: _Number
    unknown_seconds: _Number
    has_activity: bool = False
    energy_joules: _Number | None = None
    peak_memory_bytes: _Number | None = None
    cpu_seconds: _Number | None = None
    cpus: int | None = None
    host_memory_peak_bytes: int | None = None
    host_memory_limit_bytes: int | None = None
    host_memory_source: Literal["cgroup", "processes"] | None = None
    findings: list[_Finding]

    @classmethod
    def of(cls, account: Account) -> "_Job":
        usage, job = account.usage, account.usage.job
        return _saved(
            cls,
            usage,
            job_id=job.id,
            holds=[_saved(_Hold, hold) for hold in job.holds],
            user=job.user,
            uid=job.uid,
            account=job.account,
            partition=job.partition,
            attributed_by=job.source,
            run=job.run if job.source == KUBELET else "",
            counted_until=account.counted_until,
            working_seconds=usage.split.working,
            waiting_seconds=usage.split.waiting,
            idle_seconds=usage.split.idle,
            unknown_seconds=usage.split.unknown,
            cpu_seconds=usage.host.cpu_seconds,
            cpus=usage.host.cpus,
            host_memory_peak_bytes=usage.host.peak_bytes,
            host_memory_limit_bytes=usage.host.limit_bytes,
            host_memory_source=usage.host.memory_source,
            findings=[_Finding.of(one, account.counted_until) for one in usage.findings],
        )

    def load(self, shift: float) -> Account:
        holds = tuple(_loaded(Hold, hold) for hold in self.holds)
        split = self.working_seconds, self.waiting_seconds, self.idle_seconds, self.unknown_seconds
        usage = _loaded(
            Usage,
            self,
            job=_loaded(Job, self, id=self.job_id, holds=holds, source=self.attributed_by),
            start=self.start + shift,
            end=None if self.end is None else self.end + shift,
            split=TimeSplit(*split),
            findings=tuple(one.load(shift, self.job_id) for one in _known(self.findings)),
            host=HostUsage(
                cpu_seconds=self.cpu_seconds,
                cpus=self.cpus,
                peak_bytes=self.host_memory_peak_bytes,
                limit_bytes=self.host_memory_limit_bytes,
                memory_source=self.host_memory_source,
            ),
        )
        return Account(usage, self.counted_until + shift)


class _File(Struct):
    gpus: list[_Card]
    xids: list[_Xid]
    xid_counts: dict[str, dict[int, int]]
    last_xids: dict[str, int]
    jobs: list[_Job]
    paused_until: _Number | None = None
    findings: list[_Finding] | None = None
    mig: dict[str, list[_Instance]] = {}
    lost: bool = False
    ports: list[_Port] = []
    pods: list[_Pod] = []


def to_json(state: State) -> Json:
    file = _File(
        [_saved(_Card, card) for card in state.cards],
        list(map(_Xid.of, state.xids)),
        {key: dict(counts) for key, counts in state.xid_counts.items()},
        dict(state.last_xids),
        list(map(_Job.of, state.accounts)),
        state.paused_until,
        [_Finding.of(*sighting) for sighting in state.findings],
        {key: [_saved(_Instance, one) for one in own] for key, own in state.instances.items()},
        state.lost,
        ports=list(map(_Port.of, state.ports)),
        pods=[_saved(_Pod, pod, hold=_saved(_Hold, pod.hold)) for pod in state.pods],
    )
    data: Json = to_builtins(file, str_keys=True)
    return data


def from_json(data: Json, shift: float) -> State:
    """Adds `shift` to every time. Raises ValueError for anything that `to_json` cannot give."""
    file = convert(data, _File, str_keys=True)
    accounts = tuple(job.load(shift) for job in file.jobs)
    if file.findings is None:  # written by 0.2, where one that lasts ends with its account
        running = [account for account in accounts if account.usage.end is None]
        lasting = [
            finding
            for usage, until in running
            for finding in usage.findings
            if finding.kind in JOB_KINDS and (finding.end or 0) >= until
        ]
    else:
        lasting = [one.load(shift, one.job_id) for one in _known(file.findings)]
    return State(
        tuple(_loaded(Card, card) for card in file.gpus),
        tuple(xid.load(shift) for xid in file.xids),
        file.xid_counts,
        file.last_xids,
        None if file.paused_until is None else file.paused_until + shift,
        accounts,
        tuple(Sighting(one._replace(end=None), one.end or one.raised) for one in lasting),
        {key: tuple(_loaded(MigInstance, one) for one in own) for key, own in file.mig.items()},
        file.lost,
        ports=tuple(port.load(shift) for port in file.ports),
        pods=tuple(_loaded(PodHold, pod, hold=_loaded(Hold, pod.hold)) for pod in file.pods),
    )


def _known(findings: list[_Finding]) -> list[_Finding]:
    return [finding for finding in findings if finding.kind in get_args(Kind)]
