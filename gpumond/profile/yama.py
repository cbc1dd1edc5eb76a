"""Lets py-spy read a profiled program where Yama allows that only to the program's ancestors."""

import os
from pathlib import Path

from gpumond.host.procfs import PROC, Procfs

# It holds only our hooks. A temporary folder would not do: on another node, anyone could make it.
STARTUP = Path(__file__).with_name("startup")
_CAP_SYS_PTRACE = 19


def ptracer_variables(proc: str = PROC) -> dict[str, str]:
    """What the program needs in its environment to name us as its tracer. Usually nothing."""
    procfs = Procfs(proc)
    if procfs.ptrace_scope() != "1" or procfs.own_capabilities() >> _CAP_SYS_PTRACE & 1:
        return {}
    stat = procfs.process_stat("self")
    return {**startup_path(), "GPUMOND_PTRACER": f"{os.getpid()}:{stat.started}"} if stat else {}


def startup_path() -> dict[str, str]:
    """Has the program's Python run our sitecustomize."""
    # An empty entry would add the current folder to the program's path.
    path = filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(path)}
