"""What a GPU's name says of how it is built."""

import re

# From Hopper on, NVML's name says PCIe or NVL for a card, and nothing for a module.
_SXM = re.compile(r"SXM|\bPG50\d|\b(H[128]00|H20|G?B[123]00)\b(?!.*(PCIe|NVL|CNX))", re.IGNORECASE)
_BESIDE_CPU = re.compile(r"\b(GB10|GH200)\b")
_MIG_SLICES = {r"\bA30X?\b|RTX PRO 6000": 4, r"RTX PRO (5000|4500)": 2}


def is_sxm(model: str | None) -> bool:
    """Whether a board wires its NVLinks, unlike those of a card, which may lack a bridge."""
    return bool(model and _SXM.search(model))


def uses_pcie(model: str | None) -> bool:
    """A GPU that reaches its CPU over NVLink-C2C reports a PCIe link that carries no data."""
    return not (model and _BESIDE_CPU.search(model))


def mig_slices(model: str | None) -> int:
    """How many compute slices the whole GPU has."""
    return next((n for name, n in _MIG_SLICES.items() if re.search(name, model or "")), 7)
