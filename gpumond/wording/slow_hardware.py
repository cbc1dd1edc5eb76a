"""The words of the advice on slow hardware."""

from gpumond.analysis.advice.slow_hardware import SlowGpus
from gpumond.analysis.run.names import name_gpus
from gpumond.analysis.run.summary import Summary
from gpumond.model.text import span
from gpumond.wording.advice import SLOWDOWNS, WORDING


def words(slow: SlowGpus, summary: Summary) -> tuple[str, str, str]:
    """The title, the evidence and the action."""
    with_nodes, one = len(summary.origins) > 1, len(slow.gpus) == 1
    names, state = name_gpus(slow.refs, with_nodes), SLOWDOWNS.get(slow.cause, "slowed down")
    verdict, action = WORDING["slow_hardware"]
    title = f"{names} {'is' if one else 'are'} {state}"
    evidence = f"For {span(slow.seconds)}, {names} {'was' if one else 'were'} {state}"
    evidence += f": {readings}." if (readings := _readings(slow)) else "."
    if slow.waited:
        peers = name_gpus((gpu.ref for gpu in slow.peers), with_nodes)
        title += f", and the rest wait about {slow.waited:.0%} of the time"
        evidence += f" Meanwhile, {peers} waited about {slow.waited:.0%} of the time."
    elif slow.most_lost:
        title += f", which costs up to {slow.most_lost:.0%} of the speed"
        evidence += " The readings do not show how much of that the job loses."
    return f"{title}. {verdict}", evidence, action


def _readings(slow: SlowGpus) -> str:
    if not slow.readings:
        return ""
    clock, peers, celsius, _, limit, full_limit, earlier = slow.readings
    facts = []
    if limit and slow.cause == "lowered_cap":
        facts.append(f"{limit:.0f} W where such a card has {full_limit:.0f} W")
    if clock and peers:
        facts.append(f"{clock / 1e6:.0f} MHz beside peers at {peers / 1e6:.0f} MHz")
    elif clock and earlier:
        facts.append(f"{clock / 1e6:.0f} MHz after {earlier / 1e6:.0f} MHz before")
    if celsius is not None and slow.cause == "thermal":
        facts.append(f"{celsius:.0f} C")
    return ", and ".join(facts)
