"""What ranks' samples add to a piece of advice. Without them it names no cause on the host."""

from collections.abc import Sequence

from gpumond.detect.constants import RANK_GAP
from gpumond.model.rank import Diagnosis, Refusal
from gpumond.wording.ranks import (
    capital,
    cause_text,
    noteworthy,
    places_text,
    refusal_hint,
    remedy,
    who,
)

_SHOWN = 3  # suspects; the findings have the rest
_PAST: dict[Refusal, str] = {  # the usual hints are for a process that still lives
    "not_python": "There are no stacks, as it was not a Python program that py-spy can read.",
    "failed": "There are no stacks, as py-spy could not read one in time.",
}
_YAMA = (
    "The kernel lets only a process's ancestors read its stack (kernel.yama.ptrace_scope). At "
    "scope 1, `gpumond profile` gets leave through PYTHONPATH, so add to that variable and do not "
    "replace it, and run Python without -E, -I or -S. Scope 2 needs root, and 3 allows no stacks."
)


def culprits(processes: Sequence[Diagnosis]) -> list[Diagnosis]:
    """Those with a cause come first."""
    return sorted(noteworthy(processes), key=lambda one: one.cause is None)


def explains(diagnosis: Diagnosis, idle: float) -> bool:
    """Whether it tells why a GPU with no peer to compare is idle for this share of its time.

    A line that takes far longer is where the host waits for the GPU, and a far shorter one is
    only the commonest of many.
    """
    if diagnosis.cause not in (None, "own_code") or diagnosis.refusal:
        return True
    place = diagnosis.place
    return place is not None and idle / 2 <= place.share <= idle + RANK_GAP


def name(diagnosis: Diagnosis, with_node: bool) -> str:
    return who([diagnosis]) + (f" on {diagnosis.node}" if with_node else "")


def evidence(processes: Sequence[Diagnosis], with_nodes: bool) -> str:
    """Sentences to append, each after a space."""
    found, sentences = culprits(processes), []
    for one in found[:_SHOWN]:
        subject = name(one, with_nodes)
        sentences.append(cause_text(one, subject) or f"The process is {subject}.")
    if len(found) > _SHOWN:
        sentences.append(f"--json lists {len(found) - _SHOWN} more.")
    return "".join(f" {sentence}" for sentence in sentences)


def whereabouts(processes: Sequence[Diagnosis]) -> str:
    places = places_text([one for one in processes if not one.suspect])
    return f" {capital(places)}." if places else ""


def action(processes: Sequence[Diagnosis], otherwise: str) -> str:
    """The job is over by the time that a report is read."""
    found = culprits(processes)
    remedies = dict.fromkeys(remedy(one, is_over=True) for one in found if one.cause)
    refusal = next((one.refusal for one in found or processes if one.refusal), None)
    hint = [_PAST.get(refusal) or refused(refusal)] if refusal else []
    return " ".join([*(list(remedies)[:_SHOWN] or [otherwise]), *hint])


def refused(refusal: Refusal) -> str:
    """For a job that already ran under `profile`."""
    return f"Stacks were refused. {_YAMA if refusal == 'yama' else refusal_hint(refusal)}"
