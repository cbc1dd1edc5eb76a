"""The sections `web` and `metrics` of the configuration, and the addresses that they name."""

import functools
import re
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_interface
from pathlib import Path

from gpumond.model.settings import optional_path, setting, some_of, switch

Network = IPv4Network | IPv6Network

_MAPPED = IPv6Network("::ffff:0:0/96")
GROUPS = "links", "nvlink", "clocks", "window", "mig", "accounting"

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%[!-Z_-~]+)?)\]|([A-Za-z0-9._-]*)):([0-9]{1,5})")


@functools.lru_cache(maxsize=16)
def client_address(text: str) -> IPv4Address | IPv6Address:
    """A socket that takes both families gives IPv4 clients as ::ffff:A.B.C.D."""
    address = ip_address(text)
    return IPv4Address(address.packed[-4:]) if address in _MAPPED else address


def networks(text: str) -> tuple[Network, ...]:
    return tuple(map(_network, text.replace(",", " ").split()))


def _network(entry: str) -> Network:
    try:
        interface = ip_interface(entry)
    except ValueError:
        raise ValueError(
            "expected IP addresses or networks, such as 192.0.2.7 or 2001:db8::/64, in place of"
            f" {entry[:80]!r}"
        ) from None
    network = interface.network
    if "%" in entry:  # it would match on every interface
        raise ValueError(f"expected {entry[:80]!r} without its zone")
    if interface.ip != network.network_address:
        raise ValueError(f"expected the address {interface.ip} or the network {network}")
    if network.network_address in _MAPPED:
        return IPv4Network((network.network_address.packed[-4:], network.prefixlen - 96))
    return network


def split_address(text: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text)
    if not match or int(match[3]) > 65535:
        raise ValueError("expected an address such as 127.0.0.1:9466, [::1]:9466 or :9466")
    return match[1] or match[2], int(match[3])


def _optional_address(text: str) -> str:
    if text:
        split_address(text)
    return text


@dataclass(frozen=True)
class WebSettings:
    listen_address: str = setting(
        "",
        _optional_address,
        "HOST:PORT to serve on; :PORT is every interface."
        " Without it, 127.0.0.1:9466, or inside a job a free loopback port",
    )
    config_file: Path | None = setting(
        "",
        optional_path,
        "a Prometheus web config (YAML) for TLS, client certificates and basic auth",
        name="config.file",
    )
    trusted_clients: tuple[Network, ...] = setting(
        "",
        networks,
        "addresses and networks that see the names of users, accounts, pods and processes without"
        " authenticating, such as Prometheus's",
    )
    open_probes: bool = setting(
        "false", switch, "answer /healthz and /readyz without a password, as a kubelet needs"
    )


@dataclass(frozen=True)
class MetricsSettings:
    drop: frozenset[str] = setting(
        "", some_of(*GROUPS), f"groups of metrics to leave out: {', '.join(GROUPS)}"
    )
    link_detail: bool = setting(
        "false", switch, "add each NVLink's speed, far end, raw bytes and errors"
    )
    hide_users: bool = setting(
        "false",
        switch,
        "leave the names of users, accounts, pods and processes, and the ranks of findings, out of"
        " all that is exported",
    )
