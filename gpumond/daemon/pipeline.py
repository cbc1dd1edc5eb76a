"""From the source to a snapshot, once a tick."""

import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

from gpumond.daemon.accounts import Accounts
from gpumond.daemon.clock import Clock
from gpumond.daemon.config import Config
from gpumond.daemon.latest import Latest
from gpumond.daemon.pacing import DISCOVERY_SECONDS, Pacer, tick_seconds
from gpumond.jobs.attribution import Attribution
from gpumond.model.finding import Unchecked
from gpumond.model.gpu import Gpu
from gpumond.model.job import Allocation
from gpumond.model.poll import PollResult, Source
from gpumond.model.readings import TIER_SECONDS, Tier
from gpumond.model.snapshot import Driver, Frame, Snapshot
from gpumond.sources.demo.scenarios import SCENARIOS
from gpumond.sources.nvml.source import NvmlSource

DEMO_PAST_TICKS = 200


class Jobs(Protocol):
    @property
    def settling(self) -> bool: ...
    def update(self, gpus: Sequence[Gpu], now: float) -> Allocation: ...
    def close(self) -> None: ...


class Pipeline:
    def __init__(self, config: Config, tier_seconds: Mapping[Tier, float] = TIER_SECONDS) -> None:
        self.clock = Clock()
        self._config = config
        self._node = config.node_name or os.uname().nodename.partition(".")[0]
        self._pacer = Pacer(config.interval, config.idle_interval, tier_seconds)
        self._accounts = Accounts(config.detect)
        self._latest: dict[str, Latest] = defaultdict(Latest)
        self._sweep, self._allocation = PollResult(), Allocation()
        self._gpus: tuple[Gpu, ...] = ()
        self._discovered_at = -math.inf
        self._errors: Counter[str] = Counter()
        self._seconds_inside = 0.0
        self._paused_until: float | None = None
        self._source: Source
        self._jobs: Jobs
        if config.demo:
            self._start_demo(config.demo)
        else:
            self._source, self._jobs = (
                NvmlSource(self.clock),
                Attribution(config.slurm, config.node_name),
            )

    def tick(self) -> Snapshot:
        self.poll()
        return self.snapshot()

    def poll(self) -> None:
        if self._paused_until is not None and self.clock() >= self._paused_until:
            self.resume()
        slack = tick_seconds(self._config.interval) / 2
        if self.clock() - self._discovered_at >= DISCOVERY_SECONDS - slack:
            self._discover()
        # GPUs that the source has only just found are read in a second round.
        if self._paused_until is None and self._read():
            self._read()

    def first_snapshot(self, timeout: float) -> Snapshot:
        """Ticks until every GPU has answered or is known not to, and its jobs are known."""
        deadline = time.monotonic() + timeout
        while True:
            settling, snapshot = self._jobs.settling, self.tick()
            if time.monotonic() > deadline:
                return snapshot
            if _settled(snapshot) and not settling and not self._jobs.settling:
                return snapshot
            time.sleep(0.02)
            self._discover()

    def reconfigure(self, config: Config) -> None:
        self._pacer.set_pace(config.interval, config.idle_interval)
        if config.detect != self._config.detect:
            self._accounts.set_thresholds(config.detect)
        if config.slurm != self._config.slurm and isinstance(self._jobs, Attribution):
            self._jobs = self._jobs.reconfigured(config.slurm)
        self._config = config

    def pause(self, seconds: float) -> bool:
        """Says whether the driver has been let go."""
        self._paused_until = self.clock() + seconds
        identities = tuple(Gpu(gpu.card, instances=gpu.instances) for gpu in self._sweep.gpus)
        self._take(self._sweep._replace(gpus=identities, parts=(), xids=(), up=False, problem=None))
        return self._source.release(timeout=2)

    def resume(self) -> None:
        self._paused_until = None

    def close(self) -> None:
        self._source.release()
        self._jobs.close()

    def _start_demo(self, scenario: str) -> None:
        """The simulated node is given a past, so that it has findings at once."""
        from gpumond.sources.demo.node import DemoNode

        self._source = self._jobs = DemoNode(SCENARIOS[scenario], self._node, self.clock)
        step = max(8.0, self._config.interval)
        for ticks_ago in range(DEMO_PAST_TICKS, 0, -1):
            self.clock.skew = -ticks_ago * step
            self.tick()
        self.clock.skew = 0

    def _discover(self) -> None:
        self._discovered_at = self.clock()
        self._allocation = self._jobs.update(self._gpus, self._discovered_at)
        self._pacer.follow(self._gpus, self._allocation)

    def _read(self) -> bool:
        """Says whether the set of GPUs that may be read has changed."""
        before, due = self._gpus, self._pacer.due(self.clock())
        self._take(self._source.read(due))
        if _occupants(before) != _occupants(self._gpus):
            self._discover()
        return self._pacer.intervals.keys() != due.keys()

    def _take(self, sweep: PollResult) -> None:
        now, self._sweep = self.clock(), sweep
        self._pacer.note(sweep.parts, now)
        for part in sweep.parts:
            self._latest[part.key].take(part, now)
            self._seconds_inside += part.seconds
            for name in *part.rejected, *part.failed:
                self._errors[name] += 1
        for key in {key for key, _ in sweep.xids}:
            self._latest[key].count([xid for owner, xid in sweep.xids if owner == key])
        for gpu in sweep.gpus:
            key = gpu.card.key
            if gpu.fault or not sweep.up:
                self._latest[key].clear()
                self._pacer.forget(key)
            else:
                self._latest[key].expire(self._pacer.intervals.get(key, {}), now)
        self._gpus = tuple([self._latest[gpu.card.key].gpu(gpu) for gpu in sweep.gpus])

    def snapshot(self) -> Snapshot:
        sweep, intervals = self._sweep, self._pacer.intervals
        seen = {key: self._latest[key] for key in intervals}
        gpus = [
            gpu._replace(xids=xids) if (xids := seen[gpu.card.key].take_xids()) else gpu
            for gpu in self._gpus
            if gpu.card.key in seen
        ]
        frame = Frame(self.clock(), tuple(gpus), self._allocation)
        verdict, usage = self._accounts.step(frame, self._blindness())
        return Snapshot(
            frame,
            self._node,
            self._source.name,
            Driver(
                sweep.up,
                sweep.problem,
                sweep.version,
                self._seconds_inside,
                sweep.restarts,
                dict(self._errors),
            ),
            verdict,
            usage,
            last_minute={key: latest.last_minute() for key, latest in seen.items()},
            xid_counts={key: latest.xid_counts for key, latest in seen.items()},
            last_xids={key: v.last_xid for key, v in seen.items() if v.last_xid is not None},
            last_reads={key: v.read_at for key, v in seen.items() if v.read_at is not None},
            intervals={key: tiers[Tier.CHEAP] for key, tiers in intervals.items()},
            paused_until=self._paused_until,
            clock_offset=self.clock.offset(),
        )

    def _blindness(self) -> Unchecked | None:
        if self._paused_until is not None:
            return Unchecked("paused")
        return None if self._sweep.up else Unchecked("no_driver")


def _occupants(gpus: Sequence[Gpu]) -> list[object]:
    return [(gpu.card, gpu.processes and [p.pid for p in gpu.processes]) for gpu in gpus]


def _settled(snapshot: Snapshot) -> bool:
    if not snapshot.driver.up:
        return snapshot.driver.problem is not None
    return all(gpu.read_at is not None or gpu.fault for gpu in snapshot.frame.gpus)
