"""The simulated node's ranks, and its jobs' CPU time and memory."""

from collections.abc import Callable, Mapping

from gpumond.model.finding import Unchecked, Verdict
from gpumond.model.job import HostUsage, Job
from gpumond.model.rank import RankSample, TaskSample
from gpumond.model.snapshot import Frame
from gpumond.sources.demo.card import GIB
from gpumond.sources.demo.scenarios import STALLS, Role

CPUS_A_GPU = 12
LOADER_CPU = 0.3  # of a core, for a loader that keeps up
LOADER_PID = 50  # after its rank's


class DemoHost:
    """A GPU that stalls has a loader that is blocked on storage, and one at rest a stopped rank."""

    failures: Mapping[str, Unchecked] = {}

    def __init__(self, role: Callable[[int, float], Role]) -> None:
        self._role = role
        self._cpu_seconds: dict[int, float] = {}  # by pid
        self._time: float | None = None

    def add_to(self, frame: Frame, verdict: Verdict) -> Frame:
        seconds, self._time = frame.time - (self._time or frame.time), frame.time
        ranks: dict[Job, list[RankSample]] = {job: [] for job in frame.allocation.jobs}
        for job, own in ranks.items():
            for gpu in frame.gpus:
                role = self._role(gpu.card.index, frame.time)
                for pid, *_ in gpu.processes or ():
                    if frame.allocation.owners[pid].job_id == job.id:
                        main, loader = self._tasks(pid, role, seconds)
                        own.append(RankSample(main, (loader,), len(own), (gpu.card.key,)))
        usage = {(job.id, job.run): _usage(job, own) for job, own in ranks.items() if own}
        return frame._replace(ranks=sum(map(tuple, ranks.values()), ()), host_usage=usage)

    def _tasks(self, pid: int, role: Role, seconds: float) -> tuple[TaskSample, TaskSample]:
        busy = role.works + role.spins
        main = TaskSample(pid, "running", self._add(pid, busy * seconds), 0, False)
        loading = 0 if role == STALLS else LOADER_CPU * role.works * seconds
        loader = TaskSample(pid + LOADER_PID, "sleeping", self._add(-pid, loading), 0, True)
        if role == STALLS:
            main = main._replace(state="sleeping", polling=True)
            loader = loader._replace(state="disk", polling=False)
        return main if busy else main._replace(state="stopped"), loader

    def _add(self, counter: int, seconds: float) -> float:
        self._cpu_seconds[counter] = self._cpu_seconds.get(counter, 0) + seconds
        return self._cpu_seconds[counter]


def _usage(job: Job, ranks: list[RankSample]) -> HostUsage:
    seconds = sum(task.cpu_seconds or 0 for rank in ranks for task in (rank.main, *rank.loaders))
    gpus = len(job.holds)
    return HostUsage(seconds, CPUS_A_GPU * gpus, 22 * GIB * gpus, 120 * GIB * gpus, "cgroup")
