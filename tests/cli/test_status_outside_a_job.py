"""`status` finds the same user's daemons inside jobs, and nobody else's."""

import contextlib
import json
import os

import pytest

from gpumond.cli.main import main
from gpumond.daemon import client, state_dir
from gpumond.daemon.config import Config
from gpumond.daemon.control import Control
from gpumond.daemon.pipeline import Pipeline
from gpumond.export.status import status


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts a daemon's socket in a folder, which then answers with that as its node's name."""
    monkeypatch.setattr(state_dir, "_own_folders", lambda: [tmp_path / "own"])
    monkeypatch.setattr(state_dir, "SERVICE", tmp_path / "service")
    monkeypatch.setattr(client, "own_job", lambda: None)
    (tmp_path / "own").mkdir(mode=0o700)
    blank = status(Pipeline(Config()).snapshot()) | {"paused_until": 1.0}
    with contextlib.ExitStack() as stack:

        def serve(name):
            answer = json.dumps(blank | {"node": name}).encode()
            control = Control(tmp_path / name, lambda *_: answer)
            stack.enter_context(contextlib.closing(control)).start()

        yield serve


def test_the_latest_job_answers_unless_the_node_has_a_daemon(serve, tmp_path, capsys):
    (tmp_path / "own/job-11").mkdir()  # its daemon was killed
    serve("own/job-9")
    serve("own/job-10")
    main(["status", "--json"])
    out, err = capsys.readouterr()
    assert json.loads(out)["node"] == "own/job-10"
    assert "inside job 10, which sees" in err and f"--state-dir {tmp_path}/own/job-9" in err
    assert client.ask_daemon(None, "status") is None  # `check` must not judge a node by one job
    serve("service")
    main(["status", "--json"])
    assert json.loads(capsys.readouterr().out)["node"] == "service"


def test_no_folder_is_trusted_that_another_user_could_have_filled(serve, tmp_path, monkeypatch):
    for name in "own/job-1", "own/job-2", "elsewhere":
        serve(name)
    (tmp_path / "own/job-2").chmod(0o777)
    (tmp_path / "own/job-3").symlink_to(tmp_path / "elsewhere")
    assert list(state_dir.of_own_jobs()) == ["1"]
    (tmp_path / "own").chmod(0o777)
    assert not state_dir.of_own_jobs()
    (tmp_path / "own").chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not state_dir.of_own_jobs()
