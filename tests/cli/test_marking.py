"""When a Kubernetes node gets its condition and taint, and when it loses them."""

import contextlib
import io
import json
import time
from types import SimpleNamespace

import pytest
import structlog
from structlog.testing import capture_logs

from gpumond.daemon.config import Config
from gpumond.health import check
from gpumond.health.marking import Marker
from gpumond.jobs.kubernetes import node as node_module
from gpumond.jobs.kubernetes.api import Api, ApiError
from gpumond.jobs.settings import KubernetesSettings
from tests.support.standin import GPU_LOST

THEIRS = {"key": "gpumond/gpu-fault-of-another", "effect": "NoExecute", "timeAdded": "then"}


class FakeApi(Api):
    """One node. As the real server does, it refuses a patch that names an old version."""

    def __init__(self):
        self.taints, self.conditions, self.version = [THEIRS], [], 1
        self.requests, self.before_patch = 0, lambda: None

    @contextlib.contextmanager
    def request(self, path, method="GET", body=None, content_type=None):
        self.requests += 1
        if method == "PATCH":
            self.before_patch()
            patch = json.loads(body)
            if patch.get("metadata", {}).get("resourceVersion", self.version) != self.version:
                raise ApiError("conflict", 409)
            self.taints = patch.get("spec", {}).get("taints", self.taints)
            self.conditions = patch.get("status", {}).get("conditions", self.conditions)
        node = {"metadata": {"resourceVersion": self.version}, "spec": {"taints": self.taints}}
        yield io.StringIO(json.dumps(node | {"status": {"conditions": self.conditions}}))

    def marks(self):
        assert THEIRS in self.taints
        ours = [one["value"] for one in self.taints if one["key"] == "gpumond/gpu-fault"]
        return ours, [(one["status"], one["reason"]) for one in self.conditions]


@pytest.fixture
def node(start, tmp_path, monkeypatch):
    api, rig = FakeApi(), start(gpus=2, links=0)
    monkeypatch.setattr(node_module, "Api", lambda _: api)
    clock = SimpleNamespace(time=rig.pipeline.clock, monotonic=time.monotonic)
    monkeypatch.setattr(check, "time", clock)
    both = frozenset({"condition", "taint"})
    rig.store.config = Config(kubernetes=KubernetesSettings(tmp_path / "absent", on_fault=both))
    marker = Marker(rig.store, structlog.get_logger())

    def after(seconds):
        for _ in range(seconds // 10):
            rig.advance(10)
            marker.look(rig.pipeline.clock())
        return api.marks()

    return SimpleNamespace(api=api, rig=rig, after=after)


WELL = [], [("False", "NoFault")]


def raise_xid(node, code):
    node.rig.nvml.set(1, xid=code, xids=1)
    node.rig.until(lambda: node.rig.value("gpumond_gpu_xid_errors_total", xid=str(code)))


def test_a_fault_marks_the_node_until_it_is_cleared(node):
    assert node.after(40) == WELL
    raise_xid(node, 95)
    (fault,), [(status, _)] = marked = node.after(10)
    assert (fault, status) == ("uncontained_ecc", "True")
    asked = node.api.requests
    assert node.after(200) == marked and node.api.requests == asked
    node.rig.pipeline.clear("1")
    assert node.after(20) == marked
    assert node.after(30) == WELL


@pytest.mark.parametrize("code", [13, 31, 43, 109, 155])
def test_what_a_program_can_cause_marks_nothing(node, code):
    for _ in range(2):
        raise_xid(node, code)
        taints, conditions = node.after(40)
        assert not taints and "True" not in dict(conditions)


def test_the_mark_stays_while_the_fault_cannot_be_seen(node):
    node.rig.nvml.set(1, error=GPU_LOST)
    assert node.after(90) == (["lost"], [("True", "Lost")])
    node.rig.pipeline.pause(600)
    assert node.after(400) == (["lost"], [("True", "Lost")])


def test_a_taint_that_another_adds_meanwhile_is_kept(node):
    def race():
        node.api.taints = [THEIRS, {"key": "late"}]
        node.api.version, node.api.before_patch = 2, lambda: None

    node.api.before_patch = race
    raise_xid(node, 95)
    assert node.after(10)[0] == ["uncontained_ecc"] and {"key": "late"} in node.api.taints


def test_a_refusal_is_logged_once_and_tried_again(node):
    def refuse():
        raise ApiError("403", 403)

    node.api.before_patch = refuse
    raise_xid(node, 95)
    with capture_logs() as lines:
        assert node.after(30) == ([], [])
    assert [line["event"] for line in lines] == ["cannot mark the node"]
    node.api.before_patch = lambda: None
    assert node.after(10)[0] == ["uncontained_ecc"]
