"""Lets py-spy read a profiled program where Yama allows that only to the program's ancestors."""

import os
import re
from pathlib import Path

from gpumond.host.procfs import read

# It holds only our hooks. A temporary folder would not do: on another node, anyone could make it.
STARTUP = Path(__file__).with_name("startup")
_CAP_SYS_PTRACE = 19


def ptracer_variables(proc: str = "/proc") -> dict[str, str]:
    """What the program needs in its environment to name us as its tracer. Usually nothing."""
    if read(f"{proc}/sys/kernel/yama/ptrace_scope") != "1\n":
        return {}
    capabilities = re.search(r"^CapEff:\t(\w+)", read(f"{proc}/self/status") or "", re.MULTILINE)
    if capabilities and int(capabilities[1], 16) >> _CAP_SYS_PTRACE & 1:
        return {}
    if not (stat := read(f"{proc}/self/stat")):
        return {}
    started = stat.rpartition(")")[2].split()[19]
    return {**startup_path(), "GPUMOND_PTRACER": f"{os.getpid()}:{started}"}


def startup_path() -> dict[str, str]:
    """Has the program's Python run our sitecustomize."""
    # An empty entry would add the current folder to the program's path.
    path = filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(path)}
