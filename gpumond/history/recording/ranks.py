"""Samples of ranks in a recording. Stacks repeat, so a call is written once and then numbered."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import get_args, get_type_hints

from msgspec import to_builtins

from gpumond.history.lines import MAX_LINE
from gpumond.history.recording import schema
from gpumond.model.rank import Call, RankSample, Refusal, TaskSample

MAX_CALLS = 20_000  # then the numbering starts again, so that memory does not grow with the run
MAX_RANKS = 512  # of a node, in one line
_MAX_CHARACTERS = MAX_LINE * 3 // 4  # the rest is for the GPUs
_DIGITS = 3  # of seconds; the rest is noise, which does not compress
_STATES = get_args(get_type_hints(TaskSample)["state"])


class RankWriter:
    def __init__(self) -> None:
        self._numbers: dict[Call, int] = {}

    def write(self, samples: Sequence[RankSample]) -> schema.Ranks | None:
        """As much as fits in a line. One that is too long would make the whole file unreadable."""
        for part in _smaller_versions(samples[:MAX_RANKS]):
            if len(json.dumps(to_builtins(ranks := self._numbered(part)))) <= _MAX_CHARACTERS:
                return ranks
            self._numbers.clear()
        return None

    def _numbered(self, samples: Sequence[RankSample]) -> schema.Ranks:
        if len(self._numbers) > MAX_CALLS:
            self._numbers.clear()
        kept = len(self._numbers)
        ranks = [self._rank(sample) for sample in samples]
        newest = islice(reversed(self._numbers), len(self._numbers) - kept)
        return schema.Ranks(ranks, kept, [(*call,) for call in newest][::-1])

    def _rank(self, sample: RankSample) -> schema.Rank:
        return schema.Rank(
            self._task(sample.main),
            tuple(map(self._task, sample.loaders)),
            sample.rank,
            sample.gpus,
            sample.cpus,
            _rounded(sample.throttled_seconds),
            sample.loader_cpus,
            sample.parent,
            sample.parent_cpus,
        )

    def _task(self, task: TaskSample) -> schema.Task:
        numbers, stack = self._numbers, task.stack
        return schema.Task(
            task.pid,
            task.state,
            _rounded(task.cpu_seconds),
            _rounded(task.queue_seconds),
            task.polling,
            None if stack is None else [numbers.setdefault(call, len(numbers)) for call in stack],
            task.refusal,
            task.reading,
        )


class RankReader:
    def __init__(self) -> None:
        self._calls: list[Call] = []

    def read(self, ranks: schema.Ranks) -> tuple[RankSample, ...]:
        if ranks.kept_calls > len(self._calls) or len(ranks.samples) > MAX_RANKS:
            raise ValueError(ranks.kept_calls)
        self._calls[ranks.kept_calls :] = map(Call._make, ranks.new_calls)
        return tuple(self._rank(rank) for rank in ranks.samples if rank.main.state in _STATES)

    def _rank(self, rank: schema.Rank) -> RankSample:
        return RankSample(
            self._task(rank.main),
            tuple(self._task(task) for task in rank.loaders if task.state in _STATES),
            rank.rank,
            rank.gpus,
            rank.cpus,
            rank.throttled_seconds,
            rank.loader_cpus,
            rank.parent,
            parent_cpus=rank.parent_cpus,
        )

    def _task(self, task: schema.Task) -> TaskSample:
        return TaskSample(
            task.pid,
            schema.known(task.state, _STATES, None),
            task.cpu_seconds,
            task.queue_seconds,
            task.polling,
            None if task.stack is None else tuple(self._calls[number] for number in task.stack),
            schema.known(task.refusal, get_args(Refusal), "failed"),
            task.reading,
        )


def _smaller_versions(samples: Sequence[RankSample]) -> Iterator[Sequence[RankSample]]:
    yield samples
    yield [s._replace(loaders=tuple(t._replace(stack=None) for t in s.loaders)) for s in samples]
    yield [s._replace(main=s.main._replace(stack=None), loaders=()) for s in samples]


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, _DIGITS)
