"""What outlasts a restart, on the stand-in driver."""

import errno
import json
import os
import threading
from pathlib import Path

import pytest
import structlog
from structlog.testing import capture_logs

from gpumond.daemon import control, state_file
from gpumond.daemon.config import Config
from gpumond.daemon.pacing import Clock
from gpumond.daemon.state import State, from_json, to_json
from gpumond.detect.thresholds import Thresholds
from gpumond.export.text.job import job_summary
from gpumond.health.draining import OPTIONAL_DRAINS
from gpumond.health.problems import Context, Level, problems
from gpumond.jobs.ledger import Account, Ledger
from gpumond.model.errors import UserError
from gpumond.model.finding import Verdict
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job, Usage
from gpumond.model.snapshot import Frame
from gpumond.model.split import TimeSplit
from gpumond.model.xids import explain
from tests.support.daemon import Daemon, gpumond, wait_for
from tests.support.standin import DRIVER, GPU_LOST, StandIn, uuid

SAMPLE = Path(__file__).parents[1] / "data/state-v1.json"
RESET = [("gpu_fault", "uncontained_ecc", [1])]


@pytest.fixture
def rig(start):
    return start(gpus=2, links=0, pids=[os.getpid()])


@pytest.fixture
def sick(rig):
    rig.nvml.set(1, xid=95, xids=1)
    rig.until(lambda: rig.findings() == RESET)
    return rig


def all_read(rig):
    gpus = rig.store.snapshot.frame.gpus
    return gpus and all(gpu.read_at or gpu.fault for gpu in gpus)


def restart(rig, folder, downtime=0, between=lambda: None):
    old = rig.pipeline
    state_file.write(folder, old.state(), old.clock)
    old.close()
    between()
    skew = old.clock.skew + downtime
    old.__init__(rig.store.config)  # the same object, so that the fixture closes it
    old.clock.skew = skew
    rig.store._clock = old.clock
    old.restore(state_file.read(folder, old.clock))
    rig.store.snapshot = old.first_snapshot(30)


def reset(rig, **after):
    rig.pipeline.pause(600)
    rig.advance(4)
    rig.nvml.set(1, **after)
    rig.pipeline.resume()
    rig.until(lambda: all_read(rig))
    rig.advance(10)


def clear(rig, word):
    outcome = rig.pipeline.clear(word)
    rig.store.snapshot = rig.pipeline.snapshot()
    return outcome


def judged(rig):
    status = rig.store.status()
    return problems(status, Context(status["time"], True, also_drain=OPTIONAL_DRAINS))


@pytest.mark.parametrize("code", [46, 54, 156, 158, 167, 169, 173, 175])
def test_these_xids_call_for_a_reset(code):
    assert explain(code).action == "drain"


def test_only_faults_of_the_hardware_and_unknown_xids_reach_operators(rig):
    of_jobs = 11, 25, 39, 60, 70, 77, 80, 82, 86, 89, 96, 105, 126, 135, 139
    to_ignore = 37, 38, 44, 66, 67, 93, 106, 107, 141, 152, 153, 157, 160, 161
    assert {explain(code).origin for code in of_jobs} == {"application"}
    assert {explain(code).origin for code in to_ignore} == {"notice"}
    for code in 39, 44:
        rig.nvml.set(1, xid=code, xids=1)
    rig.until(lambda: len(rig.store.status()["gpus"][1]["recent_xids"]) == 2)
    assert not rig.findings()


def test_an_unknown_xid_warns_and_never_drains(rig):
    rig.nvml.set(1, xid=250, xids=1)
    rig.until(rig.findings)
    assert [(p.level, p.drain_reason) for p in judged(rig)] == [(Level.WARNING, None)]


def test_a_fatal_xid_outlasts_time_a_pause_a_reload_and_a_restart(sick, tmp_path):
    before = sick.store.status()["findings"][0]
    sick.pipeline.reconfigure(Config(detect=Thresholds(error_memory=60)))
    sick.advance(130)
    reset(sick)  # in which nothing was reset
    restart(sick, tmp_path, downtime=3600)
    (after,) = sick.store.status()["findings"]
    assert after == before
    assert sick.value("gpumond_gpu_xid_errors_total", gpu="1", xid="95") == 1
    assert judged(sick)[0].drain_reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "ends"),
    [
        ({}, {"energy_mj": 5000}, True),
        ({"recovery_action": 1}, {"recovery_action": 0}, True),
        ({"remap_pending": 1}, {"remap_pending": 0}, True),
        ({"recovery_action": 1}, {"energy_mj": 5000}, False),
        ({"recovery_action": 3}, {"recovery_action": 0}, False),
        ({"ecc_uncorrected": 2}, {"ecc_uncorrected": 0}, False),
    ],
)
def test_only_proof_of_a_reset_ends_it(sick, before, after, ends):
    sick.nvml.set(1, **before)
    sick.advance(70)
    reset(sick, **after)
    assert (RESET[0] not in sick.findings()) == ends


def test_a_counter_that_falls_while_the_driver_is_open_is_no_reset(sick):
    sick.nvml.set(1, energy_mj=0)
    sick.advance(40)
    assert sick.findings() == RESET


def test_a_reset_while_no_daemon_ran_ends_it(sick, tmp_path):
    restart(sick, tmp_path, between=lambda: sick.nvml.set(1, energy_mj=5000))
    sick.advance(10)
    assert not sick.findings()


@pytest.mark.slow
@pytest.mark.parametrize("during_the_pause", [True, False])
def test_the_runbook_leaves_nothing_to_drain_for(sick, during_the_pause):
    sick.nvml.set(1, recovery_action=3, ecc_uncorrected=1)
    sick.advance(70)
    bus_id = sick.store.status()["gpus"][1]["pci_bus_id"][-7:]
    if during_the_pause:
        sick.pipeline.pause(600)
        assert clear(sick, bus_id)["xids"] == [95]
    reset(sick, recovery_action=0, ecc_uncorrected=0)
    if not during_the_pause:
        assert clear(sick, bus_id)["xids"] == [95]
    assert not judged(sick)
    sick.nvml.set(1, xid=140, xids=1)
    sick.until(lambda: sick.findings() == RESET)


@pytest.mark.slow
@pytest.mark.parametrize("while_down", [True, False])
def test_a_gpu_that_vanishes_is_lost_until_it_is_cleared(rig, tmp_path, while_down):
    if while_down:
        restart(rig, tmp_path, between=lambda: rig.nvml.set(DRIVER, gpus=1))
    else:
        rig.nvml.set(DRIVER, gpus=1)
        reset(rig)
    assert rig.findings() == [("gpu_fault", "lost", [1])]
    assert clear(rig, uuid(1).lower())["gone"]
    rig.advance(10)
    assert not rig.findings()
    restart(rig, tmp_path)
    assert not rig.findings()
    with pytest.raises(UserError, match="no GPU has"):
        clear(rig, "1")


def test_clear_does_not_hide_a_lost_gpu_that_the_driver_still_lists(rig):
    rig.nvml.set(1, error=GPU_LOST)
    rig.until(rig.findings)
    assert clear(rig, "1")["fault"] == "lost"
    assert rig.findings() == [("gpu_fault", "lost", [1])]


def test_clear_in_a_pause_still_misses_a_gpu_that_does_not_come_back(sick, tmp_path):
    sick.pipeline.pause(600)
    clear(sick, "1")
    restart(sick, tmp_path, downtime=700, between=lambda: sick.nvml.set(DRIVER, gpus=1))
    assert sick.findings() == [("gpu_fault", "lost", [1])]


def test_a_restart_in_a_pause_keeps_the_gpus_the_job_and_the_faults(start, tmp_path):
    rig = start(gpus=2, links=0, pids=[os.getpid()], clock_reasons=0x20)
    rig.advance(80)
    before = rig.store.status()
    assert [one["cause"] for one in before["findings"]] == ["thermal"] * 2
    rig.pipeline.pause(600)
    restart(rig, tmp_path)
    after = rig.store.status()
    assert [gpu["uuid"] for gpu in after["gpus"]] == [uuid(0), uuid(1)]
    assert [job["job_id"] for job in after["jobs"]] == [before["jobs"][0]["job_id"]]
    assert after["faults_before_pause"] == before["findings"]
    rig.pipeline.resume()
    for _ in range(40):
        rig.advance(2)
        starts = [one["start"] for one in rig.store.status()["findings"]]
        assert starts == [one["start"] for one in before["findings"]]


def test_a_lost_state_warns_through_restarts_until_it_is_cleared(rig, tmp_path):
    (tmp_path / "state.json").write_text('{"version": 1, "xids": [{"code": 79')
    file = state_file.StateFile(tmp_path, Clock(), structlog.get_logger())
    rig.pipeline.restore(file.load())
    restart(rig, tmp_path, downtime=3600)
    assert [(p.level, p.drain_reason) for p in judged(rig)] == [(Level.WARNING, None)]
    assert rig.value("gpumond_state_lost") == 1
    assert clear(rig, "0")["state_lost"]
    restart(rig, tmp_path)
    assert not judged(rig) and rig.value("gpumond_state_lost") == 0


def test_a_later_scheduler_or_kind_of_finding_is_no_damage():
    data = sample()
    data["jobs"][0]["attributed_by"] = "kubelet"
    data["jobs"][0]["findings"][0]["kind"] = "network_fault"
    state = from_json(data, 0)
    assert state.xids and state.accounts[0].usage.split.total == 200


def test_only_those_who_may_pause_may_clear():
    assert "owner or root" in control.Control._reply(None, ["clear", "0"], 54321)["error"]


def test_an_account_goes_on_with_its_findings_and_the_downtime_is_unknown(sick, tmp_path):
    sick.advance(100)
    clear(sick, "1")
    (before,) = sick.store.status()["jobs"]
    restart(sick, tmp_path, downtime=300)
    (after,) = sick.store.status()["jobs"]
    assert (after["start"], after["partial"]) == (before["start"], False)
    assert after["unknown_seconds"] - before["unknown_seconds"] == pytest.approx(600, abs=10)
    assert after["working_seconds"] == pytest.approx(before["working_seconds"], abs=5)
    assert after["energy_joules"] >= before["energy_joules"] > 0
    assert after["findings"] == before["findings"] != []


def test_a_job_that_began_or_ended_unseen_is_partial(start, tmp_path):
    rig = start(gpus=1, links=0)
    restart(rig, tmp_path, between=lambda: rig.nvml.set(0, pids=[os.getpid()]))
    (job,) = rig.store.status()["jobs"]
    assert "Partial" in job_summary(rig.store.status(), job["job_id"])

    rig.nvml.set(0, pids=[])
    rig.advance(200)
    rig.nvml.set(0, pids=[os.getpid()])
    rig.until(lambda: rig.store.status()["jobs"])
    assert not rig.store.status()["jobs"][0]["partial"]
    restart(rig, tmp_path, between=lambda: rig.nvml.set(0, pids=[]))
    (job,) = rig.store.status()["jobs"]
    assert job["partial"]
    assert job["end"]


def test_a_slurm_job_finds_its_account_after_its_lookup_and_under_a_new_run():
    card = Card(0, "GPU-a")
    job = Job("7", (Hold(card.key),), source="scontrol", run="3")
    ledger = Ledger()
    ledger.take_over([Account(Usage(job._replace(run=""), 0, split=TimeSplit(100)), 100)])
    other, late = job._replace(id="8"), job._replace(id="9")
    waiting = job._replace(holds=()), other._replace(holds=())
    for now, jobs in (150, waiting), (160, (job, other)), (170, (job, other, late)):
        frame = Frame(now, (Gpu(card, read_at=now),), Allocation(jobs))
        usage = {one.job.id: one for one in ledger.update(frame, Verdict())}
    assert usage["7"].split == TimeSplit(working=100, unknown=30)  # it shares the GPU
    assert {id: one.partial for id, one in usage.items()} == {"7": False, "8": True, "9": False}


@pytest.mark.system
def test_the_daemon_and_the_commands_through_a_kill(tmp_path):
    nvml = StandIn(tmp_path, links=0)
    arguments = tmp_path, "--idle-interval", "200ms", "--interval", "200ms"
    with Daemon(*arguments, env=nvml.env) as daemon:
        wait_for(lambda: daemon.value("gpumond_gpu_up", gpu="1"))
        nvml.set(1, xid=95, xids=1)
        wait_for(lambda: daemon.status()["findings"])
        wait_for(lambda: '"code": 95' in (daemon.state_dir / "state.json").read_text())
        assert daemon.command("pause").returncode == 0
        daemon.process.kill()
    path, starts = daemon.state_dir / "state.json", nvml.get(DRIVER, "starts")
    assert path.stat().st_mode & 0o777 == 0o600
    assert "paused" in daemon.command("check", env=nvml.env).stdout
    saved = path.read_text()
    with Daemon(tmp_path, "--demo", "healthy") as demo:
        assert demo.status()["paused_until"] is None
    assert path.read_text() == saved
    with Daemon(*arguments, env=nvml.env) as daemon:
        assert daemon.command("check").returncode == 3
        assert nvml.get(DRIVER, "starts") == starts > 0
        daemon.command("resume")
        wait_for(lambda: daemon.value("gpumond_gpu_up", gpu="1"))
        assert "nothing to clear" in daemon.command("clear", "-i", "0").stdout
        daemon.command("pause")
    assert daemon.command("resume").returncode == 0
    assert "XID 95" in daemon.command("check", env=nvml.env).stdout
    assert "cleared XID 95" in daemon.command("clear", "-i", "1").stdout
    assert daemon.command("check", env=nvml.env).returncode == 0
    assert "no state file" in gpumond("clear", "-i", "1", "--state-dir", tmp_path).stderr


def sample(**changes):
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return json.loads(SAMPLE.read_text()) | {"boot_id": boot} | changes


def test_a_file_of_version_1_opens_whole(tmp_path):
    (tmp_path / "state.json").write_text(json.dumps(data := sample()))
    clock = Clock()
    clock.epoch = data["epoch"]
    state = state_file.read(tmp_path, clock)
    again = json.loads(json.dumps(to_json(state)))
    assert holds(again, {k: v for k, v in data.items() if k not in ("version", "boot_id", "epoch")})
    clock.epoch += 3600  # the wall clock was set forward
    assert state_file.read(tmp_path, clock).paused_until == state.paused_until + 3600


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_reboot_clears_it(tmp_path):
    (tmp_path / "state.json").write_text(SAMPLE.read_text())
    assert state_file.read(tmp_path, Clock()) is None


def test_any_wrong_value_is_refused_or_harmless():
    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    data, refused = sample(), 0
    for node, key in list(places(data)):
        good = node[key]
        for node[key] in None, "x", [1], 10**400, float("nan"):
            try:
                state = from_json(data, 0)
            except ValueError:
                refused += 1
            else:
                json.dumps(to_json(state), allow_nan=False)
        node[key] = good
    assert refused


@pytest.mark.parametrize(
    "text", ["", "[" * 10**5, '{"version": 1', '{"version": 2}', "[]"], ids=len
)
def test_an_unusable_file_costs_a_warning_and_is_kept(tmp_path, text):
    (tmp_path / "state.json").write_text(text)
    with capture_logs() as logs:
        file = state_file.StateFile(tmp_path, Clock(), structlog.get_logger())
        assert file.load() == State(lost=True)
        assert file.save(State(paused_until=1.0), wait=10)
    assert [entry["log_level"] for entry in logs] == ["warning"]
    assert (tmp_path / "state.json.unread").read_text() == text


def test_a_stuck_or_full_disk_holds_nothing_up_and_is_logged_once(tmp_path, monkeypatch):
    unstuck, state = threading.Event(), State(paused_until=1.0)

    def full(*_):
        unstuck.wait()
        raise OSError(errno.ENOSPC, "No space left on device")

    with capture_logs() as logs:
        file = state_file.StateFile(tmp_path, Clock(), structlog.get_logger())
        with monkeypatch.context() as patch:
            patch.setattr(os, "fchmod", full)
            assert not file.save(state)
            assert not file.save(state)
            unstuck.set()
            assert not file.save(state, wait=10)
        assert not list(tmp_path.iterdir())
        assert file.save(state, wait=10)
    assert [entry["log_level"] for entry in logs] == ["error", "info"]
    for name in state_file.NAME, state_file.PAUSE:
        (tmp_path / name).unlink()
    assert file.save(state, wait=10)
    assert not list(tmp_path.iterdir())  # nothing had changed
