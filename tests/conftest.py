import gc
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

# The tests start hundreds of Python processes, which would otherwise each compile the package.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

from gpumond.host.procfs import Procfs

sys.dont_write_bytecode = False  # or pytest rewrites every assertion on each run
gc.set_threshold(20_000)  # by default it keeps scanning frames, which hold no cycles

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.pipeline"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`start` runs the daemon's whole pipeline, with its child process."""
    for item in items:
        if "start" in item.fixturenames and not item.get_closest_marker("system"):
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def long_after_boot(monkeypatch):
    """No verdict may depend on when the machine that runs the tests was started."""
    uptime = Procfs.uptime
    monkeypatch.setattr(
        Procfs, "uptime", lambda self: 1e6 if self.root == "/proc" else uptime(self)
    )
