"""The child process: the only place where NVML is loaded."""

import contextlib
import ctypes
import os
import pickle
import signal
import sys
from collections.abc import Iterator
from typing import Any

import pynvml

from gpumond.sources.nvml import messages
from gpumond.sources.nvml.calls import CallError, DriverError, GpuError, Nvml
from gpumond.sources.nvml.device import Device

_PR_SET_PDEATHSIG = 1
_MAX_XIDS_PER_READ = 1000  # a job's clean-up can raise thousands; the rest come in later reads


class Reader:
    def __init__(self, pipe: int) -> None:
        self._pipe = os.fdopen(pipe, "wb")
        self._replies: list[messages.Reply] = []
        self._current_gpu: int | None = None
        self._nvml = Nvml(heartbeat=lambda: self.send(messages.Calling(self._current_gpu)))
        self._devices: dict[int, Device] = {}
        self._events: Any = None
        self._watched: dict[int | None, str] = {}  # Card.key by the handle's address

    def send(self, last: messages.Reply) -> None:
        self._pipe.write(messages.pack([*self._replies, last]))
        self._pipe.flush()
        self._replies.clear()

    def open(self, request: messages.Open) -> None:
        try:
            self._nvml.call("nvmlInit")
            count = self._nvml.call("nvmlDeviceGetCount")
        except (CallError, GpuError) as error:
            raise DriverError(f"NVML did not start: {error.__cause__}") from error
        version = None
        with contextlib.suppress(CallError):
            version = self._nvml.call("nvmlSystemGetDriverVersion")
        with contextlib.suppress(CallError):
            self._events = self._nvml.call("nvmlEventSetCreate")
        self._replies.append(messages.Started(count, version))
        for index in range(count):
            if index not in request.skip or count != request.gpus:
                with self._calling(index):
                    device = self._devices[index] = Device(self._nvml, index)
                    self._replies.append(messages.Opened(device.card, device.identity()))

    def read(self, request: messages.Read) -> None:
        for index, tiers in request.tiers.items():
            with self._calling(index):
                device = self._devices[index]
                self._watch(device)
                # All or nothing: a GPU that hangs in a slow tier has not answered.
                self._replies += [device.read(tier) for tier in tiers]
        if self._watched:
            with self._calling(None):
                self._collect_xids()

    @contextlib.contextmanager
    def _calling(self, index: int | None) -> Iterator[None]:
        self._current_gpu = index
        self.send(messages.Calling(index))
        try:
            yield
        except GpuError as error:
            if index is not None:
                self._replies.append(messages.Failed(index, error.fault))

    def _watch(self, device: Device) -> None:
        if self._events is not None and _address(device.handle) not in self._watched:
            self._watched[_address(device.handle)] = device.card.key
            xids = pynvml.nvmlEventTypeXidCriticalError
            with contextlib.suppress(CallError):
                self._nvml.call("nvmlDeviceRegisterEvents", device.handle, xids, self._events)

    def _collect_xids(self) -> None:
        with contextlib.suppress(CallError):  # a timeout, once there are no more
            for _ in range(_MAX_XIDS_PER_READ):
                event = self._nvml.call("nvmlEventSetWait_v2", self._events, 0)
                if key := self._watched.get(_address(event.device)):
                    self._replies.append(messages.XidSeen(key, event.eventData))


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def main(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    # Slurm and systemd signal every process of a job or a service; only the parent reacts.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)
    reader = Reader(os.dup(1))
    os.dup2(2, 1)  # the library may print
    try:
        while length := sys.stdin.buffer.read(messages.LENGTH_BYTES):
            request = pickle.loads(sys.stdin.buffer.read(int.from_bytes(length, "big")))
            if isinstance(request, messages.Open):
                reader.open(request)
            else:
                reader.read(request)
            reader.send(messages.Done())
    except DriverError as error:
        reader.send(messages.DriverDown(str(error)))
    except Exception as error:
        reader.send(messages.DriverDown(f"the NVML reader failed: {error!r}"))
