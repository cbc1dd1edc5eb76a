"""Input that never ends is refused at its stated limit, under a cap on memory and CPU time."""

import contextlib
import itertools
import subprocess

import pytest

from tests.support.daemon import GPUMOND

pytestmark = pytest.mark.system

CAPS = ["prlimit", f"--as={400 * 2**20}", "--cpu=30"]
HEADER = "time,index,util,power\n"
RECORDING = '{"format":"gpumond-recording","version":1}\n'
KERNEL = '{{"ph":"X","cat":"kernel","name":"k{n}","ts":{n},"dur":1}},'
LOG, TRACE = ("analyze", "-"), ("report", "--kernels", "/dev/stdin")
ENDLESS = {  # the command, its input's start, what follows again and again, and the refusal
    "line": (LOG, HEADER, "1" * 4096, "1 MiB"),
    "line of a recording": (LOG, RECORDING, "[" * 4096, "1 MiB"),
    "columns": (
        LOG,
        "time,util,power" + ",x" * 5000 + "\n",
        "{n},1,100" + ",1" * 5000 + "\n",
        "4096",
    ),
    "GPUs": (LOG, HEADER, "0,{n},1,100\n", "256"),
    "one moment": (LOG, HEADER, "0,0,1,100\n", "stood still"),
    "steps back": (LOG, HEADER, "0,0,1,100\n1,0,1,100\n100,0,1,100\n", "1000 times"),
    "event": (TRACE, '[{"name":"', "x" * 4096, "16.0 MiB"),
    "kernel names": (TRACE, "[", KERNEL, "100000"),
    "configuration": (("run", "--config", "/dev/stdin"), "", "#" * 4096, "1 MiB"),
}


@pytest.mark.parametrize("case", ENDLESS)
def test_it_is_refused_in_one_line(case):
    words, start, more, named = ENDLESS[case]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*CAPS, *GPUMOND, *words], bufsize=0, **pipes) as process:
        with contextlib.suppress(BrokenPipeError):
            for text in itertools.chain([start], (more.format(n=n) for n in itertools.count())):
                process.stdin.write(text.encode())
        said = process.stderr.read().decode()
    assert (process.returncode, said.count("\n")) == (2, 1), said
    assert named in said
