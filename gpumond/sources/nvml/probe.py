"""Retries a failed GPU in a separate child, so that a hang cannot block the others' readings."""

from gpumond.model.poll import TierResult
from gpumond.model.readings import Tier
from gpumond.sources.nvml import messages
from gpumond.sources.nvml.inventory import Inventory, Outage
from gpumond.sources.nvml.worker import Worker


class Probe:
    def __init__(self, inventory: Inventory, index: int | None, outage: Outage) -> None:
        self.index, self.outage, self._count = index, outage, inventory.count
        others = frozenset(other for other in range(inventory.count or 0) if other != index)
        self._tiers_read = 0
        self.worker = Worker(messages.Open(inventory.count, others))

    def recovered(self) -> bool | None:
        """None until it is known."""
        for reply in self.worker.receive(0):
            if isinstance(reply, messages.Started) and reply.gpus != self._count:
                return True
            if isinstance(reply, messages.Failed | messages.DriverDown):
                return False
            self._tiers_read += isinstance(reply, TierResult)
        if self.worker.crashed or self.worker.hung:
            return False
        if self.worker.busy:
            return None
        if self.index is None:
            return False
        if self._tiers_read >= len(Tier):
            return True
        # A slow read goes on after Done, and only an open request can show that it hangs.
        again = isinstance(self.worker.request, messages.Read)
        self.worker.send(messages.Read({} if again else {self.index: list(Tier)}))
        return None
