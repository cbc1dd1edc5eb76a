"""Filters a node's frames to the GPUs and processes of a profiled program."""

from collections.abc import Set
from math import inf

from gpumond.host.procfs import Procfs
from gpumond.host.programs import CUDA_THREADS, has_thread
from gpumond.host.ranks import ranks_under
from gpumond.host.unlisted import in_use, named_hold, possible_holds, unexplained
from gpumond.model.gpu import Gpu, Link
from gpumond.model.job import Allocation, Hold, Job, launcher_id
from gpumond.model.snapshot import Frame

_UNEXPLAINED_SECONDS = 3.0  # longer than a process takes to appear in NVML's list


class Scope:
    """Inside a Slurm job, the job's GPUs. Elsewhere, all that are visible and not someone else's.

    There the program's job holds those that `visible` (CUDA_VISIBLE_DEVICES) names or it has used.
    """

    is_unsure = False  # whether the program may be using GPUs that are not recorded
    _takes_whole_job = True
    _is_listed = False  # whether NVML has ever shown a process of the program

    def __init__(
        self, launcher: int, visible: str | None, procfs: Procfs, simulated: bool = False
    ) -> None:
        self._launcher, self._visible, self._procfs = launcher, visible, procfs
        # The pids that were on a GPU before the program could be. Simulated ones stand for its own.
        self._earlier: set[int] | None = set() if simulated else None
        self._ours: dict[int, bool | None] = {}  # by pid; None where /proc does not show it
        self._held: dict[str, Hold] = {}
        self._foreign: set[str] = set()
        self._unexplained_since: dict[str, float] = {}
        self._links: dict[str, tuple[tuple[Link, ...], tuple[Link, ...]]] = {}

    def filter(self, frame: Frame) -> Frame:
        gpus, allocation = frame.gpus, frame.allocation
        if not (self._takes_whole_job and allocation.own_job is not None):
            self._look_up(gpus)
            gpus, allocation = self._recorded(frame), self._as_job(allocation)
        pids = {process.pid for gpu in gpus for process in gpu.processes or ()}
        owners = {pid: owner for pid, owner in allocation.owners.items() if pid in pids}
        return Frame(
            frame.time,
            tuple(map(self._without_link_counters, gpus)),
            allocation._replace(owners=owners),
        )

    def _look_up(self, gpus: tuple[Gpu, ...]) -> None:
        known, self._ours = self._ours, {}
        for pid in {process.pid for gpu in gpus for process in gpu.processes or ()}:
            if pid not in known:
                lineage = [task.pid for task in self._procfs.lineage(pid)]
                known[pid] = self._launcher in lineage if lineage else None
            self._ours[pid] = known[pid]
        self._is_listed |= any(self._ours.values())

    def _recorded(self, frame: Frame) -> tuple[Gpu, ...]:
        if self._earlier is None and frame.gpus:
            # A sandbox may give all its processes one pid, so a node's only GPU is never ruled out.
            is_early = self._ours and len(frame.gpus) > 1 and not self._has_opened_cuda()
            self._earlier = set(self._ours) if is_early else set()
        return tuple(g for g in frame.gpus if self._is_recorded(g, frame.allocation, frame.time))

    def _has_opened_cuda(self) -> bool:
        ranks = ranks_under(self._procfs, self._launcher)
        return any(has_thread(self._procfs, pid, CUDA_THREADS) for pid in ranks)

    def _is_recorded(self, gpu: Gpu, allocation: Allocation, now: float) -> bool:
        key, processes = gpu.card.key, gpu.processes or ()
        if hold := named_hold(gpu, self._visible or "") or self._used_hold(gpu):
            self._held[key] = hold
        elif self._visible is not None:
            return key in self._held
        elif self._may_be_ours(gpu):
            since = self._unexplained_since.setdefault(key, now)
            if now - since >= _UNEXPLAINED_SECONDS:
                self._held.setdefault(key, Hold(key))
        elif processes:
            self._unexplained_since.pop(key, None)
            owners = (allocation.owners.get(p.pid) for p in processes if p.kind != "graphics")
            if any(not (owner and owner.infrastructure) for owner in owners):
                self._foreign.add(key)
        return key in self._held or key not in self._foreign

    def _may_be_ours(self, gpu: Gpu) -> bool:
        """In a container NVML gives the host's pids, or none."""
        if self._is_listed:
            return False
        if not (pids := {process.pid for process in gpu.processes or ()}):
            return in_use(gpu) and gpu.card.key not in self._foreign
        is_new = bool(pids.difference(self._earlier or ()))
        return is_new and all(self._ours[pid] is None for pid in pids)

    def _used_hold(self, gpu: Gpu) -> Hold | None:
        if not (ours := [process for process in gpu.processes or () if self._ours[process.pid]]):
            return None
        instance = gpu.instance_of(ours[0])
        return Hold(gpu.card.key, instance.uuid if instance else None)

    def _as_job(self, allocation: Allocation) -> Allocation:
        own = next((job for job in allocation.jobs if job.id == allocation.own_job), None)
        job = own or Job(launcher_id(self._launcher), source="launcher")
        job = job._replace(holds=tuple(self._held.values()))
        owners = {
            pid: owner._replace(job_id=job.id if self._ours.get(pid) else None)
            for pid, owner in allocation.owners.items()
        }
        return Allocation((job,), owners, own_job=allocation.own_job)

    def _without_link_counters(self, gpu: Gpu) -> Gpu:
        """Each link's counters would be most of the recording. The GPU's values have their sum."""
        full, lean = self._links.get(gpu.card.key, ((), ()))
        if gpu.links is not full:
            lean = tuple(link._replace(traffic={}, capabilities={}) for link in gpu.links)
            self._links[gpu.card.key] = gpu.links, lean
        return gpu._replace(links=lean) if lean else gpu


class RunningScope(Scope):
    """For a program that was already running: only the GPUs that it has used, also within a job.

    It may be one of several there, or one rank that can see its peers' GPUs.
    """

    _takes_whole_job = False
    _inferred_at = -inf
    _unexplained: Set[str] = frozenset()

    def _recorded(self, frame: Frame) -> tuple[Gpu, ...]:
        if used := {hold.gpu: hold for hold in map(self._used_hold, frame.gpus) if hold}:
            self._held |= used
            self.is_unsure = False
        elif not self._is_listed and frame.time - self._inferred_at >= _UNEXPLAINED_SECONDS:
            self._inferred_at = frame.time
            self._infer(unexplained(self._procfs, frame.gpus))
        if self._held:
            return tuple(gpu for gpu in frame.gpus if gpu.card.key in self._held)
        # Until it uses one, the free GPUs show that it could have.
        return tuple(gpu for gpu in frame.gpus if not in_use(gpu))

    def _infer(self, gpus: list[Gpu]) -> None:
        """Holds a GPU that is a rank's only choice, or all if the ranks account for all users."""
        ranks = ranks_under(self._procfs, self._launcher) if gpus else []
        choices = [holds for pid in ranks if (holds := possible_holds(self._procfs, pid, gpus))]
        possible = {hold.gpu: hold for holds in choices for hold in holds}
        users: set[object] = set()  # a GPU that lists no process has at least one
        for gpu in (gpu for gpu in gpus if gpu.card.key in possible):
            users.update([process.pid for process in gpu.processes or ()] or [gpu.card.key])
        sole = {holds[0].gpu: holds[0] for holds in choices if len(holds) == 1}
        # A GPU must have been in use the time before, or its process may yet appear in the list.
        known, self._unexplained = self._unexplained, set(possible)
        sure = possible if len(users) <= len(choices) else sole
        self._held |= {key: hold for key, hold in sure.items() if key in known}
        self.is_unsure = not self._held and bool(known & self._unexplained)
