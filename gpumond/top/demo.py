"""The simulated node's updates and stacks."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from gpumond.daemon.client import WATCH_SECONDS
from gpumond.daemon.config import Config
from gpumond.daemon.pipeline import Pipeline
from gpumond.export.status import status
from gpumond.model.rank import Call, NodeSamples, RankSample, Round
from gpumond.model.snapshot import Frame
from gpumond.top.update import LiveRank, Update

PAST_TICKS = 60  # played at once, so that the first screen has a history
_ROUNDS = 16
_TORCH = "/simulated/site-packages/torch"
_MAIN = Call("<module>", "/simulated/train.py", 60)
_WAITS = (
    Call("all_reduce", f"{_TORCH}/distributed/distributed_c10d.py", 2935),
    Call("train", "/simulated/train.py", 44),
    _MAIN,
)
_LOADS = (
    Call("__next__", f"{_TORCH}/utils/data/dataloader.py", 734),
    Call("train", "/simulated/train.py", 38),
    _MAIN,
)


class Demo:
    def __init__(self, scenario: str, node: str) -> None:
        self._node, self._pipeline = node, Pipeline(replace(Config(), demo=scenario))
        self._frames: deque[Frame] = deque(maxlen=_ROUNDS)

    def updates(self) -> Iterator[Update]:
        for _ in range(PAST_TICKS):
            self._pipeline.clock.skew += WATCH_SECONDS
            yield self.tick()
        while True:
            time.sleep(WATCH_SECONDS)
            yield self.tick()

    def tick(self) -> Update:
        snapshot = self._pipeline.tick()
        frame, before = snapshot.frame, self._frames[-1] if self._frames else None
        self._frames.append(frame)
        ranks = []
        for place, sample in enumerate(frame.ranks):
            cpu = before and (_cpu(sample) - _cpu(before.ranks[place])) / (frame.time - before.time)
            owner = frame.allocation.owners[sample.main.pid]
            ranks.append(LiveRank(sample, owner.job_id or "", owner.name, cpu, 22 * 2**30))
        return Update(dict(status(snapshot)), tuple(ranks))

    def look(self, job_id: str) -> NodeSamples:
        frames = list(self._frames)
        pids = {pid for pid, one in frames[0].allocation.owners.items() if one.job_id == job_id}
        rounds = (
            Round(
                frame.time - frames[0].time,
                tuple(_with_stack(one) for one in frame.ranks if one.main.pid in pids),
            )
            for frame in frames
        )
        cards = {one.pid: gpu.card for gpu in frames[0].gpus for one in gpu.processes or ()}
        return NodeSamples(self._node, tuple(rounds), cards)


def _cpu(sample: RankSample) -> float:
    return sum(task.cpu_seconds or 0 for task in (sample.main, *sample.loaders))


def _with_stack(sample: RankSample) -> RankSample:
    stack = _WAITS if sample.main.state == "running" else _LOADS
    return sample._replace(main=sample.main._replace(stack=stack))
