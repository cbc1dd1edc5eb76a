from typing import Literal, NamedTuple


class Checkup(NamedTuple):
    """One line of `doctor`. A `limit` disables a feature; a `FAIL` loses readings or findings."""

    level: Literal["ok", "limit", "FAIL"]
    topic: str
    text: str
    fix: str = ""
