"""The child process: the only place where NVML is loaded."""

import contextlib
import ctypes
import os
import pickle
import select
import signal
import threading
import time
from collections.abc import Iterator, Sequence

from gpumond.host.driver import gpu_folders
from gpumond.model.poll import SLOW_SECONDS
from gpumond.model.readings import Tier
from gpumond.sources.nvml import messages
from gpumond.sources.nvml.calls import CallError, DriverError, GpuError, Nvml
from gpumond.sources.nvml.device import Device
from gpumond.sources.nvml.events import Watcher

_PR_SET_PDEATHSIG = 1
_TURN_SECONDS = 0.25  # a read that takes longer lets other GPUs go between its calls
_MAX_RECHECK_SECONDS = 15.0

CONTROL_DEVICE = "/dev/nvidiactl"


class NvmlReader:
    """One thread makes all calls but the waits for XIDs, so a hang or a crash has one suspect."""

    def __init__(self, requests: int, replies: int) -> None:
        self._requests, self._pipe = os.fdopen(requests, "rb"), os.fdopen(replies, "wb")
        self._pipe_lock = threading.Lock()
        self._replies: list[messages.Reply] = []
        self._nvml = Nvml(self._between_calls)
        self._heartbeat_at = time.monotonic()
        self._devices: dict[int, Device] = {}
        self._watchers: dict[int, Watcher] = {}
        # The rest is by index.
        self._current_gpu: int | None = None
        self._asked: dict[int, Sequence[Tier]] | None = None  # what is left of the open request
        self._put_off: dict[int, Sequence[Tier]] = {}  # slow GPUs are read after Done
        self._reading: dict[int, float] = {}  # when each unfinished read began
        self._slow: dict[int, tuple[float, float]] = {}  # since when, and when to look again

    def run(self) -> None:
        while True:
            self._serve()
            while self._put_off:
                index = next(iter(self._put_off))
                self._read_gpu(index, self._put_off.pop(index))
            if self._replies:  # of a read that went on after Done
                self._announce(None)

    def send(self, last: messages.Reply) -> None:
        self._write(*self._replies, last)
        self._replies.clear()

    def _write(self, *replies: messages.Reply) -> None:
        with self._pipe_lock:
            self._pipe.write(messages.pack(list(replies)))
            self._pipe.flush()

    def _serve(self) -> None:
        if not (length := self._requests.read(messages.LENGTH_BYTES)):
            raise SystemExit
        request = pickle.loads(self._requests.read(int.from_bytes(length, "big")))
        if isinstance(request, messages.Open):
            self._open(request)
            self.send(messages.Done())
            return
        for index, tiers in request.tiers.items():
            if self._watchers[index].should_start(is_due=bool(tiers)):
                with self._calling(index):
                    self._watchers[index].start()
        if request.recount:
            with self._calling(None), contextlib.suppress(CallError):
                count = self._nvml.call("nvmlDeviceGetCount")
                self._replies.append(messages.Counted(count, len(gpu_folders())))
        self._asked = {i: tiers for i, tiers in request.tiers.items() if i not in self._reading}
        self._finish_request()

    def _open(self, request: messages.Open) -> None:
        try:
            self._nvml.call("nvmlInit")
            count = self._nvml.call("nvmlDeviceGetCount")
        except (CallError, GpuError) as error:
            raise DriverError(f"NVML did not start: {error.__cause__}") from error
        version = None
        with contextlib.suppress(CallError):
            version = self._nvml.call("nvmlSystemGetDriverVersion")
        self._replies.append(messages.Started(count, version))
        for index in range(count):
            if index not in request.skip or count != request.gpus:
                with self._calling(index):
                    device = self._devices[index] = Device(self._nvml, index)
                    self._watchers[index] = Watcher(device.card.key, device.handle, self._write)
                    self._replies.append(device.identity())
                    if device.card.key in request.watch:
                        self._watchers[index].start()

    def _finish_request(self) -> None:
        while self._asked:
            tiers = self._asked.pop(index := next(iter(self._asked)))
            if index not in self._slow:
                if tiers:
                    self._read_gpu(index, tiers)
            elif tiers or time.monotonic() >= self._slow[index][1]:
                self._put_off[index] = tiers
        if self._asked is not None:
            self._asked = None
            self.send(messages.Done())

    def _read_gpu(self, index: int, tiers: Sequence[Tier]) -> None:
        device, results = self._devices[index], []
        self._reading[index] = self._nvml.clock()
        with self._calling(index):
            if not tiers:  # a slow GPU is seldom due, so one call looks for a loss or a recovery
                self._note_speed(index, slow=True)
                tiers = [Tier.CHEAP] * device.is_quick()
            for tier in tiers:
                results.append(result := device.read(tier))
                if tier == Tier.CHEAP:
                    self._note_speed(index, slow=result.seconds >= SLOW_SECONDS)
                if index in self._slow:  # it would be stale by the time that all are read
                    self.send(results.pop())
            # Otherwise all or nothing: a GPU that hangs in a slow tier has not answered.
            self._replies += results
        del self._reading[index]

    def _note_speed(self, index: int, slow: bool) -> None:
        now = time.monotonic()
        since, _ = self._slow.pop(index, (now, now))
        if slow:
            self._slow[index] = since, now + min((now - since) / 20, _MAX_RECHECK_SECONDS)

    def _between_calls(self) -> None:
        """Lets the other GPUs pass a slow one, and keeps many slow calls from seeming a hang."""
        index = self._current_gpu
        began = self._reading.get(index) if index is not None else None
        overdue = began is not None and self._nvml.clock() - began > _TURN_SECONDS
        if overdue and self._asked is not None:
            self._finish_request()
        elif overdue and select.select([self._requests], [], [], 0)[0]:
            self._serve()
        elif time.monotonic() - self._heartbeat_at < 1:
            return
        self._announce(index)

    def _announce(self, index: int | None) -> None:
        self._current_gpu, self._heartbeat_at = index, time.monotonic()
        self.send(messages.Calling(index))

    @contextlib.contextmanager
    def _calling(self, index: int | None) -> Iterator[None]:
        self._announce(index)
        try:
            yield
        except GpuError as error:
            if index is not None:
                self._replies.append(messages.Failed(index, error.fault))


def _is_denied(error: DriverError) -> bool:
    """Where a device cgroup shuts us out, NVML only says "Unknown Error"."""
    shut_out = os.access(CONTROL_DEVICE, os.F_OK) and not os.access(CONTROL_DEVICE, os.W_OK)
    return shut_out or (isinstance(error.__cause__, CallError) and error.__cause__.denied)


def main(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    # Slurm and systemd signal every process of a job or a service; only the parent reacts.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)
    reader = NvmlReader(0, os.dup(1))
    os.dup2(2, 1)  # the library may print
    try:
        reader.run()
    except DriverError as error:
        reader.send(messages.DriverDown(str(error), not _is_denied(error)))
    except Exception as error:
        reader.send(messages.DriverDown(f"the NVML reader failed: {error!r}"))
