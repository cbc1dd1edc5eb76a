"""What a node's ranks did: where their time went, and why one was late with no finding."""

from collections.abc import Collection

from gpumond.analysis.run.names import GpuRef
from gpumond.analysis.stack_time.log import StackLog
from gpumond.detect.constants import IDLE
from gpumond.detect.ranks.history import RankHistory
from gpumond.model.evidence import Strays
from gpumond.model.finding import Finding
from gpumond.model.rank import Diagnosis
from gpumond.model.readings import UTILIZATION
from gpumond.model.snapshot import Frame


class RankLog:
    def __init__(self, node: str | None) -> None:
        self._node, self._history = node, RankHistory()
        self.stacks = StackLog(node)
        self._work: tuple[float, float] | None = None  # without the start-up and the exit

    def add(self, frame: Frame) -> None:
        if frame.ranks:
            self.stacks.add(frame.time, frame.ranks)
            self._history.add(frame.time, frame.ranks, (gpu.card for gpu in frame.gpus))
            if any(gpu.values.get(UTILIZATION, 0) > IDLE for gpu in frame.gpus):
                self._work = self._work[0] if self._work else frame.time, frame.time

    def delays(self) -> list[Diagnosis]:
        """The ranks, if their stacks show that they wait for one another."""
        found = self._history.delays(*self._work) if self._work else ()
        return [one._replace(node=self._node) for one in found]

    def late(self, suspects: Collection[GpuRef], peers: Collection[GpuRef]) -> list[Diagnosis]:
        """The ranks on these GPUs, and why those on the suspects are behind."""
        odd, rest = ([r.card for r in refs if r.node == self._node] for refs in (suspects, peers))
        if not self._work or not odd:
            return []
        start, end = self._work
        asked = Finding("straggler", "info", (*odd, *rest), (*odd,), start, start, Strays(()))
        found = self._history.explain(asked._replace(end=end)).processes
        return [one._replace(node=self._node) for one in found]
