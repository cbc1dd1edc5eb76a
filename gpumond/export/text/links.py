"""A node's NVLinks for a terminal, in the manner of nvidia-smi nvlink."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gpumond.export.text.node import SIMULATED
from gpumond.wording.text import printable, size

Json = Mapping[str, Any]
View = Callable[[Json], list[str]]

NOT_SUPPORTED = "not supported"
NO_LANES = "NVML has no public per-lane counters; these are the CRC errors of whole links."


def describe(status: Json, views: Sequence[View], number: int | None) -> Iterator[str]:
    if status["source"] == "demo":
        yield SIMULATED
    if crc in views:
        yield NO_LANES
    for gpu in status["gpus"]:
        yield printable(f"GPU {gpu['index']}: {gpu['model'] or '?'} (UUID: {gpu['uuid'] or '?'})")
        if not gpu["links"]:
            yield "\t No NVLink" if gpu["up"] else f"\t No readings: {gpu['fault'] or 'stale'}"
        for view in views:
            for link in gpu["links"]:
                if number in (None, link["number"]):
                    for line in view(link) or [NOT_SUPPORTED]:
                        yield f"\t Link {link['number']}: {printable(line)}"


def state(link: Json) -> list[str]:
    if link["state"] != "up":
        return [{"down": "<inactive>", "asleep": "<asleep>"}.get(link["state"], "unknown")]
    speed = link["speed_bytes_per_second"]
    return [f"{speed / 1e9:g} GB/s" if speed else "active"]


def rates(link: Json) -> list[str]:
    ways = [
        f"{label} {size(rate)}/s"
        for label, way in (("Tx", "transmit"), ("Rx", "receive"))
        if (rate := link["traffic"].get(f"{way}_bytes_per_second")) is not None
    ]
    return [", ".join([*state(link), *ways])]


def capabilities(link: Json) -> list[str]:
    return [f"{_words(name)}: {str(has).lower()}" for name, has in link["capabilities"].items()]


def bus_id(link: Json) -> list[str]:
    return [link["remote_bus_id"]] if link["remote_bus_id"] else []


def remote(link: Json) -> list[str]:
    if not (link["remote_bus_id"] or link["remote_type"]):
        return []
    far_link = "" if link["remote_link"] is None else f": Link {link['remote_link']}"
    kind = f" ({link['remote_type']})" if link["remote_type"] else ""
    return [f"Remote Device {link['remote_bus_id'] or 'unknown'}{far_link}{kind}"]


def errors(link: Json) -> list[str]:
    return [f"{_words(name)} Errors: {count:.0f}" for name, count in link["errors"].items()]


def crc(link: Json) -> list[str]:
    return [line for line in errors(link) if line.startswith("CRC")]


def payload(link: Json) -> list[str]:
    return _counters(link, "Data", "bytes_total")


def raw(link: Json) -> list[str]:
    return _counters(link, "Raw", "raw_bytes_total")


def _counters(link: Json, title: str, suffix: str) -> list[str]:
    return [
        f"{title} {label}: {int(count) // 1024} KiB"
        for label, way in (("Tx", "transmit"), ("Rx", "receive"))
        if (count := link["traffic"].get(f"{way}_{suffix}")) is not None
    ]


def _words(name: str) -> str:
    return " ".join(w.upper() if w in ("crc", "ecc", "sli") else w.title() for w in name.split("_"))
