"""What the host shows of a job's ranks, as JSON and as sentences."""

from collections.abc import Sequence
from typing import TypedDict

from gpumond.model.grouping import grouped
from gpumond.model.rank import Diagnosis, Place, Refusal
from gpumond.model.text import gpu_names, printable, ranges
from gpumond.wording.catalogue import CAUSES

_SHOWN = 3  # processes or groups in one sentence
_LONGEST_NAME = 80
REFUSALS: dict[Refusal, str] = {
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
# For a job under `profile`, where some of the hints above do not apply.
_UNDER_PROFILE: dict[Refusal, str] = {
    "yama": "Stacks were refused. The kernel lets only a process's ancestors read its stack "
    "(kernel.yama.ptrace_scope). For a running job, have root run `gpumond profile --pid PID`. At "
    "scope 1, `gpumond profile -- COMMAND` gets permission through PYTHONPATH, so add to that "
    "variable and do not replace it, and run Python without -E, -I or -S. Scope 2 needs root, and "
    "3 allows no stacks.",
    "not_python": "There are no stacks, as it is not a Python program that py-spy can read.",
    "failed": "There are no stacks, as py-spy could not read one in time.",
}


class ProcessJson(TypedDict):
    pid: int | None
    gpu: int | None  # its GPU's NVML index
    rank: int | None  # as its launcher numbered it
    suspect: bool  # whether the others wait for it
    cause: str | None  # what the host shows to hold it up
    location: str | None  # `FILE:LINE` in the user's own code; always null from the daemon


def process_json(diagnosis: Diagnosis) -> ProcessJson:
    return {
        "pid": diagnosis.pid or None,
        "gpu": diagnosis.gpu.index if diagnosis.gpu else None,
        "rank": diagnosis.rank,
        "suspect": diagnosis.suspect,
        "cause": diagnosis.cause,
        "location": location(diagnosis.place),
    }


def location(place: Place | None) -> str | None:
    return f"{place.own.file}:{place.own.line}" if place and place.own else None


def refused(refusal: Refusal) -> str:
    """Why a job under `profile` has no stacks."""
    return _UNDER_PROFILE.get(refusal) or f"Stacks were refused. {REFUSALS[refusal]}"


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
    if not all(one.pid for one in processes):
        facts.pop()
    if all(one.rank is not None for one in processes):
        facts.insert(0, rank_names(processes))
    elif pids not in facts:
        return f"the rank on {gpu_names(gpus)}"
    return f"{facts[0]} ({', '.join(facts[1:])})" if facts[1:] else facts[0]


def place_text(place: Place) -> str:
    """all_reduce, train.py:31 for a call of a library, else read_sample, data.py:88"""
    own = place.own
    if own is None:
        return _short(place.callee or "")
    name = own.function if place.in_loader or place.in_thread else place.callee or own.function
    further = f" > {_short(place.further)}" if place.further else ""
    return f"{_short(name)}{further}, {_short(own.file.rpartition('/')[2])}:{own.line}"


def cause_text(diagnosis: Diagnosis, subject: str | None = None) -> str:
    """A sentence on one process, which is `It` unless named. Empty if nothing is known."""
    cause, place = diagnosis.cause, diagnosis.place
    samples = "that thread's busy samples" if place and place.in_thread else "samples"
    where = f"{place.share:.0%} of {samples} are in {place_text(place)}" if place else ""
    if cause == "main_ended":
        where = ""  # in the interpreter's exit, which says no more
    if cause is None and not diagnosis.in_loader:
        return f"{capital(f'For {subject}, {where}' if subject else where)}." if where else ""
    if diagnosis.in_loader:
        subject = f"The data loader of {subject}" if subject else "Its data loader"
    what = CAUSES[cause].text if cause else "is behind"
    if diagnosis.shortage:
        what += f" ({CAUSES[diagnosis.shortage].text})"
    return f"{capital(subject or 'it')} {what}{': ' * bool(where)}{where}."


def noteworthy(processes: Sequence[Diagnosis]) -> list[Diagnosis]:
    """The suspects, or where there is none, whatever has a cause."""
    suspects = [one for one in processes if one.suspect]
    return suspects or [one for one in processes if one.cause or one.in_loader]


def causes_text(processes: Sequence[Diagnosis]) -> str:
    """A sentence for each group of noteworthy processes that are alike."""
    told = noteworthy(processes)
    if len(told) == 1 and told[0].suspect:
        return cause_text(told[0])
    alike = grouped(
        ((one.cause, one.in_loader, one.shortage, one.place and one.place.own), one) for one in told
    )
    sentences = (
        cause_text(group[0], f"{'each of ' * (len(group) > 1)}{rank_names(group)}")
        for group in list(alike.values())[:_SHOWN]
    )
    return " ".join(filter(None, sentences))


def turns_text(processes: Sequence[Diagnosis]) -> str:
    """Empty unless the ranks take turns to be late."""
    if not (place := next((one.place for one in processes if one.in_turns), None)):
        return ""
    where = f"{place.share:.0%} of the late rank's samples are in {place_text(place)}"
    return f"While others wait, {where}."


def places_text(processes: Sequence[Diagnosis]) -> str:
    """ranks 0, 1, 3: all_reduce, train.py:31; rank 2: barrier, train.py:28"""
    groups = grouped((place_text(one.place), one) for one in processes if one.place)
    largest = sorted(groups.items(), key=lambda pair: -len(pair[1]))
    return _some([f"{rank_names(group)}: {place}" for place, group in largest], "; ")


def remedy(diagnosis: Diagnosis, is_over: bool = False) -> str:
    """Empty without a cause."""
    if diagnosis.in_turns:
        return CAUSES["turns"].step
    if diagnosis.cause == "stopped" and (is_over or diagnosis.exited):
        return CAUSES["was_stopped"].step
    return CAUSES[diagnosis.shortage or diagnosis.cause].step if diagnosis.cause else ""


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _some(items: Sequence[str], separator: str = ", ") -> str:
    if len(items) <= _SHOWN + 1:
        return separator.join(items)
    return f"{separator.join(items[:_SHOWN])} and {len(items) - _SHOWN} more"


def _short(name: str) -> str:
    return printable(name[:_LONGEST_NAME])
