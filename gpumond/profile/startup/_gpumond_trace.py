"""Chooses the stretch to trace, from a thread in the traced program, and saves its raw records.

A process's file is a line of JSON and then CUPTI's records. It is named PID.kept while a better
stretch may yet replace it, and then PID.done. PID.began shows that the process has used CUDA,
and PID.problem says why tracing ended early.
"""

# ruff: noqa: PTH104, PTH108, PTH110, PTH116, PTH120, PTH123 - pathlib would slow every start
from __future__ import annotations

import atexit
import os
import sys
import time
from collections.abc import Callable
from typing import Any

FIRST_SECONDS = 6.0  # from CUDA's start: a short program is traced whole
STRETCH_SECONDS = 2.0
GRID_SECONDS = 3.0  # stretches begin at multiples of this on the clock, so on all ranks at once
MAX_SECONDS = 20.0  # of a phase, or of a stretch that is lengthened for slow steps
MIN_STEPS = 3.5  # so that at least two are whole
MAX_STRETCHES = 20  # with kernels; work that has not settled in a minute may never do so
REPEATED = 0.95  # work is steady if this share of launches is of kernels in the stretch before
_POLL_SECONDS = 0.02
_DRAIN_SECONDS = 0.3  # for the GPU to finish what was launched
_CALL_SECONDS = 5.0  # for the main thread to come out of a CUDA call
_WAIT_SECONDS = 5.0  # the longest that the program waits for us
_RANKS = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"

_FOLDER, _PHASE = os.environ["GPUMOND_TRACE"], os.environ.get("GPUMOND_TRACE_PHASE")
_tracer: Tracer | None = None
_in_phase = False


class Tracer:
    def __init__(self) -> None:
        # Not in the thread: a fork during an import would leave its lock held in the child.
        import json
        import signal
        import threading

        self._json, self._signal = json, signal
        self._pid = os.getpid()
        self._torch = _helper("_gpumond_torch").Torch(self._give_way)
        self._cuda = _helper("_gpumond_cupti")
        self._ending, self._tracing = threading.Event(), threading.Event()
        self._spans = [[time.time_ns(), 0]] if _in_phase else []  # of the phase; 0 while it lasts
        self._problem = ""
        self.has_cuda = False
        self._thread = threading.Thread(target=self._run, name="gpumond-trace", daemon=True)
        self._thread.start()
        atexit.register(self._end)

    def mark_phase(self, inside: bool, wait: bool = True) -> None:
        if not self._thread.is_alive() or inside == bool(self._spans and not self._spans[-1][1]):
            return
        if not inside:
            self._spans[-1][1] = time.time_ns()
            return
        self._spans.append([time.time_ns(), 0])
        if wait and len(self._spans) == 1 and self._cuda.started_driver():
            self._tracing.wait(_WAIT_SECONDS)  # or the phase's first kernels would be missed
            self._spans[0][0] = time.time_ns()

    def _end(self) -> None:
        if os.getpid() == self._pid:
            self._ending.set()
            self._thread.join(_WAIT_SECONDS)

    def _give_way(self) -> None:
        self._problem = "it runs its own profiler"
        self._end()

    def _run(self) -> None:
        signal = self._signal
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the program's
        path = f"{_FOLDER}/{self._pid}"
        try:
            try:
                self._trace()
            except Exception as error:
                self._problem = str(error) or repr(error)
            finally:
                self._tracing.set()
            if os.path.exists(f"{path}.kept"):
                os.rename(f"{path}.kept", f"{path}.done")
            elif self.has_cuda:
                os.unlink(f"{path}.began")
            if self._problem:
                self._save("problem", {"problem": self._problem})
        except OSError:
            pass  # `profile` says that there is no trace

    def _trace(self) -> None:
        while not (driver := self._cuda.started_driver()):
            if not self._wait() or self._torch.is_loader_worker:
                return
        self.has_cuda = True
        if util := sys.modules.get("multiprocessing.util"):  # its forks skip atexit
            util.Finalize(None, self._end, exitpriority=0)
        self._save("began", {})
        while _PHASE and not self._spans:
            if not self._wait():
                self._problem = self._problem or f"it was never in the phase {_PHASE}"
                return
        if self._torch.is_profiling or os.environ.get("CUDA_INJECTION64_PATH"):
            self._problem = "it runs under another profiler"
        if self._problem or self._torch.is_loader_worker:
            return
        cupti = self._cuda.Cupti(driver)
        if _PHASE:
            facts, records, launches = self._stretch(cupti, MAX_SECONDS)
            while not (launches or self._ending.is_set()):
                del self._spans[:-1]
                facts, records, launches = self._stretch(cupti, MAX_SECONDS)
            self._save("kept", {**facts, "stretch": "phase", "spans": self._spans}, records)
        else:
            self._seek_steady_work(cupti)

    def _seek_steady_work(self, cupti: Any) -> None:
        before: dict[str, int] = {}
        kept, tried, seconds = (False, 0), 0, FIRST_SECONDS
        while tried < MAX_STRETCHES:
            facts, records, launches = self._stretch(cupti, seconds)
            total, cut = sum(launches.values()), self._ending.is_set()
            repeated = sum(count for name, count in launches.items() if name in before)
            steady = total > 0 and repeated >= REPEATED * total
            # What the program's end cuts off may be a mere tail.
            if total and steady >= kept[0] and (not cut or total > kept[1] / 2):
                facts["stretch"] = "steady" if steady else "unsteady"
                self._save("kept", facts, records)
                kept = steady, total
            # Setting up a model repeats kernels too, so PyTorch gets time to reach its steps.
            if steady and tried > 1 and (facts["steps"] or "torch" not in sys.modules):
                return
            before, tried = launches or before, tried + bool(total)
            steps = self._torch.steps
            step = (steps[-1] - steps[-2]) / 1e9 if len(steps) > 1 else 0
            seconds = min(max(STRETCH_SECONDS, MIN_STEPS * step), MAX_SECONDS)
            if self._ending.wait(-time.time() % GRID_SECONDS if total else 0):
                return

    def _stretch(self, cupti: Any, seconds: float) -> tuple[dict[str, Any], bytes, dict[str, int]]:
        try:
            cupti.start()
            began, goes_on = time.time_ns(), self._waiter(seconds)
            self._tracing.set()
            while not cupti.nearly_full and goes_on():
                pass
            ended = time.time_ns()
        finally:
            cupti.stop(self._waiter(_CALL_SECONDS))
        time.sleep(_DRAIN_SECONDS)
        facts, records, launches = cupti.take()
        facts["steps"] = [at for at in self._torch.steps.copy() if began <= at <= ended]
        facts["loads"] = [at for at in self._torch.loads.copy() if began <= at[0] <= ended]
        facts["ended"] = ended
        return facts, records, launches

    def _waiter(self, seconds: float) -> Callable[[], bool]:
        deadline = time.monotonic() + seconds
        return lambda: time.monotonic() < deadline and self._wait()

    def _wait(self) -> bool:
        """False once the program ends."""
        self._torch.wrap()
        if _PHASE and "gpumond.phases" not in sys.modules:  # a script's phase, as `profile` sees it
            self.mark_phase(os.path.exists(f"{_FOLDER}/phase"), wait=False)
        return not self._ending.wait(_POLL_SECONDS)

    def _save(self, state: str, facts: dict[str, Any], records: bytes = b"") -> None:
        rank = next((int(os.environ[n]) for n in _RANKS if os.environ.get(n, "").isdigit()), None)
        path = f"{_FOLDER}/{self._pid}"
        with open(f"{path}.part", "wb") as file:
            file.write(self._json.dumps({"pid": self._pid, "rank": rank, **facts}).encode() + b"\n")
            file.write(records)
        os.rename(f"{path}.part", f"{path}.{state}")


def _helper(name: str) -> Any:
    """Our folder has left the path by now, and other processes are spared these imports."""
    from importlib.util import module_from_spec, spec_from_file_location

    if name in sys.modules:
        return sys.modules[name]
    spec: Any = spec_from_file_location(name, f"{os.path.dirname(__file__)}/{name}.py")
    module = sys.modules[name] = module_from_spec(spec)  # torch.compile looks for it there
    spec.loader.exec_module(module)
    return module


def on_phases(names: list[str]) -> None:
    """`gpumond.phase` calls this with the phases that the process is in."""
    global _in_phase
    _in_phase = _PHASE in names
    if _tracer:
        _tracer.mark_phase(_in_phase)


def _begin() -> None:
    global _tracer
    try:
        _tracer = Tracer()
    except Exception:
        _tracer = None  # the program matters more


def _after_fork() -> None:
    global _tracer
    parent, _tracer = _tracer, None
    if parent and not parent.has_cuda:  # or else the child cannot use CUDA
        _begin()


class _ImportWatch:
    """Finds no module. It starts the thread, so that other Python processes have none."""

    seen = False

    def find_spec(self, name: str, *_: object) -> None:
        if name in ("torch", "cupy") and not self.seen:
            self.seen = True
            _begin()


if os.stat(_FOLDER).st_uid == os.getuid():  # on another node, anyone could have made it
    sys.meta_path.insert(0, _ImportWatch())
    os.register_at_fork(after_in_child=_after_fork)
