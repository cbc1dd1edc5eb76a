"""The messages between the daemon and its NVML child."""

import pickle
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpumond.model.gpu import Card, Fault, MigInstance
from gpumond.model.poll import TierResult
from gpumond.model.readings import Tier

LENGTH_BYTES = 4


class Open(NamedTuple):
    """The first request. The indexes to skip hold only while there are still `gpus` GPUs."""

    gpus: int | None
    skip: frozenset[int]


class Read(NamedTuple):
    tiers: Mapping[int, Sequence[Tier]]  # by index


class Started(NamedTuple):
    gpus: int
    version: str | None


class Opened(NamedTuple):
    card: Card
    instances: tuple[MigInstance, ...]


class Calling(NamedTuple):
    """Sent before a GPU's NVML calls, so that a hang or a crash can be traced to that GPU."""

    gpu: int | None


class Failed(NamedTuple):
    gpu: int
    fault: Fault


class XidSeen(NamedTuple):
    key: str
    code: int


class DriverDown(NamedTuple):
    problem: str


class Done(NamedTuple):
    pass


Request = Open | Read
Reply = Started | Opened | Calling | TierResult | Failed | XidSeen | DriverDown | Done


def pack(message: Request | list[Reply]) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(LENGTH_BYTES, "big") + data
