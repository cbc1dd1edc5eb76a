"""Names GPUs and jobs that may lie on many nodes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpumond.model.gpu import Card
from gpumond.model.job import Allocation, Job
from gpumond.model.text import abridged, gpu_names

MAX_NAMED_NODES = 3


class GpuRef(NamedTuple):
    """Identifies a GPU across nodes."""

    node: str | None
    card: Card


def name_gpus(refs: Iterable[GpuRef], with_nodes: bool, noun: str = "node") -> str:
    """GPUs 0-6; GPU 7 on a and GPUs 0-7 on b; 63 GPUs on 8 nodes"""
    indexes: dict[str | None, set[int]] = {}
    for node, card in refs:
        indexes.setdefault(node, set()).add(card.index)
    if len(indexes) > MAX_NAMED_NODES:
        return f"{sum(map(len, indexes.values()))} GPUs on {len(indexes)} {noun}s"
    return " and ".join(
        gpu_names(each) + (f" on {node}" if with_nodes else "") for node, each in indexes.items()
    )


def name_nodes(nodes: Sequence[str]) -> str:
    """a, b; a, b, c and 5 more"""
    return abridged(nodes, MAX_NAMED_NODES)


def name_jobs(node: str | None, allocation: Allocation) -> list[tuple[str, Job]]:
    """A scheduler's ids are the same on every node. Without one, lone jobs count as one run."""
    jobs = [job for job in allocation.jobs if job.holds]

    def name(job: Job) -> str:
        if job.id and job.scheduled:
            return job.id
        return "" if len(jobs) == 1 else f"{node} {job.id} {job.run}"

    return [(name(job), job) for job in jobs]
