"""The latest snapshot, as the HTTP server, the socket and the textfile see it."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gpumond.daemon.config import Config
from gpumond.export.exposition import Exposition
from gpumond.export.family import Family
from gpumond.export.metrics.catalogue import families
from gpumond.export.status import status
from gpumond.model.finding import Unchecked, Verdict
from gpumond.model.gpu import Gpu
from gpumond.model.job import Job, Usage
from gpumond.model.snapshot import Snapshot

Judged = TypeVar("Judged", Verdict, Usage)

OVERDUE_SECONDS = 15.0  # the loop ticks at least every 2 s, whatever the intervals


class SnapshotStore:
    def __init__(self, snapshot: Snapshot, config: Config, clock: Callable[[], float]) -> None:
        self.snapshot, self.config, self._clock = snapshot, config, clock
        self._exposition = Exposition()
        self._rendered: dict[bool, tuple[Snapshot, bytes]] = {}

    def alive(self) -> bool:
        return self._clock() - self.snapshot.frame.time < OVERDUE_SECONDS

    def ready(self) -> bool:
        return any(gpu.read_at is not None for gpu in self.current().frame.gpus)

    def current(self) -> Snapshot:
        return self.snapshot if self.alive() else _without_readings(self.snapshot)

    def status(self) -> dict[str, Any]:
        return status(self._public(self.current()))

    def metrics(self, openmetrics: bool) -> bytes:
        snapshot = self.current()
        rendered = self._rendered.get(openmetrics)
        if rendered is None or rendered[0] is not snapshot:
            text = self._exposition.render(self._families(self._public(snapshot)), openmetrics)
            rendered = self._rendered[openmetrics] = snapshot, text
        return rendered[1]

    def _families(self, snapshot: Snapshot) -> Iterator[Family]:
        yield from families(snapshot, self.config.metrics)
        if "dcgm" in self.config.compat:
            from gpumond.export import dcgm

            yield from dcgm.families(snapshot)
        if "jobstats" in self.config.compat:
            from gpumond.export import jobstats

            yield from jobstats.families(snapshot)

    def _public(self, snapshot: Snapshot) -> Snapshot:
        return _without_names(snapshot) if self.config.metrics.hide_users else snapshot


def _without_readings(snapshot: Snapshot) -> Snapshot:
    gpus = tuple(Gpu(gpu.card) for gpu in snapshot.frame.gpus)
    last, unread = snapshot.verdict, (Unchecked("loop_stuck"),)
    return snapshot._replace(
        frame=snapshot.frame._replace(gpus=gpus),
        driver=snapshot.driver._replace(up=False, problem="gpumond's poll loop is stuck"),
        verdict=Verdict(totals=last.totals, unchecked=unread, failures=last.failures),
        usage=tuple(u if u.end else u._replace(unchecked=unread) for u in snapshot.usage),
    )


def _without_names(snapshot: Snapshot) -> Snapshot:
    def anonymous(job: Job) -> Job:
        return job._replace(user="", account="", uid=None)

    def redacted(judged: Judged) -> Judged:
        # After a failed check's name comes its error, which may quote anything.
        unchecked = (one._replace(detail=one.detail.partition(": ")[0]) for one in judged.unchecked)
        findings = (finding.anonymous() for finding in judged.findings)
        return judged._replace(findings=tuple(findings), unchecked=tuple(unchecked))

    allocation = snapshot.frame.allocation
    allocation = allocation._replace(
        jobs=tuple(map(anonymous, allocation.jobs)),
        owners={pid: owner._replace(name="", user="") for pid, owner in allocation.owners.items()},
    )
    return snapshot._replace(
        frame=snapshot.frame._replace(allocation=allocation),
        verdict=redacted(snapshot.verdict),
        faults_before_pause=tuple(one.anonymous() for one in snapshot.faults_before_pause),
        usage=tuple(redacted(usage)._replace(job=anonymous(usage.job)) for usage in snapshot.usage),
    )
