"""Pieces of PromQL, in which other people's text stays text."""

import json
import math
import re
from collections.abc import Iterable


def quote(value: str) -> str:
    """A string literal. JSON's escapes are among Go's."""
    return json.dumps(_valid(value), ensure_ascii=False)


def any_of(values: Iterable[str]) -> str:
    """A literal for =~ that matches these values and no others."""
    texts = map(_valid, sorted(values))
    return quote("|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text) for text in texts))


def _valid(value: str) -> str:
    return value.encode(errors="replace").decode()


def window(seconds: float) -> str:
    return f"[{max(math.ceil(seconds), 1)}s]"
