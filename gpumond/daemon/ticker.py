"""Schedules the poll with APScheduler, unaffected by steps of the wall clock."""

import time
from collections.abc import Callable
from datetime import datetime, timedelta, timezone

from apscheduler.executors.debug import DebugExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger


class MonotonicTrigger(BaseTrigger):  # type: ignore[misc]
    """On a monotonic grid. After a step forward, an interval trigger would count every run that
    it had missed, which for a clock set from 1970 is millions."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._origin = seconds, time.monotonic()

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        wait = self.seconds - (time.monotonic() - self._origin) % self.seconds
        # Woken a moment early, we would otherwise run twice for one point of the grid.
        return now + timedelta(seconds=wait if wait > self.seconds / 10 else wait + self.seconds)


class Ticker:
    def __init__(self, tick: Callable[[], None], seconds: float) -> None:
        self.trigger = MonotonicTrigger(seconds)
        # The poll runs in the scheduler's own thread: a pool would be waited for at exit.
        self._scheduler = BackgroundScheduler(
            timezone=timezone.utc, executors={"default": DebugExecutor()}
        )
        self._job = self._scheduler.add_job(
            tick, self.trigger, misfire_grace_time=None, next_run_time=datetime.now(timezone.utc)
        )

    def start(self) -> None:
        self._scheduler.start()

    def tick_now(self) -> None:
        """Also needed when the wall clock steps back, or the scheduler would sleep that long."""
        self._job.modify(next_run_time=datetime.now(timezone.utc))
