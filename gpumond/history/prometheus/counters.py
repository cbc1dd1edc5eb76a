"""A job's counters of GPU time. The four states add up to the time allocated."""

from collections.abc import Container, Mapping

from gpumond.model.split import TimeSplit

STATES = TimeSplit._fields
TIMES = "allocated", *STATES


def metric(name: str) -> str:
    return f"gpumond_job_gpu_{name}_seconds_total"


JOB_COUNTERS = {n: metric(n) for n in TIMES} | {"energy": "gpumond_job_energy_joules_total"}


def completed(counters: Mapping[str, float]) -> dict[str, float]:
    """If just one of the five is missing from a scrape, the others give it."""
    missing = [name for name in TIMES if name not in counters]
    if len(missing) != 1:
        return dict(counters)
    states = counted_split(counters).total
    value = max(counters["allocated"] - states, 0) if "allocated" in counters else states
    return {**counters, missing[0]: value}


def counted_split(counters: Mapping[str, float]) -> TimeSplit:
    return TimeSplit(*(counters.get(state, 0) for state in STATES))


def unmeasured_under_mig(counters: Container[str]) -> frozenset[str]:
    """A MIG instance shows no waiting. Before Hopper it has no counter of work either."""
    return frozenset(["waiting"] if "working" in counters else ["working", "waiting"])


def unaccounted(allocated: float, split: TimeSplit) -> float:
    """The time that no state's counter has. A little comes of scrapes that differ in time."""
    rest = allocated - split.total
    return rest if rest > max(0.001 * allocated, 1) else 0
