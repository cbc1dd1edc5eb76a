"""`nvlink_degraded`: links that went down, are missing beside peers, or keep making errors."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import cycle

from gpumond.detect.conditions import Condition
from gpumond.detect.constants import LINK_ERROR_RISES, LINK_ERRORS
from gpumond.detect.node import Node
from gpumond.model.boards import is_sxm
from gpumond.model.evidence import LinkEnd, LinkFault
from gpumond.model.finding import Finding, Severity
from gpumond.model.gpu import Card, Gpu, Link
from gpumond.model.readings import UTILIZATION


class _Links:
    """What one GPU's links have been."""

    def __init__(self) -> None:
        self.far_ends: dict[int, str | None] = {}  # of every link that has been up
        self.errors: dict[int, float] = {}
        self.rises: deque[tuple[float, dict[int, float]]] = deque(maxlen=32)

    def note(self, links: Sequence[Link], now: float) -> None:
        rise = {}
        for link in links:
            number = link.number
            # What a link counts before it first comes up is part of its training.
            trained = number in self.far_ends or link.state is None
            if _is_up(link):
                self.far_ends[number] = link.remote_bus_id or self.far_ends.get(number)
            if link.errors:
                total = sum(link.errors.values())
                if trained and total > self.errors.get(number, total):
                    rise[number] = total - self.errors[number]
                self.errors[number] = total
        if rise:
            self.rises.append((now, rise))


class LinkCheck:
    def __init__(self, error_memory: float) -> None:
        self.error_memory = error_memory
        self._links: dict[str, _Links] = {}

    def recall(self, finding: Finding) -> None:
        """An earlier daemon saw these links up, and where they led."""
        if finding.cause == "link_down" and isinstance(finding.evidence, LinkFault):
            for end in finding.evidence.ends:
                far = [card.pci_bus_id for card in finding.gpus if card.key != end.card.key]
                links = self._links.setdefault(end.card.key, _Links())
                links.far_ends.update(zip(end.links, cycle(far or [None])))

    def conditions(self, node: Node, now: float) -> list[Condition]:
        # MIG takes a card's links down on purpose.
        linked = [one.gpu for one in node.gpus.values() if one.gpu.links and not one.gpu.instances]
        if not linked:
            return []
        most = max([len(gpu.links) for gpu in linked])
        # Both ends of a link tell of the same fault.
        faults: dict[tuple[str, tuple[Card, ...]], list[LinkEnd]] = {}
        for gpu in linked:
            links = self._links.get(gpu.card.key) or self._links.setdefault(gpu.card.key, _Links())
            links.note(gpu.links, now)
            for cause, end in self._faults(gpu, links, linked, most, now):
                faults.setdefault((cause, _ends(gpu, end.links, links, linked)), []).append(end)
        if all(cause != "link_down" for cause, _ in faults) and (dark := _all_down(linked)):
            faults["all_links_down", tuple(end.card for end in dark)] = dark
        return [_condition(cause, cards, ends) for (cause, cards), ends in faults.items()]

    def _faults(
        self, gpu: Gpu, links: _Links, gpus: Sequence[Gpu], most: int, now: float
    ) -> Iterator[tuple[str, LinkEnd]]:
        up = _count_up(gpu)
        down = tuple(link.number for link in gpu.links if link.state == "down")
        if lost := tuple(number for number in down if number in links.far_ends):
            yield "link_down", LinkEnd(gpu.card, lost, up)
        elif up < most and up < (expected := _expected(gpu, gpus)):
            yield "link_missing", LinkEnd(gpu.card, down, up, expected)
        while links.rises and now - links.rises[0][0] > self.error_memory:
            links.rises.popleft()
        count = sum(sum(rise.values()) for _, rise in links.rises)
        if count >= LINK_ERRORS or len(links.rises) >= LINK_ERROR_RISES:
            noisy = tuple(sorted({number for _, rise in links.rises for number in rise}))
            yield "link_errors", LinkEnd(gpu.card, noisy, up, 0, count, self.error_memory)


def _condition(cause: str, cards: tuple[Card, ...], ends: Sequence[LinkEnd]) -> Condition:
    cut_off = cause != "link_errors" and not all(end.up for end in ends)
    severity: Severity = "critical" if cut_off else "warning"
    return Condition(
        "nvlink_degraded", (cause, cards), severity, cause, cards, LinkFault(tuple(ends)),
        may_be_training=cause != "link_errors",
    )  # fmt: skip


def _all_down(gpus: Sequence[Gpu]) -> list[LinkEnd]:
    """Where no peer has a link up to compare with, the board says that there should be some."""
    if any(link.state != "down" for gpu in gpus for link in gpu.links):
        return []
    # MIG mode hides utilization even before it has instances.
    wired = [gpu for gpu in gpus if is_sxm(gpu.card.model) and UTILIZATION in gpu.values]
    ends = [LinkEnd(gpu.card, tuple(link.number for link in gpu.links)) for gpu in wired]
    return ends if len(ends) > 1 else []


def _is_up(link: Link) -> bool:
    return link.state in ("up", "asleep")


def _count_up(gpu: Gpu) -> int:
    return sum(map(_is_up, gpu.links))


def _expected(gpu: Gpu, gpus: Sequence[Gpu]) -> int:
    """How many links its peers say that it should have up; 0 where they cannot say."""
    if any(link.state is None for link in gpu.links):
        return 0
    up = _count_up(gpu)
    peers = [peer for peer in gpus if peer is not gpu and peer.card.model == gpu.card.model]
    best = max(peers, key=_count_up, default=gpu)
    far = [link for link in best.links if _is_up(link)]
    if any(link.remote_type == "switch" for link in far):
        return len(far)
    # Bridges join PCIe cards in pairs, and a card may well be left without one.
    far_ends = {link.remote_bus_id for link in far}
    if len(far_ends) == 1 and None not in far_ends and not up:
        return 0
    most_agree = 2 * sum(_count_up(peer) == len(far) for peer in peers) > len(peers)
    return len(far) if most_agree or up else 0


def _ends(gpu: Gpu, numbers: Sequence[int], links: _Links, gpus: Sequence[Gpu]) -> tuple[Card, ...]:
    named = {link.number: link.remote_bus_id for link in gpu.links}
    far = {_address(links.far_ends.get(n) or named.get(n)) for n in numbers} - {""}
    ends = {gpu.card, *(peer.card for peer in gpus if _address(peer.card.pci_bus_id) in far)}
    return tuple(sorted(ends, key=lambda card: card.index))


def _address(bus_id: str | None) -> str:
    """NVML writes the PCI domain with four digits or with eight."""
    return (bus_id or "").lower()[-12:]
