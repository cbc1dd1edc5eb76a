"""Calls into NVML, with its many errors sorted into the few that matter. Child only."""

import ctypes
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import pynvml

from gpumond.model.gpu import Fault
from gpumond.model.poll import NO_LIBRARY, NOT_LOADED

# Invalid argument, not supported, no permission, no such function, old struct, deprecated.
_UNSUPPORTED = {2, 3, 4, 13, 25, 26}
_DENIED = {4, 17}
_FAULTS: dict[int, Fault] = {15: "lost", 16: "reset_needed", 28: "lost"}
_DRIVER_GONE = {
    1: "NVML is no longer initialised; was the driver reloaded?",
    9: NOT_LOADED,
    12: NO_LIBRARY,
    18: "NVML library and driver version mismatch; reload the driver or reboot",
}
_NO_FABRIC, _COMPLETED = 0, 3
# The binding's name for the versioned struct moves on to layouts that older drivers refuse.
_FABRIC_V2 = 0x02000024
_FABRIC_MEMBERS: list[tuple[str, Any]] = [
    ("cluster", ctypes.c_uint8 * 16),
    ("status", ctypes.c_uint),
    ("clique", ctypes.c_uint),
    ("state", ctypes.c_uint8),
]


class _Fabric(ctypes.Structure):
    _fields_ = _FABRIC_MEMBERS


class _Fabric2(ctypes.Structure):
    _fields_ = [("version", ctypes.c_uint), *_FABRIC_MEMBERS, ("health_mask", ctypes.c_uint)]


class CallError(Exception):
    """This call gave no answer, but others may."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code
        self.unsupported = code in _UNSUPPORTED
        self.denied = code in _DENIED


class GpuError(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class DriverError(Exception):
    pass


def error_for(code: int) -> Exception:
    if code in _DRIVER_GONE:
        return DriverError(_DRIVER_GONE[code])
    return GpuError(_FAULTS[code]) if code in _FAULTS else CallError(code)


class Nvml:
    def __init__(self, between_calls: Callable[[], None] = lambda: None) -> None:
        self._between_calls = between_calls
        self._seconds_away = 0.0

    def clock(self) -> float:
        """Stands still between two calls, where other GPUs may be read."""
        return time.perf_counter() - self._seconds_away

    def call(self, function: str, *args: Any) -> Any:
        before = self.clock()
        self._between_calls()
        self._seconds_away = time.perf_counter() - before
        try:
            return getattr(pynvml, function)(*args)
        except pynvml.NVMLError as error:
            raise error_for(error.value) from error
        except (AttributeError, UnicodeDecodeError, pynvml.NVMLLibraryMismatchError) as error:
            raise CallError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND) from error

    def get(self, function: str, *args: Any) -> Any:
        """nvmlDeviceGet<function>, or None."""
        try:
            return self.call(f"nvmlDeviceGet{function}", *args)
        except CallError:
            return None

    def bus_id(self, function: str, *args: Any) -> str | None:
        info = self.get(function, *args)
        try:
            return (info and info.busId) or None
        except UnicodeDecodeError:
            return None

    def fabric(self, handle: Any, version: int) -> SimpleNamespace:
        """The GPU's standing in its NVSwitch fabric. What means nothing in its state is None."""
        info, suffix = (_Fabric2(_FABRIC_V2), "V") if version == 2 else (_Fabric(), "")
        self.call(f"nvmlDeviceGetGpuFabricInfo{suffix}", handle, ctypes.byref(info))
        has_fabric = info.state != _NO_FABRIC
        return SimpleNamespace(
            state=info.state if has_fabric else None,
            status=info.status if info.state == _COMPLETED else None,
            health_mask=info.health_mask if has_fabric and version == 2 else None,
        )
