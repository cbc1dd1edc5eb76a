"""Asks about each new job once, on a thread of its own, as gently as a shared controller needs."""

import math
import os
import random
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpumond.jobs.slurm.config import SlurmConfig
from gpumond.jobs.slurm.controller import Controller, NoAnswer, UnknownJob
from gpumond.jobs.slurm.scontrol import Record
from gpumond.jobs.slurm.settings import SlurmSettings

BURST, PER_SECOND = 30, 1.0
MAX_TRIES = 3  # of a controller that answers; one that does not is retried with back-off
RETRY_SECONDS, MAX_BACK_OFF_SECONDS = 4.0, 120.0
MUTE_SECONDS = 86400.0

Key = tuple[str, str]  # a job's id and its run


class SqueueResult(NamedTuple):
    job_ids: frozenset[str] = frozenset()
    expires: float = -math.inf  # by time.monotonic


@dataclass
class _Question:
    due: float
    urgent: bool = False
    tries: int = 0


class Lookups:
    def __init__(self, settings: SlurmSettings) -> None:
        self._settings, self._site, self._controller = settings, SlurmConfig(), Controller()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._questions: dict[Key, _Question] = {}
        self._tokens, self._counted = float(BURST), time.monotonic()
        self._quiet_until, self._failures = 0.0, 0
        self._muted_until = -math.inf
        self._others_shown = os.getuid() == 0  # as they are to root and to Slurm's operators
        self._sweep_due = self._after(settings.jitter) if settings.sweep_interval else math.inf
        self.answers: dict[Key, Record | None] = {}  # None where Slurm will not say
        self.sweep = SqueueResult()

    @property
    def failing(self) -> bool:
        return bool(self._failures)

    def want(self, site: SlurmConfig, jobs: Mapping[Key, bool], keep: set[Key]) -> None:
        """`jobs` says of each whether it goes first. Answers outside `keep` are forgotten."""
        with self._changed:
            self._site = site
            self.answers = {key: self.answers[key] for key in self.answers.keys() & keep}
            asked = self._questions
            self._questions = {}
            for key in jobs.keys() - self.answers.keys():
                self._questions[key] = asked.get(key) or _Question(
                    self._after(self._settings.jitter)
                )
                self._questions[key].urgent = jobs[key]
            if self._questions.keys() - asked.keys():
                self._changed.notify()
            if not self._thread and (self._questions or self._settings.sweep_interval):
                self._thread = threading.Thread(target=self._serve, name="slurm", daemon=True)
                self._thread.start()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._controller.interrupt()

    @staticmethod
    def _after(most: float, least: float = 0) -> float:
        return time.monotonic() + random.uniform(least, most)

    def _serve(self) -> None:
        while turn := self._next_turn():
            try:
                if turn is True:
                    self._sweep()
                else:
                    self._ask(*turn)
            except NoAnswer:
                pause = min(MAX_BACK_OFF_SECONDS, RETRY_SECONDS * 2 ** min(self._failures, 16))
                self._quiet_until = self._after(pause, pause / 2)
                self._failures += 1
            else:
                self._failures = 0

    def _next_turn(self) -> tuple[Key, _Question] | bool:
        """Waits for a question that is due, or for True to sweep, or for False to stop."""
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                self._tokens = min(BURST, self._tokens + (now - self._counted) * PER_SECOND)
                self._counted = now
                if now < self._muted_until:
                    self.answers = self.answers | dict.fromkeys(self._questions)
                    self._questions = {}
                first = min([self._sweep_due, *(q.due for q in self._questions.values())])
                wait = max(first - now, self._quiet_until - now, (1 - self._tokens) / PER_SECOND)
                if wait <= 0:
                    self._tokens -= 1
                    due = [pair for pair in self._questions.items() if pair[1].due <= now]
                    return min(due, key=lambda p: (not p[1].urgent, p[1].due)) if due else True
                self._changed.wait(None if wait == math.inf else wait)
        return False

    def _ask(self, key: Key, question: _Question) -> None:
        question.due = self._after(2 * RETRY_SECONDS, RETRY_SECONDS)
        try:
            record = self._controller.job(self._site, key[0])
            question.tries += 1
        except UnknownJob:
            record, question.tries = None, MAX_TRIES
            if self._site.hides_jobs and not self._others_shown:
                self._muted_until = time.monotonic() + MUTE_SECONDS
        if record and record.person and record.person.uid != os.getuid():
            self._others_shown = True
        if record or question.tries >= MAX_TRIES:
            with self._changed:
                self.answers = self.answers | {key: record}
                self._questions.pop(key, None)

    def _sweep(self) -> None:
        interval = self._settings.sweep_interval
        self._sweep_due = self._after(1.2 * interval, 0.8 * interval)
        self.sweep = SqueueResult(
            self._controller.jobs_here(self._site), time.monotonic() + 3 * interval
        )
