"""Turns Slurm's GPU indexes into GPUs. They are positions in slurmd's list, not NVML's indexes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpumond.host.procfs import read
from gpumond.jobs.slurm.conf import Line
from gpumond.jobs.slurm.config import SlurmConfig
from gpumond.jobs.slurm.hostlist import expand
from gpumond.model.gpu import Gpu
from gpumond.model.job import Hold

ASSUMED_RULE = "NVML index (assumed, since gres.conf names no NVIDIA device)"

_DEVICE = re.compile(r"nvidia([0-9]{1,9})(?:,|$)")
_CAPABILITY = re.compile(r"nvidia-cap([0-9]{1,9})")
_INSTANCE_ACCESS = re.compile(r"^gpu[0-9]+/gi([0-9]+)/access ([0-9]+)$", re.MULTILINE)


class Grant(NamedTuple):
    """Positions in the list of GPUs or, for `shard` and `mps`, of those that are so shared."""

    positions: tuple[int, ...]
    among: str = "gpu"


class Device(NamedTuple):
    """What Slurm hands out: a whole GPU or a MIG instance."""

    hold: Hold
    nvml_index: int
    minor: int
    gpu_instance: int | None
    type: str


class Numbering(NamedTuple):
    rule: str  # in words
    devices: tuple[Device | None, ...]  # None where Slurm has a GPU that NVML does not show
    shared: dict[str, tuple[Device | None, ...]] = {}

    def holds(self, grants: Sequence[Grant]) -> list[Hold | None]:
        """None stands for an index that matches no known GPU."""
        holds: list[Hold | None] = []
        for grant in grants:
            devices = dict(enumerate(self.shared.get(grant.among, self.devices)))
            holds += [device and device.hold for device in map(devices.get, grant.positions)]
        return list(dict.fromkeys(holds))


def devices_of(gpus: Sequence[Gpu]) -> list[Device]:
    """In NVML's order."""
    devices = []
    for gpu in sorted(gpus, key=lambda gpu: gpu.card.index):
        card = gpu.card
        minor = card.index if card.minor is None else card.minor
        model = (card.model or "").lower().replace(" ", "_")
        if not gpu.instances:
            devices.append(Device(Hold(card.key), card.index, minor, None, model))
        for mig in sorted(gpu.instances, key=lambda mig: mig.gpu_instance):
            kind = f"{model.partition('-')[0]}_{mig.profile}"
            hold = Hold(card.key, mig.uuid)
            devices.append(Device(hold, card.index, minor, mig.gpu_instance, kind))
    return devices


def number(config: SlurmConfig, devices: Sequence[Device], procfs: str) -> Numbering:
    files = _files(config.gres, "gpu")
    named = [_device_at(file, devices, procfs) for file in files]
    detects = [line for line in config.gres if "autodetect" in line]
    detect = max(detects, key=lambda line: "nodename" in line, default={}).get("autodetect", "off")
    listed: list[Device | None]
    if detect.lower() != "off":
        found = _detected(config.node_gres, devices, [device for device in named if device])
        by_file = detect.lower() == "nvidia"  # it learns no links, and links give NVML's order
        rule = f"{'match minor' if by_file else 'NVML index'} (AutoDetect={detect})"
        listed = [*sorted(found, key=_file_order if by_file else devices.index)]
    elif any(map(_DEVICE.search, files)):
        rule, listed = "the device files in gres.conf", named
    else:
        rule, listed = ASSUMED_RULE, [*devices]
    shared = {}
    for name in "shard", "mps":
        if sharing := {_device_at(file, devices, procfs) for file in _files(config.gres, name)}:
            shared[name] = tuple(device for device in listed if device in sharing)
    return Numbering(rule, tuple(listed), shared)


def configured_gpus(node_gres: str) -> list[tuple[str, int]]:
    """The type and count of each entry for GPUs, from the likes of gpu:h100:4(S:0),shard:8."""
    entries = []
    for entry in re.sub(r"\([^()]*\)", "", node_gres.lower()).split(","):
        name, *parts = entry.replace(":no_consume", "").split(":")
        if name == "gpu":
            count = int(parts.pop()) if parts and re.fullmatch("[0-9]{1,9}", parts[-1]) else 1
            entries.append(("".join(parts), count))
    return entries


def _files(lines: Sequence[Line], name: str) -> list[str]:
    files: list[str] = []
    for line in lines:
        if line.get("name", "").lower() == name:
            several = line.get("multiplefiles")
            files += [several] if several else expand(line.get("file") or line.get("files", ""))
    return files


def _device_at(files: str, devices: Sequence[Device], procfs: str) -> Device | None:
    """The GPU of a device file, or the MIG instance of a device and two capability files."""
    match = _DEVICE.search(files)
    on_card = [device for device in devices if match and device.minor == int(match[1])]
    if capabilities := _CAPABILITY.findall(",".join(expand(files))):
        minors = read(f"{procfs}/driver/nvidia-caps/mig-minors", 2**20)
        table = _INSTANCE_ACCESS.findall(minors or "")
        instances = {int(instance) for instance, minor in table if minor in capabilities}
        return next((device for device in on_card if device.gpu_instance in instances), None)
    if not on_card:
        return None
    return on_card[0]._replace(hold=Hold(on_card[0].hold.gpu), gpu_instance=None)


def _file_order(device: Device) -> tuple[int, int]:
    return device.minor, device.gpu_instance or 0


def _detected(node_gres: str, devices: Sequence[Device], named: Sequence[Device]) -> list[Device]:
    """slurmd keeps as many as slurm.conf asks for: first those named, then the lowest minors."""
    spare = sorted(devices, key=lambda device: (device not in named, _file_order(device)))
    kept: list[Device] = []
    for kind, count in sorted(configured_gpus(node_gres), key=lambda entry: -len(entry[0])):
        left = [device for device in spare if device not in kept]
        kept += ([device for device in left if kind in device.type] or left)[:count]
    return kept or [device for device in named if device in devices] or list(devices)
