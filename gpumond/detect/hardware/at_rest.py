"""A GPU that does nothing, and yet stays hot or holds memory for no process."""

from collections.abc import Iterator
from math import inf

from gpumond.detect import constants as c
from gpumond.detect.conditions import Condition, of_card
from gpumond.detect.gpu_state import cards
from gpumond.detect.hardware.links import is_mig
from gpumond.detect.node import Node
from gpumond.model.boards import lends_memory
from gpumond.model.evidence import AtRest
from gpumond.model.finding import Kind, Unchecked
from gpumond.model.gpu import Gpu
from gpumond.model.readings import LIMIT, MEMORY_USED, POWER, UTILIZATION

_KINDS: dict[str, Kind] = {"hot_idle": "throttled", "held_memory": "stray_process"}


def signs(gpu: Gpu, sees_processes: bool) -> dict[str, float]:
    """By cause, the readings that are too high. The end of a job leaves the same for a moment."""
    values, found = gpu.values, {}
    # MIG hides utilization, and short bursts of work fall between its readings. Power shows both.
    drawn = values.get(POWER, 0 if UTILIZATION in values else inf)
    if values.get(UTILIZATION, 0) > c.IDLE or drawn > c.highest_floor(values.get(LIMIT, inf)):
        return {}
    celsius = values.get("temperature_celsius", 0)
    if celsius >= c.HOT_IDLE_CELSIUS and (UTILIZATION in values or LIMIT in values):
        found["hot_idle"] = celsius
    if _can_tell_owners(gpu, sees_processes) and gpu.processes == () and _is_loaded(gpu):
        found["held_memory"] = values[MEMORY_USED]
    return found


def unjudged_memory(node: Node) -> Iterator[Unchecked]:
    """The free GPUs whose memory might be a finding, if it were sure that no process has it."""
    unsure = []
    for state in node.gpus.values() if node.expect else ():
        gpu = state.gpu
        in_use = state.job_ids or gpu.processes or gpu.values.get(UTILIZATION, 0) > c.IDLE
        if gpu.read_at is None or in_use or _can_tell_owners(gpu, node.sees_processes):
            continue
        if MEMORY_USED not in gpu.values or _is_loaded(gpu):
            unsure.append(state)
    if unsure:
        yield Unchecked("held_memory", cards(unsure))


def _can_tell_owners(gpu: Gpu, sees_processes: bool) -> bool:
    """Whether memory in use must belong to a process that the GPU lists."""
    is_listed = sees_processes and gpu.processes is not None and not is_mig(gpu)
    return is_listed and not lends_memory(gpu.card.model)


def _is_loaded(gpu: Gpu) -> bool:
    most = c.UNOWNED_BYTES
    if "memory_reserved_bytes" not in gpu.values:  # an old driver counts its reserve as used
        most += int(c.RESERVE_SHARE * gpu.values.get("memory_total_bytes", 0))
    return gpu.values.get(MEMORY_USED, 0) > most


class RestCheck:
    """A card that cools, or whose job is exiting, has readings that fall. A fault's stay."""

    def __init__(self) -> None:
        self._lows: dict[tuple[str, str], tuple[float, float]] = {}  # each with its first time

    def conditions(self, node: Node, now: float) -> Iterator[Condition]:
        before, self._lows = self._lows, {}
        needed = c.YOUNG_BUCKET_SECONDS if node.is_last_look else c.STEADY_SECONDS
        for key, gpu in node.gpus.items() if node.expect else ():
            if gpu.busy > c.IDLE or (read_at := gpu.gpu.read_at) is None:
                continue
            for cause, value in signs(gpu.gpu, node.sees_processes).items():
                low, since = before.get((key, cause), (value, read_at))
                # A job that is still listed may take long to give its memory back.
                if since > -inf and (value < low or (cause == "held_memory" and gpu.job_ids)):
                    low, since = value, read_at
                if read_at - since >= needed:
                    since = -inf  # from now on, a sensor's jitter does not end it
                    lingers = cause == "hot_idle"
                    yield of_card(_KINDS[cause], cause, gpu.card, AtRest(value), lingers)
                self._lows[key, cause] = low, since
