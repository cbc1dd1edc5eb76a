"""What each path answers."""

import functools
import gzip
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from gpumond.export.names import CACHED_VIEWS, View
from gpumond.export.web.messages import Request, Response, quality

TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
PROBES = "/healthz", "/health", "/readyz"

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
    """The daemon, as the server sees it. No method may block.

    A body is the same object until the readings change.
    """

    def metrics(self, openmetrics: bool, view: View) -> bytes: ...
    def http_status(self, view: View) -> bytes: ...
    def alive(self) -> bool: ...
    def ready(self) -> bool: ...


class Routes:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # For each view, the last plain and gzipped body of each content type.
        self._gzipped: Callable[[View], dict[str, tuple[bytes, bytes]]]
        self._gzipped = functools.lru_cache(CACHED_VIEWS)(lambda view: {})

    def answer(self, request: Request, view_of: Callable[[], View]) -> Response:
        """`view_of` is called only for a route that has names."""
        if request.method not in ("GET", "HEAD"):
            return Response(405, b"gpumond only reads\n", headers={"Allow": "GET, HEAD"})
        match request.path:
            case "/metrics":
                accept = request.headers.get("accept", "")
                weight = quality(accept, "application/openmetrics-text")
                openmetrics = weight > 0 and weight >= quality(accept, "text/plain")
                body = self._backend.metrics(openmetrics, view := view_of())
                return self._encoded(request, view, body, OPENMETRICS if openmetrics else TEXT)
            case "/api/v1/status":
                body = self._backend.http_status(view := view_of())
                return self._encoded(request, view, body, "application/json")
            case "/healthz" | "/health":  # the second is dcgm-exporter's
                return _probe(self._backend.alive(), b"the poll loop has stopped\n")
            case "/readyz":
                return _probe(self._backend.ready(), b"there are no fresh readings\n")
            case path if path in _STATIC:
                name, content_type = _STATIC[path]
                body = (Path(__file__).with_name("static") / name).read_bytes()
                return Response(200, body, content_type, _PAGE_HEADERS)
        return Response(404, b"try /, /metrics, /api/v1/status, /healthz or /readyz\n")

    def _encoded(self, request: Request, view: View, body: bytes, content_type: str) -> Response:
        headers = {"Cache-Control": "no-store"}
        if quality(request.headers.get("accept-encoding", ""), "gzip"):
            cache = self._gzipped(view)
            if content_type not in cache or cache[content_type][0] is not body:
                cache[content_type] = body, gzip.compress(body, 1, mtime=0)
            body, headers["Content-Encoding"] = cache[content_type][1], "gzip"
        return Response(200, body, content_type, headers)


def _probe(ok: bool, message: bytes) -> Response:
    return Response(200, b"OK") if ok else Response(503, message)
