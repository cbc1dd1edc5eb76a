"""Follows a traced program's imports, and starts the tracer when PyTorch starts CUDA.

Nothing that fails here may reach the program; `profile` then says that there is no trace.
"""

# ruff: noqa: PTH116, PTH120 - pathlib would slow every start
from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

_FOLDER, _PHASE = os.environ["GPUMOND_TRACE"], os.environ.get("GPUMOND_TRACE_PHASE")
_torch: Any = None
_tracer: Any = None
_problem = ""  # why we stand aside
_in_phase = False


def _helper(name: str) -> Any:
    """Our folder has left the path by now, and other processes are spared these imports."""
    from importlib.util import module_from_spec, spec_from_file_location

    if (name := f"_gpumond_{name}") in sys.modules:
        return sys.modules[name]
    spec: Any = spec_from_file_location(name, f"{os.path.dirname(__file__)}/{name}.py")
    module = sys.modules[name] = module_from_spec(spec)  # torch.compile looks for it there
    spec.loader.exec_module(module)
    return module


def on_phases(names: list[str]) -> None:
    """`gpumond.phase` calls this with the phases that the process is in."""
    global _in_phase
    _in_phase = _PHASE in names
    if _tracer and _PHASE:
        with suppress(Exception):
            _tracer.mark_phase(_in_phase)


def _on_cuda() -> None:
    global _tracer
    with suppress(Exception):
        if _torch.is_loader_worker:
            return
        _torch.wrap()
        for name in filter(os.environ.get, _helper("others").VARIABLES):
            _stand_aside(f"it runs under another profiler, which has set {name}")
        tracer = _helper("tracer").Tracer(_FOLDER, _PHASE, _torch, _helper("kineto").Kineto())
        tracer.begin(_in_phase, _problem)
        _tracer = tracer


def _stand_aside(problem: str) -> None:
    global _problem
    _problem = _problem or problem
    if _tracer:
        _tracer.stand_aside(problem)


def _on_client(name: str) -> None:
    _stand_aside(f"it has a profiler of its own in {name}")


def _after_fork() -> None:
    global _tracer
    _tracer = None  # the child of a process that has started CUDA cannot use it
    if _torch:
        _torch.forget_threads()


class _ImportWatch:
    """Finds no module."""

    _seen = _watches_libraries = False

    def find_spec(self, name: str, *_: object) -> None:
        with suppress(Exception):
            if name == "torch" and not self._seen:
                self._seen = True
                self._before_torch()
            elif _torch:
                self._with_torch(name)

    def _before_torch(self) -> None:
        global _torch
        others = _helper("others")
        for client in filter(None, [*sys.modules.keys() & others.MODULES, others.loaded_client()]):
            _on_client(client)
        _torch = _helper("torch").Torch(_on_cuda, lambda: _stand_aside("it runs its own profiler"))

    def _with_torch(self, name: str) -> None:
        others = _helper("others")
        _torch.wrap()
        if name in others.MODULES:
            _on_client(name)
        if "torch.cuda" in sys.modules and not self._watches_libraries:  # it has loaded its own
            self._watches_libraries = True
            others.watch_libraries(_on_client)


if os.stat(_FOLDER).st_uid == os.getuid():  # on another node, anyone could have made it
    sys.meta_path.insert(0, _ImportWatch())
    os.register_at_fork(after_in_child=_after_fork)
