import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.prometheus import ROOT
from tests.support.vm import disk


@pytest.fixture(scope="session")
def packages():
    """The folder with the .deb and the .rpm of each architecture."""
    with tempfile.TemporaryDirectory() as folder:
        disk.run(sys.executable, ROOT / "deploy/package/build.py", "--out", folder, umask=0o077)
        yield Path(folder)


@pytest.fixture(scope="session")
def debian():
    """The files of a node without gpumond. Copy them before changing any."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)  # apt downloads as its own user
        programs = "munge,slurmctld,slurmd,slurm-client,python3-venv,rpm,sudo"
        disk.run(disk.HERE / "bootstrap", Path(folder, "tree"), programs)
        yield Path(folder, "tree")
