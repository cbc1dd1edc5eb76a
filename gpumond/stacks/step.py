"""Has Slurm run one task on each node of a job, and collects what they saw."""

import contextlib
import os
import selectors
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import gpumond
from gpumond.jobs.slurm.config import SlurmConfig, find_program
from gpumond.model.errors import UserError
from gpumond.model.node_samples import NodeSamples
from gpumond.stacks.processes import OWN_MARK
from gpumond.stacks.queue import Row
from gpumond.stacks.wire import Receiver

OWN_SECONDS = 3.5  # of the command's time, for starting and judging
JUDGING_SECONDS = 0.02  # more for each node, so a large job waits less
LEAST_SECONDS = 9.0  # what a crowded node needs, however long squeue took
END_SECONDS = 0.5
MAX_LINE = 2**12

_OPTIONS = (
    # It shares all that the job has, so it waits for no free CPU, GPU or memory.
    "--overlap", "--whole", "--mem=0", "--cpu-bind=none", "--ntasks-per-node=1",
    # One node's failure does not end the others' tasks.
    "--kill-on-bad-exit=0", "--no-kill", "--wait=0",
    "--input=none", "--mpi=none", "--export=ALL", "--chdir=/", "--job-name=gpumond-why", "--quiet",
)  # fmt: skip
_LAUNCH = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from gpumond.stacks.node import main; main(*sys.argv[2:])"
)
# srun takes its defaults from these, and inside a job they describe another step.
_INHERITED = "SLURM_", "SLURMD_", "SRUN_"
_NEEDED = "SLURM_JWT", "SLURM_CONF_SERVER", "SLURM_SACK_"


def looks_of(
    config: SlurmConfig, parts: Sequence[Row], ask_ras: bool, due: float
) -> tuple[list[NodeSamples], dict[str, str]]:
    """What the nodes saw in time and, for each of the others, why there is nothing."""
    nodes = list(dict.fromkeys(node for part in parts for node in part.nodes))
    receiver, complaints, silence = Receiver(), [], "srun ended without its answer"
    deadline = due - OWN_SECONDS - JUDGING_SECONDS * len(nodes)
    deadline = max(deadline, time.monotonic() + LEAST_SECONDS)
    with contextlib.ExitStack() as stack:
        ready = stack.enter_context(selectors.DefaultSelector())
        for part in parts:
            child = _srun(config, part, nodes[0] if ask_ras else "")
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
    """The first error is the cause; srun's later ones only follow from it."""
    first = next((text for text in complaints if "error" in text.lower()), None)
    if first and "execve" in first:
        return f"gpumond must be at the same path on the nodes ({first})"
    return first


def _srun(config: SlurmConfig, part: Row, ras_node: str) -> "subprocess.Popen[bytes]":
    if not (srun := find_program("srun")):
        raise UserError("srun was not found; on the job's node, use `gpumond why --pid PID`")
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_INHERITED) or name.startswith(_NEEDED)
    }
    leader, _, component = part.id.partition("+")
    job = (
        (f"--jobid={leader}", f"--het-group={component}")
        if component
        else (f"--jobid={part.number}",)
    )
    size = len(part.nodes)
    task = sys.executable, "-c", _LAUNCH, str(Path(gpumond.__file__).parents[1])
    return subprocess.Popen(
        [
            *(srun, *job, f"--nodes={size}", f"--ntasks={size}", *_OPTIONS),
            *(*task, part.number, ras_node),
        ],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment | {"SLURM_CONF": str(config.conf), OWN_MARK: "1"},
        start_new_session=True,
    )


def _end(child: "subprocess.Popen[bytes]") -> None:
    """At SIGTERM srun cancels its own step, and no other. It is left to do that in its own time."""
    try:
        child.wait(END_SECONDS)
    except subprocess.TimeoutExpired:
        child.terminate()
    if child.stdout:
        child.stdout.close()
