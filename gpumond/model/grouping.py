"""Values that share a key."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    """In the order in which they come. A key that no pair has gives an empty list."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups
