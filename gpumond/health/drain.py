"""Drains this node. Nothing here can resume one or replace a reason."""

import re

from gpumond.jobs.slurm.config import SlurmConfig
from gpumond.jobs.slurm.controller import Controller, NoAnswer
from gpumond.wording.text import printable

MAX_REASON = 200

_STATE = re.compile(r"^   State=(\S+)", re.MULTILINE)


def drain(site: SlurmConfig, reason: str, seconds: float) -> str:
    """Says what came of it."""
    controller = Controller(timeout=seconds / 2)
    try:
        shown = controller.run(site, "scontrol", "show", "node", site.node)
        if len(states := _STATE.findall(shown)) != 1:
            return f"not drained: Slurm has no single node named {site.node}"
        if re.search("DRAIN|DOWN|FAIL", states[0]) or "\n   Reason=" in shown:
            return f"{site.node} is left as it is: it has a reason or is out of service already"
        text = f"gpumond: {printable(reason)}".replace('"', "'")[:MAX_REASON]
        change = f"nodename={site.node}", "state=drain", f"reason={text}"
        controller.run(site, "scontrol", "update", *change)
    except NoAnswer as error:
        return f"not drained: {error}"
    return f"drained {site.node}"
