"""`nvlink_degraded`: links that went down, are missing beside peers, or keep making errors."""

from collections import deque
from collections.abc import Iterator, Sequence

from gpumond.detect.register import Sign
from gpumond.model.finding import Severity
from gpumond.model.gpu import Card, Gpu, Link
from gpumond.model.words import gpu_names, ranges, span

# A healthy link corrects an error now and then. Either of these, on one GPU, is a climb.
_MANY_ERRORS = 100
_MANY_RISES = 3

_DOWN_ADVICE = (
    "Collectives over it are slow or fail. See `gpumond nvlink -s -e` and Fabric Manager's log, "
    "then drain the node and reset the GPU; if the link stays down, have it reseated."
)
_ERROR_ADVICE = (
    "Retries slow every collective. Watch `gpumond nvlink -e`; if the counts keep rising after "
    "a reset, have the link inspected."
)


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
            if _is_up(link):
                self.far_ends[number] = link.remote_bus_id or self.far_ends.get(number)
            if link.errors:
                total = sum(link.errors.values())
                if total > self.errors.get(number, total):
                    rise[number] = total - self.errors[number]
                self.errors[number] = total
        if rise:
            self.rises.append((now, rise))


class LinkWatch:
    def __init__(self, error_memory: float) -> None:
        self._error_memory = error_memory
        self._links: dict[str, _Links] = {}

    def signs(self, gpus: Sequence[Gpu], now: float) -> list[Sign]:
        # MIG takes a card's links down on purpose.
        linked = [gpu for gpu in gpus if gpu.links and not gpu.instances]
        most = max([len(gpu.links) for gpu in linked], default=0)
        signs: dict[object, Sign] = {}
        for gpu in linked:
            links = self._links.get(gpu.card.key) or self._links.setdefault(gpu.card.key, _Links())
            links.note(gpu.links, now)
            for sign in self._signs(gpu, links, linked, most, now):
                # Both ends of a link tell of the same fault.
                other = signs.get(sign.subject)
                evidence = f"{other.evidence} {sign.evidence}" if other else sign.evidence
                signs[sign.subject] = sign._replace(evidence=evidence)
        return list(signs.values())

    def _signs(
        self, gpu: Gpu, links: _Links, gpus: Sequence[Gpu], most: int, now: float
    ) -> Iterator[Sign]:
        name, up = gpu_names([gpu.card.index]), _count_up(gpu)
        lost = [k.number for k in gpu.links if k.state == "down" and k.number in links.far_ends]
        severity: Severity = "warning" if up else "critical"
        if lost:
            evidence = f"{name} has lost {_link_names(lost)}, and has {up} up."
            yield _sign("link_down", severity, _ends(gpu, lost, links, gpus), evidence)
        elif up < most and up < (expected := _expected(gpu, gpus)):
            down = [link.number for link in gpu.links if link.state == "down"]
            evidence = f"{name} has {up} NVLinks up, where its peers have {expected}."
            yield _sign("link_missing", severity, _ends(gpu, down, links, gpus), evidence)
        while links.rises and now - links.rises[0][0] > self._error_memory:
            links.rises.popleft()
        count = sum(sum(rise.values()) for _, rise in links.rises)
        if count >= _MANY_ERRORS or len(links.rises) >= _MANY_RISES:
            noisy = {number for _, rise in links.rises for number in rise}
            evidence = (
                f"{name} has counted {count:.0f} errors on {_link_names(sorted(noisy))} "
                f"within {span(self._error_memory)}."
            )
            yield _sign("link_errors", "warning", _ends(gpu, sorted(noisy), links, gpus), evidence)


def _sign(cause: str, severity: Severity, ends: tuple[Card, ...], evidence: str) -> Sign:
    advice = _ERROR_ADVICE if cause == "link_errors" else _DOWN_ADVICE
    return Sign("nvlink_degraded", (cause, ends), severity, cause, ends, evidence, advice)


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


def _link_names(numbers: Sequence[int]) -> str:
    return f"NVLink{'s' if len(numbers) > 1 else ''} {ranges(numbers)}"
