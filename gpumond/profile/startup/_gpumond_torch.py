"""Notes a traced PyTorch program's steps, loads and graph captures, and sees its profiler start.

The wrappers stay for good, since torch.compile compiles again when a function changes.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_MAX_MARKS = 50_000
_CALL_SECONDS = 1.0  # and a step's time, for the main thread to come out of a call
_CAPTURE_SECONDS = 30.0  # for a graph's capture to end
_QUIET_LOOKS, _MAX_LOOKS = 5, 50  # 20 ms apart
# Where a thread waits for work, and not for the GPU.
_IDLE = re.compile(
    r"/(threading|queue|selectors|socket|ssl|subprocess|connection|futures/thread)\.py$"
)
WAIT_SECONDS = 60.0  # the longest that the program waits for us


def _find(module: str, name: str) -> Any:
    """It imports nothing, and finds nothing in a module that is still being imported."""
    return vars(sys.modules[module]).get(name) if module in sys.modules else None


def _others_are_idle(main_is_held: bool) -> bool:
    """Waits a second for the program's Python threads to run out of work."""
    known = {threading.get_ident(), threading.main_thread().ident if main_is_held else None}
    quiet = 0
    for _ in range(_MAX_LOOKS):
        others = [frame for thread, frame in sys._current_frames().items() if thread not in known]
        quiet = quiet + 1 if all(_IDLE.search(f.f_code.co_filename) for f in others) else 0
        if quiet == _QUIET_LOOKS:
            return True
        time.sleep(0.02)
    return False


class _Hold:
    """Has the main thread wait between two bytecodes, where it is in no CUDA call.

    Python lets it call one C function there, which tests an object's truth. That runs no Python
    code, since torch.compile would trace it.
    """

    def __init__(self) -> None:
        self.arrived, self.released = threading.Lock(), threading.Lock()
        self.arrived.acquire()
        self.released.acquire()
        wait = functools.partial(self.released.acquire, timeout=WAIT_SECONDS)
        calls: Any = map(operator.methodcaller("__call__"), [self.arrived.release, wait])
        run_all = functools.partial(operator.contains, calls, object())  # which gives False
        request = ctypes.py_object(type("Request", (), {"__bool__": staticmethod(run_all)})())
        ctypes.pythonapi["Py_IncRef"](request)  # the call may come at any later time
        ctypes.pythonapi["Py_AddPendingCall"](ctypes.pythonapi.PyObject_IsTrue, request)


class Torch:
    def __init__(self, on_cuda: Callable[[], None], on_profiler: Callable[[], None]) -> None:
        self.steps: deque[int] = deque(maxlen=_MAX_MARKS)  # when each ended
        self.loads: deque[tuple[int, int]] = deque(maxlen=_MAX_MARKS)
        self.step_count = 0
        self.has_graphs = False
        self._on_cuda, self._on_profiler = on_cuda, on_profiler
        self._optimizer = 0
        self._wrapped: set[str] = set()
        self.forget_threads()

    def forget_threads(self) -> None:
        """In a fork's child, which has none of them."""
        self._changed = threading.Condition()
        self._captures: set[int] = set()  # the graphs that are being captured
        self._switching = self._capture_waits = False

    @property
    def is_loader_worker(self) -> bool:
        return _find("torch.utils.data._utils.worker", "_worker_info") is not None

    @property
    def step_seconds(self) -> float:
        """Of the latest step, or 0."""
        return (self.steps[-1] - self.steps[-2]) / 1e9 if len(self.steps) > 1 else 0

    @contextmanager
    def at_rest(self, is_waiting: Callable[[], bool]) -> Iterator[Callable[[], bool]]:
        """Keeps graph captures out, and holds the main thread if it can.

        `is_waiting` says that the program waits for us already. It gives a function that says
        whether all the program's threads are out of CUDA.
        """
        with self._changed:
            self._switching = True
            self._changed.wait_for(lambda: not self._captures, _CAPTURE_SECONDS)
        hold = None if is_waiting() else _Hold()
        try:
            deadline, held = time.monotonic() + _CALL_SECONDS + self.step_seconds, False
            while hold and not (held := hold.arrived.acquire(timeout=0.02)):
                if is_waiting() or self._capture_waits or time.monotonic() > deadline:
                    break
            yield lambda: not self._captures and _others_are_idle(held)
        finally:
            if hold:
                hold.released.release()
            with self._changed:
                self._switching = False
                self._changed.notify_all()

    def wrap(self) -> None:
        """Whatever has been imported since the last call."""
        for name in "_prepare_profiler", "_enable_profiler":
            self._wrap(sys.modules.get("torch.autograd.profiler"), name, self._profile)
        loader = _find("torch.utils.data.dataloader", "_BaseDataLoaderIter")
        self._wrap(loader, "__next__", self._load)
        graph = _find("torch.cuda.graphs", "CUDAGraph")
        self._wrap(graph, "capture_begin", self._begin_capture)
        self._wrap(graph, "capture_end", self._end_capture)
        if _find("torch.compiler", "is_compiling"):
            optimizer = _find("torch.optim.optimizer", "Optimizer")
            self._wrap(optimizer, "_optimizer_step_code", self._step)
        if "_lazy_call" not in self._wrapped and (call := _find("torch.cuda", "_lazy_call")):
            self._wrapped.add("_lazy_call")
            call(self._on_cuda)  # PyTorch calls it when it starts CUDA

    def _wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        if name not in self._wrapped and (original := getattr(owner, name, None)):
            self._wrapped.add(name)
            setattr(owner, name, wrapper(original))

    def _profile(self, original: Any) -> Any:
        def start(*arguments: Any, **keywords: Any) -> Any:
            self._on_profiler()
            return original(*arguments, **keywords)

        return start

    def _begin_capture(self, original: Any) -> Any:
        @functools.wraps(original)
        def begin(graph: object, *arguments: Any, **keywords: Any) -> Any:
            with self._changed:
                self._capture_waits = self.has_graphs = True
                self._changed.wait_for(lambda: not self._switching, WAIT_SECONDS)
                self._capture_waits = False
                result = original(graph, *arguments, **keywords)
                self._captures.add(id(graph))
            return result

        return begin

    def _end_capture(self, original: Any) -> Any:
        @functools.wraps(original)
        def end(graph: object, *arguments: Any, **keywords: Any) -> Any:
            try:
                return original(graph, *arguments, **keywords)
            finally:
                with self._changed:
                    self._captures.discard(id(graph))
                    self._changed.notify_all()

        return end

    def _step(self, original: Any) -> Any:
        is_compiling = _find("torch.compiler", "is_compiling")

        def after_step(optimizer: object) -> None:
            if not is_compiling():  # reading the clock would break the graph
                # With several optimizers, as in a GAN, the first one counts the steps.
                self._optimizer = self._optimizer or id(optimizer)
                if self._optimizer == id(optimizer):
                    self.steps.append(time.time_ns())
                    self.step_count += 1
                original(optimizer)

        return after_step

    def _load(self, original: Any) -> Any:
        def next_batch(loader: object) -> Any:
            began = time.time_ns()
            try:
                return original(loader)
            finally:
                self.loads.append((began, time.time_ns()))

        return next_batch
