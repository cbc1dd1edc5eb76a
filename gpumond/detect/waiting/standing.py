"""The node's half of the comparison across nodes. deploy/prometheus/recording.yml has the other.

Where waiting is not measured, a lone GPU or a node that has waited since its job began has nothing
to compare with, so the means that it is inferred from go out too.
"""

from collections.abc import Iterator

from gpumond.detect import constants as c
from gpumond.detect.gpu_state import GpuState
from gpumond.detect.history import Window
from gpumond.detect.thresholds import Thresholds
from gpumond.detect.waiting.group import Group
from gpumond.detect.waiting.peers import Rank, least_work
from gpumond.model.standing import Standing


def standings(group: Group, thresholds: Thresholds) -> Iterator[tuple[str, Standing]]:
    """By Card.key, for the GPUs that take part in a job and have been read often enough."""
    if group.shared or not group.job_id:
        return
    least = thresholds.waiting_share / 2
    for gpu in group.members:
        window = gpu.recent and gpu.history.last(c.ACROSS_SECONDS, c.RECENT_SAMPLES)
        if not window or window.seconds < c.RECENT_SECONDS or window.samples < c.RECENT_SAMPLES:
            continue
        most = window.busy - least_work(Rank(gpu, window)) if window.busy >= c.BUSY else 0
        doubt: tuple[float | None, float | None, float | None] = None, None, None
        if (most := max(most, window.waiting or 0)) >= least:
            doubt = most, gpu.floor, sum(_pauses(gpu, window, thresholds)) / window.seconds
        recurring = _recurring_share(gpu, thresholds) if len(gpu.lulls) > 1 else 0
        means = window.busy, window.watts, window.memory, window.clock
        notable = recurring if recurring >= least else None
        yield gpu.card.key, Standing(group.job_id, *means, *doubt, notable, window.waiting)


def _pauses(gpu: GpuState, window: Window, thresholds: Thresholds) -> list[float]:
    """The seconds within the window of each pause that is short enough for a checkpoint."""
    longest = thresholds.pause + 2 * c.BUCKET_SECONDS
    return [
        end - max(start, window.start)
        for start, end in gpu.lulls
        if end > window.start and end - start <= longest
    ]


def _recurring_share(gpu: GpuState, thresholds: Thresholds) -> float:
    """As in the proof, the longest pause is set aside."""
    window = gpu.history.last(c.LONG_SECONDS, c.LONG_SAMPLES)
    if not window:
        return 0
    *others, longest = sorted([0, *_pauses(gpu, window, thresholds)])
    lost = sum(seconds for seconds in others if seconds >= c.LOST_SECONDS)
    return lost / (window.seconds - longest) if lost >= 2 * c.LOST_SECONDS else 0
