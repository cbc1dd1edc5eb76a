"""Tells a log's GPUs apart."""

import re

from gpumond.history.logs.cells import NO_CELL, clean, is_absent
from gpumond.history.options import MAX_GPUS
from gpumond.model.errors import UserError
from gpumond.model.gpu import Card

IDENTITY = ("index", "uuid", "bus", "serial", "model")
INDEX = re.compile(r"(?i)(?:gpu|cuda|nvidia|card|device)?[-_: ]?([0-9]{1,6})(?:[.,]0+)?")
UNNUMBERED = -1  # the index of a GPU that only the order of rows can tell

_REMEMBERED = 4096
_STYLING = re.compile(r"\x1b\[[0-9;]*m|\0")


class Cards(dict[tuple[str, ...], Card]):
    """Look up a row's cells, in the order of IDENTITY. ValueError if they name no GPU."""

    def __init__(self) -> None:
        self._known: dict[int | str, Card] = {}

    def __missing__(self, cells: tuple[str, ...]) -> Card:
        index, uuid, bus, serial, model = (None if is_absent(c) else clean(c)[:100] for c in cells)
        model = model and " ".join(_STYLING.sub(" ", model).split())  # like cards must stay alike
        if cells[0] != NO_CELL and not (index and INDEX.fullmatch(index)):
            raise ValueError(index)
        name = int(INDEX.sub(r"\1", index)) if index else uuid or bus or serial
        if name is None and {*cells[:4]} != {NO_CELL}:
            raise ValueError(cells)
        card = Card(UNNUMBERED, model=model) if name is None else self._card(name, uuid, bus, model)
        if len(self) < _REMEMBERED and sum(map(len, cells)) < 500:
            self[cells] = card
        return card

    def _card(self, name: int | str, uuid: str | None, bus: str | None, model: str | None) -> Card:
        known = self._known.get(name)
        if any(card.uuid == uuid for card in self._known.values() if card is not known):
            uuid = None  # scrubbed before it was published
        if known and uuid in (None, known.uuid) and model in (None, known.model):
            return known
        if not known and len(self._known) == MAX_GPUS:
            raise UserError(f"there are more GPUs than the limit of {MAX_GPUS}")
        index = known.index if known else name if isinstance(name, int) else len(self._known)
        self._known[name] = Card(index, uuid, model, pci_bus_id=bus)
        return self._known[name]
