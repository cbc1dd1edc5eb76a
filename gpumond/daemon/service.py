"""The running daemon: threads, signals, reload and shutdown."""

import dataclasses
import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from structlog.typing import FilteringBoundLogger

from gpumond import __version__
from gpumond.daemon import state_dir
from gpumond.daemon.access import Access
from gpumond.daemon.config import Config
from gpumond.daemon.control import AlreadyRunning, Control
from gpumond.daemon.hang_signal import HangSignal
from gpumond.daemon.journal import Journal
from gpumond.daemon.pacing import tick_seconds
from gpumond.daemon.pipeline import Pipeline
from gpumond.daemon.state import State
from gpumond.daemon.state_file import POLL_WAIT_SECONDS, StateFile
from gpumond.daemon.store import SnapshotStore
from gpumond.daemon.textfile import Textfile
from gpumond.daemon.ticker import Ticker
from gpumond.export.server import Server
from gpumond.jobs.scheduler import own_job
from gpumond.model.errors import UserError
from gpumond.model.snapshot import Json

DEFAULT_ADDRESS = "127.0.0.1:9466"
ANY_FREE_PORT = "127.0.0.1:0"
WATCH_SECONDS = 3.0
SAVE_SECONDS = 1.0  # for which a command or a stop waits for the state file
_NEED_A_RESTART = "state_dir", "demo", "node_name", "web"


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
        self._store = SnapshotStore(self._pipeline.snapshot(), config, self._pipeline.clock)
        self._journal = Journal(log, self._pipeline.clock())
        self._access = Access(lambda: self._store.config, log)
        self._textfile = Textfile(self._store, self._access.in_textfile, log)
        self._ticker = Ticker(self._tick, tick_seconds(config.interval))
        self._failed_at = -math.inf
        self._state_file: StateFile | None = None
        self._hang_signal: HangSignal | None = None
        self._reload_problem: str | None = None
        self._server: Server | None = None

    def run(self) -> None:
        config = self._store.config
        job = None if config.demo else own_job(config.jobs)
        with ExitStack() as stack:
            stack.callback(self._textfile.remove)  # last, when no tick can write it again
            stack.callback(self._close_pipeline)
            address = config.web.listen_address or (ANY_FREE_PORT if job else DEFAULT_ADDRESS)
            server = Server(address, config.web.config_file, self._store, self._access.over_http)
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
                source=self._store.snapshot.source,
                job_id=job,
            )
            self._ticker.start()
            server.start()
            notify("READY=1")
            self._watch()
            notify("STOPPING=1")
            self._log.info("stopping")

    def status_json(self, uid: int) -> bytes:
        return self._store.local_status(self._access.of_user(uid))

    def access(self) -> Json:
        return self._access.describe(bool(self._server and self._server.authenticates()))

    def pause(self, seconds: float) -> bool:
        with self._lock:
            released = self._pipeline.pause(seconds)
            self._publish()
            self._save()
        return released

    def resume(self) -> None:
        with self._lock:
            self._pipeline.resume()
            self._publish()
            self._save()
        self._ticker.tick_now()

    def clear(self, gpu: str) -> Json:
        with self._lock:
            outcome = self._pipeline.clear(gpu)
            self._log.info("cleared", **outcome)
            self._publish()
            return outcome | {"saved": self._save()}

    def _restore(self, control: Control | None, job: str | None) -> None:
        """The folder's lock guards its state file. A job's own folder ends with the job."""
        config = self._store.config
        if config.demo:
            return
        if control and (config.state_dir or not job):
            self._state_file = StateFile(control.folder, self._pipeline.clock, self._log)
            self._hang_signal = HangSignal(control.folder)
        self._pipeline.restore(self._state_file.load() if self._state_file else State())
        self._store.snapshot = self._pipeline.snapshot()
        self._journal.take_over(self._store.snapshot)

    def _save(self, wait: float = SAVE_SECONDS) -> bool:
        return not self._state_file or self._state_file.save(self._pipeline.state(), wait)

    def _save_at_exit(self) -> None:
        """Before the folder's lock is given up, after which nothing may be written."""
        if self._lock.acquire(timeout=SAVE_SECONDS):
            self._save()
            self._lock.release()
        self._state_file = None

    def _open_control(self, job: str | None) -> Control | None:
        config = self._store.config
        try:
            return Control(config.state_dir or state_dir.for_daemon(job, bool(config.demo)), self)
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
            if self._store.alive():
                notify("WATCHDOG=1")
            if (step := self._pipeline.clock.offset() - offset) and not self._lock.locked():
                offset += step
                self._ticker.tick_now()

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
        self._store.snapshot = snapshot = snapshot._replace(state_problem=unsaved)
        self._journal.note(snapshot, self._store.config.summary_interval)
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
            self._ticker.tick_now()  # publishes the outcome
        notify("READY=1")

    def _apply(self, new: Config) -> None:
        old = self._store.config
        kept = {name: getattr(old, name) for name in _NEED_A_RESTART}
        kept["web"] = dataclasses.replace(old.web, trusted_clients=new.web.trusted_clients)
        if changed := [name for name, value in kept.items() if getattr(new, name) != value]:
            self._log.warning("these settings take a restart", settings=changed)
        new = dataclasses.replace(new, **kept)
        if not self._lock.acquire(timeout=2):
            raise UserError("the poll loop is busy; try again")
        try:
            self._pipeline.reconfigure(new)
            self._store.config, self._ticker.trigger.seconds = new, tick_seconds(new.interval)
        finally:
            self._lock.release()
        self._access.reloaded()
        self._log.info("configuration reloaded")

    def _close_pipeline(self) -> None:
        # Never released, so that no tick follows. If a poll holds it, the child dies with us.
        if self._lock.acquire(timeout=1.5):
            self._pipeline.close()


def notify(message: str) -> None:
    """As sd_notify(3): sends READY=1 and the like. Never blocks; does nothing outside systemd."""
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, address)
