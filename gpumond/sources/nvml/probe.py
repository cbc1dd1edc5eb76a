"""Tries a sick GPU again, in a child of its own, so that it cannot hold up the others."""

from gpumond.model.readings import Tier
from gpumond.sources.nvml import messages
from gpumond.sources.nvml.roster import Outage, Roster
from gpumond.sources.nvml.worker import Worker


class Probe:
    def __init__(self, roster: Roster, index: int | None, outage: Outage) -> None:
        self.index, self.outage, self._count = index, outage, roster.count
        others = frozenset(other for other in range(roster.count or 0) if other != index)
        self.worker = Worker(messages.Open(roster.count, others))

    def recovered(self) -> bool | None:
        """None until it is known."""
        for reply in self.worker.listen(0):
            if isinstance(reply, messages.Started) and reply.gpus != self._count:
                return True
            if isinstance(reply, messages.Failed | messages.DriverDown):
                return False
        if self.worker.crashed or self.worker.hung:
            return False
        if self.worker.busy:
            return None
        if self.index is None:
            return False
        if isinstance(self.worker.request, messages.Read):
            return True
        self.worker.ask(messages.Read({self.index: list(Tier)}))
        return None
