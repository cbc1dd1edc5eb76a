"""Notes a traced PyTorch program's steps, loads and graph captures, and sees its profiler start.

The wrappers stay for good, since torch.compile compiles again when a function changes.
"""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_MAX_MARKS = 50_000
_STEP_SECONDS = 5.0  # the longest that we wait for a step to end
_CAPTURE_SECONDS = 30.0  # and for a capture
WAIT_SECONDS = 60.0  # the longest that the program waits for us


def _find(module: str, name: str) -> Any:
    """It imports nothing, and finds nothing in a module that is still being imported."""
    return vars(sys.modules[module]).get(name) if module in sys.modules else None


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
        self._holding = self._held = self._switching = False

    @property
    def is_loader_worker(self) -> bool:
        return _find("torch.utils.data._utils.worker", "_worker_info") is not None

    @property
    def step_seconds(self) -> float:
        """Of the latest step, or 0."""
        return (self.steps[-1] - self.steps[-2]) / 1e9 if len(self.steps) > 1 else 0

    @contextmanager
    def at_rest(self, is_waiting: Callable[[], bool]) -> Iterator[None]:
        """Holds the program between two steps, if it makes any, and outside graph captures.

        A CUDA call that tracing starts or stops in may leave its id to the thread's later calls.
        `is_waiting` says that the program waits for us already.
        """
        patience = min(2 * self.step_seconds + 0.2, _STEP_SECONDS) if self.steps else 0
        deadline = time.monotonic() + patience
        try:
            with self._changed:
                self._holding = True
                while not (self._held or is_waiting()) and time.monotonic() < deadline:
                    self._changed.wait(0.02)
                self._switching = True
                self._changed.wait_for(lambda: not self._captures, _CAPTURE_SECONDS)
            yield
        finally:
            with self._changed:
                self._holding = self._held = self._switching = False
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
                self._changed.wait_for(lambda: not self._switching, WAIT_SECONDS)
                self.has_graphs = True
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
                    self._end_step()
                original(optimizer)

        return after_step

    def _end_step(self) -> None:
        if self._holding and not self._captures:
            with self._changed:
                self._held = self._holding
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._held, WAIT_SECONDS)
        self.steps.append(time.time_ns())
        self.step_count += 1

    def _load(self, original: Any) -> Any:
        def next_batch(loader: object) -> Any:
            began = time.time_ns()
            try:
                return original(loader)
            finally:
                self.loads.append((began, time.time_ns()))

        return next_batch
