"""Commands that read the driver themselves, after a daemon has left its state or not."""

import os

import pytest

from gpumond.daemon import state_dir, state_file
from gpumond.daemon.pacing import Clock
from gpumond.daemon.state import State
from gpumond.detect.carryover import Sighting
from gpumond.model.evidence import Slowdown
from gpumond.model.finding import Finding
from gpumond.model.gpu import Card
from tests.support.daemon import gpumond
from tests.support.standin import DRIVER, GPU_LOST, uuid


@pytest.fixture(params=["damaged", "unreadable"])
def spoil(request, tmp_path, monkeypatch):
    def refuse(path, flags, real=state_file._open_plain):
        if os.fspath(path).endswith(state_file.NAME):  # a mode would not stop root
            raise PermissionError(13, "Permission denied")
        return real(path, flags)

    if request.param == "damaged":
        return lambda: (tmp_path / state_file.NAME).write_text("{")
    return lambda: monkeypatch.setattr(state_file, "_open_plain", refuse)


def pause(folder):
    clock = Clock()
    state_file.write(folder, State(paused_until=clock() + 600), clock)


@pytest.mark.parametrize(
    ("slots", "code"), [({}, 3), ({"remap_pending": 1}, 3), ({"error": GPU_LOST}, 2)]
)
def test_an_unusable_state_is_unknown_unless_there_is_worse(call, nvml, spoil, slots, code):
    spoil()
    nvml.set(1, **slots)
    done = call("check")
    assert done.code == code and "state.json" in done.out


def test_a_pause_holds_without_the_state_file(call, nvml, spoil, tmp_path):
    pause(tmp_path)
    spoil()
    for command in "check", "status", "nvlink", "doctor":
        done = call(command)
        assert "paused" in done.out + done.err or command == "doctor"
    assert nvml.get(DRIVER, "calls") == 0


def test_everyone_may_read_the_pause_and_it_goes_with_resume(call, nvml, tmp_path):
    umask = os.umask(0o077)  # the unit's
    try:
        pause(tmp_path)
    finally:
        os.umask(umask)
    assert (tmp_path / state_file.PAUSE).stat().st_mode & 0o777 == 0o644
    assert call("resume").code == 0 and not (tmp_path / state_file.PAUSE).exists()
    assert call("check").code == 0


def test_a_users_own_state_does_not_hide_the_services_pause(tmp_path, monkeypatch):
    (own := tmp_path / "own").mkdir()
    state_file.write(own, State(), Clock())
    pause(tmp_path)
    monkeypatch.setattr(state_dir, "for_commands", lambda job: [own, tmp_path])
    assert state_file.recall(None, Clock())[0].paused_until


@pytest.mark.parametrize(("gpus", "kept"), [(2, [0, 1]), (1, [0])])
def test_clear_forgets_only_a_gpu_that_is_gone(call, nvml, tmp_path, gpus, kept):
    state_file.write(tmp_path, State(tuple(Card(i, uuid(i)) for i in range(2))), Clock())
    nvml.set(DRIVER, gpus=gpus)
    assert ("forgotten" in call("clear", "-i", "1").out) == (gpus == 1)
    assert [card.index for card in state_file.read(tmp_path, Clock()).cards] == kept


@pytest.mark.parametrize(("reasons", "code"), [(0x20, 1), (0, 0)])
def test_one_look_settles_a_saved_finding(call, nvml, tmp_path, reasons, code):
    clock, cards = Clock(), (Card(1, uuid(1)),)
    slowdown = Slowdown(None, None, 90, None, None, 700)
    hot = Finding("throttled", "warning", cards, cards, clock() - 99, clock(), slowdown, "thermal")
    state_file.write(tmp_path, State(findings=(Sighting(hot, clock()),)), clock)
    nvml.set(1, clock_reasons=reasons)
    assert call("check").code == code


def test_a_lost_state_warns_until_it_is_cleared(call, nvml, tmp_path):
    state_file.write(tmp_path, State((Card(0, uuid(0)),), lost=True), Clock())
    assert call("check").code == 1
    assert "lost state file" in call("clear", "-i", "0").out
    assert call("check").code == 0


def test_profile_keeps_to_a_pause(nvml, tmp_path):
    pause(tmp_path)
    env = nvml.env | {"GPUMOND_STATE_DIR": str(tmp_path)}
    done = gpumond("profile", "--", "true", env=env, cwd=tmp_path)
    assert done.returncode == 0 and "paused" in done.stderr
    assert nvml.get(DRIVER, "calls") == 0


@pytest.mark.parametrize("fault", ["crashes", pytest.param("hangs", marks=pytest.mark.system)])
def test_several_stuck_gpus_are_critical_while_the_driver_answers(call, nvml, fault):
    for index in 0, 1:
        nvml.set(index, **{fault: 1})
    done = call("check")
    assert done.code == 2 and "no answer from GPU" in done.out
