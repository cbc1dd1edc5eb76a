"""Polls NVML through a child, and replaces the child when a GPU or the driver hangs or crashes."""

import contextlib
import math
import subprocess
import time
from collections.abc import Callable
from typing import Literal

from gpumond.model.gpu import Fault, Gpu
from gpumond.model.poll import DriverFault, Due, PollResult, TierResult, XidWatch
from gpumond.model.readings import Tier
from gpumond.sources.nvml import messages
from gpumond.sources.nvml.inventory import Inventory
from gpumond.sources.nvml.watch import Watches
from gpumond.sources.nvml.worker import CALL_TIMEOUT, Probe, Worker

READ_WAIT_SECONDS = 1.0
RETRY_SECONDS = 2.0, 5.0, 10.0, 15.0  # after the first, second... failure in a row
RECOUNT_SECONDS = 10.0
LINGER_SECONDS = 60.0  # the driver may wait 45 s for a hung GPU before it raises an XID
MAX_UNKILLABLE = 4
HUNG_DRIVER = "the NVIDIA driver does not answer"
CRASHING_DRIVER = "NVML crashes"


class NvmlSource:
    name: Literal["nvml", "demo"] = "nvml"

    def __init__(self, clock: Callable[[], float], patience: float = math.inf) -> None:
        self._clock, self._patience = clock, patience
        self._inventory = Inventory()
        self._worker: Worker | None = None
        self._probe: Probe | None = None
        self._unkillable: list[subprocess.Popen[bytes]] = []
        self._answered = False  # this worker has read a GPU, or had none to read
        self._failures = 0  # workers in a row that ended before they finished a read
        self._start_at = 0.0
        self._ended_at = 0.0
        self._state = PollResult()
        self._results: list[TierResult] = []
        self._watches = Watches(clock)
        self._retired: Worker | None = None  # the last worker, kept while it alone sees some XIDs
        self._retired_at = self._counted_at = clock()

    def read(self, due: Due) -> PollResult:
        self._results = []
        self._unkillable = [process for process in self._unkillable if process.poll() is None]
        try:
            self._poll_probe(due)
            self._poll_worker(due)
        except OSError as error:
            self._fail(f"cannot start the NVML reader: {error.strerror}")
        self._poll_retired()
        if self._state.up and not self._answered and self._clock() - self._ended_at > CALL_TIMEOUT:
            self._state = self._state._replace(up=False, problem=HUNG_DRIVER)
            self._blame_driver("silent")
        # A partial list of GPUs would shift the scheduler's numbering.
        if not (self._worker and isinstance(self._worker.request, messages.Open)):
            self._state = self._state._replace(gpus=self._inventory.gpus())
        return self._state._replace(tiers=self._results, xids=self._watches.take_xids())

    def xid_watch(self, key: str) -> XidWatch:
        return self._watches.of(key)

    def forget(self, key: str) -> None:
        if self._inventory.forget(key):
            rest = tuple(gpu for gpu in self._state.gpus if gpu.card.key != key)
            self._state = self._state._replace(gpus=rest)

    def release(self, timeout: float = 0) -> bool:
        self._end_worker()
        self._end_retired()
        self._end_probe()
        self._inventory.outages.clear()  # a reset may fix them
        self._state = self._state._replace(gpus=self._inventory.gpus(), up=False, problem=None)
        self._blame_driver(None)
        self._failures, self._start_at = 0, 0
        deadline = time.monotonic() + timeout
        for process in self._unkillable:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
        return all(process.poll() is not None for process in self._unkillable)

    def _poll_worker(self, due: Due) -> None:
        """Has the worker read what is due, after starting or replacing it if need be."""
        deadline, asked = time.monotonic() + READ_WAIT_SECONDS, False
        while worker := self._worker or self._start(due):
            # With no request open, this takes what came since: XIDs, and a slow GPU's readings.
            for reply in worker.receive(deadline - time.monotonic()):
                self._take(reply, worker)
            if worker is not self._worker:
                asked = False
            elif worker.crashed or worker.hung:
                self._replace(worker, due)
                asked = False
            elif worker.busy or asked:
                return
            else:
                if recount := self._clock() - self._counted_at >= RECOUNT_SECONDS:
                    self._counted_at = self._clock()
                worker.send(messages.Read(self._wanted(due), recount))
                asked = True

    def _start(self, due: Due) -> Worker | None:
        if len(self._unkillable) >= MAX_UNKILLABLE or self._clock() < self._start_at:
            return None
        skip = frozenset(self._inventory.outages)
        request = messages.Open(self._inventory.count, skip, frozenset(due))
        self._worker = Worker(request, self._patience)
        return self._worker

    def _wanted(self, due: Due) -> dict[int, list[Tier]]:
        # A new worker reads every GPU, which shows whether the others still answer.
        least = [] if self._answered else [Tier.CHEAP]
        done = {(result.key, result.tier) for result in self._results}
        return {
            index: [tier for tier in due[gpu.card.key] if (gpu.card.key, tier) not in done] or least
            for index, gpu in self._inventory.present.items()
            if gpu.card.key in due and index not in self._inventory.outages
        }

    def _take(self, reply: messages.Reply, worker: Worker) -> None:
        alive = worker in (self._worker, self._retired)  # an earlier reply may have ended it
        if isinstance(reply, messages.XidSeen) or (alive and isinstance(reply, messages.Watching)):
            self._watches.take(worker.process.pid, reply)
        elif worker is self._worker:
            self._take_answer(reply, worker.request)

    def _take_answer(self, reply: messages.Reply, request: messages.Request) -> None:
        match reply:
            case TierResult():
                self._results.append(reply)
                self._mark_driver_up()
            case messages.Counted(count, _) if count != self._inventory.count:
                self._retire_worker()
            case messages.Counted(_, by_kernel):
                self._inventory.note_kernel_count(by_kernel, self._clock())
            case messages.Started(count, version):
                self._inventory.begin_enumeration(count)
                self._state = self._state._replace(version=version, stuck=self._inventory.stuck())
            case Gpu(card):
                self._inventory.present[card.index] = reply
            case messages.Failed(index, fault):
                self._inventory.quarantine(index, fault, self._clock(), confirmed=True)
            case messages.DriverDown(problem, is_broken):
                self._end_retired()  # it would keep the driver from being reloaded
                self._state = self._state._replace(stuck=())
                self._fail(problem, "error" if is_broken else None)
            case messages.Done() if isinstance(request, messages.Open):
                self._inventory.end_enumeration(self._clock())
            case messages.Done():
                self._failures = 0
                self._mark_driver_up()

    def _mark_driver_up(self) -> None:
        """If the driver never went down, the quarantined GPU is what caused the failure."""
        if self._answered:
            return
        if self._state.up:
            self._inventory.confirm_suspect()
        self._answered, self._state = True, self._state._replace(up=True, problem=None)
        self._blame_driver(None)

    def _replace(self, worker: Worker, due: Due) -> None:
        fault: Fault = "crashed" if worker.crashed else "hung"
        if worker.current_gpu is not None:
            self._inventory.quarantine(worker.current_gpu, fault, self._clock(), confirmed=False)
            isolated = len(self._inventory.suspects()) == 1
            if self._state.stuck:
                self._state = self._state._replace(stuck=self._inventory.stuck())
        else:
            self._state = self._state._replace(stuck=())
            isolated = self._answered and not self._failures
            self._failures += isolated
        self._retire_worker()
        if not isolated:
            self._fail(CRASHING_DRIVER if worker.crashed else HUNG_DRIVER, "silent")
            if not self._wanted(due):  # every GPU is quarantined, so the driver is at fault
                self._inventory.clear_suspects()
        self._state = self._state._replace(restarts=self._state.restarts + 1)

    def _blame_driver(self, kind: Literal["error", "silent"] | None) -> None:
        since = self._state.fault.since if self._state.fault else self._clock()
        self._state = self._state._replace(fault=DriverFault(kind, since) if kind else None)

    def _fail(self, problem: str, kind: Literal["error", "silent"] | None = None) -> None:
        self._blame_driver(kind)
        self._end_worker()
        self._end_probe()
        self._start_at = self._clock() + RETRY_SECONDS[min(self._failures, len(RETRY_SECONDS) - 1)]
        self._failures += 1
        self._state = self._state._replace(up=False, problem=problem)

    def _poll_probe(self, due: Due) -> None:
        now, probe = self._clock(), self._probe
        if probe is None:
            room = len(self._unkillable) < MAX_UNKILLABLE // 2  # the rest is kept for workers
            if self._answered and room and (retry := self._inventory.next_retry(now, due)):
                self._probe = Probe(self._inventory.count, *retry)
        elif (recovered := probe.recovered()) is not None:
            self._end_probe()
            probe.outage.retry_later(now)
            if recovered:
                if probe.index is not None:
                    self._inventory.outages.pop(probe.index, None)
                self._retire_worker()  # a new one gets fresh handles
            elif self._answered:
                probe.outage.confirmed = True

    def _retire_worker(self) -> None:
        """It goes on sending XIDs, so that none is lost before the next one has registered."""
        worker = self._worker
        if worker and not worker.crashed and self._watches.needs(worker.process.pid):
            self._end_retired()
            self._retired, self._retired_at, self._worker = worker, self._clock(), None
        self._end_worker()

    def _poll_retired(self) -> None:
        if retired := self._retired:
            for reply in retired.receive(0):
                self._take(reply, retired)
            expired = self._clock() - self._retired_at > LINGER_SECONDS
            if expired or retired.crashed or not self._watches.needs(retired.process.pid):
                self._end_retired()

    def _end_retired(self) -> None:
        if self._retired:
            self._kill(self._retired)
        self._retired = None

    def _kill(self, worker: Worker) -> None:
        for reply in worker.receive(0):
            if isinstance(reply, messages.XidSeen):
                self._take(reply, worker)
        self._watches.forget(worker.process.pid)
        self._unkillable.append(worker.kill())

    def _end_worker(self) -> None:
        if self._worker:
            self._kill(self._worker)
        self._worker, self._answered, self._ended_at = None, False, self._clock()

    def _end_probe(self) -> None:
        if self._probe:
            self._unkillable.append(self._probe.worker.kill())
        self._probe = None
