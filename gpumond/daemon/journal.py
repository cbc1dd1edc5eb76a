"""Logs what has changed from one snapshot to the next. A steady node logs almost nothing."""

from collections import Counter

from structlog.typing import FilteringBoundLogger

from gpumond.model.finding import Reason
from gpumond.model.gpu import Card
from gpumond.model.snapshot import Frame, Snapshot
from gpumond.model.xids import explain
from gpumond.wording.findings import finding_json
from gpumond.wording.next_steps import xid_step
from gpumond.wording.unchecked import sentence

XID_QUIET_SECONDS = 60.0  # a job's clean-up can raise thousands of the same
FAILURE_QUIET_SECONDS = 600.0  # a check that is broken fails with every verdict


class Journal:
    def __init__(self, log: FilteringBoundLogger, now: float) -> None:
        self._log = log
        self._before = Snapshot(Frame(now, ()), "", "nvml")
        self._findings: dict[object, set[object]] = {}  # with the causes that were logged
        self._watches_logged: dict[Reason, tuple[float, tuple[Card, ...]]] = {}
        self._logged_at: dict[object, float] = {}  # by GPU and XID, or by failing check
        self._summarized_at = now

    def note(self, snapshot: Snapshot, summary_interval: float) -> None:
        before, self._before = self._before, snapshot
        self._note_driver(snapshot, before)
        self._note_xids(snapshot)
        self._note_watches(snapshot)
        self._note_findings(snapshot)
        self._note_failures(snapshot)
        self._note_jobs(snapshot, before)
        for mismatch in snapshot.frame.allocation.mismatches:
            if mismatch not in before.frame.allocation.mismatches:
                self._log.warning("attribution mismatch", problem=mismatch.text)
        if 0 < summary_interval <= snapshot.frame.time - self._summarized_at:
            self._summarized_at = snapshot.frame.time
            states = snapshot.verdict.states
            self._log.info(
                "summary",
                gpus=Counter(states.get(gpu.card.key, "unknown") for gpu in snapshot.frame.gpus),
                jobs=sum(usage.end is None for usage in snapshot.usage),
                findings=len(snapshot.verdict.findings),
                unchecked=sorted({one.reason for one in snapshot.verdict.unchecked}),
            )

    def take_over(self, snapshot: Snapshot) -> None:
        """The daemon before us has logged the jobs that ended in its time."""
        self._before = self._before._replace(usage=snapshot.usage)

    def _is_due(self, key: object, now: float, quiet_seconds: float) -> bool:
        if due := key not in self._logged_at or now - self._logged_at[key] >= quiet_seconds:
            self._logged_at[key] = now
        return due

    def _note_driver(self, snapshot: Snapshot, before: Snapshot) -> None:
        driver, paused = snapshot.driver, snapshot.paused_until is not None
        if paused != (before.paused_until is not None):
            self._log.info("paused" if paused else "resumed")
        if driver.problem and driver.problem != before.driver.problem:
            self._log.error("NVML is down; retrying", problem=driver.problem)
        if driver.up and not before.driver.up:
            self._log.info("NVML is up", driver_version=driver.version, source=snapshot.source)

    def _note_xids(self, snapshot: Snapshot) -> None:
        now = snapshot.frame.time
        for gpu in snapshot.frame.gpus:
            for code, _ in gpu.xids:
                if self._is_due((gpu.card.key, code), now, XID_QUIET_SECONDS):
                    xid = explain(code)
                    self._log.warning(
                        "XID",
                        xid=code,
                        gpu=gpu.card.index,
                        uuid=gpu.card.uuid,
                        job_ids=[job.id for job in snapshot.frame.allocation.holders(gpu.card.key)],
                        origin=xid.origin,
                        meaning=xid.meaning,
                        advice=xid_step(code, [gpu.card]),
                    )

    def _note_watches(self, snapshot: Snapshot) -> None:
        """Once, and again for other GPUs or after a quiet minute."""
        now = snapshot.frame.time
        for one in snapshot.verdict.unchecked:
            if one.reason in ("xids_unwatched", "no_xid_events", "xid_gap"):
                seen, gpus = self._watches_logged.get(one.reason, (now, ()))
                self._watches_logged[one.reason] = now, one.gpus
                if now - seen >= XID_QUIET_SECONDS or not set(one.gpus) <= set(gpus):
                    indexes = [card.index for card in one.gpus]
                    self._log.warning("XIDs may be missed", gpus=indexes, problem=sentence(one))

    def _note_findings(self, snapshot: Snapshot) -> None:
        node, offset = snapshot.node, snapshot.clock_offset
        active = {
            (one.kind, one.job_id, one.raised, one.suspects, getattr(one.evidence, "port", "")): one
            for one in snapshot.verdict.findings
        }
        before, self._findings = self._findings, {}
        for key, finding in active.items():
            causes: set[object] = {(one.gpu, one.cause) for one in finding.processes if one.cause}
            causes |= {one.port for one in finding.ports}
            causes |= {finding.cause} if finding.kind == "network_fault" else set()
            if key not in before:
                self._log.warning("finding raised", **finding_json(finding, node, offset))
            elif causes - before[key]:
                self._log.warning("finding explained", **finding_json(finding, node, offset))
            self._findings[key] = before.get(key, set()) | causes
        for finding in snapshot.verdict.ended:
            self._log.info("finding ended", **finding_json(finding, node, offset))

    def _note_failures(self, snapshot: Snapshot) -> None:
        now = snapshot.frame.time
        for name, error in snapshot.failing_checks().items():
            if self._is_due(name, now, FAILURE_QUIET_SECONDS):
                times = snapshot.verdict.failures.get(name)
                self._log.error("check failed", check=name, error=error, times=times)

    def _note_jobs(self, snapshot: Snapshot, before: Snapshot) -> None:
        logged = {(u.job.id, u.start) for u in before.usage if u.end is not None}
        for usage in snapshot.usage:
            if usage.end is not None and (usage.job.id, usage.start) not in logged:
                self._log.info(
                    "job finished",
                    job_id=usage.job.id,
                    user=usage.job.user,
                    account=usage.job.account,
                    gpus=len(usage.job.holds),
                    **{name: round(n, 1) for name, n in usage.figures().items() if n is not None},
                    findings=[finding.kind for finding in usage.findings],
                )
