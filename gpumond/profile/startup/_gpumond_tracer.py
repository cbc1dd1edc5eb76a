"""Chooses the stretch to trace, from a thread in the traced program, and saves it.

A process leaves a file of facts in JSON, which names the file of PyTorch's trace. It is PID.kept
while a better stretch may yet replace it, and then PID.done. PID.began shows that the process has
used CUDA, and PID.problem says why tracing ended early.
"""

# ruff: noqa: PTH104, PTH108, PTH110, PTH123 - pathlib would slow every start
from __future__ import annotations

import _thread
import atexit
import json
import os
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import Any

FIRST_SECONDS = 6.0  # from CUDA's start: a short program is traced whole
STRETCH_SECONDS = 2.0
GRID_SECONDS = 3.0  # stretches begin at multiples of this on the clock, so on all ranks at once
MAX_SECONDS = 20.0  # of a phase, or of a stretch that is lengthened for slow steps
MIN_STEPS = 3.5  # so that at least two are whole
MAX_STEPS = 200  # the program stands still while PyTorch reads a stretch's records
MAX_KERNELS = 30_000  # likewise, as far as the stretch before foretells
MAX_STRETCHES = 20  # work that has not settled in a minute may never do so
REPEATED = 0.95  # work is steady if this share of launches is of kernels in the stretch before
_POLL_SECONDS = 0.02
_DRAIN_SECONDS = 0.3  # for the GPU to finish what was launched
_WAIT_SECONDS = 60.0  # the longest that the program waits for us
# A copy of host.programs.RANK_VARIABLES, which cannot be imported here. A test keeps them equal.
_RANKS = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK", "SLURM_PROCID"


class Tracer:
    def __init__(self, folder: str, phase: str | None, torch: Any, kineto: Any) -> None:
        self._pid = os.getpid()
        self._folder, self._path, self._phase = folder, f"{folder}/{self._pid}", phase
        self._torch, self._kineto = torch, kineto
        self._ending, self._tracing, self._ended = (threading.Event() for _ in range(3))
        self._spans: list[list[int]] = []  # of the phase; the end is 0 while it lasts
        self._problem = self._file = ""
        self._exiting = self._stood_aside = False

    def begin(self, in_phase: bool, problem: str) -> None:
        """The program has just started CUDA, and waits until tracing has begun."""
        if problem:
            self._ended.set()
            self._save("problem", {"problem": problem})
            return
        self._save("began", {})
        if not self._phase or in_phase or self._in_scripts_phase():
            self._kineto.prepare()
            self._spans.append([time.time_ns(), 0])
        # `threading` does not list this thread, so a program that joins all its threads ends.
        _thread.start_new_thread(self._run, ())
        atexit.register(self._exit)
        if util := sys.modules.get("multiprocessing.util"):  # its forks skip atexit
            util.Finalize(None, self._exit, exitpriority=0)
        if self._spans:
            self._tracing.wait(_WAIT_SECONDS)

    def mark_phase(self, inside: bool, wait: bool = True) -> None:
        if self._ended.is_set() or inside == bool(self._spans and not self._spans[-1][1]):
            return
        if not inside:
            self._spans[-1][1] = time.time_ns()
            return
        if first := wait and not self._spans and not self._ending.is_set():
            self._kineto.prepare()
        self._spans.append([time.time_ns(), 0])
        if first:
            self._tracing.wait(_WAIT_SECONDS)  # or the phase's first kernels would be missed
            self._spans[0][0] = time.time_ns()

    def stand_aside(self, problem: str) -> None:
        """Returns once the other profiler has CUPTI to itself."""
        first, self._stood_aside = not self._stood_aside, True
        if not self._ended.is_set():
            self._problem = self._problem or problem
            self._ending.set()
            self._ended.wait(_WAIT_SECONDS)
        elif first:  # a thread that was too busy for it may be the one that asks
            self._ending.set()
            with suppress(Exception):
                self._detach()

    def _exit(self) -> None:
        if os.getpid() == self._pid:
            self._exiting = True
            self._ending.set()
            self._ended.wait(_WAIT_SECONDS)

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the program's
        for work in self._trace, self._detach:
            try:
                work()
            except Exception as error:
                self._problem = self._problem or str(error) or repr(error)
        with suppress(OSError):  # `profile` says that there is no trace
            if self._problem:
                self._save("problem", {"problem": self._problem})
            if self._file:
                os.rename(f"{self._path}.kept", f"{self._path}.done")
            os.unlink(f"{self._path}.began")
        self._ended.set()
        self._tracing.set()

    def _detach(self) -> None:
        if self._exiting or not self._kineto.is_attached:
            return
        if self._kineto.can_detach(self._torch.has_graphs):
            with self._torch.at_rest(self._ending.is_set) as is_idle:
                if is_idle():  # detaching beside a thread that uses CUDA may crash the program
                    self._kineto.detach()
                    return
        self._save("attached", {})

    def _trace(self) -> None:
        if not self._phase:
            self._seek_steady_work()
            return
        while not self._spans:
            if not self._wait():
                self._problem = self._problem or f"it was never in the phase {self._phase}"
                return
        facts, result, launches = self._stretch(MAX_SECONDS)
        while not (launches or self._ending.is_set()):
            del self._spans[:-1]
            facts, result, launches = self._stretch(MAX_SECONDS)
        self._keep({**facts, "stretch": "phase", "spans": self._spans}, result)

    def _seek_steady_work(self) -> None:
        before: Counter[str] = Counter()
        kept, tried, seconds = (False, 0), 0, FIRST_SECONDS
        while tried < MAX_STRETCHES:
            facts, result, launches = self._stretch(seconds)
            total, cut = sum(launches.values()), self._ending.is_set()
            repeated = sum(count for name, count in launches.items() if name in before)
            steady = total > 0 and repeated >= REPEATED * total
            # What the program's end cuts off may be a mere tail.
            if total and steady >= kept[0] and (not cut or total > kept[1] / 2):
                self._keep({**facts, "stretch": "steady" if steady else "unsteady"}, result)
                kept = steady, total
            del result
            # Setting up a model repeats kernels too, so the program gets time to reach its steps.
            if steady and tried > 1 and facts["steps"]:
                return
            before, tried = launches or before, tried + bool(total)
            enough = MAX_KERNELS / max(total, 1) * (facts["stopped"] - facts["began"]) / 1e9
            seconds = max(min(STRETCH_SECONDS, enough), MIN_STEPS * self._torch.step_seconds)
            seconds = min(seconds, MAX_SECONDS)
            if self._ending.wait(-time.time() % GRID_SECONDS if total else 0):
                return

    def _stretch(self, seconds: float) -> tuple[dict[str, Any], Any, Counter[str]]:
        torch, kineto = self._torch, self._kineto
        first = not self._tracing.is_set()
        with torch.at_rest(lambda: first or self._ending.is_set()):
            kineto.start()
            began, last_step = time.time_ns(), torch.step_count + MAX_STEPS
        try:
            self._tracing.set()
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline and torch.step_count < last_step:
                if kineto.is_full or not self._wait():
                    break
            ended = time.time_ns()
            time.sleep(_DRAIN_SECONDS)
            facts: dict[str, Any] = {"began": began, "ended": ended, "dropped": kineto.is_full}
        finally:
            # A call that tracing stops in leaves its id to the thread's later calls, and PyTorch
            # then fails on the next profile, unless CUPTI is detached before it.
            with torch.at_rest(self._ending.is_set):
                stopped, result = time.time_ns(), kineto.stop()
        facts["stopped"] = stopped
        facts["steps"] = [at for at in torch.steps.copy() if began <= at <= ended]
        facts["loads"] = [at for at in torch.loads.copy() if began <= at[0] <= ended]
        return facts, result, kineto.launches(result)

    def _wait(self) -> bool:
        """False once tracing is to end."""
        if self._phase and "gpumond.phases" not in sys.modules:
            self.mark_phase(self._in_scripts_phase(), wait=False)
        return not self._ending.wait(_POLL_SECONDS)

    def _in_scripts_phase(self) -> bool:
        """`profile` tells us of a phase that a script has marked."""
        return "gpumond.phases" not in sys.modules and os.path.exists(f"{self._folder}/phase")

    def _keep(self, facts: dict[str, Any], result: Any) -> None:
        file = f"{self._path}-{facts['began']}.json"
        result.save(file)
        self._save("kept", {**facts, "file": file})
        replaced, self._file = self._file, file
        if replaced:
            os.unlink(replaced)

    def _save(self, state: str, facts: dict[str, Any]) -> None:
        rank = next((int(os.environ[n]) for n in _RANKS if os.environ.get(n, "").isdigit()), None)
        with open(f"{self._path}.part", "w") as file:
            json.dump({"pid": self._pid, "rank": rank, **facts}, file)
        os.rename(f"{self._path}.part", f"{self._path}.{state}")
