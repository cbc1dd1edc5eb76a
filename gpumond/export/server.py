"""The HTTP server: its socket and its thread."""

import errno
import socket
import threading
from collections.abc import Callable
from pathlib import Path

from gpumond.export.settings import split_address
from gpumond.export.web.conversation import Conversation
from gpumond.export.web.loop import Loop
from gpumond.export.web.policy import Policy
from gpumond.export.web.routes import Backend, Routes
from gpumond.model.errors import UserError

_BACKLOG = 1024


class Server:
    def __init__(self, address: str, web_config: Path | None, backend: Backend) -> None:
        policy: Callable[[], Policy] = Policy
        if web_config:
            from gpumond.export.web.config import WebConfig

            policy = WebConfig(web_config).policy
        listener, routes = _listen(address), Routes(backend)
        self.address = _join_address(*listener.getsockname()[:2])
        self.url = f"{'https' if policy().tls else 'http'}://{self.address}"
        self._loop = Loop(listener, lambda client: Conversation(client, routes, policy).steps())
        self._thread = threading.Thread(target=self._loop.run, name="http", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._loop.stop()
        if self._thread.is_alive():
            self._thread.join(timeout=2)
        if not self._thread.is_alive():
            self._loop.close()


def _join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(address: str) -> socket.socket:
    try:
        host, port = split_address(address)
        host = host or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
        # As bytes, the name spares us the IDNA tables. Like Go, we take IPv4 where it has both.
        found = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)
        family, *_, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(
            place, family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except ValueError as error:
        raise UserError(f"cannot listen on {address}: {error}") from None
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        if error.errno == errno.EADDRINUSE:
            reason += "; stop what listens there, or choose another --web.listen-address"
        raise UserError(f"cannot listen on {address}: {reason}") from None
