"""What outlasts a restart, and its form as JSON.

The file's types are declared apart from the model, so that a rename there cannot drop data.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args

from msgspec import Meta, Struct, convert, to_builtins

from gpumond.detect.carryover import Sighting
from gpumond.detect.hardware.xids import ACTION, ENERGY, REMAP, SeenXid
from gpumond.jobs.ledger import Account
from gpumond.model.evidence import Evidence, Recalled, Strays
from gpumond.model.finding import JOB_KINDS, Finding, Kind, Severity
from gpumond.model.gpu import Card, MigInstance
from gpumond.model.job import Hold, HostUsage, Job, Usage
from gpumond.model.rank import Diagnosis, HostCause, Shortage
from gpumond.model.snapshot import Json
from gpumond.model.split import TimeSplit
from gpumond.wording.evidence import describe
from gpumond.wording.next_steps import next_step

VERSION = 1
_EVIDENCE = {kind.__name__: kind for kind in get_args(Evidence)}

_Number = Annotated[float, Meta(ge=-1e18, le=1e18)]  # which also refuses NaN


class State(NamedTuple):
    cards: tuple[Card, ...] = ()  # of every GPU seen since the boot
    xids: tuple[SeenXid, ...] = ()
    xid_counts: Mapping[str, Mapping[int, int]] = {}  # by Card.key and code
    last_xids: Mapping[str, int] = {}  # by Card.key
    paused_until: float | None = None
    accounts: tuple[Account, ...] = ()
    findings: tuple[Sighting, ...] = ()  # those that last
    instances: Mapping[str, tuple[MigInstance, ...]] = {}  # by Card.key, without readings
    lost: bool = False  # an earlier state could not be read, and no operator has cleared that


class _Card(Struct):
    index: int
    uuid: str | None = None
    model: str | None = None
    minor: int | None = None
    pci_bus_id: str | None = None
    serial: str | None = None

    @classmethod
    def of(cls, card: Card) -> "_Card":
        return cls(card.index, card.uuid, card.model, card.minor, card.pci_bus_id, card.serial)

    def load(self) -> Card:
        return Card(self.index, self.uuid, self.model, self.minor, self.pci_bus_id, self.serial)


class _Instance(Struct):
    gpu_instance: int
    uuid: str
    profile: str | None
    compute_instance: int | None

    @classmethod
    def of(cls, mig: MigInstance) -> "_Instance":
        return cls(mig.gpu_instance, mig.uuid, mig.profile, mig.compute_instance)

    def load(self) -> MigInstance:
        return MigInstance(self.gpu_instance, self.uuid, self.profile, {}, self.compute_instance)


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

    @classmethod
    def of(cls, xid: SeenXid) -> "_Xid":
        marks = map(xid.marks.get, (ENERGY, REMAP, ACTION))
        return cls(_Card.of(xid.card), xid.code, xid.times, xid.first, xid.last, xid.job_id, *marks)

    def load(self, shift: float) -> SeenXid:
        read = {ENERGY: self.energy_joules, REMAP: self.remap_pending, ACTION: self.recovery_action}
        marks = {name: value for name, value in read.items() if value is not None}
        first, last = self.first + shift, self.last + shift
        return SeenXid(self.gpu.load(), self.code, self.times, first, last, self.job_id, marks)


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
        why = one.cause, one.shortage, one.in_loader, one.exited
        return cls(one.pid, one.suspect, one.rank, _Card.of(one.gpu) if one.gpu else None, *why)

    def load(self) -> Diagnosis:
        return Diagnosis(
            self.pid, self.rank, self.gpu.load() if self.gpu else None, self.suspect, self.cause,
            in_loader=self.in_loader, shortage=self.shortage, exited=self.exited,
        )  # fmt: skip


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
        return cls(
            kind=finding.kind,
            severity=finding.severity,
            cause=finding.cause,
            job_id=finding.job_id,
            gpus=list(map(_Card.of, finding.gpus)),
            suspects=list(map(_Card.of, finding.suspects)),
            start=finding.start,
            raised=finding.raised,
            end=end,
            waiting_ratio=finding.waiting_ratio,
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
        finding = Finding(
            kind=convert(self.kind, Kind),
            severity=self.severity,
            cause=self.cause,
            gpus=tuple(card.load() for card in self.gpus),
            suspects=tuple(card.load() for card in self.suspects),
            start=self.start + shift,
            raised=self.raised + shift,
            end=self.end + shift,
            waiting_ratio=self.waiting_ratio,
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


class _Job(Struct, kw_only=True):
    job_id: str
    holds: list[_Hold]
    user: str
    uid: int | None = None
    account: str
    partition: str
    attributed_by: str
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
        return cls(
            job_id=job.id,
            holds=[_Hold(hold.gpu, hold.mig_uuid) for hold in job.holds],
            user=job.user,
            uid=job.uid,
            account=job.account,
            partition=job.partition,
            attributed_by=job.source,
            start=usage.start,
            end=usage.end,
            counted_until=account.counted_until,
            partial=usage.partial,
            working_seconds=usage.split.working,
            waiting_seconds=usage.split.waiting,
            idle_seconds=usage.split.idle,
            unknown_seconds=usage.split.unknown,
            has_activity=usage.has_activity,
            energy_joules=usage.energy_joules,
            peak_memory_bytes=usage.peak_memory_bytes,
            cpu_seconds=usage.host.cpu_seconds,
            cpus=usage.host.cpus,
            host_memory_peak_bytes=usage.host.peak_bytes,
            host_memory_limit_bytes=usage.host.limit_bytes,
            host_memory_source=usage.host.memory_source,
            findings=[_Finding.of(one, account.counted_until) for one in usage.findings],
        )

    def load(self, shift: float) -> Account:
        job = Job(
            id=self.job_id,
            holds=tuple(Hold(hold.gpu, hold.mig_uuid) for hold in self.holds),
            user=self.user,
            uid=self.uid,
            account=self.account,
            partition=self.partition,
            source=self.attributed_by,
        )
        usage = Usage(
            job=job,
            start=self.start + shift,
            end=None if self.end is None else self.end + shift,
            split=TimeSplit(
                self.working_seconds, self.waiting_seconds, self.idle_seconds, self.unknown_seconds
            ),
            has_activity=self.has_activity,
            energy_joules=self.energy_joules,
            peak_memory_bytes=self.peak_memory_bytes,
            findings=tuple(one.load(shift, job.id) for one in _known(self.findings)),
            partial=self.partial,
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


def to_json(state: State) -> Json:
    file = _File(
        list(map(_Card.of, state.cards)),
        list(map(_Xid.of, state.xids)),
        {key: dict(counts) for key, counts in state.xid_counts.items()},
        dict(state.last_xids),
        list(map(_Job.of, state.accounts)),
        state.paused_until,
        [_Finding.of(*sighting) for sighting in state.findings],
        {key: list(map(_Instance.of, own)) for key, own in state.instances.items()},
        state.lost,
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
        tuple(card.load() for card in file.gpus),
        tuple(xid.load(shift) for xid in file.xids),
        file.xid_counts,
        file.last_xids,
        None if file.paused_until is None else file.paused_until + shift,
        accounts,
        tuple(Sighting(one._replace(end=None), one.end or one.raised) for one in lasting),
        {key: tuple(one.load() for one in own) for key, own in file.mig.items()},
        file.lost,
    )


def _known(findings: list[_Finding]) -> list[_Finding]:
    return [finding for finding in findings if finding.kind in get_args(Kind)]
