"""A node's NVLinks for a terminal, in the manner of nvidia-smi nvlink."""

from collections.abc import Callable, Iterator, Sequence

from gpumond.export.status_schema import NvlinkJson, StatusJson
from gpumond.export.text.node import SIMULATED
from gpumond.model.text import printable, size

View = Callable[[NvlinkJson], list[str]]

_NOT_UP = {"down": "<inactive>", "asleep": "<asleep>", None: "unknown"}
NOT_SUPPORTED = "not supported"
NO_LANES = "NVML has no public per-lane counters; these are the CRC errors of whole links."


def describe(status: StatusJson, views: Sequence[View], number: int | None) -> Iterator[str]:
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


def state(link: NvlinkJson) -> list[str]:
    if link["state"] != "up":
        return [_NOT_UP[link["state"]]]
    speed = link["speed_bytes_per_second"]
    return [f"{speed / 1e9:g} GB/s" if speed else "active"]


def rates(link: NvlinkJson) -> list[str]:
    ways = [f"{way} {size(rate)}/s" for way, rate in _both_ways(link, "bytes_per_second")]
    return [", ".join([*state(link), *ways])]


def capabilities(link: NvlinkJson) -> list[str]:
    return [f"{_words(name)}: {str(has).lower()}" for name, has in link["capabilities"].items()]


def bus_id(link: NvlinkJson) -> list[str]:
    return [link["remote_bus_id"]] if link["remote_bus_id"] else []


def remote(link: NvlinkJson) -> list[str]:
    if not (link["remote_bus_id"] or link["remote_type"]):
        return []
    far_link = "" if link["remote_link"] is None else f": Link {link['remote_link']}"
    kind = f" ({link['remote_type']})" if link["remote_type"] else ""
    return [f"Remote Device {link['remote_bus_id'] or 'unknown'}{far_link}{kind}"]


def errors(link: NvlinkJson, prefix: str = "") -> list[str]:
    counts = link["errors"].items()
    return [f"{_words(name)} Errors: {n:.0f}" for name, n in counts if name.startswith(prefix)]


def crc(link: NvlinkJson) -> list[str]:
    return errors(link, "crc")


def payload(link: NvlinkJson) -> list[str]:
    return [f"Data {way}: {int(n) // 1024} KiB" for way, n in _both_ways(link, "bytes_total")]


def raw(link: NvlinkJson) -> list[str]:
    return [f"Raw {way}: {int(n) // 1024} KiB" for way, n in _both_ways(link, "raw_bytes_total")]


def _both_ways(link: NvlinkJson, suffix: str) -> list[tuple[str, float]]:
    names = {"Tx": f"transmit_{suffix}", "Rx": f"receive_{suffix}"}
    return [(way, link["traffic"][name]) for way, name in names.items() if name in link["traffic"]]


def _words(name: str) -> str:
    return " ".join(w.upper() if w in ("crc", "ecc", "sli") else w.title() for w in name.split("_"))
