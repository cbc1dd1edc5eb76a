"""An answer on one screen, however many ranks it has."""

from collections.abc import Callable, Sequence

from gpumond.analysis.why import Answer, Group, count_ranks
from gpumond.detect.constants import STILL
from gpumond.model.text import abridged, count, gpu_names, printable
from gpumond.wording import stack_time
from gpumond.wording.ranks import capital
from gpumond.wording.terminal import WIDTH, wrapped_lines
from gpumond.wording.why import advice, names, subject, unchecked, verdict, where

HEIGHT = 24
FEWEST_GROUPS = 4  # lines that the groups of ranks get, however much else there is to say
MOVING_GROUPS = 6  # that are listed before shares of time get their lines
LOADER_LINES = 3
NOTE_LINES = 5
TOP_LINES = 3
MAX_NAMED = 2  # processes, in a group's line


def screen(answer: Answer, is_over: bool = False) -> str:
    """`is_over` says that the job will have ended when this is read."""
    lead = wrapped_lines(verdict(answer), 4)
    step = wrapped_lines(f"Next: {text}", 2) if (text := advice(answer, is_over)) else []
    gaps = _section("Could not judge:", list(unchecked(answer)), NOTE_LINES)
    if not answer.ranks:
        return "\n".join([*lead, *gaps])
    nodes = len({one.diagnosis.node for one in answer.ranks})
    extent = f"{count(len(answer.ranks), 'rank')} on {count(nodes, answer.node_noun)}"
    head = [*lead, "", f"{capital(subject(answer))}, {extent}, over {answer.seconds:.0f} s:"]
    room = HEIGHT - len(head) - len(gaps) - len(step) - 1
    nccl = _section("NCCL says:", answer.nccl, max(2, room - FEWEST_GROUPS - LOADER_LINES - 2))
    room -= len(nccl)
    for_loaders = max(1, min(LOADER_LINES, room - FEWEST_GROUPS - 1))
    loaders = _lines(answer.loader_groups, _loaders, for_loaders)
    loaders = ["Loader workers:", *loaders] if loaders else []
    room -= len(loaders)
    # Where ranks move, their shares say more than a long list of where each was most.
    listed = len(answer.groups) if answer.stillness >= STILL else MOVING_GROUPS
    shares = _time_shares(answer, room - min(listed, len(answer.groups)))
    groups = _lines(answer.groups, _ranks, max(FEWEST_GROUPS, room - len(shares)))
    tail = [*nccl, *gaps, *step]
    return "\n".join([*head, *groups, *loaders, *shares, *[""] * bool(tail), *tail])


def _lines(groups: Sequence[Group], describe: Callable[[Group], str], room: int) -> list[str]:
    """Where they do not fit, the largest stays, since it shows what is usual."""
    if len(groups) <= room:
        return [_clipped(describe(group)) for group in groups]
    usual = max(reversed(groups), key=count_ranks)
    others = [group for group in groups if group is not usual]
    first, rest = others[: max(0, room - 2)], others[max(0, room - 2) :]
    if room == 1:
        return [_clipped(f"{describe(groups[0])}; more in --json")]
    ranks = count_ranks(one for group in rest for one in group)
    more = f"... {count(ranks, 'rank')} in {count(len(rest), 'more place')}; --json has them all"
    return list(map(_clipped, (*map(describe, first), more, describe(usual))))


def _time_shares(answer: Answer, room: int) -> list[str]:
    """For as many groups of ranks as there is room for."""
    groups = answer.time_groups(loaders=False)
    found = [stack_time.shares_json(one) for one in groups if one.margin]
    for most in range(min(len(found), room), 0, -1):
        shown, more = stack_time.shortened(found, most)
        lines = [f"{stack_time.TITLE}:"]
        for group in shown:
            lines += wrapped_lines(stack_time.summary_line(group), 2, "  ")
            lines += wrapped_lines(stack_time.lines_text(group, TOP_LINES), 2, "    ")
        if len(lines := lines + wrapped_lines(more, 1, "  ")) <= room:
            return lines
    return []


def _ranks(group: Group) -> str:
    text, found = _whose_and_where(group), [one.diagnosis for one in group]
    if not found[0].suspect:
        return f"{text} (stopped)" if any(one.state == "stopped" for one in group) else text
    if len(found) > MAX_NAMED:
        return f"{text}  <- odd, on {abridged(one.node or '' for one in found)}"
    places = (
        f"{one.node} pid {one.pid}" + (f" {gpu_names([one.gpu.index])}" if one.gpu else "")
        for one in found
    )
    return f"{text}  <- odd: {', '.join(places)}"


def _loaders(group: Group) -> str:
    return f"{count(len(group), 'worker')} of {_whose_and_where(group)}"


def _whose_and_where(group: Group) -> str:
    """With the CPU use of processes that have no stack to show."""
    text, program = f"{names(group)}: {where(group[0])}", group[0].program
    if program and all(one.program == program for one in group):
        text = f"{program}, {text}"
    if used := [one.cpu_ratio for one in group if one.cpu_ratio is not None and not one.place]:
        ends = dict.fromkeys(f"{100 * ratio:.0f}" for ratio in (min(used), max(used)))
        text += f", {'-'.join(ends)}% of a CPU"
    return text


def _section(title: str, sentences: Sequence[str], room: int) -> list[str]:
    lines = [line for sentence in sentences for line in wrapped_lines(sentence, 3, "  ")]
    if len(lines) > room:
        lines[room - 1 :] = ["  ... --json has the rest"]
    return [title, *lines] if lines else []


def _clipped(text: str) -> str:
    line = f"  {printable(text)}"
    return line if len(line) <= WIDTH else f"{line[: WIDTH - 3]}..."
