"""What a GPU did in one bucket, by its own readings and the floor that its job has shown."""

from collections.abc import Sequence
from math import inf

from gpumond.detect import constants as c
from gpumond.detect.gpu_state import GpuState, Mode
from gpumond.detect.waiting.baseline import family_limit
from gpumond.model import mig
from gpumond.model.gpu import Values
from gpumond.model.readings import (
    CONTEXT_BYTES,
    MEAN_POWER,
    MEMORY_USED,
    NVLINK_RATES,
    PEAK_POWER,
    SAMPLED_PEAK,
    SAMPLED_POWER,
    STEP,
)

ENCODER, DECODER = "encoder_utilization_ratio", "decoder_utilization_ratio"


def classify(gpu: GpuState, resting: Sequence[GpuState]) -> Mode:
    """`resting` are the GPUs of its job that are at rest in this bucket."""
    watts, memory = gpu.powers, gpu.activities
    values, level = gpu.bucket.readings[-1], gpu.busy
    if not gpu.utilizations:
        return _of_instances(gpu)
    if level <= c.IDLE:
        video = max(values.get(ENCODER, 0), values.get(DECODER, 0))
        return "active" if video > c.IDLE else "idle"
    if level < c.SPINNING or not watts or sum(memory) > c.SILENT_MEMORY * len(memory):
        return "active"
    if values.get(SAMPLED_PEAK, 0) > c.OVERSHOOT * c.highest_floor(gpu.rating):
        return "active"  # the power samples saw work that fell between the gauges' readings
    if gpu.has_slowed and not (memory and gpu.baseline.has_moved_memory):
        return "active"  # the low clock explains the low power, and nothing else shows a hang
    shown = _is_shown_by(resting, gpu)
    if not shown and max(watts) > _most_spin_watts(gpu):
        return "active"
    if values.get(MEMORY_USED, inf) < c.NO_CONTEXT_BYTES and not gpu.gpu.processes:
        return "stuck"
    if any(map(_moves_data, gpu.bucket.readings)) or _worked_between_readings(gpu):
        return "moving"
    if _only_spins(gpu, shown):
        return "spinning"
    return "unclear" if _is_flat(watts) else "active"


def is_at_rest(gpu: GpuState) -> bool:
    """Short bursts of work can fall between readings of utilization, but they show in power."""
    return gpu.busy <= c.RESTING and bool(gpu.utilizations and gpu.powers) and _is_flat(gpu.powers)


def has_sign_of_hang(gpu: GpuState) -> bool:
    """For a busy GPU on little and flat power, which alone is just as true of light work."""
    return not _repeats(gpu) and (bool(gpu.activities) or _has_fallen(gpu))


def shows_floor(gpu: GpuState) -> bool:
    """For a GPU at rest. With no context, or asleep, a card draws far less than its floor."""
    loaded = (gpu.memory_used or 0) >= CONTEXT_BYTES
    return loaded and c.AWAKE * c.usual_floor(gpu.rating) <= gpu.watts <= _most_spin_watts(gpu)


def _most_spin_watts(gpu: GpuState) -> float:
    known = gpu.limit or family_limit(gpu.card.model) or _has_fallen(gpu)
    by_table = c.highest_floor(gpu.rating if known else c.LARGEST_LIMIT)
    # Silent memory is evidence enough. Without it, light work must not pass for spinning.
    return by_table if gpu.activities else min(by_table, c.spin_watts(gpu.baseline.rest))


def _has_fallen(gpu: GpuState) -> bool:
    return gpu.watts <= c.FAR_BELOW * gpu.baseline.ceiling


def _is_shown_by(resting: Sequence[GpuState], gpu: GpuState) -> bool:
    """A peer at rest shows the floor, unless it has finished and this GPU goes on as before."""
    return any(
        peer.make == gpu.make
        and max(gpu.powers) <= c.spin_watts(peer.watts)
        and peer.watts <= c.highest_floor(gpu.limit or c.LARGEST_LIMIT)
        and (not peer.has_worked or _has_fallen(gpu))
        for peer in resting
    )


def _only_spins(gpu: GpuState, shown: bool) -> bool:
    """For a busy GPU on low power. Copies and loops of small collectives look almost the same."""
    watts, memory = gpu.powers, gpu.activities
    before = gpu.history.last(0, c.HANG_SAMPLES)
    steady = before is not None and before.has_flat_power and _is_flat(watts)
    if not memory:  # then power alone must rule out light work
        low = shown or gpu.watts <= c.highest_floor(gpu.limit or gpu.baseline.ceiling)
        settled = gpu.mode == "spinning" and gpu.mode_seconds >= c.SETTLED_SECONDS
        if not (low and (steady or settled or max(watts) <= (1 + c.FLAT_DEVIATION) * min(watts))):
            return False
    if not (shown or _has_fallen(gpu)):
        rated = bool(gpu.limit or family_limit(gpu.card.model))
        silent = bool(memory) and not any(memory)
        return rated and gpu.busy >= c.EXACTLY_FULL and silent and not _repeats(gpu)
    if gpu.busy >= c.UNBROKEN:
        return True
    # Kernels seem to end, so the power must be that of no work at all, and stay there. Memory that
    # used to move and is now silent allows for a hot card's higher floor.
    silent = bool(memory) and not any(memory) and gpu.baseline.has_moved_memory
    return steady and gpu.watts <= (c.spin_watts(gpu.floor) if silent else (1 + c.FLAT) * gpu.floor)


def _repeats(gpu: GpuState) -> bool:
    """Whether its power samples show steps, or still swing by more than a sensor's noise."""

    def swings(values: Values) -> bool:
        # PEAK_POWER may be of the job's start-up, and SAMPLED_PEAK may be one stray sample.
        peak = min(values.get(PEAK_POWER, 0), values.get(SAMPLED_PEAK, 0))
        return peak > (1 + c.FLAT / 2) * values.get(SAMPLED_POWER, inf)

    return STEP in gpu.gpu.values or any(map(swings, gpu.bucket.readings))


def _is_flat(watts: Sequence[float]) -> bool:
    return max(watts) <= (1 + c.FLAT) * min(watts)


def _moves_data(values: Values) -> bool:
    """Whether there is arithmetic, or more traffic than a waiting kernel makes by polling."""
    out = values.get("pcie_transmit_bytes_per_second", 0)
    inward = values.get("pcie_receive_bytes_per_second", 0)
    sent, received = values.get(NVLINK_RATES[0], 0), values.get(NVLINK_RATES[1], 0)
    return (
        max(out, min(sent, received)) > c.POLLING_OUT
        or max(inward, sent, received) > c.POLLING_IN
        or (out > c.DATA_OUT and out > c.DATA_RATIO * inward)
        or values.get("tensor_activity_ratio", 0) > c.ACTIVE_UNIT
        or values.get("dram_activity_ratio", 0) > c.ACTIVE_UNIT
        or values.get("fp32_activity_ratio", 0) > c.ARITHMETIC
    )


def _worked_between_readings(gpu: GpuState) -> bool:
    readings = gpu.bucket.readings
    return len(readings) == 1 and readings[0].get(MEAN_POWER, 0) > c.UNSEEN_WORK * gpu.watts


def _of_instances(gpu: GpuState) -> Mode:
    levels = [mig.activity(gpu.gpu, instance) for instance in gpu.gpu.instances]
    if any(level and level > c.IDLE for level in levels):
        return "active"
    return "idle" if levels and None not in levels else "unknown"
