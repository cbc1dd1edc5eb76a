"""The latest snapshot, as the HTTP server, the socket and the textfile see it."""

import functools
import json
import os
from collections.abc import Callable, Iterator
from typing import Literal

from gpumond.daemon.config import Config
from gpumond.export.exposition import Exposition, Family
from gpumond.export.metrics.catalogue import families
from gpumond.export.names import ALL_NAMES, CACHED_VIEWS, NO_NAMES, View, narrowed, visible
from gpumond.export.status import status
from gpumond.jobs.scheduler import shared_secret
from gpumond.model.finding import Unchecked, Verdict
from gpumond.model.gpu import Gpu
from gpumond.model.snapshot import Snapshot

OVERDUE_SECONDS = 15.0  # the loop ticks at least every 2 s, whatever the intervals


Format = Literal["text", "openmetrics", "json"]


class _Cache:
    """What has been written for one view: the texts of one snapshot."""

    def __init__(self) -> None:
        self.exposition = Exposition()
        self.latest: tuple[Snapshot | None, dict[Format, bytes]] = None, {}


class SnapshotStore:
    def __init__(self, snapshot: Snapshot, config: Config, clock: Callable[[], float]) -> None:
        self.snapshot, self.config, self._clock = snapshot, config, clock
        self._overdue: tuple[Snapshot, Snapshot] | None = None  # with and without its readings
        self._cache = functools.lru_cache(CACHED_VIEWS)(lambda view: _Cache())
        self._secret = shared_secret(config.jobs) or os.urandom(16)

    def alive(self) -> bool:
        return self._clock() - self.snapshot.frame.time < OVERDUE_SECONDS

    def ready(self) -> bool:
        return any(gpu.read_at is not None for gpu in self.current().frame.gpus)

    def current(self) -> Snapshot:
        if self.alive():
            return self.snapshot
        snapshot, overdue = self.snapshot, self._overdue
        if overdue is None or overdue[0] is not snapshot:
            overdue = self._overdue = snapshot, _without_readings(snapshot)
        return overdue[1]

    def metrics(self, openmetrics: bool, view: View = ALL_NAMES) -> bytes:
        return self._text("openmetrics" if openmetrics else "text", self._exported(view))

    def http_status(self, view: View) -> bytes:
        return self._text("json", self._exported(view))

    def local_status(self, view: View) -> bytes:
        """For commands, which `hide-users` does not concern."""
        return self._text("json", view)

    def _exported(self, view: View) -> View:
        return NO_NAMES if self.config.metrics.hide_users else view

    def _text(self, format: Format, view: View) -> bytes:
        """Built once for each snapshot, so that one user's many requests do not delay another's."""
        snapshot = self.current()
        cache = self._cache(view := narrowed(view, snapshot))
        written_of, texts = cache.latest
        if written_of is not snapshot:
            cache.latest = snapshot, (texts := {})
        if format not in texts:
            shown = visible(snapshot, view, self._secret)
            if format == "json":
                texts[format] = json.dumps(status(shown), separators=(",", ":")).encode()
            else:
                openmetrics = format == "openmetrics"
                texts[format] = cache.exposition.render(self._families(shown), openmetrics)
        return texts[format]

    def _families(self, snapshot: Snapshot) -> Iterator[Family]:
        yield from families(snapshot, self.config.metrics)
        if self.config.compat:
            from gpumond.export import compat

            if "dcgm" in self.config.compat:
                yield from compat.dcgm(snapshot)
            if "jobstats" in self.config.compat:
                yield from compat.jobstats(snapshot)


def _without_readings(snapshot: Snapshot) -> Snapshot:
    gpus = tuple(Gpu(gpu.card) for gpu in snapshot.frame.gpus)
    last, unread = snapshot.verdict, (Unchecked("loop_stuck"),)
    return snapshot._replace(
        frame=snapshot.frame._replace(gpus=gpus),
        driver=snapshot.driver._replace(up=False, problem="gpumond's poll loop is stuck"),
        ports=(),
        verdict=Verdict(totals=last.totals, unchecked=unread, failures=last.failures),
        usage=tuple(u if u.end else u._replace(unchecked=unread) for u in snapshot.usage),
    )
