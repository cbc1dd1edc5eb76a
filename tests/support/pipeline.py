"""The daemon's pipeline without its threads, on a clock that the test moves."""

import json
import time

import pytest

from gpumond.daemon.config import Config
from gpumond.daemon.pacing import tick_seconds
from gpumond.daemon.pipeline import Pipeline
from gpumond.daemon.store import SnapshotStore
from gpumond.export.names import ALL_NAMES
from tests.support.daemon import samples
from tests.support.standin import StandIn


class Store(SnapshotStore):
    def status(self, view=ALL_NAMES):
        return json.loads(self.http_status(view))


class Rig:
    def __init__(self, config, nvml=None):
        self.nvml, self.pipeline = nvml, Pipeline(config)
        self.store = Store(self.pipeline.first_snapshot(30), config, self.pipeline.clock)

    def advance(self, seconds):
        step = tick_seconds(self.store.config.interval)
        for _ in range(round(seconds / step)):
            self.pipeline.clock.skew += step
            self.store.snapshot = self.pipeline.tick()

    def until(self, condition, seconds=60):
        """Advances slowly enough for a child to start."""
        for _ in range(seconds // 2):
            if condition():
                return
            self.advance(2)
            time.sleep(0.1)
        raise AssertionError(f"not true within {seconds} s")

    def text(self, openmetrics=False):
        return self.store.metrics(openmetrics).decode()

    def samples(self, name=None, **labels):
        lines = (line for line in self.text().split("\n") if line.startswith(name or ""))
        return samples("\n".join(lines), name, **labels)

    def value(self, name, **labels):
        found = self.samples(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def findings(self):
        return [(f["kind"], f["cause"], f["suspects"]) for f in self.store.status()["findings"]]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Call it with the stand-in's keywords. `before` may steer it before the first read."""
    rigs = []

    def start(config=None, before=lambda nvml: None, **slots):
        nvml = StandIn(tmp_path, **slots)
        before(nvml)
        for name, value in nvml.variables.items():
            monkeypatch.setenv(name, value)
        rigs.append(Rig(config or Config(node_name="gpu001"), nvml))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.pipeline.close()
