"""Our task inside a workload's container, where only Python's standard library can be imported."""

import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
import zipimport
from contextlib import suppress

from gpumond.host import cgroups
from gpumond.host.procfs import Procfs, Task, read
from gpumond.host.programs import environment_of
from gpumond.host.stacks import PY_SPY_VARIABLE

NEEDED_BYTES = 128 * 2**20  # with room to spare
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1


def main() -> None:
    """Runs the code in our first argument as `python -c` would, and waits for all that it starts.

    An orphan would pass to the container's first process, which seldom reaps it.
    """
    # At the limit, the kernel kills every process of a container under cgroups v2.
    if (room := cgroups.memory_room(cgroups.ROOT)) is not None and room < NEEDED_BYTES:
        sys.exit("it is too near its memory limit for us to look without risk to the job")
    _offer_py_spy()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    if not (task := os.fork()):
        del sys.argv[0]
        exec(sys.argv[0], {})
        return
    threading.Thread(target=_end_with_input, args=(task,), daemon=True).start()
    status = os.waitpid(task, 0)[1]
    with suppress(ChildProcessError):
        while True:
            os.wait()
    sys.exit(os.waitstatus_to_exitcode(status))


def job_processes(procfs: Procfs) -> list[Task]:
    """Those of the job's container, without this task or any other of ours."""
    mount = os.environ.get("GPUMOND_POD_MOUNT", "")
    tasks = [
        task
        for task in filter(None, map(procfs.task, procfs.pids()))
        if not mount or mount in (read(f"{procfs.root}/{task.pid}/mountinfo", 2**20) or "")
    ]
    ours = {task.pid for task in tasks if "GPUMOND_POD" in environment_of(procfs, task.pid)}
    return [task for task in tasks if ours.isdisjoint(one.pid for one in procfs.lineage(task.pid))]


def _end_with_input(task: int) -> None:
    hangup = select.poll()
    hangup.register(0, 0)
    hangup.poll()
    with suppress(ProcessLookupError):
        os.kill(task, signal.SIGKILL)


def _offer_py_spy() -> None:
    """If the copy that we were sent runs here. Otherwise the image's own is looked for."""
    with suppress(OSError, subprocess.SubprocessError):
        descriptor = ctypes.CDLL(None).memfd_create(b"py-spy", _MFD_CLOEXEC)
        program = f"/proc/{os.getpid()}/fd/{descriptor}"
        with open(program, "wb") as file:  # noqa: PTH123
            file.write(zipimport.zipimporter(sys.path[0]).get_data("py-spy"))
        subprocess.run([program, "--version"], capture_output=True, check=True)
        os.environ[PY_SPY_VARIABLE] = program
