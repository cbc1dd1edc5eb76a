"""Reads a server's answer, or says what is wrong with it."""

import re

import msgspec

from gpumond.model.errors import UserError

# What a server says of a query that would pass if it covered less time.
_LIMIT = re.compile(
    "too many samples|exceeded maximum resolution"  # Prometheus, and all that use its engine
    "|too many points|more than -search.max|number of matching (unique )?timeseries exceeds"
    "|not enough memory for processing"  # VictoriaMetrics
    r"|limit \d+ violated|exceeded (series|chunks|bytes|samples) limit|message larger than max"
    "|time range exceeds the limit|the query hit the"  # Thanos and Cortex
    "|the query exceeded the|err-mimir-max-(?!query-expression)"
)

Raw = tuple[float, str | float]  # a time, and a value as text, since msgspec does not read "+Inf"


class TooMuch(UserError):
    """The query passes one of the server's limits. A smaller one may not."""


class Result(msgspec.Struct):
    metric: dict[str, str]
    value: Raw | None = None
    values: list[Raw] = []


class _Data(msgspec.Struct):
    result: list[Result] | None


class _Body(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] | None = None
    partial: bool = msgspec.field(default=False, name="isPartial")


def read_answer(url: str, status: int, body: bytes) -> tuple[list[Result], list[str]]:
    """The results, and any warnings that they may be partial."""
    try:
        found = msgspec.json.decode(body, type=_Body, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise _unreadable(url, status, body) from None
    if found.status == "error":
        raise _refusal(url, found.error)
    if found.status != "success" or not found.data or status != 200:
        raise _unreadable(url, status, body)
    warnings = [note for note in found.warnings or () if not note.startswith("PromQL ")]
    # Where partial answers are allowed, Thanos only warns of a store's limit.
    if limit := next(filter(_LIMIT.search, warnings), None):
        raise _refusal(url, limit)
    warnings += ["some of its storage did not answer"] * found.partial
    return found.data.result or [], list(map(_short, warnings))


def _unreadable(url: str, status: int, body: bytes) -> UserError:
    head = body[:2000].decode(errors="replace").strip()
    if status >= 400 and _LIMIT.search(head):  # a query frontend refuses in plain text
        return _refusal(url, head)
    if status >= 500 or status == 429:
        return UserError(f"Prometheus at {url} is down or too busy (HTTP {status})")
    if status in (413, 414):
        return UserError(f"{url} refused a query for the length of its text (HTTP {status})")
    if status == 200 and (not head or head.startswith(("{", "["))):
        return UserError(f"{url} sent an answer that is cut short, or is not Prometheus's JSON")
    if status in (400, 422) and head and "HTTPS" not in head and not head.startswith("<"):
        return _refusal(url, head)
    hint = "it wants https" if "HTTPS" in head[:200] else "check its port and path prefix"
    return UserError(f"{url} does not answer as Prometheus does (HTTP {status}); {hint}")


def _refusal(url: str, reason: str) -> UserError:
    if _LIMIT.search(reason):
        return TooMuch(f"{url} refused a query for its size, even in parts: {_short(reason)}")
    return UserError(f"{url} refused a query: {_short(reason)}")


def _short(text: str) -> str:
    """Some servers give the cause first, and others last."""
    text = " ".join(text.split())
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"
