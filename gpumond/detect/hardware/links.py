"""`nvlink_degraded`: links that went down, were never up and should be, or keep making errors."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from itertools import cycle
from operator import attrgetter

from gpumond.detect.conditions import Condition
from gpumond.detect.constants import EFFECTIVE_BER, LINK_ERROR_RISES, LINK_ERRORS
from gpumond.detect.node import Node
from gpumond.model.boards import is_sxm, switch_links
from gpumond.model.evidence import LinkEnd, LinkFault
from gpumond.model.finding import Finding, Severity
from gpumond.model.gpu import Card, Gpu, Link
from gpumond.model.readings import UTILIZATION

_NVLINK_5 = frozenset(("symbol", "effective", "integrity", "malformed", "overrun", "receive"))
# DCGM does not judge discards, and a failed recovery is counted among the recoveries too.
_UNCOUNTED = "discard", "failed_recovery"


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
                total = sum(n for name, n in link.errors.items() if name not in _UNCOUNTED)
                if trained and total > self.errors.get(number, total):
                    rise[number] = total - self.errors[number]
                self.errors[number] = total
        if rise:
            self.rises.append((now, rise))


class LinkCheck:
    def __init__(self) -> None:
        self._links: dict[str, _Links] = defaultdict(_Links)

    def recall(self, finding: Finding) -> None:
        """An earlier daemon saw these links up, and where they led."""
        if isinstance(finding.evidence, LinkFault):
            ends = finding.evidence.ends
            for end in (one for one in ends if one.were_up or finding.cause == "link_down"):
                far = [card.pci_bus_id for card in finding.gpus if card.key != end.card.key]
                self._links[end.card.key].far_ends.update(zip(end.links, cycle(far or [None])))

    def conditions(self, node: Node, now: float) -> list[Condition]:
        declared = node.expect.nvlinks if node.expect else 0
        gpus = [one.gpu for one in node.gpus.values() if one.gpu.links or declared]
        linked = [gpu for gpu in gpus if not is_mig(gpu)]
        most = max([declared, *(len(gpu.links) for gpu in linked)])
        # Both ends of a link tell of the same fault, and so do GPUs that miss as many links.
        faults: dict[tuple[str, Hashable], list[tuple[LinkEnd, tuple[Card, ...]]]] = {}
        for gpu in linked:
            links = self._links[gpu.card.key]
            links.note(gpu.links, now)
            down = _down(gpu, links, linked, declared) if _count_up(gpu) < most else None
            errors = _errors(gpu, links, now, node.thresholds.error_memory)
            for cause, end in filter(None, (down, errors)):
                cards = _ends(gpu, end.links, links, linked)
                same = (end.up, end.expected) if cause == "link_missing" else cards
                faults.setdefault((cause, same), []).append((end, cards))
        if all(cause == "link_errors" for cause, _ in faults) and (dark := _all_down(linked)):
            faults["all_links_down", None] = [(end, (end.card,)) for end in dark]
        return [_condition(cause, parts) for (cause, _), parts in faults.items()]


def _errors(gpu: Gpu, links: _Links, now: float, memory: float) -> tuple[str, LinkEnd] | None:
    """NVLink 5 counts only what its error correction missed, so DCGM lets no rise pass."""
    while links.rises and now - links.rises[0][0] > memory:
        links.rises.popleft()
    count = sum(sum(rise.values()) for _, rise in links.rises)
    noisy = {number for _, rise in links.rises for number in rise}
    fifth = [link for link in gpu.links if not _NVLINK_5.isdisjoint(link.errors)]
    recoveries = {link.number: n for link in fifth if (n := _recoveries(link))}
    rates = {link.number: rate for link in fifth if _is_up(link) and (rate := _bad_rate(link))}
    failed = any(link.errors.get("failed_recovery") for link in fifth)
    fails = failed or bool(rates or (fifth and count))
    if not (fails or recoveries or count >= LINK_ERRORS or len(links.rises) >= LINK_ERROR_RISES):
        return None
    return "link_errors", LinkEnd(
        gpu.card, tuple(sorted({*noisy, *recoveries, *rates})), _count_up(gpu), errors=count,
        seconds=memory, recoveries=sum(recoveries.values()),
        bit_error_rate=max(rates.values(), default=0), fails=fails,
    )  # fmt: skip


def _recoveries(link: Link) -> float:
    return max(link.errors.get("recovery", 0), link.errors.get("failed_recovery", 0))


def _bad_rate(link: Link) -> float:
    effective = link.bit_error_rates.get("effective", 0)
    return max(link.bit_error_rates.get("symbol", 0), effective * (effective > EFFECTIVE_BER))


def _down(
    gpu: Gpu, links: _Links, gpus: Sequence[Gpu], declared: int
) -> tuple[str, LinkEnd] | None:
    up = _count_up(gpu)
    down = tuple(link.number for link in gpu.links if link.state == "down")
    if lost := tuple(number for number in down if number in links.far_ends):
        return "link_down", LinkEnd(gpu.card, lost, up, were_up=True)
    if not _are_read(gpu) or any(link.state is None for link in gpu.links):
        return None
    if up < (expected := declared or max(_wired(gpu), _as_peers(gpu, gpus))):
        return "link_missing", LinkEnd(gpu.card, down, up, expected, declared=bool(declared))
    return None


def _condition(cause: str, parts: Sequence[tuple[LinkEnd, tuple[Card, ...]]]) -> Condition:
    ends = tuple(end for end, _ in parts)
    cards = tuple(sorted({card for _, both in parts for card in both}, key=attrgetter("index")))
    if cause != "link_errors" and any(end.links and not end.up for end in ends):
        cause = "all_links_down"
    grave = cause == "all_links_down" or any(end.fails for end in ends)
    severity: Severity = "critical" if grave else "warning"
    return Condition(
        "nvlink_degraded", (cause, cards), severity, cause, cards, LinkFault(ends),
        may_be_training=cause != "link_errors",
    )  # fmt: skip


def _all_down(gpus: Sequence[Gpu]) -> list[LinkEnd]:
    """Where no peer has a link up to compare with, the board says that there should be some."""
    if any(link.state != "down" for gpu in gpus for link in gpu.links):
        return []
    wired = [gpu for gpu in gpus if gpu.links and is_sxm(gpu.card.model)]
    ends = [LinkEnd(gpu.card, tuple(link.number for link in gpu.links)) for gpu in wired]
    return ends if len(ends) > 1 else []


def is_mig(gpu: Gpu) -> bool:
    """MIG takes a card's links down on purpose. It hides utilization even with no instances."""
    return bool(gpu.instances) or UTILIZATION not in gpu.values


def _are_read(gpu: Gpu) -> bool:
    """A GPU that lists no links has none, once the tier that holds them has been read."""
    return any(link.state for link in gpu.links) if gpu.links else "pcie_link_lanes" in gpu.values


def _is_up(link: Link) -> bool:
    return link.state in ("up", "asleep")


def _count_up(gpu: Gpu) -> int:
    return sum(map(_is_up, gpu.links))


def _wired(gpu: Gpu) -> int:
    """How many links lead to NVSwitches, which leave none unused; 0 on other boards."""
    far = {link.remote_type for link in gpu.links if _is_up(link)}
    unnamed = far == {None} and is_sxm(gpu.card.model) and gpu.values.get("fabric_state")
    return switch_links(gpu.card.model, len(gpu.links)) if unnamed or "switch" in far else 0


def _as_peers(gpu: Gpu, gpus: Sequence[Gpu]) -> int:
    """How many links its peers say that it should have up; 0 where they cannot say."""
    up = _count_up(gpu)
    peers = [peer for peer in gpus if peer is not gpu and peer.card.model == gpu.card.model]
    best = max(peers, key=_count_up, default=gpu)
    far = [link for link in best.links if _is_up(link)]
    if any(link.remote_type == "switch" for link in far):
        return len(far)
    # Bridges join PCIe cards in pairs or fours, and a card may well be left without one.
    far_ends = {link.remote_bus_id for link in far}
    if not up and (not is_sxm(gpu.card.model) or (len(far_ends) == 1 and None not in far_ends)):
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
