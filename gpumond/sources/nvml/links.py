"""Reads one GPU's NVLinks, from V100 to NVLink 5. Child only."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

from gpumond.model.gpu import Link
from gpumond.model.readings import KIB, Tier
from gpumond.sources.nvml.calls import Nvml
from gpumond.sources.nvml.plan import QueryPlan
from gpumond.sources.nvml.readings import Call, Field

_MAX_LINKS = 18  # on the drivers that cannot say
_NO_VALUE = 2**63
_STATES: dict[float, Literal["up", "asleep", "down"]] = {0: "down", 1: "up", 2: "asleep", 3: "up"}
_VERSIONS = dict(enumerate(("1.0", "2.0", "2.2", "3.0", "3.1", "4.0", "5.0", "6.0"), 1))
_REMOTE_TYPES = {0: "gpu", 1: "npu", 2: "switch"}
_CAPABILITIES = "peer_access", "system_memory", "peer_atomics", "system_atomics", "sli", "valid"

Queries = Mapping[str, Sequence[Call | Field]]  # without the link, which `_of_link` adds
LinkPlan = QueryPlan[tuple[int, str]]

_field, _call = partial(Field, Tier.HEALTH), partial(Call, Tier.HEALTH)
_LINK_COUNT, _COMMON_SPEED = _field(91), _field(90, 1e6)
_STATE: Queries = {"state": [_field(165), _call("NvLinkState")]}
_DETAILS: Queries = {
    "speed": [_field(164, 1e6), _COMMON_SPEED],
    "version": [_field(166), _call("NvLinkVersion")],
    "remote_link": [_field(146)],
}
_TRAFFIC = {
    "transmit_bytes_total": [_field(138, KIB), _field(202)],
    "receive_bytes_total": [_field(139, KIB), _field(204)],
    "transmit_raw_bytes_total": [_field(140, KIB)],
    "receive_raw_bytes_total": [_field(141, KIB)],
}
_ERROR_FIELDS = {
    "replay": [_field(161)],
    "recovery": [_field(162), _field(215)],
    "crc": [_field(163)],
    "failed_recovery": [_field(214)],
    "malformed": [_field(206)],
    "overrun": [_field(207)],
    "receive": [_field(208)],
    "remote_receive": [_field(209)],
    "general_receive": [_field(210)],
    "integrity": [_field(211)],
    "discard": [_field(212)],
    "effective": [_field(219)],
    "symbol": [_field(221)],
}
_RATE_FIELDS = {"effective_rate": [_field(220)], "symbol_rate": [_field(222)]}
_NO_ERRORS = 238  # DCGM takes a rate with this exponent or more for zero
_ERROR_COUNTERS = {
    name: [_call("NvLinkErrorCounter", (counter,))]
    for counter, name in enumerate(("replay", "recovery", "crc", "crc_data", "ecc"))
}


def _of_link(query: Call | Field, link: int) -> Call | Field:
    if isinstance(query, Call):
        return query._replace(args=(link, *query.args))
    return query if query is _COMMON_SPEED else query._replace(scope=link)


def _with_errors(link: Link, counts: dict[str, float]) -> Link:
    rates = {}
    for name in _RATE_FIELDS.keys() & counts.keys():
        mantissa, exponent = divmod(int(counts.pop(name)) & 0xFFF, 256)
        rates[name.removesuffix("_rate")] = mantissa / 10**exponent if exponent < _NO_ERRORS else 0
    return link._replace(errors=counts, bit_error_rates=rates)


class Links:
    def __init__(self, nvml: Nvml, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle
        counted, _ = QueryPlan(nvml, handle, {0: [_LINK_COUNT]}).read(Tier.HEALTH)
        count = int(counted.get(0, 0))
        self._numbers: Sequence[int] = range(count if 0 < count <= 256 else _MAX_LINKS)
        self._states = self._plan(_STATE)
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
            details = self._read(self._plan(_DETAILS))
            self._static |= {
                number: self._describe(number, details.get(number, {})) for number in live
            }
            self._replan()
        # One call serves all fields; the old counters take a call each.
        errors = self._read(self._error_fields) or self._read(self._error_counters)
        links = (self._static.get(n, Link(n))._replace(state=states.get(n)) for n in self._numbers)
        return tuple(_with_errors(link, errors.get(link.number, {})) for link in links)

    def _replan(self) -> None:
        self._traffic = self._plan(_TRAFFIC)
        self._error_fields = self._plan(_ERROR_FIELDS | _RATE_FIELDS)
        self._error_counters = self._plan(_ERROR_COUNTERS)

    def _plan(self, queries: Queries) -> LinkPlan:
        by_link = {
            (number, name): [_of_link(query, number) for query in choices]
            for number in self._numbers
            for name, choices in queries.items()
        }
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
