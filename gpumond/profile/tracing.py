"""Prepares a program for `profile --trace`: with our hook in its Python, or under nsys."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from gpumond.host.procfs import read_bytes
from gpumond.profile.launch import warn
from gpumond.profile.yama import startup_path

FINISH_SECONDS = 120.0  # after the program's end, to convert the traces of all ranks
NSYS_OUTPUT = "nsys"
_NSYS_ANSWER_SECONDS = 10.0
_PYTHON = re.compile(r"\bpython[\d.]*\b|\.py\b")
# Compiled programs that run others, which are most often in Python.
_LAUNCHERS = re.compile(
    r"(ba|da|z|k|c|tc|fi)?sh|env|uvx?|pixi|(micro)?mamba|make|time|timeout|nice|nohup|stdbuf"
    r"|taskset|numactl|srun|mpirun|mpiexec|apptainer|singularity"
)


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

    @property
    def session(self) -> str:
        return f"--session={self.folder.name}"

    def command(self, program: list[str]) -> list[str]:
        if not self.nsys:
            return program
        options = "--trace=cuda,nvtx", "--sample=none", "--export=sqlite", "--wait=primary"
        session = self.session.replace("=", "-new=", 1)
        return [
            self.nsys,
            "profile",
            *options,
            session,
            "-o",
            f"{self.folder}/{NSYS_OUTPUT}",
            *program,
        ]

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def prepare(command: list[str], phase: str | None, force_nsys: bool) -> Tracing | None:
    """None, with a warning, if the program has to run untraced."""
    if not (program := shutil.which(command[0])):
        return None  # `launch` says so
    try:
        nsys = _nsys(phase) if force_nsys or _is_compiled(program, command) else None
        return Tracing(Path(tempfile.mkdtemp(prefix="gpumond-trace-")), phase, nsys)
    except (OSError, subprocess.SubprocessError) as error:
        warn(f"cannot trace {command[0]}: {error}; the program runs on")
        return None


def _is_compiled(program: str, command: list[str]) -> bool:
    if _LAUNCHERS.fullmatch(Path(program).name) or any(map(_PYTHON.search, command)):
        return False
    return read_bytes(program, 4) == b"\x7fELF"


def _nsys(phase: str | None) -> str:
    if not (nsys := shutil.which("nsys")):
        raise OSError(
            "only PyTorch and CuPy programs are traced without nsys, which is not in PATH"
        )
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
