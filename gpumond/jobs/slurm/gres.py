"""Turns Slurm's GPU indexes into GPUs. They are positions in slurmd's list, not NVML's indexes."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gpumond.host.driver import mig_instances
from gpumond.jobs.slurm.config import SlurmConfig
from gpumond.jobs.slurm.hostlist import expand, numbers
from gpumond.model.gpu import Gpu
from gpumond.model.job import Hold

ASSUMED_RULE = "NVML index (assumed, since gres.conf names no NVIDIA device)"
MIG_LAST_SINCE = 23, 2, 7  # the release of Slurm that took the links from MIG instances

Version = tuple[int, ...]

_DEVICE = re.compile(r"nvidia([0-9]{1,9})(?:,|$)")
_CAPABILITY = re.compile(r"nvidia-cap([0-9]{1,9})")


class Device(NamedTuple):
    """What Slurm hands out: a whole GPU or a MIG instance."""

    hold: Hold
    nvml_index: int
    minor: int
    gpu_instance: int | None
    type: str
    slot: int = 0  # its place among the MIG instances of its GPU
    compute_instance: int | None = None

    @property
    def name(self) -> str:
        return f"{self.nvml_index}" + (f".{self.gpu_instance}" if self.hold.mig_uuid else "")


class Numbering(NamedTuple):
    rule: str  # in words
    devices: tuple[Device | None, ...]  # None where Slurm has a GPU that NVML does not show

    def holds(self, positions: Sequence[int]) -> list[Hold | None]:
        """None stands for an index that matches no known GPU."""
        devices = map(dict(enumerate(self.devices)).get, positions)
        return list(dict.fromkeys(device and device.hold for device in devices))


def devices_of(gpus: Sequence[Gpu]) -> list[Device]:
    """In NVML's order."""
    devices = []
    for gpu in sorted(gpus, key=lambda gpu: gpu.card.index):
        card = gpu.card
        minor = card.index if card.minor is None else card.minor
        model = (card.model or "").lower().replace(" ", "_")
        if not gpu.instances:
            devices.append(Device(Hold(card.key), card.index, minor, None, model))
        for slot, mig in enumerate(gpu.instances):
            kind = f"{model.partition('-')[0]}_{mig.profile}"
            hold = Hold(card.key, mig.uuid)
            device = Device(hold, card.index, minor, mig.gpu_instance, kind, slot)
            devices.append(device._replace(compute_instance=mig.compute_instance))
    return devices


def names(holds: Sequence[Hold], devices: Sequence[Device]) -> str:
    """GPU 0,1.2"""
    known = {Hold(device.hold.gpu): str(device.nvml_index) for device in devices}
    known |= {device.hold: device.name for device in devices}
    return "GPU " + ",".join(known.get(hold, "?") for hold in holds) if holds else "no GPU"


def number(
    config: SlurmConfig, devices: Sequence[Device], procfs: str, version: Version | None = None
) -> Numbering:
    """Only MIG needs Slurm's version. An unknown one is taken to be recent."""
    files = _files(config)
    named = [_device_at(file, devices, procfs) for file in files]
    if (detect := _autodetect(config)) != "off":
        found = _detected(config.node_gres, devices, [device for device in named if device])
        rule, found = "device minor", sorted(found, key=_file_order)
        if detect != "nvidia":  # which learns no links
            rule, found = _by_links(found, version)
        return Numbering(f"{rule} (AutoDetect={detect})", tuple(found))
    if any(map(_DEVICE.search, files)):
        return Numbering("Gres= and the device files in gres.conf", tuple(named))
    return Numbering(ASSUMED_RULE, tuple(devices))


def granted(
    positions: Sequence[int], numbering: Numbering, visible: Sequence[Device]
) -> list[Hold]:
    """Where Slurm constrains devices, NVML shows the job's GPUs alone, numbered from 0."""
    if len(set(positions)) == len(visible):
        return [device.hold for device in visible]
    return [hold for hold in numbering.holds(positions) if hold]


def from_environment(
    config: SlurmConfig, numbering: Numbering, visible: Sequence[Device]
) -> list[Hold]:
    """Our own job's GPUs, without scontrol. On its other nodes SLURM_JOB_GPUS is the first's."""
    if config.constrains_devices:
        return [device.hold for device in visible]
    for name in "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES":
        if listed := os.environ.get(name):
            uuids = tuple(word for word in listed.split(",") if word.startswith(("GPU-", "MIG-")))
            named = [u.hold for u in visible if (u.hold.mig_uuid or u.hold.gpu).startswith(uuids)]
            return named or granted(numbers(listed), numbering, visible)
    return []


def needs_version(config: SlurmConfig, devices: Sequence[Device]) -> bool:
    has_mig = any(device.hold.mig_uuid for device in devices)
    return has_mig and _autodetect(config) not in ("off", "nvidia")


def configured_gpus(node_gres: str) -> list[tuple[str, int]]:
    """The type and count of each entry for GPUs, from the likes of gpu:h100:4(S:0),shard:8."""
    entries = []
    for entry in re.sub(r"\([^()]*\)", "", node_gres.lower()).split(","):
        name, *parts = entry.replace(":no_consume", "").split(":")
        if name == "gpu":
            count = int(parts.pop()) if parts and re.fullmatch("[0-9]{1,9}", parts[-1]) else 1
            entries.append(("".join(parts), count))
    return entries


def _autodetect(config: SlurmConfig) -> str:
    lines = [line for line in config.gres if "autodetect" in line]
    chosen = max(lines, key=lambda line: "nodename" in line, default={})
    return chosen.get("autodetect", "off").lower()


def _files(config: SlurmConfig) -> list[str]:
    """Each type in Gres= takes, in turn, its first files in gres.conf (Slurm's _merge_gres)."""
    files: list[tuple[str, str]] = []
    for line in config.gres:
        if line.get("name", "").lower() == "gpu":
            several = line.get("multiplefiles")
            paths = [several] if several else expand(line.get("file") or line.get("files", ""))
            files += [(line.get("type", "").lower(), name) for name in paths]
    counts: Counter[str] = Counter()
    for kind, count in configured_gpus(config.node_gres):
        counts[kind] += count
    taken = []
    for kind, count in counts.items():
        taken += [name for its_kind, name in files if kind in ("", its_kind)][:count]
    return taken or [name for _, name in files]


def _by_links(devices: Sequence[Device], version: Version | None) -> tuple[str, list[Device]]:
    """slurmd sorts by the place of -1 in a device's links: for a whole GPU, its NVML index."""
    whole = sorted((d for d in devices if not d.hold.mig_uuid), key=lambda d: d.nvml_index)
    if not (instances := [device for device in devices if device.hold.mig_uuid]):
        return "NVML index", whole
    if version and version < MIG_LAST_SINCE:  # an instance had links, to those on its own GPU
        mixed = sorted(devices, key=lambda d: d.slot if d.hold.mig_uuid else d.nvml_index)
        return "NVML index or place on a split GPU, as before Slurm 23.02.7", mixed
    return "NVML index with MIG instances last, as from Slurm 23.02.7", whole + instances


def _device_at(files: str, devices: Sequence[Device], procfs: str) -> Device | None:
    """The GPU of a device file, or the MIG instance of a device and two capability files."""
    match = _DEVICE.search(files)
    on_card = [device for device in devices if match and device.minor == int(match[1])]
    if capabilities := _CAPABILITY.findall(",".join(expand(files))):
        ids = mig_instances(procfs, capabilities)
        return next((device for device in on_card if _file_order(device)[1:] in ids), None)
    if not on_card:
        return None
    return on_card[0]._replace(hold=Hold(on_card[0].hold.gpu), gpu_instance=None)


def _file_order(device: Device) -> tuple[int, int, int]:
    """The numbers of an instance's capability files rise with its ids."""
    return device.minor, device.gpu_instance or 0, device.compute_instance or 0


def _detected(node_gres: str, devices: Sequence[Device], named: Sequence[Device]) -> list[Device]:
    """slurmd keeps as many as slurm.conf asks for: first those named, then the lowest minors."""
    spare = sorted(devices, key=lambda device: (device not in named, _file_order(device)))
    kept: list[Device] = []
    for kind, count in sorted(configured_gpus(node_gres), key=lambda entry: -len(entry[0])):
        left = [device for device in spare if device not in kept]
        kept += ([device for device in left if kind in device.type] or left)[:count]
    return kept or [device for device in named if device in devices] or list(devices)
