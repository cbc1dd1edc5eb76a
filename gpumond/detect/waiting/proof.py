"""Whether a holdup has lasted, or recurred, for long enough to be reported."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from math import inf

from gpumond.detect import constants as c
from gpumond.detect.gpu_state import GpuState
from gpumond.detect.thresholds import Thresholds
from gpumond.detect.waiting.peers import Holdup, Peers, ranks_between


def find_onset(holdup: Holdup, peers: Peers, since: float, thresholds: Thresholds) -> float | None:
    """A change-point search: the moment since which most time was lost beyond the threshold.

    The longest pause is set aside. One checkpoint then counts for nothing, and recurring ones
    count by their share of the time, wherever the window cuts them.
    """
    pair = waiter, _ = holdup.typical, holdup.suspects[0]
    onset, most = None, float(c.EXCESS_SECONDS)
    for start in _starts(waiter, since):
        first, last = waiter.longest_pause(start)
        pause = max(first, start), min(last, first + thresholds.pause + 2 * c.BUCKET_SECONDS)
        ranks = ranks_between(pair, start, inf, *(pause if last else ()))
        if len(ranks) < len(pair):
            continue
        window, share = ranks[0].window, peers.share_behind(*ranks)
        # Beside a pause that may be a checkpoint, a second short one proves nothing yet.
        needed = c.LOST_SECONDS * (2 if last == pause[1] > 0 else 1)
        enough = window.samples >= c.MIN_SAMPLES and share * window.seconds >= needed
        excess = (share - c.EXCESS_OVER * thresholds.waiting_share) * window.seconds
        if window.in_steps >= thresholds.waiting_share:  # then it is no pause, and no guess
            enough = window.samples >= c.STEP_SAMPLES
            excess = (share - thresholds.waiting_share / 2) * window.seconds
        enough = enough and share >= thresholds.waiting_share and excess >= most
        if enough and peers.beyond_chance(ranks[0], ranks[1], c.PROOF_SIGMAS):
            onset, most = start, excess
    return onset


def takes_turns(holdup: Holdup, peers: Peers, since: float, onset: float, least: float) -> bool:
    """Whether the suspect has itself been waiting for the others, and now only has its turn."""
    suspect = holdup.suspects[0]
    edges = [edge for edge in _edges(suspect, since) if edge <= onset]
    first, last = suspect.longest_pause(edges[0], onset) if edges else (0, 0)
    waited = first - last
    for start, end in pairwise(edges):
        if own := ranks_between([suspect], start, end):
            others = ranks_between(holdup.waiters, start, end)
            share = max([peers.share_behind(own[0], other) for other in others], default=0)
            waited += share * (end - start)
    if waited <= 0 or waited < least * (onset - edges[0]):
        return False
    lost = holdup.waiters[holdup.typical] * (suspect.history.edges[-1] - onset)
    return lost < c.TURN_FACTOR * waited


def _edges(gpu: GpuState, since: float) -> list[float]:
    window = gpu.history.last(c.LONG_SECONDS, c.LONG_SAMPLES, since)
    edges = gpu.history.edges
    return edges[bisect_left(edges, window.start) :] if window else []


def _starts(gpu: GpuState, since: float) -> Iterator[float]:
    """Each window is an eighth longer than the last, and the longest is always among them."""
    edges, buckets = _edges(gpu, since), 1
    while buckets < len(edges) - 1:
        yield edges[-1 - buckets]
        buckets += 1 + buckets // 8
    yield from edges[:1]
