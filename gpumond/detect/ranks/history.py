"""The recent past of a node's ranks, and what it says of a stretch of time or a finding."""

from collections.abc import Iterable, Mapping, Sequence
from math import inf

from gpumond.detect import constants as c
from gpumond.detect.ranks.causes import Cause
from gpumond.detect.ranks.diagnosis import describe, diagnose
from gpumond.detect.ranks.members import members, missed, own_gpu, without_replaced
from gpumond.detect.ranks.track import Rank, Track
from gpumond.model.evidence import Standstill
from gpumond.model.finding import HELD_UP, Finding
from gpumond.model.gpu import Card
from gpumond.model.rank import Diagnosis, RankSample


class RankHistory:
    def __init__(self) -> None:
        self._tracks: dict[tuple[str | None, int], Track] = {}
        self._cards: dict[str, Card] = {}
        self._kept: dict[object, Finding] = {}  # as last explained

    def add(self, time: float, samples: Iterable[RankSample], cards: Iterable[Card] = ()) -> None:
        """`cards` lets a diagnosis name GPUs that no finding names."""
        self._cards.update((card.key, card) for card in cards)
        tracks, count = self._tracks, len(self._tracks)
        for sample in samples:
            key = sample.node, sample.main.pid
            track = tracks.get(key)
            if not track or (track.exited is not None and sample.main.state != "gone"):
                track = tracks[key] = Track(time, sample)
            track.add(time, sample)
        if len(tracks) > max(count, c.EXITED_RANKS):
            past = [key for key, track in tracks.items() if _is_past(track, time)]
            for key in sorted(past, key=lambda key: tracks[key].seen)[: -c.EXITED_RANKS]:
                del tracks[key]

    def diagnose(self, since: float = -inf) -> tuple[Diagnosis, ...]:
        """All processes as one job, by the host's evidence alone."""
        tracks = without_replaced([t for t in self._tracks.values() if t.until >= since])
        gone = missed(tracks)
        ranks = [track.between(since, inf, track in gone) for track in tracks]
        return _finish(tracks, diagnose(ranks, [False] * len(ranks), False), self._cards)

    def explain(self, finding: Finding) -> Finding:
        """With the processes on its GPUs. They stay as they were when it ended."""
        key = finding.kind, finding.raised, finding.job_id, finding.gpus[:1]
        kept = self._kept.pop(key, None)
        if kept and kept.end is not None and kept.end == finding.end:
            processes = kept.processes
        else:
            processes = self._processes(finding) or (kept or finding).processes
        finding = finding._replace(processes=processes)
        if processes:
            self._kept[key] = finding
            if len(self._kept) > c.KEPT_DIAGNOSES:
                del self._kept[next(iter(self._kept))]
        return finding

    def _processes(self, finding: Finding) -> tuple[Diagnosis, ...]:
        cards = self._cards | {card.key: card for card in finding.gpus}
        tracks = members(finding, self._tracks.values())
        end = inf if finding.end is None else finding.end
        if finding.kind not in HELD_UP:
            tracks = [t for t in tracks if t.exited is None or t.exited >= finding.raised]
            ranks = (track.between(finding.start, end) for track in tracks)
            found = [describe(r, False, Cause("stopped" if r.stopped else None)) for r in ranks]
            return _finish(tracks, found, cards)
        # Ranks that time out or are killed later are not what held the job up.
        exits = (t.seen for t in tracks if t.exited is not None and t.exited > finding.raised)
        end, hung = min([end, *exits]), finding.kind == "hang"
        suspects = {card.key for card in finding.suspects}
        blamed = [own_gpu(track, tracks) in suspects for track in tracks]
        if hung:
            found = diagnose(_hung(finding, tracks, end), blamed, hung)
        elif any(blamed):
            found = diagnose([track.between(finding.start, end) for track in tracks], blamed, hung)
        else:  # the suspect's process is not among them
            found = [describe(t.between(finding.start, end), False, Cause()) for t in tracks]
        return tuple(_cleared(finding, one) for one in _finish(tracks, found, cards))


def _is_past(track: Track, now: float) -> bool:
    return track.exited is not None or now - track.seen > c.LAPSE_SECONDS


def _hung(finding: Finding, tracks: Sequence[Track], end: float) -> list[Rank]:
    """By the later half of a hang where that shows as much, since its start is only estimated."""
    latest = max((track.seen for track in tracks), default=inf)
    gone = {t for t in tracks if t.is_outlived(latest) and t.until <= finding.raised}
    middle = (finding.start + min(end, latest)) / 2
    whole, later = ([t.between(s, end, t in gone) for t in tracks] for s in (finding.start, middle))
    shows_as_much = all(
        half.main.samples >= min(c.RANK_SAMPLES, rank.main.samples)
        and bool(half.main.spots) == bool(rank.main.spots)
        for rank, half in zip(whole, later, strict=True)
    )
    return later if shows_as_much else whole


def _cleared(finding: Finding, process: Diagnosis) -> Diagnosis:
    """A host that waits for its own GPU spins in a call that no Python stack shows."""
    if isinstance(finding.evidence, Standstill):
        waits = process.gpu in finding.evidence.spinning and process.gpu in finding.suspects
    else:
        waits = finding.cause in ("slowed", "link", "more_work")
    return process._replace(cause=None) if waits and process.cause == "own_code" else process


def _finish(
    tracks: Sequence[Track], found: Sequence[Diagnosis], cards: Mapping[str, Card]
) -> tuple[Diagnosis, ...]:
    whole = (
        one._replace(
            gpu=cards.get(own_gpu(track, tracks) or ""),
            refusal=None if one.place else track.refusal,
            exited=track.exited is not None,
        )
        for track, one in zip(tracks, found, strict=True)
    )
    return tuple(sorted(whole, key=lambda one: (one.rank is None, one.rank, one.pid)))
