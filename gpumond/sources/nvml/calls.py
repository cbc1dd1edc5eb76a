"""Calls into NVML, with its many errors sorted into the few that matter. Child only."""

import time
from collections.abc import Callable
from typing import Any

import pynvml

from gpumond.model.gpu import Fault

# Invalid argument, not supported, no permission, no such function, old struct, deprecated.
_UNSUPPORTED = {2, 3, 4, 13, 25, 26}
_DENIED = {4, 17}
_GPU_GONE = {15, 16, 28}
_DRIVER_GONE = {
    1: "NVML is no longer initialised; was the driver reloaded?",
    9: "the NVIDIA driver is not loaded",
    12: "libnvidia-ml.so.1 was not found; is the NVIDIA driver installed?",
    18: "NVML library and driver version mismatch; reload the driver or reboot",
}


class CallError(Exception):
    """This call gave no answer, but others may."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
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
    return GpuError("lost") if code in _GPU_GONE else CallError(code)


class Nvml:
    def __init__(self, heartbeat: Callable[[], None]) -> None:
        self._heartbeat = heartbeat
        self._heartbeat_at = time.monotonic()

    def call(self, function: str, *args: Any) -> Any:
        # The heartbeat keeps the daemon from taking many slow calls for a hang.
        if (now := time.monotonic()) - self._heartbeat_at > 1:
            self._heartbeat_at = now
            self._heartbeat()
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
