"""Keeps the node marked for as long as it has a fault that would drain it."""

import json
import math
import time
from typing import NoReturn

from structlog.typing import FilteringBoundLogger

from gpumond.daemon.store import SnapshotStore
from gpumond.export.names import NO_NAMES
from gpumond.export.status_schema import StatusJson
from gpumond.health.check import context_of, still_training, why_drain
from gpumond.health.problems import Level, problems
from gpumond.jobs.scheduler import mark_node
from gpumond.model.errors import UserError

LOOK_SECONDS = 10.0
WELL_SECONDS = 30.0  # before the mark comes off, since a new daemon needs some polls to see a fault
REPEAT_SECONDS = 300.0  # in case another has taken the mark off


class Marker:
    def __init__(self, store: SnapshotStore, log: FilteringBoundLogger) -> None:
        self._store, self._log = store, log
        self._well_since = math.inf
        self._marked, self._marked_at = "", -math.inf
        self._problem = ""

    def run(self) -> NoReturn:
        """In a thread of its own, since the scheduler may be slow to answer."""
        while True:
            time.sleep(LOOK_SECONDS)
            try:
                self.look(time.monotonic())
            except Exception:
                self._log.exception("marking the node failed")

    def look(self, now: float) -> None:
        config = self._store.config
        status: StatusJson = json.loads(self._store.local_status(NO_NAMES))  # many may read a mark
        found = problems(status, context_of(status, config, config.kubernetes.drain_on))
        fault, reason = why_drain(found)
        # A fault that cannot be seen just now has not been cleared.
        in_doubt = (
            any(one.level in (Level.CRITICAL, Level.UNKNOWN) for one in found)
            or still_training(status)
            or status["state_lost"]
            or status["source"] != "nvml"
        )
        self._well_since = math.inf if reason or in_doubt else min(self._well_since, now)
        if not reason and now - self._well_since < WELL_SECONDS:
            return
        if fault == self._marked and now - self._marked_at < REPEAT_SECONDS:
            return
        try:
            changed = mark_node(config.jobs, fault, reason)
        except UserError as error:
            if str(error) != self._problem:
                self._log.error("cannot mark the node", problem=str(error))
            self._problem, self._marked_at = str(error), -math.inf
            return
        self._marked, self._marked_at, self._problem = fault, now, ""
        if changed and fault:
            self._log.warning("marked the node as faulty", reason=reason)
        elif changed:
            self._log.info("marked the node as well")
