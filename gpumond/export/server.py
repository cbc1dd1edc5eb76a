"""The HTTP server: TLS handshake, authentication and keep-alive."""

import asyncio
import contextlib
import errno
import socket
import ssl
from collections.abc import Callable, Mapping
from pathlib import Path

import structlog

from gpumond.export.names import NO_NAMES, View
from gpumond.export.settings import split_address
from gpumond.export.web.listener import Connection, Listener
from gpumond.export.web.messages import (
    HttpError,
    Policy,
    Request,
    Response,
    parse_request,
    response_head,
)
from gpumond.export.web.routes import PROBES, Backend, Routes
from gpumond.model.errors import UserError

REQUEST_SECONDS = 10.0  # for a whole request to arrive, and again for its response to leave
KEEP_ALIVE_SECONDS = 310.0  # outlasts the longest scrape interval that makes sense
REFUSAL_SECONDS = 0.25  # slows down password guessing
_FIRST_WRITE_BYTES = 2**14  # of the body go out with the head; the rest is never copied

_CLOSE = {"Connection": "close"}
_UNAUTHORIZED = Response(
    401, b"a password is needed\n", headers={"WWW-Authenticate": 'Basic realm="gpumond"'}
)


class Server:
    def __init__(
        self,
        address: str,
        web_config: Path | None,
        backend: Backend,
        view_of: Callable[[socket.socket, str, bool], View] = lambda *_: NO_NAMES,
        open_probes: bool = False,
    ) -> None:
        """`view_of` takes a client's socket, its address, and whether it has authenticated."""
        self._view_of, self._open_paths = view_of, PROBES if open_probes else ()
        self._policy: Callable[[], Policy] = Policy
        if web_config:
            from gpumond.export.web.config import WebConfig

            self._policy = WebConfig(web_config).policy
        sock, self._routes = _bind(address), Routes(backend)
        host, port = sock.getsockname()[:2]
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._last_policy = self._policy()
        self.url = f"{'https' if self._last_policy.tls else 'http'}://{self.address}"
        self._listener = Listener(sock, self._handle)
        self.start, self.close = self._listener.start, self._listener.close

    def authenticates(self) -> bool:
        """As of the last request, since only the server's thread may reload the web config."""
        return self._last_policy.authenticates

    async def _handle(self, connection: Connection) -> None:
        connection.set_timeout(REQUEST_SECONDS)
        try:
            await self._serve_requests(connection)
        except HttpError as error:
            await _send(connection, error.response, _CLOSE)
        if isinstance(connection.sock, ssl.SSLSocket):
            with contextlib.suppress(ssl.SSLError):  # sends close_notify, and awaits none
                connection.sock.unwrap()
        connection.sock.shutdown(socket.SHUT_WR)
        for _ in range(64):  # closing with input unread would reset it, and lose the response
            await connection.wait()
            await connection.receive()

    async def _serve_requests(self, connection: Connection) -> None:
        first = (await connection.receive(socket.MSG_PEEK))[:1]  # no TLS state for a silent client
        certified = False
        if tls := self._policy().tls:
            if first.isalpha():
                raise HttpError(400, "this port speaks HTTPS")
            certified = await tls.handshake(connection)
        unread = b""
        while True:
            while not (parsed := parse_request(unread)):
                if unread:
                    await connection.wait()
                unread += await connection.receive()
            (request, unread), policy = parsed, self._policy()
            self._last_policy = policy
            if policy.tls is not tls:
                return  # the certificates have changed, so the client must present its own again
            response = await self._respond(connection, request, policy, certified)
            headers = {**policy.headers, **({} if request.keep_alive else _CLOSE)}
            await _send(connection, response, headers, with_body=request.method != "HEAD")
            if not request.keep_alive:
                return
            if unread:
                await connection.wait(write=True)  # pipelined requests take turns with others
            else:
                connection.set_timeout(KEEP_ALIVE_SECONDS)
                await connection.wait()
            connection.set_timeout(REQUEST_SECONDS)

    async def _respond(
        self, connection: Connection, request: Request, policy: Policy, certified: bool
    ) -> Response:
        if policy.passwords:
            if request.path in self._open_paths:  # and the connection stays an unauthorized one
                return self._routes.answer(request, lambda: NO_NAMES)
            if not (credentials := request.headers.get("authorization")):
                return _UNAUTHORIZED
            connection.set_timeout(2 * REQUEST_SECONDS)  # the check times out first, with a 503
            if not await policy.passwords.verify(credentials, connection.peer, REQUEST_SECONDS):
                await asyncio.sleep(REFUSAL_SECONDS)
                return _UNAUTHORIZED
        self._listener.mark_served(connection)
        client = connection.sock, connection.peer, certified or policy.passwords is not None
        try:
            return self._routes.answer(request, lambda: self._view_of(*client))
        except Exception:
            structlog.get_logger().exception("a request failed")
            return Response(500, b"gpumond failed; its log says why\n")


async def _send(
    connection: Connection, response: Response, headers: Mapping[str, str], with_body: bool = True
) -> None:
    connection.set_timeout(REQUEST_SECONDS)
    body = memoryview(response.body if with_body else b"")
    await connection.send(response_head(response, headers) + body[:_FIRST_WRITE_BYTES])
    await connection.send(body[_FIRST_WRITE_BYTES:])


def _bind(address: str) -> socket.socket:
    try:
        host, port = split_address(address)
        host = host or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
        # As bytes, the name spares us the IDNA tables. Like Go, we take IPv4 where it has both.
        found = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)
        family, *_, sockaddr = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        sock = socket.create_server(sockaddr, family=family, dualstack_ipv6=host == "::")
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        return sock
    except ValueError as error:
        raise UserError(f"cannot listen on {address}: {error}") from None
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        if error.errno == errno.EADDRINUSE:
            reason += "; stop what listens there, or choose another --web.listen-address"
        raise UserError(f"cannot listen on {address}: {reason}") from None
