"""Stacks in speedscope's file format, which the page's flame graphs are also drawn from."""

from collections.abc import Iterable
from typing import Any

from gpumond import __version__
from gpumond.analysis.stack_time.groups import TimeGroup
from gpumond.model.rank import Call
from gpumond.model.text import printable
from gpumond.wording.stack_time import group_name

SCHEMA = "https://www.speedscope.app/file-format-schema.json"
_UNREAD = (Call("(unread)", "", 0),)


def speedscope(groups: Iterable[tuple[str | None, TimeGroup]]) -> dict[str, Any]:
    """One profile for each group, which comes with its run's name where there are several."""
    numbers: dict[Call, int] = {}
    profiles = []
    for run, group in groups:
        stacks = sorted(((stack or _UNREAD)[::-1], s) for stack, s in group.stacks().items())
        profiles.append(
            {
                "type": "sampled",
                "name": printable(": ".join(filter(None, (run, group_name(group))))),
                "unit": "seconds",
                "startValue": 0,
                "endValue": group.seconds,
                "samples": [[numbers.setdefault(c, len(numbers)) for c in s] for s, _ in stacks],
                "weights": [seconds for _, seconds in stacks],
            }
        )
    frames = [{"name": printable(c[0]), "file": printable(c[1]), "line": c[2]} for c in numbers]
    exporter, shared = f"gpumond {__version__}", {"frames": frames}
    return {"$schema": SCHEMA, "exporter": exporter, "shared": shared, "profiles": profiles}
