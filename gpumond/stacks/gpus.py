"""Asks NVML which GPU each process is on."""

import time

from gpumond.model.gpu import Card
from gpumond.model.readings import Tier
from gpumond.sources.nvml.source import NvmlSource


def cards_by_pid(seconds: float) -> dict[int, Card]:
    """What the driver has told after about `seconds`; nothing if there is no driver."""
    source, deadline = NvmlSource(time.monotonic), time.monotonic() + seconds
    held: list[tuple[int, int, Card]] = []
    unread: dict[str, Card] = {}
    read: set[str] = set()
    try:
        while time.monotonic() < deadline:
            poll = source.read(dict.fromkeys(unread, (Tier.ACTIVITY,)))
            for result in poll.tiers:
                if result.tier == Tier.ACTIVITY and (card := unread.get(result.key)):
                    held += [(p.memory_bytes or 0, p.pid, card) for p in result.processes or ()]
                    read.add(card.key)
            cards = (gpu.card for gpu in poll.gpus if not gpu.fault)
            unread = {card.key: card for card in cards if card.key not in read}
            if poll.problem or (poll.up and not unread):
                break
    finally:
        source.release()
    # Ranks often leave a small context on GPU 0 as well, so the most memory wins.
    return {pid: card for _, pid, card in sorted(held, key=lambda entry: entry[0])}
