"""The sections `web` and `metrics` of the configuration."""

import re
from dataclasses import dataclass
from pathlib import Path

from gpumond.export.web.addresses import Network, networks
from gpumond.model.settings import optional_path, setting, some_of, switch

GROUPS = "links", "nvlink", "clocks", "window", "mig", "accounting"

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%[!-Z_-~]+)?)\]|([A-Za-z0-9._-]*)):([0-9]{1,5})")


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
        "addresses and networks that see the names of users, accounts and processes without"
        " authenticating, such as Prometheus's",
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
        "leave user, account and process names, and the ranks of findings, out of all that is"
        " exported",
    )
