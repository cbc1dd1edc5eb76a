"""An answer on one screen, however many ranks it has."""

import textwrap
from collections.abc import Callable, Sequence

from gpumond.analysis.why import Answer, Group, names
from gpumond.model.text import count, gpu_names, printable
from gpumond.stacks.queue import listed
from gpumond.wording.ranks import capital
from gpumond.wording.terminal import WIDTH

HEIGHT = 24
FEWEST_GROUPS = 4  # lines; what else there is to say gives way to them
LOADER_LINES = 3
NOTE_LINES = 5
MAX_NAMED = 2  # processes, in a group's line


def screen(answer: Answer) -> str:
    verdict = _wrapped(answer.verdict, 4)
    advice = _wrapped(f"Next: {answer.advice}", 2) if answer.advice else []
    gaps = _section("Could not judge:", answer.unchecked, NOTE_LINES)
    if not answer.ranks:
        return "\n".join([*verdict, *gaps])
    nodes = len({one.diagnosis.node for one in answer.ranks})
    extent = f"{count(len(answer.ranks), 'rank')} on {count(nodes, 'node')}"
    head = [*verdict, "", f"{capital(answer.subject)}, {extent}, over {answer.seconds:.0f} s:"]
    room = HEIGHT - len(head) - len(gaps) - len(advice) - 1
    said = [line for look in answer.looks for line in look.nccl]
    nccl = _section("NCCL says:", said, max(2, room - FEWEST_GROUPS - LOADER_LINES - 2))
    room -= len(nccl)
    for_loaders = max(1, min(LOADER_LINES, room - FEWEST_GROUPS - 1))
    loaders = _lines(answer.loader_groups, _loaders, for_loaders)
    loaders = ["Loader workers:", *loaders] if loaders else []
    groups = _lines(answer.groups, _ranks, max(FEWEST_GROUPS, room - len(loaders)))
    tail = [*nccl, *gaps, *advice]
    return "\n".join([*head, *groups, *loaders, *[""] * bool(tail), *tail])


def _lines(groups: Sequence[Group], describe: Callable[[Group], str], room: int) -> list[str]:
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


def _ranks(group: Group) -> str:
    text = f"{_whose(group)}: {group.where}{_cpu(group)}"
    if not group.odd:
        return text + "".join({" (stopped)" for task in group.tasks if task.state == "stopped"})
    found = [one.diagnosis for one in group.members]
    if len(found) > MAX_NAMED:
        return f"{text}  <- odd, on {listed(list(dict.fromkeys(one.node or '' for one in found)))}"
    places = (
        f"{one.node} pid {one.pid}" + (f" {gpu_names([one.gpu.index])}" if one.gpu else "")
        for one in found
    )
    return f"{text}  <- odd: {', '.join(places)}"


def _loaders(group: Group) -> str:
    return f"{count(len(group.tasks), 'worker')} of {_whose(group)}: {group.where}{_cpu(group)}"


def _whose(group: Group) -> str:
    programs = {one.program for one in group.members}
    program = programs.pop() if len(programs) == 1 else ""
    return f"{program}, {names(group.members)}" if program else names(group.members)


def _cpu(group: Group) -> str:
    """For want of a stack."""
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
