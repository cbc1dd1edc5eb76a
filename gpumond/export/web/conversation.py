"""One connection, from its handshake to its last answer."""

import socket
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, TypeVar

from gpumond.export.web.loop import READ, SLEEP, WRITE, Client, Steps, Wait
from gpumond.export.web.messages import (
    END_OF_HEAD,
    MAX_HEAD_BYTES,
    BadRequest,
    Request,
    Response,
    parse_request,
    response_head,
)
from gpumond.export.web.policy import Policy
from gpumond.export.web.routes import Routes

if TYPE_CHECKING:
    from gpumond.export.web.tls import Tls

T = TypeVar("T")

REQUEST_SECONDS = 10.0  # for a whole request to arrive, and again for its answer to leave
KEEP_ALIVE_SECONDS = 310.0  # outlasts the longest scrape interval that makes sense
REFUSAL_SECONDS = 0.25
_CHECK_POLL_SECONDS = 0.05
_CHUNK_BYTES = 2**14  # a whole TLS record, so that none stays half read where select is blind

_UNAUTHORIZED = Response(
    401, b"a password is needed\n", headers={"WWW-Authenticate": 'Basic realm="gpumond"'}
)


class Conversation:
    def __init__(self, client: Client, routes: Routes, policy: Callable[[], Policy]) -> None:
        self._client, self._routes, self._policy = client, routes, policy
        self._tls: Tls | None = None
        self._deadline = time.monotonic() + REQUEST_SECONDS
        self._unread = b""

    def steps(self) -> Steps:
        try:
            yield READ, self._deadline  # a silent client costs no TLS state
            try:
                yield from self._shake_hands()
                while (yield from self._exchange()):
                    yield from self._rest()
            except BadRequest as error:
                yield from self._send(error.response, {"Connection": "close"})
            yield from self._linger()
        except (OSError, EOFError):
            return
        except Exception:
            _log_failure()

    def _shake_hands(self) -> Steps:
        if tls := self._policy().tls:
            if self._client.sock.recv(1, socket.MSG_PEEK).isalpha():
                raise BadRequest(400, "this port speaks HTTPS")
            self._tls = tls
            self._client.sock = secured = tls.wrap(self._client.sock)
            yield from self._retry(READ, secured.do_handshake)
            if not tls.admits(secured):
                raise EOFError

    def _exchange(self) -> Generator[Wait, None, bool]:
        """Answers one request, and says whether another may follow."""
        request = yield from self._read_request()
        policy = self._policy()
        if policy.tls is not self._tls:
            return False  # the certificates have changed, so the client must show its own again
        if (yield from self._authorize(request, policy)):
            self._client.served = True
            response = self._answer(request)
        else:
            response = _UNAUTHORIZED
        headers = dict(policy.headers, **({} if request.keep_alive else {"Connection": "close"}))
        yield from self._send(response, headers, with_body=request.method != "HEAD")
        return request.keep_alive

    def _read_request(self) -> Generator[Wait, None, Request]:
        while not (end := END_OF_HEAD.search(self._unread, 0, MAX_HEAD_BYTES)):
            if len(self._unread) >= MAX_HEAD_BYTES:
                raise BadRequest(431, f"a request may be {MAX_HEAD_BYTES} bytes at most")
            if self._unread:
                yield READ, self._deadline
            self._unread += yield from self._receive()
        head, self._unread = self._unread[: end.start()], self._unread[end.end() :]
        return parse_request(head)

    def _authorize(self, request: Request, policy: Policy) -> Generator[Wait, None, bool]:
        if policy.passwords is None:
            return True
        if "authorization" not in request.headers:
            return False
        attempt = policy.passwords.attempt(request.headers["authorization"], self._client.host)
        try:
            while attempt.correct is None:
                if time.monotonic() > self._deadline:
                    raise BadRequest(503, "too many passwords wait to be checked")
                yield SLEEP, time.monotonic() + _CHECK_POLL_SECONDS
        finally:
            policy.passwords.withdraw(attempt)
        if not attempt.correct:
            yield SLEEP, time.monotonic() + REFUSAL_SECONDS
        return attempt.correct

    def _answer(self, request: Request) -> Response:
        try:
            return self._routes.answer(request)
        except Exception:
            _log_failure()
            return Response(500, b"gpumond failed; its log says why\n")

    def _send(self, response: Response, headers: dict[str, str], with_body: bool = True) -> Steps:
        self._deadline = time.monotonic() + REQUEST_SECONDS
        body = memoryview(response.body if with_body else b"")  # shared among slow readers
        first = response_head(response, headers) + body[:_CHUNK_BYTES]
        for data in memoryview(first), body[_CHUNK_BYTES:]:
            while data:
                data = data[(yield from self._retry(WRITE, self._client.sock.send, data)) :]

    def _rest(self) -> Steps:
        """Always yields, so that a client with many requests in the pipe takes turns."""
        if self._unread:
            yield WRITE, self._deadline
        else:
            yield READ, time.monotonic() + KEEP_ALIVE_SECONDS
        self._deadline = time.monotonic() + REQUEST_SECONDS

    def _linger(self) -> Steps:
        """Closing with input unread would reset the connection, and lose the answer."""
        if self._tls:
            self._tls.say_goodbye(self._client.sock)
        self._client.sock.shutdown(socket.SHUT_WR)
        for _ in range(64):
            yield READ, self._deadline
            yield from self._receive()

    def _receive(self) -> Generator[Wait, None, bytes]:
        if data := (yield from self._retry(READ, self._client.sock.recv, _CHUNK_BYTES)):
            return data
        raise EOFError

    def _retry(
        self, event: int, operation: Callable[..., T], *args: object
    ) -> Generator[Wait, None, T]:
        while True:
            try:
                return operation(*args)
            except BlockingIOError:
                awaited = event
            except OSError as error:
                if not (self._tls and (awaited := self._tls.awaited(error))):
                    raise
            yield awaited, self._deadline


def _log_failure() -> None:
    import structlog

    structlog.get_logger().exception("a request failed")
