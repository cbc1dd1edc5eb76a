"""A launcher with a rank and a loader for each GPU of the job. Its last rank takes the wrong turn.

The ranks spin on their GPUs until the file ~/JOB.stop exists.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from torch.distributed import distributed_c10d as dist

sys.path.append("/opt/standin")
from standin import StandIn

SPINNING = {"utilization": 100, "power_mw": 125_000, "memory_mib": 40960}
AT_REST = {"utilization": 0, "power_mw": 70_000}
BALLAST_MIB = 64


def read_sample():
    time.sleep(3600)  # the loader line


def secret_step(is_last):
    if is_last:
        dist.barrier()  # the odd line
    dist.all_reduce()  # the common line


def be_rank(rank, size):
    if not os.fork():
        Path("/proc/self/comm").write_text("pt_data_worker")
        read_sample()
    ballast = b"x" * (BALLAST_MIB << 20)
    Path.home().joinpath(f"{os.environ['SLURM_JOB_ID']}.rank{rank}").write_text(str(os.getpid()))
    secret_step(rank == size - 1)
    return ballast


def launch(gpus):
    nvml, ranks = StandIn.attach("/dev/standin.state"), []
    for rank, gpu in enumerate(gpus):
        names = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(len(gpus))}
        command = [sys.executable, __file__]
        ranks.append(subprocess.Popen(command, env=os.environ | names, process_group=0))
        load = AT_REST if 0 < rank == len(gpus) - 1 else {}
        nvml.set(gpu, pids=[ranks[-1].pid], **SPINNING | load)
    while not Path.home().joinpath(f"{os.environ['SLURM_JOB_ID']}.stop").exists():
        time.sleep(0.5)
    for gpu, process in zip(gpus, ranks, strict=True):
        nvml.set(gpu, pids=[], memory_mib=0, **AT_REST)
        os.killpg(process.pid, 9)


if "RANK" in os.environ:
    be_rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
else:
    launch([int(gpu) for gpu in os.environ["SLURM_JOB_GPUS"].split(",")])
