"""The checks of a node's health and of its allocations. Each gives the conditions that it sees."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from math import inf

from gpumond.detect.conditions import Condition
from gpumond.detect.constants import NARROW_PCIE
from gpumond.detect.faults import XidMemory, gpu_faults, sensor_faults
from gpumond.detect.holding import IdleCheck, stray_processes
from gpumond.detect.imbalance import Causes
from gpumond.detect.links import LinkCheck
from gpumond.detect.node import Node
from gpumond.detect.thresholds import Thresholds
from gpumond.detect.throttling import ThrottlingCheck


class Checks:
    def __init__(self, node: Node, thresholds: Thresholds) -> None:
        self.xids = XidMemory(thresholds.error_memory)
        self._node, self._thresholds = node, thresholds
        self._links = LinkCheck(thresholds.error_memory)
        self._throttling = ThrottlingCheck()
        self._idle: dict[Hashable, IdleCheck] = {}
        self.by_name: dict[str, Callable[[float], Iterable[Condition]]] = {
            "xid": self.xids.conditions,
            "gpu_fault": self._gpu_faults,
            "sensor_fault": self._sensor_faults,
            "throttled": self._throttled,
            "nvlink_degraded": self._degraded_links,
            "idle_allocation": self._idle_allocations,
            "stray_process": self._stray_processes,
        }

    def causes(self, conditions: Collection[Condition]) -> Causes:
        """What could explain that others wait for a GPU."""
        causes = {}
        for key, gpu in self._node.gpus.items():
            lanes = gpu.gpu.values.get("pcie_link_lanes", inf)
            if lanes <= NARROW_PCIE * gpu.gpu.values.get("pcie_link_max_lanes", 0):
                causes[key] = "link"
        for kind, cause in ("nvlink_degraded", "link"), ("throttled", "slowed"):
            serious = (one for one in conditions if one.kind == kind and one.severity != "info")
            causes.update({card.key: cause for one in serious for card in one.gpus})
        return causes

    def _gpu_faults(self, now: float) -> Iterator[Condition]:
        for group in self._node.groups.values():
            for gpu in group.gpus:
                yield from gpu_faults(gpu.gpu, group.job_id)

    def _sensor_faults(self, now: float) -> Iterator[Condition]:
        for gpu in self._node.gpus.values():
            if gpu.mode == "stuck" or gpu.bucket.rejected or gpu.gpu.rejected:
                yield from sensor_faults(gpu)

    def _throttled(self, now: float) -> Iterator[Condition]:
        for gpu in self._node.gpus.values():
            self._throttling.note_limit(gpu)
        for group in self._node.groups.values():
            yield from self._throttling.conditions(group.gpus, group.job_id)

    def _degraded_links(self, now: float) -> list[Condition]:
        return self._links.conditions([gpu.gpu for gpu in self._node.gpus.values()], now)

    def _idle_allocations(self, now: float) -> Iterator[Condition]:
        node, before = self._node, self._idle
        findings = (c.finding for g in node.groups.values() for c in (g.hang, g.imbalance))
        held_up = {card for finding in findings if finding for card in finding.gpus}
        running = {(job.id, job.run): job for job in node.allocation.jobs if not job.suspended}
        self._idle = {n: before.get(n) or IdleCheck(self._thresholds.idle_after) for n in running}
        for name, job in running.items():
            yield from self._idle[name].conditions(job, node.gpus, held_up, now)

    def _stray_processes(self, now: float) -> Iterator[Condition]:
        for gpu in self._node.gpus.values():
            if gpu.gpu.processes:
                yield from stray_processes(gpu.gpu, gpu.job_ids, self._node.allocation)
