"""Clients' addresses, and the networks of `web.trusted-clients`."""

import functools
from ipaddress import (
    IPv4Address,
    IPv4Network,
    IPv6Address,
    IPv6Network,
    ip_address,
    ip_interface,
)

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

_MAPPED = IPv6Network("::ffff:0:0/96")


@functools.lru_cache(maxsize=16)
def client_address(text: str) -> Address:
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
