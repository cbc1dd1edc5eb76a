"""A piece of advice as its title, its evidence and its next step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpumond.analysis.advice import evidence as e
from gpumond.analysis.advice.slow_hardware import SlowGpus
from gpumond.analysis.run.findings import Holdup
from gpumond.analysis.run.names import GpuRef, name_gpus
from gpumond.analysis.run.summary import Summary
from gpumond.model.finding import Finding
from gpumond.model.rank import Diagnosis
from gpumond.model.readings import SM_ACTIVITY
from gpumond.model.text import agree, ranges, size, span
from gpumond.wording.catalogue import ADVICE, CAUSES, step
from gpumond.wording.evidence import of_the_time, places, readings, sentences
from gpumond.wording.hardware import port_clauses
from gpumond.wording.next_steps import Situation, held_up_step, next_step, remedies, with_refusal
from gpumond.wording.ranks import capital, cause_text, noteworthy, turns_text, who

if TYPE_CHECKING:
    from gpumond.traces.kernels import TraceSummary
    from gpumond.traces.split import Rank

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
    title, action = ADVICE[advice.kind].text, step(advice.kind, advice.cause)
    match evidence := advice.evidence:
        case Holdup():
            return _hung(advice, evidence, summary)
        case e.Waited() if advice.kind == "slow_rank":
            return _held_up(advice, evidence, summary)
        case e.Waited():
            return _waited(advice, evidence, summary)
        case SlowGpus():
            return _slow_hardware(evidence, summary)
        case e.Bottleneck() if trace and advice.kind == "slow_rank":
            return Words(*_late_ranks(evidence, trace), action)
        case e.Bottleneck():
            text = f"{_place(advice, evidence, summary)}{_facts(evidence.facts, trace)}."
            if advice.cause:
                title = CAUSES[advice.cause].text or title
            else:
                action = remedies(advice.processes, is_over=True) or action
            text = sentences(text, *_ranks(advice.processes, summary))
            return Words(title, text, with_refusal(action, advice.processes))
    return _idle(advice, summary, title, action)


def _names(refs: Iterable[GpuRef], summary: Summary) -> str:
    return name_gpus(refs, with_nodes=len(summary.origins) > 1)


def _profiled(summary: Summary) -> bool:
    """A profile ends with its job, while a log may end in the middle of a stall."""
    return any(origin.command for origin in summary.origins)


def _findings(advice: e.Advice, summary: Summary) -> list[tuple[str | None, Finding]]:
    """Those that the advice stands for. The longest with a suspect comes first."""
    own = (pair for pair in summary.findings if advice.stands_for(*pair))
    return sorted(
        own, key=lambda p: (not p[1].suspects, p[1].start - (p[1].end or summary.end or 0))
    )


def _ports(advice: e.Advice, summary: Summary) -> str:
    """A clause on the faulty ports that its findings name."""
    faults = (port for _, finding in _findings(advice, summary) for port in finding.ports)
    return port_clauses(list(dict.fromkeys(faults)))


def _idle(advice: e.Advice, summary: Summary, title: str, action: str) -> Words:
    names, count = _names(advice.gpus, summary), len(advice.gpus)
    if advice.kind == "long_idle":
        each = f"{span(advice.seconds_lost / count)}{' each' * (count > 1)}"
        text = f"{names} stood still for {each}, before the work, after it or in long pauses."
        return Words(title, text, action)
    totals = [gpu.total for gpu in summary.gpus if gpu.ref in advice.gpus]
    busy, observed = max(one.busy for one in totals), max(one.observed for one in totals)
    did = f"ran kernels for {span(busy)} at most" if busy >= 1 else "did no work"
    used = f"{len(summary.gpus) - count} of its {len(summary.gpus)} GPUs"
    text = f"{names} {did} in {span(observed)}: the run used {used}."
    # Where a program is loaded on them, the finding has more to say and another step.
    for _, finding in _findings(advice, summary):
        if loaded := readings(finding):
            action += f" {next_step(finding, over=_profiled(summary))}"
            return Words(title, f"{text} {loaded}", action)
    return Words(title, text, action)


def _stall(
    advice: e.Advice, summary: Summary, title: str, text: str, suspects: Sequence[GpuRef] = ()
) -> Words:
    """Adds the readings and the step of the findings that a stall or a hang stands for."""
    findings = _findings(advice, summary)
    for node, finding in findings:
        if read := readings(finding):
            text += f" On {node}: {read}" if len(summary.origins) > 1 else f" {read}"
            break
    if ports := _ports(advice, summary):
        if advice.kind != "slow_rank":
            return Words(title, f"{text} Port {ports}.", CAUSES["port"].for_owner)
        text += f" Port {ports}."
    is_over = _profiled(summary) or all(one.end != summary.end for one in advice.holdups)
    job = (findings[0][1].job_id, findings[0][1].launcher) if findings else (None, None)
    case = Situation(_names(suspects, summary), advice.processes, is_over, *job, summary.all_nodes)
    return Words(title, text, held_up_step(advice.kind, advice.cause, case))


def _hung(advice: e.Advice, hang: Holdup, summary: Summary) -> Words:
    text = f"{_names(hang.refs, summary)} did no work for {span(hang.seconds)}"
    if len(summary.hangs) > 1:
        text += f", in the longest of {len(summary.hangs)} hangs"
    if hang.suspects:
        odd = "one out is" if len(hang.suspects) == 1 else "ones out are"
        text += f"; the odd {odd} {_names(hang.suspects, summary)}"
    ranks = *_ranks(hang.processes, summary), places(p for p in hang.processes if not p.suspect)
    text = sentences(f"{text}.", *ranks, _phases(advice.where, summary))
    return _stall(advice, summary, ADVICE["hang"].text, text, hang.suspects)


def _held_up(advice: e.Advice, waited: e.Waited, summary: Summary) -> Words:
    waiters, suspects = _names(waited.waiters, summary), _names(advice.gpus, summary)
    seconds = waited.seconds
    lead = f"for {span(seconds)}, {waiters}" if seconds else f"{waiters} read busy but"
    because = f", {CAUSES[advice.cause].text}" if advice.cause in CAUSES else ""
    evidence = sentences(
        f"{lead} waited {of_the_time(waited.share)} for {suspects}{because}.",
        _phases(advice.where, summary),
        "" if advice.holdups or _by_stacks(advice) else "The run is too short to prove it.",
        *_ranks(advice.processes, summary),
    )
    title = f"{suspects} {agree(advice.gpus, 'hold')} the rest up"
    return _stall(advice, summary, title, evidence, advice.gpus)


def _waited(advice: e.Advice, waited: e.Waited, summary: Summary) -> Words:
    refs, names = advice.gpus, _names(advice.gpus, summary)
    share = of_the_time(waited.share) + (f" for {span(waited.seconds)}" if waited.seconds else "")
    subject = names if len(refs) < len(summary.gpus) else f"The GPU{'s' * (len(refs) > 1)}"
    why = CAUSES["turns"].text if advice.cause else "no GPU here is shown to be the cause"
    measured = summary.waits or any(SM_ACTIVITY in summary.readings.get(r, ()) for r in refs)
    is_proven = measured or _by_stacks(advice)
    doubt = "" if is_proven else "Work that merely became lighter can look the same."
    ranks = _ranks(advice.processes, summary)
    evidence = sentences(f"{names} read busy but waited {share}.", doubt, *ranks)
    why = f"; {ports}" if (ports := _ports(advice, summary)) else f", and {why}"
    return _stall(advice, summary, f"{subject} {agree(refs, 'wait')} {share}{why}", evidence)


def _by_stacks(advice: e.Advice) -> bool:
    return any(one.waited for one in advice.processes)


def _ranks(processes: Sequence[Diagnosis], summary: Summary) -> Iterator[str]:
    """What the samples show of the ranks that matter. Those with a cause come first."""
    yield turns_text(processes)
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


def _place(advice: e.Advice, worst: e.Bottleneck, summary: Summary) -> str:
    parts = [] if worst.phase is None else [f'in phase "{worst.phase}"']
    if worst.gpu and len(summary.gpus) > 1:
        one, everyone = _names([worst.gpu], summary), _names(advice.gpus, summary)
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
    return f"{capital(names)} {agree(late, 'hold')} the rest up", capital(
        f"{_rank_names(others)} {agree(others, 'wait')} about {wait:.0%} of the time for {names}, "
        f"which {agree(late, 'arrive')} last and so {agree(late, 'spend')} {inside.value:.0%} of "
        f"the time in collectives, against {inside.of:.0%}. "
        f"{'It is' if len(late) == 1 else 'They are'} {CAUSES[part.name].text} for "
        f"{part.value:.0%} of the time, against {part.of:.0%}."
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
