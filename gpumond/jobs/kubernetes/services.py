"""Asks the kubelet and the API server in threads, so that the poll never waits for them."""

import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from gpumond.jobs.kubernetes.api import Api
from gpumond.jobs.kubernetes.devices import claimable
from gpumond.jobs.kubernetes.holders import UNLISTED_SECONDS
from gpumond.jobs.kubernetes.kubelet import Listing, list_pods
from gpumond.jobs.kubernetes.pods import Pods, watch_pods

T = TypeVar("T")

KUBELET_SECONDS = 2.0
QUIET_SECONDS = 10.0  # instead, once the API server has shown no change for UNLISTED_SECONDS
RETRY_SECONDS = 0.5  # it doubles while the API server fails
SLICE_SECONDS = 30.0
CPU_SHARE = 0.02  # of a core, so that a huge reply is asked for less often
LONGEST_PAUSE = 30.0


class Follower(Generic[T]):
    """Asks one service again and again, until `closed` is set."""

    def __init__(
        self, ask: Callable[[], Iterable[T]], pause: float, closed: threading.Event, backs_off: bool
    ) -> None:
        self._ask, self._pause, self._closed, self._backs_off = ask, pause, closed, backs_off
        # The last answer, and why there is no newer one: "" if all is well, and None at first.
        self.latest: tuple[T | None, str | None] = None, None
        threading.Thread(target=self._run, name="kubernetes", daemon=True).start()

    def _run(self) -> None:
        wait = self._pause
        while True:
            began, cpu = time.monotonic(), time.thread_time()
            try:
                for answer in self._ask():
                    self.latest = answer, ""
                    if self._closed.is_set():
                        return
            except Exception as error:  # whatever it is, the last answer must not pass for new
                self.latest = self.latest[0], str(error) or repr(error)
            # A watch that ends early counts too, or a server that drops them would be flooded.
            early = self._backs_off and time.monotonic() - began < LONGEST_PAUSE
            wait = min(2 * wait, LONGEST_PAUSE) if early else self._pause
            rest = min((time.thread_time() - cpu) / CPU_SHARE, LONGEST_PAUSE)
            if self._closed.wait(max(wait * random.uniform(0.75, 1), rest)):  # nodes drift apart
                return


class Services:
    """Each method gives the latest answer of a service, as `Follower.latest`."""

    def __init__(self, api: Api, node: str, socket: Path) -> None:
        self._api, self.node, self.has_api = api, node, bool(api.url)
        self._closed = closed = threading.Event()
        self.close = closed.set
        self._pods: Follower[Pods] | None = None
        self._slices: Follower[dict[str, str]] | None = None
        if self.has_api:
            self._pods = Follower(lambda: watch_pods(api, node), RETRY_SECONDS, closed, True)
        self._seen_pods: Pods | None = None
        self._changed_at = self._due = 0.0
        self._kubelet = Follower(lambda: self._ask(socket), KUBELET_SECONDS, closed, False)

    def _ask(self, socket: Path) -> Iterator[Listing]:
        (pods, problem), now = self.pods(), time.monotonic()
        if problem != "" or pods != self._seen_pods:
            self._seen_pods, self._changed_at = pods, now
        if now >= self._due or now - self._changed_at < UNLISTED_SECONDS:
            self._due = now  # so that a failure is retried soon
            yield list_pods(socket)
            self._due = now + QUIET_SECONDS

    def listing(self) -> tuple[Listing | None, str | None]:
        return self._kubelet.latest

    def pods(self) -> tuple[Pods | None, str | None]:
        return self._pods.latest if self._pods else (None, None)

    def uuids(self) -> tuple[dict[str, str] | None, str | None]:
        """Asked for only once a pod has a claim, so that other sites need not allow it."""
        self._slices = self._slices or Follower(
            lambda: [claimable(self._api, self.node)], SLICE_SECONDS, self._closed, False
        )
        return self._slices.latest
