"""What each path answers."""

import functools
import gzip
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from gpumond.export.names import CACHED_VIEWS, View
from gpumond.export.web.messages import Request, Response, quality

TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
STATUS_SECONDS = 0.1  # however many pages are open, the JSON is built no more often than this

_STATIC = {
    "/": ("page.html", "text/html; charset=utf-8"),
    "/static/page.css": ("page.css", "text/css; charset=utf-8"),
    **{
        f"/static/{name}.js": (f"{name}.js", "text/javascript; charset=utf-8")
        for name in ("page", "chart", "dom", "findings", "gpu", "words")
    },
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Backend(Protocol):
    """The daemon, as the server sees it. No method may block."""

    def metrics(self, openmetrics: bool, view: View) -> bytes:
        """The same object until the readings change."""

    def status(self, view: View) -> dict[str, Any]: ...

    def alive(self) -> bool: ...

    def ready(self) -> bool: ...


class _Responses:
    """What was last sent to the clients of one view."""

    def __init__(self, backend: Backend, view: View) -> None:
        self._backend, self._view = backend, view
        self._status, self._status_time = b"", -math.inf
        self._gzipped: dict[str, tuple[bytes, bytes]] = {}  # plain and gzipped, by content type

    def metrics(self, request: Request) -> Response:
        accept = request.headers.get("accept", "")
        weight = quality(accept, "application/openmetrics-text")
        openmetrics = weight > 0 and weight >= quality(accept, "text/plain")
        body = self._backend.metrics(openmetrics, self._view)
        return self._encoded(request, body, OPENMETRICS if openmetrics else TEXT)

    def status(self, request: Request) -> Response:
        if time.monotonic() - self._status_time > STATUS_SECONDS:
            status = self._backend.status(self._view)
            self._status = json.dumps(status, separators=(",", ":")).encode()
            self._status_time = time.monotonic()
        return self._encoded(request, self._status, "application/json")

    def _encoded(self, request: Request, body: bytes, content_type: str) -> Response:
        headers = {"Cache-Control": "no-store"}
        if quality(request.headers.get("accept-encoding", ""), "gzip"):
            cached = self._gzipped.get(content_type)
            if cached is None or cached[0] is not body:
                cached = self._gzipped[content_type] = body, gzip.compress(body, 1, mtime=0)
            body, headers["Content-Encoding"] = cached[1], "gzip"
        return Response(200, body, content_type, headers)


class Routes:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._responses = functools.lru_cache(CACHED_VIEWS)(functools.partial(_Responses, backend))

    def answer(self, request: Request, view: Callable[[], View]) -> Response:
        """`view` is called only for a route that has names."""
        if request.method not in ("GET", "HEAD"):
            return Response(405, b"gpumond only reads\n", headers={"Allow": "GET, HEAD"})
        match request.path:
            case "/metrics":
                return self._responses(view()).metrics(request)
            case "/api/v1/status":
                return self._responses(view()).status(request)
            case "/healthz" | "/health":  # the second is dcgm-exporter's
                return _probe(self._backend.alive(), b"the poll loop has stopped\n")
            case "/readyz":
                return _probe(self._backend.ready(), b"there are no fresh readings\n")
            case path if path in _STATIC:
                name, content_type = _STATIC[path]
                body = (Path(__file__).with_name("static") / name).read_bytes()
                return Response(200, body, content_type, _PAGE_HEADERS)
        return Response(404, b"try /, /metrics, /api/v1/status, /healthz or /readyz\n")


def _probe(ok: bool, message: bytes) -> Response:
    return Response(200, b"OK") if ok else Response(503, message)
