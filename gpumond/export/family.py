"""Metric families before they are written out, and the labels that name a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

from gpumond.model.gpu import Card, Gpu

GPU = "gpu", "uuid"

Labelled = Sequence[tuple[tuple[str, ...], Gpu]]


class Family(NamedTuple):
    name: str  # in full, just as it is exposed
    help: str
    labels: tuple[str, ...]
    samples: Sequence[tuple[tuple[str, ...], float]]  # label values, and the value
    foreign_counter: bool = False  # dcgm-exporter's counters have no _total

    @property
    def type(self) -> str:
        return "counter" if self.foreign_counter or self.name.endswith("_total") else "gauge"


def single(name: str, help: str, value: float) -> Family:
    """A family of one series, with no labels."""
    return Family(name, help, (), [((), value)])


def gpu_labels(card: Card) -> tuple[str, ...]:
    return str(card.index), card.uuid or ""


def text(value: object) -> str:
    return "" if value is None else str(value)
