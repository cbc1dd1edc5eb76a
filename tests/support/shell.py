"""A real process to look at in /proc."""

import subprocess
from contextlib import contextmanager


@contextmanager
def idle_shell(env=None):
    """It has exited when the block ends."""
    pipe = subprocess.PIPE
    with subprocess.Popen(["sh", "-c", "echo; read _"], stdin=pipe, stdout=pipe, env=env) as shell:
        shell.stdout.readline()  # Popen returns before the exec has finished
        yield shell
