"""Requests, as h11 parses them, responses, and the policy that the web config sets for both."""

import functools
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import TYPE_CHECKING, NamedTuple

import h11

if TYPE_CHECKING:  # loaded only with a web config that uses them
    from gpumond.export.web.passwords import Passwords
    from gpumond.export.web.tls import Tls

MAX_HEAD_BYTES = 2**14

_PATH = re.compile(r"(?:https?://[^/]+)?(/[^?]*)")


class Request(NamedTuple):
    method: str
    path: str
    headers: Mapping[str, str]  # by lower-case name
    keep_alive: bool


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    headers: Mapping[str, str] = {}


class HttpError(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.response = Response(status, f"{reason}\n".encode())


@functools.lru_cache(maxsize=4)  # a scraper sends the same bytes every time
def parse_request(data: bytes) -> tuple[Request, bytes] | None:
    """The first request and the bytes after its head, or None if more must be read."""
    if not data:
        return None
    parser = h11.Connection(h11.SERVER)
    if head := data[:MAX_HEAD_BYTES].lstrip(b"\r\n"):
        parser.receive_data(head)
    try:
        event = parser.next_event()
    except h11.RemoteProtocolError as error:
        if str(error).startswith("Missing mandatory Host"):  # probes made with nc often lack it
            return parse_request(data.lstrip().replace(b"\n", b"\nHost:\n", 1))
        raise HttpError(400, "this is not a valid HTTP/1 request") from None
    if not isinstance(event, h11.Request):
        if len(data) >= MAX_HEAD_BYTES:
            raise HttpError(431, f"a request may be {MAX_HEAD_BYTES} bytes at most")
        return None
    if event.http_version not in (b"1.0", b"1.1") or not (m := _PATH.match(event.target.decode())):
        raise HttpError(400, "this is not a valid HTTP/1 request")
    headers: dict[str, str] = {}
    for raw_name, raw_value in event.headers.raw_items():
        name, value = raw_name.decode().lower(), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]},{value}" if name in headers else value
    # A body is never read, so nothing after one may be taken for a request.
    has_body = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
    closing = event.http_version == b"1.0" or "close" in headers.get("connection", "").lower()
    request = Request(event.method.decode(), m[1], headers, keep_alive=not (has_body or closing))
    return request, parser.trailing_data[0] + data[MAX_HEAD_BYTES:]


def response_head(response: Response, headers: Mapping[str, str]) -> bytes:
    own = {"Content-Type": response.content_type, "Content-Length": len(response.body)}
    status = f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}"
    fields = (f"{name}: {value}" for name, value in {**own, **response.headers, **headers}.items())
    return "\r\n".join([status, *fields, "", ""]).encode()


@functools.lru_cache(maxsize=16)
def quality(header: str, wanted: str) -> float:
    """How much an Accept or Accept-Encoding header asks for `wanted` by name, from 0 to 1."""
    best = 0.0
    for item in header.lower().replace(" ", "").split(","):
        name, *parameters = item.split(";")
        if name == wanted:
            weight = next((p[2:] for p in parameters if p.startswith("q=")), "1")
            if re.fullmatch(r"0(\.[0-9]*)?|1(\.0*)?", weight):
                best = max(best, float(weight))
    return best


class Policy(NamedTuple):
    tls: "Tls | None" = None
    passwords: "Passwords | None" = None
    headers: Mapping[str, str] = {}

    @property
    def authenticates(self) -> bool:
        return bool(self.passwords or (self.tls and self.tls.verifies_clients))
