"""Names files, and GPUs and jobs that may lie on many nodes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from gpumond.model.gpu import Card
from gpumond.model.job import Allocation, Job
from gpumond.model.text import gpu_names

MAX_NAMED_NODES = 3
MAX_FILE_NAME = 24  # characters; with a GPU's number and readings, that fills a phone's line


class GpuRef(NamedTuple):
    """Identifies a GPU across nodes."""

    node: str | None
    card: Card


def name_gpus(refs: Iterable[GpuRef], with_nodes: bool) -> str:
    """GPUs 0-6; GPU 7 on a and GPUs 0-7 on b; 63 GPUs on 8 nodes"""
    indexes: dict[str | None, set[int]] = {}
    for node, card in refs:
        indexes.setdefault(node, set()).add(card.index)
    if len(indexes) > MAX_NAMED_NODES:
        return f"{sum(map(len, indexes.values()))} GPUs on {len(indexes)} nodes"
    return " and ".join(
        gpu_names(each) + (f" on {node}" if with_nodes else "") for node, each in indexes.items()
    )


def name_nodes(nodes: Sequence[str]) -> str:
    """a, b; a, b, c and 5 more"""
    more = len(nodes) - MAX_NAMED_NODES
    return ", ".join(nodes[:MAX_NAMED_NODES]) + (f" and {more} more" if more > 0 else "")


def name_jobs(node: str | None, allocation: Allocation) -> list[tuple[str, Job]]:
    """A scheduler's ids are the same on every node. Without one, lone jobs count as one run."""
    jobs = [job for job in allocation.jobs if job.holds]

    def name(job: Job) -> str:
        if job.id and job.scheduled:
            return job.id
        return "" if len(jobs) == 1 else f"{node} {job.id} {job.run}"

    return [(name(job), job) for job in jobs]


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """A short name for each path, and no two alike. What tells the paths apart is kept."""
    distinct = list(dict.fromkeys(paths))
    for names in _ever_shorter(distinct):
        if len(set(names)) == len(distinct) and all(0 < len(n) <= MAX_FILE_NAME for n in names):
            return dict(zip(distinct, names, strict=True))
    return {path: f"…{path[7 - MAX_FILE_NAME :]} #{n}" for n, path in enumerate(distinct, 1)}


def _ever_shorter(paths: Sequence[str]) -> Iterator[Sequence[str]]:
    yield paths
    files = [PurePath(path).name for path in paths]
    yield files
    folders = _unshared([PurePath(path).parts[:-1] for path in paths])
    yield ["/".join([*own, file]) for own, file in zip(folders, files, strict=True)]
    yield ["/".join(own) for own in folders]
    for texts in files, paths:
        # A number stays with the word before it, as in node-01.
        for word in r"[^\W_]+(?:[-_.]\d+(?![^\W_]))*", r"[^\W_]+":
            yield ["-".join(own) for own in _unshared([re.findall(word, text) for text in texts])]


def _unshared(lists: Sequence[Sequence[str]]) -> list[list[str]]:
    """Each list without the items that all of them have."""
    shared = set(lists[0]).intersection(*lists)
    return [[item for item in each if item not in shared] for each in lists]
