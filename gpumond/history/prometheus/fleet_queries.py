"""The fleet's queries. They use only functions that every server computes alike."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from gpumond.history.prometheus.answers import TooMuch
from gpumond.history.prometheus.client import Client, Sample, Series
from gpumond.history.prometheus.counters import JOB_COUNTERS
from gpumond.history.prometheus.fleet_nodes import Target, target_of
from gpumond.history.prometheus.promql import any_of, quote, window

# A query of 8,000 GPUs scraped every 15 s then reads 12 million samples. Prometheus allows
# 50 million at once, and VictoriaMetrics a billion.
SLICE_SECONDS = 6 * 3600
LOOKBACK_SECONDS = 300  # Prometheus's own; also the shortest slice
FINE_SECONDS = 15  # the usual scrape interval
COARSE_SECONDS = 120  # the longest scrape interval that Prometheus's staleness allows
COVERAGE_STEPS = 672  # a quarter of an hour each, in a week
LEAST_STEPS_AT_ONCE = 24
UUIDS_AT_ONCE = 100
EARLIER_AT_ONCE = 10  # nodes, whose cards have 41 million samples in that time
EARLIER_SECONDS = 90 * 86400  # how far back a node or a card that gave no data is looked for

# A card's counters, each after gpumond_gpu_.
ENERGY, XIDS = "energy_joules_total", "xid_errors_total"
CORRECTED, UNCORRECTED = "ecc_corrected_errors_total", "ecc_uncorrected_errors_total"
REMAPS = "remapped_correctable_rows_total", "remapped_uncorrectable_rows_total"
ERRORS = XIDS, CORRECTED, UNCORRECTED, *REMAPS

Found = Mapping[str, list[Sample]]

_TARGET = "cluster, instance"
_JOB = f"{_TARGET}, job_id, user, account"
_FINDING = f"{_TARGET}, job_id, kind, severity"
_CARD = f"{_TARGET}, gpu, uuid, xid"
_COUNT, _LAST = "count_over_time", "last_over_time"
_SUSPECT = 'role="suspect"'
# The fabric's faults name every card of a node, and none is to blame.
_FAULT = 'kind=~"gpu_fault|nvlink_degraded|sensor_fault",severity!="info",cause!~"(fabric|imex).*"'


class Step(NamedTuple):
    seconds: float
    nodes: int  # that gave data
    targets: set[Target]  # likewise


class Queries:
    def __init__(self, client: Client, cluster: str | None) -> None:
        self._client = client
        self._scope = [] if cluster is None else [f"cluster={quote(cluster)}"]

    def slice(self, start: float, end: float, with_causes: bool) -> Found:
        """The answers by name. Without causes, those on findings and errors are empty."""

        def over(function: str, name: str, by: str, *matchers: str, join: str = "max") -> str:
            return f"{join} by ({by}) ({self._over(function, name, end - start, *matchers)})"

        def ending(name: str) -> str:
            """Reads one chunk of each card's counter, where the whole slice has a dozen."""
            seconds = min(end - start, LOOKBACK_SECONDS)
            return f"max by ({_CARD}) ({self._over(_LAST, f'gpumond_gpu_{name}', seconds)})"

        allocated, of_job, gpu = JOB_COUNTERS["allocated"], 'job_id!=""', "gpu, uuid"
        began, causes = "gpumond_finding_start_timestamp_seconds", f"{_FINDING}, cause, host_cause"
        queries = {name: over(_LAST, counter, _JOB) for name, counter in JOB_COUNTERS.items()} | {
            "first": over("min_over_time", allocated, _JOB, join="min"),
            "resets": over("resets", allocated, _JOB) + " > 0",
            "nodes": over(_COUNT, "gpumond_info", f"{_TARGET}, job, node, source", join="sum"),
            "targets": over(_COUNT, "up", _TARGET, 'job="gpumond"'),
            "cards": over("sum_over_time", "gpumond_gpu_up", _CARD, join="sum"),
            ENERGY: ending(ENERGY),
            "partitions": over(_COUNT, "gpumond_job_info", f"{_JOB}, partition"),
            "holds": over(_COUNT, "gpumond_gpu_job_info", f"{_JOB}, {gpu}, mig_uuid, partition"),
        }
        of_causes = {n: over("max_over_time", f"gpumond_gpu_{n}", _CARD) + " > 0" for n in ERRORS}
        of_causes |= {name: f"{ending(name)} > 0" for name in REMAPS}  # which never fall
        started, holdups = "gpumond_job_start_timestamp_seconds", "job_gpu:gpumond_holdup:info"
        of_causes |= {
            "aliases": over(_LAST, started, f"{_JOB}, alias", 'alias!=""'),
            # The gap while a daemon starts is too short to count.
            "unwatched": over("avg_over_time", "gpumond_gpu_xids_watched", "uuid") + " < 0.9",
            "faults": over(_LAST, began, f"{_CARD}, kind, cause", _FAULT, _SUSPECT),
            "ports": over(_COUNT, "gpumond_job_port_downs", f"{_TARGET}, job_id"),
            "findings": over(_COUNT, "gpumond_finding", _FINDING, of_job),
            "suspects": over(_COUNT, "gpumond_finding", f"{_FINDING}, {gpu}", of_job, _SUSPECT),
            "causes": over(_LAST, began, causes, of_job),
            "suspects' causes": over(_LAST, began, f"{causes}, {gpu}", of_job, _SUSPECT),
            "rules": over(_COUNT, holdups, f"{_TARGET}, job_id, {gpu}, cause", 'severity!="info"'),
        }
        found = self._client.instants(queries | of_causes if with_causes else queries, end)
        stayed = {(target_of(of), of["uuid"]) for of, _ in found[ENERGY]}
        left = {of["uuid"] for of, _ in found["cards"] if (target_of(of), of["uuid"]) not in stayed}
        for name in found.keys() & {ENERGY, *REMAPS}:
            found[name] += [s for s in self.of_cards(_LAST, name, left, start, end) if s.value]
        return {name: [] for name in of_causes} | found

    def counters(self, ids: Collection[str], start: float, end: float) -> dict[str, list[Series]]:
        """Of these jobs, scrape by scrape."""
        jobs = f"job_id=~{any_of(ids)}"
        queries = {
            name: f"max by ({_JOB}) ({self._over(_LAST, counter, FINE_SECONDS, jobs)})"
            for name, counter in JOB_COUNTERS.items()
        }
        return self._client.ranges(queries, start, end, FINE_SECONDS)

    def flops(self, start: float, end: float, step: float) -> list[Series]:
        """The mean of each job's GPUs on each node, at the steps before which it held them."""
        card, node, seconds = f"({_TARGET}, uuid)", f"({_TARGET})", min(step, COARSE_SECONDS)
        # Joining on timestamp() would be exact, but takes Prometheus 2 ten times as long.
        held = (
            f"max by ({_JOB}, uuid) ({self._over(_COUNT, 'gpumond_gpu_job_info', seconds)}) >= on "
            f"{node} group_left () max by {node} ({self._over(_COUNT, 'gpumond_info', seconds)})"
        )
        mean = f"max by {card} ({self._over('avg_over_time', 'gpumond_gpu_flops_ratio', seconds)})"
        query = f"avg by ({_JOB}) (({held}) * 0 + on {card} group_left () {mean})"
        last = end // step * step
        return self._client.range(query, start, last, step) if last > start else []

    def coverage(self, start: float, end: float) -> list[Step]:
        step = min(max((end - start) // COVERAGE_STEPS, COARSE_SECONDS), end - start)
        query = f"max by ({_TARGET}, node) ({self._over(_COUNT, 'gpumond_info', step)})"
        multiples = range(int(start // step) + 1, math.ceil(end / step))
        times = [start, *(n * step for n in multiples), end]
        seen: list[set[tuple[Target, str]]] = [set() for _ in times]
        at_once = max(int(SLICE_SECONDS // step), LEAST_STEPS_AT_ONCE)
        for after, until in pairwise([*times[:-1:at_once], end]):
            for labels, points in self._client.range(query, after, until, step):
                named = target_of(labels), labels["node"]
                for time, _ in points:
                    seen[bisect_left(times, time)].add(named)
        return [
            Step(b - a, len({(of[0], node) for of, node in own}), {of for of, _ in own})
            for (a, b), own in zip(pairwise(times), seen[1:], strict=True)
        ]

    def of_cards(
        self, function: str, name: str, uuids: Collection[str], start: float, end: float
    ) -> Iterator[Sample]:
        """A function of these cards' metric over a slice."""
        for these in _batches("uuid", uuids):
            query = self._over(function, f"gpumond_gpu_{name}", end - start, these)
            yield from self._client.instant(query, end)

    def scrapes(
        self, name: str, uuids: Collection[str], start: float, end: float, step: float
    ) -> Iterator[Series]:
        """The last sample of these cards' metric in each step."""
        for these in _batches("uuid", uuids):
            query = self._over(_LAST, f"gpumond_gpu_{name}", step, these)
            yield from self._client.range(query, start, end, step)

    def earlier(self, name: str, label: str, values: Collection[str], time: float) -> list[Sample]:
        """The last samples before that time, from as far back as the server allows."""
        seconds, batches = EARLIER_SECONDS, list(_batches(label, values, EARLIER_AT_ONCE))
        while True:
            queries = (self._over(_LAST, name, seconds, these) for these in batches)
            try:
                return [one for query in queries for one in self._client.instant(query, time)]
            except TooMuch:
                if seconds < COARSE_SECONDS:
                    raise
                seconds //= 2

    def _over(self, function: str, name: str, seconds: float, *matchers: str) -> str:
        return f"{function}({name}{{{','.join([*self._scope, *matchers])}}}{window(seconds)})"


def _batches(label: str, values: Collection[str], size: int = UUIDS_AT_ONCE) -> Iterator[str]:
    """Matchers that are short enough for any server."""
    ordered = sorted(values)
    for n in range(0, len(ordered), size):
        yield f"{label}=~{any_of(ordered[n : n + size])}"
