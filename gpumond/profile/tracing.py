"""Prepares a program for `profile --trace`: with our hook in its Python, or under nsys."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from gpumond.host.procfs import Procfs, parse_stat, read, read_bytes
from gpumond.host.programs import WRAPPERS
from gpumond.profile.startup._gpumond_others import VARIABLES
from gpumond.profile.stderr import warn
from gpumond.profile.yama import startup_path

FINISH_SECONDS = 120.0  # after the program's end, to convert the traces of all ranks
NSYS_OUTPUT = "nsys"
_NSYS_ANSWER_SECONDS = 10.0
_PYTHON = re.compile(r"\bpython[\d.]*\b|\.py\b")
_WITHOUT_PYTORCH = re.compile(rb"\b(import|from) +(cupy|jax|numba|tensorflow|warp|pycuda)\b")
_PROFILERS = {"nsys", "ncu", "nvprof", "compute-sanitizer"}
_HEAD = 2**22  # bytes of a program, in which its imports or its libraries are named
_NOTE_PROCESS = 'cat /proc/$$/stat >"$0"; exec "$@"'


class Tracing(NamedTuple):
    folder: Path  # private, for the raw data
    phase: str | None
    nsys: str | None  # its path, if it does the tracing

    @property
    def variables(self) -> dict[str, str]:
        if self.nsys:
            return {}
        phase = {"GPUMOND_TRACE_PHASE": self.phase} if self.phase else {}
        return {**startup_path(), "GPUMOND_TRACE": str(self.folder), **phase}

    def command(self, program: list[str]) -> list[str]:
        if not self.nsys:
            return program
        options = "--trace=cuda,nvtx", "--sample=none", "--export=sqlite", "--wait=primary"
        session, output = f"--session-new={self.folder.name}", f"{self.folder}/{NSYS_OUTPUT}"
        noting = "/bin/sh", "-c", _NOTE_PROCESS, f"{self.folder}/stat"
        return [self.nsys, "profile", *options, session, "-o", output, *noting, *program]

    @contextmanager
    def passing_on_kill(self, launcher: int) -> Iterator[None]:
        """If the launcher is killed, the kernel kills nsys, but not the program under it."""

        def watch() -> None:
            path, noted = f"{self.folder}/stat", ""
            while os.getppid() == launcher:
                time.sleep(0.02)
                noted = noted or read(path) or ""  # before the folder is removed
            program = parse_stat(noted)
            now = program and Procfs().stat(program.pid)
            if program and now and now.started == program.started:
                with suppress(OSError):
                    os.kill(program.pid, signal.SIGKILL)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            watcher.join(0.3)  # the launcher's pipe closes before we are given a new parent

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def prepare(command: list[str], phase: str | None, force_nsys: bool) -> Tracing | None:
    """None, with a warning, if the program has to run untraced."""
    if not (program := shutil.which(command[0])):
        return None  # `launch` says so
    try:
        if other := _other_profiler(program, command):
            raise OSError(f"it has another profiler, by {other}")
        needs_nsys = force_nsys or _is_compiled(program, command) or _lacks_pytorch(command, phase)
        nsys = _nsys(phase) if needs_nsys else None
        return Tracing(Path(tempfile.mkdtemp(prefix="gpumond-trace-")), phase, nsys)
    except (OSError, subprocess.SubprocessError) as error:
        warn(f"cannot trace {command[0]}: {error}; the program runs on")
        return None


def _other_profiler(program: str, command: list[str]) -> str | None:
    """One that shows before the start. A Python program is also watched as it runs."""
    signs = [*filter(os.environ.get, VARIABLES), *_PROFILERS & {Path(command[0]).name}]
    if _is_compiled(program, command) and b"libcupti.so" in (read_bytes(program, _HEAD) or b""):
        signs.append("libcupti")
    return signs[0] if signs else None


def _lacks_pytorch(command: list[str], phase: str | None) -> bool:
    """Whether its script imports another GPU library instead, and nsys is there to trace it."""
    scripts = [word for word in command if word.endswith(".py") and os.path.isfile(word)]  # noqa: PTH113
    code = b" ".join([*map(os.fsencode, command), *(read_bytes(s, _HEAD) or b"" for s in scripts)])
    other = _WITHOUT_PYTORCH.search(code) and b"torch" not in code
    return bool(other and not phase and shutil.which("nsys"))


def _is_compiled(program: str, command: list[str]) -> bool:
    if Path(program).name in WRAPPERS or any(map(_PYTHON.search, command)):
        return False  # what a wrapper runs is most often in Python
    return read_bytes(program, 4) == b"\x7fELF"


def _nsys(phase: str | None) -> str:
    if not (nsys := shutil.which("nsys")):
        raise OSError("only PyTorch programs are traced without nsys, which is not in PATH")
    if phase:
        raise OSError("nsys cannot trace a phase")
    subprocess.run(  # a broken nsys would never start the program
        [nsys, "--version"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
        timeout=_NSYS_ANSWER_SECONDS,
    )
    return nsys
