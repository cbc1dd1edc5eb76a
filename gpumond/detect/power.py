"""What a card draws when it does no work, for cards from 70 W to 1,200 W."""

import re
from functools import lru_cache

# The lowest limit that each family ships with, for logs that name the card and give no limit.
_FAMILIES = {r"G?B[23]00": 1000, r"G?H200": 600, r"H[18]00": 350, r"A[18]00|V100S?": 250, "T4": 70}


def usual_floor(limit: float) -> float:
    """The likely draw of a kernel that only spins: 26 W of 70, 90 of 400, 132 of 700."""
    return 1.35 * float(limit**0.7)


def highest_floor(limit: float) -> float:
    """More than this is work. Small and gaming cards spin at over half of their limit."""
    return max(min(15 + 0.5 * limit, 180), 0.3 * limit)


@lru_cache(maxsize=64)
def least_limit(model: str | None) -> float:
    found = (watts for name, watts in _FAMILIES.items() if re.search(rf"\b({name})\b", model or ""))
    return next(found, 0)


def work_ratio(watts: float, full_watts: float, floor: float) -> float:
    """Power above the floor rises in step with the work done."""
    floor = min(floor, 0.8 * full_watts)
    return min(1, max(0, (watts - floor) / (full_watts - floor))) if full_watts > 0 else 1
