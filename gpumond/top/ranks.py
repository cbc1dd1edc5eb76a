"""Finds the ranks that `top` lists on a node, and reads their CPU and memory."""

import math
import os
import time
from collections.abc import Iterator

from gpumond.host.procfs import Procfs
from gpumond.host.ranks import own_jobs, ranks_under
from gpumond.host.sampler import RankSampler
from gpumond.jobs.scheduler import scheduler_for
from gpumond.model.grouping import grouped
from gpumond.model.job import launcher_id, parse_launcher_id
from gpumond.model.rank import RankSample
from gpumond.model.readings import CONTEXT_BYTES, MEMORY_USED
from gpumond.model.snapshot import Json
from gpumond.stacks.node import ranks_among
from gpumond.top.update import LiveRank

SEARCH_SECONDS = 10.0  # a search reads every process of the node
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


class RankWatch:
    def __init__(self, procfs: Procfs, job_id: str) -> None:
        self._procfs, self._job_id, self._sampler = procfs, job_id, RankSampler(procfs)
        self._found: dict[int, str] = {}  # the job of each pid that the driver need not list
        self._searched_at = -math.inf
        self._ticks: dict[int, tuple[float, int]] = {}  # by pid: when, and how many
        self._latest: tuple[LiveRank, ...] = ()

    def read(self, status: Json) -> tuple[LiveRank, ...]:
        # Without a name, a pid is hidden from us or belongs to another namespace.
        listed = [(gpu, one) for gpu in status["gpus"] for one in gpu["processes"] or ()]
        listed.sort(key=lambda pair: -(pair[1]["memory_bytes"] or 0))
        named = [(gpu, one) for gpu, one in listed if one["name"] and status["source"] != "demo"]
        if time.monotonic() - self._searched_at >= SEARCH_SECONDS:
            self._searched_at = time.monotonic()
            self._found = dict(self._search(any(map(_is_unexplained, status["gpus"]))))
        jobs = {one["pid"]: one["job_id"] or launcher_id(one["pid"]) for _, one in named}
        if self._job_id:  # another job may share the GPU
            jobs = {pid: job for pid, job in jobs.items() if job == self._job_id}
        jobs |= self._found
        keys = grouped((one["pid"], gpu["uuid"] or str(gpu["index"])) for gpu, one in named)
        samples = self._sampler.sample({pid: tuple(keys.get(pid, ())) for pid in jobs})
        before, self._ticks = self._ticks, {}
        self._latest = tuple(
            self._measured(one, jobs.get(one.main.pid, ""), before) for one in samples
        )
        return self._latest

    def readable(self, job_id: str) -> list[int]:
        """The ranks of a job whose stacks this user may see."""
        ranks = (one for one in self._latest if self._job_id or one.job_id == job_id)
        tasks = (self._procfs.task(one.sample.main.pid) for one in ranks)
        return [task.pid for task in tasks if task and os.getuid() in (0, task.uid)]

    def _search(self, unexplained: bool) -> Iterator[tuple[int, str]]:
        procfs, job_id = self._procfs, self._job_id
        if launcher := parse_launcher_id(job_id):
            yield from ((pid, job_id) for pid in ranks_under(procfs, launcher))
        elif job_id:
            processes = scheduler_for(job_id).job_processes(job_id)
            yield from ((pid, job_id) for pid in ranks_among(procfs, processes))
        elif unexplained:  # in a container, the driver gives the host's pids, or none
            for task in own_jobs(procfs):
                yield from ((pid, launcher_id(task.pid)) for pid in ranks_under(procfs, task.pid))

    def _measured(
        self, sample: RankSample, job_id: str, before: dict[int, tuple[float, int]]
    ) -> LiveRank:
        pid, now = sample.main.pid, time.monotonic()
        main, *loaders = (self._procfs.process_stat(t.pid) for t in (sample.main, *sample.loaders))
        if not main or sample.main.state == "gone":
            return LiveRank(sample, job_id)
        # A loader that has ended counts among its rank's children, so the sum goes on.
        ticks = sum(stat.cpu_ticks for stat in (main, *loaders) if stat)
        self._ticks[pid], cpu = (now, ticks), None
        if pid in before and ticks >= before[pid][1]:
            cpu = (ticks - before[pid][1]) / _TICKS_A_SECOND / (now - before[pid][0])
        sizes = [size for name, size in self._procfs.memory(pid).items() if name.startswith("Rss")]
        return LiveRank(sample, job_id, main.name, cpu, sum(sizes) if sizes else None)


def _is_unexplained(gpu: Json) -> bool:
    """Whether it is in use by no process that we can see."""
    is_loaded = gpu["readings"].get(MEMORY_USED, 0) >= CONTEXT_BYTES
    return bool(is_loaded) and not any(one["name"] for one in gpu["processes"] or ())
