"""The simulated node: it stands in for both the `Source` and the `AutoTracker`."""

import zlib
from collections.abc import Callable, Sequence
from typing import Literal

from gpumond.model.gpu import Card, Gpu, MigInstance, Process, Xid
from gpumond.model.job import Allocation, Hold, Job, Owner
from gpumond.model.poll import Due, PollResult, XidWatch
from gpumond.sources.demo.card import GIB, DemoCard
from gpumond.sources.demo.scenarios import WORKS, DemoJob, Role, Scenario

TROUBLE_SECONDS = 480  # how long ago, when the daemon starts, things went wrong
DOUBLE_BIT_ERROR = 48


class DemoNode:
    name: Literal["nvml", "demo"] = "demo"
    settling = False

    def __init__(self, scenario: Scenario, node: str, clock: Callable[[], float]) -> None:
        self._scenario, self._clock = scenario, clock
        self._onset = clock() - TROUBLE_SECONDS
        self._serial = f"demo-{zlib.crc32(node.encode(errors='replace')):08x}"
        self._held = {index for job in scenario.jobs for index in job.gpus}
        self._cards: list[DemoCard] = []
        self._xids_sent = False
        self._allocation = Allocation(
            tuple(self._job(job) for job in scenario.jobs),
            {
                _pid(job, index): Owner("python", job.user, job.id)
                for job in scenario.jobs
                for index in job.gpus
            },
            scheduler="slurm",
            complete=True,
        )

    def read(self, due: Due) -> PollResult:
        now = self._clock()
        if not self._cards:
            self._cards = [self._card(i, now) for i in range(max(7, *self._held) + 1)]
        gpus, results, xids = [], [], []
        for card in self._cards:
            key, role = card.card.key, self.role(card.card.index, now)
            if role.trouble == "lost":
                gpus.append(Gpu(card.card, fault="lost", fault_since=self._onset))
                continue
            gpus.append(Gpu(card.card, instances=card.instances))
            results += [card.read(tier, role, now) for tier in due.get(key, ())]
            if role.trouble == "xid" and not self._xids_sent:
                xids.append((key, Xid(DOUBLE_BIT_ERROR, now)))
        self._xids_sent = now >= self._onset
        return PollResult(tuple(gpus), results, xids, up=True, version="demo")

    def xid_watch(self, key: str) -> XidWatch:
        return XidWatch(watched=True)

    def forget(self, key: str) -> None:
        """No simulated GPU leaves the list."""

    def release(self, timeout: float = 0) -> bool:
        return True

    def update(self, gpus: Sequence[Gpu], now: float) -> Allocation:
        return self._allocation

    def close(self) -> None:
        """There is nothing to stop."""

    def role(self, index: int, now: float) -> Role:
        usual = WORKS if index in self._held else Role()
        return self._scenario.roles.get(index, usual) if now >= self._onset else usual

    def _card(self, index: int, now: float) -> DemoCard:
        jobs = [job for job in self._scenario.jobs if index in job.gpus]
        bus_id = f"00000000:{(0x19 + 0x11 * index) % 256:02X}:00.0"
        card = Card(index, f"GPU-{self._serial}-{index}", "Simulated H200", index, bus_id)
        memory = 96 * GIB // max(1, len(jobs))
        processes = [Process(_pid(job, index), "compute", memory, job.instance) for job in jobs]
        instances = [
            MigInstance(job.instance, uuid, "3g.71gb")
            for job in jobs
            if job.instance is not None and (uuid := self._mig_uuid(job, index))
        ]
        return DemoCard(card, tuple(processes), tuple(instances), now)

    def _job(self, job: DemoJob) -> Job:
        holds = [Hold(f"GPU-{self._serial}-{i}", self._mig_uuid(job, i)) for i in job.gpus]
        uid = 1000 + zlib.crc32(job.user.encode()) % 1000
        return Job(job.id, tuple(holds), job.user, job.account, "gpu", uid, "scontrol")

    def _mig_uuid(self, job: DemoJob, index: int) -> str | None:
        return None if job.instance is None else f"MIG-{self._serial}-{index}-{job.instance}"


def _pid(job: DemoJob, index: int) -> int:
    return int(job.id) * 100 + index
