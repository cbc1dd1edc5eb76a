"""Sees that a program uses another profiler. CUPTI, which they all build on, serves only one."""

# ruff: noqa: PTH119, PTH123 - pathlib would slow every start
from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader
from typing import Any

# Set by nsys, ncu and other injected tools, and for PyTorch's profiling on demand.
VARIABLES = (
    "CUDA_INJECTION64_PATH",
    "NSYS_PROFILING_SESSION_ID",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
    "KINETO_USE_DAEMON",
)
# These open CUPTI only when they begin to profile.
MODULES = "cupti", "triton.profiler", "jax_plugins"
_IN_LIBTORCH = "_ZN2at15get_num_threadsEv"  # at::get_num_threads()
_open = ctypes.CDLL.__init__


def _uses_cupti(path: str) -> bool:
    """Whether a loaded library is CUPTI or links to it, other than through PyTorch."""
    library = ctypes.CDLL.__new__(ctypes.CDLL)
    with suppress(OSError):
        _open(library, path, os.RTLD_NOLOAD)
        return hasattr(library, "cuptiSubscribe") and not hasattr(library, _IN_LIBTORCH)
    return False


def loaded_client() -> str | None:
    """Call it before PyTorch loads its own copy of CUPTI."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line[line.find("/") :].rstrip("\n") for line in maps if ".so" in line}
    return next((os.path.basename(path) for path in sorted(paths) if _uses_cupti(path)), None)


def watch_libraries(found: Callable[[str], None]) -> None:
    """Calls `found` once a client of CUPTI is loaded, and so before the program can call it."""
    create = ExtensionFileLoader.create_module

    def check(path: str | None) -> None:
        if path and _uses_cupti(path):
            found(os.path.basename(path))

    def open_library(library: ctypes.CDLL, *arguments: Any, **keywords: Any) -> None:
        _open(library, *arguments, **keywords)
        check(library._name)

    def create_module(loader: ExtensionFileLoader, spec: Any) -> Any:
        module = create(loader, spec)
        check(spec.origin)
        return module

    ctypes.CDLL.__init__ = open_library  # type: ignore[assignment, method-assign]
    ExtensionFileLoader.create_module = create_module  # type: ignore[assignment, method-assign]
