"""`gpu_fault` for a PCIe link below what its GPU and the peers can do, or the site expects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf

from gpumond.detect import constants as c
from gpumond.detect.conditions import Condition, of_card
from gpumond.detect.gpu_state import GpuState
from gpumond.detect.node import Node
from gpumond.model.boards import uses_pcie
from gpumond.model.evidence import PcieLink, SlowLink
from gpumond.model.readings import UTILIZATION

_NONE = PcieLink(0, 0)


@dataclass
class _Slot:
    """What one GPU's link has been."""

    model: str | None
    link: PcieLink | None = None
    best: PcieLink = _NONE
    trusted_from: float = inf  # when `link` will be one that was read under load
    fault: SlowLink | None = None
    fault_at: float = -inf

    def note(self, gpu: GpuState, now: float) -> None:
        link, load = _link(gpu), _load(gpu)
        if sum(load) < c.PCIE_LOAD * len(load):
            self.trusted_from = inf
        elif link != self.link and min(load) >= c.PCIE_LOAD:  # so it has only just been read
            self.trusted_from = now
        else:
            before = self.trusted_from if link == self.link else inf
            self.trusted_from = min(before, now + c.TWO_HEALTH_READS)
        self.link, self.best = link, PcieLink(*map(max, self.best, link))


class PcieCheck:
    def __init__(self) -> None:
        self._slots: dict[str, _Slot] = {}  # by Card.key

    def conditions(self, node: Node, now: float) -> Iterator[Condition]:
        for key, gpu in node.gpus.items():
            if "pcie_link_lanes" in gpu.gpu.values and uses_pcie(gpu.card.model):
                if key not in self._slots:
                    self._slots[key] = _Slot(gpu.card.model)
                self._slots[key].note(gpu, now)
            elif key in self._slots:
                self._slots[key].link = None
        for key, slot in self._slots.items():
            if key not in node.gpus:
                continue
            gpu = node.gpus[key]
            if slot.fault and is_outdated(slot.fault, node):
                slot.fault = None
            if slot.link:
                self._judge(gpu, slot, slot.link, _declared_lanes(node), now)
            # An idle link says nothing, so a fault outlasts the job that showed it.
            if slot.fault and now - slot.fault_at < node.thresholds.error_memory:
                yield of_card("gpu_fault", "pcie_link", gpu.card, slot.fault, lingers=False)

    def _judge(self, gpu: GpuState, slot: _Slot, link: PcieLink, lanes: int, now: float) -> None:
        values, model = gpu.gpu.values, gpu.card.model
        most = PcieLink(
            values.get("pcie_link_max_generation", inf), values.get("pcie_link_max_lanes", inf)
        )
        trusted = now >= slot.trusted_from
        awake = trusted or link.generation > c.SAVING_GENERATION
        if link.lanes < lanes and (awake or most.lanes < lanes):
            slot.fault, slot.fault_at = SlowLink(link, PcieLink(0, lanes), declared=True), now
        elif trusted and link != most:
            peers = [s.best for s in self._slots.values() if s is not slot and s.model == model]
            expected = _expected(slot.best, most, peers)
            fault = SlowLink(link, expected._replace(lanes=min(lanes or inf, expected.lanes)))
            slot.fault, slot.fault_at = fault, now
        if slot.fault and _reaches(link, slot.fault.expected):
            slot.fault = None


def is_outdated(fault: SlowLink, node: Node) -> bool:
    """Whether the site now expects another width than the one that the link missed."""
    lanes = _declared_lanes(node)
    return lanes != fault.expected.lanes if fault.declared else 0 < lanes < fault.expected.lanes


def _declared_lanes(node: Node) -> int:
    return node.expect.pcie_width if node.expect else 0


def is_slow(gpu: GpuState, expected: PcieLink) -> bool | None:
    """None where the link was not read, or may only be saving power."""
    if "pcie_link_lanes" not in gpu.gpu.values:
        return None
    if _reaches(_link(gpu), expected):
        return False
    return True if min(_load(gpu)) >= c.PCIE_LOAD else None


def _link(gpu: GpuState) -> PcieLink:
    values = gpu.gpu.values
    return PcieLink(values.get("pcie_link_generation", 0), values["pcie_link_lanes"])


def _load(gpu: GpuState) -> list[float]:
    """Utilization over the last bucket. MIG hides it, but there a process keeps the link awake."""
    if gpu.gpu.instances:
        return [float(bool(gpu.gpu.processes))]
    return [0] if gpu.mode == "stuck" else [*gpu.utilizations, gpu.gpu.values.get(UTILIZATION, 0)]


def _expected(own: PcieLink, most: PcieLink, peers: Sequence[PcieLink]) -> PcieLink:
    """The best that this GPU or a peer has done. NVML's maximum overlooks risers and switches."""
    generation = max(link.generation for link in (own, *peers))
    # No slot is built for generation 1, and peers that have only idled show nothing.
    unproven = generation == 1 or (peers and all(p.generation < own.generation for p in peers))
    if unproven and most.generation < inf:
        generation = most.generation
    lanes = max(link.lanes for link in (own, *peers))
    return PcieLink(min(generation, most.generation), min(lanes, most.lanes))


def _reaches(link: PcieLink, expected: PcieLink) -> bool:
    return link.lanes >= expected.lanes and not 0 < link.generation < expected.generation
