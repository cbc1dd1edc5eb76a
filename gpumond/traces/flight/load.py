"""Loads a dump, which is a pickle or JSON, without trusting it."""

import gc
import io
import json
import multiprocessing
import pickle
import resource
import signal
from codecs import BOM_UTF8
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from stat import S_ISREG
from typing import Any, NoReturn, TypeVar

from gpumond.host.procfs import Procfs
from gpumond.model.errors import UserError
from gpumond.model.files import open_bytes
from gpumond.model.text import size

MAX_BYTES = 64 * 2**20  # unpacked; 2,000 entries with deep stacks take about 1 MiB
MAX_CPU_SECONDS = 10
# Objects take about ten times the room of their pickle. This allows for three times that.
SPARE_MEMORY, MEMORY_PER_BYTE, MAX_MEMORY = 64 * 2**20, 30, 2**30
_JSON_KEYS = b'"pg_config"', b'"entries":', b'"comm_lib_version"', b'"nccl_comm_state"'
_HEAD_BYTES = 512
_NO_DUMP = "is no Flight Recorder dump, or is damaged"

T = TypeVar("T")


def is_a(path: str, kind: Callable[[int], bool]) -> bool:
    with suppress(OSError):  # the reader reports the error
        return kind(Path(path).stat().st_mode)
    return False


def looks_like_dump(path: str) -> bool:
    """Whether it starts as a pickle does, or as a dump's JSON."""
    if not is_a(path, S_ISREG):  # a pipe can be read only once, and the recorder makes some
        return False
    head = b""
    with suppress(UserError), open_bytes(path) as chunks:
        head = next(chunks, b"")[:_HEAD_BYTES]
    if _is_json(head):  # a profiler's trace has a pg_config in its distributedInfo
        return b'"distributedInfo"' not in head and any(key in head for key in _JSON_KEYS)
    return head[:1] == pickle.PROTO and b"\x02" <= head[1:2] <= b"\x05"


def load(path: str, digest: Callable[[Any], T]) -> T:
    """What `digest` makes of the file's content.

    Even with no globals, a pickle of a few bytes can ask for gigabytes, hash for ever or overflow
    the C stack. So it is loaded in a child process, under limits.
    """
    data = _read(path)
    context = multiprocessing.get_context("fork")
    answer, sender = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(sender, data, digest))
    with answer:
        with sender:
            child.start()
        try:
            result: T | UserError = answer.recv()
        except EOFError:
            raise UserError(_NO_DUMP) from None
        finally:
            child.kill()
            child.join()
    if isinstance(result, UserError):
        raise result
    return result


def _read(path: str) -> bytes:
    data = io.BytesIO()
    with open_bytes(path) as chunks:
        for chunk in chunks:
            data.write(chunk)
            if data.tell() > MAX_BYTES:
                raise UserError(f"is larger than {size(MAX_BYTES)}, the limit for a dump")
    if not data.tell():
        raise UserError("is empty")
    return data.getvalue()


def _is_json(data: bytes) -> bool:
    return data[:_HEAD_BYTES].removeprefix(BOM_UTF8).lstrip().startswith(b"{")


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        wanted = f"{module}.{name}"[:80]
        raise UserError(f"is refused: it names the Python global {wanted}, which no dump does")


def _answer(sender: Connection, data: bytes, digest: Callable[[Any], object]) -> None:
    gc.disable()  # it would go through the growing heap again and again, and find nothing
    _limit(min(SPARE_MEMORY + MEMORY_PER_BYTE * len(data), MAX_MEMORY))
    try:
        content = json.loads(data) if _is_json(data) else _DataOnly(io.BytesIO(data)).load()
        sender.send(digest(content))
    except UserError as error:
        sender.send(error)
    except (EOFError, pickle.UnpicklingError, json.JSONDecodeError):
        sender.send(UserError("is cut off or damaged"))
    except Exception:  # an object of any shape can fail in any way
        sender.send(UserError(_NO_DUMP))


def _limit(more_memory: int) -> None:
    memory = Procfs().memory("self")["VmSize"] + more_memory
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    for kind, value in (
        (resource.RLIMIT_AS, memory),
        (resource.RLIMIT_CPU, MAX_CPU_SECONDS),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError):  # the limit in force is lower
            resource.setrlimit(kind, (value, value))
