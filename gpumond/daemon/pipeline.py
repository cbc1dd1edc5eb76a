"""From the source to a snapshot, once a tick."""

import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gpumond.daemon import state_file
from gpumond.daemon.accounts import Accounting, unanswered, unwatched
from gpumond.daemon.clearing import choose, lost_gpus, outcome
from gpumond.daemon.config import Config
from gpumond.daemon.host import HostWatch
from gpumond.daemon.kept import State
from gpumond.daemon.latest import LatestReadings, Roster, XidLog
from gpumond.daemon.pacing import DISCOVERY_SECONDS, Clock, Pacer, tick_seconds
from gpumond.host.procfs import Procfs, entries
from gpumond.jobs.scheduler import AutoTracker
from gpumond.model.finding import JOB_KINDS, Unchecked, Verdict
from gpumond.model.gpu import Gpu
from gpumond.model.grouping import grouped
from gpumond.model.job import Allocation, Usage
from gpumond.model.poll import PollResult, Source
from gpumond.model.port import PORT_SECONDS, KnownPort
from gpumond.model.readings import TIER_SECONDS, Tier
from gpumond.model.snapshot import Driver, Frame, Json, RecentXid, Snapshot
from gpumond.sources.demo.scenarios import SCENARIOS
from gpumond.sources.nvml.source import NvmlSource

if TYPE_CHECKING:
    from gpumond.daemon.network import Network
    from gpumond.sources.demo.host import DemoHost
    from gpumond.sources.demo.node import DemoNode

DEMO_PAST_TICKS = 200
DEMO_SAMPLES = 8  # ranks are simulated only at the end of that past, which keeps the start quick


class Pipeline:
    def __init__(
        self,
        config: Config,
        tier_seconds: Mapping[Tier, float] = TIER_SECONDS,
        patience: float = math.inf,
        host: bool = True,
        ports: bool = True,
    ) -> None:
        """Without `host`, no rank is sampled and no job's CPU time or memory is read."""
        self.clock = Clock()
        self._config = config
        self._node = config.node_name or os.uname().nodename.partition(".")[0]
        self._pacer = Pacer(config.interval, config.idle_interval, tier_seconds)
        self._accounting = Accounting(config.detect)
        self._accounting.detector.expect(config.expect)
        self._accounting.xids.actions = config.xid
        self._sees_processes = Procfs().shows_every_process()
        self._latest: dict[str, LatestReadings] = defaultdict(LatestReadings)
        self._last_poll, self._allocation = PollResult(), Allocation()
        self._gpus: tuple[Gpu, ...] = ()
        self._discovered_at = -math.inf
        self._errors: Counter[str] = Counter()
        self._nvml_seconds = 0.0
        self._paused_until: float | None = None
        self._state_lost = False
        self._roster, self._xids = Roster(), XidLog({}, {})
        self._verdict = Verdict()
        self._host: HostWatch | DemoHost | None = None
        self._usage: tuple[Usage, ...] = ()
        self._network: Network | None = None
        self._seek_ports_at = -math.inf if ports and not config.demo else math.inf
        self._source: Source
        self._tracker: AutoTracker | DemoNode
        if config.demo:
            self._start_demo(config.demo)
        else:
            self._source = NvmlSource(self.clock, patience)
            self._tracker = AutoTracker(lambda: self._config.jobs, lambda: self._allocation.pods)
            self._host = HostWatch(config.slurm) if host else None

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
            settling, snapshot = self._tracker.settling, self.tick()
            if time.monotonic() > deadline or self._paused_until is not None:
                return snapshot
            settling |= bool(self._network and self._network.settling)
            if _settled(snapshot) and not settling and not self._tracker.settling:
                return snapshot
            time.sleep(0.02)
            self._discover()

    def reread(self) -> Snapshot:
        """A command's last look, with every tier due."""
        self._accounting.detector.expect_last_look()
        for gpu in self._gpus:
            self._pacer.forget(gpu.card.key)
        return self.tick()

    def reconfigure(self, config: Config) -> None:
        self._pacer.set_pace(config.interval, config.idle_interval)
        self._accounting.xids.actions = config.xid
        if config.detect != self._config.detect:
            self._accounting.set_thresholds(config.detect)
        if config.expect != self._config.expect:
            self._accounting.detector.expect(config.expect)
        old, new = self._config.slurm, config.slurm
        moved = (old.procfs, old.cgroupfs) != (new.procfs, new.cgroupfs)
        if moved and isinstance(self._host, HostWatch):
            self._host = HostWatch(new)
        self._config = config

    def pause(self, seconds: float) -> bool:
        """Says whether the driver has been let go."""
        self._paused_until = self.clock() + seconds
        last = self._last_poll
        identities = tuple(Gpu(gpu.card, instances=gpu.instances) for gpu in last.gpus)
        self._take(PollResult(identities, version=last.version, restarts=last.restarts))
        return self._source.release(timeout=2)

    def resume(self) -> None:
        self._paused_until = None

    def clear(self, word: str) -> Json:
        """Forgets the XIDs of the GPU that `word` names, and the GPU itself if it is gone."""
        if self._network and word in self._network.check.known:
            self._network.check.clear(word)
            return {"port": word}
        xids = list(self._accounting.xids.seen.values())
        cards = *(x.card for x in xids), *self._roster.cards.values(), *(g.card for g in self._gpus)
        faulty = {xid.card.key for xid in xids} | {gpu.card.key for gpu in self._gpus if gpu.fault}
        lost = lost_gpus(self._verdict.findings)
        card = choose(word, cards, faulty | lost)
        if card.key in lost:  # any other must still be missed if it does not come back
            self._roster.cards.pop(card.key, None)
        state_lost, self._state_lost = self._state_lost, False
        self._source.forget(card.key)
        self._xids.recent[card.key].clear()
        self.poll()
        gpu = next((gpu for gpu in self._gpus if gpu.card.key == card.key), None)
        self._accounting.detector.clear(card.key, gone=gpu is None)
        gone = gpu is None and self._last_poll.up
        return outcome(card, xids, gone=gone, fault=gpu and gpu.fault, state_lost=state_lost)

    def state(self) -> State:
        return State(
            tuple(self._roster.cards.values()),
            tuple(self._accounting.xids.seen.values()),
            self._xids.counts,
            self._xids.last,
            self._paused_until,
            self._accounting.ledger.accounts(),
            self._accounting.detector.sightings(),
            {gpu.card.key: gpu.instances for gpu in self._last_poll.gpus if gpu.instances},
            self._state_lost,
            ports=tuple(self._network.check.known.values()) if self._network else (),
            pods=self._allocation.pods,
        )

    def restore(self, state: State, one_look: bool = False) -> None:
        """Before the first poll. With `one_look`, the first readings settle each finding."""
        self._state_lost = state.lost
        if state.ports:
            self._watch_ports(state.ports)
        self._accounting.carry(state.findings, one_look)
        self._roster, self._paused_until = Roster(state.cards), state.paused_until
        self._accounting.xids.seen = {(xid.card.key, xid.code): xid for xid in state.xids}
        self._accounting.ledger.take_over(state.accounts)
        if state.pods:
            self._allocation = Allocation(pods=state.pods, pending=True)
        self._xids = XidLog(state.xid_counts, state.last_xids)
        if state.paused_until is not None:  # the driver cannot be asked which GPUs there are
            gpus = (Gpu(card, instances=state.instances.get(card.key, ())) for card in state.cards)
            self._take(PollResult(tuple(gpus)))
            self._discover()

    def recall(self) -> list[str]:
        """For a command that reads the driver itself: takes up the state that a daemon left.

        Returns a sentence for each state file that cannot be used.
        """
        if self._config.demo:
            return []
        state, unread = state_file.recall(self._config.state_dir, self.clock)
        of_node = tuple(one for one in state.findings if one.finding.kind not in JOB_KINDS)
        self.restore(state._replace(accounts=(), findings=of_node), one_look=True)
        return unread

    def recall_pause(self) -> None:
        """Takes up a daemon's pause alone. Only while the driver is not open."""
        if not self._config.demo:
            state, _ = state_file.recall(self._config.state_dir, self.clock)
            self._paused_until = state.paused_until

    def stuck_gpus(self) -> tuple[int, ...]:
        return self._last_poll.stuck

    def close(self) -> None:
        self._source.release()
        self._tracker.close()

    def _start_demo(self, scenario: str) -> None:
        """The simulated node is given a past, so that it has findings at once."""
        from gpumond.sources.demo.host import DemoHost
        from gpumond.sources.demo.node import DemoNode

        node = DemoNode(SCENARIOS[scenario], self._node, self.clock)
        self._source, self._tracker, host = node, node, DemoHost(node.role)
        step = max(8.0, self._config.interval)
        for ticks_ago in range(DEMO_PAST_TICKS, 0, -1):
            self.clock.skew = -ticks_ago * step
            self._host = host if ticks_ago < DEMO_SAMPLES or ticks_ago == DEMO_PAST_TICKS else None
            self.tick()
        self.clock.skew = 0

    def _watch_ports(self, known: Sequence[KnownPort] = ()) -> None:
        from gpumond.daemon.network import Network  # which a node without ports is spared

        self._network = Network(known)

    def _judge_ports(self, frame: Frame) -> None:
        config = self._config
        if not self._network and frame.time >= self._seek_ports_at:
            self._seek_ports_at = frame.time + PORT_SECONDS
            if config.expect.ports or entries(f"{config.host.sysfs}/class/infiniband"):
                self._watch_ports()
        if self._network:
            self._network.update(frame, config, self._usage)

    def _discover(self) -> None:
        self._discovered_at = self.clock()
        self._allocation = self._tracker.update(self._gpus, self._discovered_at)
        self._pacer.follow(self._gpus, self._allocation)

    def _read(self) -> bool:
        """Says whether the set of GPUs that may be read has changed."""
        before, due = self._gpus, self._pacer.due(self.clock())
        self._take(self._source.read(due))
        if _cards_and_pids(before) != _cards_and_pids(self._gpus):
            self._discover()
        return self._pacer.intervals.keys() != due.keys()

    def _take(self, poll: PollResult) -> None:
        if poll.up and not self._allocation.own_job:  # a job sees only its own GPUs
            poll = poll._replace(gpus=self._roster.complete(poll.gpus, self.clock()))
        now, self._last_poll = self.clock(), poll
        self._pacer.note(poll.tiers, now)
        for result in poll.tiers:
            self._latest[result.key].take(result, now)
            self._nvml_seconds += result.seconds
            for name in *result.rejected, *result.failed:
                self._errors[name] += 1
        for key, xids in grouped(poll.xids).items():
            self._xids.add(key, xids)
        for gpu in poll.gpus:
            key = gpu.card.key
            if gpu.fault or not poll.up:
                self._latest[key].clear()
                self._pacer.forget(key)
            else:
                self._latest[key].expire(self._pacer.intervals.get(key, {}), now)
        self._gpus = tuple([self._latest[gpu.card.key].gpu(gpu) for gpu in poll.gpus])

    def snapshot(self) -> Snapshot:
        poll, intervals = self._last_poll, self._pacer.intervals
        seen = {key: self._latest[key] for key in intervals}
        gpus = [
            gpu._replace(xids=xids) if (xids := self._xids.new.pop(gpu.card.key, ())) else gpu
            for gpu in self._gpus
            if gpu.card.key in seen
        ]
        uptime = None if self._config.demo else Procfs(self._config.slurm.procfs).uptime()
        now, sees = self.clock(), self._sees_processes
        frame = Frame(now, tuple(gpus), self._allocation, uptime=uptime, sees_processes=sees)
        frame = self._host.add_to(frame, self._verdict) if self._host else frame
        unread = None if poll.up else Unchecked("no_driver")
        if self._paused_until is not None:
            unread = Unchecked("paused")
        self._judge_ports(frame)
        ports = self._network.check if self._network else None
        verdict, usage = self._accounting.step(frame, unread, ports.add_to if ports else None)
        self._usage = usage
        watches = {key: self._source.xid_watch(key) for key in seen}
        missed = *unwatched(gpus, watches), *(self._host.failures.values() if self._host else ())
        missed += self._network.failures if self._network else ()
        missed += (Unchecked("state_lost"),) if self._state_lost else ()
        missed += tuple(unanswered(self._allocation))
        self._verdict = verdict = verdict._replace(unchecked=(*verdict.unchecked, *missed))
        errors = dict(self._errors)
        return Snapshot(
            frame,
            self._node,
            self._source.name,
            Driver(poll.up, poll.problem, poll.version, self._nvml_seconds, poll.restarts, errors),
            verdict,
            usage,
            last_minute={key: latest.last_minute() for key, latest in seen.items()},
            xid_counts=self._xids.counts,
            last_xids=self._xids.last,
            last_reads={key: v.read_at for key, v in seen.items() if v.read_at is not None},
            intervals={key: tiers[Tier.CHEAP] for key, tiers in intervals.items()},
            xid_watches=watches,
            paused_until=self._paused_until,
            clock_offset=self.clock.offset(),
            recent_xids={key: self._recent_xids(key, frame.time) for key in seen},
            ports=ports.statuses if ports else (),
            driver_fault=poll.fault,
            expected_gpus=self._config.expect.gpus,
        )

    def _recent_xids(self, key: str, now: float) -> tuple[RecentXid, ...]:
        memory, known = self._accounting.xids, self._xids.recent[key].items()
        recent = self._xids.recent[key] = {c: x for c, x in known if x.last > now - memory.seconds}
        own = (x for x in memory.seen.values() if x.card.key == key and memory.stands(x, now))
        ignored = (x for x in recent.values() if memory.actions.of(x.code) == "ignore")
        faults = (RecentXid(x.code, x.times, x.last, memory.needs_reset(x), True) for x in own)
        return *faults, *ignored


def _cards_and_pids(gpus: Sequence[Gpu]) -> list[object]:
    return [(gpu.card, gpu.processes and [p.pid for p in gpu.processes]) for gpu in gpus]


def _settled(snapshot: Snapshot) -> bool:
    if not snapshot.driver.up:
        return snapshot.driver.problem is not None
    return all(gpu.read_at is not None or gpu.fault for gpu in snapshot.frame.gpus)
