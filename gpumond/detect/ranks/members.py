"""Which processes belong to a finding, on which GPU, and which of them are missed."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import inf

from gpumond.detect import constants as c
from gpumond.detect.ranks.places import WAITS
from gpumond.detect.ranks.suspects import still_spot
from gpumond.detect.ranks.track import Track
from gpumond.model.finding import Finding


def members(finding: Finding, tracks: Iterable[Track]) -> list[Track]:
    keys, hung = {card.key for card in finding.gpus}, finding.kind == "hang"
    end = inf if finding.end is None else finding.end

    def was_there(track: Track) -> bool:
        # A rank exits before the others are seen to stand still.
        earlier = c.STOP_SECONDS if hung and track.exited is not None else 0
        return track.first_seen <= end and track.until >= finding.start - earlier

    recent = list(filter(was_there, tracks))
    ours = [track for track in recent if keys.intersection(track.last.gpus)]
    if hung:  # without a scheduler, a GPU leaves its job with its process
        children = Counter(track.last.parent for track in ours)
        ranked = {track.last.parent for track in ours if track.last.rank is not None}
        launchers = {pid for pid, n in children.items() if n > 1 or pid in ranked} - {None, 1}
        exited = (track for track in recent if track.exited is not None and track not in ours)
        ours += [track for track in exited if track.last.parent in launchers]
    return without_replaced(ours)


def without_replaced(tracks: Sequence[Track]) -> list[Track]:
    """A process that has exited is not missed where another has its rank or its GPU."""

    def seat(track: Track) -> object:
        last = track.last
        return (last.node, last.gpus or last.main.pid) if last.rank is None else last.rank

    taken = {seat(track): track.seen for track in sorted(tracks, key=lambda track: track.seen)}
    return [track for track in tracks if not track.is_outlived(taken[seat(track)])]


def missed(tracks: Sequence[Track]) -> set[Track]:
    """Those that have exited while the others wait. A rank 0 that still saves does not wait."""
    latest = max((track.seen for track in tracks), default=-inf)
    gone = {track for track in tracks if track.is_outlived(latest)}
    if not gone:
        return gone
    since = max(track.until for track in gone)
    left = [track.between(since, inf) for track in tracks if track not in gone]
    in_collective = all(rank.main.doing(*WAITS) >= c.SATURATED for rank in left)
    still = all(still_spot(rank, 1) or not rank.main.spots for rank in left)
    return gone if in_collective or (still and len(gone) < len(left)) else set()


def own_gpu(track: Track, tracks: Sequence[Track]) -> str | None:
    """Ranks often leave a context on GPU 0 too, so its own is the one that fewest others use."""
    gpus = track.last.gpus
    if len(gpus) < 2:
        return gpus[0] if gpus else None
    users = {key: sum(key in other.last.gpus for other in tracks) for key in gpus}
    first, second = sorted(gpus, key=users.__getitem__)[:2]
    return first if users[first] < users[second] else None
