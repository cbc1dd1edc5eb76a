"""NVLink, by GPU and by link."""

from collections.abc import Iterator, Mapping, Sequence

from gpumond.export.family import GPU, Family, Labelled, text
from gpumond.model.gpu import Link
from gpumond.model.snapshot import Snapshot

_LINK = *GPU, "link"
_PAYLOAD = {"transmit_bytes_total": "Payload sent", "receive_bytes_total": "Payload received"}
_RAW = {
    "transmit_raw_bytes_total": "Payload and protocol overhead sent",
    "receive_raw_bytes_total": "Payload and protocol overhead received",
}

Links = Sequence[tuple[tuple[str, ...], Link]]


def by_gpu(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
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
    traffic = _PAYLOAD | _RAW
    for name, what in traffic.items():
        samples = [(labels, counts[name]) for labels, counts in totals if name in counts]
        yield Family(f"gpumond_gpu_nvlink_{name}", f"{what}, over all links.", GPU, samples)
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


def by_link(snapshot: Snapshot, gpus: Labelled) -> Iterator[Family]:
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
    for name, what in counters.items():
        samples = [(labels, link.traffic[name]) for labels, link in links if name in link.traffic]
        yield Family(f"gpumond_nvlink_{name}", f"{what} on the link.", _LINK, samples)
