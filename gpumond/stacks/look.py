"""Watches some ranks of this node for a few seconds."""

import os
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from gpumond.host.procfs import Procfs
from gpumond.host.programs import environment_of, world_size
from gpumond.host.sampler import RankSampler
from gpumond.host.stacks import with_stacks
from gpumond.model.node_samples import NodeSamples, Round
from gpumond.model.rank import RankSample
from gpumond.stacks import ras
from gpumond.stacks.gpus import cards_by_pid

SECONDS = 4.0  # several steps of most jobs
STRETCH = 1.75  # on a crowded node it looks longer, and `why` still ends within 15 s
ENOUGH_STACKS = 16  # of each rank, to tell a slow one from chance
LOADERS_EVERY = 3  # rounds of stacks; a rank may have a dozen loaders
EVERY_SECONDS = 0.15
STACKS_SECONDS = 1.5  # for one round
DRIVER_SECONDS = 2.0


def _rounds(procfs: Procfs, pids: Sequence[int]) -> tuple[Round, ...]:
    sampler, wanted = RankSampler(procfs), dict.fromkeys(pids, ())
    rounds: list[Round] = []
    start, due, taken = time.monotonic(), 0.0, 0
    while pids:
        now, samples = time.monotonic() - start, sampler.sample(wanted)
        last = not samples or now >= SECONDS * (1 if taken >= ENOUGH_STACKS else STRETCH)
        if not taken or (now >= due and not last):
            samples = _with_stacks(samples, loaders_too=taken % LOADERS_EVERY == 0)
            # py-spy runs half of the time at most, so that it does not starve the job of CPU.
            due, taken = 2 * (time.monotonic() - start) - now, taken + 1
        rounds.append(Round(now, samples))
        if last:
            break
        time.sleep(EVERY_SECONDS * random.uniform(0.5, 1.5))  # so as not to lock onto its steps
    return tuple(rounds)


def _with_stacks(samples: tuple[RankSample, ...], loaders_too: bool) -> tuple[RankSample, ...]:
    if loaders_too:
        return with_stacks(samples, STACKS_SECONDS)
    alone = with_stacks([one._replace(loaders=()) for one in samples], STACKS_SECONDS)
    return tuple(one._replace(main=its.main) for one, its in zip(samples, alone, strict=True))


def sample_node(procfs: Procfs, pids: Sequence[int], ask_ras: bool, node: str = "") -> NodeSamples:
    """The ranks' samples, GPUs and steps, and NCCL's view if it is wanted."""
    node = node or os.uname().nodename.partition(".")[0]
    variables = {pid: environment_of(procfs, pid) for pid in pids}
    steps = {pid: its.get("SLURM_STEP_ID", "") for pid, its in variables.items()}
    sizes = {pid: world_size(its) for pid, its in variables.items()}
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(cards_by_pid, DRIVER_SECONDS if pids else 0)
        rounds = _rounds(procfs, pids)
    cards = {pid: card for pid, card in asked.result().items() if pid in steps}
    samples = NodeSamples(node, rounds, cards, steps, sizes)
    if ask_ras and pids:  # last, since the job may not outlive it
        try:
            return samples._replace(nccl=ras.ask(procfs, pids))
        except ras.NotAsked as why:
            return samples._replace(unchecked=(f"NCCL's RAS on {node}: {why}.",))
    return samples
