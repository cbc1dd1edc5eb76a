"""`gpumond clear`: which GPU is meant, and clearing it in the state file when no daemon runs."""

from collections.abc import Collection, Iterable, Sequence

from gpumond.daemon import state_file
from gpumond.daemon.state import State
from gpumond.detect.xids import SeenXid
from gpumond.model.errors import UserError
from gpumond.model.gpu import Card
from gpumond.model.snapshot import Json


def choose(word: str, cards: Iterable[Card], faulty: Collection[str]) -> Card:
    """A GPU that is gone may have left its index or its bus id to another."""
    found = [card for card in {c.key: c for c in cards}.values() if card.is_named(word)]
    if not found:
        raise UserError(f"no GPU has the index, PCI bus id or UUID {word!r}")
    if len(found := [card for card in found if card.key in faulty] or found[:1]) > 1:
        keys = " or ".join(card.key for card in found)
        raise UserError(f"{word} names more than one GPU with a fault; give its UUID: {keys}")
    return found[0]


def outcome(card: Card, xids: Sequence[SeenXid], **more: object) -> Json:
    codes = sorted(xid.code for xid in xids if xid.card.key == card.key)
    return {"index": card.index, "uuid": card.uuid, "xids": codes, **more}


def clear_in_file(given: str | None, word: str) -> Json:
    def change(state: State) -> tuple[State, Json]:
        # Without the driver, any of them may be the one that is gone.
        cards = *(xid.card for xid in state.xids), *state.cards
        card = choose(word, cards, {card.key for card in cards})
        rest = state._replace(
            cards=tuple(one for one in state.cards if one.key != card.key),
            xids=tuple(xid for xid in state.xids if xid.card.key != card.key),
        )
        return rest, outcome(card, state.xids, saved=True)

    if (answer := state_file.edit(given, change)) is None:
        where = f" in {given}" if given else ""
        raise UserError(f"no gpumond daemon answers{where}, and there is no state file")
    return answer
