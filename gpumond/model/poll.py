"""The interface to a live source of readings."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from gpumond.model.gpu import Gpu, Link, MigInstance, Process, Values, Xid
from gpumond.model.readings import Tier

# By Card.key. A GPU that may be read has an entry, even when nothing is due.
Due = Mapping[str, Sequence[Tier]]
NO_LIBRARY = "libnvidia-ml.so.1 was not found; is the NVIDIA driver installed?"
NOT_LOADED = "the NVIDIA driver is not loaded"
# A GPU is slow if its cheap tier takes this long, which is hundreds of times the usual.
SLOW_SECONDS = 0.1


class TierResult(NamedTuple):
    """One tier of one GPU."""

    key: str
    tier: Tier
    values: Values = {}
    rejected: tuple[str, ...] = ()  # out of range
    failed: tuple[str, ...] = ()  # supported, but gave an error
    processes: tuple[Process, ...] | None = None
    links: tuple[Link, ...] = ()
    instances: tuple[MigInstance, ...] = ()
    seconds: float = 0  # spent reading it


class XidWatch(NamedTuple):
    """Whether a GPU's XIDs reach us. The driver keeps none for later."""

    watched: bool = False
    supported: bool = True
    missed_seconds: float = 0  # since it was first watched or refused
    recent_gap: float | None = None  # seconds; a gap that ended a short while ago


class DriverFault(NamedTuple):
    """The driver itself is why nothing can be read, and not permissions or our own failure."""

    kind: Literal["error", "silent"]  # it says that it cannot work, or it hangs or crashes
    since: float


class PollResult(NamedTuple):
    gpus: tuple[Gpu, ...] = ()  # every GPU's identity and fault, with no readings
    tiers: Sequence[TierResult] = ()
    xids: Sequence[tuple[str, Xid]] = ()
    up: bool = False
    problem: str | None = None
    version: str | None = None
    restarts: int = 0
    stuck: tuple[int, ...] = ()  # GPUs that hung or crashed NVML, though it then started again
    fault: DriverFault | None = None


class Source(Protocol):
    name: Literal["nvml", "demo"]

    def read(self, due: Due) -> PollResult:
        """Returns within about a second. Late results come with a later poll."""

    def forget(self, key: str) -> None:
        """Stops listing a GPU as lost that the driver no longer counts."""

    def release(self, timeout: float = 0) -> bool:
        """Closes the driver until the next read. False if a hung call still holds it."""

    def xid_watch(self, key: str) -> XidWatch: ...
