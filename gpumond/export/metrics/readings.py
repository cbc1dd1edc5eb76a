"""What was read from each GPU, its MIG instances and its NVLinks."""

from collections.abc import Iterator, Mapping, Sequence

from gpumond.export.exposition import GPU, Family, Labelled, table, text
from gpumond.model.gpu import Link
from gpumond.model.readings import ClockReason
from gpumond.model.snapshot import Snapshot
from gpumond.sources.nvml.readings import DERIVED, MIG_READINGS, READINGS

_LIMITS = {
    reason.name.lower(): int(reason)
    for reason in ClockReason
    if reason.name and reason not in ClockReason.IDLE | ClockReason.DISPLAY_CLOCK
}
_OF_A_GPU = {name: one.help for name, one in READINGS.items() if name != "clock_reasons"} | DERIVED
_OF_AN_INSTANCE = {name: READINGS[name].help for name in MIG_READINGS}
_INFO = "model", "minor", "pci_bus_id"
_WINDOWS = {
    "utilization_ratio": ("gpumond_gpu_utilization_window_ratio", "Utilization"),
    "power_watts": ("gpumond_gpu_power_window_watts", "Power draw"),
}
_LINK = *GPU, "link"
_PAYLOAD = {"transmit_bytes_total": "Payload sent", "receive_bytes_total": "Payload received"}
_RAW = {
    "transmit_raw_bytes_total": "Payload and protocol overhead sent",
    "receive_raw_bytes_total": "Payload and protocol overhead received",
}

Links = Sequence[tuple[tuple[str, ...], Link]]


def identity(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    info = [((*labels, *(text(getattr(gpu.card, n)) for n in _INFO)), 1) for labels, gpu in gpus]
    yield Family("gpumond_gpu_info", "What the GPU is, and where.", (*GPU, *_INFO), info)
    serials = [((*labels, gpu.card.serial), 1) for labels, gpu in gpus if gpu.card.serial]
    help = "The serial number of the GPU's board."
    yield Family("gpumond_gpu_serial_info", help, (*GPU, "serial"), serials)


def values(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    yield from table("gpumond_gpu_", _OF_A_GPU, GPU, [(labels, g.values) for labels, g in gpus])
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
    rows = [(labels, instance.values) for labels, instance in found]
    yield from table("gpumond_mig_", _OF_AN_INSTANCE, names, rows)


def links_by_gpu(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    states = [(labels, [link.state for link in gpu.links]) for labels, gpu in gpus]
    yield Family(
        "gpumond_gpu_nvlink_links",
        "Links that are up, asleep or down.",
        (*GPU, "state"),
        [
            ((*labels, state), found.count(state))
            for labels, found in states
            if any(found)
            for state in ("up", "asleep", "down")
        ],
    )
    totals = [(labels, gpu.link_totals) for labels, gpu in gpus]
    traffic = {name: f"{what}, over all links." for name, what in (_PAYLOAD | _RAW).items()}
    yield from table("gpumond_gpu_nvlink_", traffic, GPU, totals)
    yield Family(
        "gpumond_gpu_nvlink_errors_total",
        "Errors over all links.",
        (*GPU, "type"),
        [
            ((*labels, kind), count)
            for labels, counts in totals
            for kind, count in counts.items()
            if kind not in traffic
        ],
    )


def each_link(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    links = _links(gpus)
    up = [(labels, int(link.state != "down")) for labels, link in links if link.state]
    yield Family("gpumond_nvlink_up", "1 if the link is up or asleep.", _LINK, up)
    yield from _traffic(links, _PAYLOAD)


def link_detail(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
    links = _links(gpus)
    wiring = "version", "remote_type", "remote_bus_id", "remote_link"
    info = [((*labels, *(text(getattr(link, n)) for n in wiring)), 1) for labels, link in links]
    yield Family("gpumond_nvlink_info", "The link's version and far end.", (*_LINK, *wiring), info)
    speeds = [(labels, speed) for labels, link in links if (speed := link.speed_bytes_per_second)]
    yield Family(
        "gpumond_nvlink_speed_bytes_per_second", "Speed of the link, each way.", _LINK, speeds
    )
    yield from _traffic(links, _RAW)
    errors = [((*labels, kind), n) for labels, link in links for kind, n in link.errors.items()]
    yield Family("gpumond_nvlink_errors_total", "Errors on the link.", (*_LINK, "type"), errors)


def _links(gpus: Labelled) -> Links:
    return [((*labels, str(link.number)), link) for labels, gpu in gpus for link in gpu.links]


def _traffic(links: Links, counters: Mapping[str, str]) -> Iterator[Family]:
    helps = {name: f"{what} on the link." for name, what in counters.items()}
    return table("gpumond_nvlink_", helps, _LINK, [(labels, one.traffic) for labels, one in links])
