"""What a fleet's GPUs could have given, and whether two periods can be compared."""

from itertools import dropwhile
from typing import TypedDict

from gpumond.analysis.fleet.waste import total
from gpumond.history.prometheus.fleet import Fleet
from gpumond.history.prometheus.fleet_queries import ENERGY
from gpumond.history.prometheus.promql import Labels

WHOLE = 0.95  # of a period's GPU time. With data for less, a change would mostly show the gap


class CapacityJson(TypedDict):
    """Null if no node listed its GPUs."""

    gpus: int | None  # also those of nodes that were down
    capacity_seconds: float | None  # their time, from where the history begins
    unseen_seconds: float | None  # the part in which a node was down or a GPU gave no data
    allocated_ratio: float | None  # the part that jobs held; null if some have no accounts
    gpu_energy_joules: float | None  # of all GPUs, held or not


def capacity(fleet: Fleet) -> CapacityJson:
    gpus, steps = fleet.gpus, fleet.coverage
    if not fleet.has_past:
        steps = list(dropwhile(lambda step: not step.nodes, steps))
    seconds = gpus * sum(step.seconds for step in steps)
    held = total(fleet.jobs).total
    unseen = max(round(seconds - _seen_seconds(fleet), 3), 0.0)
    joules = [gain.gained for key, gain in fleet.cards.counters.items() if key.name == ENERGY]
    return {
        "gpus": gpus or None,
        "capacity_seconds": seconds or None,
        "unseen_seconds": unseen if gpus else None,
        "allocated_ratio": round(held / seconds, 4) if gpus and not fleet.unaccounted else None,
        "gpu_energy_joules": round(sum(joules), 3) if fleet.cards.metered else None,
    }


def seen_share(fleet: Fleet) -> float:
    """Of the period's GPU time."""
    return _seen_seconds(fleet) / (fleet.gpus * (fleet.end - fleet.start)) if fleet.gpus else 0


def metered_share(fleet: Fleet) -> float:
    """Of the GPUs."""
    return len(fleet.cards.metered) / (fleet.gpus or 1)


def is_whole(fleet: Fleet) -> bool:
    return seen_share(fleet) >= WHOLE and not fleet.unaccounted


def _seen_seconds(fleet: Fleet) -> float:
    """Each node's time with data, times the cards that were up in its average scrape."""
    cards, targets = fleet.cards, {target for step in fleet.coverage for target in step.targets}
    nodes = {of: fleet.nodes.of(Labels(cluster=of[0], instance=of[1])) for of in targets}
    up = {
        node: min(cards.readings[node] / n, len(cards.slots[node]))
        for node, n in cards.scrapes.items()
    }
    return sum(
        step.seconds * up.get(node, 0)
        for step in fleet.coverage
        for node in {nodes[target] for target in step.targets}
    )
