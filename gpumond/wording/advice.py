"""A piece of advice as its title, its evidence and its next step."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpumond.analysis.advice import evidence as e
from gpumond.analysis.advice.slow_hardware import SlowGpus
from gpumond.analysis.run.names import GpuRef, name_gpus
from gpumond.analysis.run.summary import Summary
from gpumond.model.finding import Finding
from gpumond.model.rank import Diagnosis
from gpumond.model.readings import SM_ACTIVITY
from gpumond.model.text import agree, ranges, size, span
from gpumond.traces.kernels import TraceSummary
from gpumond.traces.split import Rank
from gpumond.wording.catalogue import ADVICE, CAUSES, step
from gpumond.wording.evidence import of_the_time, readings
from gpumond.wording.next_steps import Situation, held_up_step, remedies, with_refusal
from gpumond.wording.ranks import capital, cause_text, noteworthy, places_text, who

_SHOWN = 3  # suspects or phases; --json has the rest
_TOTALS = (
    "take {share} of the time of all kernels and copies; totals do not show how much of that is "
    "overlapped"
)
# A fact's value reads as a {share}, a {size} or a plain {value}, and its second one likewise.
_CLAUSES = {
    "gaps": "once started, kernels ran only {share} of the time",
    "filled": "they filled the GPU while they ran",
    "tiny_kernels": "the mean kernel takes {value:.0f} microseconds",
    "few_cores": "they used {share} of the cores while they ran",
    "little_memory": "they hardly touched memory ({share} of the time)",
    "little_power": "they drew little power ({value:.0f} W of {of:.0f} W)",
    "underfilled": "kernels used only {share} of the cores",
    "headroom": "memory peaked at {size} of {of_size}",
    "inflow_cores": "{of_size}/s came in over PCIe, and the cores were active only {share} of the "
    "time",
    "inflow_kernels": "{of_size}/s came in over PCIe, and kernels ran only {share} of the time",
    "no_tensor": "the cores were active {share} of the time and the tensor cores {of:.1%}",
    "fp32_matrices": "matrix kernels that do without them take {share} of the traced time",
    "uploads": "copies to the GPU take {share} of the traced time with no kernel running beside "
    "them",
    "loader": "the GPU waits for the DataLoader for {share} of the traced time",
    "cpu_loader": "the program waits for its DataLoader for {share} of the traced time",
    "traced_idle": "nothing runs on the GPU for {share} of the traced time",
    "communication": "communication that nothing overlaps takes {share} of the traced time",
    "collectives": "collectives are {share} of all kernel time",
    "total_collectives": f"collectives {_TOTALS}",
    "total_uploads": f"copies to the GPU {_TOTALS}",
}
# These continue the clause before them.
_ENDINGS = {
    "quiet": ", and none at all in {share} of the readings",
    "bandwidth": ", with {share} of the memory bandwidth in use",
    "mostly_pageable": ", mostly from pageable memory",
    "partly_pageable": ", partly from pageable memory",
    "and_tiny_kernels": ", and the mean kernel takes {value:.0f} microseconds",
    "even_on_late": ", even on {late}",
    "untraced_ranks": ". Some of it may be waiting for a rank whose trace is not here",
}


class Words(NamedTuple):
    title: str
    evidence: str
    action: str


def words(advice: e.Advice, summary: Summary, trace: TraceSummary | None = None) -> Words:
    names, evidence = _names(advice.gpus, summary), advice.evidence
    title = ADVICE[advice.kind].text
    action = remedies(advice.processes, is_over=True) or step(advice.kind, advice.cause)
    match evidence:
        case e.Hung():
            return _with_readings(_hung(advice, evidence, summary), advice, summary)
        case e.Waited():
            word = _held_up if advice.kind == "slow_rank" else _waited
            return _with_readings(word(advice, evidence, summary), advice, summary)
        case SlowGpus():
            return _slow_hardware(evidence, summary)
        case e.Bottleneck() if trace and advice.kind == "slow_rank":
            title, text = _late_ranks(evidence, trace)
        case e.Bottleneck():
            text = _place(evidence, names, summary) + _facts(evidence.facts, trace)
            if advice.cause:
                title, action = CAUSES[advice.cause].text or title, CAUSES[advice.cause].step
        case e.Spare(busy, observed):
            did = f"ran kernels for {span(busy)} at most" if busy >= 1 else "did no work"
            used = f"{len(summary.gpus) - len(advice.gpus)} of its {len(summary.gpus)} GPUs"
            text = f"{names} {did} in {span(observed)}: the run used {used}"
        case e.LongIdle(seconds):
            each = f"{span(seconds)}{' each' * (len(advice.gpus) > 1)}"
            text = f"{names} stood still for {each}, before the work, after it or in long pauses"
    text = _sentences(f"{text}.", *_ranks(advice.processes, summary))
    return Words(title, text, with_refusal(action, advice.processes))


def _names(refs: Iterable[GpuRef], summary: Summary) -> str:
    return name_gpus(refs, with_nodes=len(summary.origins) > 1)


def _sentences(*sentences: str) -> str:
    return " ".join(map(capital, filter(None, sentences)))


def _findings(advice: e.Advice, summary: Summary) -> list[tuple[str | None, Finding]]:
    """Those that the advice stands for. The longest with a suspect comes first."""
    own = (pair for pair in summary.findings if advice.stands_for(*pair))
    return sorted(
        own, key=lambda p: (not p[1].suspects, p[1].start - (p[1].end or summary.end or 0))
    )


def _with_readings(said: Words, advice: e.Advice, summary: Summary) -> Words:
    for node, finding in _findings(advice, summary):
        if text := readings(finding):
            place = f"On {node}: " * (len(summary.origins) > 1)
            return said._replace(evidence=f"{said.evidence} {place}{text}")
    return said


def _step(advice: e.Advice, suspects: Sequence[GpuRef], summary: Summary) -> str:
    # A log may end in the middle of a stall. A profile ends with its job.
    profiled = any(origin.command for origin in summary.origins)
    is_over = profiled or all(one.end != summary.end for one in advice.holdups)
    case = Situation(_names(suspects, summary), advice.processes, is_over)
    for _, finding in _findings(advice, summary)[:1]:
        case = case._replace(job_id=finding.job_id, launcher=finding.launcher)
    return held_up_step(advice.kind, advice.cause, case._replace(all_nodes=summary.all_nodes))


def _hung(advice: e.Advice, hung: e.Hung, summary: Summary) -> Words:
    hang = hung.longest
    text = f"{_names(hang.refs, summary)} did no work for {span(hang.seconds)}"
    if hung.hangs > 1:
        text += f", in the longest of {hung.hangs} hangs"
    if hang.suspects:
        text += f"; the odd one out is {_names(hang.suspects, summary)}"
    places = places_text([one for one in hang.processes if not one.suspect])
    more = *_ranks(hang.processes, summary), places and f"{places}.", _phases(hung.where, summary)
    action = _step(advice, hang.suspects, summary)
    return Words(ADVICE["hang"].text, _sentences(f"{text}.", *more), action)


def _held_up(advice: e.Advice, waited: e.Waited, summary: Summary) -> Words:
    waiters, suspects = _names(waited.waiters, summary), _names(advice.gpus, summary)
    lead = (
        f"for {span(waited.seconds)}, {waiters}" if waited.seconds else f"{waiters} read busy but"
    )
    because = f", {CAUSES[advice.cause].text}" if advice.cause in CAUSES else ""
    evidence = _sentences(
        f"{lead} waited {of_the_time(waited.share)} for {suspects}{because}.",
        _phases(waited.where, summary),
        "" if advice.holdups else "The run is too short to prove it.",
        *_ranks(advice.processes, summary),
    )
    title = f"{suspects} {agree(advice.gpus, 'hold')} the rest up"
    return Words(title, evidence, _step(advice, advice.gpus, summary))


def _waited(advice: e.Advice, waited: e.Waited, summary: Summary) -> Words:
    refs, names = advice.gpus, _names(advice.gpus, summary)
    share = of_the_time(waited.share) + (f" for {span(waited.seconds)}" if waited.seconds else "")
    subject = names if len(refs) < len(summary.gpus) else f"The GPU{'s' * (len(refs) > 1)}"
    why = CAUSES["turns"].text if advice.cause else "no GPU here is shown to be the cause"
    measured = summary.waits or any(SM_ACTIVITY in summary.readings.get(r, ()) for r in refs)
    evidence = _sentences(
        f"{names} read busy but waited {share}.",
        "" if measured else "Work that merely became lighter can look the same.",
        *_ranks(advice.processes, summary),
    )
    title = f"{subject} {agree(refs, 'wait')} {share}, and {why}"
    return Words(title, evidence, _step(advice, (), summary))


def _ranks(processes: Sequence[Diagnosis], summary: Summary) -> Iterator[str]:
    """What the samples show of the ranks that matter. Those with a cause come first."""
    found = sorted(noteworthy(processes), key=lambda one: one.cause is None)
    for one in found[:_SHOWN]:
        subject = who([one]) + f" on {one.node}" * (len(summary.origins) > 1)
        yield cause_text(one, subject) or f"The process is {subject}."
    if len(found) > _SHOWN:
        yield f"--json lists {len(found) - _SHOWN} more."


def _phases(where: e.PhasesApart, summary: Summary) -> str:
    def inside(phases: Iterable[str | None]) -> str:
        common = (phase for phase, _ in Counter(phases).most_common(_SHOWN))
        return " or ".join(f'in phase "{one}"' if one else "outside any phase" for one in common)

    gpus, own, others = where
    if not any(own) and not any(others):
        return ""
    if {*own} == {*others}:
        return f"This was {inside(own)}."
    text = f"{_names(gpus, summary)} {'was' if len(gpus) == 1 else 'were'} {inside(own)}"
    return f"{text} while the rest waited {inside(others)}." if others else f"{text}."


def _place(worst: e.Bottleneck, everyone: str, summary: Summary) -> str:
    parts = [] if worst.phase is None else [f'in phase "{worst.phase}"']
    if worst.gpu and len(summary.gpus) > 1:
        one = _names([worst.gpu], summary)
        parts.append(f"on {one}" if everyone == one else f"on {everyone} (figures of {one})")
    return f"{' '.join(parts)}: " if parts else ""


def _facts(facts: Iterable[e.Fact], trace: TraceSummary | None) -> str:
    text, late = "", _rank_names(trace.stragglers.late) if trace else ""
    for name, value, of in facts:
        clause = _ENDINGS.get(name) or "; " * bool(text) + _CLAUSES[name]
        sizes = {"size": size(value), "of_size": size(of)}
        text += clause.format(value=value, of=of, share=f"{value:.0%}", late=late, **sizes)
    return text


def _rank_names(ranks: Sequence[Rank]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {ranges(rank.rank or 0 for rank in ranks)}"


def _late_ranks(found: e.Bottleneck, trace: TraceSummary) -> tuple[str, str]:
    """The title and the evidence."""
    late, others, wait, _ = trace.stragglers
    (inside, part), names = found.facts, _rank_names(late)
    return f"{capital(names)} {agree(late, 'hold')} the rest up", (
        f"{_rank_names(others)} {agree(others, 'wait')} about {wait:.0%} of the time for {names}, "
        f"which {agree(late, 'arrive')} last and so {agree(late, 'spend')} {inside.value:.0%} of "
        f"the time in collectives, against {inside.of:.0%}. "
        f"{'It is' if len(late) == 1 else 'They are'} {CAUSES[part.name].text} for "
        f"{part.value:.0%} of the time, against {part.of:.0%}"
    )


def _slow_hardware(slow: SlowGpus, summary: Summary) -> Words:
    names, one, row = _names(slow.refs, summary), len(slow.gpus) == 1, ADVICE["slow_hardware"]
    state = CAUSES[slow.cause].text if slow.cause in CAUSES else "slowed down"
    title = f"{names} {'is' if one else 'are'} {state}"
    evidence = f"For {span(slow.seconds)}, {names} {'was' if one else 'were'} {state}"
    evidence += f": {readings}." if (readings := ", and ".join(_slow_readings(slow))) else "."
    if slow.waited:
        title += f", and the rest wait {of_the_time(slow.waited)}"
        peers = _names((gpu.ref for gpu in slow.peers), summary)
        evidence += f" Meanwhile, {peers} waited {of_the_time(slow.waited)}."
    elif slow.most_lost:
        title += f", which costs up to {slow.most_lost:.0%} of the speed"
        evidence += " The readings do not show how much of that the job loses."
    return Words(f"{title}. {row.text}", evidence, row.step)


def _slow_readings(slow: SlowGpus) -> Iterator[str]:
    if not slow.readings:
        return
    clock, peers, celsius, _, limit, full_limit, earlier = slow.readings
    if limit and slow.cause == "lowered_cap":
        yield f"{limit:.0f} W where such a card has {full_limit:.0f} W"
    if clock and peers:
        yield f"{clock / 1e6:.0f} MHz beside peers at {peers / 1e6:.0f} MHz"
    elif clock and earlier:
        yield f"{clock / 1e6:.0f} MHz after {earlier / 1e6:.0f} MHz before"
    if celsius is not None and slow.cause == "thermal":
        yield f"{celsius:.0f} C"
