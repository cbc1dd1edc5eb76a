"""How gpumond itself is doing."""

from collections.abc import Iterator

from gpumond import __version__
from gpumond.export.family import Family
from gpumond.export.metrics.labels import GPU, Labelled
from gpumond.model.snapshot import Snapshot


def health(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    driver = snapshot.driver
    yield Family(
        "gpumond_info",
        "The version of gpumond, and whether its readings are real (nvml) or simulated (demo).",
        ("version", "source", "node", "driver_version"),
        [((__version__, snapshot.source, snapshot.node, driver.version or ""), 1)],
    )
    yield Family("gpumond_nvml_up", "1 if the driver answers.", (), [((), int(driver.up))])
    yield Family(
        "gpumond_paused",
        "1 while gpumond has let go of the driver on request.",
        (),
        [((), int(snapshot.paused_until is not None))],
    )
    yield Family(
        "gpumond_nvml_seconds_total",
        "Time spent reading from NVML.",
        (),
        [((), driver.seconds_inside)],
        "counter",
    )
    yield Family(
        "gpumond_nvml_restarts_total",
        "Times that the process which holds NVML hung or crashed, and was replaced.",
        (),
        [((), driver.restarts)],
        "counter",
    )
    yield Family(
        "gpumond_nvml_errors_total",
        "Reads that failed, or gave a value that cannot be true.",
        ("reading",),
        [((name,), count) for name, count in driver.errors.items()],
        "counter",
    )
    yield Family(
        "gpumond_gpu_up",
        "1 if the GPU has fresh readings.",
        GPU,
        [(labels, int(gpu.read_at is not None)) for labels, gpu in gpus],
    )
    yield Family(
        "gpumond_gpu_last_read_timestamp_seconds",
        "When the GPU last answered.",
        GPU,
        [
            (labels, round(time + snapshot.clock_offset, 3))
            for labels, gpu in gpus
            if (time := snapshot.last_reads.get(gpu.card.key)) is not None
        ],
    )
    yield Family(
        "gpumond_gpu_interval_seconds",
        "How often the GPU is read at present.",
        GPU,
        [
            (labels, interval)
            for labels, gpu in gpus
            if (interval := snapshot.intervals.get(gpu.card.key)) is not None
        ],
    )
