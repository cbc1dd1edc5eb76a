"""`gpumond clear`: which GPU is meant, and clearing it in the state file when no daemon runs."""

from collections.abc import Collection, Iterable, Sequence

from gpumond.daemon import state_file
from gpumond.daemon.kept import State
from gpumond.detect.hardware.xids import SeenXid
from gpumond.model.errors import UserError
from gpumond.model.finding import JOB_KINDS, Finding
from gpumond.model.gpu import Card
from gpumond.model.port import KnownPort
from gpumond.model.snapshot import Json


def choose(word: str, cards: Iterable[Card], faulty: Collection[str]) -> Card:
    """Prefers a GPU with a fault, since another may have taken over its index or bus id."""
    found = [card for card in {c.key: c for c in cards}.values() if card.is_named(word)]
    if not found:
        raise UserError(f"no GPU has the index, PCI bus id or UUID {word!r}, and no port that name")
    if len(found := [card for card in found if card.key in faulty] or found[:1]) > 1:
        keys = " or ".join(card.key for card in found)
        raise UserError(f"{word} names more than one GPU with a fault; give its UUID: {keys}")
    return found[0]


def lost_gpus(findings: Iterable[Finding]) -> set[str]:
    return {card.key for finding in findings if finding.cause == "lost" for card in finding.gpus}


def outcome(card: Card, xids: Sequence[SeenXid], **more: object) -> Json:
    codes = sorted(xid.code for xid in xids if xid.card.key == card.key)
    return {"index": card.index, "uuid": card.uuid, "xids": codes, **more}


def clear_in_file(given: str | None, word: str, lost: Collection[str]) -> Json:
    """`lost` has the keys of the GPUs that are known to be missing. No other is forgotten."""

    def change(state: State) -> tuple[State, Json]:
        if any(one.port.name == word for one in state.ports):
            ports = (KnownPort(one.port) if one.port.name == word else one for one in state.ports)
            return state._replace(ports=tuple(ports)), {"port": word, "saved": True}
        cards = *(xid.card for xid in state.xids), *state.cards
        card = choose(word, cards, {*lost, *(xid.card.key for xid in state.xids)})
        gone = card.key in lost
        rest = state._replace(
            cards=tuple(one for one in state.cards if one.key != card.key or not gone),
            xids=tuple(xid for xid in state.xids if xid.card.key != card.key),
            findings=tuple(one for one in state.findings if not _is_cleared(one.finding, card)),
            lost=False,
        )
        return rest, outcome(card, state.xids, gone=gone, state_lost=state.lost, saved=True)

    if (answer := state_file.edit(given, change)) is None:
        where = f" in {given}" if given else ""
        raise UserError(f"no gpumond daemon answers{where}, and there is no state file")
    return answer


def _is_cleared(finding: Finding, card: Card) -> bool:
    return finding.kind not in JOB_KINDS and any(one.key == card.key for one in finding.gpus)
