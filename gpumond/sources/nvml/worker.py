"""The daemon's handles on NVML child processes. Every wait for one has a timeout."""

import contextlib
import math
import os
import pickle
import select
import subprocess
import sys
import time
from io import FileIO
from pathlib import Path
from typing import cast

import gpumond
from gpumond.model.poll import TierResult
from gpumond.model.readings import Tier
from gpumond.sources.nvml import messages
from gpumond.sources.nvml.inventory import Outage
from gpumond.sources.nvml.messages import LENGTH_BYTES, Reply, Request

CALL_TIMEOUT = 5.0
ATTACH_TIMEOUT = 10.0  # for a GPU's first calls, which wake it if nothing else holds it
START_TIMEOUT = 60.0

# The child gets our sys.path, so it need not run the site's start-up hooks (-S). The working
# directory is not added, since other users may be able to write to it.
_LAUNCH = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from gpumond.sources.nvml.child import main; main(int(sys.argv[1]))"
)
_MAX_REPLIES = 1000  # a job's clean-up can raise thousands of XIDs; the rest come in later polls
_GATHER_SECONDS = 0.003  # waking for each GPU's replies would cost more than reading them
_MAX_GAP_SECONDS = 3.0  # a longer gap between polls means that the daemon itself was stopped


class Worker:
    def __init__(self, request: messages.Open, patience: float = math.inf) -> None:
        self._patience = patience  # caps the timeouts of calls to one GPU
        paths = [*filter(None, sys.path), str(Path(gpumond.__file__).parents[1])]
        self.process = subprocess.Popen(
            [sys.executable, "-S", "-c", _LAUNCH, str(os.getpid()), *paths],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._requests = cast(FileIO, self.process.stdin)
        self._replies = cast(FileIO, self.process.stdout)
        self._readable = select.poll()
        self._readable.register(self._replies, select.POLLIN)
        self._buffer = b""
        self._timeout = START_TIMEOUT
        self.current_gpu: int | None = None
        self.crashed = False
        self.send(request)

    @property
    def hung(self) -> bool:
        cap = math.inf if self.current_gpu is None else self._patience
        return self.busy and self._silence >= min(self._timeout, cap)

    def send(self, request: Request) -> None:
        self.request, self.busy = request, True
        self._silence, self._polled_at = 0.0, time.monotonic()
        with contextlib.suppress(BrokenPipeError):  # `receive` will find it dead
            self._requests.write(messages.pack(request))

    def receive(self, timeout: float) -> list[Reply]:
        """The replies that have come, or come until the request is done or timeout runs out."""
        deadline = time.monotonic() + timeout
        replies: list[Reply] = []
        while not self.crashed:
            wait = max(0, deadline - time.monotonic()) if self.busy else 0
            if wait > _GATHER_SECONDS:
                time.sleep(_GATHER_SECONDS)
            ready = self._readable.poll(wait * 1000)
            now = time.monotonic()
            gap, self._polled_at = now - self._polled_at, now
            self._silence += min(gap, _MAX_GAP_SECONDS)
            if not ready:
                break
            replies += self._read_pipe()
            if len(replies) > _MAX_REPLIES:
                break
        return replies

    def kill(self) -> "subprocess.Popen[bytes]":
        """The process may linger: a call that sleeps in the kernel cannot be killed."""
        self.process.kill()
        self._requests.close()
        self._replies.close()
        return self.process

    def _read_pipe(self) -> list[Reply]:
        data = self._replies.read(2**16)
        self.crashed = not data
        self._buffer += data
        replies: list[Reply] = []
        while len(self._buffer) >= (
            end := LENGTH_BYTES + int.from_bytes(self._buffer[:LENGTH_BYTES], "big")
        ):
            replies += pickle.loads(self._buffer[LENGTH_BYTES:end])
            self._buffer = self._buffer[end:]
        for reply in replies:
            if not isinstance(reply, messages.Event):  # XIDs also come while a call hangs
                self._silence = 0
            if isinstance(reply, messages.Calling):
                self.current_gpu = reply.gpu
            elif isinstance(reply, messages.Started):
                self._timeout = ATTACH_TIMEOUT
            elif isinstance(reply, messages.Done):
                self.busy, self.current_gpu, self._timeout = False, None, CALL_TIMEOUT
        return replies


class Probe:
    """Retries a failed GPU in a child of its own, so that a hang cannot block the others."""

    def __init__(self, count: int | None, index: int | None, outage: Outage) -> None:
        self.index, self.outage, self._count = index, outage, count
        others = frozenset(other for other in range(count or 0) if other != index)
        self._tiers_read = 0
        self.worker = Worker(messages.Open(count, others))

    def recovered(self) -> bool | None:
        """None until it is known."""
        for reply in self.worker.receive(0):
            if isinstance(reply, messages.Started) and reply.gpus != self._count:
                return True
            if isinstance(reply, messages.Failed | messages.DriverDown):
                return False
            self._tiers_read += isinstance(reply, TierResult)
        if self.worker.crashed or self.worker.hung:
            return False
        if self.worker.busy:
            return None
        if self.index is None:
            return False
        if self._tiers_read >= len(Tier):
            return True
        # A slow read goes on after Done, and only an open request can show that it hangs.
        again = isinstance(self.worker.request, messages.Read)
        self.worker.send(messages.Read({} if again else {self.index: list(Tier)}))
        return None
