"""Metric families, before they are written out."""

from collections.abc import Sequence
from typing import Literal, NamedTuple


class Family(NamedTuple):
    name: str  # in full, just as it is exposed
    help: str
    labels: tuple[str, ...]
    samples: Sequence[tuple[tuple[str, ...], float]]  # label values, and the value
    type: Literal["gauge", "counter"] = "gauge"
