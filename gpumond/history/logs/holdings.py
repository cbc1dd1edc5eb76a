"""The jobs of a log: those that it names, those that the user names, or else one."""

from collections.abc import Mapping, Sequence

from gpumond.model.gpu import Card
from gpumond.model.job import Allocation, Hold, Job


def allocation(
    jobs: Mapping[Card, str | None], groups: Sequence[frozenset[int]], run: int = 0
) -> Allocation:
    """`jobs` has each GPU's job: empty where the log names no jobs, None where the GPU has none."""
    holds: dict[tuple[str, int], list[Hold]] = {}
    for card, job in sorted(jobs.items(), key=lambda item: item[0].index):
        for place, group in enumerate(groups):
            if card.index in group:
                holds.setdefault(("", place), []).append(Hold(card.key))
        if job is not None and not groups:
            holds.setdefault((job, 0), []).append(Hold(card.key))
    return Allocation(
        tuple(Job(job, tuple(held), run=f"{run}.{place}") for (job, place), held in holds.items())
    )
