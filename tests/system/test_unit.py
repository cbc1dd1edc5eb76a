import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.prometheus import ROOT

pytestmark = pytest.mark.system

UNIT = ROOT / "systemd/gpumond.service"


def analyze(*words):
    return subprocess.run(["systemd-analyze", *words], capture_output=True, text=True)


def test_systemd_accepts_the_unit(tmp_path):
    installed = tmp_path / UNIT.name  # verify wants the program to exist
    installed.write_text(
        UNIT.read_text().replace("/opt/gpumond/bin", str(Path(sys.executable).parent))
    )
    done = analyze("verify", installed)
    assert done.returncode == 0 and UNIT.name not in done.stderr, done.stderr


def test_its_exposure_is_2_or_less():
    done = analyze("security", "--offline=true", "--threshold=20", UNIT)
    assert done.returncode == 0, done.stdout
