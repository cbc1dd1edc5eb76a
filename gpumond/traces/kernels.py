"""nvprof's summary tables from a PyTorch profiler trace, and the shares that advice rests on."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from gpumond.model.errors import UserError
from gpumond.traces.chrome import read_trace

MAX_NAMES = 100_000
MAX_MICROSECONDS = 1e18
# By the event's category. Before PyTorch 1.13 they were Kernel, Memcpy, Memset and Runtime.
TABLES = {
    "kernel": "kernels",
    "gpu_memcpy": "copies",
    "gpu_memset": "copies",
    "memcpy": "copies",
    "memset": "copies",
    "cuda_runtime": "api_calls",
    "cuda_driver": "api_calls",
    "runtime": "api_calls",
}
# cuBLAS, cuDNN and CUTLASS name a kernel after its instructions: these use plain FP32 units.
_FP32_MATRIX = re.compile(
    r"sgemm|scudnn|gemm.*(ffma|simt)|(ffma|simt).*(gemm|fprop|grad)|[dw]grad\w*_engine", re.I
)
_LOADER = "enumerate(DataLoader)"


@dataclass(slots=True)
class CallStats:
    name: str
    calls: int = 0
    seconds: float = 0
    min_seconds: float = float("inf")
    max_seconds: float = 0

    def add(self, seconds: float) -> None:
        self.calls += 1
        self.seconds += seconds
        self.min_seconds = min(self.min_seconds, seconds)
        self.max_seconds = max(self.max_seconds, seconds)


class TraceSummary(NamedTuple):
    tables: Mapping[str, list[CallStats]]  # kernels, copies and api_calls, the longest first
    seconds: float  # traced, on all of its GPUs together
    # Shares of that time in which...
    upload_share: float  # a copy to the GPU ran, and no kernel
    loader_share: float | None  # the host waited for a DataLoader, and the GPU had nothing to do
    fp32_matrix_share: float  # matrix kernels ran without the tensor cores that the GPU has
    skipped: int  # events with no name or no duration

    @property
    def mean_kernel_seconds(self) -> float | None:
        rows = self.tables["kernels"]
        return sum(r.seconds for r in rows) / sum(r.calls for r in rows) if rows else None


def read_kernels(path: str) -> TraceSummary:
    events, has_tensor_cores = _Events(), True
    for key, value in read_trace(path):
        if key == "traceEvents" and isinstance(value, dict):
            events.add(value)
            if len(events.rows) > MAX_NAMES:
                raise UserError(f"{path}: more than {MAX_NAMES} different kernels and calls")
        elif key == "deviceProperties" and isinstance(value, list):
            majors = [each.get("computeMajor") for each in value if isinstance(each, dict)]
            has_tensor_cores = not any(isinstance(major, int) and major < 7 for major in majors)
    if not events.rows:
        raise UserError(
            f"{path}: the trace has no CUDA events; profile with ProfilerActivity.CUDA on a GPU"
        )
    return events.result(has_tensor_cores)


class _Intervals:
    """In microseconds."""

    def __init__(self) -> None:
        self.starts, self.ends = array("d"), array("d")

    def add(self, start: float, length: float) -> None:
        self.starts.append(start)
        self.ends.append(start + length)


def _union_seconds(*groups: _Intervals) -> float:
    """Seconds in the union, which is unchanged by sorting the starts and the ends separately."""
    starts = array("d", sorted(chain.from_iterable(group.starts for group in groups)))
    ends = sorted(chain.from_iterable(group.ends for group in groups))
    total, reached = 0.0, float("-inf")
    for start, end in zip(starts, ends, strict=True):
        total += end - max(start, reached)
        reached = end
    return total / 1e6


class _Events:
    def __init__(self) -> None:
        self.rows: dict[tuple[str, str], CallStats] = {}
        self._kernels: dict[str, _Intervals] = defaultdict(_Intervals)  # by device
        self._uploads: dict[str, _Intervals] = defaultdict(_Intervals)
        self._loader = _Intervals()
        self._skipped = 0

    def add(self, event: dict[str, Any]) -> None:
        category, name = str(event.get("cat")).lower(), event.get("name")
        table = TABLES.get(category)
        if not table and not str(name).startswith(_LOADER):
            return
        start, length = _number(event.get("ts")), _number(event.get("dur"))
        if length is None or not isinstance(name, str):
            self._skipped += 1
            return
        if table:
            if (table, name) not in self.rows:
                self.rows[table, name] = CallStats(name)
            self.rows[table, name].add(length / 1e6)
        if start is None:
            return
        if table == "kernels":
            self._kernels[str(event.get("pid"))].add(start, length)
        elif table == "copies" and "HtoD" in name:
            self._uploads[str(event.get("pid"))].add(start, length)
        elif not table and category != "gpu_user_annotation":
            self._loader.add(start, length)

    def result(self, has_tensor_cores: bool) -> TraceSummary:
        tables: dict[str, list[CallStats]] = {table: [] for table in TABLES.values()}
        for (table, _), row in sorted(self.rows.items(), key=lambda item: -item[1].seconds):
            tables[table].append(row)
        devices = sorted({*self._kernels, *self._uploads})
        window = _window([*self._kernels.values(), *self._uploads.values(), self._loader])
        if not (seconds := window * len(devices)):
            return TraceSummary(tables, 0, 0, None, 0, self._skipped)
        # Each adds the time that is not covered yet, so that what overlaps a kernel is free.
        layers = [(self._kernels[d], self._uploads[d], self._loader) for d in devices]
        kernels, uploads, loader = (sum(_union_seconds(*d[:n]) for d in layers) for n in (1, 2, 3))
        plain = sum(row.seconds for row in tables["kernels"] if _FP32_MATRIX.search(row.name[:300]))
        return TraceSummary(
            tables,
            seconds,
            (uploads - kernels) / seconds,
            (loader - uploads) / seconds if self._loader.starts else None,
            min(plain, kernels) / seconds if has_tensor_cores else 0,
            self._skipped,
        )


def _window(groups: Iterable[_Intervals]) -> float:
    ends = [(min(group.starts), max(group.ends)) for group in groups if group.starts]
    return (max(end for _, end in ends) - min(start for start, _ in ends)) / 1e6 if ends else 0


def _number(value: object) -> float | None:
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number <= MAX_MICROSECONDS else None
