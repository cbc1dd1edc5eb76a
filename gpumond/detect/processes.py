"""Gives findings the processes on their GPUs, and what the samples of those show."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpumond.detect.node import Node
from gpumond.model.finding import HELD_UP, Finding
from gpumond.model.gpu import Card
from gpumond.model.rank import Diagnosis, RankSample

if TYPE_CHECKING:
    from gpumond.detect.ranks.history import RankHistory


class ProcessCheck:
    def __init__(self) -> None:
        self.pending: list[tuple[float, tuple[RankSample, ...]]] = []  # since the last verdict
        self._history: RankHistory | None = None  # a log has no ranks, and is spared the import
        self._listed: dict[object, tuple[Diagnosis, ...]] = {}  # by finding, at the last verdict
        self._pods: dict[object, tuple[str, ...]] = {}  # likewise
        self._launchers: dict[str | None, int | None] = {}  # by job, at the last verdict

    def explain(self, node: Node, findings: list[Finding]) -> Iterator[Finding]:
        pending, self.pending = self.pending, []
        if pending:
            from gpumond.detect.ranks.history import RankHistory

            self._history = self._history or RankHistory()
            for time, samples in pending:
                self._history.add(time, samples, (gpu.card for gpu in node.gpus.values()))
        before, self._listed = self._listed, {}
        pods_before, self._pods = self._pods, {}
        earlier, self._launchers = self._launchers, {j.id: j.launcher for j in node.allocation.jobs}
        launchers = earlier | self._launchers  # a finding may end because its job has
        for finding in map(self._history.explain, findings) if self._history else findings:
            if launcher := launchers.get(finding.job_id):
                finding = finding._replace(launcher=launcher)
            key = finding.kind, finding.raised, finding.job_id, finding.gpus[:1]
            if finding.end is None:  # afterwards its GPUs may have another job
                self._listed[key] = _listed(node, finding)
                self._pods[key] = _pods(node, finding)
            if pods := self._pods.get(key) or pods_before.get(key):
                finding = finding._replace(pods=pods)
            listed = finding.processes or self._listed.get(key) or before.get(key, ())
            yield finding._replace(processes=listed)


def _pods(node: Node, finding: Finding) -> tuple[str, ...]:
    if finding.kind == "stray_process":  # the GPU's holder is not the one to blame
        return ()
    suspects = {card.key for card in finding.suspects}
    holders = (one for one in node.allocation.pods if one.hold.gpu in suspects)
    return tuple(sorted({one.name for one in holders if finding.job_id in (None, one.job_id)}))


def _listed(node: Node, finding: Finding) -> tuple[Diagnosis, ...]:
    """All that is known without samples, as where /proc does not show the driver's pids."""
    cards: dict[int, set[Card]] = {}
    for gpu in node.gpus.values():
        for process in gpu.gpu.processes or ():
            owner = node.allocation.owners.get(process.pid)
            if process.pid and not (owner and owner.infrastructure):
                cards.setdefault(process.pid, set()).add(gpu.card)
    suspects = set(finding.suspects if finding.kind in HELD_UP else ())
    return tuple(
        Diagnosis(pid, gpu=next(iter(own)) if len(own) == 1 else None, suspect=own <= suspects)
        for pid, own in cards.items()
        if not own.isdisjoint(finding.gpus)
    )
