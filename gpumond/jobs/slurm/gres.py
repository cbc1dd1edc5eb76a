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

GUESS = "NVML index (assumed, since gres.conf names no NVIDIA device)"

_DEVICE = re.compile(r"nvidia([0-9]{1,9})(?:,|$)")
_CAPABILITY = re.compile(r"nvidia-cap([0-9]{1,9})")
_INSTANCE_ACCESS = re.compile(r"^gpu[0-9]+/gi([0-9]+)/access ([0-9]+)$", re.MULTILINE)


class Grant(NamedTuple):
    """Positions in the list of GPUs or, for `shard` and `mps`, of those that are so shared."""

    positions: tuple[int, ...]
    among: str = "gpu"


class Unit(NamedTuple):
    """What Slurm hands out: a whole GPU or a MIG instance."""

    hold: Hold
    nvml_index: int
    minor: int
    gpu_instance: int | None
    type: str


class Numbering(NamedTuple):
    rule: str  # in words
    units: tuple[Unit | None, ...]  # None where Slurm has a GPU that NVML does not show
    shared: dict[str, tuple[Unit | None, ...]] = {}

    def holds(self, grants: Sequence[Grant]) -> list[Hold | None]:
        """None stands for a GPU that cannot be told."""
        holds = []
        for grant in grants:
            units = dict(enumerate(self.shared.get(grant.among, self.units)))
            holds += [unit.hold if (unit := units.get(at)) else None for at in grant.positions]
        return list(dict.fromkeys(holds))


def units_of(gpus: Sequence[Gpu]) -> list[Unit]:
    """In NVML's order."""
    units = []
    for gpu in sorted(gpus, key=lambda gpu: gpu.card.index):
        card = gpu.card
        minor = card.index if card.minor is None else card.minor
        model = (card.model or "").lower().replace(" ", "_")
        if not gpu.instances:
            units.append(Unit(Hold(card.key), card.index, minor, None, model))
        for mig in sorted(gpu.instances, key=lambda mig: mig.gpu_instance):
            kind = f"{model.partition('-')[0]}_{mig.profile}"
            units.append(Unit(Hold(card.key, mig.uuid), card.index, minor, mig.gpu_instance, kind))
    return units


def number(site: SlurmConfig, units: Sequence[Unit], procfs: str) -> Numbering:
    files = _files(site.gres, "gpu")
    named = [_unit_at(file, units, procfs) for file in files]
    detects = [line for line in site.gres if "autodetect" in line]
    detect = max(detects, key=lambda line: "nodename" in line, default={}).get("autodetect", "off")
    listed: list[Unit | None]
    if detect.lower() != "off":
        found = _detected(site.node_gres, units, [unit for unit in named if unit])
        by_file = detect.lower() == "nvidia"  # it learns no links, and links give NVML's order
        rule = f"{'device minor' if by_file else 'NVML index'} (AutoDetect={detect})"
        listed = [*sorted(found, key=_file_order if by_file else units.index)]
    elif any(map(_DEVICE.search, files)):
        rule, listed = "the device files in gres.conf", named
    else:
        rule, listed = GUESS, [*units]
    shared = {}
    for name in "shard", "mps":
        if sharing := {_unit_at(file, units, procfs) for file in _files(site.gres, name)}:
            shared[name] = tuple(unit for unit in listed if unit in sharing)
    return Numbering(rule, tuple(listed), shared)


def wanted(node_gres: str) -> list[tuple[str, int]]:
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


def _unit_at(files: str, units: Sequence[Unit], procfs: str) -> Unit | None:
    """The GPU of a device file, or the MIG instance of a device and two capability files."""
    device = _DEVICE.search(files)
    on_card = [unit for unit in units if device and unit.minor == int(device[1])]
    if capabilities := _CAPABILITY.findall(",".join(expand(files))):
        table = _INSTANCE_ACCESS.findall(
            read(f"{procfs}/driver/nvidia-caps/mig-minors", 2**20) or ""
        )
        instances = {int(instance) for instance, minor in table if minor in capabilities}
        return next((unit for unit in on_card if unit.gpu_instance in instances), None)
    if not on_card:
        return None
    return on_card[0]._replace(hold=Hold(on_card[0].hold.gpu), gpu_instance=None)


def _file_order(unit: Unit) -> tuple[int, int]:
    return unit.minor, unit.gpu_instance or 0


def _detected(node_gres: str, units: Sequence[Unit], named: Sequence[Unit]) -> list[Unit]:
    """slurmd keeps as many as slurm.conf asks for: first those named, then the lowest minors."""
    spare = sorted(units, key=lambda unit: (unit not in named, _file_order(unit)))
    kept: list[Unit] = []
    for kind, count in sorted(wanted(node_gres), key=lambda entry: -len(entry[0])):
        left = [unit for unit in spare if unit not in kept]
        kept += ([unit for unit in left if kind in unit.type] or left)[:count]
    return kept or [unit for unit in named if unit in units] or list(units)
