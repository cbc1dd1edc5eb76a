"""Notes a traced PyTorch program's steps and waits for data, and sees its own profiler start.

The wrappers stay for good, since torch.compile compiles again when a function changes.
"""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

_MAX_MARKS = 50_000


def _find(module: str, name: str) -> Any:
    """It imports nothing, and finds nothing in a module that is still being imported."""
    return vars(sys.modules[module]).get(name) if module in sys.modules else None


class Torch:
    def __init__(self, before_profiler: Callable[[], None]) -> None:
        self.steps: deque[int] = deque(maxlen=_MAX_MARKS)  # when each ended
        self.loads: deque[tuple[int, int]] = deque(maxlen=_MAX_MARKS)
        self._before_profiler = before_profiler
        self._optimizer = 0
        self._wrapped: set[str] = set()

    @property
    def is_loader_worker(self) -> bool:
        return _find("torch.utils.data._utils.worker", "_worker_info") is not None

    @property
    def is_profiling(self) -> bool:
        return bool(_find("torch.autograd.profiler", "_is_profiler_enabled"))

    def wrap(self) -> None:
        """Whatever has been imported since the last call."""
        for name in "_prepare_profiler", "_enable_profiler":
            self._wrap(sys.modules.get("torch.autograd.profiler"), name, self._profile)
        loader = _find("torch.utils.data.dataloader", "_BaseDataLoaderIter")
        self._wrap(loader, "__next__", self._load)
        if _find("torch.compiler", "is_compiling"):
            optimizer = _find("torch.optim.optimizer", "Optimizer")
            self._wrap(optimizer, "_optimizer_step_code", self._step)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        if name not in self._wrapped and (original := getattr(owner, name, None)):
            self._wrapped.add(name)
            setattr(owner, name, wrapper(original))

    def _profile(self, original: Any) -> Any:
        def start(*arguments: Any, **keywords: Any) -> Any:
            self._before_profiler()
            return original(*arguments, **keywords)

        return start

    def _step(self, original: Any) -> Any:
        is_compiling = _find("torch.compiler", "is_compiling")

        def after_step(optimizer: object) -> None:
            if not is_compiling():  # reading the clock would break the graph
                # With several optimizers, as in a GAN, the first one counts the steps.
                self._optimizer = self._optimizer or id(optimizer)
                if self._optimizer == id(optimizer):
                    self.steps.append(time.time_ns())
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
