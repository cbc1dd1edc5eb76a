"""Finds a job's ranks on this node, and watches them for a few seconds."""

import os
import random
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from gpumond.host.procfs import Procfs, Task
from gpumond.host.programs import SHELLS, environment_of, program_of, world_size
from gpumond.host.ranks import ranks_under
from gpumond.host.sampler import RankSampler
from gpumond.host.stacks import with_stacks
from gpumond.host.unlisted import possible_holds, unexplained
from gpumond.jobs.scheduler import scheduler_for
from gpumond.model.gpu import Gpu, Process, Values
from gpumond.model.grouping import grouped
from gpumond.model.rank import NodeSamples, RankSample, Round
from gpumond.model.readings import UTILIZATION, Tier
from gpumond.sources.nvml.source import NvmlSource
from gpumond.stacks import ras, wire

SECONDS = 4.0  # several steps of most jobs
MOST_ROUNDS = 200  # a long look is slower, so that its answer stays small
EXTRA_SECONDS = 3.0  # on a crowded node it looks longer, and `why` still ends within 15 s
ENOUGH_STACKS = 16  # of each rank, to tell a slow one from chance
LOADERS_EVERY = 3  # rounds of stacks; a rank may have a dozen loaders
EVERY_SECONDS = 0.15
STACKS_SECONDS = 1.5  # for one round, at first
DRIVER_SECONDS = 0.5  # between readings of the GPUs


def main(job_id: str, ras_node: str, seconds: str, extra: str) -> None:
    """The task that the scheduler starts on each of a job's nodes."""
    procfs, scheduler = Procfs(), scheduler_for(job_id)
    pids, node = ranks_among(procfs, scheduler.job_processes(job_id)), scheduler.node()
    samples = sample_node(
        procfs, pids, node == ras_node, node, float(seconds), max(EXTRA_SECONDS, float(extra))
    )
    print(*wire.lines(samples), sep="\n", flush=True)


def ranks_among(procfs: Procfs, processes: Iterable[Task]) -> list[int]:
    """The pids of the ranks among a job's processes."""
    members = {task.pid: task for task in processes}
    tops = [task.pid for task in members.values() if task.parent not in members]
    found = [members[pid] for top in tops for pid in ranks_under(procfs, top) if pid in members]
    programs = {task.pid: program_of(procfs, task.pid) for task in found if task.name != "srun"}
    shells = {task.pid for task in found if task.name in SHELLS}
    helpers = {t.pid for t in found if t.pid in programs and programs[t.pid].is_helper(t.name)}
    starters = {
        above.pid for t in members.values() if t.name == "srun" for above in procfs.lineage(t.pid)
    }
    # A shell or a `sleep` counts only where the job has nothing else.
    rest = programs.keys() - starters
    tasks = {pid for pid in rest if programs[pid].marks}
    return sorted(programs.keys() - shells - helpers or tasks - shells or tasks or rest)


def sample_node(
    procfs: Procfs,
    pids: Sequence[int],
    ask_ras: bool,
    node: str = "",
    seconds: float = SECONDS,
    extra: float = EXTRA_SECONDS,
) -> NodeSamples:
    """The ranks' samples, GPUs and steps, and NCCL's view if it is wanted."""
    node = node or os.uname().nodename.partition(".")[0]
    variables = {pid: environment_of(procfs, pid) for pid in pids}
    steps = {pid: its.get("SLURM_STEP_ID", "") for pid, its in variables.items()}
    sizes = {pid: world_size(its) for pid, its in variables.items()}
    over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(_read_gpus, over)
        try:
            rounds = _rounds(procfs, pids, seconds, extra)
        finally:
            over.set()
    samples = with_gpus(NodeSamples(node, rounds, {}, steps, sizes), procfs, pids, asked.result())
    if ask_ras and pids:  # last, since the job may not outlive it
        try:
            return samples._replace(nccl=ras.ask(procfs, pids))
        except ras.NotAsked as why:
            return samples._replace(unchecked=(f"NCCL's RAS on {node}: {why}.",))
    return samples


def _rounds(procfs: Procfs, pids: Sequence[int], seconds: float, extra: float) -> tuple[Round, ...]:
    sampler, wanted = RankSampler(procfs), dict.fromkeys(pids, ())
    rounds: list[Round] = []
    start, due, taken = time.monotonic(), 0.0, 0
    pause, patience = max(EVERY_SECONDS, seconds / MOST_ROUNDS), STACKS_SECONDS
    while pids:
        now, samples = time.monotonic() - start, sampler.sample(wanted)
        last = not samples or now >= seconds + extra * (taken < ENOUGH_STACKS)
        if not taken or (now >= due and not last):
            limit = max(STACKS_SECONDS, min(patience, seconds + extra - now))
            samples = _with_stacks(samples, limit, loaders_too=taken % LOADERS_EVERY == 0)
            if all(one.main.refusal == "failed" for one in samples):
                patience *= 4  # the node is slow, and not just one rank stuck
            # py-spy runs half of the time at most, so that it does not starve the job of CPU.
            due, taken = 2 * (time.monotonic() - start) - now, taken + 1
        rounds.append(Round(now, samples))
        if last:
            break
        pause = max(pause, now / MOST_ROUNDS)
        time.sleep(pause * random.uniform(0.5, 1.5))  # so as not to lock onto its steps
    return tuple(rounds)


def _with_stacks(
    samples: tuple[RankSample, ...], seconds: float, loaders_too: bool
) -> tuple[RankSample, ...]:
    if loaders_too:
        return with_stacks(samples, seconds)
    alone = with_stacks([one._replace(loaders=()) for one in samples], seconds)
    return tuple(one._replace(main=its.main) for one, its in zip(samples, alone, strict=True))


def with_gpus(
    samples: NodeSamples, procfs: Procfs, pids: Sequence[int], gpus: Sequence[Gpu]
) -> NodeSamples:
    """Gives each rank the GPU that lists it, or else the only one that it can be on."""
    listed = [(one, gpu) for gpu in gpus for one in gpu.processes or () if one.pid in pids]
    # Ranks often leave a small context on GPU 0 as well, so the most memory wins.
    listed.sort(key=lambda pair: pair[0].memory_bytes or 0)
    own = {process.pid: gpu for process, gpu in listed}
    unknown = {} if own else {gpu.card.key: gpu for gpu in unexplained(procfs, gpus)}
    for pid in pids if unknown else ():
        if len(holds := possible_holds(procfs, pid, [*unknown.values()])) == 1:
            own[pid] = unknown[holds[0].gpu]
    left = (gpu.values.get(UTILIZATION) for gpu in unknown.values() if gpu not in own.values())
    return samples._replace(
        cards={pid: gpu.card for pid, gpu in own.items()},
        gpu_busy={pid: g.values[UTILIZATION] for pid, g in own.items() if UTILIZATION in g.values},
        unmatched_busy=tuple(ratio for ratio in left if ratio is not None),
    )


def _read_gpus(over: threading.Event) -> list[Gpu]:
    """Each GPU with its processes, and the means of its readings until the look is over."""
    source = NvmlSource(time.monotonic)
    gpus: dict[str, Gpu] = {}
    held: dict[str, tuple[Process, ...] | None] = {}
    readings: list[tuple[str, Values]] = []
    try:
        while not over.wait(DRIVER_SECONDS if held else EVERY_SECONDS):
            due = {key: (Tier.CHEAP, *[Tier.ACTIVITY] * (key not in held)) for key in gpus}
            poll = source.read(due)
            readings += [(one.key, one.values) for one in poll.tiers]
            held |= {one.key: one.processes for one in poll.tiers if one.tier == Tier.ACTIVITY}
            gpus |= {gpu.card.key: gpu for gpu in poll.gpus if not gpu.fault}
            if poll.problem:
                break
    finally:
        source.release()

    def means(key: str) -> Values:
        series = grouped(pair for of, values in readings if of == key for pair in values.items())
        return {name: fmean(its) for name, its in series.items()}

    return [Gpu(gpu.card, means(key), processes=held.get(key)) for key, gpu in gpus.items()]
