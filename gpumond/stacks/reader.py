"""The stack unit's child, which runs as the job's owner and prints where the ranks are."""

import os
import textwrap
import time

from gpumond.analysis.why import FEWEST_STACKS, Answer
from gpumond.detect.constants import STILL_STACKS
from gpumond.host.procfs import Procfs
from gpumond.host.sampler import RankSampler
from gpumond.host.stacks import with_stacks
from gpumond.model.gpu import Card
from gpumond.model.rank import NodeSamples, Refusal, Round
from gpumond.stacks import saved
from gpumond.stacks.node import SECONDS
from gpumond.stacks.unattended import NO_STACKS
from gpumond.views.why.screen import screen

ROUND_SECONDS = 15.0  # nobody waits for us, and a node that is busy now gets no second chance
# The job is over when these are read, so they advise nothing to do to it.
_REASONS: dict[Refusal | None, str] = {
    "yama": "the kernel forbids reading any process's memory (kernel.yama.ptrace_scope)",
    "permission": "the job's owner was not allowed to read its processes or their interpreter",
    "not_python": "its ranks are not Python programs that py-spy can read",
    "no_py_spy": "py-spy is not installed beside gpumond",
    "failed": "py-spy could not read its ranks in time",
    None: "its ranks had exited",
}


def _look(cards: dict[int, Card]) -> NodeSamples:
    """Unlike `why`, it has no deadline to keep, so it counts its rounds."""
    sampler, wanted = RankSampler(Procfs()), dict.fromkeys(cards, ())
    rounds: list[Round] = []
    start = time.monotonic()
    while len(rounds) < FEWEST_STACKS:
        now = time.monotonic() - start
        if len(rounds) >= STILL_STACKS and now > SECONDS:
            break
        rounds.append(Round(now, with_stacks(sampler.sample(wanted), ROUND_SECONDS)))
        time.sleep(SECONDS / FEWEST_STACKS / 2)
    return NodeSamples(os.uname().nodename.partition(".")[0], tuple(rounds), cards)


def read(job_id: str, cards: dict[int, Card]) -> int:
    look = _look(cards)
    mains = [sample.main for one in look.rounds for sample in one.samples]
    if not any(main.stack for main in mains):
        refusal = next((main.refusal for main in mains if main.refusal), None)
        print(saved.no_stacks(_REASONS[refusal]))
        return NO_STACKS
    print(f"Stacks at {time.strftime('%Y-%m-%d %H:%M:%S %Z')}, when the hang was found:")
    print(textwrap.indent(screen(Answer(job_id, [look]), is_over=True), "  "))
    return 0
