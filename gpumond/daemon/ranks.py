"""Which processes are sampled as ranks, and how often."""

from gpumond.model.finding import HELD_UP, SPINS, Verdict
from gpumond.model.snapshot import Frame

HELD_UP_SECONDS = 0.9  # with every poll, but about once a second at most
SHARED_WAIT_SECONDS = 10.0  # all ranks here wait, which can last for the whole job
QUIET_SECONDS = 60.0  # enough to name the ranks of any other finding, which can last for days
_MAY_BE_HELD_UP = *SPINS, "spin_or_work", "stall_or_cap"


def gpus_by_pid(frame: Frame) -> dict[int, tuple[str, ...]]:
    """Of users' processes. A pid that /proc does not show has no owner, and is left out."""
    keys: dict[int, tuple[str, ...]] = {}
    for gpu in frame.gpus:
        for pid in dict.fromkeys(process.pid for process in gpu.processes or ()):
            if (owner := frame.allocation.owners.get(pid)) and not owner.infrastructure:
                keys[pid] = *keys.get(pid, ()), gpu.card.key
    return keys


def seconds_between_samples(verdict: Verdict) -> float:
    """Sampling starts at the first sign of waiting, so that a finding has its cause when raised."""
    alike = {card.key for one in verdict.findings if one.kind == "waiting" for card in one.gpus}
    held_up = (
        any(state == "waiting" and key not in alike for key, state in verdict.states.items())
        or any(one.kind in HELD_UP and one.kind != "waiting" for one in verdict.findings)
        or any(one.reason in _MAY_BE_HELD_UP for one in verdict.unchecked)
    )
    return HELD_UP_SECONDS if held_up else SHARED_WAIT_SECONDS if alike else QUIET_SECONDS
