"""What a process is to a job, by its name, command line and environment."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpumond.host.procfs import Procfs
from gpumond.host.timeout import call_with_timeout

READ_SECONDS = 0.5  # the reads take microseconds, unless the process holds its mmap lock
LOADER = "pt_data_worker"
# The innermost launcher's comes first: under `srun torchrun`, all workers inherit SLURM_PROCID.
RANK_VARIABLES = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK", "SLURM_PROCID"

# fmt: off
SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "slurm_script"}
_UTILITIES = {"sleep", "tee", "cat", "tail", "grep", "sed", "awk", "ts", "watch", "nvidia-smi",
              "py-spy", "ssh", "wandb-core", "wandb-xpu", "gpu_stats", "tensorboard",
              "torch_shm_manag"}
# fmt: on
_HELPERS = re.compile(
    r"multiprocessing\.(resource|semaphore)_tracker|_inductor[./]compile_worker"
    r"|wandb-service|-m wandb\b|gpumond (why|run)\b"
)
_MARK = re.compile(
    rf"({'|'.join(RANK_VARIABLES)}|LOCAL_RANK|SLURM_JOB_ID|SLURM_STEP_ID)=([0-9]{{1,10}})"
)


class Program(NamedTuple):
    command: str = ""
    marks: Mapping[str, int] = {}  # what a launcher has put in its environment

    @property
    def is_spawned(self) -> bool:
        """By multiprocessing, as a new interpreter."""
        return "multiprocessing.spawn" in self.command

    @property
    def is_forkserver(self) -> bool:
        """The server's children keep its command line."""
        return "multiprocessing.forkserver" in self.command

    def is_worker_of(self, parent: "Program") -> bool:
        """Whether it runs a function of its parent's, and no program of its own."""
        forked = bool(self.command) and self == parent
        return forked or self.is_spawned or self.is_forkserver

    def is_helper(self, name: str) -> bool:
        return name in _UTILITIES or bool(_HELPERS.search(self.command))


def program_of(procfs: Procfs, pid: int) -> Program:
    """With no command if the process does not answer, or is in the middle of an exec."""

    def look() -> Program:
        command = " ".join(procfs.command(pid)).strip()  # first: an exec shows it last
        found = filter(None, map(_MARK.fullmatch, procfs.environment(pid)))
        marks = {mark[1]: int(mark[2]) for mark in found}
        job, step = marks.pop("SLURM_JOB_ID", None), marks.pop("SLURM_STEP_ID", None)
        if job is not None and step is None and marks.get("SLURM_PROCID") == 0:
            del marks["SLURM_PROCID"]  # a batch script has it, and is no task
        return Program(command, marks)

    return call_with_timeout(READ_SECONDS, look) or Program()
