"""Which GPUs the node has, and which of them are not polled because they have failed."""

from collections.abc import Container
from dataclasses import dataclass

from gpumond.model.gpu import Card, Fault, Gpu

MIN_BACKOFF = 10.0
MAX_BACKOFF = 300.0


@dataclass
class Outage:
    fault: Fault
    since: float
    confirmed: bool  # False while the driver as a whole may be the cause
    retry_at: float

    def retry_later(self, now: float) -> None:
        self.retry_at = now + min(max(MIN_BACKOFF, (now - self.since) / 4), MAX_BACKOFF)


class Inventory:
    def __init__(self) -> None:
        self.count: int | None = None
        self.outages: dict[int, Outage] = {}  # by index
        self.present: dict[int, Gpu] = {}  # by index; identity only
        self._vanished: dict[str, tuple[Card, Outage]] = {}
        self._before: list[Card] = []
        self._unlisted: Outage | None = None  # of GPUs that the kernel has and NVML does not

    def gpus(self) -> tuple[Gpu, ...]:
        present = [_flag(gpu, self.outages.get(i)) for i, gpu in sorted(self.present.items())]
        return (*present, *(_flag(Gpu(card), outage) for card, outage in self._vanished.values()))

    def begin_enumeration(self, count: int) -> None:
        self._before += [gpu.card for gpu in self.present.values() if gpu.card.uuid]
        if count != self.count:  # the indexes have shifted
            self.count, self.outages, self.present = count, {}, {}

    def end_enumeration(self, now: float) -> None:
        keys = {gpu.card.key for gpu in self.present.values()}
        gone = {card.key: (card, Outage("lost", now, True, now)) for card in self._before}
        self._vanished = {k: v for k, v in (gone | self._vanished).items() if k not in keys}
        self._before = []

    def note_kernel_count(self, count: int, now: float) -> None:
        """NVML may keep the list that it started with, so only a new child can tell."""
        if count <= (self.count or 0):
            self._unlisted = None
        elif not self._unlisted:
            self._unlisted = Outage("lost", now, True, now)

    def forget(self, key: str) -> bool:
        """Says whether that GPU had vanished."""
        return self._vanished.pop(key, None) is not None

    def quarantine(self, index: int, fault: Fault, now: float, confirmed: bool) -> None:
        self.present.setdefault(index, Gpu(Card(index)))
        self.outages[index] = Outage(fault, now, confirmed, now + MIN_BACKOFF)

    def suspects(self) -> list[int]:
        return [index for index, outage in self.outages.items() if not outage.confirmed]

    def stuck(self) -> tuple[int, ...]:
        return tuple(sorted(i for i, o in self.outages.items() if o.fault in ("hung", "crashed")))

    def confirm_suspect(self) -> None:
        if len(suspects := self.suspects()) == 1:
            self.outages[suspects[0]].confirmed = True

    def clear_suspects(self) -> None:
        for index in self.suspects():
            del self.outages[index]

    def next_retry(self, now: float, readable: Container[str]) -> tuple[int | None, Outage] | None:
        """The index to try again; None for a GPU that the driver does not count."""
        waiting: list[tuple[int | None, Outage]] = [
            *((i, o) for i, o in self.outages.items() if self.present[i].card.key in readable),
            *((None, outage) for _, outage in self._vanished.values()),
            *([(None, self._unlisted)] if self._unlisted else []),
        ]
        first = min(waiting, key=lambda pair: pair[1].retry_at, default=None)
        return first if first and first[1].retry_at <= now else None


def _flag(gpu: Gpu, outage: Outage | None) -> Gpu:
    if outage and outage.confirmed:
        return gpu._replace(fault=outage.fault, fault_since=outage.since)
    return gpu
