"""Samples ranks and their loaders from /proc and cgroups, with whatever our user may read."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

from gpumond.host import cgroups
from gpumond.host.procfs import Procfs, Stat, read
from gpumond.host.programs import LOADER, program_of
from gpumond.host.rank_numbers import rank_of
from gpumond.model.rank import RankSample, Sleep, TaskSample

MAX_CHILDREN = 64  # of a rank; loaders seldom number over 32
SEARCH_SWEEPS = 16  # between searches of all threads, which seldom start a loader

_STATES: dict[str, Literal["running", "sleeping", "disk", "stopped", "gone"]] = {
    "R": "running", "D": "disk", "T": "stopped", "t": "stopped", "Z": "gone", "X": "gone",
}  # fmt: skip
# Kernel functions, as wchan names them. FUSE, FIFOs and sockets sleep interruptibly.
_POLLING = re.compile(r"poll|select|futex|^(os_|_?nv[0-9_]|uvm_)")  # the last are the GPU driver's
_READING = re.compile(
    r"pipe_read|pipe_wait|wait_for_partner|request_wait_answer|fuse_|nfs|rpc_wait|ptlrpc|cl_sync_io"
    r"|ceph|cxi|sk_wait_data|wait_woken|unix_stream_(data_wait|read)|(folio|page)_(wait|bit)"
)
_LOCKING = re.compile(r"locks_lock|flock|posix_lock|setlk|lock_file_wait|nlmclnt_(block|wait)")
_NETWORK = re.compile(r"sk_wait_data|sk_stream_wait|inet_\w*(connect|accept)|tcp_")
_ANY_FILE = re.compile(r"pipe_read|pipe_wait|wait_woken")  # which kind, only its descriptor shows


class _KnownRank:
    """What is learnt once of a process."""

    def __init__(self, stat: Stat, rank: int | None) -> None:
        self.stat, self.rank = stat, rank
        self.settled = False  # whether there is no need to ask for its rank again
        self.gpus: tuple[str, ...] = ()
        self.sweeps = 0
        self.children: list[int] = []
        self.roles: dict[tuple[int, int, str], str] = {}  # of children, by pid, start and name

    @property
    def asks_again(self) -> bool:
        """Seldom, since each read of a stuck process holds one of a few threads."""
        return self.sweeps % SEARCH_SWEEPS == 1


class RankSampler:
    def __init__(self, procfs: Procfs, cgroup_root: str = cgroups.ROOT) -> None:
        self._procfs, self._cgroup_root = procfs, cgroup_root
        self._known: dict[int, _KnownRank] = {}

    def sample(self, gpus_by_pid: Mapping[int, tuple[str, ...]]) -> tuple[RankSample, ...]:
        """A process of the sweep before that has since exited is given once more, as gone."""
        before, self._known = self._known, {}
        throttled = functools.cache(cgroups.throttled_seconds)  # ranks share most cgroups
        samples = []
        for pid in {**before, **gpus_by_pid}:
            stat, known = self._procfs.stat(pid), before.get(pid)
            if stat and stat.has_exited:
                stat = None
            if known and (not stat or stat.started != known.stat.started):
                gone = TaskSample(pid, "gone")
                samples.append(RankSample(gone, (), known.rank, known.gpus))
            elif stat and pid in gpus_by_pid:
                # A new name may be a new program, or a title that now has the rank.
                if not known or known.stat.name != stat.name:
                    known = _KnownRank(stat, known.rank if known else None)
                if not known.sweeps or (known.asks_again and not known.settled):
                    self._number(known)
                known.gpus, self._known[pid] = gpus_by_pid[pid], known
                samples.append(self._sample(known, stat, throttled))
            elif known and known.gpus:  # the driver drops a process before it has exited
                self._known[pid] = known
        return tuple(samples)

    def _number(self, known: _KnownRank) -> None:
        pid, program = known.stat.pid, program_of(self._procfs, known.stat.pid)
        if (rank := rank_of(self._procfs, pid, program)) is not None:
            known.rank = rank
        # vLLM's workers get their titles in turn, and one's rank depends on the others'.
        # A child of mp.spawn has no rank until it has joined its group.
        may_change = "::" in known.stat.name or (program.is_spawned and known.rank is None)
        known.settled = bool(program.command) and not may_change

    def _sample(
        self, known: _KnownRank, stat: Stat, throttled: Callable[[str], float | None]
    ) -> RankSample:
        loaders = self._loaders(known)
        groups = cgroups.cpu_lineage(self._cgroup_root, self._procfs.cgroups(stat.pid))
        counts = [seconds for seconds in map(throttled, groups) if seconds is not None]
        cpus, loader_cpus = _affinity([stat.pid]), _affinity([one.pid for one in loaders])
        return RankSample(
            self._task(stat),
            tuple(map(self._task, loaders)),
            known.rank,
            known.gpus,
            cpus,
            sum(counts) if counts else None,
            None if loader_cpus == cpus else loader_cpus,
            stat.parent,
            parent_cpus=len(_affinity([stat.parent]) or ()) or None,
        )

    def _task(self, stat: Stat) -> TaskSample:
        folder, state = f"{self._procfs.root}/{stat.pid}", _STATES.get(stat.state, "sleeping")
        times = [int(word) / 1e9 for word in (read(f"{folder}/schedstat") or "").split()[:2]]
        cpu, queue = times if len(times) == 2 and times[0] else (None, None)  # 0: not counted
        wchan = read(f"{folder}/wchan") if state in ("sleeping", "disk") else None
        if not wchan or wchan == "0":  # as it reads for another user
            return TaskSample(stat.pid, state, cpu, queue)
        polling, reading = bool(_POLLING.search(wchan)), bool(_READING.search(wchan))
        task = TaskSample(stat.pid, state, cpu, queue, polling, reading=reading)
        return task._replace(asleep_for=_asleep_for(task, wchan, folder))

    def _loaders(self, known: _KnownRank) -> list[Stat]:
        """PyTorch names its workers. Where none is so named, any worker of the rank's counts."""
        pid = known.stat.pid
        if known.sweeps % SEARCH_SWEEPS == 0:
            known.children = self._procfs.all_children(pid)
        if known.asks_again:
            known.roles = {key: role for key, role in known.roles.items() if role != "unread"}
        known.sweeps += 1
        roles, known.roles = known.roles, {}
        workers: list[Stat] = []
        for child in self._alive(pid, [*self._procfs.children(pid), *known.children]):
            key = child.pid, child.started, child.name
            role = known.roles[key] = roles.get(key) or self._role(child)
            if role == "other" and key not in roles and known.sweeps > 1:
                self._number(known)  # Lightning's first rank is known by those that it starts
            if role == "server":
                workers += self._alive(child.pid, self._procfs.children(child.pid))
            elif role == "worker":
                workers.append(child)
        return [worker for worker in workers if worker.name == LOADER] or workers

    def _alive(self, parent: int, pids: list[int]) -> Iterator[Stat]:
        for stat in map(self._procfs.stat, sorted(set(pids))[:MAX_CHILDREN]):
            if stat and stat.parent == parent and not stat.has_exited:
                yield stat

    def _role(self, child: Stat) -> str:
        if child.name == LOADER:
            return "worker"
        program, parent = (program_of(self._procfs, pid) for pid in (child.pid, child.parent))
        if program.is_forkserver and not parent.is_forkserver:
            return "server"
        if program.is_worker_of(parent) and not program.is_helper(child.name):
            return "worker"
        return "other" if program.command and parent.command else "unread"


def _asleep_for(task: TaskSample, wchan: str, folder: str) -> Sleep | None:
    if _LOCKING.search(wchan):
        return "lock"
    if _NETWORK.search(wchan):
        return "network"
    if _ANY_FILE.search(wchan):
        file = _file_in_use(folder)
        if file.startswith("socket:"):
            return "network"
        return None if file.startswith("/") and not file.startswith("/dev/") else "other"
    if "unix_stream" in wchan:
        return "other"
    is_told = task.polling or task.reading or task.state == "disk" or "nanosleep" in wchan
    return None if is_told else "other"


def _file_in_use(folder: str) -> str:
    """By the first argument of the system call that it is in. Empty if we may not see that."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        descriptor = int((read(f"{folder}/syscall") or "").split()[1], 16)
        return os.readlink(f"{folder}/fd/{descriptor}")  # noqa: PTH115
    return ""


def _affinity(pids: list[int]) -> tuple[int, ...] | None:
    try:
        return tuple(sorted({cpu for pid in pids for cpu in os.sched_getaffinity(pid)})) or None
    except OSError:
        return None
