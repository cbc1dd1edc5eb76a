"""Frames from made-up readings, for cases that no recording can play."""

from benchmarks.accuracy_frames import T0, one_job
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.model.gpu import Card, Gpu
from gpumond.model.snapshot import Frame


def frames(reading, gpus=2, seconds=600, step=2, allocation=None, models=None):
    """`reading(gpu, time)` gives utilization, watts and any more values."""
    allocation = allocation or one_job(gpus)
    for tick in range(int(seconds / step)):
        time, found = tick * step, []
        for index in range(gpus):
            busy, watts, *more = reading(index, time)
            values = {"utilization_ratio": busy, "power_watts": watts, **dict(*more)}
            values = {name: value for name, value in values.items() if value is not None}
            found.append(Gpu(Card(index, model=models and models[index]), values, T0 + time))
        yield Frame(T0 + time, tuple(found), allocation)


def h100(memory, **more):
    return {"memory_activity_ratio": memory, "power_limit_watts": 700, **more}


def replay(run):
    return [verdict for _, verdict in Detector(Thresholds()).replay(run)]
