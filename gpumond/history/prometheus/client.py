"""Instant and range queries, with the same answers from every server with Prometheus's API."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import Literal, NamedTuple, TypeVar

from gpumond.history.prometheus.answers import Raw, TooMuch, read_answer
from gpumond.history.prometheus.promql import Labels, window
from gpumond.history.prometheus.transport import PARALLEL, Transport
from gpumond.model.grouping import grouped

T = TypeVar("T")

MAX_POINTS = 10_000  # of a series in one request: Prometheus allows 11,000, VictoriaMetrics 30,000
HIGHEST = 2.0**63  # no value of gpumond's is higher, and none is negative
# VictoriaMetrics overwrites the last 30 s of a range whose step is under a minute, unless the
# range ends in the future.
_LATENCY_SECONDS = 60
_SHORTEST_SECONDS = 300  # a window this short is not halved again

Point = tuple[float, float]  # a time and a value
Named = Mapping[str, str]  # queries, whose answers come under the same names
Fold = Literal["avg", "max", "count"]
_JOIN: dict[Fold, Callable[[list[float]], float]] = {"avg": fmean, "max": max, "count": sum}


class Sample(NamedTuple):
    labels: Labels
    value: float


class Series(NamedTuple):
    labels: Labels
    points: list[Point]


class Client:
    def __init__(self, transport: Transport) -> None:
        self.url, self._transport = transport.url, transport
        self.warnings: dict[str, None] = {}  # of partial answers, in order
        self.impossible = False  # whether a value such as NaN or +Inf was left out

    def instant(self, query: str, at: float) -> list[Sample]:
        return [
            Sample(labels, value)
            for labels, values in self._ask("query", query, time=at)
            for _, value in self._possible(values[-1:])
        ]

    def range(self, query: str, after: float, until: float, step: float) -> list[Series]:
        """At each multiple of the step after `after`, and at `until`.

        Thanos rounds both ends of a range down to such multiples, and Mimir can be set to.
        So the range is asked for at those, and its end in an instant query.
        """
        first, last = int(after // step) + 1, int(until // step)
        found = self._steps(query, first, last, step) if first <= last else []
        if until % step or first > last:
            found += [Series(of, [(until, value)]) for of, value in self.instant(query, until)]
        joined: dict[frozenset[tuple[str, str]], dict[float, float]] = defaultdict(dict)
        for labels, points in found:
            joined[frozenset(labels.items())].update(points)
        return [Series(Labels(of), sorted(own.items())) for of, own in joined.items() if own]

    def fold(self, how: Fold, selector: str, start: float, end: float) -> list[Sample]:
        """Each series over the whole time. Past a limit of the server, it asks in halves."""
        try:
            return self.instant(f"{how}_over_time({selector}{window(end - start)})", end)
        except TooMuch:
            if end - start <= _SHORTEST_SECONDS:
                raise
        middle = (start + end) // 2
        halves = self.fold(how, selector, start, middle) + self.fold(how, selector, middle, end)
        parts = grouped((frozenset(labels.items()), value) for labels, value in halves)
        return [Sample(Labels(labels), _JOIN[how](values)) for labels, values in parts.items()]

    def folds(self, how: Fold, queries: Named, start: float, end: float) -> dict[str, list[Sample]]:
        return _each(lambda name: self.fold(how, queries[name], start, end), queries)

    def instants(self, queries: Named, at: float) -> dict[str, list[Sample]]:
        return _each(lambda name: self.instant(queries[name], at), queries)

    def ranges(
        self, queries: Named, after: float, until: float, step: float
    ) -> dict[str, list[Series]]:
        return _each(lambda name: self.range(queries[name], after, until, step), queries)

    def _steps(self, query: str, first: int, last: int, step: float) -> list[Series]:
        """At these multiples of the step. Past a limit of the server, it asks in halves."""
        if last - first < MAX_POINTS:
            try:
                return self._range(query, first * step, last * step, step)
            except TooMuch:
                if first == last:
                    raise
        middle = (first + last) // 2
        return self._steps(query, first, middle, step) + self._steps(query, middle + 1, last, step)

    def _range(self, query: str, start: float, end: float, step: float) -> list[Series]:
        now = time.time()
        recent = step < _LATENCY_SECONDS and end > now - _LATENCY_SECONDS
        until = max(end, now + _LATENCY_SECONDS + step) if recent else end
        return [
            Series(labels, self._possible(p for p in values if start <= p[0] <= end))
            for labels, values in self._ask("query_range", query, start=start, end=until, step=step)
        ]

    def _possible(self, points: Iterable[Raw]) -> list[Point]:
        kept = []
        for at, text in points:
            try:
                value = float(text)
            except ValueError:
                value = math.nan
            if 0 <= value <= HIGHEST:
                kept.append((at, value))
            else:
                self.impossible = True
        return kept

    def _ask(self, endpoint: str, query: str, **times: float) -> list[tuple[Labels, list[Raw]]]:
        # nocache stops VictoriaMetrics from moving the times to suit its cache. Others ignore it.
        form = {"query": query, "nocache": "1"} | {k: f"{t:.3f}" for k, t in times.items()}
        results, warnings = read_answer(self.url, *self._transport.ask(f"/api/v1/{endpoint}", form))
        self.warnings |= dict.fromkeys(warnings)
        return [(Labels(one.metric), [one.value] if one.value else one.values) for one in results]


def _each(ask: Callable[[str], T], names: Collection[str]) -> dict[str, T]:
    """After a failure no more are begun, or each would add its own wait."""
    failures: list[Exception] = []

    def unless_failed(name: str) -> T:
        if failures:
            raise failures[0]
        try:
            return ask(name)
        except Exception as error:
            failures.append(error)
            raise

    with ThreadPoolExecutor(PARALLEL) as pool:
        return dict(zip(names, pool.map(unless_failed, names), strict=True))
