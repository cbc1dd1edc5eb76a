"""Says where XIDs may be missed, so that their absence does not pass for health."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from gpumond.model.finding import Reason, Unchecked
from gpumond.model.gpu import Card, Gpu
from gpumond.model.poll import XidWatch


def unwatched(gpus: Iterable[Gpu], watches: Mapping[str, XidWatch]) -> Iterator[Unchecked]:
    """A GPU with no readings is left out: it is reported for that."""
    found: dict[Reason, list[Card]] = defaultdict(list)
    longest = 0.0
    for card in (gpu.card for gpu in gpus if gpu.read_at is not None):
        watch = watches[card.key]
        if not watch.watched:
            found["xids_unwatched" if watch.supported else "no_xid_events"].append(card)
        elif watch.recent_gap is not None:
            found["xid_gap"].append(card)
            longest = max(longest, watch.recent_gap)
    for reason, cards in found.items():
        yield Unchecked(reason, tuple(cards), math.ceil(longest) if reason == "xid_gap" else 0)
