"""Which machine each target is. One may be scraped twice, or change its address."""

from collections import defaultdict
from collections.abc import Iterable

from gpumond.history.prometheus.client import Sample
from gpumond.history.prometheus.fleet_runs import Node
from gpumond.history.prometheus.labels import Labels

Target = tuple[str, str]  # cluster and instance


class Nodes:
    def __init__(self) -> None:
        self.names: dict[Target, str] = {}
        self.simulated = False
        self._cards: dict[Target, set[str]] = defaultdict(set)
        self._nodes: dict[tuple[Target, str], Node] = {}
        self._namesakes: dict[tuple[str, str], dict[Target, Node]] = defaultdict(dict)
        self._scrapes: dict[tuple[str, str], set[tuple[Target, str]]] = defaultdict(set)

    def learn(self, infos: Iterable[Sample], holds: Iterable[Sample]) -> None:
        for labels, _ in infos:
            target = _target(labels)
            name = self.names[target] = labels.get("node") or target[1]
            self._scrapes[target[0], name].add((target, labels.get("job", "")))
            self.simulated |= labels.get("source") == "demo"
        for labels, _ in holds:
            self._cards[_target(labels)].add(labels.get("uuid", ""))

    def of(self, labels: Labels) -> Node:
        """Targets with one node name are one machine, unless their GPUs differ."""
        target = _target(labels)
        name = self.names.get(target, target[1])
        if (target, name) not in self._nodes:
            others, own = self._namesakes[target[0], name], self._cards[target]
            same = (
                node
                for other, node in others.items()
                if own & self._cards[other] or not (own and self._cards[other])
            )
            node = next(same, Node(target[0], name, len(others)))
            self._nodes[target, name] = others[target] = node
        return self._nodes[target, name]

    @property
    def seen(self) -> set[tuple[str, str]]:
        return set(self._scrapes)

    @property
    def doubled(self) -> int:
        return sum(
            len(scrapes) > len({node.number for node in self._namesakes[name].values()} | {0})
            for name, scrapes in self._scrapes.items()
        )


def _target(labels: Labels) -> Target:
    return labels.get("cluster", ""), labels.get("instance", "")
