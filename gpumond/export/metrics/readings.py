"""What was read from each GPU."""

from collections.abc import Iterator

from gpumond.export.family import GPU, Family, Labelled, text
from gpumond.model.readings import ClockReason
from gpumond.model.snapshot import Snapshot
from gpumond.sources.nvml.readings import DERIVED, MIG_READINGS, READINGS

_LIMITS = {
    reason.name.lower(): int(reason)
    for reason in ClockReason
    if reason.name and reason not in ClockReason.IDLE | ClockReason.DISPLAY_CLOCK
}
_INFO = "model", "minor", "pci_bus_id"
_WINDOWS = {
    "utilization_ratio": ("gpumond_gpu_utilization_window_ratio", "Utilization"),
    "power_watts": ("gpumond_gpu_power_window_watts", "Power draw"),
}


def identity(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    info = [((*labels, *(text(getattr(gpu.card, n)) for n in _INFO)), 1) for labels, gpu in gpus]
    yield Family("gpumond_gpu_info", "What the GPU is, and where.", (*GPU, *_INFO), info)
    serials = [((*labels, gpu.card.serial), 1) for labels, gpu in gpus if gpu.card.serial]
    help = "The serial number of the GPU's board."
    yield Family("gpumond_gpu_serial_info", help, (*GPU, "serial"), serials)


def table(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    for name, help in ({name: one.help for name, one in READINGS.items()} | DERIVED).items():
        if name != "clock_reasons":
            samples = [(labels, gpu.values[name]) for labels, gpu in gpus if name in gpu.values]
            yield Family(f"gpumond_gpu_{name}", help, GPU, samples)
    yield Family(
        "gpumond_gpu_xid_errors_total",
        "XID events that gpumond has seen since the boot.",
        (*GPU, "xid"),
        [
            ((*labels, str(code)), count)
            for labels, gpu in gpus
            for code, count in snapshot.xid_counts.get(gpu.card.key, {}).items()
        ],
    )


def clock_reasons(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    yield Family(
        "gpumond_gpu_clock_limited",
        "1 if this holds the clocks down. power_cap is normal under load.",
        (*GPU, "reason"),
        [
            ((*labels, reason), 1 if int(mask) & bit else 0)
            for labels, gpu in gpus
            if (mask := gpu.values.get("clock_reasons")) is not None
            for reason, bit in _LIMITS.items()
        ],
    )


def last_minute(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    for reading, (name, subject) in _WINDOWS.items():
        samples = []
        for labels, gpu in gpus:
            window = snapshot.last_minute.get(gpu.card.key, ())
            seen = [values[reading] for values in window if reading in values]
            if seen and reading in gpu.values:
                samples += [
                    ((*labels, "mean"), round(sum(seen) / len(seen), 4)),
                    ((*labels, "min"), min(seen)),
                    ((*labels, "max"), max(seen)),
                ]
        help = f"{subject} over the last minute: mean, min and max."
        yield Family(name, help, (*GPU, "stat"), samples)


def instances(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    names = *GPU, "gpu_instance", "mig_uuid"
    found = [
        ((*labels, str(instance.gpu_instance), instance.uuid), instance)
        for labels, gpu in gpus
        for instance in gpu.instances
    ]
    info = [((*labels, text(instance.profile)), 1) for labels, instance in found]
    yield Family("gpumond_mig_info", "A MIG instance, and its size.", (*names, "profile"), info)
    for name in MIG_READINGS:
        samples = [(labels, one.values[name]) for labels, one in found if name in one.values]
        yield Family(f"gpumond_mig_{name}", READINGS[name].help, names, samples)
