"""Reads a set of named queries, and learns which of them the card supports. Child only."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import pynvml

from gpumond.model.readings import Tier
from gpumond.sources.nvml.calls import CallError, Nvml, error_for
from gpumond.sources.nvml.readings import FABRIC, Call, Field, Gpm, Query

Name = TypeVar("Name", bound=Hashable)
Answer = float | CallError | None  # None: supported, but there is no value yet

_UNION_MEMBERS = "dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal"


class QueryPlan(Generic[Name]):
    def __init__(
        self,
        nvml: Nvml,
        handle: Any,
        queries: Mapping[Name, Sequence[Query]],
        gpm: "GpmSampler | None" = None,
    ) -> None:
        self._nvml, self._handle, self.gpm = nvml, handle, gpm or GpmSampler(nvml, handle)
        self._untried = {name: list(choices[1:]) for name, choices in queries.items()}
        self._current: dict[Tier, dict[Name, Query]] = {tier: {} for tier in Tier}
        for name, (first, *_) in queries.items():
            self._current[first.tier][name] = first

    def read(self, tier: Tier) -> tuple[dict[Name, float], list[Name]]:
        """The values, and the names that are supported but failed."""
        values: dict[Name, float] = {}
        failed = []
        pending = self._current[tier]
        while pending:
            queries, pending = dict(pending), {}
            for name, answer in self._run(queries).items():
                if not isinstance(answer, CallError):
                    if answer is not None:
                        values[name] = _scaled(answer, queries[name].scale)
                elif not answer.unsupported:
                    failed.append(name)
                elif (fallback := self._fall_back(name, tier)) and fallback.tier == tier:
                    pending[name] = fallback
        return values, failed

    def _fall_back(self, name: Name, tier: Tier) -> Query | None:
        del self._current[tier][name]
        if not self._untried[name]:
            return None
        fallback = self._untried[name].pop(0)
        self._current[fallback.tier][name] = fallback
        return fallback

    def _run(self, queries: Mapping[Name, Query]) -> dict[Name, Answer]:
        results: dict[object, Any] = {}  # one call may serve several readings
        answers = {n: self._call(q, results) for n, q in queries.items() if isinstance(q, Call)}
        if fields := {n: (q.id, q.scope) for n, q in queries.items() if isinstance(q, Field)}:
            answers.update(zip(fields, self._fields([*fields.values()]), strict=True))
        if metrics := {n: q.id for n, q in queries.items() if isinstance(q, Gpm)}:
            answers.update(zip(metrics, self.gpm.read([*metrics.values()]), strict=True))
        return answers

    def _call(self, call: Call, results: dict[object, Any]) -> Any:
        _, function, args, member, _ = call
        result: Any
        if (result := results.get((function, args))) is None:
            try:
                if function == FABRIC:
                    result = self._nvml.fabric(self._handle, *args)
                else:
                    result = self._nvml.call(f"nvmlDeviceGet{function}", self._handle, *args)
            except CallError as error:
                result = error
            results[function, args] = result
        if member is None or isinstance(result, CallError):
            return result
        return result[member] if isinstance(member, int) else getattr(result, member)

    def _fields(self, ids: list[tuple[int, int]]) -> list[Answer]:
        try:
            entries = self._nvml.call("nvmlDeviceGetFieldValues", self._handle, ids)
        except CallError as error:
            return [error] * len(ids)
        return [_entry_error(entry.nvmlReturn) or _field_value(entry) for entry in entries]


class GpmSampler:
    """GPM gives means between two samples: the one before, and the one taken now."""

    def __init__(self, nvml: Nvml, handle: Any, gpu_instance: int | None = None) -> None:
        self._nvml, self._handle, self._instance = nvml, handle, gpu_instance
        self._samples: list[Any] = []
        self._has_earlier = False

    def read(self, ids: Sequence[int]) -> list[Answer]:
        try:
            had_earlier, self._has_earlier = self._has_earlier, False
            self._take_sample()
            self._has_earlier = True
            return self._compare(ids) if had_earlier else [None] * len(ids)
        except CallError as error:
            return [error] * len(ids)

    def free(self) -> None:
        while self._samples:
            self._nvml.call("nvmlGpmSampleFree", self._samples.pop())

    def _take_sample(self) -> None:
        if not self._samples:
            if not self._nvml.call("nvmlGpmQueryDeviceSupport", self._handle).isSupportedDevice:
                raise CallError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            self._samples = [self._nvml.call("nvmlGpmSampleAlloc") for _ in range(2)]
        self._samples.reverse()
        if self._instance is None:
            self._nvml.call("nvmlGpmSampleGet", self._handle, self._samples[1])
        else:
            self._nvml.call("nvmlGpmMigSampleGet", self._handle, self._instance, self._samples[1])

    def _compare(self, ids: Sequence[int]) -> list[Answer]:
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(ids)
        request.sample1, request.sample2 = self._samples
        metrics = request.metrics[: len(ids)]
        for metric, id in zip(metrics, ids, strict=True):
            metric.metricId = id
        self._nvml.call("nvmlGpmMetricsGet", request)
        if any(not metric.nvmlReturn and math.isnan(metric.value) for metric in metrics):
            return [None] * len(ids)  # both samples are of one 100 ms tick, and the rest reads 0
        return [_entry_error(metric.nvmlReturn) or metric.value for metric in metrics]


def _entry_error(code: int) -> CallError | None:
    """A call can succeed while its entries fail, and their values are then garbage."""
    if not code:
        return None
    if isinstance(error := error_for(code), CallError):
        return error
    raise error


def _field_value(entry: Any) -> Answer:
    if (kind := entry.valueType) >= len(_UNION_MEMBERS):
        return CallError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    value: float = getattr(entry.value, _UNION_MEMBERS[kind])
    return value


def _scaled(value: float, scale: float) -> float:
    # Dividing gives 0.57 where multiplying gives 0.5700000000000001.
    return value * scale if scale >= 1 else value / round(1 / scale)
