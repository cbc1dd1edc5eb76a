"""The words for GPUs that wait with no suspect."""

from collections.abc import Sequence

from gpumond.analysis.run.names import GpuRef, name_gpus
from gpumond.analysis.run.summary import Summary
from gpumond.model.readings import SM_ACTIVITY
from gpumond.model.text import agree, span
from gpumond.wording.advice import OTHER_NODES, SEE_THE_WAITS, TAKING_TURNS, WORDING


def waited(names: str, share: float) -> str:
    return f"{names} read busy but waited about {share:.0%} of the time"


def words(
    summary: Summary,
    job: str | None,
    refs: Sequence[GpuRef],
    share: float,
    turns: bool,
    length: float | None,
) -> tuple[str, str, str]:
    """The title, the evidence and the action. `share` is of `length`, or else of the whole run."""
    names = name_gpus(refs, len(summary.origins) > 1)
    why = "the ranks take turns to be late" if turns else "no GPU here is shown to be the cause"
    subject = names if len(refs) < len(summary.gpus) else f"The GPU{'s' * (len(refs) > 1)}"
    during = f" for {span(length)}" if length else ""
    title = f"{subject} {agree(refs, 'wait')} about {share:.0%} of the time{during}, and {why}"
    evidence = f"{waited(names, share)}{during}."
    if turns:
        return title, f"{evidence} A different rank was late from step to step.", _action(True)
    if not summary.waits and not any(SM_ACTIVITY in summary.readings.get(r, ()) for r in refs):
        evidence += " Work that merely became lighter can look the same."
    if summary.all_nodes:
        return title, evidence, _action(False)
    # A job that no scheduler named has a name of ours, which is empty or has spaces.
    job_id = job if job and " " not in job else "JOB"
    return title, evidence, f"{OTHER_NODES.format(job=job_id)} {_action(False)}"


def _action(turns: bool) -> str:
    return f"{TAKING_TURNS if turns else WORDING['outside_wait'][1]} {SEE_THE_WAITS}"
