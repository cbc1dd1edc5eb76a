"""How large and how busy a MIG instance is."""

import re

from gpumond.model.boards import mig_slices
from gpumond.model.gpu import Gpu, MigInstance
from gpumond.model.readings import GRAPHICS_ACTIVITY, MEMORY_USED, MIB, SM_ACTIVITY

_SLICES = re.compile(r"(\d+)[cg]\.")  # 3g.40gb has three, and its part 1c.3g.40gb has one
_NO_CONTEXT_BYTES = 64 * MIB  # less than any CUDA context takes
_LOADED_BYTES = 1024 * MIB


def size(gpu: Gpu, instance: MigInstance) -> float:
    """Its share of the GPU's compute slices; an even share if the driver names no profile."""
    if match := _SLICES.match(instance.profile or ""):
        return min(int(match[1]) / mig_slices(gpu.card.model), 1)
    return 1 / len(gpu.instances)


def measured_activity(instance: MigInstance) -> float | None:
    """GPUs before Hopper report none."""
    return instance.values.get(GRAPHICS_ACTIVITY, instance.values.get(SM_ACTIVITY))


def activity(gpu: Gpu, instance: MigInstance) -> float | None:
    """The share of time in which it ran kernels, which is zero if it is empty."""
    users = [one for one in gpu.processes or () if one.gpu_instance == instance.gpu_instance]
    if users and instance not in map(gpu.instance_of, users):
        return 0  # the readings are those of another compute instance in its GPU instance
    if (measured := measured_activity(instance)) is not None or users:
        return measured
    memory = instance.values.get(MEMORY_USED)
    if gpu.processes is None:
        return 0 if memory is not None and memory < _NO_CONTEXT_BYTES else None
    return 0 if (memory or 0) < _LOADED_BYTES else None  # a container may hide the processes
