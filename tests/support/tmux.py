"""A terminal for tests: one pane of a tmux server of their own."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from tests.support.daemon import wait_for


class Tmux:
    def __init__(self, *command, env=None, size=(80, 24)):
        """A shell stays behind the command, and prints its exit code."""
        self._folder = tempfile.TemporaryDirectory()
        variables = {"LC_ALL": "C.UTF-8"} | (env or {})
        words = ["env", *(f"{name}={value}" for name, value in variables.items()), *command]
        script = f"trap : INT; {shlex.join(map(str, words))}; echo exit code $?; stty -a; exec cat"
        self.run("new-session", "-d", "-x", size[0], "-y", size[1], "sh", "-c", script)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.run("capture-pane", "-p", check=False))
        self.run("kill-server", check=False)
        self._folder.cleanup()

    def run(self, *words, check=True):
        tmux = "tmux", "-u", "-f", os.devnull, "-S", Path(self._folder.name, "socket")
        command = list(map(str, (*tmux, *words)))
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=check).stdout

    def text(self, *options):
        return self.run("capture-pane", "-p", *options)

    def press(self, *keys):
        self.run("send-keys", *keys)

    def shows(self, *texts, seconds=40):
        """Waits for a screen that has all of them, and returns it."""

        def found():
            screen = self.text()
            return all(text in screen for text in texts) and screen

        return wait_for(found, seconds)
