"""What the host shows of a job's ranks, as JSON and as sentences."""

from collections.abc import Iterable, Sequence
from typing import TypedDict

from gpumond.model.rank import Diagnosis, HostCause, Place, Refusal, Shortage
from gpumond.model.text import gpu_names, printable, ranges

_SHOWN = 3  # processes or groups in one sentence
_LONGEST_NAME = 80
_CAUSES: dict[HostCause, str] = {
    "storage": "is blocked on storage",
    "short_of_cpu": "is short of CPU",
    "busy_loader": "is busy and cannot keep up",
    "own_code": "is held up in its own code",
    "other_collective": "is in another collective than its peers",
    "stopped": "is stopped by a signal or a debugger",
    "gone": "has exited",
}
_SHORTAGES: dict[Shortage | None, str] = {
    None: "",
    "run_queue": " (it waits in the run queue)",
    "quota": " (its cgroup's CPU quota throttles it)",
    "pinned": " (it waits in the run queue, pinned to fewer cores than its peers)",
    "shared_cores": " (it is pinned to the same cores as another rank)",
}
_REMEDIES: dict[HostCause, str] = {
    "storage": "Check the file system or server that it reads from. Copy the data to a local "
    "disk, pack small files into shards, or read further ahead with more workers.",
    "short_of_cpu": "See what else runs on its cores, and ask for a core for each rank and each "
    "loader worker (--cpus-per-task).",
    "busy_loader": "Give its loader more workers and cores, or do less for each sample: "
    "preprocess once beforehand, or decode on the GPU. See whether its samples are larger.",
    "own_code": "Look for what this rank alone does in a step, such as logging, evaluation or "
    "saving. If it is slow, do it less often or in a background thread; if it never returns, find "
    "what it waits for.",
    "other_collective": "Every rank must call the same collectives in the same order. Look for a "
    "branch on the rank or the data before that line; TORCH_DISTRIBUTED_DEBUG=DETAIL checks each "
    "call.",
    "stopped": "Continue it with `kill -CONT`, or detach its debugger.",
    "gone": "Look for its error in the job's output, and for an out-of-memory kill in the kernel "
    "log. The others cannot go on without it.",
}
_BY_SHORTAGE: dict[Shortage | None, str] = {
    "quota": "Raise the CPU limit of its cgroup or container, or run fewer workers and threads.",
    "pinned": "Widen its CPU binding (--cpu-bind, taskset), or move other work off its cores.",
    "shared_cores": "Bind each rank to cores of its own (--cpu-bind, taskset, numactl).",
}
_REFUSALS: dict[Refusal, str] = {
    "yama": "The kernel lets only a process's ancestors read its stack (kernel.yama.ptrace_scope). "
    "Start the job under `gpumond profile`, or have root run `gpumond why --pid PID` on the "
    "node.",
    "permission": "Only the job's owner or root may read its stacks. A container also needs the "
    "capability SYS_PTRACE.",
    "not_python": "It is not a Python program that py-spy can read. `eu-stack -p PID` or "
    "`gdb -p PID` shows a native stack, and pauses the program for it.",
    "no_py_spy": "Stacks need py-spy: `pip install py-spy`.",
    "failed": "py-spy could not read a stack in time. Try again.",
}


class ProcessJson(TypedDict):
    pid: int | None
    gpu: int | None  # its GPU's NVML index
    rank: int | None  # as its launcher numbered it
    suspect: bool  # whether the others wait for it
    cause: str | None  # what the host shows to hold it up
    location: str | None  # `FILE:LINE` in the user's own code; always null from the daemon


def process_json(diagnosis: Diagnosis) -> ProcessJson:
    own = diagnosis.place.own if diagnosis.place else None
    return {
        "pid": diagnosis.pid,
        "gpu": diagnosis.gpu.index if diagnosis.gpu else None,
        "rank": diagnosis.rank,
        "suspect": diagnosis.suspect,
        "cause": diagnosis.cause,
        "location": f"{own.file}:{own.line}" if own else None,
    }


def refusal_hint(refusal: Refusal) -> str:
    return _REFUSALS[refusal]


def rank_names(processes: Sequence[Diagnosis]) -> str:
    """ranks 0-3, 7; or pids 4711, 4712 where a rank is not known"""
    ranks = {one.rank for one in processes if one.rank is not None}
    pids = [str(one.pid) for one in processes if one.rank is None]
    parts = [f"rank{'s' * (len(ranks) > 1)} {ranges(ranks)}"] if ranks else []
    return " and ".join(parts + [f"pid{'s' * (len(pids) > 1)} {_some(pids)}"] * bool(pids))


def who(processes: Sequence[Diagnosis]) -> str:
    """rank 2 (GPU 2, pid 4711), with as much as is known"""
    gpus = [one.gpu.index for one in processes if one.gpu]
    pids = f"pid{'s' * (len(processes) > 1)} {_some([str(one.pid) for one in processes])}"
    facts = [gpu_names(gpus), pids] if gpus else [pids]
    if all(one.rank is not None for one in processes):
        facts.insert(0, rank_names(processes))
    return f"{facts[0]} ({', '.join(facts[1:])})" if facts[1:] else facts[0]


def place_text(place: Place) -> str:
    """all_reduce, train.py:31 for a call of a library, else read_sample, data.py:88"""
    own = place.own
    if own is None:
        return _short(place.callee or "")
    name = own.function if place.in_loader else place.callee or own.function
    return f"{_short(name)}, {_short(own.file.rpartition('/')[2])}:{own.line}"


def cause_text(diagnosis: Diagnosis, subject: str | None = None) -> str:
    """A sentence on one process, which is `It` unless named. Empty if nothing is known."""
    cause, place = diagnosis.cause, diagnosis.place
    where = f"{place.share:.0%} of samples are in {place_text(place)}" if place else ""
    if cause is None:
        return f"{capital(f'For {subject}, {where}' if subject else where)}." if where else ""
    if diagnosis.in_loader:
        subject = f"The data loader of {subject}" if subject else "Its data loader"
    what = _CAUSES[cause] + _SHORTAGES[diagnosis.shortage]
    return f"{capital(subject or 'it')} {what}{': ' * bool(where)}{where}."


def noteworthy(processes: Sequence[Diagnosis]) -> list[Diagnosis]:
    """The suspects, or where there is none, whatever has a cause."""
    return [one for one in processes if one.suspect] or [one for one in processes if one.cause]


def causes_text(processes: Sequence[Diagnosis]) -> str:
    """A sentence for each group of noteworthy processes that are alike."""
    told = noteworthy(processes)
    groups = _grouped(told)
    if len(told) == 1 and told[0].suspect:
        return cause_text(told[0])
    subjects = (f"{'each of ' * (len(group) > 1)}{rank_names(group)}" for group in groups)
    sentences = (cause_text(g[0], s) for g, s in zip(groups[:_SHOWN], subjects, strict=False))
    return " ".join(filter(None, sentences))


def places_text(processes: Sequence[Diagnosis]) -> str:
    """ranks 0, 1, 3: all_reduce, train.py:31; rank 2: barrier, train.py:28"""
    groups: dict[str, list[Diagnosis]] = {}
    for one in processes:
        if one.place:
            groups.setdefault(place_text(one.place), []).append(one)
    largest = sorted(groups.items(), key=lambda pair: -len(pair[1]))
    return _some([f"{rank_names(group)}: {place}" for place, group in largest], "; ")


def remedy(diagnosis: Diagnosis, is_over: bool = False) -> str:
    """Empty without a cause."""
    if diagnosis.cause == "stopped" and (is_over or diagnosis.exited):
        return "Find what stopped it: a signal such as Ctrl-Z's, or a debugger."
    if diagnosis.cause is None:
        return ""
    return _BY_SHORTAGE.get(diagnosis.shortage) or _REMEDIES[diagnosis.cause]


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _grouped(processes: Iterable[Diagnosis]) -> list[list[Diagnosis]]:
    groups: dict[object, list[Diagnosis]] = {}
    for one in processes:
        key = one.cause, one.in_loader, one.shortage, one.place and one.place.own
        groups.setdefault(key, []).append(one)
    return list(groups.values())


def _some(items: Sequence[str], separator: str = ", ") -> str:
    more = len(items) - _SHOWN - 1
    return (
        separator.join(items)
        if more <= 0
        else f"{separator.join(items[:_SHOWN])} and {more + 1} more"
    )


def _short(name: str) -> str:
    return printable(name[:_LONGEST_NAME])
