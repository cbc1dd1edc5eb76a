"""What `reclaim` remembers between runs, and the log of its actions."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from gpumond.host.atomic_file import replace_file
from gpumond.model.errors import UserError

VERSION = 1
STATE, LOG = "state.json", "actions.jsonl"


class Warned(msgspec.Struct, frozen=True):
    """A warning that the mail server has accepted."""

    run: str
    trouble: str
    ending: str | None  # that it announced
    since: float  # the start of the stop
    time: float
    deadline: float  # before which, it said, nothing would happen


class Letter(msgspec.Struct, frozen=True):
    user: str
    subject: str
    text: str
    time: float


class State(msgspec.Struct):
    version: int
    warnings: list[Warned] = []
    ended: list[float] = []  # when each recent job was ended
    unsent: list[Letter] = []  # to the owners of ended jobs


def load(folder: Path) -> State:
    path = folder / STATE
    try:
        state = msgspec.json.decode(path.read_bytes(), type=State)
    except FileNotFoundError:
        return State(VERSION)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: {error}; remove it, and owners are warned again") from None
    if state.version != VERSION:
        raise UserError(f"{path}: this gpumond reads version {VERSION}, not {state.version}")
    return state


def save(folder: Path, state: State) -> None:
    replace_file(folder / STATE, msgspec.json.encode(state), 0o600)


def log(folder: Path, entry: Mapping[str, object]) -> None:
    with (folder / LOG).open("ab") as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(msgspec.json.encode({"version": VERSION, **entry}) + b"\n")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Two runs at once would each warn, and each end its few jobs."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with (folder / "lock").open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another `gpumond reclaim --apply` is using {folder}") from None
        yield
