"""An answer on one screen, however many ranks it has."""

import textwrap
from collections.abc import Callable, Sequence

from gpumond.analysis.why import Answer, RankGroup
from gpumond.model.text import abridged, count, gpu_names, printable
from gpumond.wording.ranks import capital
from gpumond.wording.terminal import WIDTH
from gpumond.wording.why import advice, names, subject, unchecked, verdict, where

HEIGHT = 24
FEWEST_GROUPS = 4  # lines that the groups of ranks get, however much else there is to say
LOADER_LINES = 3
NOTE_LINES = 5
MAX_NAMED = 2  # processes, in a group's line


def screen(answer: Answer, is_over: bool = False) -> str:
    """`is_over` says that the job will have ended when this is read."""
    lead = _wrapped(verdict(answer), 4)
    step = _wrapped(f"Next: {text}", 2) if (text := advice(answer, is_over)) else []
    gaps = _section("Could not judge:", list(unchecked(answer)), NOTE_LINES)
    if not answer.ranks:
        return "\n".join([*lead, *gaps])
    nodes = len({one.diagnosis.node for one in answer.ranks})
    extent = f"{count(len(answer.ranks), 'rank')} on {count(nodes, 'node')}"
    head = [*lead, "", f"{capital(subject(answer))}, {extent}, over {answer.seconds:.0f} s:"]
    room = HEIGHT - len(head) - len(gaps) - len(step) - 1
    said = [line for node in answer.nodes for line in node.nccl]
    nccl = _section("NCCL says:", said, max(2, room - FEWEST_GROUPS - LOADER_LINES - 2))
    room -= len(nccl)
    for_loaders = max(1, min(LOADER_LINES, room - FEWEST_GROUPS - 1))
    loaders = _lines(answer.loader_groups, _loaders, for_loaders)
    loaders = ["Loader workers:", *loaders] if loaders else []
    groups = _lines(answer.groups, _ranks, max(FEWEST_GROUPS, room - len(loaders)))
    tail = [*nccl, *gaps, *step]
    return "\n".join([*head, *groups, *loaders, *[""] * bool(tail), *tail])


def _lines(
    groups: Sequence[RankGroup], describe: Callable[[RankGroup], str], room: int
) -> list[str]:
    """Where they do not fit, the largest stays, since it shows what is usual."""
    if len(groups) <= room:
        return [_clipped(describe(group)) for group in groups]
    usual = max(reversed(groups), key=lambda group: len(group.members))
    others = [group for group in groups if group is not usual]
    first, rest = others[: max(0, room - 2)], others[max(0, room - 2) :]
    if room == 1:
        return [_clipped(f"{describe(groups[0])}; more in --json")]
    ranks = len({id(one) for group in rest for one in group.members})
    more = f"... {count(ranks, 'rank')} in {count(len(rest), 'more place')}; --json has them all"
    return list(map(_clipped, (*map(describe, first), more, describe(usual))))


def _ranks(group: RankGroup) -> str:
    text = f"{_whose(group)}: {where(group)}{_cpu(group)}"
    if not group.odd:
        return text + "".join({" (stopped)" for task in group.tasks if task.state == "stopped"})
    found = [one.diagnosis for one in group.members]
    if len(found) > MAX_NAMED:
        return f"{text}  <- odd, on {abridged(one.node or '' for one in found)}"
    places = (
        f"{one.node} pid {one.pid}" + (f" {gpu_names([one.gpu.index])}" if one.gpu else "")
        for one in found
    )
    return f"{text}  <- odd: {', '.join(places)}"


def _loaders(group: RankGroup) -> str:
    return f"{count(len(group.tasks), 'worker')} of {_whose(group)}: {where(group)}{_cpu(group)}"


def _whose(group: RankGroup) -> str:
    programs = {one.program for one in group.members}
    program = programs.pop() if len(programs) == 1 else ""
    return f"{program}, {names(group.members)}" if program else names(group.members)


def _cpu(group: RankGroup) -> str:
    """The CPU use of processes that have no stack to show."""
    used = [task.cpu_ratio for task in group.tasks if task.cpu_ratio is not None and not task.place]
    if not used:
        return ""
    ends = dict.fromkeys(f"{100 * ratio:.0f}" for ratio in (min(used), max(used)))
    return f", {'-'.join(ends)}% of a CPU"


def _section(title: str, sentences: Sequence[str], room: int) -> list[str]:
    lines = [line for sentence in sentences for line in _wrapped(sentence, 3, "  ")]
    if len(lines) > room:
        lines[room - 1 :] = ["  ... --json has the rest"]
    return [title, *lines] if lines else []


def _wrapped(text: str, most: int, indent: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
        max_lines=most,
        placeholder=" ...",
    )


def _clipped(text: str) -> str:
    line = f"  {printable(text)}"
    return line if len(line) <= WIDTH else f"{line[: WIDTH - 3]}..."
