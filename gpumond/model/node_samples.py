"""The samples that `why` and the stack unit take of a node's ranks."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpumond.model.gpu import Card
from gpumond.model.rank import RankSample, TaskSample


class Round(NamedTuple):
    time: float  # since the sampling began
    samples: tuple[RankSample, ...]


class NodeSamples(NamedTuple):
    """What one node saw. stacks/wire.py sends it, and has a version for its layout."""

    node: str
    rounds: tuple[Round, ...] = ()
    cards: Mapping[int, Card] = {}  # by pid
    steps: Mapping[int, str] = {}  # by pid, the job step that it runs in
    sizes: Mapping[int, int | None] = {}  # by pid, the number of ranks that it was started with
    nccl: tuple[str, ...] = ()  # what its RAS port says
    unchecked: tuple[str, ...] = ()

    def with_tasks(self, change: Callable[[TaskSample], TaskSample]) -> "NodeSamples":
        def changed(one: RankSample) -> RankSample:
            return one._replace(main=change(one.main), loaders=tuple(map(change, one.loaders)))

        rounds = (Round(at, tuple(map(changed, samples))) for at, samples in self.rounds)
        return self._replace(rounds=tuple(rounds))
