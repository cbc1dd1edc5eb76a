"""Pieces of PromQL, in which other people's text stays text."""

import json
import math
import re
from collections.abc import Iterable


def quote(value: str) -> str:
    """A string literal. JSON's escapes are among Go's."""
    return json.dumps(value.encode(errors="replace").decode(), ensure_ascii=False)


def any_of(values: Iterable[str]) -> str:
    """A literal for =~ that matches these values and no others."""
    return quote("|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", v) for v in sorted(values)))


def window(seconds: float) -> str:
    return f"[{max(math.ceil(seconds), 1)}s]"
