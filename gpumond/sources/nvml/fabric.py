"""Reads how a GPU stands in its NVSwitch fabric. Child only."""

import ctypes
from typing import Any

from gpumond.sources.nvml.calls import Nvml

_NO_FABRIC, _COMPLETED = 0, 3
# The binding's name for the versioned struct moves on to layouts that older drivers refuse.
_VERSION_2 = 0x02000024
_MEMBERS: list[tuple[str, Any]] = [
    ("cluster", ctypes.c_uint8 * 16),
    ("status", ctypes.c_uint),
    ("clique", ctypes.c_uint),
    ("state", ctypes.c_uint8),
]


class _Info(ctypes.Structure):
    _fields_ = _MEMBERS


class _Info2(ctypes.Structure):
    _fields_ = [("version", ctypes.c_uint), *_MEMBERS, ("health_mask", ctypes.c_uint)]


def read_fabric(nvml: Nvml, handle: Any, version: int) -> dict[str, float]:
    """The members that mean something in the present state."""
    info, suffix = (_Info2(_VERSION_2), "V") if version == 2 else (_Info(), "")
    nvml.call(f"nvmlDeviceGetGpuFabricInfo{suffix}", handle, ctypes.byref(info))
    if info.state == _NO_FABRIC:
        return {}
    members = {"state": info.state}
    if info.state == _COMPLETED:
        members["status"] = info.status
    if version == 2:
        members["health_mask"] = info.health_mask
    return members
