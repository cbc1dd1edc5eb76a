"""The GPUs of one job, which alone are compared, and its one finding about being held up."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from math import inf

from gpumond.detect import wording
from gpumond.detect.hang import find_standstill, is_hang
from gpumond.detect.history import Mark
from gpumond.detect.imbalance import (
    RECENT_SECONDS,
    Imbalance,
    find_imbalance,
    is_proven,
    onset,
    persists,
    shows,
    swings,
)
from gpumond.detect.ranks import find_ranks
from gpumond.detect.thresholds import Thresholds
from gpumond.detect.track import Track
from gpumond.detect.waiting import Side, Split, find_split, share_behind
from gpumond.model.finding import Finding

_NOTICEABLE = 0.1  # the least waiting that the ratio shows, far below what makes a finding


@dataclass
class _Episode:
    finding: Finding
    as_shown: Finding  # as it was in the last bucket that showed it
    shown_at: float
    imbalance: Imbalance | None = None  # None for a hang
    marks: dict[Track, Mark] | None = None  # the totals at its start
    doubted_at: float = inf
    described_at: float = 0


class Group:
    def __init__(self, job_id: str | None, thresholds: Thresholds) -> None:
        self.job_id = job_id
        self.tracks: list[Track] = []
        self.behind: dict[Track, float] = {}  # share of the time spent waiting for a peer
        self._thresholds = thresholds
        self._episode: _Episode | None = None
        self._ended: list[Finding] = []
        self._last_end = 0.0  # the readings before it have been told of

    @property
    def finding(self) -> Finding | None:
        return self._episode.finding if self._episode else None

    def close_buckets(self) -> None:
        tracks = self.tracks
        resting = [track for track in tracks if track.mode == "idle" and not track.is_empty]
        for track in tracks:
            track.close(resting)
        if all(map(_is_between_programs, tracks)):
            for track in tracks:
                track.forget_work()
        resumed = max([track.resumed for track in tracks], default=0)
        peaks: dict[Hashable, float] = {}
        for track in tracks:
            track.look_back(RECENT_SECONDS, resumed)
            if track.peak >= peaks.get(track.make, 0):
                peaks[track.make] = track.peak
        for track in tracks:
            track.job_peak = peaks[track.make]

    def judge(self, now: float, causes: wording.Causes) -> list[Finding]:
        """Updates `behind` and `finding`, and returns the findings that have ended."""
        self._ended = []
        episode = self._episode
        if episode and any(inf > track.began > episode.shown_at for track in self.tracks):
            self._end()  # nothing is known of the gap
        imbalance = self._episode and self._episode.imbalance
        ranks = find_ranks(self.tracks, imbalance.split.suspects if imbalance else ())
        sides = [Side(track, track.recent) for track in ranks if track.recent]
        split = find_split(sides, _NOTICEABLE, self._thresholds.peer_spread, sigmas=2)
        self.behind = {**split.waiters, **dict.fromkeys(split.suspects, 0)} if split else {}
        if not self._follow_hang(now, ranks):
            self._follow_imbalance(now, sides, split, causes)
        return self._ended

    def finish(self) -> list[Finding]:
        self._ended = []
        self._end()
        return self._ended

    def _follow_hang(self, now: float, ranks: list[Track]) -> bool:
        episode = self._episode
        hung = episode if episode and episode.imbalance is None else None
        standstill = find_standstill(ranks)
        if standstill and hung:
            # The odd one out stays who it was, though ranks now time out and exit one by one.
            hung.shown_at, hung.doubted_at = now, inf
            text = wording.hang(standstill, self.job_id, hung.finding.start, now).evidence
            hung.finding = hung.as_shown = hung.finding._replace(evidence=text)
        elif standstill and is_hang(standstill, self._thresholds.hang_after):
            self._end(now)
            finding = wording.hang(standstill, self.job_id, standstill.start, now)
            self._episode = _Episode(finding, finding, now)
        elif hung:
            self._doubt(hung, now)
        return self._episode is not None and self._episode.imbalance is None

    def _follow_imbalance(
        self, now: float, sides: list[Side], hint: Split | None, causes: wording.Causes
    ) -> None:
        """`hint` is what the last minute suggests. The long search is made only if it is news."""
        thresholds, episode = self._thresholds, self._episode
        if hint and max(hint.waiters.values()) < 0.75 * thresholds.waiting_share:
            hint = None
        unsure = any(window.samples < 20 or window.spinning for _, window in sides)
        if not (episode or hint or unsure):
            return
        tracks = [side.track for side in sides]
        old = episode.imbalance if episode else None
        agrees = bool(old and hint and hint.suspects == old.split.suspects)
        holds = agrees or bool(old and _is_among(old.split, tracks) and persists(old, thresholds))
        settled = agrees and old and (old.recurring or not unsure)
        search = (hint or unsure) and not settled
        if search and (found := find_imbalance(tracks, self._last_end, thresholds)):
            holds = self._adopt(found, tracks, holds, now, causes)
        if (episode := self._episode) and holds:
            self._renew(episode, now, causes)
        elif episode:
            self._doubt(episode, now)

    def _adopt(
        self, found: Imbalance, tracks: list[Track], holds: bool, now: float, causes: wording.Causes
    ) -> bool:
        """Returns whether there is a finding that holds."""
        episode, thresholds = self._episode, self._thresholds
        if not (episode and (old := episode.imbalance)):
            return self._begin(found, onset(found, self._last_end, thresholds), now, causes)
        before, after = set(old.split.suspects), set(found.split.suspects)
        if newcomers := tuple(track for track in found.split.suspects if track not in before):
            theirs = found._replace(split=found.split._replace(suspects=newcomers))
            arrival = onset(theirs, self._last_end, thresholds)
            if not is_proven(theirs.split, arrival, now, thresholds):
                return holds
            raised = episode.finding.raised
            if arrival >= raised or not before & after:
                # The old finding's past is not theirs, and proves nothing about today's suspects.
                arrival = max(arrival, raised)
                again = find_imbalance(tracks, arrival, thresholds)
                if not again or before.issuperset(again.split.suspects):
                    return holds
                self._end(min(arrival, episode.shown_at))
                return self._begin(again, arrival, now, causes)
        if after >= before or not holds:
            recurring = found.recurring or (old.recurring and _is_paused(found.split))
            episode.imbalance = old._replace(split=found.split, recurring=recurring)
        return True

    def _begin(self, found: Imbalance, start: float, now: float, causes: wording.Causes) -> bool:
        found = found._replace(start=min(now, start))
        marks = {track: track.history.mark(found.start) for track in self.tracks}
        if finding := self._describe(found, marks, now, causes):
            self._episode = _Episode(finding, finding, now, found, marks)
        return finding is not None

    def _renew(self, episode: _Episode, now: float, causes: wording.Causes) -> None:
        imbalance, thresholds = episode.imbalance, self._thresholds
        assert imbalance and episode.marks
        episode.doubted_at = inf
        split = imbalance.split
        edges = split.suspects[0].history.edges
        showing = shows(split, edges[-2], edges[-1], thresholds.waiting_share / 2, thresholds)
        # Means since the start move ever more slowly, and so need redoing ever less often.
        stale = now - episode.described_at >= min(120, (now - imbalance.start) / 30)
        if stale and (showing or imbalance.recurring):
            episode.described_at, old = now, episode.finding
            finding = self._describe(imbalance, episode.marks, now, causes) or old
            kind = finding.kind if imbalance.recurring else old.kind
            episode.finding = finding._replace(kind=kind, raised=old.raised)
        if showing:
            episode.shown_at, episode.as_shown = now, episode.finding

    def _describe(
        self, imbalance: Imbalance, marks: dict[Track, Mark], now: float, causes: wording.Causes
    ) -> Finding | None:
        def since_start(tracks: Collection[Track]) -> list[Side]:
            windows = ((t, t.history.since(marks[t])) for t in tracks if t in marks)
            return [Side(track, window) for track, window in windows if window]

        suspects, waiters = (since_start(tracks) for tracks in imbalance.split)
        if not suspects or not waiters:
            return None
        spread = self._thresholds.peer_spread
        shares = [max(share_behind(w, s, spread) for s in suspects) for w in waiters]
        # Means over a long, changing run can fail a test that every part of it has passed.
        shares = [share for share in shares if share > 0] or list(imbalance.split.waiters.values())
        share = min(1, sum(shares) / len(shares))
        pauses = imbalance.recurring and 2 * sum(map(swings, waiters)) >= len(waiters)
        finding = wording.imbalance(suspects, waiters, share, pauses, causes)
        return finding._replace(start=imbalance.start, raised=now, job_id=self.job_id)

    def _doubt(self, episode: _Episode, now: float) -> None:
        episode.doubted_at = min(episode.doubted_at, now)
        if now - episode.doubted_at >= self._thresholds.clear_after:
            self._end()

    def _end(self, end: float | None = None) -> None:
        if episode := self._episode:
            self._last_end = end or episode.shown_at
            self._ended.append(episode.as_shown._replace(end=self._last_end))
            self._episode = None


def _is_among(split: Split, tracks: list[Track]) -> bool:
    return all(track in tracks for track in (*split.suspects, *split.waiters))


def _is_paused(split: Split) -> bool:
    return any(track.mode == "spinning" for track in split.waiters)


def _is_between_programs(track: Track) -> bool:
    """One job, and above all one log, may run several programs. Each is its own yardstick."""
    if track.mode not in ("idle", "stuck"):
        return False
    return track.is_empty or track.mode_seconds >= 300
