"""Takes the Python stack of a process's main thread with py-spy, which does not pause it."""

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

from gpumond.host.procfs import Procfs, read
from gpumond.host.timeout import call_with_timeout
from gpumond.model.rank import Call, RankSample, Refusal, Stack, TaskSample

SECONDS = 3.0  # a dump takes 20 ms, but waits for a process that is stuck in the driver
ATTEMPTS = 3  # a running program can change its stack in the middle of our read
PARALLEL = 8  # so that a few stuck processes do not hide the others
MAX_CALLS = 256  # the innermost; a model under torch.compile is about 100 deep
MAX_TEXT = 512
MAX_OUTPUT = 2**24
MAPS_SECONDS = 0.5

_PYTHON = re.compile(r"/(lib)?python[^/\n]*$|\.cpython-", re.MULTILINE)


def take_stack(pid: int, seconds: float = SECONDS) -> Stack | Refusal:
    """The stack, or a word for why there is none. It gives up after `seconds`."""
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
        if done.returncode == 0 and (stack := main_stack(done.stdout, pid)):
            return stack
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


def main_stack(dump: bytes, pid: int) -> Stack:
    """From py-spy's JSON. It is empty if the read was torn."""
    try:
        threads = json.loads(dump[:MAX_OUTPUT])
        # Before Python 3.11 no thread has an id. The oldest, which is the main one, comes last.
        main = next((thread for thread in threads if thread["os_thread_id"] == pid), threads[-1])
        stack = tuple(map(_call, main["frames"][:MAX_CALLS]))
    except (ValueError, LookupError, TypeError):
        return ()
    whole = all(
        call.function and call.file and "\0" not in call.function + call.file for call in stack
    )
    return stack if whole else ()


@functools.cache
def py_spy() -> str | None:
    """The copy that was installed with gpumond, whose folder is often not on PATH."""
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
