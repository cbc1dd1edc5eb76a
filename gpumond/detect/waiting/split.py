"""How much of each GPU's busy time was waiting, where its own signals do not settle that.

Evidence from peers and from the past needs a minute of readings. The work found in that minute is
then shared out among its buckets by their power, so that a pause or a stall is counted where it
happened.
"""

from collections.abc import Mapping, Sequence
from math import sqrt

from gpumond.detect import constants as c
from gpumond.detect.gpu_state import GpuState
from gpumond.detect.waiting.baseline import work_ratio
from gpumond.detect.waiting.peers import Holdup, Rank, least_work, usual_work_ratio
from gpumond.model.finding import UNSPLIT, Reason


def recent_waiting(
    ranks: Sequence[Rank], holdup: Holdup | None, fallen: Mapping[GpuState, float], least: float
) -> dict[GpuState, float]:
    """The share of the recent time that GPUs waited, for those that did."""
    # One GPU that does less may have turned to lighter work. Several at once wait together.
    together = len(fallen) > 1
    waiting = dict(holdup.waiters) if holdup else {}
    for rank in ranks:
        gpu, window = rank
        named = holdup and (gpu in waiting or gpu in holdup.suspects)
        if named or window.complete or window.busy < c.BUSY or not (together or window.memory_off):
            continue
        share = fallen.get(gpu, 0) if together and gpu.baseline.memory else 0
        if (share := share or _memory_off_share(rank)) >= least:
            waiting[gpu] = share
    return waiting


def fallen_share(rank: Rank) -> float:
    """The share of its time that a GPU waits, if waiting is why it does less than it used to."""
    gpu, window = rank
    usual = gpu.baseline
    if (
        window.complete
        or window.busy < c.BUSY
        or window.watts >= (1 - c.FLAT_DEVIATION) * usual.watts
    ):
        return 0
    by_power = usual_work_ratio(rank)
    if by_power is None or (window.clock or 0) < c.LOWER_CLOCK * usual.clock:
        return 0
    if window.memory is not None and usual.memory >= c.TELLING_MEMORY:
        # Waiting lowers both alike. Other work seldom does.
        by_memory = window.memory / usual.memory * usual.busy / window.busy
        if abs(by_memory - by_power) > c.AGREEMENT:
            return 0
    return window.busy * (1 - by_power)


def _memory_off_share(rank: Rank) -> float:
    """Memory that is on and off while the GPU reads busy throughout: the share that it is off."""
    window = rank.window
    if window.memory_off < c.OFF_SHARE or not window.memory or window.memory <= c.SILENT_MEMORY:
        return 0
    worked = window.memory**2 / (window.memory_variance + window.memory**2)
    return window.busy - max(worked, least_work(rank) if rank.gpu.limit else 0)


def bucket_split(gpu: GpuState, recent_share: float, named: bool) -> tuple[float, Reason | None]:
    """The share of the last bucket's busy time that waited, and why there may be more.

    `named` says that the GPU's peers show who waits for whom.
    """
    own = gpu.measured
    if gpu.mode == "spinning":
        return 1, None
    if own.complete:
        return own.share or 0, None
    share = max(own.share or 0, _inferred_share(gpu, recent_share))
    if named or recent_share:
        return share, "partly_measured" if own.doubt else None
    if own.doubt in UNSPLIT or (own.share is not None and not own.doubt):
        return share, own.doubt
    return share, "unsplit" if _is_unexplained(gpu) else own.doubt


def _is_unexplained(gpu: GpuState) -> bool:
    """Whether much of its busy time is neither known to be waiting, nor proven to be work."""
    window = gpu.recent
    if not window or window.busy <= c.IDLE:
        return not window and gpu.mode == "active"
    worked = least_work(Rank(gpu, window)) if gpu.limit else window.memory or 0
    noise = c.HINT_SIGMAS * sqrt(window.busy_variance / window.independent)
    worked += min(noise, worked)  # a stalling GPU's few readings may overstate its busy time
    return window.busy - (window.waiting or 0) - worked >= c.UNEXPLAINED * window.busy


def _inferred_share(gpu: GpuState, recent_share: float) -> float:
    window, split = gpu.recent, gpu.bucket.split
    if not recent_share or not window or not split.busy:
        return 0
    worked = (window.busy - recent_share) * work_ratio(gpu.watts, window.watts, gpu.floor)
    return min(1, max(0, 1 - worked * split.observed / split.busy))
