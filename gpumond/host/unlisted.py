"""Which GPUs a process may be on where NVML gives the host's pids or none, as in a container."""

from collections.abc import Iterable, Sequence

from gpumond.host.procfs import Procfs
from gpumond.host.programs import CUDA_THREADS, environment_of, has_thread
from gpumond.model.gpu import Gpu
from gpumond.model.job import Hold
from gpumond.model.readings import CONTEXT_BYTES, MEMORY_USED, UTILIZATION

VISIBLE = "CUDA_VISIBLE_DEVICES"


def in_use(gpu: Gpu) -> bool:
    is_loaded = gpu.values.get(MEMORY_USED, 0) >= CONTEXT_BYTES
    return bool(gpu.processes or gpu.values.get(UTILIZATION) or is_loaded)


def unexplained(procfs: Procfs, gpus: Iterable[Gpu]) -> list[Gpu]:
    """Those that are in use, by no process that /proc shows."""
    used = filter(in_use, gpus)
    return [gpu for gpu in used if not any(procfs.exists(one.pid) for one in gpu.processes or ())]


def possible_holds(procfs: Procfs, pid: int, gpus: Sequence[Gpu]) -> list[Hold]:
    """Those of `gpus` that the process can see. Empty if nothing shows that it uses a GPU."""
    if (visible := environment_of(procfs, pid).get(VISIBLE)) is not None:
        return [hold for gpu in gpus if (hold := named_hold(gpu, visible))]
    return [Hold(gpu.card.key) for gpu in gpus] if has_thread(procfs, pid, CUDA_THREADS) else []


def named_hold(gpu: Gpu, visible: str) -> Hold | None:
    """The GPU, or its MIG instance, if this value of CUDA_VISIBLE_DEVICES names it."""
    key = gpu.card.key
    for word in map(str.strip, visible.split(",")):
        if word == str(gpu.card.index) or (word.startswith("GPU-") and key.startswith(word)):
            return Hold(key)
        for instance in gpu.instances if word.startswith("MIG-") else ():
            if instance.uuid.startswith(word):
                return Hold(key, instance.uuid)
    return None
