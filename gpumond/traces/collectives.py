"""Knows by its name a kernel that moves data between GPUs, or waits for another GPU."""

import re
from functools import lru_cache

# Each matches a whole function name with its namespaces, as the library's source spells it.
_LIBRARIES = {
    "NCCL and RCCL": r"(nccl|rccl|msccl)([A-Z]\w*|:\w+)|mscclpp::[\w:]+",
    "NVSHMEM": r"nvshmem[ix]?_(?!init_array|team_)\w+"
    r"|(alltoall|barrier|broadcast|fcollect|rdxn|reducescatter|sync)_on_stream_kernel\w*",
    # Its layout, mask and epilogue kernels work on the GPU's own memory.
    "DeepEP": r"deep_ep::(?![\w:]*(layout|mask_buffer|epilogue))[\w:]+",
    "PyTorch's symmetric memory": r"([\w:]+::)?(multimem_(all_reduce|all_gather)"
    r"|(multimem_one|one|two)_shot_(all_)?reduce)_kernel(_inplace)?"
    r"|c10d::([\w:]+::)?(barrier|put_signal|wait_signal)_kernel"
    r"|c10d::nvshmem_extension::(allToAllV|exchangeSplitAndOffset)\w*",
    "vLLM": r"([\w:]+::)?(cross_device_reduce_[12]stage\w*|allreduce_prototype_twoshot)",
}
_COLLECTIVE = re.compile("|".join(_LIBRARIES.values()))
_NO_NAMESPACE = re.compile(r"\(anonymous namespace\)::|<unnamed>::|_GLOBAL__N_\w*::")
_FUNCTION = re.compile(r"(?:void )?([\w:]*)")
_MANGLED_LENGTH = re.compile(r"(?:_ZN?)?L?(\d{1,3})")
_MAX_LENGTH = 400  # template arguments can run to thousands of characters


@lru_cache(maxsize=4096)
def is_collective(kernel: str) -> bool:
    """Template arguments and parameters do not count, since compute kernels take such types too."""
    name = kernel[:_MAX_LENGTH]
    name = _NO_NAMESPACE.sub("", _demangled(name) if name.startswith("_Z") else name)
    function = _FUNCTION.match(name)
    return bool(function and _COLLECTIVE.fullmatch(function[1]))


def _demangled(name: str) -> str:
    """Only the namespaces and the function, each of which follows its length."""
    parts, at = [], 0
    while length := _MANGLED_LENGTH.match(name, at):
        at = length.end() + int(length[1])
        parts.append(name[length.end() : at])
        if not name.startswith("_ZN"):  # it has no namespace, so its parameters follow
            break
    return "::".join(parts)
