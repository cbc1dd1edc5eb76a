"""The task that srun starts on each of a job's nodes."""

import os

from gpumond.host.procfs import Procfs
from gpumond.stacks import wire
from gpumond.stacks.look import full_look
from gpumond.stacks.processes import ranks_of_job


def main(job: str, ras_node: str) -> None:
    procfs, node = Procfs(), os.environ["SLURMD_NODENAME"]
    look = full_look(procfs, ranks_of_job(procfs, job, node), node == ras_node, node)
    print(*wire.lines(look), sep="\n", flush=True)
