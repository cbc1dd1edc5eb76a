"""`power_util_mismatch` and `straggler`: some of a job's GPUs wait for others."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf

from gpumond.detect import constants as c
from gpumond.detect.conditions import Condition
from gpumond.detect.gpu_state import GpuState, cards
from gpumond.detect.history import Mark
from gpumond.detect.thresholds import Thresholds
from gpumond.detect.waiting.peers import Holdup, Peers, Rank, mean_load, ranks_between
from gpumond.detect.waiting.proof import find_onset, takes_turns
from gpumond.model.boards import uses_pcie
from gpumond.model.evidence import Imbalance
from gpumond.model.finding import LATENT_CAUSES, Finding


@dataclass
class _Episode:
    holdup: Holdup
    start: float
    raised: float
    marks: dict[GpuState, Mark]  # the totals at its start
    waited: float  # GPU-seconds of the waiters, and how many were observed
    observed: float
    seen_at: float
    doubted_at: float = inf


class ImbalanceCheck:
    def __init__(self, job_id: str | None, thresholds: Thresholds) -> None:
        self.finding: Finding | None = None
        self._job_id, self._thresholds = job_id, thresholds
        self._least = thresholds.waiting_share / 2  # a finding is kept on half of what raises it
        self._episode: _Episode | None = None
        self._last_end = 0.0  # of the last finding
        self._explained_until = 0.0  # the same, of the last that was more than one rank's turn

    def update(
        self,
        now: float,
        gpus: Sequence[GpuState],
        hint: Holdup | None,
        peers: Peers,
        conditions: Sequence[Condition],
    ) -> list[Finding]:
        """`hint` is what the recent readings suggest. Returns the findings that have ended."""
        ended = self._follow(self._episode, now, hint, peers) if self._episode else []
        if (
            hint
            and not self._episode
            and max(hint.waiters.values()) >= c.WORTH_PROVING * self._least
        ):
            self._episode = self._prove(now, gpus, hint, peers)
        if self._episode and self._episode.seen_at == now:
            self._describe(self._episode, hint, peers, conditions)
        return ended

    def end(self, time: float | None = None) -> list[Finding]:
        episode, finding, self._episode, self.finding = self._episode, self.finding, None, None
        self._last_end = time or (episode.seen_at if episode else self._last_end)
        if not (episode and finding):
            return []
        if self._last_end - episode.start >= c.LONG_SECONDS / 2:
            self._explained_until = self._last_end
        return [finding._replace(end=self._last_end)]

    def _prove(
        self, now: float, gpus: Sequence[GpuState], hint: Holdup, peers: Peers
    ) -> _Episode | None:
        onset = find_onset(hint, peers, self._last_end, self._thresholds)
        if onset is None:
            return None
        holdup = peers.find_holdup(ranks_between(gpus, onset, inf), self._least, c.HINT_SIGMAS)
        if not holdup or hint.suspects[0] not in holdup.suspects:
            return None
        if takes_turns(holdup, peers, self._explained_until, onset, self._least):
            return None
        marks = {gpu: gpu.history.mark(onset) for gpu in gpus}
        span, shares = now - onset, holdup.waiters.values()
        return _Episode(holdup, onset, now, marks, span * sum(shares), span * len(shares), now)

    def _follow(
        self, episode: _Episode, now: float, hint: Holdup | None, peers: Peers
    ) -> list[Finding]:
        suspects, waiters = episode.holdup
        splits = [gpu.bucket.split for gpu in waiters]
        waited, observed = sum(s.waiting for s in splits), sum(s.observed for s in splits)
        episode.waited += waited
        episode.observed += observed
        if hint and not set(hint.suspects).isdisjoint(suspects):
            episode.doubted_at = inf
            if observed and waited >= self._least * observed and self._shows(episode, peers, 0, 1):
                episode.seen_at = now
            return []
        replaced = hint is not None and max(hint.waiters.values()) >= 2 * self._least
        recurring = self.finding is not None and self.finding.cause == "pauses"
        long, recent = (c.LONG_SECONDS, c.LONG_SAMPLES), (c.RECENT_SECONDS, c.RECENT_SAMPLES)
        if self._shows(episode, peers, *(long if recurring else recent)) and not (
            replaced and recurring
        ):
            episode.doubted_at = inf
            return []
        episode.doubted_at = min(episode.doubted_at, now)
        over = replaced or now - episode.doubted_at >= self._thresholds.clear_after
        return self.end() if over else []

    def _shows(self, episode: _Episode, peers: Peers, seconds: float, samples: int) -> bool:
        waiter, suspect = episode.holdup.typical, episode.holdup.suspects[0]
        window = waiter.recent and waiter.history.last(seconds, samples, episode.start)
        ranks = ranks_between([waiter, suspect], window.start, inf) if window else []
        return len(ranks) == 2 and peers.share_behind(*ranks) >= self._least

    def _describe(
        self, episode: _Episode, hint: Holdup | None, peers: Peers, conditions: Sequence[Condition]
    ) -> None:
        def since_start(gpus: Iterable[GpuState]) -> list[Rank]:
            windows = ((g, g.history.since(episode.marks[g])) for g in gpus if g in episode.marks)
            return [Rank(gpu, window) for gpu, window in windows if window]

        if hint and set(hint.suspects) > set(episode.holdup.suspects):
            wider = peers.find_holdup(since_start(episode.marks), self._least, c.PROOF_SIGMAS)
            if wider and set(wider.suspects) == set(hint.suspects):
                episode.holdup = wider
        suspects, waiters = map(since_start, episode.holdup)
        if not suspects or not waiters:
            return
        evidence = Imbalance(waiters[0].window.seconds, mean_load(waiters), mean_load(suspects))
        ratio = min(1, episode.waited / episode.observed)
        paused = [r for r in waiters if r.window.spinning >= ratio / 2 and _has_paused_again(r)]
        pauses = 2 * len(paused) >= len(waiters)
        stalls = evidence.waiters.utilization - evidence.suspects.utilization >= c.STALL_GAP
        known = {_known_cause(rank.gpu, conditions) for rank in suspects}
        self.finding = Finding(
            self.finding.kind if self.finding else
            "power_util_mismatch" if stalls or pauses else "straggler",
            "info" if pauses else "warning",
            cards(rank.gpu for rank in suspects + waiters),
            cards(rank.gpu for rank in suspects),
            episode.start,
            episode.raised,
            evidence,
            "pauses" if pauses else _cause(evidence, stalls, known),
            self._job_id,
            round(ratio, 3),
        )  # fmt: skip


def _has_paused_again(rank: Rank) -> bool:
    """Light work can pass for spinning. Between true pauses, power returns to that of work."""
    gpu, window = rank
    again = len(gpu.pauses) > 1 and gpu.pauses[-2][1] > window.start
    swings = window.watts_variance >= (c.FLAT * window.watts) ** 2
    return again and swings


def _known_cause(gpu: GpuState, conditions: Sequence[Condition]) -> str | None:
    """What the health checks know that would explain a suspect."""
    own = (one for one in conditions if gpu.card in one.gpus and one.severity != "info")
    kinds = {one.kind for one in own if one.cause not in LATENT_CAUSES}
    values = gpu.gpu.values
    lanes, most = values.get("pcie_link_lanes", inf), values.get("pcie_link_max_lanes", 0)
    narrow = lanes <= c.NARROW_PCIE * most and uses_pcie(gpu.card.model)
    link = "nvlink_degraded" in kinds or narrow
    return "slowed" if "throttled" in kinds else "link" if link else None


def _cause(evidence: Imbalance, stalls: bool, known: set[str | None]) -> str:
    if known == {"link"}:
        return "link"
    if stalls:
        return "host_stall"
    ours, theirs = evidence.suspects.clock_hertz, evidence.waiters.clock_hertz
    slower = ours and theirs and ours < c.SLOW_CLOCK * theirs
    return "slowed" if slower or known == {"slowed"} else "more_work"
