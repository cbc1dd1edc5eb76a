"""How a poll and a scrape grow from 8 GPUs or MIG instances to 80, on the demo node.

python -m benchmarks.growth
"""

import cProfile
import pstats
import time

from gpumond.daemon.config import Config
from gpumond.daemon.pipeline import Pipeline
from gpumond.daemon.store import SnapshotStore
from gpumond.sources.demo.scenarios import SCENARIOS, DemoJob, Scenario

TICKS, TICKS_A_SCRAPE = 600, 8


def one_job(count):
    return [DemoJob("1", "demo1", "demo", tuple(range(count)))]


def a_job_each(count):
    return [DemoJob(str(n + 1), "demo1", "demo", (n,)) for n in range(count)]


def instances(count):
    return [DemoJob(str(n + 1), "demo1", "demo", (n // 7,), n % 7 + 1) for n in range(count)]


def cpu_seconds(jobs):
    SCENARIOS["growth"] = Scenario(tuple(jobs))
    config = Config(demo="growth")
    pipeline = Pipeline(config)
    store = SnapshotStore(pipeline.tick(), config, pipeline.clock)
    start = time.process_time()
    for tick in range(TICKS):
        pipeline.clock.skew += config.interval
        store.snapshot = pipeline.tick()
        if tick % TICKS_A_SCRAPE == 0:
            store.metrics(openmetrics=True)
    return time.process_time() - start


def calls(jobs):
    """Unlike time, this does not depend on caches or on the machine's other work."""
    profile = cProfile.Profile()
    profile.runcall(cpu_seconds, jobs)
    return pstats.Stats(profile).total_calls


if __name__ == "__main__":
    for layout in one_job, a_job_each, instances:
        small, large = (min(cpu_seconds(layout(count)) for _ in range(3)) for count in (8, 80))
        work = calls(layout(80)) / calls(layout(8))
        print(
            f"{layout.__name__}: ten times as many take x{large / small:.1f} CPU, x{work:.1f} calls"
        )
