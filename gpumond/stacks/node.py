"""The task that the scheduler starts on each of a job's nodes."""

from gpumond.host.procfs import Procfs
from gpumond.jobs.scheduler import local_scheduler
from gpumond.stacks import wire
from gpumond.stacks.look import sample_node
from gpumond.stacks.processes import ranks_among


def main(job_id: str, ras_node: str) -> None:
    procfs, scheduler = Procfs(), local_scheduler()
    pids, node = ranks_among(procfs, scheduler.job_processes(job_id)), scheduler.node()
    print(*wire.lines(sample_node(procfs, pids, node == ras_node, node)), sep="\n", flush=True)
