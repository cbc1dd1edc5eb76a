"""An XID that a program can provoke, and the actions that a site sets."""

import json

import pytest

from gpumond.daemon.accounts import Accounting
from gpumond.daemon.config import Config
from gpumond.daemon.state import State, from_json, to_json
from gpumond.detect.thresholds import Thresholds
from gpumond.health.problems import Context, problems
from gpumond.model.gpu import Card, Gpu, Process, Xid
from gpumond.model.job import Allocation, Hold, Job, Owner
from gpumond.model.snapshot import Frame
from gpumond.model.xids import XidActions
from gpumond.wording.findings import finding_json

CARD = Card(0, "GPU-a")
OF_JOB, RESET = [("warning", "xid_of_job")], [("critical", "xid_reset")]


def job(number, user, uid, source="scontrol"):
    return Job(str(number), (Hold(CARD.key),), user, uid=uid, source=source)


ANN, ANN_AGAIN, BOB = job(1, "ann", 1001), job(2, "ann", 1001), job(3, "bob", 1002)


class OneGpu:
    def __init__(self):
        self.accounting, self.now = Accounting(Thresholds()), 1000.0

    def step(self, *jobs, xid=None, after=30, owner=None, **values):
        self.now += after
        xids, processes = (Xid(xid, self.now),) if xid else (), (Process(5),) if owner else ()
        gpu = Gpu(CARD, values=values, read_at=self.now, xids=xids, processes=processes)
        allocation = Allocation(jobs, {5: owner} if owner else {})
        verdict, _ = self.accounting.step(Frame(self.now, (gpu,), allocation), None)
        self.findings = [one for one in verdict.findings if one.kind == "gpu_fault"]
        return [(one.severity, one.cause) for one in self.findings]

    def meet(self, *jobs, xid=109, **more):
        self.step(*jobs, **more)
        return self.step(*jobs, xid=xid, **more)

    def restart(self, change=lambda saved: None):
        saved = json.loads(
            json.dumps(to_json(State(xids=tuple(self.accounting.xids.seen.values()))))
        )
        change(saved)
        self.accounting = Accounting(Thresholds())
        self.accounting.xids.seen = {(x.card.key, x.code): x for x in from_json(saved, 0).xids}
        return json.dumps(saved)


@pytest.fixture
def gpu():
    gpu = OneGpu()
    assert gpu.meet(ANN) == OF_JOB
    return gpu


def test_one_user_cannot_make_it_critical(gpu):
    assert gpu.meet(ANN) == gpu.meet(ANN_AGAIN) == OF_JOB
    assert "Restart the job" in finding_json(gpu.findings[0], None)["advice"]


def test_it_recurs_under_another_user_a_day_and_a_restart_later(gpu):
    assert gpu.step(after=86400) == []
    assert "ann" not in gpu.restart()
    assert gpu.meet(BOB) == RESET
    said = finding_json(gpu.findings[0], None)
    assert "different users" in said["evidence"] and "reset the GPU" in said["advice"]
    gpu.restart()
    assert gpu.step(after=86400) == RESET


@pytest.mark.parametrize(
    ("jobs", "owner"),
    [
        ((), None),
        ((ANN, BOB), None),
        ((job(4, "", None),), None),
        ((job(4, "165536", 165536, "process"),), None),
        ((BOB,), Owner("left-behind", "ann")),
    ],
)
def test_it_proves_nothing_while_the_first_user_may_be_there(gpu, jobs, owner):
    assert gpu.meet(*jobs, owner=owner) == OF_JOB
    assert gpu.meet(BOB) == RESET


def test_one_that_arrives_as_the_job_changes_may_be_the_old_jobs(gpu):
    assert gpu.step(BOB, xid=109, after=2) == OF_JOB


def test_it_is_forgotten_after_a_week_or_when_cleared(gpu):
    gpu.step(after=8 * 86400)
    assert gpu.meet(BOB) == OF_JOB
    gpu.accounting.detector.clear(CARD.key, gone=False)
    assert gpu.meet(ANN) == OF_JOB


@pytest.mark.parametrize(("action", "is_critical"), [(1, True), (2, True), (5, False)])
def test_the_driver_asks_for_a_reset(gpu, action, is_critical):
    assert (RESET[0] in gpu.step(ANN, recovery_action=action)) == is_critical


def test_a_state_without_users_opens(gpu):
    gpu.restart(lambda saved: [saved["xids"][0].pop(key) for key in ("uids", "proof")])
    assert gpu.step() == OF_JOB


def test_two_users_bugs_are_no_fault_unless_the_site_says_so():
    gpu = OneGpu()
    assert gpu.meet(ANN, xid=31) == gpu.meet(BOB, xid=31) == []
    gpu.accounting.xids.actions = XidActions(recur=frozenset({31}))
    assert (gpu.meet(ANN, xid=31), gpu.meet(BOB, xid=31)) == (OF_JOB, RESET)


@pytest.mark.parametrize(
    ("action", "code", "causes", "is_due"),
    [
        ("drain", 109, ["xid_reset"], True),
        ("drain", 94, ["xid_reset"], True),
        ("drain", 13, ["xid_reset"], True),
        ("recur", 119, ["xid_of_job"], False),
        ("warn", 13, ["xid_of_job"], False),
        ("warn", 95, ["xid"], False),
        ("ignore", 119, [], False),
    ],
)
def test_a_site_sets_the_action(start, action, code, causes, is_due):
    rig = start(Config(xid=XidActions(**{action: frozenset({code})})), gpus=1, links=0)
    rig.nvml.set(0, xid=code, xids=1)
    rig.until(lambda: rig.store.status()["gpus"][0]["recent_xids"])
    status = rig.store.status()
    assert [finding["cause"] for finding in status["findings"]] == causes
    [xid] = status["gpus"][0]["recent_xids"]
    assert (xid["is_fault"], xid["needs_reset"]) == (bool(causes), is_due)
    assert (
        any(one.drain_reason for one in problems(status, Context(status["time"], True))) == is_due
    )
