"""`doctor` on who sees the names of users, accounts and processes."""

from collections.abc import Iterator
from contextlib import suppress

import structlog

from gpumond.daemon.access import Access
from gpumond.daemon.client import ask_daemon
from gpumond.daemon.config import Config
from gpumond.export.settings import client_address, networks, split_address
from gpumond.export.web.config import WebConfig
from gpumond.health.node_status import NodeStatus
from gpumond.model.checkup import Checkup
from gpumond.model.errors import UserError
from gpumond.model.snapshot import Json
from gpumond.wording import names


def examine_names(node: NodeStatus, config: Config) -> Iterator[Checkup]:
    """By the running daemon's settings, or else by those given to `doctor`."""
    try:
        if node.via == "driver":
            path = config.web.config_file
            authenticates = path is not None and WebConfig(path).policy().authenticates
            access = Access(lambda: config, structlog.get_logger())
            yield from _results(access.describe(authenticates))
        elif node.status and (answer := ask_daemon(str(config.state_dir or ""), "access")):
            yield from _results(answer)
    except UserError as error:
        fix = "Restart the daemon. One of version 0.2 or older gives names to every client."
        text = f"cannot tell who sees them: {error}"
        yield Checkup("limit", "names", text, fix if node.via == "daemon" else "")


def _results(access: Json) -> Iterator[Checkup]:
    if access["hide_users"]:
        yield Checkup("ok", "names", "metrics.hide-users keeps them out of all that is exported")
        return
    yield _on_the_network(access)
    if access["jobs_are_private"]:
        trusted = networks(" ".join(access["trusted_clients"]))
        if any(n.is_loopback or n.prefixlen == 0 for n in trusted):
            text = "web.trusted-clients has loopback, so local users see names that are private"
            yield Checkup("limit", "names", text, f"Take it out. {names.AUTHENTICATE}")
        elif access["authenticates"]:
            yield Checkup("ok", "names", f"{names.PRIVATE_JOBS}, unless they authenticate")
        else:
            yield Checkup("limit", "names", names.PRIVATE_JOBS, names.AUTHENTICATE)
        if access["textfile"]:
            yield Checkup("limit", "names", names.PRIVATE_TEXTFILE, names.AUTHENTICATE)
    elif access["textfile"]:
        text = "the textfile has them, and node_exporter gives it to whoever reaches its port"
        yield Checkup("limit", "names", text, "Guard that port, or set metrics.hide-users.")


def _on_the_network(access: Json) -> Checkup:
    trusted, refused = ", ".join(access["trusted_clients"]), ", ".join(access["untrusted_clients"])
    text = f"{names.UNTRUSTED} ({trusted or 'not set'})"
    if refused:
        return Checkup("limit", "names", f"hidden from {refused}: {text}", names.TRUST)
    if trusted or access["authenticates"] or _is_loopback(access["listen_address"]):
        return Checkup("ok", "names", text)
    return Checkup("limit", "names", f"hidden from every other host: {text}", names.TRUST)


def _is_loopback(listen_address: str) -> bool:
    host = split_address(listen_address)[0] if listen_address else "localhost"
    with suppress(ValueError):
        return client_address(host).is_loopback
    return host == "localhost"
