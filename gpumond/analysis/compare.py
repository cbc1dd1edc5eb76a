"""What changed between two runs, beyond noise."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, Literal, TypedDict

from gpumond.analysis.figures import CallsJson, RunFigures, duration, traced_ranks
from gpumond.model.readings import FLOPS, STEP
from gpumond.model.shares import STATES, shares
from gpumond.traces.split import PARTS

# One run of each kind cannot show its own scatter, so these are what reruns commonly differ by.
NOISE = 0.05  # of a time or an energy: clocks, temperature and the host's other work
SHARE_NOISE = 0.03  # of the whole: utilization is read in whole percent, and waiting is estimated
FLOPS_NOISE = 0.02  # of the peak: about the error of the estimate
EDGE_SECONDS = 1  # readings average over up to a second, which blurs a start and an end
MEMORY_NOISE, MEMORY_NOISE_BYTES = 0.02, 64 * 2**20  # allocators grow by whole blocks
KERNEL_NOISE_SECONDS = 1e-6  # PyTorch's traces may round to a microsecond
FEW_CALLS = 10  # with fewer, one slow call or step moves the mean
MIN_KERNEL_SHARE = 0.01  # of the kernels' time, in either run

Status = Literal["came", "went", "stayed"]
_Named = Mapping[str, Any]  # figures that are looked up by name; empty for a phase that a run lacks


class _Source(TypedDict, total=False):
    source: Literal["trace", "readings"]  # of a step time


class FigureJson(_Source):
    """One figure of both runs."""

    # `duration_seconds`, `{working,unsplit,waiting,idle,unknown}_ratio`, `flops_ratio`,
    # `energy_joules`, `peak_memory_bytes`, `step_seconds` or
    # `traced_{compute,communication,data_loading,idle}_ratio`
    name: str
    before: float | None
    after: float | None
    noise: float | None  # the difference that a rerun may show; null if they cannot be compared
    changed: bool | None  # whether they differ by more than that; null likewise


class KernelChangeJson(FigureJson):
    """A kernel's time in seconds. Its `name` is the kernel's."""

    per: Literal["step", "call"]
    status: Status


class KindChangeJson(TypedDict):
    kind: str
    status: Status


class PhaseChangeJson(TypedDict):
    name: str | None
    status: Status
    figures: list[FigureJson]


class ChangesJson(TypedDict):
    figures: list[FigureJson]
    findings: list[KindChangeJson]
    advice: list[KindChangeJson]
    phases: list[PhaseChangeJson]
    kernels: list[KernelChangeJson]  # those with 1% of the kernels' time or more, in either run


def figure_changes(before: RunFigures, after: RunFigures) -> list[FigureJson]:
    a, b = before["total"], after["total"]
    old, new = (duration(run) if run["gpus"] else None for run in (before, after))
    peaks = a["peak_memory_bytes"], b["peak_memory_bytes"]
    memory = _figure("peak_memory_bytes", *peaks, MEMORY_NOISE, MEMORY_NOISE_BYTES)
    return _known(*_usage(a, b, old, new), memory, *_steps(before, after))


def kind_changes(before: Sequence[_Named], after: Sequence[_Named]) -> list[KindChangeJson]:
    """Of findings, or of advice."""
    old, new = (dict.fromkeys(each["kind"] for each in side) for side in (before, after))
    return [{"kind": kind, "status": _status(kind in old, kind in new)} for kind in old | new]


def phase_changes(before: RunFigures, after: RunFigures) -> Iterator[PhaseChangeJson]:
    def length(run: RunFigures, name: str | None) -> float | None:
        """On the GPU that was in it longest."""
        phases = (phase for gpu in run["gpus"] for phase in gpu["phases"])
        return max((phase["seconds"] for phase in phases if phase["name"] == name), default=None)

    old, new = ({phase["name"]: dict(phase) for phase in run["phases"]} for run in (before, after))
    for name in old | new:
        a, b = old.get(name, {}), new.get(name, {})
        usage = _usage(a, b, length(before, name), length(after, name))
        figures = _known(*usage, _measured_step(a, b))
        yield {"name": name, "status": _status(name in old, name in new), "figures": figures}


def kernel_changes(before: RunFigures, after: RunFigures) -> Iterator[KernelChangeJson]:
    """Traces differ in length, so time is compared for a step, or else for a call."""
    old, new = (
        {row["name"]: row for row in (run["trace"] or {}).get("kernels", ())}
        for run in (before, after)
    )
    if not (old and new):
        return
    steps = _step_count(before), _step_count(after)

    def seconds(row: CallsJson | None, count: int) -> float | None:
        return row["seconds"] / (count if all(steps) else row["calls"]) if row else None

    def weight(name: str) -> float:
        return max(side[name]["time_ratio"] or 0 for side in (old, new) if name in side)

    for name in sorted(old | new, key=weight, reverse=True):
        if weight(name) < MIN_KERNEL_SHARE:
            break
        a, b = old.get(name), new.get(name)
        times = seconds(a, steps[0]), seconds(b, steps[1])
        figure = _figure(name, *times, NOISE, KERNEL_NOISE_SECONDS)
        if not all(steps) and a and b and _could_be_chance(a, b):
            figure["changed"] = False
        yield {**figure, "per": "step" if all(steps) else "call", "status": _status(a, b)}


def _figure(
    name: str, old: float | None, new: float | None, part: float, floor: float
) -> FigureJson:
    """Noise is `part` of the larger value, and at least `floor`."""
    noise = changed = None
    if old is not None and new is not None:
        noise = max(part * max(old, new), floor)
        changed = abs(new - old) > noise
    return {"name": name, "before": old, "after": new, "noise": noise, "changed": changed}


def _known(*figures: FigureJson) -> list[FigureJson]:
    return [each for each in figures if each["before"] is not None or each["after"] is not None]


def _status(before: object, after: object) -> Status:
    return "stayed" if before and after else "went" if before else "came"


def _usage(a: _Named, b: _Named, old: float | None, new: float | None) -> Iterator[FigureJson]:
    """Of a run or a phase, from its figures and its length before and after."""
    yield _figure("duration_seconds", old, new, NOISE, EDGE_SECONDS)
    blur = EDGE_SECONDS / max(old or 0, new or 0, EDGE_SECONDS)
    yield from _split(a, b, max(SHARE_NOISE, blur))
    yield _figure(FLOPS, a.get(FLOPS), b.get(FLOPS), NOISE, FLOPS_NOISE)
    joules = a.get("energy_joules"), b.get("energy_joules")
    yield _figure("energy_joules", *joules, max(NOISE, blur), 0)


def _split(a: _Named, b: _Named, noise: float) -> Iterator[FigureJson]:
    """Unsplit time may have been work or waiting, so those change only if they do either way."""
    sides = [shares(each) if each else {} for each in (a, b)]
    unsplit = max(side.get("busy", 0) for side in sides)
    for state in STATES:
        old, new = _share(a, state), _share(b, state)
        figure = _figure(f"{state}_ratio", old, new, 0, noise)
        if state in ("working", "waiting") and unsplit > noise:
            least = [side.get(state, 0) for side in sides]
            most = [side.get(state, 0) + side.get("busy", 0) for side in sides]
            if max(least) - min(most) <= noise:
                figure["noise"] = figure["changed"] = None
        if state != "unknown" or max(old or 0, new or 0) > SHARE_NOISE:
            yield figure
        if state == "working" and unsplit:
            figure = _figure("unsplit_ratio", _share(a, "unsplit"), _share(b, "unsplit"), 0, noise)
            # If other time was split, a change here only shows that more or less was measured.
            if any(side.get("working", 0) + side.get("waiting", 0) > noise for side in sides):
                figure["noise"] = figure["changed"] = None
            yield figure


def _share(figures: _Named, state: str) -> float | None:
    seconds = figures.get(f"{state}_seconds")
    return seconds / figures["seconds"] if seconds is not None and figures["seconds"] else None


def _measured_step(a: _Named, b: _Named) -> FigureJson:
    return {**_figure(STEP, a.get(STEP), b.get(STEP), NOISE, 0), "source": "readings"}


def _steps(before: RunFigures, after: RunFigures) -> Iterator[FigureJson]:
    old, new = (_traced_step(run) for run in (before, after))
    figure = _figure(STEP, old.get("mean_seconds"), new.get("mean_seconds"), NOISE, 0)
    figure["source"] = "trace"
    if figure["changed"] and _could_be_chance(old, new):
        figure["changed"] = False
    # A traced step may be several micro-batches, so it is never set against a measured one.
    both = figure, _measured_step(before["total"], after["total"])
    yield max(both, key=lambda one: (one["before"] is not None) + (one["after"] is not None))
    for part in PARTS:
        ratios = _traced_share(traced_ranks(before), part), _traced_share(traced_ranks(after), part)
        yield _figure(f"traced_{part}_ratio", *ratios, 0, SHARE_NOISE)


def _traced_share(ranks: Sequence[_Named], part: str) -> float | None:
    whole = sum(rank["seconds"] for rank in ranks)
    return sum(rank[f"{part}_seconds"] for rank in ranks) / whole if whole else None


def _traced_step(run: RunFigures) -> _Named:
    """As in a kernel's row. Ranks step together, so more ranks are not more evidence."""
    ranks: list[_Named] = [rank for rank in traced_ranks(run) if rank["step_seconds"]]
    if not ranks:
        return {}
    return {
        "calls": max(rank["steps"] for rank in ranks),
        "mean_seconds": fmean(rank["step_seconds"] for rank in ranks),
        "min_seconds": min(rank["step_min_seconds"] for rank in ranks),
        "max_seconds": max(rank["step_max_seconds"] for rank in ranks),
    }


def _step_count(run: RunFigures) -> int:
    """Of all ranks together, as the kernel table is; 0 unless every rank marks its steps."""
    counts = [rank["steps"] or 0 for rank in traced_ranks(run)]
    return sum(counts) if all(counts) else 0


def _could_be_chance(a: _Named, b: _Named) -> bool:
    overlap = a["min_seconds"] <= b["max_seconds"] and b["min_seconds"] <= a["max_seconds"]
    return bool(overlap and min(a["calls"], b["calls"]) < FEW_CALLS)
