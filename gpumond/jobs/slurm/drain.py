"""Takes a node out of service."""

import re

from gpumond.jobs.slurm.config import SlurmConfig
from gpumond.jobs.slurm.controller import Controller, NoAnswer

MAX_REASON = 200

_STATE = re.compile(r"^   State=(\S+)", re.MULTILINE)


def drain(slurm: SlurmConfig, reason: str, seconds: float) -> str:
    """Returns the outcome as a sentence. It never resumes a node or replaces a reason."""
    controller = Controller(timeout=seconds / 2)
    try:
        shown = controller.run(slurm, "scontrol", "show", "node", slurm.node)
        if len(states := _STATE.findall(shown)) != 1:
            return f"not drained: Slurm has no single node named {slurm.node}"
        if re.search("DRAIN|DOWN|FAIL", states[0]) or "\n   Reason=" in shown:
            return f"{slurm.node} is left as it is: it has a reason or is out of service already"
        text = reason.replace('"', "'")[:MAX_REASON]
        change = f"nodename={slurm.node}", "state=drain", f"reason={text}"
        controller.run(slurm, "scontrol", "update", *change)
    except NoAnswer as error:
        return f"not drained: {error}"
    return f"drained {slurm.node}"
