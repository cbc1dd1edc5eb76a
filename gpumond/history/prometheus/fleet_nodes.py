"""Which machine each target is. One may be scraped twice, or change its address."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gpumond.history.prometheus.client import Sample
from gpumond.history.prometheus.promql import Labels

Target = tuple[str, str]  # cluster and instance


class Node(NamedTuple):
    cluster: str
    name: str
    number: int  # tells apart machines that have one name


class Place(NamedTuple):
    cluster: str
    node: str
    gpu: str  # NVML's index
    serial: str
    model: str


class Nodes:
    def __init__(self) -> None:
        self.simulated = False
        self.scrapes: dict[tuple[str, str], set[tuple[Target, str]]] = defaultdict(set)  # by name
        self._names: dict[Target, str] = {}
        self._cards: dict[Target, set[str]] = defaultdict(set)
        self._namesakes: dict[tuple[str, str], dict[Target, Node]] = defaultdict(dict)

    def learn(self, infos: Iterable[Sample], cards: Iterable[Sample]) -> None:
        for labels, _ in infos:
            target = target_of(labels)
            self._names[target] = labels["node"] or labels["instance"]
            self.scrapes[self._name(target)].add((target, labels["job"]))
            self.simulated |= labels["source"] == "demo"
        for labels, _ in cards:
            self._cards[target_of(labels)].add(labels["uuid"])

    def of(self, labels: Labels) -> Node:
        """Targets with one node name are one machine, unless their GPUs differ."""
        target = target_of(labels)
        namesakes = self._namesakes[self._name(target)]
        if target not in namesakes:
            own = self._cards[target]
            same = (
                node
                for other, node in namesakes.items()
                if own & self._cards[other] or not (own and self._cards[other])
            )
            namesakes[target] = next(same, Node(*self._name(target), len(namesakes)))
        return namesakes[target]

    def place(self, labels: Labels) -> Place:
        card = labels["gpu"], labels["serial"], labels["model"]
        return Place(*self._name(target_of(labels)), *card)

    def doubled(self) -> int:
        """How many nodes have several targets."""
        return sum(
            len(scrapes) > len({node.number for node in self._namesakes[name].values()} | {0})
            for name, scrapes in self.scrapes.items()
        )

    def _name(self, target: Target) -> tuple[str, str]:
        """The node's, with its cluster."""
        cluster, instance = target
        return cluster, self._names.get(target, instance)


def target_of(labels: Labels) -> Target:
    return labels["cluster"], labels["instance"]
