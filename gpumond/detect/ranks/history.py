"""The recent past of a node's ranks, and what it says of a stretch of time or a finding."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import inf

from gpumond.detect import constants as c
from gpumond.detect.ranks.causes import Cause
from gpumond.detect.ranks.diagnosis import describe, diagnose, in_turns
from gpumond.detect.ranks.moments import Glimpse, Moment, MomentLog, splits_of
from gpumond.detect.ranks.places import WAITS
from gpumond.detect.ranks.rank import Rank, ranks_between
from gpumond.detect.ranks.suspects import still_spots
from gpumond.detect.ranks.track import Track
from gpumond.model.evidence import Standstill
from gpumond.model.finding import HELD_UP, Finding
from gpumond.model.gpu import Card
from gpumond.model.rank import Diagnosis, RankSample


class RankHistory:
    def __init__(self) -> None:
        self._tracks: dict[tuple[str | None, int], Track] = {}
        self._cards: dict[str, Card] = {}
        self._kept: dict[object, Finding] = {}  # as last explained
        self._moments: dict[str | None, MomentLog] = {}  # by node

    def add(self, time: float, samples: Sequence[RankSample], cards: Iterable[Card] = ()) -> None:
        """One sweep of one node. `cards` lets a diagnosis name GPUs that no finding names."""
        self._cards.update((card.key, card) for card in cards)
        tracks, count = self._tracks, len(self._tracks)
        for sample in samples:
            key = sample.node, sample.main.pid
            track = tracks.get(key)
            if not track or (track.exited is not None and sample.main.state != "gone"):
                track = tracks[key] = Track(time, sample)
            track.add(time, sample)
        if samples and (self._moments or any(sample.main.stack for sample in samples)):
            self._add_moment(time, samples)
        if len(tracks) > max(count, c.EXITED_RANKS):
            past = [key for key, track in tracks.items() if _is_past(track, time)]
            for key in sorted(past, key=lambda key: tracks[key].seen)[: -c.EXITED_RANKS]:
                del tracks[key]

    def _add_moment(self, time: float, samples: Sequence[RankSample]) -> None:
        node = samples[0].node
        living = (sample.main for sample in samples if sample.main.state != "gone")
        ranks = {self._tracks[node, main.pid]: Glimpse.of(main) for main in living}
        self._moments.setdefault(node, MomentLog()).add(Moment(time, node, ranks))

    def _between(self, start: float, end: float) -> list[Moment]:
        return [one for log in self._moments.values() for one in log.between(start, end)]

    def diagnose(
        self, since: float = -inf, gpu_busy: Mapping[tuple[str | None, int], float] = {}
    ) -> tuple[Diagnosis, ...]:
        """All processes as one job. `gpu_busy` has their GPUs' utilization, by node and pid."""
        tracks = _without_replaced([t for t in self._tracks.values() if t.until >= since])
        ranks = ranks_between(tracks, since, inf, _missed(tracks))
        for rank in ranks:
            rank.gpu_busy = gpu_busy.get((rank.track.last.node, rank.track.last.main.pid))
        found = diagnose(ranks, set(), False, self._between(since, inf))
        return _with_gpus(tracks, found, self._cards)

    def delays(self, start: float, end: float) -> tuple[Diagnosis, ...]:
        """All processes of this time as one job, if their stacks show turns or pauses."""
        tracks = [t for t in self._tracks.values() if t.first_seen <= end and t.until >= start]
        tracks = _without_replaced(tracks)
        ranks = ranks_between(tracks, start, end)
        found = diagnose(ranks, set(), False, self._between(start, end))
        return _with_gpus(tracks, found, self._cards) if any(one.waited for one in found) else ()

    def explain(self, finding: Finding) -> Finding:
        """With the processes on its GPUs. They stay as they were when it ended."""
        key = finding.kind, finding.raised, finding.job_id, finding.gpus[:1]
        kept = self._kept.pop(key, None)
        if kept and kept.end is not None and kept.end == finding.end:
            processes = kept.processes
        else:
            processes = self._processes(finding) or (kept or finding).processes
        finding = _with_suspects(finding._replace(processes=processes))
        if processes:
            self._kept[key] = finding
            if len(self._kept) > c.KEPT_DIAGNOSES:
                del self._kept[next(iter(self._kept))]
        return finding

    def _processes(self, finding: Finding) -> tuple[Diagnosis, ...]:
        cards = self._cards | {card.key: card for card in finding.gpus}
        end = inf if finding.end is None else finding.end
        tracks = _members(finding, end, self._tracks.values())
        if finding.kind not in HELD_UP:
            tracks = [t for t in tracks if t.exited is None or t.exited >= finding.raised]
            ranks = ranks_between(tracks, finding.start, end)
            found = [describe(rank, Cause("stopped" if rank.stopped else None)) for rank in ranks]
            return _with_gpus(tracks, found, cards)
        # Ranks that time out or are killed later are not what held the job up.
        exits = (t.seen for t in tracks if t.exited is not None and t.exited > finding.raised)
        end, hung = min([end, *exits]), finding.kind == "hang"
        ranks = _hung(finding, tracks, end) if hung else ranks_between(tracks, finding.start, end)
        suspects = {card.key for card in finding.suspects}
        blamed = {rank for rank in ranks if _own_gpu(rank.track, tracks) in suspects}
        if isinstance(still := finding.evidence, Standstill):
            busy = {
                card.key: float(card in still.spinning) for card in still.spinning + still.resting
            }
            for rank in ranks:
                rank.gpu_busy = (
                    busy.get(_own_gpu(rank.track, tracks) or "") if rank.main.spots else None
                )
        moments = self._between(finding.start, end)
        if hung or blamed:
            found = diagnose(ranks, blamed, hung, moments)
        else:  # there is no suspect, or its process is not among them
            splits = [] if suspects else list(splits_of(ranks, moments))
            found = in_turns(ranks, splits, finding.cause == "turns")
            found = found or [describe(rank, Cause()) for rank in ranks]
        return tuple(_cleared(finding, one) for one in _with_gpus(tracks, found, cards))


def _is_past(track: Track, now: float) -> bool:
    return track.exited is not None or now - track.seen > c.LAPSE_SECONDS


def _hung(finding: Finding, tracks: Sequence[Track], end: float) -> list[Rank]:
    """By the later half of a hang where that shows as much, since its start is only estimated."""
    latest = max((track.seen for track in tracks), default=inf)
    gone = {t for t in tracks if t.is_outlived(latest) and t.until <= finding.raised}
    middle = (finding.start + min(end, latest)) / 2
    whole, later = (ranks_between(tracks, start, end, gone) for start in (finding.start, middle))
    shows_as_much = all(
        half.main.samples >= min(c.RANK_SAMPLES, rank.main.samples)
        and bool(half.main.spots) == bool(rank.main.spots)
        for rank, half in zip(whole, later, strict=True)
    )
    return later if shows_as_much else whole


def _with_suspects(finding: Finding) -> Finding:
    """A GPU that spins alone stands out, but it only waits if the idle ones' ranks are stuck."""
    if not isinstance(still := finding.evidence, Standstill):
        return finding
    late = {one.gpu for one in finding.processes if one.suspect}
    if late and late <= {*still.resting} and not {*finding.suspects}.isdisjoint(still.spinning):
        return finding._replace(suspects=tuple(card for card in still.resting if card in late))
    return finding


def _cleared(finding: Finding, process: Diagnosis) -> Diagnosis:
    """A host that waits for its own GPU spins in a call that no Python stack shows."""
    if isinstance(finding.evidence, Standstill):
        waits = process.gpu in finding.evidence.spinning and process.gpu in finding.suspects
    else:
        waits = finding.cause in ("slowed", "link", "more_work")
    return process._replace(cause=None) if waits and process.cause == "own_code" else process


def _with_gpus(
    tracks: Sequence[Track], found: Sequence[Diagnosis], cards: Mapping[str, Card]
) -> tuple[Diagnosis, ...]:
    gpus = (cards.get(_own_gpu(track, tracks) or "") for track in tracks)
    whole = (one._replace(gpu=gpu) for one, gpu in zip(found, gpus, strict=True))
    return tuple(sorted(whole, key=lambda one: (one.rank is None, one.rank, one.pid)))


def _members(finding: Finding, end: float, tracks: Iterable[Track]) -> list[Track]:
    keys, hung = {card.key for card in finding.gpus}, finding.kind == "hang"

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
    return _without_replaced(ours)


def _without_replaced(tracks: Sequence[Track]) -> list[Track]:
    """A process that has exited is not missed where another has its rank or its GPU."""

    def seat(track: Track) -> object:
        last = track.last
        return (last.node, last.gpus or last.main.pid) if last.rank is None else last.rank

    taken = {seat(track): track.seen for track in sorted(tracks, key=lambda track: track.seen)}
    return [track for track in tracks if not track.is_outlived(taken[seat(track)])]


def _missed(tracks: Sequence[Track]) -> set[Track]:
    """Those that have exited while the others wait. A rank 0 that still saves does not wait."""
    latest = max((track.seen for track in tracks), default=-inf)
    gone = {track for track in tracks if track.is_outlived(latest)}
    if not gone:
        return gone
    since = max(track.until for track in gone)
    left = ranks_between((track for track in tracks if track not in gone), since, inf)
    in_collective = all(rank.main.doing(*WAITS) >= c.SATURATED for rank in left)
    still = still_spots(left, 1) is not None
    return gone if in_collective or (still and len(gone) < len(left)) else set()


def _own_gpu(track: Track, tracks: Sequence[Track]) -> str | None:
    """Ranks often leave a context on GPU 0 too, so its own is the one that fewest others use."""
    gpus = track.last.gpus
    if len(gpus) < 2:
        return gpus[0] if gpus else None
    users = {key: sum(key in other.last.gpus for other in tracks) for key in gpus}
    first, second = sorted(gpus, key=users.__getitem__)[:2]
    return first if users[first] < users[second] else None
