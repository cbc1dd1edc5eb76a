"""What a card's tensor cores can multiply, so that advice asks for nothing that it lacks."""

import re
from collections.abc import Iterable
from enum import IntEnum


class TensorCores(IntEnum):
    NONE = 1
    FP16 = 2  # Volta and Turing
    BF16 = 3  # Ampere and later, which also have TF32


# The first that matches. Turing's smallest chips have no tensor cores.
_MODELS = {
    TensorCores.NONE: r"GTX?|GTX\d+|MX ?[1-4]\d0|MX ?550|T(400|500|550|600|1000|1200|2000)"
    r"|(Tesla|Quadro) [KMP]\d+\w*|G?P100|P(4|40)|K(40|80)|M(40|60)|TITAN Xp?|CMP 30HX",
    TensorCores.FP16: r"G?V100\w*|TITAN (V|RTX)|T4G?|T10|RTX ?20[678]0|Quadro RTX",
    TensorCores.BF16: r"(A|L|G?H|G?B)\d{1,4}[A-Z]?|RTX ?[345]0[5-9]0|RTX PRO|Ada|Orin",
}
_OTHER_MAKER = re.compile(r"AMD|Radeon|Instinct|Intel")
# cuBLAS and cuDNN name a kernel after the oldest architecture that runs it well.
_KERNELS = {
    TensorCores.NONE: ("maxwell_", "pascal_"),
    TensorCores.FP16: ("volta_", "turing_"),
    TensorCores.BF16: ("ampere_", "sm8", "sm9", "sm10", "nvjet_"),
}


def of_card(model: object, compute_major: object = None) -> TensorCores | None:
    """None if neither the model's name nor the compute capability tells."""
    name = model.replace("_", " ") if isinstance(model, str) else ""
    if _OTHER_MAKER.search(name):
        return None
    named = (cores for cores, models in _MODELS.items() if re.search(rf"\b({models})\b", name))
    if (cores := next(named, None)) or not isinstance(compute_major, int):
        return cores
    if compute_major < 7:
        return TensorCores.NONE
    return TensorCores.FP16 if compute_major == 7 else TensorCores.BF16


def of_kernels(names: Iterable[str]) -> TensorCores | None:
    """For a trace that does not describe its cards. A new card also runs older kernels."""
    found = (cores for name in names for cores, start in _KERNELS.items() if name.startswith(start))
    return max(found, default=None)


def least(cards: Iterable[TensorCores | None]) -> TensorCores | None:
    """What all of the known cards have."""
    return min(filter(None, cards), default=None)
