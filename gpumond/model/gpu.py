"""A GPU, and what was last read from it."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

# By the names in `readings`. A reading that we do not have is absent.
Values = Mapping[str, float]

# `failing` answers every call with an error. `denied` is about permissions, not hardware.
Fault = Literal["lost", "reset_needed", "hung", "crashed", "failing", "denied"]


class Card(NamedTuple):
    """What does not change. A log, or a GPU that never answered, may give the index alone."""

    index: int  # type: ignore[assignment]
    uuid: str | None = None
    model: str | None = None
    minor: int | None = None
    pci_bus_id: str | None = None
    serial: str | None = None

    @property
    def key(self) -> str:
        """What jobs and verdicts know this GPU by."""
        return self.uuid or str(self.index)

    def is_named(self, word: str) -> bool:
        """By its index, its UUID, or its PCI bus id with or without the domain."""

        def bus(text: str) -> list[str]:
            return [part.lstrip("0") for part in f"0:{text.lower()}".split(":")[-3:]]

        if ":" in word:
            return bool(self.pci_bus_id) and bus(word) == bus(self.pci_bus_id or "")
        return word.lower() in (str(self.index), self.key.lower())


class Process(NamedTuple):
    pid: int
    kind: Literal["compute", "graphics", "mps"] = "compute"
    memory_bytes: int | None = None
    gpu_instance: int | None = None
    compute_instance: int | None = None


class Link(NamedTuple):
    """One NVLink."""

    number: int
    state: Literal["up", "asleep", "down"] | None = None
    speed_bytes_per_second: float | None = None
    version: str | None = None
    remote_type: str | None = None  # gpu, switch or npu
    remote_bus_id: str | None = None
    remote_link: int | None = None
    capabilities: Mapping[str, bool] = {}
    # {transmit,receive}_{bytes_total,raw_bytes_total,bytes_per_second}
    traffic: Values = {}
    errors: Values = {}  # counts by type
    bit_error_rates: Values = {}  # of NVLink 5: effective and symbol


class MigInstance(NamedTuple):
    """A compute instance. Those of one GPU instance share its memory and its readings."""

    gpu_instance: int
    uuid: str
    profile: str | None = None  # such as 1g.10gb
    values: Values = {}
    compute_instance: int | None = None


class Xid(NamedTuple):
    code: int
    time: float


class Gpu(NamedTuple):
    card: Card
    values: Values = {}
    read_at: float | None = None  # of the cheap tier; the same in two frames means no new reading
    rejected: tuple[str, ...] = ()  # readings that were dropped because they cannot be true
    processes: tuple[Process, ...] | None = None  # None where unknown
    links: tuple[Link, ...] = ()
    instances: tuple[MigInstance, ...] = ()
    xids: tuple[Xid, ...] = ()  # since the frame before
    fault: Fault | None = None
    fault_since: float | None = None
    link_totals: Values = {}  # the links' counters of traffic and errors, summed by name

    def instance_of(self, process: Process) -> MigInstance | None:
        for instance in self.instances:
            ids = {instance.compute_instance, process.compute_instance} - {None}
            if instance.gpu_instance == process.gpu_instance and len(ids) < 2:
                return instance
        return None
