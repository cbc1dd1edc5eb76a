from typing import Literal, NamedTuple


class Note(NamedTuple):
    """One thing that `doctor` has to say. A limit costs something; a failure costs the readings."""

    level: Literal["ok", "limit", "FAIL"]
    topic: str
    text: str
    fix: str = ""
