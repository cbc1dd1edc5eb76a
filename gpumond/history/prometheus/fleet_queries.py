"""The fleet's queries. They use only functions that every server computes alike."""

import math
from bisect import bisect_left
from collections.abc import Collection
from itertools import pairwise

from gpumond.history.prometheus.client import Client, Sample, Series
from gpumond.history.prometheus.counters import TIMES, metric
from gpumond.history.prometheus.fleet_model import Place, Step
from gpumond.history.prometheus.promql import any_of, quote, window

FINE_SECONDS = 15  # the usual scrape interval
COVERAGE_STEPS = 672  # a quarter of an hour each, in a week
LEAST_COVERAGE_STEP = 120  # the longest scrape interval that Prometheus's staleness allows
STEPS_AT_ONCE = 24
PLACE_STEPS = 72  # 5 minutes each, in a whole slice; moving a card takes longer
UUIDS_AT_ONCE = 100

_TARGET = "cluster, instance"
_JOB = f"{_TARGET}, job_id, user, account"
_FINDING = f"{_TARGET}, job_id, kind, severity"
_SUSPECT = 'role="suspect"'


class Queries:
    def __init__(self, client: Client, cluster: str | None) -> None:
        self._client = client
        self._scope = [] if cluster is None else [f"cluster={quote(cluster)}"]

    def slice(self, start: float, end: float) -> dict[str, list[Sample]]:
        def over(function: str, name: str, by: str, *matchers: str, join: str = "max") -> str:
            return f"{join} by ({by}) ({function}({self._select(name, *matchers)}{length}))"

        length, allocated, of_job = window(end - start), metric("allocated"), 'job_id!=""'
        began, causes = "gpumond_finding_start_timestamp_seconds", f"{_FINDING}, cause, host_cause"
        count, last, gpu = "count_over_time", "last_over_time", "gpu, uuid"
        held = f"{_TARGET}, job_id, {gpu}"
        queries = {name: over(last, metric(name), _JOB) for name in TIMES} | {
            "first": over("min_over_time", allocated, _JOB, join="min"),
            "resets": over("resets", allocated, _JOB) + " > 0",
            "nodes": over(count, "gpumond_info", f"{_TARGET}, job, node, source"),
            "aliases": over(
                last, "gpumond_job_start_timestamp_seconds", f"{_JOB}, alias", 'alias!=""'
            ),
            "holds": over(count, "gpumond_gpu_job_info", f"{_JOB}, {gpu}, mig_uuid"),
            "findings": over(count, "gpumond_finding", _FINDING, of_job),
            "suspects": over(count, "gpumond_finding", f"{_FINDING}, {gpu}", of_job, _SUSPECT),
            "causes": over(last, began, causes, of_job),
            "suspects' causes": over(last, began, f"{causes}, {gpu}", of_job, _SUSPECT),
            "rules": over(
                count, "job_gpu:gpumond_holdup:info", f"{held}, cause", 'severity!="info"'
            ),
        }
        return self._client.instants(queries, end)

    def counters(
        self, start: float, end: float, job_ids: Collection[str]
    ) -> dict[str, list[Series]]:
        """Scrape by scrape."""
        step, ids = FINE_SECONDS, f"job_id=~{any_of(job_ids)}"
        samples = {name: self._select(metric(name), ids) + window(step) for name in TIMES}
        queries = {name: f"max by ({_JOB}) (last_over_time({of}))" for name, of in samples.items()}
        return self._client.ranges(queries, start, end, step)

    def coverage(self, start: float, end: float) -> list[Step]:
        step = min(max((end - start) // COVERAGE_STEPS, LEAST_COVERAGE_STEP), end - start)
        seen = f"count_over_time({self._select('gpumond_info')}{window(step)})"
        query = f"count(count by (cluster, node) ({seen}))"
        multiples = range(int(start // step) + 1, math.ceil(end / step))
        times = [start, *(n * step for n in multiples), end]
        nodes = [0] * len(times)
        for after, until in pairwise([*times[:-1:STEPS_AT_ONCE], end]):
            for series in self._client.range(query, after, until, step):
                for time, value in series.points:
                    nodes[bisect_left(times, time)] = int(value)
        return [Step(b - a, n) for (a, b), n in zip(pairwise(times), nodes[1:], strict=True)]

    def places(self, uuids: list[str], start: float, end: float) -> dict[str, Place]:
        """Where each of these cards was last seen in a slice, and its serial number."""
        step, places = max((end - start) // PLACE_STEPS, 1), {}
        for n in range(0, len(uuids), UUIDS_AT_ONCE):
            these = f"uuid=~{any_of(uuids[n : n + UUIDS_AT_ONCE])}"
            cards = f"timestamp({self._select('gpumond_gpu_info', these)})"
            serials = self._select("gpumond_gpu_serial_info", these)
            queries = {
                "seen": f"max_over_time({cards}[{end - start:.0f}s:{step:.0f}s])",
                "serials": f"last_over_time({serials}{window(end - start)})",
            }
            found = self._client.instants(queries, end)
            serial = {one.get("uuid"): one.get("serial", "") for one, _ in found["serials"]}
            for one, _ in sorted(found["seen"], key=lambda sample: sample.value):
                where = (one.get(name, "") for name in ("cluster", "instance", "gpu"))
                uuid = one.get("uuid", "")
                places[uuid] = Place(*where)._replace(serial=serial.get(uuid, ""))
        return places

    def clusters(self, start: float, end: float) -> list[str]:
        query = f"count by (cluster) (count_over_time(gpumond_info{window(end - start)}))"
        found = self._client.instant(query, end)
        return sorted(one["cluster"] for one, _ in found if "cluster" in one)

    def _select(self, name: str, *matchers: str) -> str:
        return f"{name}{{{','.join([*self._scope, *matchers])}}}"
