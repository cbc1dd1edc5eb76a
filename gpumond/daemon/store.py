"""The latest snapshot, as the HTTP server, the socket and the textfile see it."""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

from gpumond.daemon.config import Config
from gpumond.export.exposition import Exposition
from gpumond.export.family import Family
from gpumond.export.metrics.catalogue import families
from gpumond.export.names import ALL_NAMES, CACHED_VIEWS, NO_NAMES, View, narrowed, visible
from gpumond.export.status import status
from gpumond.model.finding import Unchecked, Verdict
from gpumond.model.gpu import Gpu
from gpumond.model.snapshot import Snapshot

OVERDUE_SECONDS = 15.0  # the loop ticks at least every 2 s, whatever the intervals


class _Cache:
    """What has been written for one view, each text with the snapshot that it is of."""

    def __init__(self) -> None:
        self.exposition = Exposition()
        self.metrics: dict[bool, tuple[Snapshot, bytes]] = {}  # by whether it is OpenMetrics
        self.status: tuple[Snapshot, bytes] | None = None


class SnapshotStore:
    def __init__(self, snapshot: Snapshot, config: Config, clock: Callable[[], float]) -> None:
        self.snapshot, self.config, self._clock = snapshot, config, clock
        self._cache = functools.lru_cache(CACHED_VIEWS)(lambda view: _Cache())

    def alive(self) -> bool:
        return self._clock() - self.snapshot.frame.time < OVERDUE_SECONDS

    def ready(self) -> bool:
        return any(gpu.read_at is not None for gpu in self.current().frame.gpus)

    def current(self) -> Snapshot:
        return self.snapshot if self.alive() else _without_readings(self.snapshot)

    def status(self, view: View = ALL_NAMES) -> dict[str, Any]:
        snapshot = self.current()
        return dict(status(visible(snapshot, self._exported(view, snapshot))))

    def local_status(self, view: View) -> bytes:
        """For commands, which `hide-users` does not concern. It is built once for each snapshot,
        so that one user's many requests do not delay another's."""
        snapshot = self.current()
        cache = self._cache(view := narrowed(view, snapshot))
        if cache.status is None or cache.status[0] is not snapshot:
            cache.status = snapshot, json.dumps(status(visible(snapshot, view))).encode()
        return cache.status[1]

    def metrics(self, openmetrics: bool, view: View = ALL_NAMES) -> bytes:
        snapshot = self.current()
        cache = self._cache(view := self._exported(view, snapshot))
        rendered = cache.metrics.get(openmetrics)
        if rendered is None or rendered[0] is not snapshot:
            text = cache.exposition.render(self._families(visible(snapshot, view)), openmetrics)
            rendered = cache.metrics[openmetrics] = snapshot, text
        return rendered[1]

    def _families(self, snapshot: Snapshot) -> Iterator[Family]:
        yield from families(snapshot, self.config.metrics)
        if "dcgm" in self.config.compat:
            from gpumond.export import dcgm

            yield from dcgm.families(snapshot)
        if "jobstats" in self.config.compat:
            from gpumond.export import jobstats

            yield from jobstats.families(snapshot)

    def _exported(self, view: View, snapshot: Snapshot) -> View:
        return NO_NAMES if self.config.metrics.hide_users else narrowed(view, snapshot)


def _without_readings(snapshot: Snapshot) -> Snapshot:
    gpus = tuple(Gpu(gpu.card) for gpu in snapshot.frame.gpus)
    last, unread = snapshot.verdict, (Unchecked("loop_stuck"),)
    return snapshot._replace(
        frame=snapshot.frame._replace(gpus=gpus),
        driver=snapshot.driver._replace(up=False, problem="gpumond's poll loop is stuck"),
        verdict=Verdict(totals=last.totals, unchecked=unread, failures=last.failures),
        usage=tuple(u if u.end else u._replace(unchecked=unread) for u in snapshot.usage),
    )
