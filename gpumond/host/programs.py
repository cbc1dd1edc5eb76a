"""What a process is to a job, by its name, command line and environment."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpumond.host.procfs import Procfs, Task, read
from gpumond.host.timeout import call_with_timeout

READ_SECONDS = 0.5  # the reads take microseconds, unless the process holds its mmap lock
LOADER = "pt_data_worker"
MAX_RANKS = 2**16
# Each variable that gives a rank, and the one that gives the number of ranks. The innermost
# launcher's comes first: under `srun torchrun`, all workers inherit SLURM_PROCID.
RANK_VARIABLES = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "PMI_ID": "PMI_SIZE",
    "PMIX_RANK": "SLURM_STEP_NUM_TASKS",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}

# fmt: off
# Names are as the kernel keeps them: 15 characters at most.
LAUNCHERS = {"torchrun", "pt_elastic", "deepspeed", "accelerate", "horovodrun", "mpirun", "mpiexec",
             "mpiexec.hydra", "hydra_pmi_proxy", "orterun", "orted", "prterun", "prted"}
_LAUNCHER_MODULES = "torch.distributed.", "deepspeed.launcher.", "accelerate.commands."
SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "slurm_script"}
# These start another program and are never a rank, whatever their environment says.
WRAPPERS = {*SHELLS, *LAUNCHERS, "slurmstepd", "srun", "gpumond", "nsys", "env", "timeout", "time",
            "flock", "nice", "nohup", "stdbuf", "taskset", "numactl", "make", "uv", "uvx", "pixi",
            "conda", "mamba", "micromamba", "apptainer", "singularity", "starter", "starter-suid"}
_UTILITIES = {"sleep", "tee", "cat", "tail", "grep", "sed", "awk", "ts", "watch", "nvidia-smi",
              "py-spy", "ssh", "wandb-core", "wandb-xpu", "gpu_stats", "tensorboard",
              "torch_shm_manag"}
# fmt: on
_HELPERS = re.compile(
    r"multiprocessing\.(resource|semaphore)_tracker|_inductor[./]compile_worker"
    r"|wandb-service|-m wandb\b|gpumond[ .](why|run|top)\b"
)
_MARKS = *RANK_VARIABLES, "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "SLURM_JOB_ID", "SLURM_STEP_ID"
COLLECTIVE_THREADS = "pt_gloo", "gloo_tcp", "pt_nccl", "NCCL"
CUDA_THREADS = "cuda-EvtHandlr", "cuda0"
_NUMBER = re.compile("[0-9]{1,10}")


class Program(NamedTuple):
    command: str = ""
    marks: Mapping[str, int] = {}  # what a launcher has put in its environment

    @property
    def is_forkserver(self) -> bool:
        """The server's children keep its command line."""
        return "multiprocessing.forkserver" in self.command

    @property
    def is_spawned(self) -> bool:
        return "multiprocessing.spawn" in self.command

    @property
    def is_launcher(self) -> bool:
        """As in `python -m torch.distributed.run` or `python /usr/bin/torchrun`."""
        script = next((word for word in self.command.split()[1:] if word[0] != "-"), "")
        return script.startswith(_LAUNCHER_MODULES) or script.rpartition("/")[2] in LAUNCHERS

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
        variables = procfs.environment(pid)
        marks = {n: int(variables[n]) for n in _MARKS if _NUMBER.fullmatch(variables.get(n, ""))}
        job, step = marks.pop("SLURM_JOB_ID", None), marks.pop("SLURM_STEP_ID", None)
        if job is not None and step is None and marks.get("SLURM_PROCID") == 0:
            del marks["SLURM_PROCID"]  # a batch script has it, and is no task
        return Program(command, marks)

    return call_with_timeout(READ_SECONDS, look) or Program()


def has_thread(procfs: Procfs, pid: int, prefixes: tuple[str, ...]) -> bool:
    return any((read(f"{path}/comm") or "").startswith(prefixes) for path in procfs.threads(pid))


def environment_of(procfs: Procfs, pid: int) -> dict[str, str]:
    """Empty if the process does not answer."""
    return call_with_timeout(READ_SECONDS, lambda: procfs.environment(pid)) or {}


def world_size(variables: Mapping[str, str]) -> int | None:
    """How many ranks the innermost launcher has started, on all nodes."""
    size = next((variables.get(n, "") for r, n in RANK_VARIABLES.items() if r in variables), "")
    return int(size) if _NUMBER.fullmatch(size) and int(size) <= MAX_RANKS else None


def is_launcher(procfs: Procfs, task: Task) -> bool:
    if task.name in LAUNCHERS or not task.name.startswith(("python", "pt_")):
        return task.name in LAUNCHERS
    words = call_with_timeout(0.1, lambda: procfs.command(task.pid)) or []
    return Program(" ".join(words)).is_launcher


def main_command(module: str) -> tuple[str, ...]:
    """Calls a module's `main` with the arguments that follow, even if gpumond is not installed."""
    code = f"import sys; sys.path.append(sys.argv[1]); from {module} import main; "
    return sys.executable, "-c", f"{code}main(*sys.argv[2:])", str(Path(__file__).parents[2])
