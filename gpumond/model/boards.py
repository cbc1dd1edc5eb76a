"""Which GPUs sit on a board that wires their NVLinks, unlike cards, which may lack a bridge."""

import re

# From Hopper on, NVML's name says PCIe or NVL for a card, and nothing for a module.
_SXM = re.compile(r"SXM|\bPG50\d|\b(H[128]00|H20|G?B[123]00)\b(?!.*(PCIe|NVL|CNX))", re.IGNORECASE)


def is_sxm(model: str | None) -> bool:
    return bool(model and _SXM.search(model))
