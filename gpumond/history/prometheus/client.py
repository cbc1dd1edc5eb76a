"""Instant and range queries, with the same answers from Prometheus and VictoriaMetrics."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean
from typing import Literal, NamedTuple, TypeVar

import msgspec

from gpumond.history.prometheus.promql import window
from gpumond.history.prometheus.transport import Transport
from gpumond.model.errors import UserError

K = TypeVar("K")
Q = TypeVar("Q")
T = TypeVar("T")

MAX_POINTS = 10_000  # of a series in one request: Prometheus allows 11,000, VictoriaMetrics 30,000
PARALLEL = 4  # requests; a server runs 20 at once by default, or two for each core
# VictoriaMetrics overwrites the last 30 s of a range whose step is under a minute, unless the
# range ends in the future.
_LATENCY_SECONDS = 60
_SHORTEST_SECONDS = 300  # a window this short is not halved again
_LIMITS = "samples", "exceeded maximum resolution", "too many points", "range exceeds the limit"

Labels = dict[str, str]
Point = tuple[float, float]  # a time and a value
Fold = Literal["avg", "max", "count"]
_JOIN: dict[Fold, Callable[[list[float]], float]] = {"avg": fmean, "max": max, "count": sum}


class Sample(NamedTuple):
    labels: Labels
    value: float


class Series(NamedTuple):
    labels: Labels
    points: list[Point]


class TooMuch(UserError):
    """The query passes one of the server's limits. A smaller one may not."""


class _Result(msgspec.Struct):
    metric: Labels
    value: Point | None = None
    values: list[Point] = []


class _Data(msgspec.Struct):
    result: list[_Result]


class _Answer(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] = []
    partial: bool = msgspec.field(default=False, name="isPartial")


class Client:
    """NaN and infinite values are left out."""

    def __init__(self, transport: Transport) -> None:
        self.url, self._transport = transport.url, transport
        self.warnings: dict[str, None] = {}  # of partial answers, in order

    def instant(self, query: str, at: float) -> list[Sample]:
        found = self._ask("query", query, time=at)
        return [
            Sample(r.metric, r.value[1]) for r in found if r.value and math.isfinite(r.value[1])
        ]

    def range(self, query: str, start: float, end: float, step: float) -> list[Series]:
        """At start, start + step and so on. Past a limit of the server, it asks in halves."""
        steps = math.floor((end - start) / step + 1e-6)
        if steps < MAX_POINTS:
            try:
                return self._range(query, start, end, step)
            except TooMuch:
                if not steps:
                    raise
        middle = start + steps // 2 * step
        joined: dict[frozenset[tuple[str, str]], Series] = {}
        for half in (start, middle), (middle + step, end):
            for labels, points in self.range(query, *half, step):
                joined.setdefault(frozenset(labels.items()), Series(labels, []))[1].extend(points)
        return list(joined.values())

    def fold(self, how: Fold, selector: str, start: float, end: float) -> list[Sample]:
        """Each series over the whole time. Past a limit of the server, it asks in halves."""
        try:
            return self.instant(f"{how}_over_time({selector}{window(end - start)})", end)
        except TooMuch:
            if end - start <= _SHORTEST_SECONDS:
                raise
        middle = (start + end) // 2
        parts: dict[frozenset[tuple[str, str]], list[float]] = {}
        for half in (start, middle), (middle, end):
            for labels, value in self.fold(how, selector, *half):
                parts.setdefault(frozenset(labels.items()), []).append(value)
        return [Sample(dict(labels), _JOIN[how](values)) for labels, values in parts.items()]

    def folds(
        self, queries: Mapping[K, tuple[Fold, str]], start: float, end: float
    ) -> dict[K, list[Sample]]:
        return _each(lambda query: self.fold(*query, start, end), queries)

    def ranges(
        self, queries: Mapping[K, str], start: float, end: float, step: float
    ) -> dict[K, list[Series]]:
        return _each(partial(self.range, start=start, end=end, step=step), queries)

    def _range(self, query: str, start: float, end: float, step: float) -> list[Series]:
        now = time.time()
        recent = step < _LATENCY_SECONDS and end > now - _LATENCY_SECONDS
        until = max(end, now + _LATENCY_SECONDS + step) if recent else end
        found = [
            Series(r.metric, [p for p in r.values if p[0] <= end + 1e-3 and math.isfinite(p[1])])
            for r in self._ask("query_range", query, start=start, end=until, step=step)
        ]
        return [series for series in found if series.points]

    def _ask(self, endpoint: str, query: str, **times: float) -> list[_Result]:
        # nocache stops VictoriaMetrics from moving the times to suit its cache. Others ignore it.
        form = {"query": query, "nocache": "1"} | {k: f"{t:.3f}" for k, t in times.items()}
        status, body = self._transport.ask(f"/api/v1/{endpoint}", form)
        try:
            answer = msgspec.json.decode(body, type=_Answer, strict=False)
        except (msgspec.DecodeError, UnicodeError):
            answer = _Answer("")
        if answer.status == "error":
            kind = TooMuch if any(words in answer.error for words in _LIMITS) else UserError
            raise kind(f"{self.url} refused a query: {' '.join(answer.error.split())[-200:]}")
        if status >= 500 or status == 429:
            raise UserError(f"Prometheus at {self.url} is down or too busy (HTTP {status})")
        if answer.status != "success" or not answer.data:
            hint = "it wants https" if b"HTTPS" in body[:200] else "check its port and path prefix"
            raise UserError(
                f"{self.url} does not answer as Prometheus does (HTTP {status}); {hint}"
            )
        notes = [*answer.warnings, *["some of its storage did not answer"] * answer.partial]
        self.warnings.update((note[:200], None) for note in notes if not note.startswith("PromQL "))
        return answer.data.result


def _each(ask: Callable[[Q], T], queries: Mapping[K, Q]) -> dict[K, T]:
    with ThreadPoolExecutor(PARALLEL) as pool:
        return dict(zip(queries, pool.map(ask, queries.values()), strict=True))
