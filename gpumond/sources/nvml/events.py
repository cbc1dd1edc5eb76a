"""Waits for XIDs, and sends each at once, whatever the reading thread is stuck in. Child only.

Each GPU has its own event set and thread, since an error of one GPU spoils a whole set.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml

from gpumond.sources.nvml import messages
from gpumond.sources.nvml.calls import CallError, DriverError, GpuError, Nvml

_WAIT_MILLISECONDS = 5000
_NO_EVENTS = pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND


class Watcher:
    def __init__(self, key: str, handle: Any, send: Callable[[messages.Event], None]) -> None:
        self._key, self._handle, self._send = key, handle, send
        self._nvml = Nvml()
        self._refused = False
        self._settled = False  # it is watching, or the card has no events

    def should_start(self, is_due: bool) -> bool:
        """A GPU that has refused is asked again only when it is read anyway."""
        return not self._settled and (is_due or not self._refused)

    def start(self) -> None:
        events = None
        try:
            events = self._nvml.call("nvmlEventSetCreate")
            xids = pynvml.nvmlEventTypeXidCriticalError
            self._nvml.call("nvmlDeviceRegisterEvents", self._handle, xids, events)
        except (CallError, GpuError) as error:
            self._free(events)
            if isinstance(error, GpuError):
                raise
            self._refused, self._settled = True, error.code in _NO_EVENTS
            self._send(messages.Watching(self._key, False, supported=not self._settled))
        else:
            self._refused, self._settled = False, True
            self._send(messages.Watching(self._key, True))
            threading.Thread(target=self._wait, args=[events], daemon=True).start()

    def _wait(self, events: Any) -> None:
        try:
            while True:
                try:
                    event = self._nvml.call("nvmlEventSetWait_v2", events, _WAIT_MILLISECONDS)
                    self._send(messages.XidSeen(self._key, event.eventData, time.monotonic()))
                except CallError as error:
                    if error.code != pynvml.NVML_ERROR_TIMEOUT:
                        raise
                    time.sleep(0.01)  # the wait may return at once; the set keeps what comes
        except Exception:  # the reading thread registers anew, and finds out what is wrong
            self._send(messages.Watching(self._key, False))
            self._free(events)
            self._settled = False

    def _free(self, events: Any) -> None:
        if events is not None:
            with contextlib.suppress(CallError, GpuError, DriverError):
                self._nvml.call("nvmlEventSetFree", events)
