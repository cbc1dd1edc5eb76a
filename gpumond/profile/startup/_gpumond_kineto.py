"""Starts and stops PyTorch's profiler, Kineto, for CUDA's activity alone.

It calls the functions beneath `torch.profiler.profile`, which would wait for the GPU, make a
context on GPU 0 and have torch.compile's code mark its calls. The thread that starts the profiler
must stop it. CUDA's activity is recorded for all threads.
"""

# ruff: noqa: PTH208 - pathlib would slow every start
from __future__ import annotations

import ctypes
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_SILENT = "9"  # above all of Kineto's log levels
_DETACH_SECONDS = 10.0


@contextmanager
def _variable(name: str, value: str, default: str = "") -> Iterator[None]:
    """Sets it for native code only, and only for a while."""
    if os.environ.get(name, default) == value:
        yield
        return
    os.putenv(name, value)
    try:
        yield
    finally:
        if name in os.environ:
            os.putenv(name, os.environ[name])
        else:
            os.unsetenv(name)


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))


def after_fork() -> None:
    """Lets the child exit without the destructors that it has inherited, as multiprocessing does.

    Kineto's would wait for good for a thread that only the parent has.
    """
    if not Kineto.has_run:
        return
    libc = ctypes.CDLL(None)
    for function in libc._exit, libc.fcloseall:  # the last runs first; each gets the exit code
        libc.on_exit(function, None)


os.register_at_fork(after_in_child=after_fork)


class Kineto:
    has_run = False

    def __init__(self) -> None:
        self._torch: Any = sys.modules["torch"]
        self._api = self._torch._C._autograd
        self._config = self._torch.autograd.profiler.profile(use_kineto=True).config()
        self._activities = {self._torch.profiler.ProfilerActivity.CUDA}
        self._prepared = False
        self.is_attached = False

    @property
    def is_full(self) -> bool:
        """Older releases of PyTorch do not tell."""
        return bool(getattr(self._api, "_is_kineto_stopped", bool)())

    def can_detach(self, has_graphs: bool) -> bool:
        """PyTorch's own rule: before CUDA 12.6, detaching may crash a program with graphs."""
        version = tuple(map(int, (self._torch.version.cuda or "0").split(".")[:2]))
        return os.environ.get("TEARDOWN_CUPTI") != "0" and (version >= (12, 6) or not has_graphs)

    def prepare(self) -> None:
        """Kineto prints an error unless it is first called by the thread that imported torch."""
        if not self._prepared:
            level = os.environ.get("KINETO_LOG_LEVEL", _SILENT)
            with _variable("KINETO_LOG_LEVEL", level, level if self.is_attached else ""):
                self._api._prepare_profiler(self._config, self._activities)
            self._prepared = self.is_attached = Kineto.has_run = True

    def start(self) -> None:
        self.prepare()
        self._prepared = False
        self._api._enable_profiler(self._config, self._activities)

    def stop(self) -> Any:
        """The result can `save` itself as a Chrome trace."""
        with _variable("TEARDOWN_CUPTI", "0", default="0"):
            return self._api._disable_profiler()

    def launches(self, result: Any) -> Counter[str]:
        """How often each kernel ran."""
        gpu = self._api.DeviceType.CUDA
        names = (event.name() for event in result.events() if event.device_type() == gpu)
        return Counter(name for name in names if not name.startswith(("Memcpy", "Memset")))

    def detach(self) -> None:
        """Unloads CUPTI's hooks, which slow every launch and shut other profilers out.

        Kineto does so after a profile, if TEARDOWN_CUPTI is 1. A thread of its own then waits for
        the next call of CUDA's runtime. Until that thread has ended, an exit would hang and a new
        profile would be empty, so we make the call and wait.
        """
        self.start()
        with _variable("TEARDOWN_CUPTI", "1"):
            before = _threads()
            with suppress(RuntimeError):  # over the records, which we do not need
                self._api._disable_profiler()
            waiting, deadline = _threads() - before, time.monotonic() + _DETACH_SECONDS
            while waiting & _threads() and time.monotonic() < deadline:
                libraries = ctypes.CDLL(self._torch._C.__file__)
                libraries.cudaRuntimeGetVersion(ctypes.byref(ctypes.c_int()))
                time.sleep(0.002)
        self.is_attached = False
