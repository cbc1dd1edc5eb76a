"""Which GPUs the node has, and which of them are left alone because they are sick."""

from collections.abc import Container
from dataclasses import dataclass

from gpumond.model.gpu import Card, Fault, Gpu

FIRST_RETRY = 10.0
LONGEST_RETRY = 300.0


@dataclass
class Outage:
    fault: Fault
    since: float
    blamed: bool  # not while the whole driver may be the cause
    retry_at: float

    def retry_later(self, now: float) -> None:
        self.retry_at = now + min(max(FIRST_RETRY, (now - self.since) / 4), LONGEST_RETRY)


class Roster:
    def __init__(self) -> None:
        self.count: int | None = None
        self.outages: dict[int, Outage] = {}  # by index
        self.present: dict[int, Gpu] = {}  # by index; identity only
        self._vanished: dict[str, tuple[Card, Outage]] = {}
        self._before: list[Card] = []

    def gpus(self) -> tuple[Gpu, ...]:
        present = [_with(gpu, self.outages.get(i)) for i, gpu in sorted(self.present.items())]
        return (*present, *(_with(Gpu(card), outage) for card, outage in self._vanished.values()))

    def begin_count(self, count: int) -> None:
        self._before += [gpu.card for gpu in self.present.values() if gpu.card.uuid]
        if count != self.count:  # the indexes have shifted
            self.count, self.outages, self.present = count, {}, {}

    def end_count(self, now: float) -> None:
        keys = {gpu.card.key for gpu in self.present.values()}
        gone = {card.key: (card, Outage("lost", now, True, now)) for card in self._before}
        self._vanished = {k: v for k, v in (gone | self._vanished).items() if k not in keys}
        self._before = []

    def sideline(self, index: int, fault: Fault, now: float, blamed: bool) -> None:
        self.present.setdefault(index, Gpu(Card(index)))
        self.outages[index] = Outage(fault, now, blamed, now + FIRST_RETRY)

    def readmit(self, index: int | None) -> None:
        if index is not None:
            self.outages.pop(index, None)

    def suspects(self) -> list[int]:
        return [index for index, outage in self.outages.items() if not outage.blamed]

    def blame_suspect(self) -> None:
        if len(suspects := self.suspects()) == 1:
            self.outages[suspects[0]].blamed = True

    def acquit_suspects(self) -> None:
        for index in self.suspects():
            del self.outages[index]

    def next_retry(self, now: float, readable: Container[str]) -> tuple[int | None, Outage] | None:
        """The index to try again; None for a GPU that the driver no longer counts."""
        waiting: list[tuple[int | None, Outage]] = [
            *((i, o) for i, o in self.outages.items() if self.present[i].card.key in readable),
            *((None, outage) for _, outage in self._vanished.values()),
        ]
        first = min(waiting, key=lambda pair: pair[1].retry_at, default=None)
        return first if first and first[1].retry_at <= now else None


def _with(gpu: Gpu, outage: Outage | None) -> Gpu:
    if outage and outage.blamed:
        return gpu._replace(fault=outage.fault, fault_since=outage.since)
    return gpu
