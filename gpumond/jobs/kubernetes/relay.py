"""What srun is to Slurm: one process that runs a task in many pods, each through `kubectl exec`.

An image seldom has gpumond, so each task is first sent our code and py-spy, as a zip file.
"""

import asyncio
import importlib.util
import io
import json
import os
import signal
import zipfile
from asyncio.subprocess import PIPE
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import gpumond
from gpumond.host.stacks import py_spy
from gpumond.model.job import NODE_FAILED

AT_ONCE = 64  # kubectl processes
NO_PYTHON = 86
_READY = b"gpumond-ready\n"

# The job's own interpreter may not be on PATH. Names are arguments, and never part of the script.
_FIND_PYTHON = f"""export GPUMOND_POD="$1" GPUMOND_POD_MOUNT="$2" PYTHONDONTWRITEBYTECODE=1; shift 2
fits='import sys; sys.exit(sys.version_info < (3, 10))'
python3 -ISc "$fits" 2>/dev/null && exec python3 -IBSc "$@"
for link in /proc/[0-9]*/exe; do python=$(readlink "$link"); case ${{python##*/}} in python3*)
"$python" -ISc "$fits" 2>/dev/null && exec "$python" -IBSc "$@";; esac; done; exit {NO_PYTHON}"""
# The zip file stays in memory, so the root may be read-only and nothing is left behind.
# Conda's Python has no os.memfd_create.
_RECEIVE = f"""import ctypes, os, signal, sys
file, left = ctypes.CDLL(None).memfd_create(b"gpumond", 1), int(sys.argv.pop(1))
file < 0 and sys.exit("it may not make a file in memory")
signal.alarm(600); os.write(1, {_READY!r})
while left: left -= os.write(file, os.read(0, left) or sys.exit(1))
signal.alarm(0); sys.path.insert(0, f"/proc/{{os.getpid()}}/fd/{{file}}")
from gpumond.jobs.kubernetes.guest import main; main()"""
_ADD_CONTAINER = (
    "add a container: `kubectl debug -n {0.namespace} {0.pod} --target={0.container} -c gpumond "
    "--profile=general --image=python:3.12-slim -- sleep 600`"
)


class Target(NamedTuple):
    node: str  # our name for it
    namespace: str
    pod: str
    container: str
    mount: str  # tells the job's processes from those of other containers, where it sees those
    problem: str  # why it cannot be looked into


def main(program: str, *targets: str) -> None:
    relay = _Relay(json.loads(program))
    with suppress(asyncio.CancelledError):
        asyncio.run(relay.run([Target(*json.loads(target)) for target in targets]))


class _Relay:
    def __init__(self, program: list[str]) -> None:
        self._program, self._bundle = program, _bundle()
        self._places = asyncio.Semaphore(AT_ONCE)
        self._listeners: set[asyncio.StreamWriter] = set()

    async def run(self, targets: list[Target]) -> None:
        """Until every task has ended, or our own input has."""
        loop = asyncio.get_running_loop()
        everything = asyncio.gather(*map(self._visit, targets))

        def pass_on() -> None:
            if not (chunk := os.read(0, 2**12)):
                loop.remove_reader(0)
                everything.cancel()
            for listener in self._listeners:
                if not listener.is_closing():
                    listener.write(chunk)

        loop.add_reader(0, pass_on)
        loop.add_signal_handler(signal.SIGTERM, everything.cancel)
        await everything

    async def _visit(self, target: Target) -> None:
        async with self._places:
            try:
                problem = target.problem or await self._exec(target)
            except OSError as error:
                problem = f"cannot start kubectl: {error.strerror}"
        if problem:
            _send(f"{NODE_FAILED} {target.node} {problem}\n".encode())

    async def _exec(self, target: Target) -> str:
        """Why the task failed, if it did."""
        where = f"--namespace={target.namespace}", f"--container={target.container}"
        script = "sh", "-c", _FIND_PYTHON, "sh", target.node, target.mount
        child = await asyncio.create_subprocess_exec(
            *("kubectl", "exec", "--stdin", *where, f"pod/{target.pod}", "--", *script),
            *(_RECEIVE, str(len(self._bundle)), *self._program),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
        )
        assert child.stdin and child.stdout and child.stderr
        try:
            talk = self._talk(child.stdin, child.stdout)
            said, _ = await asyncio.gather(_last_words(child.stderr), talk)
            return _explain(target, said, code) if (code := await child.wait()) else ""
        finally:
            with suppress(ProcessLookupError):
                child.kill()  # the task ends with its input
            await child.wait()

    async def _talk(self, stdin: asyncio.StreamWriter, stdout: asyncio.StreamReader) -> None:
        """Sends only once the task is ready: kubectl hangs if it ends with much input unread."""
        rest = b""
        while chunk := await stdout.read(2**16):
            # Whole lines, so that those of two pods do not mix.
            lines, end, rest = (rest[-(2**12) :] + chunk).rpartition(b"\n")
            if stdin not in self._listeners and _READY in lines + end:
                stdin.write(self._bundle)
                self._listeners.add(stdin)
            else:
                _send(lines + end)


async def _last_words(errors: asyncio.StreamReader) -> str:
    tail = b""
    while chunk := await errors.read(2**16):
        tail = (tail + chunk)[-(2**12) :]
    lines = filter(None, tail.decode(errors="replace").splitlines()[::-1])
    return next((line for line in lines if not line.startswith("command terminated")), "")


def _explain(target: Target, said: str, code: int) -> str:
    if code == NO_PYTHON or '"sh": executable file not found' in said:
        lack = "Python 3.10 or later" if code == NO_PYTHON else "shell"
        return f"it has no {lack}, so {_ADD_CONTAINER.format(target)}"
    if "pods/exec" in said and "forbidden" in said.lower():
        rule = "`get` and `create` on pods/exec"
        return f"you may not use `kubectl exec`; ask for {rule} in namespace {target.namespace}"
    return said[:400].rstrip(".") or f"kubectl exec ended with status {code}"


def _send(data: bytes) -> None:
    with suppress(BrokenPipeError), open(1, "wb", closefd=False) as output:
        output.write(data)


def _bundle() -> bytes:
    package, data = Path(gpumond.__file__).parent, io.BytesIO()
    files = {str(path.relative_to(package.parent)): path for path in package.rglob("*.py")}
    nvml = importlib.util.find_spec("pynvml")
    others = {"pynvml.py": nvml and nvml.origin, "py-spy": py_spy()}
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as bundle:
        for name, path in {**files, **others}.items():
            if path:
                bundle.write(path, name)
    return data.getvalue()
