"""Long runs on the stand-in and a made-up Slurm node, with jobs that come and go.

GPUMOND_TEST_SOAK_MINUTES sets the length of the one in real time. The one with restarts takes half.
"""

import contextlib
import gc
import itertools
import os
import random
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from gpumond.daemon.config import Config
from gpumond.daemon.journal import Journal
from tests.support.clock_step import WallClock
from tests.support.daemon import GPUMOND, Daemon, children, wait_for
from tests.support.slurm_node import Node
from tests.support.standin import DRIVER, DRIVER_NOT_LOADED, GPU_LOST, StandIn

pytestmark = pytest.mark.system

GPUS = 4
SECONDS = 60 * float(os.environ.get("GPUMOND_TEST_SOAK_MINUTES", 4))
KEPT = "gpumond_job_", "gpumond_gpu_xid_errors_total"  # the counters that outlast a restart
# Utilization, memory activity and milliwatts.
WORKS, WAITS, STALLS = (98, 55, 572_000), (100, 29, 362_000), (49, 29, 359_000)
SPINS, RESTS = (100, 0, 132_000), (0, 0, 79_000)
CASTS = (WORKS, WORKS), (WAITS, STALLS), (WAITS, WORKS), (SPINS, RESTS), (RESTS, RESTS)


class Churn:
    """Each pair of GPUs is free, or has a job that is healthy, uneven, hung or idle."""

    def __init__(self, node, nvml, rng):
        self._node, self._nvml, self._rng = node, nvml, rng
        self._ids, self._jobs = itertools.count(1), {}

    def turn(self):
        first = self._rng.randrange(0, GPUS, 2)
        cast, pids = (RESTS, RESTS), []
        if job := self._jobs.pop(first, None):
            self._node.end(job)
        if self._rng.random() < 0.8:
            job = self._jobs[first] = next(self._ids)
            gres = f"gpu:2(IDX:{first}-{first + 1})"
            pids = [self._node.start(job, gres, uid=60000 + job % 2000)]
            cast = self._rng.choice(CASTS)
        for index, (busy, memory, milliwatts) in enumerate(cast, first):
            self._nvml.set(index, pids, utilization=busy, memory_activity=memory)
            self._nvml.set(index, sm_activity=memory, encoder=0, decoder=0)
            self._nvml.set(index, power_mw=milliwatts, memory_mib=40960 * len(pids))


class Tally:
    """A log that keeps only the kinds of findings."""

    def __init__(self):
        self.kinds = set()

    def info(self, _event, kind=None, **_):
        self.kinds.add(kind)

    warning = error = info


@pytest.fixture
def node(tmp_path, monkeypatch):
    return Node(tmp_path / "node", monkeypatch).install_slurm("PrologFlags=Contain")


def count(folder):
    return len(list(Path(folder).iterdir()))


def test_a_simulated_month_stays_flat(node, start):
    step, rng, log = 120, random.Random(1), Tally()
    rig = start(Config(interval=step, slurm=node.settings()), gpus=GPUS, links=2)
    churn, journal, days = Churn(node, rig.nvml, rng), Journal(log, rig.pipeline.clock()), []
    for _ in range(30):
        series = 0
        for tick in range(86400 // step):
            if rng.random() < step / 1200:
                churn.turn()
            if rng.random() < step / 20000:
                index = rng.randrange(GPUS)
                rig.nvml.set(index, xid=rng.choice([13, 31, 63, 94]), xids=1)
            rig.pipeline.clock.skew += step
            rig.store.snapshot = rig.pipeline.tick()
            journal.note(rig.store.snapshot, 600)
            if tick % 10 == 0:
                series = max(series, rig.text().count("\ngpumond_"))
        gc.collect()
        days.append(
            (sys.getallocatedblocks(), series, count("/proc/self/fd"), threading.active_count())
        )
    # A Slurm command under way holds descriptors for a moment. A leak would lift their lowest.
    picks = max, max, min, max
    early, late = (
        [pick(column) for pick, column in zip(picks, zip(*period, strict=True), strict=True)]
        for period in (days[5:15], days[20:])
    )
    print(f"objects, series, descriptors, threads: {early} early, {late} late")
    assert log.kinds >= {"power_util_mismatch", "straggler", "hang", "idle_allocation", "gpu_fault"}
    assert late[0] < early[0] + 10_000  # some 800 jobs lie between the two
    assert late[1] <= early[1] + 30 and late[2] <= early[2] and late[3] <= early[3]


class Mischief:
    """Each fault is a generator: it does its harm, and after the yield it mends it."""

    def __init__(self, daemon, nvml, node, clock, config, rng):
        self.daemon, self._nvml, self._node = daemon, nvml, node
        self._clock, self._config, self._rng = clock, config, rng
        self.cannot_save = set()

    def hang(self):
        yield from self._steer(self._rng.randrange(GPUS), hangs=1)

    def crash(self):
        yield from self._steer(self._rng.randrange(GPUS), crashes=1)

    def lose_a_gpu(self):
        yield from self._steer(self._rng.randrange(GPUS), error=GPU_LOST)

    def hang_the_driver(self):
        yield from self._steer(DRIVER, hangs=1)

    def reload_the_driver(self):
        self._nvml.set(DRIVER, error=DRIVER_NOT_LOADED)
        for index in range(GPUS):
            self._nvml.set(index, energy_mj=0)
        yield
        self._nvml.set(DRIVER, error=0)

    def kill_the_controller(self):
        (self._node.answers / "down").touch()
        yield
        (self._node.answers / "down").unlink()

    def fill_the_disk(self):
        unlimited = resource.RLIM_INFINITY
        resource.prlimit(self.daemon.process.pid, resource.RLIMIT_FSIZE, (100, unlimited))
        self.cannot_save.add(self.daemon)
        yield
        resource.prlimit(self.daemon.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))

    def step_the_clock(self):
        self._clock.set(self._rng.choice([-86400, 10**7]))
        yield
        self._clock.set(0)

    def reconfigure(self):
        for text in "nonsense", f"interval = 1\nslurm.jitter = {self._rng.random():.3f}":
            self._config.write_text(text)
            self.daemon.process.send_signal(signal.SIGHUP)
            yield

    def _steer(self, index, **fault):
        self._nvml.set(index, **fault)
        yield
        self._nvml.set(index, **dict.fromkeys(fault, 0))

    def for_ever(self):
        faults = [
            getattr(self, name) for name in vars(Mischief) if not name.startswith(("_", "for"))
        ]
        while True:
            for fault in self._rng.sample(faults, len(faults)):
                yield from fault()
                yield


def footprint(pid):
    """KiB of the heap, threads, descriptors and children."""
    heap = Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nAnonymous:")[1].split()[0]
    return int(heap), count(f"/proc/{pid}/task"), count(f"/proc/{pid}/fd"), len(children(pid))


def watch(daemon, nvml, began, counters):
    """One scrape. The stand-in's clock reading tells the time, so a stale one shows."""
    now = int(time.monotonic() - began)
    for index in range(GPUS):
        nvml.set(index, sm_mhz=1000 + now, energy_mj=nvml.get(index, "energy_mj") + 10**5)
    samples = daemon.samples()
    before = counters.copy()
    counters.clear()
    for name, labels, value, *_ in samples:
        if name == "gpumond_gpu_sm_clock_hertz":
            assert now - (value / 1e6 - 1000) <= 15 + 3, labels
        if name.endswith("_total"):
            key = name, *labels.values()
            counters[key] = value
            assert value >= before.get(key, 0) or "gpu_energy" in name, key  # a reload resets that
    return len(samples)


@pytest.fixture
def site(tmp_path, node):
    config = tmp_path / "config.toml"
    config.write_text("interval = 1")
    flags = "--config", config, "--textfile", tmp_path / "gpumond.prom", "--idle-interval=5s"
    flags += "--slurm.procfs", node.proc, "--slurm.cgroupfs", node.cgroups
    nvml = StandIn(tmp_path, GPUS, sm_mhz=1000, link_kib_a_second=1000)
    return nvml, WallClock(tmp_path), config, flags


def test_real_time_under_scrapes_and_random_faults(tmp_path, node, site):
    rng, (nvml, clock, config, flags) = random.Random(1), site
    piped = ["bash", "-c", 'exec "$@" 2> >(exec cat >&2)', "bash", *GPUMOND]
    with Daemon(tmp_path, *flags, env=nvml.env | clock.variables, command=piped) as daemon:
        pid, began = daemon.process.pid, time.monotonic()
        [log_reader] = [c for c in children(pid) if Path(f"/proc/{c}/comm").read_text() == "cat\n"]
        churn, counters, seen = Churn(node, nvml, rng), {}, []
        faults = Mischief(daemon, nvml, node, clock, config, rng).for_ever()
        while time.monotonic() - began < SECONDS:
            next(faults)
            churn.turn()
            for _ in range(rng.randint(4, 50)):
                seen.append((*footprint(pid), watch(daemon, nvml, began, counters)))
                assert daemon.get("/healthz")[0] == 200
                time.sleep(0.4)
            if log_reader and time.monotonic() - began > 0.8 * SECONDS:
                log_reader = os.kill(log_reader, signal.SIGKILL)
        for index in DRIVER, *range(GPUS):
            nvml.set(index, hangs=0, crashes=0, error=0)
        wait_for(lambda: [s.value for s in daemon.samples("gpumond_gpu_up")] == [1] * GPUS, 60)
        assert daemon.log("job finished") and not daemon.log("the poll failed")
    third = len(seen) // 3
    early, late = (
        [max(column) for column in zip(*period, strict=True)]
        for period in (seen[:-third], seen[-third:])
    )
    print(f"{len(seen)} scrapes. KiB, threads, descriptors, children, series: {early}, then {late}")
    assert all(b <= a + slack for a, b, slack in zip(early, late, (1024, 2, 6, 2, 60), strict=True))
    assert daemon.process.returncode == 0


def runs(pid):
    with contextlib.suppress(OSError):
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()


def test_restarts_in_the_middle_of_faults(tmp_path, node, site):
    """A fault outlasts the daemon that met it, and jobs come and go while none runs."""
    rng, (nvml, clock, config, flags) = random.Random(1), site
    churn, mischief = Churn(node, nvml, rng), Mischief(None, nvml, node, clock, config, rng)
    faults, began, saved, restarts, compared = mischief.for_ever(), time.monotonic(), {}, 0, set()
    while time.monotonic() - began < SECONDS / 2:
        config.write_text("interval = 1")
        with Daemon(tmp_path, *flags, env=nvml.env | clock.variables) as daemon:
            mischief.daemon, counters = daemon, {}
            for _ in range(3):
                # The last step is left out, since a crash may lose the write under way.
                earlier = {key: value for key, value in counters.items() if key[0].startswith(KEPT)}
                nvml.set(rng.randrange(GPUS), xid=13, xids=1)
                for _ in range(rng.randint(5, 15)):
                    watch(daemon, nvml, began, counters)
                    for key in saved.keys() & counters.keys():
                        assert counters[key] >= saved[key], key
                        compared.add((restarts, *key))
                    time.sleep(0.4)
                next(faults)
                churn.turn()
            saved = {} if daemon in mischief.cannot_save else earlier
            left = children(daemon.process.pid)
            ending = rng.choice([signal.SIGTERM, signal.SIGKILL])
            daemon.process.send_signal(ending)
            assert daemon.process.wait(10) == (0 if ending == signal.SIGTERM else -ending)
        wait_for(lambda left=left: not any(map(runs, left)))
        assert not daemon.log("the poll failed")
        assert not (daemon.state_dir / "state.json.unread").exists()
        churn.turn()
        restarts += 1
    print(f"{restarts} restarts, and {len(compared)} counters compared across them")
    assert all(any(key[1].startswith(name) for key in compared) for name in KEPT)
