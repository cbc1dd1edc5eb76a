"""What changed between two reports, as the JSON of `gpumond report --compare --json`."""

from collections.abc import Iterator
from statistics import fmean

from gpumond import __version__
from gpumond.analysis.unlike import warnings
from gpumond.model.readings import FLOPS, STEP
from gpumond.views.document import Json
from gpumond.views.several import SCHEMA_VERSION
from gpumond.wording.split import STATES, shares

# One run of each kind cannot show its own scatter, so these are what reruns commonly differ by.
NOISE = 0.05  # of a time or an energy: clocks, temperature and the host's other work
SHARE_NOISE = 0.03  # of the whole: utilization is read in whole percent, and waiting is estimated
FLOPS_NOISE = 0.02  # of the peak: about the error of the estimate
EDGE_SECONDS = 1  # readings average over up to a second, which blurs a start and an end
MEMORY_NOISE, MEMORY_NOISE_BYTES = 0.02, 64 * 2**20  # allocators grow by whole blocks
KERNEL_NOISE_SECONDS = 1e-6  # PyTorch's traces may round to a microsecond
FEW_CALLS = 10  # with fewer, one slow call or step moves the mean
MIN_KERNEL_SHARE = 0.01  # of the kernels' time, in either run
STEP_PARTS = "compute", "communication", "data_loading", "idle"
_NOT_COMPARED = {"noise": None, "changed": None}


def comparison(before: Json, after: Json) -> Json:
    return {
        "schema_version": SCHEMA_VERSION,
        "version": __version__,
        "simulated": before["simulated"] or after["simulated"],
        "warnings": list(warnings(before, after)),
        "changes": {
            "figures": _known(*_figures(before, after), *_steps(before, after)),
            "findings": _kinds(before["findings"], after["findings"]),
            "advice": _kinds(before["advice"], after["advice"]),
            "phases": list(_phases(before, after)),
            "kernels": list(_kernels(before, after)),
        },
        "before": before,
        "after": after,
    }


def _figure(name: str, old: float | None, new: float | None, part: float, floor: float) -> Json:
    """Noise is `part` of the larger value, and at least `floor`."""
    figure = {"name": name, "before": old, "after": new}
    if old is None or new is None:
        return figure | _NOT_COMPARED
    noise = max(part * max(old, new), floor)
    return figure | {"noise": noise, "changed": abs(new - old) > noise}


def _known(*figures: Json) -> list[Json]:
    return [each for each in figures if each["before"] is not None or each["after"] is not None]


def _figures(before: Json, after: Json) -> Iterator[Json]:
    old, new = (r["end"] - r["start"] if r["gpus"] else None for r in (before, after))
    yield from _usage(before["total"], after["total"], old, new)
    peaks = (report["total"]["peak_memory_bytes"] for report in (before, after))
    yield _figure("peak_memory_bytes", next(peaks), next(peaks), MEMORY_NOISE, MEMORY_NOISE_BYTES)


def _usage(a: Json, b: Json, old: float | None, new: float | None) -> Iterator[Json]:
    """Of a run or a phase, from its figures and its length before and after."""
    yield _figure("duration_seconds", old, new, NOISE, EDGE_SECONDS)
    blur = EDGE_SECONDS / max(old or 0, new or 0, EDGE_SECONDS)
    yield from _split(a, b, max(SHARE_NOISE, blur))
    yield _figure(FLOPS, a.get(FLOPS), b.get(FLOPS), NOISE, FLOPS_NOISE)
    joules = a.get("energy_joules"), b.get("energy_joules")
    yield _figure("energy_joules", *joules, max(NOISE, blur), 0)


def _split(a: Json, b: Json, noise: float) -> Iterator[Json]:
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
                figure |= _NOT_COMPARED
        if state != "unknown" or max(old or 0, new or 0) > SHARE_NOISE:
            yield figure
        if state == "working" and unsplit:
            figure = _figure("unsplit_ratio", _share(a, "unsplit"), _share(b, "unsplit"), 0, noise)
            # Beside time that was split, it tells what could be measured and not what the run did.
            alone = all(side.get("working", 0) + side.get("waiting", 0) <= noise for side in sides)
            yield figure if alone else figure | _NOT_COMPARED


def _measured_step(a: Json, b: Json) -> Json:
    return _figure(STEP, a.get(STEP), b.get(STEP), NOISE, 0) | {"source": "readings"}


def _share(figures: Json, state: str) -> float | None:
    seconds = figures.get(f"{state}_seconds")
    return seconds / figures["seconds"] if seconds is not None and figures["seconds"] else None


def _phases(before: Json, after: Json) -> Iterator[Json]:
    old, new = ({phase["name"]: phase for phase in r["phases"]} for r in (before, after))
    for name in old | new:
        lengths = _phase_length(before, name), _phase_length(after, name)
        a, b = old.get(name, {}), new.get(name, {})
        figures = _known(*_usage(a, b, *lengths), _measured_step(a, b))
        yield {"name": name, "status": _status(name in old, name in new), "figures": figures}


def _phase_length(report: Json, name: str | None) -> float | None:
    """On the GPU that was in it longest."""
    phases = (phase for gpu in report["gpus"] for phase in gpu["phases"])
    return max((phase["seconds"] for phase in phases if phase["name"] == name), default=None)


def _status(before: bool, after: bool) -> str:
    return "stayed" if before and after else "went" if before else "came"


def _kinds(before: list[Json], after: list[Json]) -> list[Json]:
    old, new = ({each["kind"] for each in side} for side in (before, after))
    kinds = dict.fromkeys(each["kind"] for each in (*before, *after))
    return [{"kind": kind, "status": _status(kind in old, kind in new)} for kind in kinds]


def _ranks(report: Json) -> list[Json]:
    return list((report.get("trace_ranks") or {}).get("ranks", ()))


def _steps(before: Json, after: Json) -> Iterator[Json]:
    def step(report: Json) -> float | None:
        times = [rank["step_seconds"] for rank in _ranks(report) if rank["step_seconds"]]
        return fmean(times) if times else None

    def share(report: Json, part: str) -> float | None:
        ranks = [rank for rank in _ranks(report) if rank[f"{part}_seconds"] is not None]
        whole = sum(rank[f"{each}_seconds"] or 0 for rank in ranks for each in STEP_PARTS)
        return sum(rank[f"{part}_seconds"] for rank in ranks) / whole if whole else None

    figure = _figure(STEP, step(before), step(after), NOISE, 0) | {"source": "trace"}
    if figure["changed"] and _could_be_chance(_step_spread(before), _step_spread(after)):
        figure["changed"] = False
    # A traced step may be several micro-batches, so it is never set against a measured one.
    both = figure, _measured_step(before["total"], after["total"])
    yield max(both, key=lambda one: (one["before"] is not None) + (one["after"] is not None))
    for part in STEP_PARTS:
        ratios = share(before, part), share(after, part)
        yield _figure(f"traced_{part}_ratio", *ratios, 0, SHARE_NOISE)


def _step_spread(report: Json) -> Json:
    """As in a kernel's row. Ranks step together, so more ranks are not more evidence."""
    ranks = [rank for rank in _ranks(report) if rank["step_seconds"]]
    return {
        "calls": max(rank["steps"] for rank in ranks),
        "min_seconds": min(rank["step_min_seconds"] for rank in ranks),
        "max_seconds": max(rank["step_max_seconds"] for rank in ranks),
    }


def _step_count(report: Json) -> float | None:
    """Of all ranks together, as the kernel table is."""
    ranks = _ranks(report)
    if not ranks or not all(rank["step_seconds"] for rank in ranks):
        return None
    return float(sum(rank["steps"] for rank in ranks))


def _kernels(before: Json, after: Json) -> Iterator[Json]:
    """Traces differ in length, so time is compared for a step, or else for a call."""
    old, new = (
        {row["name"]: row for row in (report["trace"] or {}).get("kernels", ())}
        for report in (before, after)
    )
    if not (old and new):
        return
    steps = _step_count(before), _step_count(after)
    per = "step" if all(steps) else "call"

    def seconds(row: Json | None, count: float | None) -> float | None:
        return row["seconds"] / (count if per == "step" else row["calls"]) if row else None

    def weight(name: str) -> float:
        return max(side[name]["time_ratio"] or 0 for side in (old, new) if name in side)

    for name in sorted(old | new, key=weight, reverse=True):
        if weight(name) < MIN_KERNEL_SHARE:
            break
        a, b = old.get(name), new.get(name)
        times = seconds(a, steps[0]), seconds(b, steps[1])
        figure = _figure(name, *times, NOISE, KERNEL_NOISE_SECONDS)
        if per == "call" and a and b and _could_be_chance(a, b):
            figure["changed"] = False
        yield figure | {"per": per, "status": _status(bool(a), bool(b))}


def _could_be_chance(a: Json, b: Json) -> bool:
    overlap = a["min_seconds"] <= b["max_seconds"] and b["min_seconds"] <= a["max_seconds"]
    return bool(overlap and min(a["calls"], b["calls"]) < FEW_CALLS)
