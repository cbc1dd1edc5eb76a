"""The running daemon: threads, signals, commands, reload and shutdown."""

import dataclasses
import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime, timedelta, timezone

from apscheduler.executors.debug import DebugExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger
from structlog.typing import FilteringBoundLogger

from gpumond import __version__
from gpumond.daemon import state_dir
from gpumond.daemon.access import Access
from gpumond.daemon.config import Config
from gpumond.daemon.control import AlreadyRunning, Control
from gpumond.daemon.journal import Journal
from gpumond.daemon.kept import State
from gpumond.daemon.outputs import HangSignal, Textfile, notify
from gpumond.daemon.pacing import tick_seconds
from gpumond.daemon.pipeline import Pipeline
from gpumond.daemon.state_file import POLL_WAIT_SECONDS, StateFile
from gpumond.daemon.store import SnapshotStore
from gpumond.export.server import Server
from gpumond.jobs.scheduler import own_job
from gpumond.model.errors import UserError
from gpumond.model.snapshot import Json

DEFAULT_ADDRESS = "127.0.0.1:9466"
ANY_FREE_PORT = "127.0.0.1:0"
WATCH_SECONDS = 3.0
LONGEST_PAUSE = 86400
SAVE_SECONDS = 1.0  # for which a command or a stop waits for the state file
_NEED_A_RESTART = "state_dir", "demo", "node_name", "web"


class MonotonicTrigger(BaseTrigger):  # type: ignore[misc]
    """Polls on a monotonic grid. After a step of the wall clock, an interval trigger would count
    every run that it had missed, which for a clock set from 1970 is millions."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._origin = seconds, time.monotonic()

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        wait = self.seconds - (time.monotonic() - self._origin) % self.seconds
        # Woken a moment early, we would otherwise run twice for one point of the grid.
        return now + timedelta(seconds=wait if wait > self.seconds / 10 else wait + self.seconds)


class Service:
    def __init__(self, load_config: Callable[[], Config], log: FilteringBoundLogger) -> None:
        self._load_config, self._log = load_config, log
        self._signals, self._signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._signal_writer, warn_on_full_buffer=False)
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
            signal.signal(number, lambda *_: None)  # `_watch` reads it from the pipe
        config = load_config()
        self._lock = threading.Lock()  # guards the pipeline
        self._pipeline = Pipeline(config)
        self.store = SnapshotStore(self._pipeline.snapshot(), config, self._pipeline.clock)
        self._journal = Journal(log, self._pipeline.clock())
        self._access = Access(lambda: self.store.config, log)
        self._textfile = Textfile(self.store, self._access.in_textfile, log)
        self._trigger = MonotonicTrigger(tick_seconds(config.interval))
        # The poll runs in the scheduler's own thread: a pool would be waited for at exit.
        executors = {"default": DebugExecutor()}
        self._scheduler = BackgroundScheduler(timezone=timezone.utc, executors=executors)
        self._polling = self._scheduler.add_job(self._tick, self._trigger, misfire_grace_time=None)
        self._failed_at = -math.inf
        self._state_file: StateFile | None = None
        self._hang_signal: HangSignal | None = None
        self._reload_problem: str | None = None
        self._server: Server | None = None

    def run(self) -> None:
        config = self.store.config
        job = None if config.demo else own_job(config.jobs)
        with ExitStack() as stack:
            stack.callback(self._textfile.remove)  # last, when no tick can write it again
            stack.callback(self._close_pipeline)
            address = config.web.listen_address or (ANY_FREE_PORT if job else DEFAULT_ADDRESS)
            web, view_of = config.web, self._access.over_http
            server = Server(address, web.config_file, self.store, view_of, web.open_probes)
            self._server = server
            stack.callback(server.close)
            if control := self._open_control(job):
                stack.callback(control.close)
            self._restore(control, job)
            stack.callback(self._save_at_exit)
            if control:
                control.start()
            self._log.info(
                "listening",
                address=server.address,
                url=server.url,
                version=__version__,
                source=self.store.snapshot.source,
                job_id=job,
            )
            self._tick_now()
            self._scheduler.start()
            server.start()
            notify("READY=1")
            self._watch()
            notify("STOPPING=1")
            self._log.info("stopping")

    def _answer(self, request: list[str], uid: int) -> Json | bytes:
        match request:
            case ["status"]:
                return self.store.local_status(self._access.of_user(uid))
            case ["access"]:
                return self._access.describe(bool(self._server and self._server.authenticates()))
            case ["pause", seconds] if seconds.isdecimal() and 0 < int(seconds) <= LONGEST_PAUSE:
                with self._lock:
                    released = self._pipeline.pause(int(seconds))
                    self._publish()
                    self._save()
                return {"released": released}
            case ["resume"]:
                with self._lock:
                    self._pipeline.resume()
                    self._publish()
                    self._save()
                self._tick_now()
                return {}
            case ["clear", gpu]:
                with self._lock:
                    outcome = self._pipeline.clear(gpu)
                    self._log.info("cleared", **outcome)
                    self._publish()
                    return outcome | {"saved": self._save()}
        raise UserError("the daemon does not know this request")

    def _restore(self, control: Control | None, job: str | None) -> None:
        """The folder's lock guards its state file. A job's own folder ends with the job."""
        config = self.store.config
        if config.demo:
            return
        if control and (config.state_dir or not job):
            self._state_file = StateFile(control.folder, self._pipeline.clock, self._log)
            self._hang_signal = HangSignal(control.folder)
        self._pipeline.restore(self._state_file.load() if self._state_file else State())
        self.store.snapshot = self._pipeline.snapshot()
        self._journal.take_over(self.store.snapshot)

    def _save(self, wait: float = SAVE_SECONDS) -> bool:
        return not self._state_file or self._state_file.save(self._pipeline.state(), wait)

    def _save_at_exit(self) -> None:
        """Before the folder's lock is given up, after which nothing may be written."""
        if self._lock.acquire(timeout=SAVE_SECONDS):
            self._save()
            self._lock.release()
        self._state_file = None

    def _open_control(self, job: str | None) -> Control | None:
        config = self.store.config
        try:
            folder = config.state_dir or state_dir.for_daemon(job, bool(config.demo))
            return Control(folder, self._answer)
        except AlreadyRunning as error:
            if config.state_dir:
                raise
            self._log.warning("commands will not reach this daemon", problem=str(error))
            return None

    def _watch(self) -> None:
        """Returns when it is time to stop."""
        offset = self._pipeline.clock.offset()
        while True:
            if select.select([self._signals], [], [], WATCH_SECONDS)[0]:
                if set(os.read(self._signals, 256)) - {signal.SIGHUP}:
                    return
                self._reload()
            if self.store.alive():
                notify("WATCHDOG=1")
            if (step := self._pipeline.clock.offset() - offset) and not self._lock.locked():
                offset += step
                self._tick_now()

    def _tick_now(self) -> None:
        """Also needed when the wall clock steps back, or the scheduler would sleep that long."""
        self._polling.modify(next_run_time=datetime.now(timezone.utc))

    def _tick(self) -> None:
        try:
            with self._lock:
                self._pipeline.poll()
                self._publish()
        except Exception:
            # If it goes on, the readings go stale and the watchdog restarts us.
            if time.monotonic() - self._failed_at > 60:
                self._failed_at = time.monotonic()
                self._log.exception("the poll failed")

    def _publish(self) -> None:
        snapshot = self._pipeline.snapshot()._replace(reload_problem=self._reload_problem)
        self._save(POLL_WAIT_SECONDS)  # first, so that no counter that was seen can fall back
        unsaved = self._state_file.problem if self._state_file else None
        if (private := snapshot.frame.allocation.private) is not None:
            self._access.jobs_are_private = private
        self.store.snapshot = snapshot = snapshot._replace(state_problem=unsaved)
        self._journal.note(snapshot, self.store.config.summary_interval)
        if self._hang_signal:
            self._hang_signal.note(snapshot)
        self._textfile.update()
        allocation = snapshot.frame.allocation
        if allocation.own_job and all(job.id != allocation.own_job for job in allocation.jobs):
            self._log.info("our job has ended", job_id=allocation.own_job)
            os.write(self._signal_writer, bytes([signal.SIGTERM]))

    def _reload(self) -> None:
        notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            self._apply(self._load_config())
            self._reload_problem = None
        except UserError as error:
            self._reload_problem = str(error)
            self._log.error("kept the old configuration", problem=str(error))
        if not self._lock.locked():
            self._tick_now()  # publishes the outcome
        notify("READY=1")

    def _apply(self, new: Config) -> None:
        old = self.store.config
        kept = {name: getattr(old, name) for name in _NEED_A_RESTART}
        kept["web"] = dataclasses.replace(old.web, trusted_clients=new.web.trusted_clients)
        if changed := [name for name, value in kept.items() if getattr(new, name) != value]:
            self._log.warning("these settings take a restart", settings=changed)
        new = dataclasses.replace(new, **kept)
        if not self._lock.acquire(timeout=2):
            raise UserError("the poll loop is busy; try again")
        try:
            self._pipeline.reconfigure(new)
            self.store.config, self._trigger.seconds = new, tick_seconds(new.interval)
        finally:
            self._lock.release()
        self._access.reloaded()
        self._log.info("configuration reloaded")

    def _close_pipeline(self) -> None:
        # Never released, so that no tick follows. If a poll holds it, the child dies with us.
        if self._lock.acquire(timeout=1.5):
            self._pipeline.close()
