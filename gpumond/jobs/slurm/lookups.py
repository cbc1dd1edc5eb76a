"""Looks each new job up once, on a background thread, with a rate limit and back-off."""

import math
import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from gpumond.jobs.settings import SlurmSettings
from gpumond.jobs.slurm.config import SlurmConfig
from gpumond.jobs.slurm.controller import Controller, NoAnswer, UnknownJob
from gpumond.jobs.slurm.scontrol import JobRecord
from gpumond.model.job import RunKey

BURST, PER_SECOND = 30, 1.0
MAX_TRIES = 3  # for a reply without the job; no reply at all is retried with back-off
RETRY_SECONDS, MAX_BACK_OFF_SECONDS = 4.0, 120.0
MUTE_SECONDS = 86400.0  # no lookups for this long once PrivateData has hidden a job


@dataclass
class _Request:
    due: float
    urgent: bool = False
    tries: int = 0


class Lookups:
    def __init__(self, settings: SlurmSettings) -> None:
        self._settings, self._controller = settings, Controller(SlurmConfig())
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._pending: dict[RunKey, _Request] = {}
        self._tokens, self._refilled_at = float(BURST), time.monotonic()
        self._back_off_until, self.failures = 0.0, 0
        self._muted_until = -math.inf
        self._sees_other_users = os.getuid() == 0  # as for root and Slurm's operators
        self._squeue_due = _jittered(settings.jitter) if settings.sweep_interval else math.inf
        self.answers: dict[RunKey, JobRecord | None] = {}  # None if Slurm gave no record
        self._swept: frozenset[str] = frozenset()
        self._swept_until = -math.inf

    def swept(self) -> frozenset[str] | None:
        """The jobs that squeue lists here, or None if it has not answered lately."""
        return self._swept if time.monotonic() < self._swept_until else None

    def want(self, config: SlurmConfig, jobs: Mapping[RunKey, bool], keep: set[RunKey]) -> None:
        """`jobs` maps each job to whether it is urgent. Answers not in `keep` are dropped."""
        with self._changed:
            self._controller.config = config
            self.answers = {key: self.answers[key] for key in self.answers.keys() & keep}
            before, self._pending = self._pending, {}
            for key in jobs.keys() - self.answers.keys():
                request = before.get(key) or _Request(_jittered(self._settings.jitter))
                request.urgent, self._pending[key] = jobs[key], request
            if self._pending.keys() - before.keys():
                self._changed.notify()
            if not self._thread and (self._pending or self._settings.sweep_interval):
                self._thread = threading.Thread(target=self._work, name="slurm", daemon=True)
                self._thread.start()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._controller.interrupt()

    def _work(self) -> None:
        while task := self._next_task():
            try:
                task()
            except NoAnswer:
                pause = min(MAX_BACK_OFF_SECONDS, RETRY_SECONDS * 2 ** min(self.failures, 16))
                self._back_off_until = _jittered(pause, pause / 2)
                self.failures += 1
            else:
                self.failures = 0

    def _next_task(self) -> Callable[[], None] | None:
        """Blocks until a lookup or squeue is due. None once it is time to stop."""
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                self._tokens = min(BURST, self._tokens + (now - self._refilled_at) * PER_SECOND)
                self._refilled_at = now
                if now < self._muted_until:
                    self.answers = self.answers | dict.fromkeys(self._pending)
                    self._pending = {}
                first = min([self._squeue_due, *(q.due for q in self._pending.values())])
                wait = max(first - now, self._back_off_until - now, (1 - self._tokens) / PER_SECOND)
                if wait <= 0:
                    self._tokens -= 1
                    due = [pair for pair in self._pending.items() if pair[1].due <= now]
                    due.sort(key=lambda pair: (not pair[1].urgent, pair[1].due))
                    return partial(self._look_up, *due[0]) if due else self._run_squeue
                self._changed.wait(None if wait == math.inf else wait)
        return None

    def _look_up(self, key: RunKey, request: _Request) -> None:
        request.due = _jittered(2 * RETRY_SECONDS, RETRY_SECONDS)
        try:
            record = self._controller.job(key[0])
            request.tries += 1
        except UnknownJob:
            record, request.tries = None, MAX_TRIES
            if self._controller.config.hides_jobs and not self._sees_other_users:
                self._muted_until = time.monotonic() + MUTE_SECONDS
        if record and record.owner and record.owner.uid != os.getuid():
            self._sees_other_users = True
        if record or request.tries >= MAX_TRIES:
            with self._changed:
                self.answers = self.answers | {key: record}
                self._pending.pop(key, None)

    def _run_squeue(self) -> None:
        interval = self._settings.sweep_interval
        self._squeue_due = _jittered(1.2 * interval, 0.8 * interval)
        self._swept = self._controller.jobs_here()
        self._swept_until = time.monotonic() + 3 * interval


def _jittered(most: float, least: float = 0) -> float:
    return time.monotonic() + random.uniform(least, most)
