"""Samples a program's ranks in a thread, since /proc and py-spy can both block on a hung rank."""

import random
import resource
import threading
import time
from collections import deque
from collections.abc import Collection, Container, Iterator, Sequence
from typing import NamedTuple

from gpumond.daemon.host import gpus_by_pid
from gpumond.host.procfs import Procfs
from gpumond.host.ranks import ranks_under
from gpumond.host.sampler import RankSampler
from gpumond.host.stacks import take_stack, with_stacks
from gpumond.host.unlisted import in_use
from gpumond.model.rank import Dump, RankSample, Refusal
from gpumond.model.snapshot import Frame
from gpumond.profile.stderr import warn

SWEEP_SECONDS = 1.0  # on average; at a fixed pace it could fall in step with the program
CPU_SHARE = 0.03  # of one core, for /proc and py-spy together
SUSPECTS_SHARE = 0.75  # of the stacks; the rest shows where their peers wait
SEARCH_SECONDS = 3.0  # between searches for ranks that have no GPU
HANG_SECONDS = 10.0  # for the stacks of all processes at a hang
_DUMP_SECONDS = 1.0
_RETRY_SWEEPS = 20  # for a process that has refused; an exec may change that
_MOST_CREDIT = 2 * CPU_SHARE * SWEEP_SECONDS


class Sweep(NamedTuple):
    samples: tuple[RankSample, ...] = ()
    whole: bool = False  # the answer to `ask_for_all`


class Turns:
    """Whose stack is taken next, by stride scheduling, when there is not the time for all.

    A rank's loaders have as many turns in all as the rank itself. The order ignores what a process
    is doing, so its stacks are a fair sample of its time.
    """

    def __init__(self) -> None:
        self._due: dict[int, float] = {}  # by pid, in turns
        self._now = 0.0

    def order(
        self, samples: Sequence[RankSample], suspects: Container[str], refused: Container[int]
    ) -> Iterator[int]:
        """Each pid once at most; a pid that is not asked for keeps its turn."""
        shares = {pid: share for pid, share in _shares(samples, suspects) if pid not in refused}
        # New loaders, as at each epoch, queue up behind one another and not before their rank.
        for sample in samples:
            for place, pid in enumerate(t.pid for t in sample.loaders if t.pid in shares):
                self._due.setdefault(pid, self._now + place / len(sample.loaders) / shares[pid])
        # A process that has just become a suspect does not wait out its old stride.
        due = {
            pid: min(self._due.get(pid, self._now), self._now + 1 / share)
            for pid, share in shares.items()
        }
        self._due, left = due, set(due)
        while left:
            pid = min(left, key=lambda pid: (due[pid], -shares[pid]))
            left.remove(pid)
            self._now = min(due.values())
            due[pid] = min(due[pid], self._now + 1 / shares[pid]) + 1 / shares[pid]
            yield pid


def _shares(samples: Sequence[RankSample], suspects: Container[str]) -> Iterator[tuple[int, float]]:
    odd = [any(key in suspects for key in sample.gpus) for sample in samples]
    for sample, suspect in zip(samples, odd, strict=True):
        share = (SUSPECTS_SHARE if suspect else 1 - SUSPECTS_SHARE) / odd.count(suspect)
        if sample.main.state != "gone":
            yield sample.main.pid, share
        yield from ((loader.pid, share / len(sample.loaders)) for loader in sample.loaders)


class Sampling:
    """The polling loop sets `frame` and `suspects`, and takes the sweeps."""

    def __init__(self, program: int, procfs: Procfs, stacks: bool) -> None:
        self.frame = Frame(0, ())
        self.suspects: Collection[str] = ()  # by Card.key
        self.program, self._procfs, self._stacks = program, procfs, stacks
        self._sampler, self._turns = RankSampler(procfs), Turns()
        self._sweeps: deque[Sweep] = deque()
        self._asked = threading.Event()
        self._found: list[int] = []
        self._search_due = 0.0
        self._ours: set[int] = set()
        self._refused: dict[int, int] = {}  # by pid, the sweeps until it is asked again
        self._credit = self._read_seconds = 0.0  # of CPU; the second is what /proc last took

    def start(self) -> None:
        threading.Thread(target=self._run, name="ranks", daemon=True).start()

    def ask_for_all(self) -> None:
        """For one sweep with every stack, at once and whatever it costs."""
        self._asked.set()

    def take(self) -> Sweep:
        return self._sweeps.popleft() if self._sweeps else Sweep()

    def sweep(self, seconds: float) -> Sweep:
        """A token bucket limits the CPU time of sampling. While it is empty, sweeps are skipped."""
        needed = 2 * self._read_seconds  # so that half is left for stacks
        self._credit = min(self._credit + CPU_SHARE * seconds, needed + _MOST_CREDIT)
        if self._credit <= needed:
            return Sweep()
        start = time.thread_time()
        samples = self._sample()
        self._read_seconds = time.thread_time() - start
        self._credit -= self._read_seconds
        return Sweep(self._with_some_stacks(samples) if self._stacks else samples)

    def _run(self) -> None:
        warned = False
        while True:
            seconds = SWEEP_SECONDS * random.uniform(0.5, 1.5)
            if whole := self._asked.wait(seconds):
                self._asked.clear()
            try:
                sweep = self._sweep_all() if whole else self.sweep(seconds)
            except Exception as error:
                sweep = Sweep(whole=whole)
                if not warned:
                    warn(f"the ranks could not be sampled: {error!r}; the recording goes on")
                warned = True
            self._sweeps.append(sweep)

    def _sweep_all(self) -> Sweep:
        self._search_due = 0
        samples = self._sample()
        return Sweep(with_stacks(samples, HANG_SECONDS) if self._stacks else samples, whole=True)

    def _sample(self) -> tuple[RankSample, ...]:
        if time.monotonic() >= self._search_due:
            self._found = ranks_under(self._procfs, self.program)
            self._search_due = time.monotonic() + SEARCH_SECONDS
        frame = self.frame
        on_gpus = gpus_by_pid(frame)
        # Other tasks of the job record their own ranks. Those of an `srun` are not its children.
        ours = {pid: keys for pid, keys in on_gpus.items() if self._is_ours(pid)}
        self._ours = set(ours)
        if not ours and frame.allocation.own_job:
            ours = dict(on_gpus)
        anonymous = () if ours else _anonymous(frame)
        return self._sampler.sample(dict.fromkeys(self._found, anonymous) | ours)

    def _is_ours(self, pid: int) -> bool:
        return pid in self._ours or any(t.pid == self.program for t in self._procfs.lineage(pid))

    def _with_some_stacks(self, samples: tuple[RankSample, ...]) -> tuple[RankSample, ...]:
        taken: dict[int, Dump | Refusal] = {}
        self._refused = {pid: left - 1 for pid, left in self._refused.items() if left}
        order = self._turns.order(samples, self.suspects, self._refused)
        until = time.monotonic() + _DUMP_SECONDS
        while self._credit > 0 and time.monotonic() < until and (pid := next(order, None)):
            start, used = time.monotonic(), _cpu_seconds()
            taken[pid] = stack = take_stack(pid, _DUMP_SECONDS)
            # Another child that ends meanwhile brings its whole life's CPU time with it.
            self._credit -= min(_cpu_seconds() - used, time.monotonic() - start)
            if isinstance(stack, str) and stack != "failed":
                self._refused[pid] = _RETRY_SWEEPS
        return tuple(one.with_tasks(lambda t: t.with_stack(taken.get(t.pid))) for one in samples)


def _anonymous(frame: Frame) -> tuple[str, ...]:
    """The program's GPUs whose users are not known, as where NVML gives the host's pids."""
    allocation = frame.allocation
    return tuple(
        gpu.card.key
        for gpu in frame.gpus
        if allocation.holders(gpu.card.key)
        and in_use(gpu)
        and not any(process.pid in allocation.owners for process in gpu.processes or ())
    )


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.thread_time() + children.ru_utime + children.ru_stime
