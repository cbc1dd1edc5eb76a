"""The messages between the daemon and its NVML child."""

import pickle
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpumond.model.gpu import Fault, Gpu
from gpumond.model.poll import TierResult
from gpumond.model.readings import Tier

LENGTH_BYTES = 4


class Open(NamedTuple):
    """The first request. The indexes to skip hold only while there are still `gpus` GPUs."""

    gpus: int | None
    skip: frozenset[int]
    watch: frozenset[str] = frozenset()  # by Card.key; their XIDs are watched once they are open


class Read(NamedTuple):
    tiers: Mapping[int, Sequence[Tier]]  # by index; a GPU with none due is still watched
    recount: bool = False


class Started(NamedTuple):
    gpus: int
    version: str | None


class Counted(NamedTuple):
    by_nvml: int
    by_kernel: int


class Calling(NamedTuple):
    """Sent before a GPU's NVML calls, so that a hang or a crash can be traced to that GPU."""

    gpu: int | None


class Failed(NamedTuple):
    gpu: int
    fault: Fault


class XidSeen(NamedTuple):
    key: str
    code: int
    at: float  # time.monotonic()


class Watching(NamedTuple):
    """Sent when a GPU's XIDs begin or cease to be watched, or cannot be."""

    key: str
    watched: bool
    supported: bool = True


class DriverDown(NamedTuple):
    problem: str
    is_broken: bool = False  # the driver is to blame


class Done(NamedTuple):
    pass


Request = Open | Read
Event = XidSeen | Watching  # these come at any time, unasked
# A Gpu is the identity of one that has been opened.
Reply = Started | Counted | Gpu | Calling | TierResult | Failed | Event | DriverDown | Done


def pack(message: Request | list[Reply]) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(LENGTH_BYTES, "big") + data
