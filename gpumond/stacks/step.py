"""Has the scheduler run one task on each node of a job, and collects what they saw."""

import contextlib
import os
import selectors
import subprocess
import sys
import time
from pathlib import Path

import gpumond
from gpumond.jobs.scheduler import RunningJob
from gpumond.model.node_samples import NodeSamples
from gpumond.stacks.wire import Receiver

OWN_SECONDS = 3.5  # of the command's time, for starting and judging
JUDGING_SECONDS = 0.02  # more for each node, so a large job waits less
LEAST_SECONDS = 9.0  # what a crowded node needs, however long finding the job took
END_SECONDS = 0.5
MAX_LINE = 2**12

_LAUNCH = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from gpumond.stacks.node import main; main(*sys.argv[2:])"
)


def sample_job(
    job: RunningJob, ask_ras: bool, due: float
) -> tuple[list[NodeSamples], dict[str, str]]:
    """What the nodes saw in time and, for each of the others, why there is nothing."""
    nodes = job.nodes
    task = sys.executable, "-c", _LAUNCH, str(Path(gpumond.__file__).parents[1])
    receiver, complaints, silence = Receiver(), [], "its task ended without an answer"
    deadline = due - OWN_SECONDS - JUDGING_SECONDS * len(nodes)
    deadline = max(deadline, time.monotonic() + LEAST_SECONDS)
    with contextlib.ExitStack() as stack:
        ready = stack.enter_context(selectors.DefaultSelector())
        for child in job.run(lambda job_id: (*task, job_id, nodes[0] if ask_ras else "")):
            stack.callback(_end, child)
            ready.register(child.stdout or 0, selectors.EVENT_READ, bytearray())
        while ready.get_map() and len(receiver.looks) + len(receiver.unread) < len(nodes):
            if (left := deadline - time.monotonic()) <= 0:
                silence = "no answer in time"
                break
            for key, _ in ready.select(left):
                if not (chunk := os.read(key.fd, 2**16)):
                    ready.unregister(key.fileobj)
                *whole, rest = (key.data + (chunk or b"\n")).split(b"\n")
                key.data[:] = rest[-MAX_LINE:]
                texts = (line.decode(errors="replace").strip() for line in whole)
                complaints += [text[:200] for text in texts if text and not receiver.take(text)]
    why = _cause(complaints) or silence
    missing = {n: receiver.unread.get(n, why) for n in nodes if n not in receiver.looks}
    return [receiver.looks[node] for node in nodes if node in receiver.looks], missing


def _cause(complaints: list[str]) -> str | None:
    """The first error is the cause; the later ones only follow from it."""
    first = next((text for text in complaints if "error" in text.lower()), None)
    if first and "execve" in first:
        return f"gpumond must be at the same path on the nodes ({first})"
    return first


def _end(child: "subprocess.Popen[bytes]") -> None:
    """At SIGTERM it cancels our tasks, and no others. It is left to do that in its own time."""
    try:
        child.wait(END_SECONDS)
    except subprocess.TimeoutExpired:
        child.terminate()
    if child.stdout:
        child.stdout.close()
