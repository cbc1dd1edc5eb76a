"""Reads a set of named queries, and learns which of them the card supports. Child only."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import pynvml

from gpumond.model.readings import Tier
from gpumond.sources.nvml.calls import CallError, Nvml, error_for
from gpumond.sources.nvml.fabric import read_fabric
from gpumond.sources.nvml.readings import Call, Fabric, Field, Gpm, Query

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
        self._nvml, self._handle, self._gpm = nvml, handle, gpm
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
            answers, pending = list(self._run(pending)), {}
            for name, query, answer in answers:
                if not isinstance(answer, CallError):
                    if answer is not None:
                        values[name] = _scaled(answer, query.scale)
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

    def _run(self, queries: Mapping[Name, Query]) -> Iterator[tuple[Name, Query, Answer]]:
        results: dict[object, Any] = {}  # one call may serve several readings
        fields: dict[Name, Field] = {}
        metrics: dict[Name, Gpm] = {}
        for name, query in queries.items():
            if isinstance(query, Call):
                yield name, query, self._call(query, results)
            elif isinstance(query, Fabric):
                yield name, query, self._fabric(query, results)
            elif isinstance(query, Field):
                fields[name] = query
            else:
                metrics[name] = query
        if fields:
            yield from zip(fields, fields.values(), self._fields(fields), strict=True)
        if metrics:
            ids = [metric.id for metric in metrics.values()]
            answers = self._gpm.read(ids) if self._gpm else [_unsupported()] * len(ids)
            yield from zip(metrics, metrics.values(), answers, strict=True)

    def _call(self, call: Call, results: dict[object, Any]) -> Answer:
        _, function, args, member, _ = call
        if (result := results.get((function, args))) is None:
            try:
                result = self._nvml.call(f"nvmlDeviceGet{function}", self._handle, *args)
            except CallError as error:
                result = error
            results[function, args] = result
        if member is not None and not isinstance(result, CallError):
            result = result[member] if isinstance(member, int) else getattr(result, member)
        answer: Answer = result
        return answer

    def _fabric(self, query: Fabric, results: dict[object, Any]) -> Answer:
        if (key := (Fabric, query.version)) not in results:
            try:
                results[key] = read_fabric(self._nvml, self._handle, query.version)
            except CallError as error:
                results[key] = error
        result: CallError | dict[str, float] = results[key]
        return result if isinstance(result, CallError) else result.get(query.member)

    def _fields(self, fields: Mapping[Name, Field]) -> list[Answer]:
        ids = [(field.id, field.scope) for field in fields.values()]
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
                raise _unsupported()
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


def _unsupported() -> CallError:
    return CallError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def _entry_error(code: int) -> CallError | None:
    """A call can succeed while its entries fail, and their values are then garbage."""
    if not code:
        return None
    if isinstance(error := error_for(code), CallError):
        return error
    raise error


def _field_value(entry: Any) -> Answer:
    if (kind := entry.valueType) >= len(_UNION_MEMBERS):
        return _unsupported()
    value: float = getattr(entry.value, _UNION_MEMBERS[kind])
    return value


def _scaled(value: float, scale: float) -> float:
    # Dividing gives 0.57 where multiplying gives 0.5700000000000001.
    return value * scale if scale >= 1 else value / round(1 / scale)
