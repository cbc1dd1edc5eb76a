"""What limited one GPU in one phase, if anything did. docs/report.md gives the reasoning."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpumond.analysis.advice.evidence import Bottleneck, Fact
from gpumond.analysis.run.stats import DRAM, PCIE_IN, PCIE_OUT, TENSOR, ZERO_UTILIZATION, GpuStats
from gpumond.analysis.run.steady import SteadyWork
from gpumond.model.readings import LIMIT, MEMORY_ACTIVITY, POWER, SM_ACTIVITY, UTILIZATION
from gpumond.traces.tensor_cores import TensorCores, least, of_card

if TYPE_CHECKING:
    from gpumond.traces.kernels import TraceSummary

MIN_SECONDS = 5  # of steady work; less is no evidence
BUSY_ENOUGH = 0.8  # utilization
WAITING_SHARE = 0.1  # of the busy time; from here on, waiting may be why few cores are active
NEAR_LIMIT = 0.8  # of the power limit: such a GPU is saturated
UPLOAD_RATE = 2.5 * 2**30  # about half of what a copy from pageable memory reaches on PCIe 3
LOADED_IDLE = 0.18  # of the power limit, drawn by a Hopper card with a process and no kernel
TRACE_SHARE = 0.2  # of a trace's time, for one cause to be reported
PAGEABLE_SHARE = 0.2  # of the time of the copies to the GPU; pinning less would gain little
TINY_KERNEL = 15e-6  # seconds; about what it costs Python to launch one
TENSOR_GAIN = 0.5  # tensor cores are taken to halve the time of the work that moves to them
_PRECISIONS = {None: None, TensorCores.FP16: "fp16_unused", TensorCores.BF16: "bf16_unused"}


def bottlenecks(
    work: SteadyWork,
    memory_total: float | None,
    trace: TraceSummary | None,
    alone: bool,
    model: str | None,
) -> list[Bottleneck]:
    """`alone` says that the run has no other GPU, which this one might wait for or talk to."""
    steady = work.steady()
    if steady.observed < MIN_SECONDS:
        return []
    card = of_card(model)
    if trace:
        found = [each for each in trace_bottlenecks(trace, card) if each.kind != "input_pipeline"]
    else:
        found = list(filter(None, [_uploads(steady, alone), _unused_tensor_cores(steady, card)]))
    if any(each.kind == "host_copies" for each in found) and not (trace and _loader(trace)):
        return found  # the copies explain the idle time
    if (steady.mean(POWER) or 0) >= NEAR_LIMIT * (steady.mean(LIMIT) or float("inf")):
        return found
    if work.usual_utilization() < BUSY_ENOUGH:
        return [*found, _host_gaps(steady, memory_total, trace)]
    if alone and (underfilled := _low_occupancy(steady, memory_total)):
        return [*found, underfilled]
    return found


def trace_bottlenecks(trace: TraceSummary, card: TensorCores | None = None) -> list[Bottleneck]:
    """What a trace shows by itself. `card` is what the readings beside it say of the GPU."""
    found = list(filter(None, [_loader(trace)]))
    if trace.upload_share >= TRACE_SHARE:
        found.append(_traced_uploads(trace))
    card = least([card, trace.tensor_cores])
    if card != TensorCores.NONE and (share := trace.fp32_matrix_share) >= TRACE_SHARE:
        facts = (Fact("fp32_matrices", share),)
        found.append(Bottleneck("tensor_cores", share * TENSOR_GAIN, facts, _PRECISIONS[card]))
    return found


def _traced_uploads(trace: TraceSummary) -> Bottleneck:
    rows = [row for row in trace.tables["copies"] if "HtoD" in row.name]

    def share_from(*kinds: str) -> float:
        seconds = sum(row.seconds for row in rows if any(kind in row.name for kind in kinds))
        return seconds / sum(row.seconds for row in rows)

    facts, cause = [Fact("uploads", trace.upload_share)], None
    if (pageable := share_from("Pageable")) >= PAGEABLE_SHARE:
        facts.append(Fact("mostly_pageable" if pageable > 0.5 else "partly_pageable"))
        cause = "pageable_copies"
    elif share_from("Pinned", "Managed") > 1 - PAGEABLE_SHARE:
        cause = "pinned_copies"
    return Bottleneck("host_copies", trace.upload_share, tuple(facts), cause)


def _loader(trace: TraceSummary) -> Bottleneck | None:
    if (share := trace.loader_share or 0) < TRACE_SHARE:
        return None
    return Bottleneck("input_pipeline", share, (Fact("loader", share),))


def _uploads(steady: GpuStats, alone: bool) -> Bottleneck | None:
    inward, outward = steady.mean(PCIE_IN) or 0, steady.mean(PCIE_OUT) or 0
    # Collectives over PCIe send as much as they receive.
    if inward < UPLOAD_RATE or (not alone and outward > inward / 2):
        return None
    # Copies that overlap kernels cost nothing, so the cores must have been idle too.
    # Beside other GPUs, a kernel on few cores may be a collective that receives from the network.
    fact = Fact("inflow_kernels", steady.mean(UTILIZATION) or 0, inward)
    if alone and (cores := steady.mean(SM_ACTIVITY)) is not None:
        fact = Fact("inflow_cores", cores, inward)
    return Bottleneck("host_copies", 1 - fact.value, (fact,)) if fact.value <= 0.6 else None


def _unused_tensor_cores(steady: GpuStats, card: TensorCores | None) -> Bottleneck | None:
    cores, tensor, dram = steady.mean(SM_ACTIVITY), steady.mean(TENSOR), steady.mean(DRAM)
    if cores is None or tensor is None or dram is None or card == TensorCores.NONE:
        return None
    # Work that is bound by memory gains nothing from faster arithmetic.
    if cores < 0.6 or tensor > 0.01 or dram > 0.6 * cores:
        return None
    facts = Fact("no_tensor", cores, tensor), Fact("bandwidth", dram)
    return Bottleneck("tensor_cores", cores * TENSOR_GAIN, facts, _PRECISIONS[card])


def _host_gaps(
    steady: GpuStats, memory_total: float | None, trace: TraceSummary | None
) -> Bottleneck:
    """The GPU waits for its host: for the next batch, for the next launch, or for other work."""
    busy = steady.mean(UTILIZATION) or 0
    gaps, quiet = Fact("gaps", busy), steady.mean(ZERO_UTILIZATION) or 0
    if trace and (loader := _loader(trace)):
        return Bottleneck("input_pipeline", 1 - busy, (gaps, *loader.facts))
    # A launch-bound GPU is at least a few percent busy, and seldom reads zero.
    if busy >= 0.05 and quiet < 0.1 and (small := _small_kernels(steady, busy, trace)):
        if headroom := _memory_headroom(steady, memory_total):
            return Bottleneck("larger_batch", 1 - busy, (gaps, small, headroom))
        return Bottleneck("small_kernels", 1 - busy, (gaps, small))
    facts = [gaps, Fact("quiet", quiet)] if quiet >= 0.1 else [gaps]
    if (cores := steady.mean(SM_ACTIVITY)) is not None and cores >= 0.6 * busy:
        facts.append(Fact("filled"))
    return Bottleneck("host_bound", 1 - busy, tuple(facts))


def _small_kernels(steady: GpuStats, busy: float, trace: TraceSummary | None) -> Fact | None:
    """Why the kernels must be small, by the best reading that there is. None if they are not."""
    if trace and (mean := trace.mean_kernel_seconds) is not None:
        return Fact("tiny_kernels", mean * 1e6) if mean < TINY_KERNEL else None
    if (cores := steady.mean(SM_ACTIVITY)) is not None:
        return Fact("few_cores", cores / busy) if cores / busy < 0.5 else None
    power, limit, memory = steady.mean(POWER), steady.mean(LIMIT), steady.mean(MEMORY_ACTIVITY)
    if memory is not None and memory < 0.1 * busy:
        return Fact("little_memory", memory)
    if power is not None and limit and LOADED_IDLE + (power / limit - LOADED_IDLE) / busy < 0.4:
        light = memory is None or memory < 0.25 * busy
        return Fact("little_power", power, limit) if light else None
    return None


def _low_occupancy(steady: GpuStats, memory_total: float | None) -> Bottleneck | None:
    """Kernels always run, but on few cores. With no memory traffic they are only spinning."""
    if steady.split.waiting_share >= WAITING_SHARE:
        return None  # it waits for a GPU on another node
    cores, memory = steady.mean(SM_ACTIVITY), steady.mean(MEMORY_ACTIVITY)
    headroom = _memory_headroom(steady, memory_total)
    if not headroom or cores is None or cores >= 0.45 or not memory or not 0.01 <= memory < 0.5:
        return None
    return Bottleneck("larger_batch", 1 - cores, (Fact("underfilled", cores), headroom))


def _memory_headroom(steady: GpuStats, memory_total: float | None) -> Fact | None:
    if not steady.peak_memory or not memory_total or steady.peak_memory > memory_total / 2:
        return None
    return Fact("headroom", steady.peak_memory, memory_total)
