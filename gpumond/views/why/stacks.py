"""The whole stack of every thread of a job. Ranks that have the same stack share its lines."""

from collections.abc import Iterator

from gpumond.analysis.why import Answer
from gpumond.analysis.why_ranks import Process
from gpumond.detect.ranks.places import since_start
from gpumond.model.grouping import grouped
from gpumond.model.rank import Stack
from gpumond.model.text import printable
from gpumond.wording.why import names


def whole_stacks(answer: Answer) -> str:
    """Main threads come first, in the order of the screen."""
    threads = sorted(_threads(answer), key=lambda thread: thread[1] != "main thread")
    alike = grouped(
        ((one.program, name, _lines(stack)), (one, stack)) for one, name, stack in threads
    )
    lines = ["Stacks, with the most recent call last:"] if alike else ["No stack could be read."]
    for (program, name, _), members in alike.items():
        whose = names([one for one, _ in members])
        lines += ["", f"{', '.join(filter(None, (program, whose, name)))}:"]
        lines += (f"  {c.function} ({c.file}:{c.line})" for c in reversed(members[0][1]))
    return "\n".join(map(printable, lines))


def _lines(stack: Stack) -> object:
    """A file's folder may differ between nodes."""
    return tuple((call.file.rpartition("/")[2], call.line) for call in stack)


def _threads(answer: Answer) -> Iterator[tuple[Process, str, Stack]]:
    """Each process's threads as they were when it had the stack that the screen shows."""
    others = {
        (node.node, task.pid, task.stack): task.threads
        for node in answer.nodes
        for _, samples in node.rounds
        for sample in samples
        for task in (sample.main, *sample.loaders)
    }
    for rank in (one for group in answer.groups for one in group):
        for one in rank, *rank.loaders:
            if one.stack:
                prefix = "" if one is rank else "loader worker, "
                yield rank, f"{prefix}main thread", since_start(one.stack)
                for thread in others.get((rank.diagnosis.node or "", one.pid, one.stack), ()):
                    yield rank, f"{prefix}thread {thread.name}".rstrip(), thread.stack
