"""Reads InfiniBand and RoCE ports from sysfs. Most reads ask the firmware, and can hang."""

import os
import re
from collections.abc import Iterator, Mapping
from math import inf
from pathlib import Path

from gpumond.host.procfs import entries, read_line, read_number
from gpumond.model.port import ACTIVE, PciPlace, Port, PortReading

# Each with the value at which it sticks. Discards, waits and the transport's retries are left
# out, because congestion and other nodes' faults raise them on a sound port.
_DOWNS = {"link_downed": 2**8 - 1}
_ERRORS = {"symbol_error": 2**16 - 1, "port_rcv_errors": 2**16 - 1}
_RETRAINS = {"link_error_recovery": 2**8 - 1, "local_link_integrity_errors": 2**4 - 1}
_MOST_PORTS = 4  # with more, all but the first stand for the functions of an embedded switch
_RETRY_SECONDS = 3600  # of a counter that never answered, since each try may log a kernel error
_RATE = re.compile(r"([0-9]{1,6}(?:\.[0-9])?) Gb/sec")


def adapters(sysfs: str) -> list[str]:
    """Their folders. A virtual function beside its own adapter only mirrors that one's link."""
    found = (entry.path for entry in entries(f"{sysfs}/class/infiniband") or ())
    return sorted(path for path in found if not os.path.lexists(f"{path}/device/physfn"))


def gpu_place(sysfs: str, bus_id: str) -> PciPlace:
    """NVML writes the domain with eight digits, and the kernel with four or more."""
    domain, _, rest = bus_id.lower().partition(":")
    return _place(f"{sysfs}/bus/pci/devices/{domain.lstrip('0').zfill(4)}:{rest}")


class Adapter:
    def __init__(self, sysfs: str, folder: str) -> None:
        self._sysfs, self._folder = sysfs, folder
        self._ports: dict[str, Port] = {}  # by their folders
        self._retry_at: dict[str, float] = {}

    def read(self, now: float) -> tuple[PortReading, ...]:
        self._ports = self._ports or dict(self._find_ports())
        return tuple(self._read(folder, port, now) for folder, port in self._ports.items())

    def _find_ports(self) -> Iterator[tuple[str, Port]]:
        name, place = Path(self._folder).name, _place(f"{self._folder}/device")
        numbers = sorted(entry.name for entry in entries(f"{self._folder}/ports") or ())
        model = [read_line(f"{self._folder}/{file}") for file in ("hca_type", "board_id")]
        function = place.path[-1].rpartition(".")[2] if place.path else ""
        for number in numbers if len(numbers) <= _MOST_PORTS else ["1"]:
            folder = f"{self._folder}/ports/{number}"
            own, layer = name if number == "1" else f"{name}:{number}", f"{folder}/link_layer"
            yield folder, Port(own, read_line(layer), " ".join([*model, function, number]), place)

    def _read(self, folder: str, port: Port, now: float) -> PortReading:
        if not (state := read_line(f"{folder}/state").partition(": ")[2]):
            return PortReading(port)
        state = ACTIVE if state == "ACTIVE_DEFER" else state
        saturated: list[str] = []

        def counters(limits: Mapping[str, int]) -> dict[str, int]:
            values = {name: self._counter(f"{folder}/counters/{name}", now) for name in limits}
            saturated.extend(name for name, value in values.items() if value == limits[name])
            return {name: value for name, value in values.items() if value is not None}

        downs, errors, retrains = map(counters, (_DOWNS, _ERRORS, _RETRAINS))
        rate = _RATE.match(read_line(f"{folder}/rate")) if state == ACTIVE else None
        gbps = float(rate[1]) if rate else None
        # IPoIB also drops its carrier when the subnet manager changes, so it is the last resort.
        if port.layer == "Ethernet" or not downs or "link_downed" in saturated:
            for interface in self._interfaces(folder):
                members = [e.path for e in entries(interface) or () if e.name.startswith("lower_")]
                if Path(interface, "bonding").is_dir() and gbps:  # `rate` is one member's
                    gbps = (read_number(f"{interface}/speed") or 0) / 1000 or None
                for link in members or [interface]:
                    downs |= _carrier_downs(link)
                    if (count := read_number(f"{link}/statistics/rx_crc_errors")) is not None:
                        errors[link] = count
        words = self._counter(f"{folder}/counters/port_xmit_data", now)
        sent = None if words is None else 4 * words
        return PortReading(port, state, gbps, sent, downs, errors, retrains, tuple(saturated))

    def _interfaces(self, folder: str) -> list[str]:
        if name := read_line(f"{folder}/gid_attrs/ndevs/0"):
            return [f"{self._sysfs}/class/net/{name}"]
        own = (entry.path for entry in entries(f"{self._folder}/device/net") or ())
        number = Path(folder).name
        return sorted(p for p in own if str((read_number(f"{p}/dev_port") or 0) + 1) == number)[:1]

    def _counter(self, path: str, now: float) -> int | None:
        if now < self._retry_at.get(path, -inf):
            return None
        if (value := read_number(path)) is not None:
            self._retry_at[path] = -inf
        elif self._retry_at.get(path) != -inf:
            self._retry_at[path] = now + _RETRY_SECONDS
        return value


def _carrier_downs(interface: str) -> dict[str, int]:
    """Changes count both ways, and the first is the link coming up."""
    if (downs := read_number(f"{interface}/carrier_down_count")) is not None:
        return {interface: downs}
    changes = read_number(f"{interface}/carrier_changes")
    return {} if changes is None else {interface: changes // 2}


def _place(device: str) -> PciPlace:
    parts = os.path.realpath(device).split("/")
    roots = [index for index, part in enumerate(parts) if re.fullmatch(r"pci\w+:\w\w", part)]
    return PciPlace(tuple(parts[roots[0] :]) if roots else (), read_number(f"{device}/numa_node"))
