"""How gpumond itself is doing."""

from collections.abc import Iterator

from gpumond import __version__
from gpumond.export.exposition import GPU, Family, Labelled, single
from gpumond.model.snapshot import Snapshot


def health(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    driver = snapshot.driver
    yield Family(
        "gpumond_info",
        "The version of gpumond, and whether its readings are real (nvml) or simulated (demo).",
        ("version", "source", "node", "driver_version"),
        [((__version__, snapshot.source, snapshot.node, driver.version or ""), 1)],
    )
    yield single("gpumond_nvml_up", "1 if the driver answers.", int(driver.up))
    paused = int(snapshot.paused_until is not None)
    yield single("gpumond_paused", "1 while gpumond has let go of the driver on request.", paused)
    yield single(
        "gpumond_config_last_reload_successful",
        "0 if the last reload was refused, so that the old settings still apply.",
        int(snapshot.reload_problem is None),
    )
    yield single(
        "gpumond_state_lost",
        "1 from when a state file could not be read until `gpumond clear`.",
        int(snapshot.state_lost),
    )
    yield Family(
        "gpumond_scheduler_up",
        "Under Kubernetes, 1 if this part answers: the kubelet, or the api_server.",
        ("part",),
        [((part,), int(not why)) for part, why in snapshot.frame.allocation.services.items()],
    )
    yield single(
        "gpumond_nvml_seconds_total", "Time spent reading from NVML.", driver.seconds_inside
    )
    yield single(
        "gpumond_nvml_restarts_total",
        "Times that the process which holds NVML hung or crashed, and was replaced.",
        driver.restarts,
    )
    yield Family(
        "gpumond_nvml_errors_total",
        "Reads that failed, or gave a value that cannot be true.",
        ("reading",),
        [((name,), count) for name, count in driver.errors.items()],
    )
    up = {gpu.card.key: int(gpu.read_at is not None) for _, gpu in gpus}
    read = {key: round(t + snapshot.clock_offset, 3) for key, t in snapshot.last_reads.items()}
    watched = {key: int(watch.watched) for key, watch in snapshot.xid_watches.items()}
    supported = {key: int(watch.supported) for key, watch in snapshot.xid_watches.items()}
    missed = {key: round(watch.missed_seconds, 3) for key, watch in snapshot.xid_watches.items()}
    for name, help, by_key in (
        ("up", "1 if the GPU has fresh readings.", up),
        ("last_read_timestamp_seconds", "When the GPU last answered.", read),
        ("interval_seconds", "How often the GPU is read at present.", snapshot.intervals),
        ("xids_watched", "1 while the GPU's XIDs reach gpumond.", watched),
        ("xids_supported", "0 if the card or its driver cannot report XIDs.", supported),
        ("xids_unwatched_seconds_total", "Time in gaps in which an XID would be missed.", missed),
    ):
        samples = [(labels, by_key[gpu.card.key]) for labels, gpu in gpus if gpu.card.key in by_key]
        yield Family(f"gpumond_gpu_{name}", help, GPU, samples)
