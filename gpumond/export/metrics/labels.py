"""The labels that say which GPU a series is about."""

from collections.abc import Sequence

from gpumond.model.gpu import Card, Gpu

GPU = "gpu", "uuid"

Labelled = Sequence[tuple[tuple[str, ...], Gpu]]


def gpu_labels(card: Card) -> tuple[str, ...]:
    return str(card.index), card.uuid or ""


def text(value: object) -> str:
    return "" if value is None else str(value)
