"""Samples a program's ranks in a thread, since /proc and py-spy can both block on a hung rank."""

import random
import resource
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gpumond.host.procfs import Procfs
from gpumond.host.ranks import ranks_under
from gpumond.host.sampler import RankSampler
from gpumond.host.stacks import take_stack, with_stacks
from gpumond.model.rank import RankSample, Refusal, Stack, TaskSample
from gpumond.profile.stderr import warn
from gpumond.profile.turns import Turns

SWEEP_SECONDS = 1.0  # on average; at a fixed pace it could fall in step with the program
CPU_SHARE = 0.03  # of one core, for /proc and py-spy together
SEARCH_SECONDS = 3.0  # between searches for ranks that have no GPU
HANG_SECONDS = 10.0  # for the stacks of all processes at a hang
_DUMP_SECONDS = 1.0
_RETRY_SWEEPS = 20  # for a process that has refused; an exec may change that
_MOST_CREDIT = 2 * CPU_SHARE * SWEEP_SECONDS


class Users(NamedTuple):
    """Who is on the recorded GPUs."""

    gpus_by_pid: Mapping[int, tuple[str, ...]] = {}
    anonymous: tuple[str, ...] = ()  # GPUs that any of the ranks may be on
    of_our_job: bool = False  # the scheduler says that all of them belong to our job


class Sweep(NamedTuple):
    samples: tuple[RankSample, ...] = ()
    whole: bool = False  # the answer to `ask_for_all`


class Sampling:
    """The polling loop sets `users` and `suspects`, and takes the sweeps."""

    def __init__(self, program: int, procfs: Procfs, stacks: bool) -> None:
        self.users = Users()
        self.suspects: Collection[str] = ()  # by Card.key
        self._program, self._procfs, self._stacks = program, procfs, stacks
        self._sampler, self._turns = RankSampler(procfs), Turns()
        self._sweeps: deque[Sweep] = deque()
        self._asked = threading.Event()
        self._found: list[int] = []
        self._search_due = 0.0
        self._ours: dict[int, bool] = {}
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
            self._found = ranks_under(self._procfs, self._program)
            self._search_due = time.monotonic() + SEARCH_SECONDS
        on_gpus, anonymous, of_our_job = self.users
        self._ours = {pid: self._ours.get(pid) or self._is_ours(pid) for pid in on_gpus}
        # Other tasks of the job record their own ranks. Those of an `srun` are not its children.
        ours = {pid: keys for pid, keys in on_gpus.items() if self._ours[pid]}
        if not ours and of_our_job:
            ours = dict(on_gpus)
        return self._sampler.sample(dict.fromkeys(self._found, () if ours else anonymous) | ours)

    def _is_ours(self, pid: int) -> bool:
        return any(task.pid == self._program for task in self._procfs.lineage(pid))

    def _with_some_stacks(self, samples: tuple[RankSample, ...]) -> tuple[RankSample, ...]:
        taken: dict[int, Stack | Refusal] = {}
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

        def fill(task: TaskSample) -> TaskSample:
            return task.with_stack(taken.get(task.pid))

        return tuple(
            one._replace(main=fill(one.main), loaders=tuple(map(fill, one.loaders)))
            for one in samples
        )


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.thread_time() + children.ru_utime + children.ru_stime
