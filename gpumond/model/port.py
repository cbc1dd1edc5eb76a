"""An InfiniBand or RoCE port: what was read from it, what is remembered, and what is wrong."""

from collections.abc import Mapping
from typing import NamedTuple

ACTIVE, GONE = "ACTIVE", "GONE"  # the first is the kernel's word; GONE is no longer listed
PORT_SECONDS = 10.0  # between reads; the counters keep what happens meanwhile


class PciPlace(NamedTuple):
    path: tuple[str, ...] = ()  # the root complex, each bridge, and the device; empty if unknown
    numa: int | None = None


class Port(NamedTuple):
    name: str  # mlx5_3, or mlx4_0:2 for an adapter's later ports
    layer: str = ""  # InfiniBand or Ethernet
    model: str = ""  # the same for like ports of like adapters
    place: PciPlace = PciPlace()


class PortReading(NamedTuple):
    """The mappings hold raw counters by their names. One that could not be read is absent."""

    port: Port
    state: str | None = None
    gbps: float | None = None
    sent_bytes: int | None = None
    downs: Mapping[str, int] = {}
    errors: Mapping[str, int] = {}
    retrains: Mapping[str, int] = {}
    saturated: tuple[str, ...] = ()


class PortEvent(NamedTuple):
    """What a port counted between two readings."""

    time: float
    downs: int = 0
    errors: int = 0
    retrains: int = 0
    seen_down: int = 0  # by its state, which may show a fall one reading before or after a counter

    @property
    def times_down(self) -> int:
        return max(self.downs, self.seen_down)


class KnownPort(NamedTuple):
    """What outlasts a restart. An operator's `clear` leaves the port alone, with nothing known."""

    port: Port
    in_use: bool = False
    best_gbps: float = 0
    events: tuple[PortEvent, ...] = ()  # the recent ones
    faulty_since: float | None = None


class PortFault(NamedTuple):
    """The evidence of a `network_fault`, and what a job's finding says of the port."""

    port: str
    cause: str
    downs: int = 0
    errors: int = 0
    retrains: int = 0
    seconds: float = 0  # within which those were counted; 0 where that is not known
    state: str | None = None
    gbps: float = 0
    expected_gbps: float = 0
    node: str | None = None  # only in a report on a whole job


class PortsMissing(NamedTuple):
    active: int
    expected: int
    inactive: tuple[str, ...]


class PortStatus(NamedTuple):
    """Of a port that is or was in use."""

    name: str
    up: bool | None  # None without a fresh reading
    gbps: float | None
    downs: int | None  # within detect.error-memory
    errors: int | None
    fault: str | None  # its cause
    jobs: Mapping[str, PortFault] = {}  # those that the fault may hold up, by their ids
