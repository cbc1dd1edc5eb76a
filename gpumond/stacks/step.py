"""Has the scheduler run one task on each node of a job, and reads what the tasks print."""

import contextlib
import os
import selectors
import subprocess
from collections.abc import Iterator

from gpumond.host.programs import main_command
from gpumond.jobs.scheduler import RunningJob
from gpumond.model.rank import NodeSamples

END_SECONDS = 0.5
MAX_LINE = 2**12


class Step:
    """Runs `main(the job's id there, *arguments)` of a module on each node."""

    def __init__(self, job: RunningJob, module: str, *arguments: str) -> None:
        self._ready = selectors.DefaultSelector()
        self._children = list(job.run(lambda job_id: (*main_command(module), job_id, *arguments)))
        self.error: str | None = None  # the first that was printed; later ones follow from it
        for child in self._children:
            self._ready.register(child.stdout or 0, selectors.EVENT_READ, bytearray())
            if child.stdin:
                os.set_blocking(child.stdin.fileno(), False)

    @property
    def has_ended(self) -> bool:
        return not self._ready.get_map()

    def read(self, seconds: float) -> Iterator[str]:
        """The lines that the tasks have printed. It waits this long for the first."""
        for key, _ in self._ready.select(seconds):
            if not (chunk := os.read(key.fd, 2**16)):
                self._ready.unregister(key.fileobj)
            *whole, rest = (key.data + (chunk or b"\n")).split(b"\n")
            key.data[:] = rest[-MAX_LINE:]
            yield from filter(None, (line.decode(errors="replace").strip() for line in whole))

    def overhear(self, line: str) -> None:
        """Takes a line that is no message of ours."""
        if not self.error and "error" in (text := line[:200]).lower():
            elsewhere = f"gpumond must be at the same path on the nodes ({text})"
            self.error = elsewhere if "execve" in text else text

    def tell(self, line: str) -> None:
        """Writes to each task that still reads."""
        for stdin in filter(None, (child.stdin for child in self._children)):
            with contextlib.suppress(BrokenPipeError, BlockingIOError):
                os.write(stdin.fileno(), f"{line}\n".encode())

    def close(self) -> None:
        """At SIGTERM a child cancels our tasks and no others, which it does in its own time."""
        self._ready.close()
        for child in self._children:
            if child.stdin:
                child.stdin.close()
            try:
                child.wait(END_SECONDS)
            except subprocess.TimeoutExpired:
                child.terminate()
            if child.stdout:
                child.stdout.close()


def numbered(job: RunningJob, looks: list[NodeSamples]) -> list[NodeSamples]:
    """Where each node has one process and no launcher has numbered any, its index is the rank."""
    samples = [(look.node, one) for look in looks for _, its in look.rounds for one in its]
    processes = {(node, one.main.pid) for node, one in samples}
    is_one_each = len(processes) == len({node for node, _ in processes})
    if not job.indexes or not is_one_each or any(one.rank is not None for _, one in samples):
        return looks

    def with_rank(look: NodeSamples) -> NodeSamples:
        return look.changed(lambda one: one._replace(rank=job.indexes.get(look.node)))

    return list(map(with_rank, looks))
