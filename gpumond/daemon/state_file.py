"""Reads and writes the state file. It holds for one boot, so nothing is synced to the disk."""

import contextlib
import fcntl
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from gpumond.daemon import state_dir
from gpumond.daemon.kept import State
from gpumond.daemon.pacing import Clock
from gpumond.host.atomic_file import replace_file
from gpumond.host.procfs import Procfs
from gpumond.model.errors import UserError

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

T = TypeVar("T")

NAME = "state.json"
PAUSE = "pause.json"  # a state with the pause alone, which every user may read
SET_ASIDE = "state.json.unread"
MOST_BYTES = 2**23
POLL_WAIT_SECONDS = 0.05


class Unusable(Exception):
    """Its text says why."""


def read(folder: Path, clock: Clock, name: str = NAME) -> State | None:
    """None if there is no state from this boot."""
    try:
        with open(folder / name, "rb", opener=_open_plain) as file:
            if os.fstat(file.fileno()).st_uid not in (0, os.geteuid(), folder.stat().st_uid):
                raise Unusable("it belongs to another user")
            data = json.loads(file.read(MOST_BYTES))
        from gpumond.daemon.state import VERSION, from_json  # `top` in a pod has no msgspec

        if not isinstance(data, dict) or not isinstance(data.get("version"), int):
            raise ValueError("it has no version")
        if data["version"] != VERSION:
            raise Unusable(f"it has version {data['version']}, and this gpumond reads {VERSION}")
        if not isinstance(data.get("boot_id"), str) or not isinstance(data.get("epoch"), int):
            raise ValueError("it has no boot_id or no epoch")
        if data["boot_id"] != Procfs().boot_id():
            return None
        # The wall clock may have been set since, but the time from the boot runs on.
        step = round(clock.epoch) - data["epoch"]
        return from_json(data, step if abs(step) > 1 else 0)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Unusable(error.strerror) from None
    except (ValueError, RecursionError) as error:
        raise Unusable(f"it is damaged: {error}") from None


def salvage(folder: Path, clock: Clock) -> tuple[State | None, str | None]:
    """The state; or else the pause alone, and why the rest cannot be read."""
    try:
        return read(folder, clock), None
    except Unusable as error:
        with contextlib.suppress(Unusable):
            return read(folder, clock, PAUSE), str(error)
        return None, str(error)


def recall(given: Path | None, clock: Clock) -> tuple[State, list[str]]:
    """For a command: the first state, with the longest pause of all, and what cannot be read."""
    found = {folder: salvage(folder, clock) for folder in folders(given)}
    states = [state for state, _ in found.values() if state]
    pause = max(filter(None, (state.paused_until for state in states)), default=None)
    unread = [f"cannot use {folder / NAME}: {why}" for folder, (_, why) in found.items() if why]
    return (states[0] if states else State())._replace(paused_until=pause), unread


def write(folder: Path, state: State, clock: Clock, owner: int | None = None) -> None:
    if state.paused_until is not None:
        _replace(folder / PAUSE, State(paused_until=state.paused_until), clock, owner, 0o644)
    _replace(folder / NAME, state, clock, owner, 0o600)
    if state.paused_until is None:
        (folder / PAUSE).unlink(missing_ok=True)


def _replace(path: Path, state: State, clock: Clock, owner: int | None, mode: int) -> None:
    from gpumond.daemon.state import VERSION, to_json

    head = {"version": VERSION, "boot_id": Procfs().boot_id()}
    text = json.dumps(head | {"epoch": round(clock.epoch)} | to_json(state))
    replace_file(path, text.encode(), mode, owner)


def folders(given: Path | str | None) -> list[Path]:
    """Where a command looks, in order."""
    return [Path(given)] if given else state_dir.for_commands(None)


def edit(given: str | None, change: Callable[[State], tuple[State, T]]) -> T | None:
    """For a command when no daemon runs. Returns the result of `change`, or None with no state."""
    clock = Clock()
    for folder in folders(given):
        path = folder / NAME
        try:
            with contextlib.ExitStack() as stack:
                # Never created here: the daemon could not open one that root had made.
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    lock = stack.enter_context(open(folder / "lock", "rb", opener=_open_plain))
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if state := read(folder, clock):
                    state, result = change(state)
                    write(folder, state, clock, owner=path.lstat().st_uid)
                    return result
        except BlockingIOError:
            raise UserError(f"the daemon in {folder} does not answer; try again") from None
        except OSError as error:
            raise UserError(f"cannot change {path}: {error.strerror}") from None
        except Unusable as error:
            raise UserError(f"cannot change {path}: {error}") from None
    return None


class StateFile:
    """The daemon's. It writes in a thread, so that a slow disk does not hold up the poll."""

    def __init__(self, folder: Path, clock: Clock, log: "FilteringBoundLogger") -> None:
        self._folder, self._clock, self._log = folder, clock, log.bind(path=str(folder / NAME))
        self._written = State()
        self._writer: threading.Thread | None = None
        self._in_the_way = False
        self.problem: str | None = None  # with the last write

    def load(self) -> State:
        state, problem = salvage(self._folder, self._clock)
        self._written = state or State()
        if problem:
            self._log.warning("starting without the state", problem=problem, kept_as=SET_ASIDE)
            self._in_the_way = True
        # The last daemon may have set a file aside, and then failed to write its own.
        alone = os.path.lexists(self._folder / SET_ASIDE) and not (self._folder / NAME).exists()
        return self._written._replace(lost=True) if problem or alone else self._written

    def save(self, state: State, wait: float = POLL_WAIT_SECONDS) -> bool:
        """Says whether the file now holds it. If not, the next call tries again."""
        if self._writer and self._writer.is_alive():
            self._writer.join(wait - POLL_WAIT_SECONDS)
            if self._writer.is_alive():
                return False
        if state != self._written:
            self._writer = threading.Thread(target=self._write, args=(state,), daemon=True)
            try:
                self._writer.start()
                self._writer.join(wait)
            except RuntimeError as error:  # no thread is to be had
                self._failed(error)
        return state == self._written

    def _write(self, state: State) -> None:
        try:
            if self._in_the_way:
                with contextlib.suppress(FileNotFoundError):
                    (self._folder / NAME).replace(self._folder / SET_ASIDE)
                self._in_the_way = False
            write(self._folder, state, self._clock)
        except Exception as error:
            self._failed(error)
        else:
            if self.problem:
                self._log.info("the state is saved again")
            self._written, self.problem = state, None

    def _failed(self, error: Exception) -> None:
        if not self.problem:
            self._log.error("cannot save the state; a restart would lose it", problem=str(error))
        self.problem = str(error)


def _open_plain(path: str, flags: int) -> int:
    """Root opens it too, in a folder that is the daemon's."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
