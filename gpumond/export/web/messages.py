"""As much of HTTP/1.1 as a server needs that only reads."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

MAX_HEAD_BYTES = 2**14
END_OF_HEAD = re.compile(rb"\n\r?\n")

_REQUEST_LINE = re.compile(r"([A-Z]+) (?:https?://[^/ ]+)?(/[^ ?]*)[^ ]* HTTP/1\.([01])")
_REASONS = {
    200: "OK",
    400: "Bad Request",
    401: "Unauthorized",
    404: "Not Found",
    405: "Method Not Allowed",
    431: "Request Header Fields Too Large",
    500: "Internal Server Error",
    503: "Service Unavailable",
}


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


class BadRequest(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.response = Response(status, f"{reason}\n".encode())


def parse_request(head: bytes) -> Request:
    first, *lines = head.decode("latin-1").strip().split("\n")
    if not (match := _REQUEST_LINE.fullmatch(first.rstrip("\r"))):
        raise BadRequest(400, "this is not an HTTP/1 request")
    headers: dict[str, str] = {}
    for line in lines:
        name, colon, value = line.partition(":")
        if not colon or name.split() != [name]:
            raise BadRequest(400, "a header is malformed")
        name, value = name.lower(), value.strip()
        headers[name] = f"{headers[name]},{value}" if name in headers else value
    # A body is never read, so nothing after one may be taken for a request.
    has_body = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
    closing = match[3] == "0" or "close" in headers.get("connection", "").lower()
    return Request(match[1], match[2], headers, keep_alive=not (has_body or closing))


def response_head(response: Response, headers: Mapping[str, str]) -> bytes:
    fields = {
        "Content-Type": response.content_type,
        "Content-Length": len(response.body),
        **response.headers,
        **headers,
    }
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {response.status} {_REASONS[response.status]}\r\n{lines}\r\n".encode()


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
