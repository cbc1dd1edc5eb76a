"""The recent past of a node's ranks, and what it says of a stretch of time or a finding."""

from collections.abc import Iterable, Mapping, Sequence
from math import inf

from gpumond.detect import constants as c
from gpumond.detect.ranks.causes import Cause
from gpumond.detect.ranks.diagnosis import describe, diagnose
from gpumond.detect.ranks.track import Track
from gpumond.model.evidence import Standstill
from gpumond.model.finding import HELD_UP, Finding
from gpumond.model.gpu import Card
from gpumond.model.rank import Diagnosis, RankSample


class RankHistory:
    def __init__(self) -> None:
        self._tracks: dict[tuple[str | None, int, int | None], Track] = {}
        self._cards: dict[str, Card] = {}
        self._kept: dict[object, tuple[Diagnosis, ...]] = {}  # by finding

    def add(self, time: float, samples: Iterable[RankSample], cards: Iterable[Card] = ()) -> None:
        """`cards` lets a diagnosis name GPUs that no finding names."""
        self._cards.update((card.key, card) for card in cards)
        tracks, count = self._tracks, len(self._tracks)
        for sample in samples:
            key = sample.node, sample.main.pid, sample.rank
            track = tracks.get(key)
            if not track or (track.exited is not None and sample.main.state != "gone"):
                tracks.pop((sample.node, sample.main.pid, None), None)  # its rank has become known
                track = tracks[key] = Track(time, sample)
            track.add(time, sample)
        if len(tracks) > max(count, c.EXITED_RANKS):
            past = [
                k
                for k, t in tracks.items()
                if t.exited is not None or time - t.seen > c.LAPSE_SECONDS
            ]
            for key in sorted(past, key=lambda key: tracks[key].seen)[: -c.EXITED_RANKS]:
                del tracks[key]

    def diagnose(self, since: float = -inf) -> tuple[Diagnosis, ...]:
        """All processes as one job, by the host's evidence alone."""
        tracks = _without_replaced([t for t in self._tracks.values() if _until(t) >= since])
        latest = max((track.seen for track in tracks), default=since)
        gone = [t.exited is not None and latest - t.exited >= c.OUTLIVED_SECONDS for t in tracks]
        ranks = [t.between(since, inf, left) for t, left in zip(tracks, gone, strict=True)]
        return _finish(tracks, diagnose(ranks, [False] * len(ranks), False), self._cards)

    def explain(self, finding: Finding) -> Finding:
        """With the processes on its GPUs. It keeps them when their samples have been forgotten."""
        key = finding.kind, finding.raised, finding.job_id, finding.gpus[:1]
        processes = self._processes(finding) or self._kept.get(key) or finding.processes
        if processes:
            self._kept.pop(key, None)
            self._kept[key] = processes
            if len(self._kept) > c.KEPT_DIAGNOSES:
                del self._kept[next(iter(self._kept))]
        return finding._replace(processes=processes)

    def _processes(self, finding: Finding) -> tuple[Diagnosis, ...]:
        cards = self._cards | {card.key: card for card in finding.gpus}
        tracks, end = self._tracks_of(finding), inf if finding.end is None else finding.end
        if finding.kind not in HELD_UP:
            tracks = [t for t in tracks if t.exited is None or t.exited >= min(end, finding.raised)]
            ranks = [track.between(finding.start, end, False) for track in tracks]
            return _finish(tracks, [describe(rank, False, Cause()) for rank in ranks], cards)
        # Ranks that time out or are killed later are not what held the job up.
        exits = [t.seen for t in tracks if t.exited is not None and t.exited > finding.raised]
        end = min([end, *exits])
        latest = max((track.seen for track in tracks), default=inf)
        outlived = min(finding.raised, latest - c.OUTLIVED_SECONDS)
        hung = finding.kind == "hang"
        ranks = [
            t.between(finding.start, end, hung and t.exited is not None and t.exited <= outlived)
            for t in tracks
        ]
        suspects = {card.key for card in finding.suspects}
        blamed = [_home(track, tracks) in suspects for track in tracks]
        found = diagnose(ranks, blamed, hung)
        return tuple(
            one._replace(cause=None)
            if one.cause == "own_code" and _waits_for_gpu(finding, one)
            else one
            for one in _finish(tracks, found, cards)
        )

    def _tracks_of(self, finding: Finding) -> list[Track]:
        keys, end = {card.key for card in finding.gpus}, inf if finding.end is None else finding.end
        # A rank exits before the others are seen to stand still.
        start = finding.start - c.STOP_SECONDS * (finding.kind == "hang")
        recent = [
            track
            for track in self._tracks.values()
            if track.first_seen <= end
            and (track.seen >= finding.start if track.exited is None else track.exited >= start)
        ]
        ours = [track for track in recent if keys.intersection(track.last.gpus)]
        if finding.kind == "hang":  # without a scheduler, a GPU leaves its job with its process
            parents = {track.last.parent for track in ours} - {None, 1}
            ours += [
                track
                for track in recent
                if track not in ours and track.exited is not None and track.last.parent in parents
            ]
        return _without_replaced(ours)


def _waits_for_gpu(finding: Finding, process: Diagnosis) -> bool:
    """A host that waits for a running kernel spins, in a call that no Python stack shows."""
    if isinstance(finding.evidence, Standstill):
        return process.gpu in finding.evidence.spinning and process.gpu in finding.suspects
    return finding.cause in ("slowed", "link", "more_work")


def _until(track: Track) -> float:
    return track.seen if track.exited is None else track.exited


def _without_replaced(tracks: list[Track]) -> list[Track]:
    """A process that has exited is not missed where another has its rank or its GPU."""

    def seat(track: Track) -> object:
        last = track.last
        return (last.node, last.gpus or last.main.pid) if last.rank is None else last.rank

    latest: dict[object, float] = {}
    for track in tracks:
        latest[seat(track)] = max(track.seen, latest.get(seat(track), -inf))
    return [
        t for t in tracks if t.exited is None or latest[seat(t)] < t.exited + c.OUTLIVED_SECONDS
    ]


def _home(track: Track, tracks: Sequence[Track]) -> str | None:
    """Ranks often leave a context on GPU 0 too, so its own is the one that fewest others use."""
    gpus = track.last.gpus
    if len(gpus) < 2:
        return gpus[0] if gpus else None
    users = {key: sum(key in other.last.gpus for other in tracks) for key in gpus}
    first, second = sorted(gpus, key=users.__getitem__)[:2]
    return first if users[first] < users[second] else None


def _finish(
    tracks: Sequence[Track], found: Sequence[Diagnosis], cards: Mapping[str, Card]
) -> tuple[Diagnosis, ...]:
    whole = (
        one._replace(
            gpu=cards.get(_home(track, tracks) or ""),
            refusal=None if one.place else track.refusal,
            exited=track.exited is not None,
        )
        for track, one in zip(tracks, found, strict=True)
    )
    return tuple(sorted(whole, key=lambda one: (one.rank is None, one.rank, one.pid)))
