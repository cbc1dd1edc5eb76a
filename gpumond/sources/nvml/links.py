"""Reads one GPU's NVLinks, from V100 to NVLink 5. Child only."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from gpumond.model.gpu import Link
from gpumond.model.readings import KIB, Tier
from gpumond.sources.nvml.calls import Nvml
from gpumond.sources.nvml.plan import QueryPlan
from gpumond.sources.nvml.readings import Call, Field, Query

_LINK_COUNT_FIELD = 91
_MAX_LINKS = 18  # on the drivers that cannot say
_NO_VALUE = 2**63
_STATES: dict[float, Literal["up", "asleep", "down"]] = {0: "down", 1: "up", 2: "asleep", 3: "up"}
_VERSIONS = dict(enumerate(("1.0", "2.0", "2.2", "3.0", "3.1", "4.0", "5.0", "6.0"), 1))
_REMOTE_TYPES = {0: "gpu", 1: "npu", 2: "switch"}
_CAPABILITIES = "peer_access", "system_memory", "peer_atomics", "system_atomics", "sli", "valid"
_ERROR_FIELDS = {
    "replay": (161,),
    "recovery": (162, 215),
    "crc": (163,),
    "failed_recovery": (214,),
    "malformed": (206,),
    "overrun": (207,),
    "receive": (208,),
    "integrity": (211,),
    "discard": (212,),
    "effective": (219,),
    "symbol": (221,),
}
_ERROR_COUNTERS = "replay", "recovery", "crc", "crc_data", "ecc"

Queries = Mapping[str, Sequence[Query]]
LinkPlan = QueryPlan[tuple[int, str]]


def _field(id: int, link: int, scale: float = 1) -> Field:
    return Field(Tier.HEALTH, id, scale, link)


def _state(link: int) -> Queries:
    return {"state": (_field(165, link), Call(Tier.HEALTH, "NvLinkState", (link,)))}


def _details(link: int) -> Queries:
    return {
        "speed": (_field(164, link, 1e6), _field(90, 0, 1e6)),
        "version": (_field(166, link), Call(Tier.HEALTH, "NvLinkVersion", (link,))),
        "remote_link": (_field(146, link),),
    }


def _traffic(link: int) -> Queries:
    return {
        "transmit_bytes_total": (_field(138, link, KIB), _field(202, link)),
        "receive_bytes_total": (_field(139, link, KIB), _field(204, link)),
        "transmit_raw_bytes_total": (_field(140, link, KIB),),
        "receive_raw_bytes_total": (_field(141, link, KIB),),
    }


def _error_fields(link: int) -> Queries:
    return {name: [_field(id, link) for id in ids] for name, ids in _ERROR_FIELDS.items()}


def _error_counters(link: int) -> Queries:
    return {
        name: (Call(Tier.HEALTH, "NvLinkErrorCounter", (link, counter)),)
        for counter, name in enumerate(_ERROR_COUNTERS)
    }


class Links:
    def __init__(self, nvml: Nvml, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle
        counted, _ = QueryPlan(nvml, handle, {0: (_field(_LINK_COUNT_FIELD, 0),)}).read(Tier.HEALTH)
        count = int(counted.get(0, 0))
        self._numbers: Sequence[int] = range(count if 0 < count <= 256 else _MAX_LINKS)
        self._states = self._plan(_state)
        self._numbers = sorted(self._read(self._states))
        self._static: dict[int, Link] = {}
        self._replan()

    def traffic(self) -> tuple[Link, ...]:
        return tuple(Link(n, traffic=counts) for n, counts in self._read(self._traffic).items())

    def health(self) -> tuple[Link, ...]:
        states = {n: _STATES.get(found["state"]) for n, found in self._read(self._states).items()}
        live = [number for number in self._numbers if states.get(number) != "down"]
        if not self._static.keys() >= set(live):
            # A link that was down may have refused what it now supports.
            details = self._read(self._plan(_details))
            self._static |= {
                number: self._describe(number, details.get(number, {})) for number in live
            }
            self._replan()
        # One call serves all fields; the old counters take a call each.
        errors = self._read(self._error_fields) or self._read(self._error_counters)
        return tuple(
            self._static.get(n, Link(n))._replace(state=states.get(n), errors=errors.get(n, {}))
            for n in self._numbers
        )

    def _replan(self) -> None:
        self._traffic = self._plan(_traffic)
        self._error_fields = self._plan(_error_fields)
        self._error_counters = self._plan(_error_counters)

    def _plan(self, queries: Callable[[int], Queries]) -> LinkPlan:
        by_link = {(n, name): q for n in self._numbers for name, q in queries(n).items()}
        return QueryPlan(self._nvml, self._handle, by_link)

    @staticmethod
    def _read(plan: LinkPlan) -> dict[int, dict[str, float]]:
        by_link: dict[int, dict[str, float]] = {}
        for (number, name), value in plan.read(Tier.HEALTH)[0].items():
            if 0 <= value < _NO_VALUE:
                by_link.setdefault(number, {})[name] = value
        return by_link

    def _describe(self, number: int, details: Mapping[str, float]) -> Link:
        nvml, link = self._nvml, (self._handle, number)
        bus_id = nvml.bus_id("NvLinkRemotePciInfo", *link)
        capabilities = {
            name: nvml.get("NvLinkCapability", *link, capability)
            for capability, name in enumerate(_CAPABILITIES)
        }
        return Link(
            number,
            speed_bytes_per_second=details.get("speed") or None,
            version=_VERSIONS.get(int(details.get("version", 0))),
            remote_type=_REMOTE_TYPES.get(nvml.get("NvLinkRemoteDeviceType", *link)),
            remote_bus_id=None if (bus_id or "").upper().startswith("FFFFFFFF:") else bus_id,
            remote_link=int(details["remote_link"]) if "remote_link" in details else None,
            capabilities={name: bool(has) for name, has in capabilities.items() if has is not None},
        )
