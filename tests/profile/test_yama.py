import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpumond.profile.yama import STARTUP, ptracer_variables

SHOW = "import sys; print(sys.path, getattr(sys.modules.get('sitecustomize'), '__file__', None))"


def variables(tmp_path, scope="1\n", capabilities=0):
    (tmp_path / "sys/kernel/yama").mkdir(parents=True)
    (tmp_path / "self").mkdir()
    if scope:
        (tmp_path / "sys/kernel/yama/ptrace_scope").write_text(scope)
    (tmp_path / "self/status").write_text(f"CapEff:\t{capabilities:016x}\n")
    (tmp_path / "self/stat").write_text(Path("/proc/self/stat").read_text())
    return ptracer_variables(str(tmp_path))


@pytest.mark.parametrize("node", [(None, 0), ("0\n", 0), ("2\n", 0), ("1\n", 1 << 19)])
def test_the_environment_changes_only_where_that_helps(tmp_path, node):
    assert variables(tmp_path, *node) == {}


@pytest.mark.parametrize("own", [False, True])
def test_the_program_keeps_its_path_and_its_own_sitecustomize(tmp_path, monkeypatch, own):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path) if own else "")
    (tmp_path / "sitecustomize.py").write_text("print('its own')")
    added = variables(tmp_path)
    assert added["PYTHONPATH"].startswith(str(STARTUP))
    plain, profiled = (
        subprocess.run([sys.executable, "-c", SHOW], env=os.environ | more, capture_output=True)
        for more in ({}, added)
    )
    assert (profiled.stdout, profiled.stderr) == (plain.stdout, b"")
    assert (b"its own" in profiled.stdout) == own
