"""Reads the samples that the driver keeps: of power, about 20 ms apart. Child only."""

import time
from math import inf
from typing import Any

import pynvml

from gpumond.model.gpu import Values
from gpumond.model.readings import MEAN_UTILIZATION, POWER, highest
from gpumond.sources.nvml.calls import CallError, Nvml
from gpumond.sources.waveform import LEVEL_SECONDS, Waveform

# The driver keeps 2.4 s. At any pace of polls up to 2 s, this reads them seldom and misses none.
LEAST_SECONDS = 1.15
_MOST_MILLIWATTS = 1000 * highest(POWER)


class Samples:
    def __init__(self, nvml: Nvml, handle: object) -> None:
        self._nvml, self._handle = nvml, handle
        self._unsupported: set[int] = set()
        self._newest: dict[int, int] = {}  # by kind, the time of the last sample that was read
        self._read_at = self._busy_at = -inf
        self._waveform = Waveform()
        self._values: Values = {}

    def read(self, utilization: float | None) -> Values:
        """A GPU that has run nothing of late is left alone."""
        now = time.monotonic()
        self._busy_at = now if utilization else self._busy_at
        if now - self._busy_at > LEVEL_SECONDS:
            self._forget()
        elif now - self._read_at >= LEAST_SECONDS:
            self._read_at = now
            self._take()
        return self._values

    def mean_utilization(self) -> Values:
        """Since the last call. It takes 3 ms, so it is read only to go with the power samples."""
        samples = self._new_samples(pynvml.NVML_GPU_UTILIZATION_SAMPLES) if self._values else []
        percents = [sample.sampleValue.uiVal for sample in samples]
        if not percents or max(percents) > 100:
            return {}
        return {MEAN_UTILIZATION: sum(percents) / len(percents) / 100}

    def _new_samples(self, kind: int) -> list[Any]:
        samples: list[Any] = []
        # With no answer the time is forgotten, since the wall clock may have been set back.
        since = self._newest.pop(kind, 0)
        if kind not in self._unsupported:
            try:
                _, samples = self._nvml.call("nvmlDeviceGetSamples", self._handle, kind, since)
            except CallError as error:
                self._unsupported |= {kind} if error.unsupported else set()
        if samples:
            self._newest[kind] = samples[-1].timeStamp
        return samples

    def _forget(self) -> None:
        if self._values:  # otherwise the waveform is still empty
            self._waveform, self._values = Waveform(), {}

    def _take(self) -> None:
        samples = self._new_samples(pynvml.NVML_TOTAL_POWER_SAMPLES)
        milliwatts = [sample.sampleValue.uiVal for sample in samples]
        if len(samples) < 2 or max(milliwatts) > _MOST_MILLIWATTS:
            self._forget()
            return
        start, end = samples[0].timeStamp / 1e6, samples[-1].timeStamp / 1e6
        self._values = self._waveform.add(start, end, milliwatts)
