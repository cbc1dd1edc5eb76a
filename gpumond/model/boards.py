"""What a GPU's name says of how it is built."""

import re

# From Hopper on, NVML's name says PCIe or NVL for a card, and nothing for a module.
_SXM = re.compile(r"SXM|\bPG50\d|\b(H[128]00|H20|G?B[123]00)\b(?!.*(PCIe|NVL|CNX))", re.IGNORECASE)
_BESIDE_CPU = re.compile(r"\b(GB10|GH200)\b")
_COHERENT = re.compile(r"\bG[BH][0-9]{2,3}\b")
# Models that may list more links than they use. The export models have some turned off.
_SWITCH_LINKS = {r"\b([AH]800|H20)\b": 8, r"\b(A100|PG50\d)\b": 12, r"\bV100\b": 6}
_MIG_SLICES = {r"\bA30X?\b|RTX PRO 6000": 4, r"RTX PRO (5000|4500)": 2}


def is_sxm(model: str | None) -> bool:
    """Whether a board wires its NVLinks, unlike those of a card, which may lack a bridge."""
    return bool(model and _SXM.search(model))


def uses_pcie(model: str | None) -> bool:
    """A GPU that reaches its CPU over NVLink-C2C reports a PCIe link that carries no data."""
    return not (model and _BESIDE_CPU.search(model))


def lends_memory(model: str | None) -> bool:
    """Beside a Grace CPU, Linux can keep its page cache in the GPU's memory."""
    return bool(model and _COHERENT.search(model))


def switch_links(model: str | None, listed: int) -> int:
    """How many of the links that a GPU lists are sure to be wired on a board with NVSwitches."""
    known = (n for name, n in _SWITCH_LINKS.items() if re.search(name, model or ""))
    return min([listed, *known])


def mig_slices(model: str | None) -> int:
    """How many compute slices the whole GPU has."""
    return next((n for name, n in _MIG_SLICES.items() if re.search(name, model or "")), 7)
