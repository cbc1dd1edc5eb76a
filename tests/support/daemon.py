"""Runs the real daemon, and reads it as its users do.

with Daemon(tmp_path, "--interval", "200ms", env=nvml.env) as daemon:
    wait_for(lambda: daemon.value("gpumond_gpu_up", gpu="0") == 1)
"""

import json
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

GPUMOND = [sys.executable, "-m", "gpumond"]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not true within {seconds} s"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def gpumond(*args, **options):
    command = [*GPUMOND, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def samples(text, name=None, **labels):
    return [
        sample
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if name in (None, sample.name) and labels.items() <= sample.labels.items()
    ]


def children(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(FileNotFoundError, ProcessLookupError):  # the thread has just ended
            found += map(int, path.read_text().split())
    return found


class Daemon:
    def __init__(self, folder, *args, env=None, command=GPUMOND):
        Path(folder).mkdir(exist_ok=True)
        self.state_dir, self._log = Path(folder, "state"), Path(folder, "daemon.log")
        own = ["--web.listen-address", "127.0.0.1:0", "--state-dir", self.state_dir]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "run", *own, *map(str, args)], stderr=log, env=env
            )
        try:
            wait_for(lambda: self.process.poll() is not None or self.log("listening"))
            assert self.process.poll() is None, self._log.read_text()
        except BaseException:
            self.process.kill()
            raise
        self.address, self.url = map(self.log("listening")[0].get, ("address", "url"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(10)
        finally:
            self.process.kill()

    def log(self, event=None):
        lines = self._log.read_text().split("\n")[:-1]
        entries = [json.loads(line) for line in lines if line.startswith("{")]
        return [entry for entry in entries if event in (None, entry["event"])]

    def get(self, path):
        """The status code and the body."""
        try:
            with _DIRECT.open(self.url + path, timeout=10) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def samples(self, name=None, **labels):
        lines = self.get("/metrics")[1].split("\n")
        text = "\n".join(line for line in lines if line.startswith(name or ""))
        return samples(text, name, **labels)

    def value(self, name, **labels):
        """The value of the one series that matches, or None."""
        found = self.samples(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def status(self):
        return json.loads(self.get("/api/v1/status")[1])

    def command(self, name, *args, **options):
        return gpumond(name, "--state-dir", self.state_dir, *args, **options)
