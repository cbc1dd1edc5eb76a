"""Labels, and pieces of PromQL in which other people's text stays text."""

import json
import math
import re
from collections.abc import Iterable


class Labels(dict[str, str]):
    """A site's relabeling may have changed or dropped any. As in PromQL, a missing one is empty."""

    def __missing__(self, name: str) -> str:
        return ""


def number(text: str) -> int | None:
    """A GPU's index, a rank or an XID, if it is written as gpumond writes them."""
    return int(text) if re.fullmatch("0|[1-9][0-9]{0,8}", text) else None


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
