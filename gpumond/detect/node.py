"""A node's GPUs, each in the group of its job."""

from collections.abc import Hashable

from gpumond.detect.constants import RETRAIN_SECONDS
from gpumond.detect.gpu_state import GpuState
from gpumond.detect.hardware.settings import Expectations
from gpumond.detect.thresholds import Thresholds
from gpumond.detect.waiting.group import Group
from gpumond.model.gpu import Card
from gpumond.model.job import Allocation


class Node:
    def __init__(self, thresholds: Thresholds) -> None:
        self.gpus: dict[str, GpuState] = {}  # by Card.key
        self.groups: dict[Hashable, Group] = {}
        self.allocation = Allocation()
        self.uptime: float | None = None
        self.expect: Expectations | None = None  # None for a log, which is about a job
        self.sees_processes = False
        self.is_last_look = False  # of a command
        self.thresholds = thresholds
        self._running: dict[str, tuple[Hashable, ...]] = {}  # the jobs that run on each GPU

    def may_be_training(self, cards: tuple[Card, ...], now: float) -> bool:
        """Links take a while to come up after a boot, and after a GPU's reset."""
        if self.uptime is not None and self.uptime < self.thresholds.boot_grace:
            return True
        return any(now - self.gpus[card.key].back_at < RETRAIN_SECONDS for card in cards)

    def regroup(self, since: float) -> list[Group]:
        """New jobs began after `since`. Returns the groups that are no more."""
        holders = self.allocation.holders_by_gpu()
        before, self.groups = self.groups, {}
        ran, self._running = self._running, {}
        for key, gpu in sorted(self.gpus.items(), key=lambda item: item[1].card.index):
            jobs = holders.get(key, [])
            running = [job for job in jobs if not job.suspended]
            names = self._running[key] = tuple((job.id, job.run) for job in running)
            gpu.job_ids = tuple(job.id for job in jobs)
            if key in ran and names != ran[key]:
                gpu.start_job()
                gpu.open.counted_until = since
            job = running[0] if len(running) == 1 else None
            whole = job is not None and (key, None) in job.holds
            name: Hashable = names[0] if whole else (key, names, bool(jobs))
            if name not in self.groups:
                job_id, shared = job.id or None if job else None, bool(jobs) and not whole
                new = Group(job_id, shared, self.thresholds)
                self.groups[name] = before.pop(name, new)
                self.groups[name].gpus = []
            self.groups[name].gpus.append(gpu)
        return list(before.values())
