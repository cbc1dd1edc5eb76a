"""Takes the Python stacks of a process's threads with py-spy, which does not pause it."""

import functools
import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpumond.host.locks import takes_lock
from gpumond.host.procfs import Procfs, read
from gpumond.host.timeout import call_with_timeout
from gpumond.model.rank import Call, Dump, RankSample, Refusal, Stack, TaskSample, Thread

SECONDS = 3.0  # a dump takes 20 ms, but waits for a process that is stuck in the driver
ATTEMPTS = 3  # a running program can change its stack in the middle of our read
PARALLEL = 8  # so that a few stuck processes do not hide the others
MAX_CALLS = 256  # the innermost; a model under torch.compile is about 100 deep
MAX_THREADS = 16  # besides the main one
MAX_THREAD_CALLS = 48
MAX_TEXT = 512
MAX_OUTPUT = 2**24
MAPS_SECONDS = 0.5
PY_SPY_VARIABLE = "GPUMOND_PY_SPY"  # names another copy, as for pods of another architecture

_PYTHON = re.compile(r"/(lib)?python[^/\n]*$|\.cpython-", re.MULTILINE)


def take_stack(pid: int, seconds: float = SECONDS) -> Dump | Refusal:
    """The stacks, or a word for why there are none. It gives up after `seconds`."""
    if not (program := py_spy()):
        return "no_py_spy"
    deadline = time.monotonic() + seconds
    for attempt in range(ATTEMPTS):
        if (left := deadline - time.monotonic()) <= 0:
            break
        try:
            done = subprocess.run(
                [program, "dump", "--json", "--nonblocking", "--pid", str(pid)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env={},
                timeout=left,
            )
        except (subprocess.TimeoutExpired, OSError):
            break
        if done.returncode == 0 and (dump := _dump(done.stdout, pid)):
            return dump
        if not attempt and _lacks_python(pid):
            return "not_python"
        if b"permission denied" in done.stderr.lower():
            return "yama" if _only_yama_forbids(pid) else "permission"
    return "failed"


def with_stacks(samples: Sequence[RankSample], seconds: float = SECONDS) -> tuple[RankSample, ...]:
    """Gives each living process a stack or a refusal, within `seconds` for all. Ranks go first."""
    deadline = time.monotonic() + seconds

    def fill(task: TaskSample) -> TaskSample:
        if task.state == "gone":
            return task
        return task.with_stack(take_stack(task.pid, deadline - time.monotonic()))

    with ThreadPoolExecutor(PARALLEL, "stacks") as pool:
        mains = pool.map(fill, [sample.main for sample in samples])
        loaders = [pool.map(fill, sample.loaders) for sample in samples]
        return tuple(
            sample._replace(main=main, loaders=tuple(its))
            for sample, main, its in zip(samples, mains, loaders, strict=True)
        )


def _dump(output: bytes, pid: int) -> Dump | None:
    """From py-spy's JSON. None if the read of the main thread was torn."""
    try:
        threads = json.loads(output[:MAX_OUTPUT])
        # Before Python 3.11 no thread has an id. The oldest, which is the main one, comes last.
        main = next((thread for thread in threads if thread["os_thread_id"] == pid), threads[-1])
        stack = _stack(main, MAX_CALLS)
        others = [_thread(thread) for thread in reversed(threads) if thread is not main]
    except (ValueError, LookupError, TypeError):
        return None
    # A pool's threads are mostly at one line. Those that run go first, and then the oldest.
    distinct: dict[Stack, Thread] = {}
    for thread in sorted(others, key=lambda thread: not thread.running):
        if thread.stack:
            distinct.setdefault(thread.stack, thread)
    if not stack:
        return None
    at_lock = not main.get("active") and takes_lock(pid, stack[0])
    return Dump(stack, tuple(distinct.values())[:MAX_THREADS], at_lock)


def _thread(thread: dict[str, Any]) -> Thread:
    name = (thread.get("thread_name") or "")[:MAX_TEXT]
    return Thread(name, _stack(thread, MAX_THREAD_CALLS), bool(thread.get("active")))


def _stack(thread: dict[str, Any], depth: int) -> Stack:
    """Empty if the read was torn."""
    stack = tuple(map(_call, thread["frames"][:depth]))
    names = (name for call in stack for name in (call.function, call.file))
    return stack if all(name and "\0" not in name for name in names) else ()


@functools.cache
def py_spy() -> str | None:
    """The copy that was installed with gpumond, whose folder is often not on PATH."""
    if given := os.environ.get(PY_SPY_VARIABLE):
        return given if os.access(given, os.R_OK) else None
    folders = (
        sysconfig.get_path("scripts"),
        sys.executable.rpartition("/")[0],
        f"{site.getuserbase()}/bin" if site.ENABLE_USER_SITE else "",
        *os.get_exec_path(),
    )
    return shutil.which("py-spy", path=":".join(f for f in folders if f.startswith("/")))


def _call(frame: dict[str, Any]) -> Call:
    # From Python 3.11 on, py-spy qualifies a name, as in Dataset.read or log.<locals>.wrapper.
    function = frame["name"].rpartition(".")[2]
    return Call(function[:MAX_TEXT], frame["filename"][-MAX_TEXT:], int(frame["line"]))


def _lacks_python(pid: int) -> bool:
    """By its mapped files. py-spy's error depends on what text the program has in its memory."""
    maps = call_with_timeout(MAPS_SECONDS, lambda: read(f"/proc/{pid}/maps", MAX_OUTPUT))
    return bool(maps) and not _PYTHON.search(maps or "")


def _only_yama_forbids(pid: int) -> bool:
    """Reading the `exe` link takes all the rights that reading memory does, except Yama's."""
    return Procfs().ptrace_scope() != "0" and os.access(f"/proc/{pid}/exe", os.F_OK)
