"""What outlasts a restart, and its form as JSON.

Every key of the file is spelled out here, so that a rename in the model cannot drop data.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar, get_args

from gpumond.detect.xids import ACTION, ENERGY, REMAP, SeenXid
from gpumond.jobs.ledger import Account
from gpumond.model.evidence import Recalled, Strays
from gpumond.model.finding import Finding, Kind, Severity
from gpumond.model.gpu import Card
from gpumond.model.job import Hold, HostUsage, Job, Usage
from gpumond.model.rank import Diagnosis, HostCause
from gpumond.model.snapshot import Json
from gpumond.model.split import TimeSplit
from gpumond.wording.evidence import describe
from gpumond.wording.next_steps import next_step

T = TypeVar("T")

VERSION = 1
_MARKS = {"energy_joules": ENERGY, "remap_pending": REMAP, "recovery_action": ACTION}


class State(NamedTuple):
    cards: tuple[Card, ...] = ()  # of every GPU seen since the boot
    xids: tuple[SeenXid, ...] = ()
    xid_counts: Mapping[str, Mapping[int, int]] = {}  # by Card.key and code
    last_xids: Mapping[str, int] = {}  # by Card.key
    paused_until: float | None = None
    accounts: tuple[Account, ...] = ()


def to_json(state: State) -> Json:
    return {
        "gpus": list(map(_card_json, state.cards)),
        "xids": list(map(_xid_json, state.xids)),
        "xid_counts": state.xid_counts,
        "last_xids": state.last_xids,
        "paused_until": state.paused_until,
        "jobs": list(map(_account_json, state.accounts)),
    }


def from_json(data: Json, shift: float) -> State:
    """Adds `shift` to every time. Raises ValueError for anything that `to_json` cannot give."""
    try:
        top = _Fields(data, shift)
        counts, last = top.part("xid_counts"), top.part("last_xids")
        return State(
            tuple(map(_card, top.parts("gpus"))),
            tuple(map(_xid, top.parts("xids"))),
            {key: _counts(counts.part(key)) for key in counts.data},
            {key: last.get(key, int) for key in last.data},
            top.maybe_time("paused_until"),
            tuple(map(_account, top.parts("jobs"))),
        )
    except OverflowError:
        raise ValueError("a number is too large") from None


class _Fields:
    """A JSON object whose values are checked as they are taken."""

    def __init__(self, data: object, shift: float) -> None:
        if not isinstance(data, dict):
            raise ValueError("an entry is not an object")
        self.data, self._shift = data, shift

    def get(self, name: str, kind: type[T]) -> T:
        value = self.data.get(name)
        if kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, kind) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(f"{name} is missing or wrong")
        return value

    def maybe(self, name: str, kind: type[T]) -> T | None:
        return None if self.data.get(name) is None else self.get(name, kind)

    def choice(self, name: str, choices: tuple[str, ...]) -> Any:
        if (value := self.get(name, str)) not in choices:
            raise ValueError(f"{name} is unknown")
        return value

    def maybe_choice(self, name: str, choices: tuple[str, ...]) -> Any:
        return None if self.data.get(name) is None else self.choice(name, choices)

    def time(self, name: str) -> float:
        return self.get(name, float) + self._shift

    def maybe_time(self, name: str) -> float | None:
        return None if self.data.get(name) is None else self.time(name)

    def part(self, name: str) -> "_Fields":
        return _Fields(self.get(name, dict), self._shift)

    def parts(self, name: str) -> list["_Fields"]:
        return [_Fields(one, self._shift) for one in self.get(name, list)]


def _counts(f: _Fields) -> dict[int, int]:
    return {int(code): f.get(code, int) for code in f.data}


def _card_json(card: Card) -> Json:
    return {
        "index": card.index,
        "uuid": card.uuid,
        "model": card.model,
        "minor": card.minor,
        "pci_bus_id": card.pci_bus_id,
        "serial": card.serial,
    }


def _card(f: _Fields) -> Card:
    return Card(
        index=f.get("index", int),
        uuid=f.maybe("uuid", str),
        model=f.maybe("model", str),
        minor=f.maybe("minor", int),
        pci_bus_id=f.maybe("pci_bus_id", str),
        serial=f.maybe("serial", str),
    )


def _xid_json(xid: SeenXid) -> Json:
    return {
        "gpu": _card_json(xid.card),
        "code": xid.code,
        "times": xid.times,
        "first": xid.first,
        "last": xid.last,
        "job_id": xid.job_id,
        **{key: xid.marks.get(reading) for key, reading in _MARKS.items()},
    }


def _xid(f: _Fields) -> SeenXid:
    marks = {reading: f.maybe(key, float) for key, reading in _MARKS.items()}
    return SeenXid(
        card=_card(f.part("gpu")),
        code=f.get("code", int),
        times=f.get("times", int),
        first=f.time("first"),
        last=f.time("last"),
        job_id=f.maybe("job_id", str),
        marks={reading: value for reading, value in marks.items() if value is not None},
    )


def _account_json(account: Account) -> Json:
    usage, job = account.usage, account.usage.job
    return {
        "job_id": job.id,
        "holds": [{"gpu": hold.gpu, "mig_uuid": hold.mig_uuid} for hold in job.holds],
        "user": job.user,
        "uid": job.uid,
        "account": job.account,
        "partition": job.partition,
        "attributed_by": job.source,
        "start": usage.start,
        "end": usage.end,
        "counted_until": account.counted_until,
        "partial": usage.partial,
        "working_seconds": usage.split.working,
        "waiting_seconds": usage.split.waiting,
        "idle_seconds": usage.split.idle,
        "unknown_seconds": usage.split.unknown,
        "energy_joules": usage.energy_joules,
        "peak_memory_bytes": usage.peak_memory_bytes,
        "cpu_seconds": usage.host.cpu_seconds,
        "cpus": usage.host.cpus,
        "host_memory_peak_bytes": usage.host.peak_bytes,
        "host_memory_limit_bytes": usage.host.limit_bytes,
        "host_memory_source": usage.host.memory_source,
        "findings": [_finding_json(one, account.counted_until) for one in usage.findings],
    }


def _account(f: _Fields) -> Account:
    job = Job(
        id=f.get("job_id", str),
        holds=tuple(Hold(h.get("gpu", str), h.maybe("mig_uuid", str)) for h in f.parts("holds")),
        user=f.get("user", str),
        uid=f.maybe("uid", int),
        account=f.get("account", str),
        partition=f.get("partition", str),
        source=f.choice("attributed_by", ("scontrol", "file", "process", "launcher", "log")),
    )
    usage = Usage(
        job=job,
        start=f.time("start"),
        end=f.maybe_time("end"),
        split=TimeSplit(
            working=f.get("working_seconds", float),
            waiting=f.get("waiting_seconds", float),
            idle=f.get("idle_seconds", float),
            unknown=f.get("unknown_seconds", float),
        ),
        energy_joules=f.maybe("energy_joules", float),
        peak_memory_bytes=f.maybe("peak_memory_bytes", float),
        findings=tuple(_finding(one, job.id) for one in f.parts("findings")),
        partial=f.get("partial", bool),
        host=_host(f),
    )
    return Account(usage, f.time("counted_until"))


def _host(f: _Fields) -> HostUsage:
    return HostUsage(
        cpu_seconds=f.maybe("cpu_seconds", float),
        cpus=f.maybe("cpus", int),
        peak_bytes=f.maybe("host_memory_peak_bytes", int),
        limit_bytes=f.maybe("host_memory_limit_bytes", int),
        memory_source=f.maybe_choice("host_memory_source", ("cgroup", "processes")),
    )


def _finding_json(finding: Finding, until: float) -> Json:
    """Evidence is kept as sentences, so `hide-users` needs a second pair without the processes."""
    # One that goes on is raised anew.
    finding = finding._replace(end=finding.end or max(until, finding.raised))
    anonymous = finding.anonymous()
    named = anonymous if isinstance(finding.evidence, Strays) else finding
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "cause": finding.cause,
        "gpus": list(map(_card_json, finding.gpus)),
        "suspects": list(map(_card_json, finding.suspects)),
        "start": finding.start,
        "raised": finding.raised,
        "end": finding.end,
        "waiting_ratio": finding.waiting_ratio,
        "evidence": describe(anonymous),
        "advice": next_step(anonymous),
        "processes": list(map(_process_json, finding.processes)),
        "evidence_with_processes": describe(named),
        "advice_with_processes": next_step(named),
    }


def _process_json(process: Diagnosis) -> Json:
    return {
        "pid": process.pid,
        "rank": process.rank,
        "gpu": process.gpu and _card_json(process.gpu),
        "suspect": process.suspect,
        "cause": process.cause,
    }


def _process(f: _Fields) -> Diagnosis:
    return Diagnosis(
        pid=f.get("pid", int),
        rank=f.maybe("rank", int),
        gpu=_card(f.part("gpu")) if f.maybe("gpu", dict) else None,
        suspect=f.get("suspect", bool),
        cause=f.maybe_choice("cause", get_args(HostCause)),
    )


def _finding(f: _Fields, job_id: str) -> Finding:
    anonymous = f.get("evidence", str), f.get("advice", str)
    evidence = f.maybe("evidence_with_processes", str) or anonymous[0]
    advice = f.maybe("advice_with_processes", str) or anonymous[1]
    return Finding(
        kind=f.choice("kind", get_args(Kind)),
        severity=f.choice("severity", get_args(Severity)),
        cause=f.maybe("cause", str),
        gpus=tuple(map(_card, f.parts("gpus"))),
        suspects=tuple(map(_card, f.parts("suspects"))),
        start=f.time("start"),
        raised=f.time("raised"),
        end=f.time("end"),
        waiting_ratio=f.maybe("waiting_ratio", float),
        evidence=Recalled(evidence, advice, anonymous),
        job_id=job_id,
        processes=tuple(map(_process, f.parts("processes") if "processes" in f.data else ())),
    )
