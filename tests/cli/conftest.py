from typing import NamedTuple

import pytest

from gpumond.cli.main import main
from tests.support.standin import StandIn


class Done(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def call(tmp_path, capsys):
    """Runs a command in this process. Unless told of one, it finds no daemon."""

    def call(command, *words, state_dir=tmp_path):
        code = main([command, "--state-dir", str(state_dir), *map(str, words)])
        return Done(code, *capsys.readouterr())

    return call


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    nvml = StandIn(tmp_path, gpus=2, links=4)
    for name, value in nvml.variables.items():
        monkeypatch.setenv(name, value)
    return nvml
