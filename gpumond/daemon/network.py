"""Reads the network's ports in the background, so that a stuck adapter holds up nothing else."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from math import inf
from pathlib import Path

from gpumond.daemon.config import Config
from gpumond.detect.network import NetworkCheck
from gpumond.host.ports import Adapter, adapters, gpu_place
from gpumond.model.finding import Unchecked
from gpumond.model.gpu import Gpu
from gpumond.model.job import Usage
from gpumond.model.port import PORT_SECONDS, KnownPort, PciPlace, Port, PortReading
from gpumond.model.snapshot import Frame

STALE_SECONDS = 3 * PORT_SECONDS
FIRST_SECONDS = 3.0  # for an adapter's first answer, which a command waits for
WAIT_SECONDS = 0.05  # of the poll
STUCK_SECONDS = 0.5  # after this, another thread takes the adapters that wait behind a read


class Network:
    def __init__(self, known: Sequence[KnownPort]) -> None:
        self.check, self.settling = NetworkCheck(known), True
        self.failures: tuple[Unchecked, ...] = ()
        self._watch: PortWatch | None = None

    def update(self, frame: Frame, config: Config, usage: Sequence[Usage]) -> None:
        """An error here costs only the ports' findings, and is reported."""
        try:
            self._update(frame, config, usage)
            self.failures = ()
        except Exception as error:
            self.check, self.settling = NetworkCheck(tuple(self.check.known.values())), False
            self.failures = (Unchecked.of_failed_check("network_fault", error),)

    def _update(self, frame: Frame, config: Config, usage: Sequence[Usage]) -> None:
        if not self._watch or self._watch.sysfs != config.host.sysfs:
            self._watch = PortWatch(config.host.sysfs)
        readings = self._watch.poll(frame.time)
        self.settling = readings is None
        if readings is not None:
            places = self._watch.places(frame.gpus)
            self.check.update(frame, readings, places, config.detect, config.expect.ports, usage)


class _Slot:
    def __init__(self, adapter: Adapter, name: str, now: float) -> None:
        self.adapter, self.name = adapter, name
        self.readings: tuple[PortReading, ...] | None = None
        self.good_until = now + FIRST_SECONDS
        self.busy = False


class PortWatch:
    def __init__(self, sysfs: str) -> None:
        self.sysfs = sysfs
        self._slots: dict[str, _Slot] = {}
        self._queue: deque[_Slot] = deque()
        self._listed_at = self._started_at = -inf
        self._places: dict[str, PciPlace] = {}

    def poll(self, now: float) -> tuple[PortReading, ...] | None:
        """The latest readings; a stale one has only its port. None until each adapter has had the
        time to answer once."""
        if now - self._listed_at >= PORT_SECONDS:
            self._listed_at = now
            self._slots = {
                path: self._slots.get(path)
                or _Slot(Adapter(self.sysfs, path), Path(path).name, now)
                for path in adapters(self.sysfs)
            }
            for slot in self._slots.values():
                if not slot.busy:  # so a read that never returns costs one thread
                    slot.busy = True
                    self._queue.append(slot)
        if self._queue and now - self._started_at >= STUCK_SECONDS:
            self._started_at = now
            thread = threading.Thread(target=self._work, args=(now,), name="ports", daemon=True)
            thread.start()
            thread.join(WAIT_SECONDS)
        slots = self._slots.values()
        if any(s.readings is None and (now < s.good_until or s in self._queue) for s in slots):
            return None
        return tuple(reading for slot in slots for reading in _fresh(slot, now))

    def places(self, gpus: Iterable[Gpu]) -> dict[str, PciPlace]:
        """By Card.key. A GPU that has fallen off the bus keeps its place."""
        for card in (gpu.card for gpu in gpus if gpu.card.key not in self._places):
            self._places[card.key] = gpu_place(self.sysfs, card.pci_bus_id or "")
        return self._places

    def _work(self, now: float) -> None:
        while True:
            try:
                slot = self._queue.popleft()
            except IndexError:
                return
            try:
                slot.readings, slot.good_until = slot.adapter.read(now), now + STALE_SECONDS
            finally:
                slot.busy = False


def _fresh(slot: _Slot, now: float) -> Iterator[PortReading]:
    if slot.readings is None:
        yield PortReading(Port(slot.name))
    for reading in slot.readings or ():
        yield reading if now < slot.good_until else PortReading(reading.port)
