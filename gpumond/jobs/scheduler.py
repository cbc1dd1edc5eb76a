"""The interface to a job scheduler, and the one place where schedulers are chosen."""

from collections.abc import Callable, Sequence
from typing import Protocol

from gpumond.jobs.launcher import LauncherScheduler
from gpumond.jobs.slurm.scheduler import SlurmScheduler
from gpumond.jobs.slurm.settings import SlurmSettings
from gpumond.model.gpu import Gpu
from gpumond.model.job import Allocation


class Scheduler(Protocol):
    @property
    def settling(self) -> bool:
        """Whether a new job's GPUs are still being looked up."""

    def update(self, gpus: Sequence[Gpu], now: float) -> Allocation | None:
        """Who holds which GPU, or None if this scheduler does not run here. It must not block."""

    def close(self) -> None: ...


class AutoScheduler:
    """Uses the first scheduler that runs on this node. One may start after the daemon does."""

    def __init__(self, slurm: Callable[[], SlurmSettings], node_name: str = "") -> None:
        """The settings come from a function, so that a reload takes effect at the next update."""
        self.schedulers: list[Scheduler] = [
            SlurmScheduler(slurm, node_name),
            LauncherScheduler(lambda: slurm().procfs),
        ]

    @property
    def settling(self) -> bool:
        return any(scheduler.settling for scheduler in self.schedulers)

    def update(self, gpus: Sequence[Gpu], now: float) -> Allocation | None:
        return next(filter(None, (each.update(gpus, now) for each in self.schedulers)), None)

    def close(self) -> None:
        for scheduler in self.schedulers:
            scheduler.close()
