"""The daemon's handle on an NVML child process. Every wait for it has a timeout."""

import contextlib
import math
import os
import pickle
import select
import subprocess
import sys
import time
from pathlib import Path

import gpumond
from gpumond.sources.nvml import messages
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
        requests, self._requests = os.pipe()
        self._replies, replies = os.pipe()
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-S", "-c", _LAUNCH, str(os.getpid()), *paths],
                stdin=requests,
                stdout=replies,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError:
            self._close_pipes()
            raise
        finally:
            os.close(requests)
            os.close(replies)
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
            os.write(self._requests, messages.pack(request))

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
        self._close_pipes()
        return self.process

    def _read_pipe(self) -> list[Reply]:
        data = os.read(self._replies, 2**16)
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

    def _close_pipes(self) -> None:
        os.close(self._requests)
        os.close(self._replies)
