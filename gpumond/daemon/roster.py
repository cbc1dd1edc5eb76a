"""The GPUs seen since the boot, so that one that vanished while no daemon ran is missed."""

from collections.abc import Iterable

from gpumond.model.gpu import Card, Gpu


class Roster:
    def __init__(self, cards: Iterable[Card] = ()) -> None:
        self.cards = {card.key: card for card in cards}
        self._missing_since: dict[str, float] = {}

    def complete(self, listed: tuple[Gpu, ...], now: float) -> tuple[Gpu, ...]:
        """Takes all the GPUs that the driver lists, and adds the others as lost."""
        named = {gpu.card.key: gpu.card for gpu in listed if gpu.card.uuid}
        self.cards |= named
        # One that fails before it gives its UUID is known by its index alone.
        unnamed = {gpu.card.index for gpu in listed if not gpu.card.uuid}
        self._missing_since = {
            key: self._missing_since.get(key, now)
            for key, card in self.cards.items()
            if key not in named and card.index not in unnamed
        }
        missing = self._missing_since.items()
        return *listed, *(Gpu(self.cards[k], fault="lost", fault_since=t) for k, t in missing)
