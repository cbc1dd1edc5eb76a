"""Reads one GPU, a tier at a time. Child only."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from gpumond.model.gpu import Card, Gpu, Link, MigInstance, Process, Values
from gpumond.model.poll import SLOW_SECONDS, TierResult
from gpumond.model.readings import GRAPHICS_ACTIVITY, MAX_CLOCK, UTILIZATION, Tier, possible
from gpumond.sources.nvml.calls import CallError, GpuError, Nvml
from gpumond.sources.nvml.links import Links
from gpumond.sources.nvml.plan import GpmSampler, QueryPlan
from gpumond.sources.nvml.readings import MIG_READINGS, READINGS
from gpumond.sources.nvml.samples import Samples

_NO_INSTANCE = 0xFFFFFFFF
_CHEAP_CALLS = 8
_SM_CLOCK = 1
_PROCESS_LISTS: dict[Literal["compute", "graphics", "mps"], str] = {
    "compute": "ComputeRunningProcesses",
    "graphics": "GraphicsRunningProcesses",
    "mps": "MPSComputeRunningProcesses",
}
_QUERIES = {name: reading.queries for name, reading in READINGS.items()}
_MIG_QUERIES = {name: _QUERIES[name] for name in MIG_READINGS}


class Instance(NamedTuple):
    identity: MigInstance
    handle: Any
    plan: QueryPlan[str]

    def read(self, tier: Tier) -> MigInstance:
        return self.identity._replace(values=possible(self.plan.read(tier)[0]))


class Device:
    """Opening a GPU reads only its identity, since it may belong to another job."""

    def __init__(self, nvml: Nvml, index: int) -> None:
        self._nvml = nvml
        try:
            self.handle = nvml.call("nvmlDeviceGetHandleByIndex", index)
        except CallError as error:
            raise GpuError("denied" if error.denied else "failing") from error
        self.card = Card(
            index,
            uuid=nvml.get("UUID", self.handle),
            model=nvml.get("Name", self.handle),
            minor=nvml.get("MinorNumber", self.handle),
            pci_bus_id=nvml.bus_id("PciInfo", self.handle),
            serial=nvml.get("Serial", self.handle) or None,
        )
        self._plan = QueryPlan(nvml, self.handle, _QUERIES)
        self._samples = Samples(nvml, self.handle)
        self._max_mhz: int | None = None
        self._links: Links | None = None
        self._instances: list[Instance] = []
        self._find_instances()

    def identity(self) -> Gpu:
        return Gpu(self.card, instances=tuple(instance.identity for instance in self._instances))

    def read(self, tier: Tier) -> TierResult:
        start = self._nvml.clock()
        if tier == Tier.HEALTH:
            self._find_instances()
        answered, failed = self._plan.read(tier)
        if tier == Tier.CHEAP and failed and not answered:
            raise GpuError("failing")
        values = possible(answered)
        return TierResult(
            self.card.key,
            tier,
            {**values, **self._further_values(tier, values)},
            rejected=tuple(name for name in answered if name not in values),
            failed=tuple(failed),
            processes=self._processes() if tier == Tier.ACTIVITY else None,
            links=self._read_links(tier),
            instances=tuple(instance.read(tier) for instance in self._instances),
            seconds=self._nvml.clock() - start,
        )

    def is_quick(self) -> bool:
        """Makes a single call, which also shows if the GPU has been lost."""
        start = self._nvml.clock()
        self._nvml.get("PowerUsage", self.handle)
        return self._nvml.clock() - start < SLOW_SECONDS / _CHEAP_CALLS

    def _further_values(self, tier: Tier, values: Values) -> Values:
        """What waiting, the step and FLOP utilization are worked out from."""
        if tier == Tier.CHEAP:
            return self._samples.read(values.get(UTILIZATION))
        if tier != Tier.ACTIVITY:
            return {}
        if GRAPHICS_ACTIVITY not in values:
            return self._samples.mean_utilization()
        self._max_mhz = self._max_mhz or self._nvml.get("MaxClockInfo", self.handle, _SM_CLOCK)
        return possible({MAX_CLOCK: 1e6 * self._max_mhz}) if self._max_mhz else {}

    def _read_links(self, tier: Tier) -> tuple[Link, ...]:
        if tier not in (Tier.ACTIVITY, Tier.HEALTH):
            return ()
        self._links = self._links or Links(self._nvml, self.handle)
        return self._links.traffic() if tier == Tier.ACTIVITY else self._links.health()

    def _find_instances(self) -> None:
        found = list(self._enumerate_instances())
        if [new.identity for new in found] == [old.identity for old in self._instances]:
            return
        for instance in self._instances:
            instance.plan.gpm.free()
        self._instances = found
        # MIG changes what works.
        self._plan = QueryPlan(self._nvml, self.handle, _QUERIES, self._plan.gpm)

    def _enumerate_instances(self) -> Iterator[Instance]:
        get = self._nvml.get
        if not (get("MigMode", self.handle) or [0])[0]:
            return
        for slot in range(get("MaxMigDeviceCount", self.handle) or 0):
            if (handle := get("MigDeviceHandleByIndex", self.handle, slot)) is None:
                continue
            number, uuid = get("GpuInstanceId", handle), get("UUID", handle)
            if number is not None and uuid:
                profile = (get("Name", handle) or "").partition(" MIG ")[2]
                part = get("ComputeInstanceId", handle)
                identity = MigInstance(number, uuid, profile or None, compute_instance=part)
                gpm = GpmSampler(self._nvml, self.handle, number)
                yield Instance(identity, handle, QueryPlan(self._nvml, handle, _MIG_QUERIES, gpm))

    def _processes(self) -> tuple[Process, ...] | None:
        # Under MIG, the card's own handle lists processes only to the privileged.
        handles = [instance.handle for instance in self._instances] or [self.handle]
        found: dict[tuple[int, ...], Process] = {}
        for handle in handles:
            for kind, function in _PROCESS_LISTS.items():
                listed = self._nvml.get(function, handle)
                if listed is None:  # an old driver, or a burst of new processes
                    listed = self._nvml.get(f"{function}_v2", handle)
                if listed is None and kind == "compute":
                    return None
                for info in listed or ():
                    ids = info.gpuInstanceId, info.computeInstanceId
                    place = [None if number == _NO_INSTANCE else number for number in ids]
                    process = Process(info.pid, kind, info.usedGpuMemory, *place)
                    found.setdefault((info.pid, *ids), process)
        return tuple(found.values())
