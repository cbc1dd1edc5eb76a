"""Adds the ports' findings to a verdict, and names a faulty port in the findings of its jobs.

Ports are judged beside the detector, since they need neither the driver nor its buckets.
"""

from collections.abc import Iterator, Mapping, Sequence

from gpumond.detect.hardware import ports
from gpumond.detect.thresholds import Thresholds
from gpumond.model.finding import Finding, Severity, Unchecked, Verdict
from gpumond.model.gpu import Card
from gpumond.model.job import Job, RunKey, Usage
from gpumond.model.port import (
    ACTIVE,
    GONE,
    PORT_SECONDS,
    KnownPort,
    PciPlace,
    PortFault,
    PortReading,
    PortsMissing,
    PortStatus,
)
from gpumond.model.snapshot import Frame
from gpumond.model.text import abridged

_SEVERITIES: dict[str, Severity] = {
    "port_down": "critical",
    "ports_missing": "critical",
    "port_bounced": "info",
}
_HARMLESS = "port_bounced", "port_unreadable"  # these explain no lasting wait


class NetworkCheck:
    def __init__(self, known: Sequence[KnownPort] = ()) -> None:
        self.known = {one.port.name: one for one in known}
        self.statuses: tuple[PortStatus, ...] = ()
        self._readings: dict[str, PortReading] = {}  # the last that had a state
        self._findings: dict[str, Finding] = {}  # by the port's name; "" for those missing
        self._ended: list[Finding] = []
        self._unchecked: tuple[Unchecked, ...] = ()
        self._inputs: object = None
        self._judged_at = 0.0
        self._sent: dict[RunKey, dict[str, int | None]] = {}  # by each port, before each job
        self._blamed: dict[str, tuple[PortFault, ...]] = {}  # by the job's id
        self._named: dict[tuple[str, str | None], tuple[PortFault, ...]] = {}  # by kind and job

    def update(
        self,
        frame: Frame,
        readings: Sequence[PortReading],
        places: Mapping[str, PciPlace],
        thresholds: Thresholds,
        expected: int,
        usage: Sequence[Usage],
    ) -> None:
        now, jobs, cards = frame.time, frame.allocation.jobs, [gpu.card for gpu in frame.gpus]
        starts = {one.job.id: one.start for one in usage if one.end is None}
        inputs = readings, jobs, starts, cards, thresholds, expected
        if inputs == self._inputs and now - self._judged_at < PORT_SECONDS:
            return
        booting = frame.uptime is not None and frame.uptime < thresholds.boot_grace and not jobs
        current = self._take(readings, now, now - thresholds.error_memory, booting)
        used = [one for one in self.known.values() if one.in_use]
        near = ports.nearest(used, {card.key: places[card.key] for card in cards})
        inactive = tuple(name for name, one in current.items() if one.state != ACTIVE)
        active = len(current) - len(inactive)
        found: dict[str, PortFault | PortsMissing] = {}
        for name, reading in current.items():
            known = self.known.get(name, KnownPort(reading.port))
            # An adapter that has never answered has no model.
            missed = reading.state is None and (active < expected or not reading.port.model)
            if known.in_use or missed:
                peers = ports.peer_rate(known.port, used, near)
                if fault := ports.fault(known, reading, peers, thresholds.error_memory):
                    found[name] = fault
        if active + len(found.keys() & inactive) < expected:  # the others have their own findings
            found[""] = PortsMissing(active, expected, inactive)
        self._unchecked = tuple(_blind(current, used))
        if booting and found:
            found, self._unchecked = {}, (*self._unchecked, Unchecked("ports_training"))
        self._report(found, near, cards, now)
        self._tie([job for job in jobs if job.id in starts], starts, current, near)
        self._inputs, self._judged_at = inputs, now

    def add_to(self, verdict: Verdict) -> Verdict:
        if not (self._findings or self._ended or self._unchecked or self._named):
            return verdict
        ended, self._ended = self._ended, []
        # A finding that ends with its job keeps the ports that it last named.
        over = [
            one.with_ports(self._named.get((one.kind, one.job_id), ())) for one in verdict.ended
        ]
        lasting = [f.with_ports(self._blamed.get(f.job_id or "", ())) for f in verdict.findings]
        self._named = {(one.kind, one.job_id): one.ports for one in lasting if one.ports}
        return verdict._replace(
            findings=(*lasting, *self._findings.values()),
            ended=(*over, *ended),
            unchecked=(*verdict.unchecked, *self._unchecked),
        )

    def clear(self, name: str) -> None:
        self.known[name], self._inputs = KnownPort(self.known[name].port), None

    def _take(
        self, readings: Sequence[PortReading], now: float, since: float, booting: bool
    ) -> dict[str, PortReading]:
        """Returns a reading for each port, whether it is listed or missed."""
        current = {one.port.name: one for one in readings}
        new = [one.port for name, one in current.items() if name not in self.known]
        silent = {name for name, one in current.items() if one.state is None}
        for name, known in list(self.known.items()):
            if name in current:
                continue
            if name.partition(":")[0] in silent:
                current[name] = PortReading(known.port)
            elif booting or not known.in_use or ports.is_renamed(known.port, new):
                del self.known[name]
                self._readings.pop(name, None)
            else:
                current[name] = PortReading(known.port, GONE)
        for name, one in current.items():
            if one.state is not None:
                before, self._readings[name] = self._readings.get(name), one
                self.known[name] = ports.noted(self.known.get(name), before, one, now)
        for name, known in self.known.items():
            # Links go down and change their speed while a node sets its network up.
            recent = tuple(event for event in known.events if event.time > since and not booting)
            best = (current[name].gbps or 0) if booting else known.best_gbps
            self.known[name] = known._replace(events=recent, best_gbps=best)
        return current

    def _report(
        self,
        found: Mapping[str, PortFault | PortsMissing],
        near: Mapping[str, set[str]],
        cards: Sequence[Card],
        now: float,
    ) -> None:
        before, self._findings = self._findings, {}
        for name, evidence in found.items():
            known, earlier = self.known.get(name), before.pop(name, None)
            start = earlier.start if earlier else (known and known.faulty_since) or now
            cause = evidence.cause if isinstance(evidence, PortFault) else "ports_missing"
            gpus = tuple(card for card in cards if not name or card.key in near.get(name, ()))
            severity = _SEVERITIES.get(cause, "warning")
            self._findings[name] = Finding(
                "network_fault", severity, gpus, (), start, start, evidence, cause
            )
        self._ended += [finding._replace(end=now) for finding in before.values()]
        for name, known in self.known.items():
            finding = self._findings.get(name)
            self.known[name] = known._replace(faulty_since=finding.start if finding else None)

    def _tie(
        self,
        jobs: Sequence[Job],
        starts: Mapping[str, float],
        current: Mapping[str, PortReading],
        near: Mapping[str, set[str]],
    ) -> None:
        """Where it is not known whether a job spans nodes, the rules and `gpumond job` settle it.
        This node then names the port only if it has carried traffic during the job."""
        sent = {name: one.sent_bytes for name, one in self._readings.items()}
        self._sent = {(j.id, j.run): self._sent.get((j.id, j.run), sent) for j in jobs}
        self._blamed, statuses = {}, []
        for name, known in (pair for pair in self.known.items() if pair[1].in_use):
            reading, finding, hit = current[name], self._findings.get(name), {}
            for job in jobs if finding and isinstance(finding.evidence, PortFault) else ():
                is_near = any(hold.gpu in near.get(name, ()) for hold in job.holds)
                if not is_near or job.spans_nodes is False or job.suspended:
                    continue
                start, sent_before = starts[job.id], self._sent[job.id, job.run]
                during = known._replace(events=tuple(e for e in known.events if e.time > start))
                peers = ports.peer_rate(known.port, self.known.values(), near)
                fault = ports.fault(during, reading, peers, 0)
                if fault and fault.cause not in _HARMLESS:
                    hit[job.id] = fault
                    earlier, later = sent_before.get(name), sent.get(name)
                    moved = later - earlier if later and earlier is not None else 0
                    if job.spans_nodes or moved >= ports.USED_BYTES:
                        self._blamed[job.id] = *self._blamed.get(job.id, ()), fault
            total = ports.summed(known.events)
            up = None if reading.state is None else reading.state == ACTIVE
            downs = None if up is None else total.times_down
            errors = total.errors if reading.errors else None
            cause = finding.cause if finding else None
            statuses.append(PortStatus(name, up, reading.gbps, downs, errors, cause, hit))
        self.statuses = tuple(statuses)


def _blind(current: Mapping[str, PortReading], used: Sequence[KnownPort]) -> Iterator[Unchecked]:
    readings = (current[one.port.name] for one in used)
    useless = [
        f"{name} of {one.port.name}"
        for one in readings
        if one.state == ACTIVE
        for name in (one.saturated if one.downs else ("link_downed",))
    ]
    if useless:
        yield Unchecked("port_counters", detail=abridged(useless, 4))
