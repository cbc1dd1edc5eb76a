"""Samples of ranks in a recording. Stacks repeat, so a call is written once and then numbered."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import get_args, get_type_hints

from msgspec import to_builtins
from msgspec.structs import asdict

from gpumond.history.lines import MAX_LINE
from gpumond.history.recording import schema
from gpumond.model.rank import Call, RankSample, Refusal, Sleep, Stack, TaskSample, Thread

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
        fields = sample._asdict()
        del fields["node"]  # the header has it
        fields["main"] = self._task(sample.main)
        fields["loaders"] = tuple(map(self._task, sample.loaders))
        fields["throttled_seconds"] = _rounded(sample.throttled_seconds)
        return schema.Rank(**fields)

    def _task(self, task: TaskSample) -> schema.Task:
        fields = task._asdict()
        fields["cpu_seconds"] = _rounded(task.cpu_seconds)
        fields["queue_seconds"] = _rounded(task.queue_seconds)
        if task.stack is not None:
            fields["stack"] = self._stack(task.stack)
        fields["threads"] = tuple(
            schema.Thread(one.name, self._stack(one.stack), one.running) for one in task.threads
        )
        return schema.Task(**fields)

    def _stack(self, stack: Stack) -> list[int]:
        return [self._numbers.setdefault(call, len(self._numbers)) for call in stack]


class RankReader:
    def __init__(self) -> None:
        self._calls: list[Call] = []

    def read(self, ranks: schema.Ranks) -> tuple[RankSample, ...]:
        if ranks.kept_calls > len(self._calls) or len(ranks.samples) > MAX_RANKS:
            raise ValueError(ranks.kept_calls)
        self._calls[ranks.kept_calls :] = map(Call._make, ranks.new_calls)
        return tuple(self._rank(rank) for rank in ranks.samples if rank.main.state in _STATES)

    def _rank(self, rank: schema.Rank) -> RankSample:
        loaders = tuple(self._task(task) for task in rank.loaders if task.state in _STATES)
        return RankSample(**asdict(rank))._replace(main=self._task(rank.main), loaders=loaders)

    def _task(self, task: schema.Task) -> TaskSample:
        stack = None if task.stack is None else self._stack(task.stack)
        threads = tuple(Thread(t.name, self._stack(t.stack), t.running) for t in task.threads)
        refusal = schema.known(task.refusal, get_args(Refusal), "failed")
        sleep = schema.known(task.asleep_for, get_args(Sleep), "other")
        sample = TaskSample(**asdict(task))
        return sample._replace(stack=stack, refusal=refusal, threads=threads, asleep_for=sleep)

    def _stack(self, numbers: list[int]) -> Stack:
        return tuple(self._calls[n] for n in numbers)


def _smaller_versions(samples: Sequence[RankSample]) -> Iterator[Sequence[RankSample]]:
    yield samples
    samples = [s._replace(loaders=tuple(t.with_stack(None) for t in s.loaders)) for s in samples]
    yield samples
    yield [s._replace(main=s.main._replace(threads=())) for s in samples]
    yield [s._replace(main=s.main.with_stack(None), loaders=()) for s in samples]


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, _DIGITS)
